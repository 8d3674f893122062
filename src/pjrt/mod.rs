//! Devices from PJRT plugins: the shared libraries through which XLA reaches GPUs, TPUs and others.
#![doc = include_str!("../../docs/plugins.md")]

mod backend;
mod block;
mod engine;
mod ffi;
mod host;
mod jax;
mod lane;
mod lower;
mod plugin;
mod run;
mod stretch;

pub use ffi::Setting;
pub use plugin::{LoadPlugin, Plugin, PluginStats};
