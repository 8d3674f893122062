//! The dynamic device manager, as users see it.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use super::context::RuntimeContext;
use crate::actors::DeviceEvents;
use crate::backend::DeviceFactory;
use crate::device::{
    Device, DeviceManager, DeviceName, DeviceOptions, DeviceSelector, DeviceSet, PhysicalDevice,
    StaticDeviceManager, TensorHandle,
};
use crate::error::{Error, Result};
use crate::tensor::Tensor;

/// A runtime's devices. Changes go through the supervisor actor, one at a time, and each is whole
/// or not at all. [`DeviceManager`] has more ways to read them. Clones refer to the same runtime.
///
/// ```
/// use tensorcast::Runtime;
///
/// # futures::executor::block_on(async {
/// let runtime = Runtime::builder().start().await?;
/// let device = runtime.devices().add("CPU:1").await?;
/// assert_eq!(runtime.devices().count(), 2);
///
/// runtime.devices().remove("CPU:1").await?;
/// assert!(device.check().is_err());
/// # Ok::<(), tensorcast::Error>(())
/// # }).unwrap();
/// ```
#[derive(Clone)]
pub struct Devices {
    pub(super) runtime: Arc<RuntimeContext>,
}

impl DeviceManager for Devices {
    fn snapshot(&self) -> StaticDeviceManager {
        self.runtime.system.snapshot()
    }
}

impl Devices {
    /// The devices, in the order of their names.
    pub fn list(&self) -> Vec<Device> {
        DeviceManager::list(self)
    }

    /// Finds a device by its name, as [`DeviceManager::lookup`] describes.
    pub fn lookup(&self, name: &str) -> Result<Device> {
        DeviceManager::lookup(self, name)
    }

    /// The number of devices.
    pub fn count(&self) -> usize {
        DeviceManager::count(self)
    }

    /// Adds a device, made by the factory of its type.
    pub async fn add(&self, device: impl Into<DeviceSpec>) -> Result<Device> {
        Ok(self.add_all([device]).await?.remove(0))
    }

    /// Adds all of these devices, or none.
    pub async fn add_all<S: Into<DeviceSpec>>(
        &self,
        devices: impl IntoIterator<Item = S>,
    ) -> Result<Vec<Device>> {
        let (specs, runtime): (Vec<DeviceSpec>, _) =
            (devices.into_iter().map(Into::into).collect(), self.runtime.clone());
        let describe = move |spec: DeviceSpec| {
            runtime.factories.describe(
                spec.name?.or(&DeviceName::localhost()),
                spec.physical_index,
                spec.memory_limit,
            )
        };
        self.runtime.system.add(move || specs.into_iter().map(describe).collect()).await
    }

    /// Makes logical devices from the hardware of one type, and adds all of them or none.
    ///
    /// The devices are numbered from 0. As in TensorFlow, once this method has put a name on a
    /// physical device, it cannot put that name on another.
    pub async fn create(&self, device_type: &str, options: DeviceOptions) -> Result<Vec<Device>> {
        self.create_types(BTreeMap::from([(device_type.to_owned(), options)])).await
    }

    pub(super) async fn create_types(
        &self,
        options: BTreeMap<String, DeviceOptions>,
    ) -> Result<Vec<Device>> {
        let runtime = self.runtime.clone();
        let logical_devices = move || {
            options
                .iter()
                .map(|(device_type, options)| {
                    runtime.factories.logical_devices(device_type, options)
                })
                .collect::<Result<Vec<_>>>()
        };
        let batch = self.runtime.system.blocking(logical_devices).await?.concat();
        let hardware: Vec<_> = batch
            .iter()
            .map(|(device, backend_spec)| (device.name().clone(), backend_spec.physical_index))
            .collect();
        self.runtime
            .system
            .add(|| Ok(batch))
            .await
            .inspect(|_| self.runtime.factories.remember(hardware))
    }

    /// Removes a device, by any of its aliases or by reference. See
    /// [`remove_all`](Self::remove_all).
    pub async fn remove(&self, device: impl Into<DeviceSelector>) -> Result<()> {
        self.remove_all([device]).await
    }

    /// Removes all of these devices, or none. They take no new runs and finish those that they
    /// have, and then their variables and tensors move to other devices. When this returns, their
    /// memory has been freed.
    ///
    /// The removal fails, and the devices go on serving, if one of them is the host CPU, outlasts
    /// the [drain timeout](crate::Supervision::drain_timeout), or has state that no other device
    /// can take. Once polled, the removal goes on even if the future is dropped.
    pub async fn remove_all<S: Into<DeviceSelector>>(
        &self,
        devices: impl IntoIterator<Item = S>,
    ) -> Result<()> {
        let selectors = devices.into_iter().map(Into::into).collect();
        self.runtime.system.remove(selectors).await
    }

    /// Ends a device's incarnation as a fault in it would, with all that follows a crash. This is
    /// for a watchdog of your own, or for a drill.
    pub fn crash(&self, device: impl Into<DeviceSelector>, cause: &str) -> Result<()> {
        self.runtime.system.crash(&self.snapshot().select(&device.into())?, &Error::fatal(cause))
    }

    /// Puts a tensor on a device, for calls to take by its handle. With
    /// [recovery](crate::RuntimeBuilder::recovery) on, the host keeps the tensor too.
    pub async fn put(
        &self,
        device: impl Into<DeviceSelector>,
        tensor: Tensor,
    ) -> Result<TensorHandle> {
        let device = self.snapshot().select(&device.into())?;
        let handle = TensorHandle::new(&device, device.upload(tensor.clone()).await?, false)?;
        if self.runtime.recovers {
            super::recovery::protect_upload(&self.runtime, &handle, &tensor);
        }
        Ok(handle)
    }

    /// The changes from now on. Take a [snapshot](DeviceManager::snapshot) afterwards, and its
    /// epoch tells which events it already shows.
    pub fn events(&self) -> DeviceEvents {
        self.runtime.system.events()
    }

    /// Adds a type of device, without creating any. Returns `false` if the type keeps a factory of
    /// higher priority. Devices that exist keep the factory that made them.
    pub fn register(&self, factory: impl DeviceFactory) -> Result<bool> {
        self.runtime.factories.register(Arc::new(factory))
    }

    /// The hardware of every type, the CPU first.
    pub async fn physical(&self) -> Result<Vec<PhysicalDevice>> {
        let runtime = self.runtime.clone();
        let list = move || {
            runtime
                .factories
                .types()
                .iter()
                .map(|(device_type, _)| runtime.factories.physical(device_type))
                .collect::<Result<Vec<_>>>()
        };
        Ok(self.runtime.system.blocking(list).await?.concat())
    }

    /// One physical device. As in TensorFlow, an index out of range is an internal error.
    pub async fn physical_device(&self, device_type: &str, index: usize) -> Result<PhysicalDevice> {
        let (runtime, device_type) = (self.runtime.clone(), device_type.to_owned());
        self.runtime
            .system
            .blocking(move || runtime.factories.physical_device(&device_type, index))
            .await
    }

    /// The devices as they are now, with their factories' priorities and the host CPU as client.
    pub fn device_set(&self) -> DeviceSet {
        self.runtime.device_set(&self.snapshot())
    }

    #[cfg(feature = "testkit")]
    pub(crate) fn has_type(&self, device_type: &str) -> bool {
        self.runtime.factories.by_type().contains_key(device_type)
    }
}

impl fmt::Debug for Devices {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.runtime.fmt(f)
    }
}

/// A device to [add](Devices::add). A name such as `"CPU:1"` converts into one.
#[derive(Clone, Debug)]
#[must_use]
pub struct DeviceSpec {
    name: Result<DeviceName>,
    physical_index: usize,
    memory_limit: Option<u64>,
}

impl DeviceSpec {
    /// The name must set the type and id. The task defaults to [`DeviceName::localhost`].
    pub fn new(name: &str) -> Self {
        Self { name: name.parse(), physical_index: 0, memory_limit: None }
    }

    /// The index of the physical device to use, among those of the type. The default is the first.
    pub fn physical_index(self, index: usize) -> Self {
        Self { physical_index: index, ..self }
    }

    /// The device's memory limit in bytes, instead of the default that [`DeviceOptions`] describes.
    pub fn memory_limit(self, bytes: u64) -> Self {
        Self { memory_limit: Some(bytes), ..self }
    }
}

impl<S: AsRef<str> + ?Sized> From<&S> for DeviceSpec {
    fn from(name: &S) -> Self {
        Self::new(name.as_ref())
    }
}

impl From<DeviceName> for DeviceSpec {
    fn from(name: DeviceName) -> Self {
        Self { name: Ok(name), physical_index: 0, memory_limit: None }
    }
}
