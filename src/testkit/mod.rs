#![doc = include_str!("../../docs/testing.md")]

mod clock;
pub mod conformance;
mod executor;
mod faults;
mod flow;
mod hardware;
mod network;
mod sim;
mod simulation;
#[cfg(feature = "remote")]
mod workers;
mod world;

pub use flow::{Event, Flow, Kind, Pattern};
pub use hardware::SimDevice;
pub use network::{Hold, Point};
pub use sim::Sim;
pub use simulation::Simulation;
