//! What lives on a device between runs, and has to move before the device is removed.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use slab::Slab;

use super::{Device, DeviceState, StaticDeviceManager};
use crate::error::Result;

/// The owner of values on a device: a model's variables, or a tensor handle.
pub(crate) trait Migratable: Send + Sync {
    /// Moves everything that it has on a drained device to other devices. This may block.
    fn migrate(self: Arc<Self>, from: &Device, devices: &StaticDeviceManager) -> Result<()>;

    /// Moves everything that it has on a drained device to the host's memory, because the device
    /// goes in any case. This may block.
    fn spill_to_host(&self, from: &Device) -> Result<()>;

    /// Frees what it has on a device that has ended, or takes it back from the host's memory.
    fn release(self: Arc<Self>, from: &Device);
}

#[derive(Default)]
pub(super) struct Migratables(Mutex<Slab<Weak<dyn Migratable>>>);

/// Keeps a [`Migratable`] on a device's list until the registration is dropped.
pub(crate) struct Registration {
    device: Device,
    key: usize,
}

impl Registration {
    pub fn device(&self) -> &Device {
        &self.device
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.device.migratable_list().0.lock().remove(self.key);
    }
}

impl Device {
    /// Lists something that must move before the device is removed, or returns `None` if it is too
    /// late. Only a run can register on a device that is draining, because the drain waits for the
    /// run.
    pub(crate) fn register(
        &self,
        migratable: Weak<dyn Migratable>,
        from_run: bool,
    ) -> Option<Registration> {
        // The device's state is read under this lock, so whoever changes the state and then reads
        // the list misses no entry.
        let mut migratables = self.migratable_list().0.lock();
        let state = self.state();
        let is_allowed =
            state == DeviceState::Serving || (from_run && state == DeviceState::Draining);
        is_allowed
            .then(|| Registration { device: self.clone(), key: migratables.insert(migratable) })
    }

    pub(crate) fn migratables(&self) -> Vec<Arc<dyn Migratable>> {
        self.migratable_list()
            .0
            .lock()
            .iter()
            .filter_map(|(_, migratable)| migratable.upgrade())
            .collect()
    }
}

/// A variable's stay on one device. An executable that was compiled for it is outdated once the
/// lease is over.
#[derive(Default)]
pub(crate) struct VariableLease {
    is_over: AtomicBool,
    is_revoked: AtomicBool,
    is_written: AtomicBool,
}

impl VariableLease {
    /// While a run holds the device's permit, a lease can only be revoked.
    pub fn is_over(&self) -> bool {
        self.is_over.load(SeqCst)
    }

    pub fn end(&self) {
        self.is_over.store(true, SeqCst);
    }

    /// Gives up the value on the device, which may have part of a call's writes. Whatever a run goes
    /// on to do with it is ignored.
    pub fn revoke(&self) {
        self.is_revoked.store(true, SeqCst);
        self.end();
    }

    pub fn is_revoked(&self) -> bool {
        self.is_revoked.load(SeqCst)
    }

    /// Whether the variable may differ from its initial value.
    pub fn is_written(&self) -> bool {
        self.is_written.load(SeqCst)
    }

    pub fn set_written(&self, is_written: bool) {
        self.is_written.store(is_written, SeqCst);
    }
}
