//! A prediction, as users see it.

use std::time::Duration;

use super::DeviceProperties;
use crate::device::DeviceName;

/// Where one call of a function would run, how long it would take and how much memory it would need.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Plan {
    /// For a call that has the devices to itself. It is not to be trusted if there are
    /// [`gaps`](Self::gaps).
    pub latency: Duration,
    /// The most that this placement could serve: its busiest processor or link sets that.
    pub calls_per_second: f64,
    /// The latency with automatic placement, if this plan was made without it, and that would fit
    /// where this does not or be faster.
    pub latency_if_automatic: Option<Duration>,
    /// Every device of the cluster, the preferred first.
    pub devices: Vec<DeviceLoad>,
    /// The nodes as they are after fusion, each after those that it reads.
    pub ops: Vec<PlannedOp>,
    /// The values that cross between devices, or between a device and the caller.
    pub transfers: Vec<Transfer>,
    /// The shape of each of the function's outputs, where that is known.
    pub output_shapes: Vec<Option<Vec<usize>>>,
    /// The nodes that could not be estimated.
    pub gaps: Vec<Gap>,
    /// What had to be made up about the inputs and the hardware, and requests that match no device.
    pub assumptions: Vec<String>,
}

impl Plan {
    /// Whether every device stays within its memory.
    pub fn fits(&self) -> bool {
        self.devices.iter().all(DeviceLoad::fits)
    }

    /// The ops that the latency waits for, in order.
    pub fn critical_path(&self) -> impl Iterator<Item = &PlannedOp> {
        self.ops.iter().filter(|op| op.is_critical)
    }
}

/// One device's share of a [`Plan`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceLoad {
    /// Its full name.
    pub name: DeviceName,
    /// As it was described or measured.
    pub properties: DeviceProperties,
    /// How long it works in one call.
    pub busy: Duration,
    /// The bytes of its constants and variables.
    pub weights: u64,
    /// Those, and the most that one call has there at a time.
    pub peak_memory: u64,
}

impl DeviceLoad {
    /// Whether the peak is within its memory.
    pub fn fits(&self) -> bool {
        self.properties.memory.is_none_or(|limit| self.peak_memory <= limit)
    }
}

/// A node, with those that are fused into it. Its amounts are of all its runs together.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PlannedOp {
    /// Its name in its function.
    pub name: String,
    /// Such as `Conv2D+BiasAdd+Relu`.
    pub op: String,
    /// The dtype and shape of its first result, or nothing if that is not known.
    pub result: String,
    /// A position in [`Plan::devices`].
    pub device: usize,
    /// Ops with the same number here run one after another, without hearing from other devices.
    pub segment: usize,
    /// The positions in [`Plan::ops`] of those that it reads. The first ops in a loop or a branch
    /// read that, and what follows it reads its last ones.
    pub inputs: Vec<usize>,
    /// From the start of the call.
    pub start: Duration,
    /// How long it runs.
    pub duration: Duration,
    /// How often it runs in a call: a fraction in a branch that may not be taken.
    pub runs: f64,
    /// Its arithmetic. A multiply-add counts as two.
    pub operations: f64,
    /// What it reads and writes, weights included.
    pub bytes_moved: f64,
    /// The bytes that one run allocates.
    pub memory: u64,
    /// Whether it is on the [critical path](Plan::critical_path).
    pub is_critical: bool,
}

/// A value on its way. `None` for a device is the caller.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Transfer {
    /// The node that makes it.
    pub name: String,
    /// A position in [`Plan::devices`].
    pub from: Option<usize>,
    /// Likewise.
    pub to: Option<usize>,
    /// Its size.
    pub bytes: u64,
    /// How often it is sent in a call.
    pub count: f64,
    /// From the start of the call.
    pub start: Duration,
    /// Of all those times together.
    pub duration: Duration,
}

/// A node whose cost is not known. It counts as no less than a step and a pass over its inputs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Gap {
    /// Its name in its function.
    pub name: String,
    /// Its op.
    pub op: String,
    /// What is missing, and what was counted instead.
    pub reason: String,
}
