//! Which calls a device takes now, which wait, and which are refused.

mod bell;
mod gate;
mod lanes;
mod pace;

pub use bell::{Bell, Bells};
pub use gate::{Capacity, Gate, Guest, Patience, Permit, QueuePlace, Refusal, Waiter};
