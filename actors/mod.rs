//! The actors and the threads that host them. Nothing outside this module names actix.
//!
//! A run is one message to each device actor that takes part, and one more for each tensor that
//! crosses between them. A device runs a segment briefly in its handler and hands what is left to
//! the compute threads. Whichever thread ends the last part fires the done-callback. The supervisor
//! owns the devices and is not on that path.
//!
//! The files here are what the runtime uses, and the folders are the machinery behind them.

mod admission;
mod batch;
mod calls;
mod device;
mod done;
mod events;
mod fleet;
mod forecast;
mod host;
mod lobby;
mod meters;
mod plan;
mod request;
mod run;
pub mod simulator;
mod supervision;
mod supervisor;
mod system;

pub use admission::{Access, Barrier, Bell, Capacity};
pub use batch::{Batcher, Batching, Destination, Evidence, Prover, Subject};
pub use done::{Answer, Ticket, call_back};
pub use events::{DeviceChange, DeviceEvent, DeviceEvents};
pub use fleet::Fleet;
pub use forecast::Forecast;
pub use host::{Hosting, shut_down};
pub use meters::Meters;
pub use plan::Plan;
pub use request::{Request, Router, Terms};
pub use supervision::Supervision;
pub use system::System;
