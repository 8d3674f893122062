//! The devices at one moment, as the placer needs them.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::backend::{self, DeviceFactory};
use crate::cpu::CpuContext;
use crate::device::{Device, DeviceManager, DeviceName, DeviceState};
use crate::error::{Result, ensure};
use crate::graph::Node;
use crate::place::{Placer, Policy, Support};
use crate::runtime::Devices;

/// Where some variables are, by name.
pub type VariableDevices = BTreeMap<String, Device>;

pub struct DeviceSnapshot {
    pub epoch: u64,
    /// The best first.
    pub serving: Vec<Device>,
    /// Those, and the ones that may serve again: after a restart, or after a drain that fails.
    expected: Vec<Device>,
    /// By type, each with whether it is the built-in one.
    factories: BTreeMap<String, (Arc<dyn DeviceFactory>, bool)>,
    cpu: Arc<CpuContext>,
}

impl DeviceSnapshot {
    pub fn of(devices: &Devices) -> Self {
        let snapshot = devices.snapshot();
        let set = devices.set_of(&snapshot);
        let states: Vec<_> =
            set.prioritized_devices().into_iter().map(|device| (device, device.state())).collect();
        let with = |wanted: &[DeviceState]| {
            states
                .iter()
                .filter(|(_, variable_store)| wanted.contains(variable_store))
                .map(|(device, _)| Device::clone(device))
                .collect()
        };
        Self {
            epoch: snapshot.epoch(),
            serving: with(&[DeviceState::Serving]),
            expected: with(&[DeviceState::Serving, DeviceState::Crashed, DeviceState::Draining]),
            factories: devices.factories.by_type(),
            cpu: devices.cpu.clone(),
        }
    }

    /// A pattern that never matched is a mistake, which soft placement should not hide.
    pub fn ensure_listed(devices: &Devices, pattern: &DeviceName) -> Result<()> {
        let snapshot = devices.snapshot();
        let is_listed = snapshot.list().iter().any(|device| pattern.matches(device.name()));
        // With no device at all, the runtime has shut down, and the next step says so.
        ensure!(
            is_listed || snapshot.count() == 0,
            "no device matches {pattern:?}; the devices are {}",
            snapshot.names()
        );
        Ok(())
    }

    /// For a type that has no factory, and is taken to run all that the host can.
    pub fn support_without_factory(&self, node: &Node, device_type: &str) -> Option<Support> {
        match self.cpu.custom.find(device_type, node) {
            Some(creator) => Some(Support { priority: creator.priority(), on_host: true }),
            None => (!node.lacks_kernel).then(Support::default),
        }
    }

    pub fn support(&self, node: &Node, kind: &str) -> Option<Support> {
        let Some((factory, is_builtin)) = self.factories.get(kind) else {
            let store =
                self.expected.iter().find(|device| device.info().kind() == kind)?.store()?;
            // A worker would run its own kernel in place of the user's.
            return (store.supports(node) && !self.cpu.custom.has_any(node)).then(Support::default);
        };
        match self.cpu.custom.find(kind, node) {
            Some(creator) => Some(Support { priority: creator.priority(), on_host: !is_builtin }),
            None => factory.supports(backend::Node::alone(node)).then(Support::default),
        }
    }

    /// Solves a placement on the devices that serve. `None` means that it cannot be done now, but
    /// can if a device comes back.
    pub fn solve<T>(
        &self,
        policy: &Policy,
        variables: &VariableDevices,
        solve: impl Fn(Placer) -> Result<T>,
    ) -> Result<Option<T>> {
        let kernels = &|node: &Node, kind: &str| self.support(node, kind);
        let on = |devices: &[Device]| solve(Placer { devices, kernels, policy, variables });
        match on(&self.serving) {
            Err(_) if self.expected.len() > self.serving.len() && on(&self.expected).is_ok() => {
                Ok(None)
            }
            outcome => outcome.map(Some),
        }
    }

    /// Leaves out a device that has no room, and stops counting on restarts.
    pub fn narrow(&mut self, without: &Device) {
        self.serving.retain(|device| device != without);
        self.expected = self.serving.clone();
    }
}
