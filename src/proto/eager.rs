//! The messages of TensorFlow's workers, and the few that tensorcast adds to them.

use std::collections::BTreeMap;

use bytes::Bytes;
use prost::{Message, Oneof};

use super::{AttrValue, FunctionDefLibrary, TensorProto, TensorShapeProto};

/// The paths of the methods.
pub mod method {
    pub const GET_STATUS: &str = "/tensorflow.WorkerService/GetStatus";
    pub const RECV_TENSOR: &str = "/tensorflow.WorkerService/RecvTensor";
    pub const CREATE_CONTEXT: &str = "/tensorflow.eager.EagerService/CreateContext";
    pub const UPDATE_CONTEXT: &str = "/tensorflow.eager.EagerService/UpdateContext";
    pub const ENQUEUE: &str = "/tensorflow.eager.EagerService/Enqueue";
    pub const STREAMING_ENQUEUE: &str = "/tensorflow.eager.EagerService/StreamingEnqueue";
    pub const RUN_COMPONENT: &str = "/tensorflow.eager.EagerService/RunComponentFunction";
    pub const WAIT_QUEUE_DONE: &str = "/tensorflow.eager.EagerService/WaitQueueDone";
    pub const KEEP_ALIVE: &str = "/tensorflow.eager.EagerService/KeepAlive";
    pub const CLOSE_CONTEXT: &str = "/tensorflow.eager.EagerService/CloseContext";
    /// A tensorcast extension: many `RunComponentFunction` calls on one stream, answered in any
    /// order.
    pub const EXCHANGE: &str = "/tensorcast.Worker/Exchange";
    /// A method that no worker has, so a call is refused at once. A stock worker's gRPC refuses it
    /// even while all of TensorFlow's threads are busy, and unlike HTTP/2 pings it may be sent at
    /// any rate.
    pub const PING: &str = "/tensorcast.Worker/Knock";
}

/// The id of an operation whose results come back in the reply, and get no handles.
pub const NO_HANDLES: i64 = -1;
/// A tensorcast extension: the function attribute that says how many of the last arguments never
/// change.
pub const CONSTANT_ARGUMENTS: &str = "_tensorcast_constants";

#[derive(Clone, PartialEq, Message)]
pub struct Empty {}

#[derive(Clone, PartialEq, Message)]
pub struct DeviceAttributes {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub device_type: String,
    #[prost(int64, tag = "4")]
    pub memory_limit: i64,
    #[prost(fixed64, tag = "6")]
    pub incarnation: u64,
    #[prost(string, tag = "7")]
    pub physical_device_desc: String,
}

/// The reply to `GetStatus` and to `UpdateContext`.
#[derive(Clone, PartialEq, Message)]
pub struct DeviceList {
    #[prost(message, repeated, tag = "1")]
    pub device_attributes: Vec<DeviceAttributes>,
    /// A tensorcast extension, which stock clients skip.
    #[prost(bool, tag = "7001")]
    pub is_tensorcast: bool,
}

#[derive(Clone, PartialEq, Message)]
pub struct ServerDef {
    #[prost(message, optional, tag = "1")]
    pub cluster: Option<ClusterDef>,
    #[prost(string, tag = "2")]
    pub job_name: String,
    #[prost(int32, tag = "3")]
    pub task_index: i32,
    #[prost(message, optional, tag = "4")]
    pub default_session_config: Option<ConfigProto>,
    #[prost(string, tag = "5")]
    pub protocol: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct ConfigProto {
    #[prost(bool, tag = "7")]
    pub allow_soft_placement: bool,
}

#[derive(Clone, PartialEq, Message)]
pub struct ClusterDef {
    #[prost(message, repeated, tag = "1")]
    pub job: Vec<JobDef>,
}

#[derive(Clone, PartialEq, Message)]
pub struct JobDef {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(btree_map = "int32, string", tag = "2")]
    pub tasks: BTreeMap<i32, String>,
}

#[derive(Clone, PartialEq, Message)]
pub struct CreateContextRequest {
    #[prost(message, optional, tag = "1")]
    pub server_def: Option<ServerDef>,
    #[prost(int64, tag = "3")]
    pub keep_alive_secs: i64,
    #[prost(message, repeated, tag = "6")]
    pub cluster_device_attributes: Vec<DeviceAttributes>,
    #[prost(fixed64, tag = "7")]
    pub context_id: u64,
    #[prost(fixed64, tag = "8")]
    pub context_view_id: u64,
    /// A tensorcast extension: the client moves its state away when it hears that the worker is
    /// leaving.
    #[prost(bool, tag = "7001")]
    pub is_tensorcast: bool,
}

#[derive(Clone, PartialEq, Message)]
pub struct CreateContextResponse {
    #[prost(message, repeated, tag = "2")]
    pub device_attributes: Vec<DeviceAttributes>,
}

#[derive(Clone, PartialEq, Message)]
pub struct UpdateContextRequest {
    #[prost(message, optional, tag = "1")]
    pub server_def: Option<ServerDef>,
    #[prost(message, repeated, tag = "2")]
    pub cluster_device_attributes: Vec<DeviceAttributes>,
    #[prost(fixed64, tag = "3")]
    pub context_id: u64,
    #[prost(fixed64, tag = "4")]
    pub context_view_id: u64,
}

#[derive(Clone, PartialEq, Message)]
pub struct WaitQueueDoneRequest {
    #[prost(fixed64, tag = "1")]
    pub context_id: u64,
}

#[derive(Clone, PartialEq, Message)]
pub struct KeepAliveRequest {
    #[prost(fixed64, tag = "1")]
    pub context_id: u64,
}

#[derive(Clone, PartialEq, Message)]
pub struct KeepAliveResponse {
    #[prost(fixed64, tag = "1")]
    pub context_view_id: u64,
    /// A tensorcast extension: the worker is shutting down, and waits no longer than this.
    #[prost(uint32, optional, tag = "7001")]
    pub millis_left: Option<u32>,
}

#[derive(Clone, PartialEq, Message)]
pub struct CloseContextRequest {
    #[prost(fixed64, tag = "1")]
    pub context_id: u64,
    #[prost(fixed64, tag = "2")]
    pub context_view_id: u64,
}

#[derive(Clone, PartialEq, Message)]
pub struct RemoteTensorHandle {
    #[prost(int64, tag = "1")]
    pub op_id: i64,
    #[prost(int32, tag = "2")]
    pub output_num: i32,
    #[prost(string, tag = "3")]
    pub device: String,
    #[prost(string, tag = "4")]
    pub op_device: String,
    #[prost(int32, tag = "5")]
    pub dtype: i32,
}

#[derive(Clone, PartialEq, Message)]
pub struct Operation {
    #[prost(int64, tag = "1")]
    pub id: i64,
    #[prost(string, tag = "2")]
    pub name: String,
    #[prost(btree_map = "string, message", tag = "5")]
    pub attrs: BTreeMap<String, AttrValue>,
    #[prost(string, tag = "6")]
    pub device: String,
    #[prost(bool, tag = "7")]
    pub is_component_function: bool,
    #[prost(int64, tag = "8")]
    pub func_step_id: i64,
    #[prost(bool, tag = "9")]
    pub is_function: bool,
    #[prost(message, repeated, tag = "10")]
    pub op_inputs: Vec<Input>,
}

/// An operation's input. Exactly one of the two fields is set.
#[derive(Clone, PartialEq, Message)]
pub struct Input {
    #[prost(message, optional, tag = "1")]
    pub remote_handle: Option<RemoteTensorHandle>,
    #[prost(message, optional, boxed, tag = "2")]
    pub tensor: Option<Box<TensorProto>>,
}

#[derive(Clone, PartialEq, Message)]
pub struct QueueItem {
    #[prost(oneof = "Item", tags = "1, 2, 3, 4, 5, 6, 7, 8")]
    pub item: Option<Item>,
}

#[derive(Clone, PartialEq, Oneof)]
pub enum Item {
    #[prost(message, tag = "1")]
    Release(RemoteTensorHandle),
    #[prost(message, tag = "2")]
    Operation(Operation),
    #[prost(message, tag = "3")]
    SendTensor(SendTensorOp),
    #[prost(message, tag = "4")]
    RegisterFunction(RegisterFunctionOp),
    #[prost(message, tag = "5")]
    CleanupFunction(CleanupFunctionOp),
    #[prost(message, tag = "6")]
    Sync(Empty),
    #[prost(message, tag = "7")]
    SendPackedHandle(Empty),
    #[prost(message, tag = "8")]
    RemoveFunction(RemoveFunctionOp),
}

#[derive(Clone, PartialEq, Message)]
pub struct SendTensorOp {
    #[prost(int64, tag = "1")]
    pub op_id: i64,
    #[prost(message, repeated, tag = "2")]
    pub tensors: Vec<TensorProto>,
    #[prost(string, tag = "3")]
    pub device_name: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct RegisterFunctionOp {
    /// An encoded `FunctionDef`.
    #[prost(bytes = "bytes", tag = "1")]
    pub function_def: Bytes,
    #[prost(bool, tag = "2")]
    pub is_component_function: bool,
    #[prost(message, optional, tag = "3")]
    pub library: Option<FunctionDefLibrary>,
}

#[derive(Clone, PartialEq, Message)]
pub struct RemoveFunctionOp {
    #[prost(string, tag = "1")]
    pub function_name: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct CleanupFunctionOp {
    #[prost(int64, tag = "1")]
    pub step_id: i64,
}

#[derive(Clone, PartialEq, Message)]
pub struct EnqueueRequest {
    #[prost(fixed64, tag = "1")]
    pub context_id: u64,
    #[prost(message, repeated, tag = "3")]
    pub queue: Vec<QueueItem>,
}

#[derive(Clone, PartialEq, Message)]
pub struct EnqueueResponse {
    #[prost(message, repeated, tag = "1")]
    pub queue_response: Vec<Results>,
}

/// The reply to a queue item and to `RunComponentFunction`: the results' shapes, or with
/// [`NO_HANDLES`] their values.
#[derive(Clone, PartialEq, Message)]
pub struct Results {
    #[prost(message, repeated, tag = "1")]
    pub shape: Vec<TensorShapeProto>,
    #[prost(message, repeated, tag = "2")]
    pub tensor: Vec<TensorProto>,
}

#[derive(Clone, PartialEq, Message)]
pub struct RunComponentRequest {
    #[prost(fixed64, tag = "1")]
    pub context_id: u64,
    #[prost(message, optional, tag = "2")]
    pub operation: Option<Operation>,
    #[prost(int32, repeated, tag = "3")]
    pub output_num: Vec<i32>,
}

#[derive(Clone, PartialEq, Message)]
pub struct RecvTensorRequest {
    #[prost(int64, tag = "1")]
    pub step_id: i64,
    #[prost(string, tag = "2")]
    pub rendezvous_key: String,
    #[prost(int64, tag = "7")]
    pub request_id: i64,
}

#[derive(Clone, PartialEq, Message)]
pub struct RecvTensorResponse {
    #[prost(message, optional, tag = "1")]
    pub tensor: Option<TensorProto>,
    #[prost(bool, tag = "2")]
    pub is_dead: bool,
}

/// A tensorcast extension: one call on an exchange. A message without a request cancels the call
/// that has the tag.
#[derive(Clone, PartialEq, Message)]
pub struct ExchangeRequest {
    #[prost(uint64, tag = "1")]
    pub tag: u64,
    #[prost(message, optional, tag = "2")]
    pub request: Option<RunComponentRequest>,
}

/// A tensorcast extension: the reply to one call on an exchange, which has either results or a
/// status.
#[derive(Clone, PartialEq, Message)]
pub struct ExchangeResponse {
    #[prost(uint64, tag = "1")]
    pub tag: u64,
    #[prost(message, optional, tag = "2")]
    pub results: Option<Results>,
    #[prost(int32, tag = "3")]
    pub code: i32,
    #[prost(string, tag = "4")]
    pub message: String,
}

/// One element of a variant tensor.
#[derive(Clone, PartialEq, Message)]
pub struct VariantData {
    #[prost(string, tag = "1")]
    pub type_name: String,
    #[prost(bytes = "bytes", tag = "2")]
    pub metadata: Bytes,
    #[prost(message, repeated, tag = "3")]
    pub tensors: Vec<TensorProto>,
}
