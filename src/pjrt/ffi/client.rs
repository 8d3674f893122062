//! A client, and the devices that it owns.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::abi::*;
use super::{Api, Setting};
use crate::device::MemoryInfo;
use crate::error::{Result, ensure};

/// Every other object keeps its client alive.
pub struct Client {
    pub api: Api,
    pub(super) raw: Object,
    pub(super) buffers: AtomicU64,
}

// SAFETY: PJRT's objects may be used from any thread, and from several at once.
unsafe impl Send for Client {}
// SAFETY: as above.
unsafe impl Sync for Client {}

impl Client {
    pub fn create(api: Api, options: &[(String, Setting)]) -> Result<Arc<Self>> {
        let options = Vec::from_iter(options.iter().map(|(name, value)| value.lend(name)));
        let request = ClientCreate { options: options[..].into(), ..Default::default() };
        // SAFETY: the options outlive the call.
        let raw = unsafe { api.call(request) }?.client;
        ensure!(!raw.is_null(), Internal, "the plugin gave neither a client nor an error");
        Ok(Arc::new(Self { api, raw, buffers: AtomicU64::new(0) }))
    }

    /// Returns the platform's name, such as `cuda`, and its version.
    pub fn platform(&self) -> Result<(String, String)> {
        let (api, client) = (self.api, self.raw);
        // SAFETY: the client is alive, and owns both strings.
        unsafe {
            Ok((
                api.call(ClientPlatformName { client, ..Default::default() })?.name.text(),
                api.call(ClientPlatformVersion { client, ..Default::default() })?.version.text(),
            ))
        }
    }

    pub fn hardware(self: &Arc<Self>) -> Result<Vec<PjrtDevice>> {
        let (api, client) = (self.api, self.raw);
        let describe = |&device: &Object| {
            // SAFETY: the client owns the device, and the device owns its description.
            let (description, id) = unsafe {
                let description =
                    api.call(DeviceGetDescription { device, ..Default::default() })?.description;
                (description, api.call(DescriptionId { description, id: 0 })?.id)
            };
            Ok(PjrtDevice { client: self.clone(), raw: device, description, id })
        };
        let request = ClientAddressableDevices { client, ..Default::default() };
        // SAFETY: the client is alive, and owns the list.
        unsafe { api.call(request)?.devices.read() }.iter().map(describe).collect()
    }

    /// Returns how many of the client's buffers have not been destroyed.
    pub fn buffers(&self) -> u64 {
        self.buffers.load(Relaxed)
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        // SAFETY: nothing refers to the client any more.
        unsafe { self.api.destroy(ClientDestroy { client: self.raw }) }
    }
}

/// One of a client's devices.
#[derive(Clone)]
pub struct PjrtDevice {
    pub(super) client: Arc<Client>,
    pub(super) raw: Object,
    description: Object,
    pub(super) id: i32,
}

// SAFETY: as for the client, which owns what these pointers refer to.
unsafe impl Send for PjrtDevice {}
// SAFETY: as above.
unsafe impl Sync for PjrtDevice {}

impl PjrtDevice {
    /// Returns the device's product name and its attributes.
    pub fn describe(&self) -> Result<(String, Vec<(String, Setting)>)> {
        let (api, description) = (self.client.api, self.description);
        // SAFETY: the description is alive, and owns the name and the attributes.
        unsafe {
            let kind = api.call(DescriptionKind { description, ..Default::default() })?.kind;
            let list = api.call(DescriptionAttributes { description, ..Default::default() })?;
            Ok((kind.text(), Setting::read_all(&Array { start: list.attributes, len: list.count })))
        }
    }

    /// Returns the device's memory, or `None` if the plugin does not report it.
    pub fn memory(&self) -> Option<MemoryInfo> {
        let request = DeviceMemoryStats { device: self.raw, ..Default::default() };
        // SAFETY: the device is alive.
        let stats = unsafe { self.client.api.call(request) }.ok()?;
        let total = u64::try_from(stats.limit.value).ok().filter(|_| stats.limit.is_set != 0)?;
        Some(MemoryInfo::new(total.saturating_sub(stats.in_use.max(0) as u64), total))
    }
}
