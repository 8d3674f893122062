//! A prediction, as users see it.

use std::time::Duration;

use super::DeviceProperties;
use crate::device::DeviceName;

/// Where one call of a function would run, how long it would take and how much memory it would need.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Plan {
    /// The time of a call that has the devices to itself. Do not trust the figure if there are
    /// [`gaps`](Self::gaps).
    pub latency: Duration,
    /// The most calls a second that this placement could serve, as set by its busiest processor or
    /// link.
    pub calls_per_second: f64,
    /// The latency with automatic placement. It is given only if this plan was made without
    /// automatic placement, and automatic placement would be faster, or would fit where this plan
    /// does not.
    pub latency_if_automatic: Option<Duration>,
    /// Every device of the cluster, the preferred first.
    pub devices: Vec<DeviceLoad>,
    /// The nodes as they are after fusion, each after the nodes that it reads.
    pub ops: Vec<PlannedOp>,
    /// The values that cross between devices, or between a device and the caller.
    pub transfers: Vec<Transfer>,
    /// The shape of each of the function's outputs, where that is known.
    pub output_shapes: Vec<Option<Vec<usize>>>,
    /// The nodes that could not be estimated.
    pub gaps: Vec<Gap>,
    /// What had to be assumed about the inputs and the hardware, and requests that match no device.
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
    /// The device's full name.
    pub name: DeviceName,
    /// The device's properties, as they were described or measured.
    pub properties: DeviceProperties,
    /// How long the device works in one call.
    pub busy: Duration,
    /// The bytes of the device's constants and variables.
    pub weights: u64,
    /// The bytes of the weights, plus the most that one call has on the device at a time.
    pub peak_memory: u64,
}

impl DeviceLoad {
    /// Whether the peak is within the device's memory.
    pub fn fits(&self) -> bool {
        self.properties.memory.is_none_or(|limit| self.peak_memory <= limit)
    }
}

/// A node, with the nodes that are fused into it. Times, operations and bytes moved are totals over
/// all its runs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PlannedOp {
    /// The node's name in its function.
    pub name: String,
    /// The op and the ops that are fused into it, such as `Conv2D+BiasAdd+Relu`.
    pub op: String,
    /// The dtype and shape of the first result, or an empty string if they are not known.
    pub result: String,
    /// The position of the op's device in [`Plan::devices`].
    pub device: usize,
    /// Ops with the same segment number run one after another, without waiting for other devices.
    pub segment: usize,
    /// The positions in [`Plan::ops`] of the ops that this op reads. The first ops in a loop or a
    /// branch read the loop or branch node, and the ops after that node read the last ops inside
    /// it.
    pub inputs: Vec<usize>,
    /// When the op starts, counted from the start of the call.
    pub start: Duration,
    /// How long the op runs.
    pub duration: Duration,
    /// How often the op runs in a call. The number is a fraction in a branch that may not be taken.
    pub runs: f64,
    /// The number of arithmetic operations. A multiply-add counts as two.
    pub operations: f64,
    /// The bytes that the op reads and writes, weights included.
    pub bytes_moved: f64,
    /// The bytes that one run allocates.
    pub memory: u64,
    /// Whether the op is on the [critical path](Plan::critical_path).
    pub is_critical: bool,
}

/// A value that crosses between two devices, or between a device and the caller.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Transfer {
    /// The name of the node that makes the value.
    pub name: String,
    /// The sender's position in [`Plan::devices`], or `None` for the caller.
    pub from: Option<usize>,
    /// The receiver's position in [`Plan::devices`], or `None` for the caller.
    pub to: Option<usize>,
    /// The value's size.
    pub bytes: u64,
    /// How often the value is sent in a call.
    pub count: f64,
    /// When the transfer starts, counted from the start of the call.
    pub start: Duration,
    /// The total time of all [`count`](Self::count) transfers.
    pub duration: Duration,
}

/// A node whose cost is not known. The node is charged at least one op's overhead and a pass over
/// its inputs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Gap {
    /// The node's name in its function.
    pub name: String,
    /// The node's op.
    pub op: String,
    /// What is missing, and what was counted instead.
    pub reason: String,
}
