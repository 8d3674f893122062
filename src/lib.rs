#![doc = include_str!("../README.md")]

// Each layer imports only from those above it here. `tests/integration/layers.rs` holds that.
mod error;

mod pool;
mod proto;
mod tensor;

mod graph;

pub mod device;
mod kernels;
mod saved_model;

mod optimize;

pub mod backend;

mod cpu;

#[path = "../actors/mod.rs"]
mod actors;

mod runtime;

#[cfg(doctest)]
#[doc = include_str!("../docs/devices.md")]
struct DevicesPage;

pub use actors::{DeviceChange, DeviceEvent, DeviceEvents, Supervision};
pub use error::{Code, Error, Result};
pub use half::{bf16, f16};
pub use runtime::{
    Call, DeviceSpec, Devices, Function, Load, Model, ModelInfo, Outputs, Runtime, RuntimeBuilder,
    SignatureInfo, TensorSpec, VariableInfo,
};
pub use tensor::{DType, Element, PartialShape, Tensor, npy};
