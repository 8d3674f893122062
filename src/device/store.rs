//! Values that a device keeps out of the host's reach: on a worker, or in a plugin's memory.

use std::any::Any;
use std::sync::Arc;

use futures::future::BoxFuture;

use super::Device;
use crate::error::{Result, error};
use crate::graph::Node;
use crate::tensor::{DType, Tensor};

/// The outcome of work that goes on elsewhere. It can be polled from any thread, and from inside
/// its own waker. Dropping it abandons the work.
pub(crate) type Pending<T> = BoxFuture<'static, Result<T>>;

/// A tensor or a variable that a device holds. It is released there when it is dropped.
pub(crate) trait DeviceBuffer: Any + Send + Sync {
    fn dtype_and_shape(&self) -> (DType, &[usize]);

    /// Whether a plugin holds the buffer, rather than a worker. A plugin's device counts the memory
    /// already.
    fn is_local(&self) -> bool;

    /// Whether the buffer is on that device, or on that device's worker.
    fn is_colocated_with(&self, device: &Device) -> bool;

    /// Copies the value to the host. A variable may have no value.
    fn fetch(self: Arc<Self>) -> Pending<Option<Tensor>>;
}

/// What the runtime can ask of a worker's or a plugin's device, besides running functions.
pub(crate) trait DeviceStore: Send + Sync {
    fn supports(&self, node: &Node) -> bool;

    /// Whether the device has stopped answering, although it has not been given up yet.
    fn is_stalled(&self) -> bool {
        false
    }

    /// Copies a tensor to the device.
    fn put(&self, tensor: Tensor) -> Pending<Tensor>;

    /// Makes the variable or table that a node declares.
    fn create(&self, handle: &Node, value: Option<Tensor>) -> Pending<Tensor>;
}

impl Tensor {
    /// Wraps a device buffer as a tensor, for a run's slots, a handle or a variable's cell. Neither
    /// a kernel nor a user ever sees such a tensor.
    #[cfg(any(feature = "remote", feature = "pjrt"))]
    pub(crate) fn from_device_buffer(value: Arc<dyn DeviceBuffer>) -> Self {
        Self::from_opaque(DType::Resource, Arc::new(value))
    }

    #[inline]
    pub(crate) fn device_buffer(&self) -> Option<&Arc<dyn DeviceBuffer>> {
        if self.dtype() == DType::Resource { self.opaque() } else { None }
    }

    /// Fetches the value if this tensor wraps a device buffer, and otherwise returns the tensor.
    pub(crate) async fn fetch_to_host(self) -> Result<Self> {
        let Some(value) = self.device_buffer() else { return Ok(self) };
        value
            .clone()
            .fetch()
            .await?
            .ok_or_else(|| error!(FailedPrecondition, "the variable has no value"))
    }
}

impl Device {
    /// Whether work should go to another device for now, if it can.
    #[inline]
    pub(crate) fn is_stalled(&self) -> bool {
        self.store().is_some_and(|store| store.is_stalled())
    }

    /// Converts a tensor to the form in which this device holds it.
    pub(crate) async fn upload(&self, tensor: Tensor) -> Result<Tensor> {
        match self.store() {
            Some(store) => store.put(tensor).await,
            None => Ok(tensor),
        }
    }
}
