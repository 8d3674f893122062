//! The runtime's side of the cost model: it measures the devices, and makes plans for users.

pub mod calibrate;
pub mod planner;
mod probes;
pub mod sample;
