//! The trait that brings a type of device to a runtime.

use std::fmt;
use std::sync::Arc;

use super::{Backend, Node};
use crate::device::{Device, MemoryInfo, PhysicalDevice};
use crate::error::Result;
use crate::pool::Pool;

/// One type of device on one platform. Its methods may block: they never run on an actor's thread.
pub trait DeviceFactory: Send + Sync + 'static {
    /// The type of its devices, such as `NPU`.
    fn device_type(&self) -> &str;

    /// The name of the platform, such as the vendor's driver.
    fn platform(&self) -> &str;

    /// Higher is preferred, both among device types and among factories for one type. The default
    /// is TensorFlow's for a pluggable device. The built-in CPU has 60.
    fn priority(&self) -> i32 {
        220
    }

    /// Whether this factory's backends can run a node. The placer puts other nodes on other types
    /// of device. The default is all that the [host backend](DeviceContext::host_backend) can run.
    ///
    /// The runtime drives a loop or branch that is not supported, and gives the backend one part at
    /// a time. The host backend keeps the variables, so support their ops only if you hand those
    /// ops to the host backend.
    fn supports(&self, node: Node<'_>) -> bool {
        node.has_host_kernel()
    }

    /// The hardware that is present.
    fn physical_devices(&self) -> Result<Vec<PhysicalDevice>>;

    /// The memory of the physical device at that index.
    fn memory(&self, index: usize) -> Result<MemoryInfo>;

    /// Makes the backend for a logical device: when it joins, and again after each crash.
    fn create_backend(&self, context: &DeviceContext) -> Result<Arc<dyn Backend>>;
}

/// What a new backend is for, and what it may use.
pub struct DeviceContext {
    pub(super) device: Device,
    pub(super) physical_index: usize,
    pub(super) host: Arc<dyn Backend>,
    #[cfg_attr(not(feature = "pjrt"), expect(dead_code))]
    pub(crate) pool: Pool,
}

impl DeviceContext {
    /// The logical device, with its memory budget and resources.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The index of the factory's physical device that the logical device is on.
    pub fn physical_index(&self) -> usize {
        self.physical_index
    }

    /// The CPU's kernels, working within this device's memory budget and resources. A backend can
    /// hand it any partition that it does not want to run itself.
    pub fn host_backend(&self) -> Arc<dyn Backend> {
        self.host.clone()
    }
}

impl fmt::Debug for DeviceContext {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeviceContext")
            .field("device", &self.device)
            .field("physical_index", &self.physical_index)
            .finish_non_exhaustive()
    }
}
