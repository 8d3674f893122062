//! Tests through the public API and the command line.

mod calls;
#[cfg(feature = "cli")]
mod cli;
mod devices;
mod errors;
mod exports;
mod files;
mod forests;
mod functions;
#[cfg(all(feature = "cli", feature = "pjrt", feature = "remote"))]
mod help;
mod inside;
#[cfg(feature = "stablehlo")]
mod jax;
#[cfg(feature = "json")]
mod json;
mod kernels;
mod layers;
mod lifecycle;
#[cfg(unix)]
mod links;
mod models;
mod npy;
mod numerics;
mod ops;
mod pipelines;
mod plan;
#[cfg(feature = "pjrt")]
mod plugins;
mod products;
mod quantized;
#[cfg(feature = "remote")]
mod remote;
#[cfg(feature = "cli")]
mod server;
mod serving;
mod spans;
mod state;
mod support;
mod tensors;
#[cfg(feature = "testkit")]
mod testkit;
