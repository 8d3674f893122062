//! Predicting, classifying and regressing, and the logs of such requests that warm a model up.

use std::collections::BTreeMap;

use bytes::Bytes;
use prost::Message;

use crate::proto::TensorProto;

#[derive(Clone, PartialEq, Message)]
pub struct ModelSpec {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(message, optional, tag = "2")]
    pub version: Option<i64>,
    #[prost(string, tag = "3")]
    pub signature_name: String,
    #[prost(string, optional, tag = "4")]
    pub version_label: Option<String>,
}

#[derive(Clone, PartialEq, Message)]
pub struct PredictRequest {
    #[prost(message, optional, tag = "1")]
    pub model_spec: Option<ModelSpec>,
    #[prost(btree_map = "string, message", tag = "2")]
    pub inputs: BTreeMap<String, TensorProto>,
    #[prost(string, repeated, tag = "3")]
    pub output_filter: Vec<String>,
}

/// A `ClassificationRequest` or a `RegressionRequest`, which have the same fields.
#[derive(Clone, PartialEq, Message)]
pub struct ExamplesRequest {
    #[prost(message, optional, tag = "1")]
    pub model_spec: Option<ModelSpec>,
    #[prost(message, optional, tag = "2")]
    pub input: Option<Input>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Input {
    #[prost(message, optional, tag = "1")]
    pub example_list: Option<ExampleList>,
    #[prost(message, optional, tag = "2")]
    pub example_list_with_context: Option<ExampleList>,
}

/// The examples stay serialized, which is how a model takes them.
#[derive(Clone, PartialEq, Message)]
pub struct ExampleList {
    #[prost(bytes = "vec", repeated, tag = "1")]
    pub examples: Vec<Vec<u8>>,
    #[prost(bytes = "vec", tag = "2")]
    pub context: Vec<u8>,
}

#[derive(Clone, PartialEq, Message)]
pub struct ClassificationResult {
    #[prost(message, repeated, tag = "1")]
    pub classifications: Vec<Classifications>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Classifications {
    #[prost(message, repeated, tag = "1")]
    pub classes: Vec<Class>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Class {
    #[prost(string, tag = "1")]
    pub label: String,
    #[prost(float, tag = "2")]
    pub score: f32,
}

#[derive(Clone, PartialEq, Message)]
pub struct RegressionResult {
    #[prost(message, repeated, tag = "1")]
    pub regressions: Vec<Regression>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Regression {
    #[prost(float, tag = "1")]
    pub value: f32,
}

#[derive(Clone, PartialEq, Message)]
pub struct MultiInferenceRequest {
    #[prost(message, repeated, tag = "1")]
    pub tasks: Vec<InferenceTask>,
    #[prost(message, optional, tag = "2")]
    pub input: Option<Input>,
}

#[derive(Clone, PartialEq, Message)]
pub struct InferenceTask {
    #[prost(message, optional, tag = "1")]
    pub model_spec: Option<ModelSpec>,
    #[prost(string, tag = "2")]
    pub method_name: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct InferenceResult {
    #[prost(message, optional, tag = "1")]
    pub model_spec: Option<ModelSpec>,
    #[prost(message, optional, tag = "2")]
    pub classification_result: Option<ClassificationResult>,
    #[prost(message, optional, tag = "3")]
    pub regression_result: Option<RegressionResult>,
}

#[derive(Clone, PartialEq, Message)]
pub struct PredictionLog {
    #[prost(message, optional, tag = "2")]
    pub classify_log: Option<RequestLog>,
    #[prost(message, optional, tag = "3")]
    pub regress_log: Option<RequestLog>,
    #[prost(message, optional, tag = "4")]
    pub multi_inference_log: Option<RequestLog>,
    #[prost(message, optional, tag = "6")]
    pub predict_log: Option<RequestLog>,
}

#[derive(Clone, PartialEq, Message)]
pub struct RequestLog {
    /// The encoded request of the log's kind.
    #[prost(bytes = "bytes", tag = "1")]
    pub request: Bytes,
}
