//! Device managers: one read interface, over a table that is never changed in place.

use std::collections::HashSet;
use std::sync::Arc;

use super::{CPU, Device, DeviceInfo, DeviceName};
use crate::error::{Result, choices, ensure, error};

/// What can be asked of a collection of devices, fixed or changing.
///
/// Each method answers from one [snapshot](Self::snapshot). To ask several questions of the same
/// moment, take a snapshot and ask that.
pub trait DeviceManager {
    /// The devices as they are now.
    fn snapshot(&self) -> StaticDeviceManager;

    /// The devices, in the order of their names.
    fn list(&self) -> Vec<Device> {
        let mut devices = self.snapshot().devices.to_vec();
        devices.sort_by(|a, b| a.name().cmp(b.name()));
        devices
    }

    /// The devices' attributes, in the order of their names.
    fn list_info(&self) -> Vec<DeviceInfo> {
        self.list().iter().map(|device| device.info().clone()).collect()
    }

    /// Finds a device by exactly one of its [full](DeviceName::full_aliases) or
    /// [local](DeviceName::local_aliases) aliases. Where tasks share a local alias, it names the
    /// device added last. A miss is [`Code::InvalidArgument`](crate::Code::InvalidArgument).
    fn lookup(&self, name: &str) -> Result<Device> {
        let snapshot = self.snapshot();
        let found = snapshot
            .devices
            .iter()
            .rfind(|device| device.info().aliases().iter().any(|alias| alias == name));
        found.cloned().ok_or_else(|| {
            error!(
                InvalidArgument,
                "there is no device {name:?}; the devices are {}",
                snapshot.names()
            )
        })
    }

    /// Whether that incarnation is here and has not ended.
    fn contains(&self, incarnation: u64) -> bool {
        self.snapshot()
            .devices
            .iter()
            .any(|device| device.info().incarnation() == incarnation && device.check().is_ok())
    }

    /// The number of devices.
    fn count(&self) -> usize {
        self.snapshot().devices.len()
    }

    /// The number of devices of one type.
    fn count_of_type(&self, device_type: &str) -> usize {
        self.snapshot()
            .devices
            .iter()
            .filter(|device| device.info().device_type() == device_type)
            .count()
    }

    /// The first `CPU:0` that joined. It cannot be removed.
    fn host_cpu(&self) -> Option<Device> {
        let snapshot = self.snapshot();
        snapshot.named(snapshot.host_cpu.as_deref()?).cloned()
    }

    /// Each device's name on a line.
    fn debug_string(&self) -> String {
        self.list().iter().map(|device| format!("{}\n", device.name())).collect()
    }

    /// `NAME -> DESCRIPTION` on a line, for each device that has a description.
    fn mapping_string(&self) -> String {
        let described = self.list_info().into_iter().filter(|info| !info.description().is_empty());
        described.map(|info| format!("{} -> {}\n", info.name(), info.description())).collect()
    }

    /// [Clears](super::Resources::clear) these containers on every device, or with no names, each
    /// device's default container.
    fn clear_containers(&self, containers: &[&str]) {
        let containers = if containers.is_empty() { &[""] } else { containers };
        for device in self.snapshot().devices.iter() {
            containers.iter().for_each(|container| device.resources().clear(container));
        }
    }
}

/// Picks a device out of a manager, by any alias or by reference.
///
/// A reference means that very incarnation, and never a later device of the same name.
#[derive(Clone, Debug)]
pub struct DeviceSelector(Selector);

#[derive(Clone, Debug)]
enum Selector {
    Reference(Device),
    Alias(String),
}

impl From<&Device> for DeviceSelector {
    fn from(device: &Device) -> Self {
        Self(Selector::Reference(device.clone()))
    }
}

impl From<&DeviceName> for DeviceSelector {
    fn from(name: &DeviceName) -> Self {
        Self(Selector::Alias(name.to_string()))
    }
}

impl<S: AsRef<str> + ?Sized> From<&S> for DeviceSelector {
    fn from(name: &S) -> Self {
        Self(Selector::Alias(name.as_ref().to_owned()))
    }
}

/// A fixed collection of devices: one that you build, or a runtime's at one moment. Clones are
/// cheap.
#[derive(Clone, Debug, Default)]
pub struct StaticDeviceManager {
    /// The devices, in the order in which they were added.
    devices: Arc<[Device]>,
    host_cpu: Option<Arc<DeviceName>>,
    epoch: u64,
}

impl DeviceManager for StaticDeviceManager {
    fn snapshot(&self) -> Self {
        self.clone()
    }
}

impl StaticDeviceManager {
    /// Fails if two of the devices have one name.
    pub fn new(devices: impl IntoIterator<Item = Device>) -> Result<Self> {
        Self::default().with(&Vec::from_iter(devices))
    }

    /// In a runtime's snapshot, how many changes of membership came before the snapshot. Any other
    /// manager has 0.
    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    pub(crate) fn at_epoch(self, epoch: u64) -> Self {
        Self { epoch, ..self }
    }

    pub(crate) fn named(&self, name: &DeviceName) -> Option<&Device> {
        self.devices.iter().find(|device| device.name() == name)
    }

    pub(crate) fn names(&self) -> String {
        choices(self.list().iter().map(|device| device.info().full_name()))
    }

    /// Returns a copy with all of `added`, or an error if a name is taken.
    pub(crate) fn with(&self, added: &[Device]) -> Result<Self> {
        let mut taken: HashSet<_> = self.devices.iter().map(Device::name).collect();
        for device in added {
            ensure!(
                taken.insert(device.name()),
                "there is a device named {} already",
                device.name()
            );
        }
        let first_cpu = || {
            added
                .iter()
                .map(Device::name)
                .filter(|name| (name.device_type(), name.id()) == (Some(CPU), Some(0)))
                .min()
        };
        let host_cpu = self.host_cpu.clone().or_else(|| first_cpu().cloned().map(Arc::new));
        Ok(Self {
            devices: self.devices.iter().chain(added).cloned().collect(),
            host_cpu,
            epoch: self.epoch,
        })
    }

    pub(crate) fn select(&self, DeviceSelector(selector): &DeviceSelector) -> Result<Device> {
        let device = match selector {
            Selector::Reference(device) => device.clone(),
            Selector::Alias(name) => self.lookup(name)?,
        };
        ensure!(
            self.devices.contains(&device),
            "that incarnation of {} is no longer here",
            device.name()
        );
        Ok(device)
    }

    /// The devices that a removal means, if every one of them can be removed.
    pub(crate) fn removable(&self, selectors: &[DeviceSelector]) -> Result<Vec<Device>> {
        let mut devices = Vec::new();
        for selector in selectors {
            let device = self.select(selector)?;
            let name = device.name();
            ensure!(
                self.host_cpu.as_deref() != Some(name),
                "{name} is the host CPU, which cannot be removed"
            );
            ensure!(!devices.contains(&device), "{name} is named twice");
            devices.push(device);
        }
        Ok(devices)
    }

    pub(crate) fn without(&self, removed: &[Device]) -> Self {
        Self {
            devices: self
                .devices
                .iter()
                .filter(|device| !removed.contains(device))
                .cloned()
                .collect(),
            ..self.clone()
        }
    }

    /// Returns a copy with `successor` in place of the device that has its name.
    pub(crate) fn replacing(&self, successor: &Device) -> Self {
        let current = self
            .devices
            .iter()
            .map(|device| if device.name() == successor.name() { successor } else { device });
        Self { devices: current.cloned().collect(), ..self.clone() }
    }
}
