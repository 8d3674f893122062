//! A function's replicas: the copies of its graph that are compiled for the current devices.
//!
//! A [`ReplicaSet`] routes each call to one of them. When the set is created, and whenever the devices
//! or the load change, `reconcile` brings the replicas up to date: `diff` places the
//! [`PreparedFunction`] to find which replicas to keep and which to add, and `compile` builds the new one.

mod ahead;
mod compile;
mod diff;
mod prepared;
mod reconcile;
mod set;

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::actors::Executable;
use crate::device::{CPU, Device, DeviceName};
use crate::place::Assignment;

pub use ahead::MakeUp;
pub use prepared::PreparedFunction;
pub use set::ReplicaSet;

/// The function as it is compiled for one target.
#[derive(Clone)]
struct Replica {
    executable: Arc<Executable>,
    /// The device that gets the nodes that ask for no other.
    target: Device,
}

impl Replica {
    fn assignment(&self) -> &Assignment {
        self.executable.placement.assignment()
    }

    /// Whether it uses a plugin's device, here or on a worker.
    fn compiles_shapes(&self) -> bool {
        let mut devices = self.assignment().devices.iter();
        devices.any(|device| device.store().is_some() && device.info().device_type() != CPU)
    }
}

#[derive(Default)]
struct Replicas {
    /// The epoch of the devices that the replicas were last reconciled with.
    epoch: u64,
    list: Vec<Replica>,
    /// Whether some target has no replica yet.
    can_grow: bool,
    /// The targets that failed to compile the function in this epoch, or whose replica would repeat
    /// another.
    skipped: Vec<Device>,
    /// For each target, how often in a row a device has crashed while compiling the function.
    crashes: BTreeMap<DeviceName, u32>,
}

impl Replicas {
    /// The replicas that can take a call.
    fn usable(&self) -> impl Iterator<Item = &Replica> {
        self.list.iter().filter(|replica| replica.executable.load().is_some())
    }
}
