//! The parts of YDF's protobufs that inference needs.
//!
//! Repeated messages stay encoded until they are needed, which bounds the memory that a file takes.

use bytes::Bytes;
use prost::{Message, Oneof};

/// `header.pb`.
#[derive(Message)]
pub struct ModelHeader {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(int32, tag = "2")]
    pub task: i32,
    #[prost(int32, tag = "3")]
    pub label_column: i32,
    #[prost(int32, repeated, tag = "5")]
    pub input_columns: Vec<i32>,
    #[prost(bool, optional, tag = "8", default = "true")]
    pub gives_probabilities: Option<bool>,
}

/// `data_spec.pb`.
#[derive(Message)]
pub struct DataSpec {
    /// Each is a [`Column`].
    #[prost(bytes = "bytes", repeated, tag = "1")]
    pub columns: Vec<Bytes>,
}

#[derive(Message)]
pub struct Column {
    #[prost(int32, tag = "1")]
    pub kind: i32,
    #[prost(bytes = "bytes", tag = "2")]
    pub name: Bytes,
    #[prost(message, required, tag = "5")]
    pub numerical: Numerical,
    #[prost(message, required, tag = "6")]
    pub categorical: Categorical,
    #[prost(message, required, tag = "8")]
    pub discretized: Discretized,
    #[prost(message, required, tag = "9")]
    pub boolean: Boolean,
}

#[derive(Message)]
pub struct Numerical {
    #[prost(double, tag = "1")]
    pub mean: f64,
}

#[derive(Message)]
pub struct Categorical {
    #[prost(int64, tag = "1")]
    pub most_frequent: i64,
    /// This counts category 0, which stands for every value outside the vocabulary.
    #[prost(int64, tag = "2")]
    pub count: i64,
    #[prost(bool, tag = "5")]
    pub is_integerized: bool,
    /// Each is an [`Item`].
    #[prost(bytes = "bytes", repeated, tag = "7")]
    pub items: Vec<Bytes>,
}

#[derive(Message)]
pub struct Item {
    #[prost(bytes = "vec", tag = "1")]
    pub name: Vec<u8>,
    #[prost(message, required, tag = "2")]
    pub value: Integer,
}

/// Any message of which only a first, integer field matters.
#[derive(Message)]
pub struct Integer {
    #[prost(int64, tag = "1")]
    pub value: i64,
}

/// Any message of which only a first, float field matters.
#[derive(Message)]
pub struct Float {
    #[prost(float, tag = "1")]
    pub value: f32,
}

#[derive(Message)]
pub struct Discretized {
    #[prost(float, repeated, tag = "1")]
    pub boundaries: Vec<f32>,
}

#[derive(Message)]
pub struct Boolean {
    #[prost(int64, tag = "1")]
    pub trues: i64,
    #[prost(int64, tag = "2")]
    pub falses: i64,
}

#[derive(Message)]
pub struct BoostedHeader {
    #[prost(int32, tag = "1")]
    pub shards: i32,
    #[prost(int64, tag = "2")]
    pub trees: i64,
    #[prost(int32, tag = "3")]
    pub loss: i32,
    #[prost(float, repeated, tag = "4")]
    pub initial_predictions: Vec<f32>,
    #[prost(int32, optional, tag = "5", default = "1")]
    pub trees_per_iteration: Option<i32>,
    #[prost(string, optional, tag = "7")]
    pub node_format: Option<String>,
    #[prost(bool, tag = "9")]
    pub gives_logits: bool,
}

#[derive(Message)]
pub struct RandomForestHeader {
    #[prost(int32, tag = "1")]
    pub shards: i32,
    #[prost(int64, tag = "2")]
    pub trees: i64,
    #[prost(bool, optional, tag = "3", default = "true")]
    pub winner_takes_all: Option<bool>,
    #[prost(string, optional, tag = "7")]
    pub node_format: Option<String>,
}

#[derive(Message)]
pub struct IsolationForestHeader {
    #[prost(int32, tag = "1")]
    pub shards: i32,
    #[prost(int64, tag = "2")]
    pub trees: i64,
    #[prost(string, optional, tag = "3")]
    pub node_format: Option<String>,
    #[prost(int64, tag = "4")]
    pub examples_per_tree: i64,
}

/// A node is a leaf unless it has a split.
#[derive(Message)]
pub struct Node {
    #[prost(message, optional, tag = "1")]
    pub classifier: Option<Classifier>,
    #[prost(message, optional, tag = "2")]
    pub regressor: Option<Float>,
    #[prost(message, optional, tag = "3")]
    pub split: Option<Split>,
    #[prost(message, optional, tag = "5")]
    pub uplift: Option<Uplift>,
    /// In an isolation forest, how many training examples reached the node.
    #[prost(message, optional, tag = "6")]
    pub examples: Option<Integer>,
}

#[derive(Message)]
pub struct Classifier {
    #[prost(int32, tag = "1")]
    pub winner: i32,
    #[prost(message, required, tag = "2")]
    pub distribution: Distribution,
}

#[derive(Message)]
pub struct Distribution {
    #[prost(double, repeated, tag = "1")]
    pub counts: Vec<f64>,
    #[prost(double, tag = "2")]
    pub sum: f64,
}

#[derive(Message)]
pub struct Uplift {
    #[prost(float, repeated, tag = "4")]
    pub effects: Vec<f32>,
}

#[derive(Message)]
pub struct Split {
    /// The condition's value when its feature is missing.
    #[prost(bool, tag = "1")]
    pub if_missing: bool,
    #[prost(int32, tag = "2")]
    pub column: i32,
    #[prost(message, required, tag = "3")]
    pub condition: AnyCondition,
}

#[derive(Message)]
pub struct AnyCondition {
    #[prost(oneof = "Condition", tags = "1, 2, 3, 4, 5, 6, 7")]
    pub kind: Option<Condition>,
}

#[derive(Oneof)]
pub enum Condition {
    #[prost(message, tag = "1")]
    IsMissing(()),
    #[prost(message, tag = "2")]
    AtLeast(Float),
    #[prost(message, tag = "3")]
    IsTrue(()),
    #[prost(message, tag = "4")]
    InList(List),
    #[prost(message, tag = "5")]
    InBitmap(Bitmap),
    #[prost(message, tag = "6")]
    AtLeastBin(Integer),
    #[prost(message, tag = "7")]
    Oblique(Oblique),
}

#[derive(Message)]
pub struct List {
    #[prost(int32, repeated, tag = "1")]
    pub categories: Vec<i32>,
}

#[derive(Message)]
pub struct Bitmap {
    #[prost(bytes = "vec", tag = "1")]
    pub bits: Vec<u8>,
}

#[derive(Message)]
pub struct Oblique {
    #[prost(int32, repeated, tag = "1")]
    pub columns: Vec<i32>,
    #[prost(float, repeated, tag = "2")]
    pub weights: Vec<f32>,
    #[prost(float, tag = "3")]
    pub threshold: f32,
    #[prost(float, repeated, tag = "4")]
    pub replacements: Vec<f32>,
}
