//! The view of the devices that placement works from.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::{Device, DeviceName};
use crate::error::{Result, ensure};

/// The priority of a type that has no factory.
const UNREGISTERED: i32 = -1;

/// A list of devices that only grows, with the preference among their types.
#[derive(Clone, Debug, Default)]
pub struct DeviceSet {
    devices: Vec<Device>,
    client: Option<Device>,
    priorities: BTreeMap<String, i32>,
}

impl DeviceSet {
    /// An empty set.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the priority of a type: higher is preferred. A type without one has -1.
    pub fn set_priority(&mut self, device_type: impl Into<String>, priority: i32) {
        self.priorities.insert(device_type.into(), priority);
    }

    /// Appends a device. A repeated name is listed twice, and the first is the one found.
    pub fn add(&mut self, device: Device) {
        self.devices.push(device);
    }

    /// The devices, in the order in which they were added.
    pub fn devices(&self) -> &[Device] {
        &self.devices
    }

    /// Names the member whose task is the caller's own. It can be set once.
    pub fn set_client_device(&mut self, device: Device) -> Result<()> {
        ensure!(self.devices.contains(&device), "{} is not in the set", device.name());
        ensure!(self.client.is_none(), AlreadyExists, "the set has a client device already");
        self.client = Some(device);
        Ok(())
    }

    /// The client device, if one was set.
    pub fn client_device(&self) -> Option<&Device> {
        self.client.as_ref()
    }

    /// Finds a device by exactly one of its [full aliases](DeviceName::full_aliases).
    pub fn find_by_name(&self, name: &str) -> Option<&Device> {
        self.devices
            .iter()
            .find(|device| device.info().aliases()[..2].iter().any(|alias| alias == name))
    }

    /// The devices that a pattern matches, in the order in which they were added.
    pub fn find_matching(&self, pattern: &DeviceName) -> Vec<&Device> {
        self.devices.iter().filter(|device| pattern.matches(device.name())).collect()
    }

    fn preference(&self, device_type: &str) -> Reverse<i32> {
        Reverse(self.priorities.get(device_type).copied().unwrap_or(UNREGISTERED))
    }

    /// The distinct types, by priority and then by name.
    pub fn types_by_priority(&self) -> Vec<&str> {
        let mut types = self.prioritized_types();
        types.sort_by_key(|device_type| (self.preference(device_type), *device_type));
        types
    }

    /// The devices, best first: by the priority of their type, local before remote, and then by
    /// name as text, so that `GPU:10` comes before `GPU:2` as it does in TensorFlow.
    pub fn prioritized_devices(&self) -> Vec<&Device> {
        let mut devices: Vec<_> = self.devices.iter().collect();
        devices.sort_by_key(|&device| {
            let info = device.info();
            (self.preference(info.device_type()), !info.is_local(), info.full_name())
        });
        devices
    }

    /// The distinct types, in the order of [`prioritized_devices`](Self::prioritized_devices).
    pub fn prioritized_types(&self) -> Vec<&str> {
        let mut types = Vec::new();
        for device_type in
            self.prioritized_devices().into_iter().map(|device| device.info().device_type())
        {
            if !types.contains(&device_type) {
                types.push(device_type);
            }
        }
        types
    }
}

impl FromIterator<Device> for DeviceSet {
    fn from_iter<I: IntoIterator<Item = Device>>(devices: I) -> Self {
        Self { devices: devices.into_iter().collect(), ..Self::default() }
    }
}
