#![doc = include_str!("../README.md")]

// Each layer imports only from the layers above it here. `tests/integration/layers.rs` checks the
// order.
mod error;
mod sync;

mod files;
mod pool;
mod proto;
mod tensor;

mod graph;

pub mod device;
mod kernels;
mod saved_model;
#[cfg(feature = "stablehlo")]
mod stablehlo;

pub mod builder;
mod optimize;
mod place;
mod trace;

mod partition;

pub mod backend;

mod cpu;
#[cfg(feature = "pjrt")]
pub mod pjrt;
#[cfg(feature = "remote")]
mod remote;

pub mod plan;
mod rows;

#[path = "../actors/mod.rs"]
mod actors;

mod runtime;

#[cfg(feature = "bench")]
pub mod bench;
#[cfg(feature = "json")]
pub mod json;
pub mod repository;
#[cfg(feature = "testkit")]
pub mod testkit;
#[cfg(feature = "remote")]
pub mod worker;

#[cfg(feature = "server")]
pub mod server;

#[cfg(doctest)]
#[doc = include_str!("../docs/devices.md")]
struct DevicesPage;

#[cfg(doctest)]
#[doc = include_str!("../docs/functions.md")]
struct FunctionsPage;

#[cfg(all(doctest, feature = "pjrt"))]
#[doc = include_str!("../docs/plugins.md")]
struct PluginsPage;

#[cfg(all(doctest, feature = "testkit"))]
#[doc = include_str!("../docs/recovery.md")]
struct RecoveryPage;

#[cfg(all(doctest, feature = "remote"))]
#[doc = include_str!("../docs/remote.md")]
struct RemotePage;

#[cfg(all(doctest, feature = "server"))]
#[doc = include_str!("../docs/serving.md")]
struct ServingPage;

#[cfg(doctest)]
#[doc = include_str!("../docs/state.md")]
struct StatePage;

pub use actors::{Batching, DeviceChange, DeviceEvent, DeviceEvents, Supervision};

pub use device::handle::{Argument, TensorHandle};
pub use error::{Code, Error, Result};
pub use half::{bf16, f16};
#[cfg(all(fuzzing, feature = "text"))]
pub use kernels::SentencepieceOps;
#[cfg(fuzzing)]
pub use kernels::run_forest;
#[cfg(all(fuzzing, feature = "text"))]
pub use kernels::run_tokenizer;
pub use num_complex::Complex;
#[cfg(all(fuzzing, feature = "stablehlo"))]
pub use optimize::translate_stablehlo;
pub use optimize::{NumericCheck, Optimizer, Precision};
pub use place::{PlacedNode, Placement};
pub use pool::ComputePool;
pub use runtime::{
    Call, DeviceSpec, Devices, Function, FunctionService, Instantiate, Library, LiveModel, Load,
    Model, ModelInfo, NodeInfo, Outputs, Planner, RecoveryStatus, Runtime, RuntimeBuilder,
    SignatureInfo, TensorSpec, VariableInfo, Variables,
};
#[cfg(fuzzing)]
pub use saved_model::fuzzing;
pub use tensor::{DType, Element, PartialShape, Tensor, npy};
/// The token that [`Call::cancel_with`] takes. The type is `tokio-util`'s, and works without tokio.
#[doc(no_inline)]
pub use tokio_util::sync::CancellationToken;
pub use trace::{Activity, Trace, TraceEvent};
#[cfg(feature = "remote")]
pub use {remote::Credentials, runtime::Connect};
