//! Which calls a device takes now, which wait, and which are refused.

mod barrier;
mod capacity_waker;
mod gate;
mod model_queues;
mod wait_estimator;

pub use barrier::{Access, Barrier, BarrierPermit};
pub use capacity_waker::{CapacityWaker, CapacityWakers};
pub use gate::{Capacity, Gate, Permit, PermitHolder, QueueEntry, QueuePolicy, Refusal, Waiter};
