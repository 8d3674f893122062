//! What all the models, libraries and functions of one runtime share.

use std::fmt;
use std::sync::Arc;

use super::planning::calibrate::HardwareProfiles;
use crate::actors::SystemHandle;
use crate::backend::Factories;
use crate::cpu::CpuContext;
use crate::device::{DeviceManager, DeviceName, DeviceSet, StaticDeviceManager};
use crate::error::{Result, ensure};
use crate::files::Spool;

/// The priority of a type that only workers have, which is TensorFlow's for a GPU.
const REMOTE_ACCELERATOR: i32 = 210;

/// A runtime's services. Holding the context does not keep the runtime's threads alive.
pub struct RuntimeContext {
    pub system: SystemHandle,
    pub factories: Factories,
    pub cpu: Arc<CpuContext>,
    pub hardware: HardwareProfiles,
    /// Holds the private copies of models' files.
    pub spool: Arc<Spool>,
    /// Whether a model has recovery on, unless its load says otherwise.
    pub recovers: bool,
    /// The most bytes in one model's journal.
    pub journal_limit: u64,
    pub checkpointers: super::persist::Checkpointers,
    #[cfg(feature = "remote")]
    pub connections: Arc<super::connect::Connections>,
}

impl RuntimeContext {
    /// The devices with the priorities of their types, and with the host CPU as the client.
    pub fn device_set(&self, devices: &StaticDeviceManager) -> DeviceSet {
        let mut set = DeviceSet::from_iter(devices.list());
        for device in devices.list().iter().filter(|device| !device.info().is_local()) {
            set.set_priority(device.info().device_type(), REMOTE_ACCELERATOR);
        }
        for (device_type, priority) in self.factories.types() {
            set.set_priority(device_type, priority);
        }
        // This cannot fail: the set is new, and contains the host CPU.
        let _ = devices.host_cpu().map(|host| set.set_client_device(host));
        set
    }

    /// Whether a worker that might match the pattern is being dialled, and has no device here now.
    pub fn awaits_worker(&self, pattern: &DeviceName) -> bool {
        #[cfg(feature = "remote")]
        return self.connections.awaits(&self.system, pattern);
        #[cfg(not(feature = "remote"))]
        {
            let _ = pattern;
            false
        }
    }

    /// Fails if no device matches a target. That is a mistake, which soft placement should not hide.
    pub fn ensure_device_matches(&self, pattern: &DeviceName) -> Result<()> {
        let devices = self.system.snapshot();
        let is_listed = devices.list().iter().any(|device| pattern.matches(device.name()));
        // A runtime with no device at all has shut down, which the caller's next step reports.
        ensure!(
            is_listed || devices.count() == 0 || self.awaits_worker(pattern),
            "no device matches {pattern:?}; the devices are {}",
            devices.names()
        );
        Ok(())
    }
}

impl fmt::Debug for RuntimeContext {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.system.snapshot().list()).finish()
    }
}
