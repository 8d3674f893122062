//! Hardware, as a factory reports it.

use std::collections::BTreeMap;

use sysinfo::{
    CGroupLimits, MemoryRefreshKind, Process, ProcessRefreshKind, ProcessesToUpdate, RefreshKind,
    System, get_current_pid,
};

use super::{CPU, DeviceInfo, DeviceName, Locality};
use crate::error::Result;

/// A piece of hardware, from which one or more logical devices are made.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PhysicalDevice {
    device_type: String,
    platform: String,
    index: usize,
    pci_bus_id: Option<String>,
    numa_node: Option<u32>,
    details: BTreeMap<String, String>,
}

const HARDWARE_NAME: &str = "device_name";

impl PhysicalDevice {
    /// Describes hardware by its product name. The runtime fills in the type, platform and index.
    pub fn new(hardware_name: impl Into<String>) -> Self {
        let details = BTreeMap::from([(HARDWARE_NAME.to_owned(), hardware_name.into())]);
        Self {
            device_type: String::new(),
            platform: String::new(),
            index: 0,
            pci_bus_id: None,
            numa_node: None,
            details,
        }
    }

    /// Sets the PCI bus id.
    pub fn with_pci_bus_id(self, id: impl Into<String>) -> Self {
        Self { pci_bus_id: Some(id.into()), ..self }
    }

    /// Sets the NUMA node.
    pub fn with_numa_node(self, node: u32) -> Self {
        Self { numa_node: Some(node), ..self }
    }

    /// Adds to the [details](Self::details).
    pub fn with_detail(mut self, key: impl Into<String>, value: impl ToString) -> Self {
        self.details.insert(key.into(), value.to_string());
        self
    }

    pub(crate) fn numbered(self, device_type: &str, platform: &str, index: usize) -> Self {
        Self { device_type: device_type.to_owned(), platform: platform.to_owned(), index, ..self }
    }

    /// `/physical_device:TYPE:INDEX`, which is not a [`DeviceName`].
    pub fn name(&self) -> String {
        format!("/physical_device:{}:{}", self.device_type, self.index)
    }

    /// The type, such as `CPU`.
    pub fn device_type(&self) -> &str {
        &self.device_type
    }

    /// The platform of the factory that reported the hardware.
    pub fn platform(&self) -> &str {
        &self.platform
    }

    /// The position among the hardware of the same type.
    pub fn index(&self) -> usize {
        self.index
    }

    /// The PCI bus id, if it has one.
    pub fn pci_bus_id(&self) -> Option<&str> {
        self.pci_bus_id.as_deref()
    }

    /// The NUMA node, if it is known.
    pub fn numa_node(&self) -> Option<u32> {
        self.numa_node
    }

    /// Facts about the hardware. `device_name` is its product name.
    pub fn details(&self) -> &BTreeMap<String, String> {
        &self.details
    }

    /// The attributes of a logical device on this hardware.
    pub(crate) fn logical(
        &self,
        name: DeviceName,
        memory_limit: Option<u64>,
    ) -> Result<DeviceInfo> {
        let numa_node = self.numa_node.unwrap_or(0);
        let bus_id = if self.device_type == CPU { 0 } else { numa_node.saturating_add(1) };
        let bus =
            self.pci_bus_id.as_ref().map_or_else(String::new, |id| format!(", pci bus id: {id}"));
        let description =
            format!("device: {}, name: {}{bus}", self.index, self.details[HARDWARE_NAME]);
        Ok(DeviceInfo::new(name)?
            .with_memory_limit(memory_limit)
            .with_locality(Locality { numa_node, bus_id })
            .with_description(description))
    }
}

/// A physical device's memory, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryInfo {
    /// The bytes that are free now.
    pub free: u64,
    /// The bytes that the device has in all.
    pub total: u64,
}

impl MemoryInfo {
    /// Takes the free and the total bytes.
    pub fn new(free: u64, total: u64) -> Self {
        Self { free, total }
    }

    /// The part of the host's memory that this process may use, within the limits of its cgroups.
    /// Returns `None` if the system does not say.
    pub(crate) fn of_host() -> Option<Self> {
        let ram = RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram());
        let (mut host, id) = (System::new_with_specifics(ram).ok()?, get_current_pid().ok()?);
        let no_details = ProcessRefreshKind::nothing().without_tasks();
        host.refresh_processes_specifics(ProcessesToUpdate::Some(&[id]), false, no_details);
        // A container limits the root of the hierarchy, and a service manager a group within it.
        let groups = [host.cgroup_limits(), host.process(id).and_then(Process::cgroup_limits)];
        let whole = Self::new(host.available_memory(), host.total_memory());
        // A group's own count of free memory leaves out the page cache, which the kernel reclaims
        // on demand.
        let within = |memory: Self, CGroupLimits { total_memory, rss, .. }| {
            Self::new(
                memory.free.min(total_memory.saturating_sub(rss)),
                memory.total.min(total_memory),
            )
        };
        Some(groups.into_iter().flatten().fold(whole, within)).filter(|memory| memory.total > 0)
    }
}
