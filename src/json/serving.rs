//! Replies in the shapes of TensorFlow Serving's REST API.

use serde::ser::{Serialize, Serializer};

use super::reply::{Columns, Float, NonFinite, Output, Reply, write};
use crate::error::{Error, Result, bail, ensure};
use crate::proto::serving::{ClassificationResult, RegressionResult};

/// Writes an object with one member.
fn enveloped(key: &str, value: impl Serialize) -> Result<Vec<u8>> {
    let mut text = Vec::with_capacity(128);
    write(Map(|| [(key, &value)]), NonFinite::Bare, &mut text).map_err(Error::from_io)?;
    Ok(text)
}

/// The reply to `inputs`: the only output, or an object of outputs.
pub fn columns(reply: &Reply<'_>) -> Result<Vec<u8>> {
    match &Vec::from_iter(reply.outputs())[..] {
        [(_, only)] => enveloped("outputs", only),
        _ => enveloped("outputs", Columns(reply)),
    }
}

/// The reply to `instances`: for each row, that of the only output or an object of every output's.
pub fn rows(reply: &Reply<'_>) -> Result<Vec<u8>> {
    const ADVICE: &str = r#"send "inputs" instead of "instances""#;
    let (outputs, mut count) = (Vec::from_iter(reply.outputs()), None);
    for (name, Output { tensor, .. }) in &outputs {
        let Some(&own) = tensor.shape().first() else {
            bail!(InvalidArgument, "output {name:?} is a scalar, which has no rows; {ADVICE}")
        };
        let first = *count.get_or_insert(own);
        ensure!(own == first, "output {name:?} has {own} rows, and another has {first}; {ADVICE}");
    }
    if let [(_, only)] = &outputs[..] {
        return enveloped("predictions", only);
    }
    let outputs = &outputs;
    let row = |at| {
        Map(move || outputs.iter().map(move |(name, it)| (name, Output { row: Some(at), ..*it })))
    };
    enveloped("predictions", List(|| (0..count.unwrap_or(0)).map(row)))
}

pub fn classifications(result: &ClassificationResult) -> Result<Vec<u8>> {
    let examples = || {
        result.classifications.iter().map(|example| {
            List(|| example.classes.iter().map(|class| (&class.label, Float(class.score))))
        })
    };
    enveloped("results", List(examples))
}

pub fn regressions(result: &RegressionResult) -> Result<Vec<u8>> {
    enveloped("results", List(|| result.regressions.iter().map(|it| Float(it.value))))
}

/// An array of the items that a closure gives.
struct List<F>(F);

impl<F: Fn() -> I, I: IntoIterator<Item: Serialize>> Serialize for List<F> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_seq(self.0())
    }
}

/// An object of the members that a closure gives.
struct Map<F>(F);

impl<F: Fn() -> I, I: IntoIterator<Item = (K, V)>, K: Serialize, V: Serialize> Serialize
    for Map<F>
{
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_map(self.0())
    }
}
