//! Tests through the public API and the command line.

mod calls;
#[cfg(feature = "cli")]
mod cli;
mod devices;
mod errors;
mod functions;
mod layers;
mod lifecycle;
mod models;
mod npy;
mod ops;
mod plan;
mod spans;
mod state;
mod support;
mod tensors;
#[cfg(feature = "testkit")]
mod testkit;
