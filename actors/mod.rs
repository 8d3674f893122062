//! The actors and the threads that host them. Nothing outside this module names actix.
//!
//! A run is one message to each device actor that takes part, and one more for each tensor that
//! crosses between them. A device runs a segment briefly in its handler and hands what is left to
//! the compute threads. Whichever thread ends the last part fires the done-callback. The supervisor
//! owns the devices and is not on that path.

mod arbiter;
mod batch;
mod bell;
mod device;
mod done;
mod errand;
mod events;
mod fleet;
mod forecast;
mod gate;
mod handle;
mod host;
mod incarnation;
mod lanes;
mod membership;
mod messages;
mod meters;
mod pace;
mod part;
mod plan;
mod policy;
mod request;
mod rota;
mod run;
pub mod simulator;
mod site;
mod spin;
mod supervisor;
mod system;
mod tracer;
mod turn;

pub use batch::{Batcher, Batching, Destination, Evidence, Prover, Subject};
pub use bell::Bell;
pub use done::{Answer, Ticket, call_back};
pub use events::{DeviceChange, DeviceEvent, DeviceEvents};
pub use fleet::Fleet;
pub use forecast::Forecast;
pub use gate::Capacity;
pub use host::{Hosting, shut_down};
pub use meters::Meters;
pub use plan::Plan;
pub use policy::Supervision;
pub use request::{Request, Router, Terms};
pub use system::System;
