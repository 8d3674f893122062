//! One incarnation of a device: its actor, the messages that it takes, and what its runs share.

mod actor;
mod fair_queue;
mod handle;
mod messages;
mod shared;

pub use actor::DeviceActor;
pub use handle::{CompiledPart, DeviceHandle};
pub use messages::{CheckHealth, Deliver, Execute, Stop};
pub use shared::DeviceShared;
