//! A session's work in the background: checking on the worker, and freeing what we have dropped.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::future::select;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::time::{sleep, timeout};

use super::Session;
use crate::proto::eager::{Empty, Item};

/// The parts into which the patience is divided. Silence is counted in these rather than by the
/// clock, so that a pause of our own process is not taken for the worker's.
const BEATS: u32 = 8;
/// No worker has this method. A stock worker's gRPC says so even while all of TensorFlow's threads
/// are busy, and unlike HTTP/2 pings it may be asked at any rate.
const KNOCK: &str = "/tensorcast.Worker/Knock";

/// Releases wait this long for others to share their request.
const BATCHING: Duration = Duration::from_millis(2);
const MAX_BATCH: usize = 4096;
/// By then a request that was abandoned has had its effect, if it has any.
const SETTLING: Duration = Duration::from_millis(500);

pub async fn watch_health(session: Arc<Session>, patience: Duration) {
    let beat = patience / BEATS;
    let ask = async {
        loop {
            sleep(beat).await;
            let mut answer = pin!(session.keep_alive());
            let answer = loop {
                match timeout(beat, &mut answer).await {
                    Ok(answer) => break answer,
                    Err(_) => {
                        drop(timeout(beat, session.link.call::<_, Empty>(KNOCK, Empty {})).await)
                    }
                }
            };
            if let Err(error) = answer {
                session.diagnose(error).await;
            }
        }
    };
    let listen = async {
        let mut silent_beats = 0;
        while silent_beats < BEATS - 1 {
            sleep(beat).await;
            silent_beats = if session.link.has_heard() { 0 } else { silent_beats + 1 };
        }
        session.lose(&format!("it has not responded for {patience:?}"));
    };
    select::<_, _>(pin!(ask), pin!(listen)).await;
}

/// Takes items that nobody waits for.
pub struct Chores(UnboundedSender<Item>);

impl Chores {
    pub fn new() -> (Self, UnboundedReceiver<Item>) {
        let (sender, backlog) = unbounded_channel();
        (Self(sender), backlog)
    }
}

impl Session {
    /// For an item that cannot fail.
    pub(super) fn tidy(&self, item: Item) {
        // An error means that the session has ended, and the context with it.
        let _ = self.chores.0.send(item);
    }

    /// For things that may never have been made. They get a request of their own, since a stock
    /// worker skips all that follows a failure.
    pub(super) fn tidy_if_there(self: &Arc<Self>, items: Vec<Item>) {
        let session = self.clone();
        self.attend(async move {
            sleep(SETTLING).await;
            drop(session.enqueue(items).await);
        });
    }
}

pub async fn do_chores(session: Arc<Session>, mut backlog: UnboundedReceiver<Item>) {
    while let Some(first) = backlog.recv().await {
        if backlog.len() < MAX_BATCH {
            sleep(BATCHING).await;
        }
        let others = std::iter::from_fn(|| backlog.try_recv().ok()).take(MAX_BATCH);
        if let Err(error) = session.enqueue([first].into_iter().chain(others).collect()).await {
            tracing::debug!(%error, task = %session.task, "some handles stay until the context ends");
        }
    }
}
