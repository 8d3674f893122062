//! Which calls a device takes now, which wait, and which are refused.

mod barrier;
mod bell;
mod gate;
mod lanes;
mod pace;

pub use barrier::{Access, Barrier, Pass};
pub use bell::{Bell, Bells};
pub use gate::{Capacity, Gate, Guest, Patience, Permit, QueuePlace, Refusal, Waiter};
