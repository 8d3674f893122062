//! A function's replicas: the copies of its graph that are compiled for the current devices.
//!
//! A [`ReplicaSet`] routes each call to one of them. When the set is created, and whenever the devices
//! or the load change, `reconcile` brings the replicas up to date: `diff` places the
//! [`PreparedFunction`] to find which replicas to keep and which to add, and `compile` builds the new one.

mod compile;
mod diff;
mod prepared;
mod reconcile;
mod set;

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::actors::Executable;
use crate::device::{Device, DeviceName};
use crate::place::Assignment;

pub use prepared::{GraphLoader, PreparedFunction};
pub use set::ReplicaSet;

#[derive(Clone)]
struct Replica {
    executable: Arc<Executable>,
    target: Device,
}

impl Replica {
    fn assignment(&self) -> &Assignment {
        self.executable.placement.assignment()
    }
}

#[derive(Default)]
struct Replicas {
    /// That of the devices they were last checked against.
    epoch: u64,
    list: Vec<Replica>,
    /// Some target has no replica yet.
    can_grow: bool,
    /// Targets that failed to compile it in this epoch, or that would change nothing.
    skipped: Vec<Device>,
    /// By target, how often in a row a device has crashed while it compiled.
    crashes: BTreeMap<DeviceName, u32>,
}

impl Replicas {
    /// Those that can take a call.
    fn usable(&self) -> impl Iterator<Item = &Replica> {
        self.list.iter().filter(|replica| replica.executable.load().is_some())
    }
}
