//! Tensors that stay on a device.

use std::any::Any;
use std::fmt;
use std::sync::{Arc, OnceLock, Weak};

use futures::executor::block_on;
use parking_lot::Mutex;

use super::{
    Device, DeviceManager, DeviceState, Migratable, Pending, Registration, StaticDeviceManager,
};
use crate::error::{Code, Error, Result, bail, error};
use crate::tensor::{DType, Reservation, Shape, Tensor, element_count};

/// A tensor that lives on a device, and counts against its memory until the last clone is dropped.
///
/// It comes from [`Call::keep_on_device`](crate::Call::keep_on_device) or
/// [`Devices::put`](crate::Devices::put), and any call takes it as an [`Argument`]. If its device
/// is removed it moves to another. If its device crashes, it is computed again when it is next used.
/// If it cannot be, every use of it is [`Code::DataLoss`](crate::Code::DataLoss) and says why.
///
/// ```
/// use tensorcast::Tensor;
///
/// # futures::executor::block_on(async {
/// # let runtime = tensorcast::Runtime::builder().start().await?;
/// let classify = runtime.load("examples/digits/model").await?.default_signature()?;
/// let one = Tensor::from_vec([1, 8, 8], [0f32, 0., 0., 14., 16., 2., 0., 0.].repeat(8))?;
/// let pixels = runtime.devices().put("CPU:0", one).await?;
/// let kept = classify.call_positional([&pixels]).keep_on_device().await?;
/// assert_eq!(kept["digit"].fetch().await?.as_slice::<i64>()?, [1]);
/// # Ok::<(), tensorcast::Error>(())
/// # }).unwrap();
/// ```
#[derive(Clone)]
pub struct TensorHandle(Arc<HandleInner>);

struct HandleInner {
    dtype: DType,
    shape: Shape,
    location: Mutex<TensorLocation>,
    lineage: OnceLock<Arc<dyn Lineage>>,
}

/// How a handle's tensor is had again after a crash.
pub(crate) trait Lineage: Any + Send + Sync {
    /// Gives the handle a [replacement](TensorHandle::replace_with).
    fn restore(self: Arc<Self>) -> Pending<()>;

    /// Offers the value, which is in the host's memory on its way to another device.
    fn keep_copy(&self, tensor: &Tensor);
}

pub(crate) struct WeakHandle(Weak<HandleInner>);

impl WeakHandle {
    pub fn upgrade(&self) -> Option<TensorHandle> {
        self.0.upgrade().map(TensorHandle)
    }
}

struct TensorLocation {
    device: Device,
    /// This is `None` once the device has ended, or the tensor has been replaced.
    held: Option<HeldTensor>,
    /// The value in the host's memory or on another device, once the device no longer has it.
    replacement: Option<Argument>,
}

struct HeldTensor {
    tensor: Tensor,
    _charge: Reservation,
    _registration: Registration,
}

impl TensorHandle {
    pub(crate) fn new(device: &Device, tensor: Tensor, from_run: bool) -> Result<Self> {
        let location =
            Mutex::new(TensorLocation { device: device.clone(), held: None, replacement: None });
        let (dtype, shape) = tensor
            .device_buffer()
            .map_or((tensor.dtype(), tensor.shape()), |value| value.dtype_and_shape());
        let lineage = OnceLock::new();
        let inner = Arc::new(HandleInner { dtype, shape: shape.into(), location, lineage });
        let mut location = inner.location.lock();
        match inner.store_on(&mut location, device, tensor.clone(), from_run) {
            Err(_) if from_run && device.has_crashed_in_process() => {
                location.replacement = Some(tensor.into())
            }
            outcome => outcome?,
        }
        drop(location);
        Ok(Self(inner))
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.0.dtype
    }

    /// The size of each dimension.
    pub fn shape(&self) -> &[usize] {
        &self.0.shape
    }

    /// The device that holds the tensor now, or held it last.
    pub fn device(&self) -> Device {
        match &*self.0.location.lock() {
            TensorLocation { replacement: Some(Argument::Handle(other)), .. } => other.device(),
            TensorLocation { device, .. } => device.clone(),
        }
    }

    /// Brings the value to the caller. Nothing is copied from a device in this process.
    pub async fn fetch(&self) -> Result<Tensor> {
        loop {
            match async { self.value()?.fetch_to_host().await }.await {
                Ok(tensor) => return Ok(tensor),
                Err(error) => match self.lineage().filter(|_| self.is_lost()) {
                    Some(lineage) => lineage.clone().restore().await?,
                    // If the worker was lost meanwhile, that explains more than the fetch's own error.
                    None => return self.value().and(Err(error)),
                },
            }
        }
    }

    /// The tensor as its device holds it.
    pub(crate) fn value(&self) -> Result<Tensor> {
        let TensorLocation { device, held, replacement } = &*self.0.location.lock();
        if let Some(replacement) = replacement {
            return replacement.value();
        }
        match device.check() {
            Err(_) if device.has_crashed_in_process() => {}
            Err(cause) if device.state() == DeviceState::Crashed => {
                bail!(DataLoss, "a handle's tensor is gone, because {}", cause.message())
            }
            outcome => outcome?,
        }
        Ok(held.as_ref().expect("only a device that has ended releases a tensor").tensor.clone())
    }

    /// Whether a crash has taken the tensor.
    pub(crate) fn is_lost(&self) -> bool {
        self.value().is_err_and(|error| error.code() == Code::DataLoss)
    }

    pub(crate) fn lineage(&self) -> Option<&Arc<dyn Lineage>> {
        self.0.lineage.get()
    }

    pub(crate) fn set_lineage(&self, lineage: Arc<dyn Lineage>) {
        self.0.lineage.get_or_init(|| lineage);
    }

    pub(crate) fn replace_with(&self, value: Argument) {
        let _dropped_unlocked = self.0.location.lock().replacement.replace(value);
    }

    pub(crate) fn downgrade(&self) -> WeakHandle {
        WeakHandle(Arc::downgrade(&self.0))
    }
}

impl HandleInner {
    fn store_on(
        self: &Arc<Self>,
        location: &mut TensorLocation,
        device: &Device,
        tensor: Tensor,
        from_run: bool,
    ) -> Result<()> {
        let bytes = match tensor.device_buffer() {
            Some(value) if value.is_local() => 0,
            Some(_) => element_count(&self.shape)? * self.dtype.footprint(),
            None => tensor.footprint(),
        };
        let charge = device.memory().reserve(bytes as u64)?;
        let registration = device.register(Arc::downgrade(self) as _, from_run);
        let registration =
            registration.ok_or_else(|| error!(Unavailable, "{} is not serving", device.name()))?;
        (location.device, location.held) = (
            device.clone(),
            Some(HeldTensor { tensor, _charge: charge, _registration: registration }),
        );
        Ok(())
    }

    /// Returns `None` if the tensor is no longer on that device.
    fn fetch_from(&self, from: &Device) -> Result<Option<Tensor>> {
        let held = match &*self.location.lock() {
            location @ TensorLocation { held: Some(HeldTensor { tensor, .. }), .. }
                if location.is_on(from) =>
            {
                tensor.clone()
            }
            _ => return Ok(None),
        };
        // Calls take the lock, so the lock is not held during the wait for the network.
        block_on(held.fetch_to_host()).map(Some)
    }
}

impl TensorLocation {
    fn is_on(&self, device: &Device) -> bool {
        self.device == *device && device.check().is_ok()
    }
}

impl Migratable for HandleInner {
    fn migrate(self: Arc<Self>, from: &Device, devices: &StaticDeviceManager) -> Result<()> {
        let Some(tensor) = self.fetch_from(from)? else { return Ok(()) };
        let mut others = devices.list();
        others.retain(Device::is_serving);
        others.sort_by_key(|other| {
            let is_far = other.name().address_space() != from.name().address_space();
            (is_far, other.info().device_type() != from.info().device_type())
        });
        let mut refusal: Error = error!(Unavailable, "no other device is serving");
        for other in &others {
            if let Some(lineage) = self.lineage.get().filter(|_| !other.is_in_process()) {
                lineage.keep_copy(&tensor);
            }
            let moved = block_on(other.upload(tensor.clone())).and_then(|kept| {
                let mut location = self.location.lock();
                if location.is_on(from) {
                    self.store_on(&mut location, other, kept, false)
                } else {
                    Ok(())
                }
            });
            match moved {
                Ok(()) => return Ok(()),
                Err(error) => refusal = error,
            }
        }
        Err(refusal.within(format_args!("a handle's tensor, {}", tensor.summary())))
    }

    fn spill_to_host(&self, from: &Device) -> Result<()> {
        if let Some(tensor) = self.fetch_from(from)? {
            let mut location = self.location.lock();
            (location.held, location.replacement) = (None, Some(tensor.into()));
        }
        Ok(())
    }

    fn release(self: Arc<Self>, from: &Device) {
        let mut location = self.location.lock();
        if location.device == *from
            && let Some(HeldTensor { tensor, .. }) = location.held.take()
            && from.has_crashed_in_process()
        {
            location.replacement = Some(tensor.into());
        }
    }
}

impl fmt::Debug for TensorHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "TensorHandle({} {:?} on {})", self.dtype(), self.shape(), self.device().name())
    }
}

/// An input of a call: a tensor, or a handle to one.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Argument {
    /// A tensor that the caller holds.
    Tensor(Tensor),
    /// A tensor that a device holds.
    Handle(TensorHandle),
}

impl Argument {
    pub(crate) fn dtype_and_shape(&self) -> (DType, &[usize]) {
        match self {
            Self::Tensor(tensor) => (tensor.dtype(), tensor.shape()),
            Self::Handle(handle) => (handle.dtype(), handle.shape()),
        }
    }

    pub(crate) fn value(&self) -> Result<Tensor> {
        match self {
            Self::Tensor(tensor) => Ok(tensor.clone()),
            Self::Handle(handle) => handle.value(),
        }
    }

    /// The handle, if a crash has taken its tensor and it has a lineage to restore it from.
    pub(crate) fn handle_to_restore(&self) -> Option<&TensorHandle> {
        self.handle().filter(|handle| handle.lineage().is_some() && handle.is_lost())
    }

    pub(crate) fn tensor(&self) -> Option<&Tensor> {
        if let Self::Tensor(tensor) = self { Some(tensor) } else { None }
    }

    pub(crate) fn handle(&self) -> Option<&TensorHandle> {
        if let Self::Handle(handle) = self { Some(handle) } else { None }
    }
}

impl From<Tensor> for Argument {
    fn from(tensor: Tensor) -> Self {
        Self::Tensor(tensor)
    }
}

impl From<TensorHandle> for Argument {
    fn from(handle: TensorHandle) -> Self {
        Self::Handle(handle)
    }
}

impl From<&TensorHandle> for Argument {
    fn from(handle: &TensorHandle) -> Self {
        Self::Handle(handle.clone())
    }
}
