//! The messages of TensorFlow Serving's API and of its configuration files.

mod config;
mod inference;
#[cfg(feature = "server")]
mod management;
pub mod schema;

pub use config::*;
pub use inference::*;
#[cfg(feature = "server")]
pub use management::*;
