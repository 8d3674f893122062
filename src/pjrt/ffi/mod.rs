//! The plugin boundary: PJRT's C interface, and safe types that own each of its objects.
//!
//! A plugin is trusted to keep to `pjrt_c_api.h`. Nothing outside this module sees a pointer.

#![allow(unsafe_code)]

mod abi;
mod api;
mod buffer;
mod client;
mod event;
mod executable;
mod setting;

pub use api::Api;
pub use buffer::{Buffer, Type, element_code};
pub use client::{Client, PjrtDevice};
pub use executable::Executable;
pub use setting::Setting;
