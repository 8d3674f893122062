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
mod call_counter;
mod device;
mod done;
mod events;
mod executable;
mod host;
mod latency_estimator;
mod meters;
mod pending_calls;
mod protection;
mod request;
mod run;
pub mod simulator;
mod supervision;
mod supervisor;
mod system;
mod system_handle;
mod write_locks;

pub use admission::{Access, Barrier, Capacity, CapacityWaker};
pub use batch::{
    BatchTarget, BatchedFunction, Batcher, Batching, PaddedInput, Padding, Prover, RowIndependence,
};
pub use done::{CallHandle, CallOutput, call_back};
pub use events::{DeviceChange, DeviceEvent, DeviceEvents};
pub use executable::Executable;
pub use host::{Hosting, shut_down, spin_until};
pub use latency_estimator::LatencyEstimator;
pub use meters::Meters;
pub use protection::{Protection, Transaction};
pub use request::{CallOptions, CallRequest, Router};
pub use supervision::Supervision;
pub use system::ActorSystem;
pub use system_handle::SystemHandle;
pub use write_locks::{Claim, Footprint, Use, WriteLocks};
