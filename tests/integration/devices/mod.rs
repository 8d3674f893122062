//! Device names, managers, factories, memory and supervision.

mod backends;
mod cases;
pub mod fake;
#[cfg(target_os = "linux")]
pub mod leaks;
mod local;
mod memory;
mod properties;
mod removal;
mod resources;
mod supervision;
