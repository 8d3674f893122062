//! Requests and replies as JSON. The expected values follow from TensorFlow Serving's REST API.

#[cfg(feature = "cli")]
mod cli;
mod examples;
mod replies;
mod requests;
mod values;

use futures::executor::block_on;
use tensorcast::{Code, Result, Tensor, TensorSpec, json};

use crate::support::*;

/// A frozen graph that hands back its inputs, each a name and a dtype such as `("x", "FLOAT")`.
/// They may have any shape. An empty dtype is left undeclared.
fn graph(inputs: &[(&str, &str)]) -> String {
    let nodes = |(name, dtype): &(&str, &str)| {
        let attr = format!(r#"attr {{ key: "dtype" value {{ type: DT_{dtype} }} }}"#);
        let attr = if dtype.is_empty() { "" } else { &attr };
        format!(
            r#"node {{ name: "{name}" op: "Placeholder" {attr} }}
               node {{ name: "same_{name}" op: "Identity" input: "{name}" }}"#
        )
    };
    inputs.iter().map(nodes).collect()
}

/// The inputs of a [`graph`], to read requests for.
struct Reader(Vec<TensorSpec>);

impl Reader {
    fn of(inputs: &[(&str, &str)]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("graph.pbtxt");
        std::fs::write(&path, graph(inputs)).unwrap();
        let model = block_on(async { runtime().await.load(path).no_signatures().await }).unwrap();
        Self(model.info().signatures()[0].inputs().to_vec())
    }

    fn read(&self, text: &str) -> Result<Vec<(String, Tensor)>> {
        json::Request::parse(text.as_bytes())?.inputs(&self.0)
    }

    /// In the request's order.
    #[track_caller]
    fn all(&self, text: &str) -> Vec<Tensor> {
        self.read(text).expect(text).into_iter().map(|(_, tensor)| tensor).collect()
    }

    #[track_caller]
    fn one(&self, text: &str) -> Tensor {
        let [only] = self.all(text).try_into().expect(text);
        only
    }

    #[track_caller]
    fn refuses(&self, text: &str, mention: &str) {
        assert_fails(self.read(text), Code::InvalidArgument, &[mention]);
    }
}

fn strings(values: &[&[u8]]) -> Tensor {
    Tensor::from_strings([values.len()], values).unwrap()
}
