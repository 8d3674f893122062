//! Tensors that stay on a device.

use std::fmt;
use std::sync::Arc;

use futures::executor::block_on;
use parking_lot::Mutex;

use super::{Device, DeviceManager, DeviceState, Migratable, Registration, StaticDeviceManager};
use crate::error::{Error, Result, error};
use crate::tensor::{DType, Reservation, Shape, Tensor, element_count};

/// A tensor that lives on a device, and counts against its memory until the last clone is dropped.
///
/// It comes from [`Call::keep_on_device`](crate::Call::keep_on_device) or
/// [`Devices::put`](crate::Devices::put), and any call takes it as an [`Argument`]. If its device
/// is removed it moves to another. If its device crashes, every use of it is
/// [`Code::DataLoss`](crate::Code::DataLoss).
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
}

struct TensorLocation {
    device: Device,
    /// This is `None` once the device has ended, or the tensor has been spilled.
    held: Option<HeldTensor>,
    /// The tensor in the host's memory, if its device had to go and no other had room.
    spilled: Option<Tensor>,
}

struct HeldTensor {
    tensor: Tensor,
    _charge: Reservation,
    _registration: Registration,
}

impl TensorHandle {
    pub(crate) fn new(device: &Device, tensor: Tensor, from_run: bool) -> Result<Self> {
        let location =
            Mutex::new(TensorLocation { device: device.clone(), held: None, spilled: None });
        let (dtype, shape) = tensor
            .device_buffer()
            .map_or((tensor.dtype(), tensor.shape()), |value| value.dtype_and_shape());
        let inner = Arc::new(HandleInner { dtype, shape: shape.into(), location });
        inner.store_on(&mut inner.location.lock(), device, tensor, from_run)?;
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
        self.0.location.lock().device.clone()
    }

    /// Brings the value to the caller. Nothing is copied from a device in this process.
    pub async fn fetch(&self) -> Result<Tensor> {
        // If the worker is lost meanwhile, its loss explains more than the fetch's own error.
        self.value()?.fetch_to_host().await.or_else(|error| self.value().and(Err(error)))
    }

    fn value(&self) -> Result<Tensor> {
        let TensorLocation { device, held, spilled } = &*self.0.location.lock();
        if let Some(tensor) = spilled {
            return Ok(tensor.clone());
        }
        device.check().map_err(|cause| match device.state() {
            DeviceState::Crashed => {
                error!(DataLoss, "a handle's tensor is gone, because {}", cause.message())
            }
            _ => cause,
        })?;
        Ok(held.as_ref().expect("only a device that has ended releases a tensor").tensor.clone())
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
            (location.held, location.spilled) = (None, Some(tensor));
        }
        Ok(())
    }

    fn release(&self, from: &Device) {
        let mut location = self.location.lock();
        if location.device == *from {
            location.held = None;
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
