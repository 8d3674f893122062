//! What a user's kernel may use while it runs.

use std::fmt;

use crate::device::{Device, Resources};
use crate::error::{Result, error};
use crate::kernels::{Context, Denormals, List, list};
use crate::tensor::{DType, Element, Reservation, Tensor};

/// The compute threads, the memory budget and the resources, as one call of a
/// [`Kernel`](super::Kernel) has them.
pub struct KernelContext<'a, 'run> {
    pub(crate) inner: &'a Context<'run>,
    pub(crate) device: &'a Device,
    pub(crate) resources: &'a Resources,
}

impl KernelContext<'_, '_> {
    /// The device that the node runs on.
    pub fn device(&self) -> &Device {
        self.device
    }

    /// The resources of the node's model or library, such as a vocabulary that its init op fills.
    ///
    /// They are in the host's memory, all of the model's functions share them on any device, and they
    /// are dropped with the model. [`Tensor::from_resource`] makes a handle to pass between ops.
    pub fn resources(&self) -> &Resources {
        self.resources
    }

    /// Makes a tensor, and has `fill` write its elements on the compute threads.
    ///
    /// `fill` is given parts that start as zeros, each with the index of its first element. A part is
    /// a whole multiple of `unit` elements. `nanos` is about the time that one element takes, and
    /// decides into how many parts the work is split.
    ///
    /// This fails if the tensor does not fit in the memory budget, or the call is cancelled or late.
    pub fn fill<T: Element + Default>(
        &self,
        shape: impl AsRef<[usize]>,
        unit: usize,
        nanos: usize,
        fill: impl Fn(usize, &mut [T]) + Sync,
    ) -> Result<Tensor> {
        let mut tensor = self.inner.allocate(T::DTYPE, shape.as_ref())?;
        self.inner.fill(tensor.words_mut(), unit.max(1), nanos.max(1), &|start, part| {
            let _mode = Denormals::KEPT.enter();
            // A reused buffer holds another call's data.
            part.fill_with(T::default);
            fill(start, part)
        })?;
        Ok(tensor)
    }

    /// Counts memory of the kernel's own against the device, until the reservation is dropped.
    pub fn reserve(&self, bytes: usize) -> Result<Reservation> {
        self.inner.reserve(bytes)
    }

    /// Fails if the call is cancelled or late. A long loop should ask about once a millisecond.
    pub fn check_cancelled(&self) -> Result<()> {
        self.inner.cancellation.poll()
    }

    /// The items of a tensor list, such as a `tf.TensorArray`. This fails if one has not been set.
    pub fn list_items(&self, tensor_list: &Tensor) -> Result<Vec<Tensor>> {
        let item = |(index, item): (usize, &Option<Tensor>)| {
            item.clone().ok_or_else(|| error!(InvalidArgument, "item {index} has not been set"))
        };
        list(tensor_list)?.items.iter().enumerate().map(item).collect()
    }

    /// Makes a tensor list of items that all have this dtype.
    pub fn make_list(&self, dtype: DType, items: Vec<Tensor>) -> Result<Tensor> {
        let mut list = List::new(dtype, &Tensor::scalar(-1))?;
        list.items.resize(self.inner, items.len())?;
        for (index, mut item) in items.into_iter().enumerate() {
            list.check(&item)?;
            item.charge_to(self.device.memory())?;
            list.items.set(self.inner, index, Some(item))?;
        }
        Ok(list.into_tensor())
    }
}

impl fmt::Debug for KernelContext<'_, '_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KernelContext").field("device", self.device).finish_non_exhaustive()
    }
}
