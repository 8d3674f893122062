//! The copies of a graph that are compiled for the devices as they are. Each is a replica.
//!
//! A `review` brings them up to date: a `survey` finds which to keep and which to add, and the
//! `compiler` makes that one.

pub mod automatic;
mod compiler;
mod review;
mod survey;

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::actors::Executable;
use crate::device::{Device, DeviceName};

pub use compiler::{Compiler, GraphLoader};
pub use survey::Survey;

#[derive(Clone)]
pub struct Replica {
    pub executable: Arc<Executable>,
    pub target: Device,
}

#[derive(Default)]
pub struct Replicas {
    /// That of the devices they were last checked against.
    pub epoch: u64,
    pub list: Vec<Replica>,
    /// Some target has no replica yet.
    pub can_grow: bool,
    /// Targets that failed to compile it in this epoch, or that would change nothing.
    skipped: Vec<Device>,
    /// By target, how often in a row a device has crashed while it compiled.
    crashes: BTreeMap<DeviceName, u32>,
}

impl Replicas {
    /// Those that can take a call.
    pub fn usable(&self) -> impl Iterator<Item = &Replica> {
        self.list.iter().filter(|replica| replica.executable.load().is_some())
    }
}
