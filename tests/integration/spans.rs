//! Spans follow a run across threads.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use tracing::span::{Attributes, Id};
use tracing::{Instrument, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::registry::LookupSpan;

use crate::support::{run_alone, spin, toolbox};

/// Each span's path from the root, and its fields.
#[derive(Clone, Default)]
struct Recorder(Arc<Mutex<Vec<(String, String)>>>);

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Recorder {
    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        let path: Vec<_> =
            context.span_scope(id).unwrap().from_root().map(|span| span.name()).collect();
        self.0.lock().unwrap().push((path.join("/"), attributes.values().to_string()));
    }
}

#[tokio::test]
#[ignore = "sets the process's subscriber, so the next test runs it alone"]
async fn record() {
    let recorder = Recorder::default();
    tracing::subscriber::set_global_default(tracing_subscriber::registry().with(recorder.clone()))
        .unwrap();
    let (_runtime, model) = toolbox().await;
    for turns in [1, 5000] {
        spin(&model.signature("spin").unwrap(), turns)
            .instrument(tracing::info_span!("request"))
            .await
            .unwrap();
    }
    let spans = recorder.0.lock().unwrap();
    let fields = |wanted: &str| -> Vec<_> {
        spans.iter().filter(|(path, _)| path == wanted).map(|(_, fields)| fields).collect()
    };
    assert_eq!(fields("membership").len(), 1);
    assert_eq!(
        fields("request/run")
            .iter()
            .filter(|run| run.contains("spin"))
            .collect::<HashSet<_>>()
            .len(),
        2
    );
    assert_eq!(
        fields("request/run/partition")
            .iter()
            .filter(|partition| partition.contains("CPU:0"))
            .count(),
        2
    );
}

#[test]
fn each_run_has_an_id_and_a_span_under_its_callers() {
    run_alone("spans::record", ("RUST_TEST_THREADS", "1"));
}
