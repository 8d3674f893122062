//! Devices from PJRT plugins: the shared libraries through which XLA reaches GPUs, TPUs and others.
//!
//! [`Plugin::load`] gives a device factory. `docs/plugins.md` says what runs on its devices, and how.

mod backend;
mod block;
mod cluster;
mod engine;
mod ffi;
mod gpu;
mod health;
mod host;
mod lower;
mod plugin;
mod run;
mod thread;

pub use ffi::Setting;
pub use plugin::{LoadPlugin, Plugin, PluginStats};
