//! What lives on a device between runs, and has to move before the device is removed.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use slab::Slab;

use super::{Device, DeviceState, StaticDeviceManager};
use crate::error::Result;

pub(crate) trait Tenant: Send + Sync {
    /// Moves all that it has on a drained device to others. This may block.
    fn move_out(self: Arc<Self>, from: &Device, devices: &StaticDeviceManager) -> Result<()>;

    /// Takes all that it has on a drained device into the host's keeping, since the device goes anyway.
    /// This may block.
    fn withdraw(&self, from: &Device) -> Result<()>;

    /// Frees what it has on a device that has ended.
    fn evict(&self, _from: &Device) {}
}

#[derive(Default)]
pub(super) struct Tenants(Mutex<Slab<Weak<dyn Tenant>>>);

/// Keeps a tenant on a device's list until it is dropped.
pub(crate) struct Tenancy {
    device: Device,
    key: usize,
}

impl Tenancy {
    pub fn device(&self) -> &Device {
        &self.device
    }
}

impl Drop for Tenancy {
    fn drop(&mut self) {
        self.device.tenant_list().0.lock().remove(self.key);
    }
}

impl Device {
    /// Only a run can add a tenant to a device that drains, because the drain waits for the run.
    pub(crate) fn lodge(&self, tenant: Weak<dyn Tenant>, from_run: bool) -> Option<Tenancy> {
        // The state is read under this lock, so whoever lists the tenants after changing it
        // misses none.
        let mut tenants = self.tenant_list().0.lock();
        let state = self.state();
        let is_welcome =
            state == DeviceState::Serving || (from_run && state == DeviceState::Draining);
        is_welcome.then(|| Tenancy { device: self.clone(), key: tenants.insert(tenant) })
    }

    pub(crate) fn tenants(&self) -> Vec<Arc<dyn Tenant>> {
        self.tenant_list().0.lock().iter().filter_map(|(_, tenant)| tenant.upgrade()).collect()
    }
}

/// One variable's time on one device, as the runs that use it need to know it.
#[derive(Default)]
pub(crate) struct Stay {
    is_over: AtomicBool,
    is_written: AtomicBool,
}

impl Stay {
    /// It cannot end while a run holds the device's permit.
    pub fn is_over(&self) -> bool {
        self.is_over.load(SeqCst)
    }

    pub fn end(&self) {
        self.is_over.store(true, SeqCst);
    }

    /// Whether the variable may differ from its initial value.
    pub fn is_written(&self) -> bool {
        self.is_written.load(SeqCst)
    }

    pub fn set_written(&self, is_written: bool) {
        self.is_written.store(is_written, SeqCst);
    }
}
