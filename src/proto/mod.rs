//! The parts of TensorFlow's protobuf messages that we read, written from their field numbers.

mod bundle;
mod chunks;
#[cfg(feature = "remote")]
pub mod eager;
mod example;
mod footprint;
mod framework;
mod saved_model;
pub mod schema;
pub mod serving;
pub mod text;
#[cfg(feature = "pjrt")]
pub mod xla;

pub use bundle::*;
pub use chunks::*;
pub use example::*;
pub use footprint::decoded_footprint;
pub use framework::*;
pub use saved_model::*;
