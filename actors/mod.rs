//! The actors and the threads that host them. Nothing outside this module names actix.
//!
//! A call is one message to a device actor. The device runs it briefly in its handler, hands what
//! is left to the compute threads, and whichever thread finishes it fires the done-callback. The
//! supervisor owns the devices and is not on that path.

mod arbiter;
mod device;
mod done;
mod events;
mod fleet;
mod gate;
mod handle;
mod incarnation;
mod messages;
mod policy;
mod run;
mod site;
mod spin;
mod supervisor;
mod system;

pub use done::{Ticket, call_back};
pub use events::{DeviceChange, DeviceEvent, DeviceEvents};
pub use fleet::{Fleet, Job};
pub use handle::{DeviceHandle, Instance};
pub use policy::Supervision;
pub use run::Request;
pub use system::{Hosting, System};
