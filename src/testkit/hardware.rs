//! Descriptions of simulated devices and links.

use std::sync::Arc;

use crate::backend::{Backend, DeviceContext, DeviceFactory, Node};
use crate::device::{MemoryInfo, PhysicalDevice};
use crate::error::Result;

/// The memory of a simulated device that is given no limit.
const DEFAULT_MEMORY: u64 = 16 << 30;

/// A device that computes real values with the CPU's kernels, and takes virtual time for them. A
/// name converts into one.
#[derive(Clone, Debug)]
#[must_use]
pub struct SimDevice {
    pub(super) name: String,
    pub(super) speed: f64,
    pub(super) memory: Option<u64>,
    pub(super) ops: Option<Vec<String>>,
}

impl SimDevice {
    /// The name may have any type and task, such as `NPU:0` or
    /// `/job:worker/replica:0/task:1/device:GPU:0`. A type that has a factory gets its backend from
    /// that factory. Any other type is preferred to the CPU.
    pub fn new(name: &str) -> Self {
        Self { name: name.to_owned(), speed: 1.0, memory: None, ops: None }
    }

    /// At a speed of 1, a segment takes 2 µs and about a nanosecond for each simple operation on an
    /// element. A device does one thing at a time.
    pub fn speed(self, speed: f64) -> Self {
        Self { speed, ..self }
    }

    /// The device's memory limit in bytes.
    pub fn memory_limit(self, bytes: u64) -> Self {
        Self { memory: Some(bytes), ..self }
    }

    /// The only ops that the device's type has kernels for. Give them with the first device of a
    /// new type.
    pub fn only_ops<S: Into<String>>(self, ops: impl IntoIterator<Item = S>) -> Self {
        Self { ops: Some(ops.into_iter().map(Into::into).collect()), ..self }
    }
}

impl<S: AsRef<str> + ?Sized> From<&S> for SimDevice {
    fn from(name: &S) -> Self {
        Self::new(name.as_ref())
    }
}

pub(super) struct SimFactory {
    pub device_type: String,
    pub ops: Option<Vec<String>>,
}

impl DeviceFactory for SimFactory {
    fn device_type(&self) -> &str {
        &self.device_type
    }

    fn platform(&self) -> &str {
        "simulation"
    }

    fn supports(&self, node: Node<'_>) -> bool {
        node.has_host_kernel()
            && self.ops.as_ref().is_none_or(|ops| ops.iter().any(|op| op == node.op()))
    }

    fn physical_devices(&self) -> Result<Vec<PhysicalDevice>> {
        Ok(vec![PhysicalDevice::new("simulated")])
    }

    fn memory(&self, _: usize) -> Result<MemoryInfo> {
        Ok(MemoryInfo::new(DEFAULT_MEMORY, u64::MAX))
    }

    fn create_backend(&self, context: &DeviceContext) -> Result<Arc<dyn Backend>> {
        Ok(context.host_backend())
    }
}
