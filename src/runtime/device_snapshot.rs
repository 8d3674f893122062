//! The devices at one moment, as the placer needs them.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::backend::{self, RegisteredFactory};
use crate::cpu::CpuContext;
use crate::device::{Device, DeviceState};
use crate::error::Result;
use crate::graph::Node;
use crate::place::{Placer, Policy, Support};
use crate::runtime::context::RuntimeContext;

/// Where some variables are, by name.
pub type VariableDevices = BTreeMap<String, Device>;

pub struct DeviceSnapshot {
    pub epoch: u64,
    /// The devices that take runs, best first.
    pub serving: Vec<Device>,
    /// The serving devices, and those that may serve again after a restart or after a drain that
    /// fails.
    expected: Vec<Device>,
    factories: BTreeMap<String, RegisteredFactory>,
    cpu: Arc<CpuContext>,
}

impl DeviceSnapshot {
    pub fn of(runtime: &RuntimeContext) -> Self {
        let snapshot = runtime.system.snapshot();
        let set = runtime.device_set(&snapshot);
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
            factories: runtime.factories.by_type(),
            cpu: runtime.cpu.clone(),
        }
    }

    /// Like [`support`](Self::support), for a type that has no factory and is assumed to run all
    /// that the host can.
    pub fn support_without_factory(&self, node: &Node, device_type: &str) -> Option<Support> {
        match self.cpu.custom.find(device_type, node) {
            Some(creator) => Some(Support { priority: creator.priority(), on_host: true }),
            None => (!node.lacks_kernel).then(Support::default),
        }
    }

    pub fn support(&self, node: &Node, kind: &str) -> Option<Support> {
        let Some(RegisteredFactory { factory, is_builtin }) = self.factories.get(kind) else {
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

    /// Solves a placement on the serving devices. Returns `None` if it cannot be solved now, but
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
    pub fn exclude(&mut self, without: &Device) {
        self.serving.retain(|device| device != without);
        self.expected = self.serving.clone();
    }
}
