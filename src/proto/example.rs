//! Examples: the records of named features that serving inputs often are.

use bytes::Bytes;
use prost::{Message, Oneof};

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
