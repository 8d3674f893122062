//! Examples: the records of named features that serving inputs often are.

use bytes::Bytes;
use prost::{Message, Oneof};

use crate::error::{Result, error};

/// Every example holds a copy of the context, so a short request could otherwise fill any memory.
const MAX_CONTEXT_BYTES: usize = 256 << 20;

/// Gives each serialized example the features of the serialized `context` too.
pub fn prepend_context(context: &[u8], examples: &mut [Vec<u8>]) -> Result<()> {
    let (count, size) = (examples.len(), context.len());
    if count.saturating_mul(size) > MAX_CONTEXT_BYTES.max(size) {
        let error = error!(
            ResourceExhausted,
            r#"a "context" of {size} bytes in each of {count} examples is over the limit of {} MiB; send fewer at once"#,
            MAX_CONTEXT_BYTES >> 20
        );
        return Err(error.disclosed());
    }
    if size > 0 {
        // Messages that follow one another are read as one.
        examples.iter_mut().for_each(|own| *own = [context, own].concat());
    }
    Ok(())
}

#[derive(Clone, PartialEq, Message)]
pub struct Example {
    #[prost(message, optional, tag = "1")]
    pub features: Option<FeatureMap>,
}

#[derive(Clone, PartialEq, Message)]
pub struct SequenceExample {
    #[prost(message, optional, tag = "1")]
    pub features: Option<FeatureMap>,
    /// An encoded [`FeatureMap`] of [`FeatureList`]s for each time that the field occurs.
    #[prost(bytes = "bytes", repeated, tag = "2")]
    pub feature_lists: Vec<Bytes>,
}

/// A map as it is on the wire, so that only the values that are asked for get decoded.
#[derive(Clone, PartialEq, Message)]
pub struct FeatureMap {
    #[prost(message, repeated, tag = "1")]
    pub entries: Vec<FeatureEntry>,
}

/// Both fields are written even if they are empty, since TensorFlow's parser insists on both.
#[derive(Clone, PartialEq, Message)]
pub struct FeatureEntry {
    #[prost(bytes = "bytes", required, tag = "1")]
    pub key: Bytes,
    /// An encoded [`Feature`] or [`FeatureList`].
    #[prost(bytes = "bytes", required, tag = "2")]
    pub value: Bytes,
}

#[derive(Clone, PartialEq, Message)]
pub struct FeatureList {
    /// Encoded [`Feature`]s.
    #[prost(bytes = "bytes", repeated, tag = "1")]
    pub feature: Vec<Bytes>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Feature {
    #[prost(oneof = "FeatureKind", tags = "1, 2, 3")]
    pub kind: Option<FeatureKind>,
}

#[derive(Clone, PartialEq, Oneof)]
pub enum FeatureKind {
    #[prost(message, tag = "1")]
    Strings(BytesList),
    #[prost(message, tag = "2")]
    Floats(FloatList),
    #[prost(message, tag = "3")]
    Integers(Int64List),
}

#[derive(Clone, PartialEq, Message)]
pub struct BytesList {
    #[prost(bytes = "vec", repeated, tag = "1")]
    pub value: Vec<Vec<u8>>,
}

#[derive(Clone, PartialEq, Message)]
pub struct FloatList {
    #[prost(float, repeated, tag = "1")]
    pub value: Vec<f32>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Int64List {
    #[prost(int64, repeated, tag = "1")]
    pub value: Vec<i64>,
}
