//! A device's fixed attributes.

use uuid::Uuid;

use super::DeviceName;
use crate::error::{Result, bail};

/// Where a device sits in its machine.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Locality {
    /// The NUMA node.
    pub numa_node: u32,
    /// One more than the NUMA node for an accelerator, and 0 for a CPU.
    pub bus_id: u32,
}

/// What does not change in a device's life.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceInfo {
    name: DeviceName,
    /// The two full aliases, then the two local ones.
    aliases: [String; 4],
    incarnation: u64,
    memory_limit: Option<u64>,
    locality: Locality,
    description: String,
    is_local: bool,
    /// For a worker's device, what it has in common with others that have the same kernels.
    remote_kind: Option<String>,
}

/// The variant bits of a UUID are in its low half, so this is never zero.
fn incarnation_from(id: Uuid) -> u64 {
    id.as_u64_pair().1
}

impl DeviceInfo {
    /// A local device with a new incarnation and no memory limit. The name must be fully specified.
    pub fn new(name: DeviceName) -> Result<Self> {
        let (Some([full, legacy]), Some([local, short])) =
            (name.full_aliases(), name.local_aliases())
        else {
            bail!(
                InvalidArgument,
                "{name:?} cannot name a device: it must set the job, replica, task, type and id"
            )
        };
        Ok(Self {
            name,
            aliases: [full, legacy, local, short],
            incarnation: incarnation_from(Uuid::new_v4()),
            memory_limit: None,
            locality: Locality::default(),
            description: String::new(),
            is_local: true,
            remote_kind: None,
        })
    }

    /// Sets the [description](Self::description).
    pub fn with_description(self, description: impl Into<String>) -> Self {
        Self { description: description.into(), ..self }
    }

    /// Sets the [memory limit](Self::memory_limit).
    pub fn with_memory_limit(self, bytes: Option<u64>) -> Self {
        Self { memory_limit: bytes, ..self }
    }

    /// Sets whether the device [is local](Self::is_local).
    pub fn with_local(self, is_local: bool) -> Self {
        Self { is_local, ..self }
    }

    #[cfg(feature = "remote")]
    pub(crate) fn on_worker(self, kind: String) -> Self {
        Self { is_local: false, remote_kind: Some(kind), ..self }
    }

    /// Devices of one kind can run the same nodes. The kind of a device in this process is its
    /// type.
    pub(crate) fn kind(&self) -> &str {
        self.remote_kind.as_deref().unwrap_or(self.device_type())
    }

    pub(crate) fn with_locality(self, locality: Locality) -> Self {
        Self { locality, ..self }
    }

    /// The same attributes, with a new incarnation.
    pub(crate) fn reincarnated(&self, id: Uuid) -> Self {
        Self { incarnation: incarnation_from(id), ..self.clone() }
    }

    /// The name, which is fully specified.
    pub fn name(&self) -> &DeviceName {
        &self.name
    }

    /// The name as it prints.
    pub(crate) fn full_name(&self) -> &str {
        &self.aliases[0]
    }

    pub(super) fn aliases(&self) -> &[String; 4] {
        &self.aliases
    }

    /// The type, such as `CPU`.
    pub fn device_type(&self) -> &str {
        self.name.device_type().unwrap_or_default()
    }

    /// A random number, never zero, that tells this device from any other that has had its name.
    pub fn incarnation(&self) -> u64 {
        self.incarnation
    }

    /// The most bytes that the device may use, if there is a limit.
    pub fn memory_limit(&self) -> Option<u64> {
        self.memory_limit
    }

    /// Where the device sits in its machine.
    pub fn locality(&self) -> Locality {
        self.locality
    }

    /// Free text about the hardware.
    pub fn description(&self) -> &str {
        &self.description
    }

    /// Whether the device runs in this process.
    pub fn is_local(&self) -> bool {
        self.is_local
    }
}
