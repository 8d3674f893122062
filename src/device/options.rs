//! Which logical devices to make from a factory's hardware.

use super::{CPU, DeviceName, MemoryInfo};
use crate::error::{Code, Error, Result, ensure, error};

const MIB: u64 = 1 << 20;
/// This is far more than any machine needs. It keeps a mistake from creating devices without end.
const MAX_DEVICES: usize = 4096;

/// How to make logical devices from one type's physical devices.
///
/// By default each physical device gives one logical device, whose memory limit is its free memory
/// less a reserve. The CPU differs: [`count`](Self::count) is the number of logical devices on the
/// one physical CPU, and they have no limit unless one is asked for.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct DeviceOptions {
    prefix: Option<DeviceName>,
    count: Option<usize>,
    visible: String,
    memory_fraction: f64,
    virtual_devices: Vec<Vec<u64>>,
}

/// A device that the options ask for.
pub(crate) struct LogicalDevice {
    pub name: DeviceName,
    pub physical_index: usize,
    pub memory_limit: Option<u64>,
}

impl DeviceOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The task that the devices belong to, by default [`DeviceName::localhost`].
    pub fn prefix(self, task: DeviceName) -> Self {
        Self { prefix: Some(task), ..self }
    }

    /// Uses at most this many of the visible physical devices.
    pub fn count(self, count: usize) -> Self {
        Self { count: Some(count), ..self }
    }

    /// Selects and orders the physical devices, as in `"2,0"`. An entry may be `TYPE:N`. Those of
    /// another type, and `-1`, are skipped.
    pub fn visible(self, list: impl Into<String>) -> Self {
        Self { visible: list.into(), ..self }
    }

    /// Makes the default limit this share of a physical device's total memory. 0 means unset.
    pub fn memory_fraction(self, fraction: f64) -> Self {
        Self { memory_fraction: fraction, ..self }
    }

    /// Splits the next physical device into a logical one for each of these limits, in bytes. No
    /// limits means one device with the default limit. Physical devices beyond the last call of
    /// this are left unused.
    pub fn virtual_devices(mut self, limits: impl IntoIterator<Item = u64>) -> Self {
        self.virtual_devices.push(limits.into_iter().collect());
        self
    }

    pub(crate) fn logical_devices(
        &self,
        device_type: &str,
        physical: usize,
        memory: &dyn Fn(usize) -> Result<MemoryInfo>,
    ) -> Result<Vec<LogicalDevice>> {
        if physical == 0 || self.count == Some(0) {
            return Ok(Vec::new());
        }
        let task = self.prefix.clone().unwrap_or_else(DeviceName::localhost);
        ensure!(
            task.task_name().as_ref() == Some(&task),
            "the prefix {task:?} must set the job, replica and task, and no more"
        );
        let fraction = self.memory_fraction;
        if !(0.0..=1.0).contains(&fraction) {
            // TensorFlow reports a fraction that is too large as an internal error.
            let code = if fraction > 1.0 { Code::Internal } else { Code::InvalidArgument };
            return Err(Error::new(
                code,
                format!("the memory fraction {fraction} is not from 0 to 1"),
            ));
        }

        let mut kept = self.visible_indices(device_type, physical)?;
        match self.count {
            Some(count) if device_type == CPU && self.virtual_devices.is_empty() => {
                ensure!(
                    count <= MAX_DEVICES,
                    "{count} devices are more than the limit of {MAX_DEVICES}"
                );
                kept = kept.into_iter().cycle().take(count).collect();
            }
            count => kept.truncate(count.unwrap_or(usize::MAX)),
        }
        let entries = self.virtual_devices.len();
        ensure!(
            entries <= kept.len(),
            "there are virtual devices for {entries} physical devices, but only {} are in use",
            kept.len()
        );
        kept.truncate(if entries == 0 { usize::MAX } else { entries });

        let mut devices = Vec::new();
        for (position, index) in kept.into_iter().enumerate() {
            let limits =
                match self.virtual_devices.get(position).filter(|limits| !limits.is_empty()) {
                    None => vec![self.default_limit(device_type, || memory(index))?],
                    Some(limits) => {
                        let (wanted, total) = (
                            limits.iter().fold(0u64, |sum, &limit| sum.saturating_add(limit)),
                            memory(index)?.total,
                        );
                        ensure!(
                            wanted <= total,
                            "virtual devices of {wanted} bytes do not fit \
                         physical device {index}, which has {total}"
                        );
                        limits.iter().copied().map(Some).collect()
                    }
                };
            for memory_limit in limits {
                let name =
                    DeviceName::parse_local(&format!("{device_type}:{}", devices.len()))?.or(&task);
                devices.push(LogicalDevice { name, physical_index: index, memory_limit });
            }
        }
        Ok(devices)
    }

    fn visible_indices(&self, device_type: &str, physical: usize) -> Result<Vec<usize>> {
        if self.visible.is_empty() {
            return Ok((0..physical).collect());
        }
        let mut indices = Vec::new();
        for entry in self.visible.split(',') {
            let (entry_type, number) = entry.split_once(':').unwrap_or((device_type, entry));
            if entry_type.trim() != device_type || number.trim() == "-1" {
                continue;
            }
            let index = number
                .trim()
                .parse()
                .ok()
                .filter(|index| *index < physical && !indices.contains(index));
            indices.push(index.ok_or_else(|| {
                error!(
                    InvalidArgument,
                    "{entry:?} in the visible list {:?} must be a \
                     number below {physical}, given once",
                    self.visible
                )
            })?);
        }
        Ok(indices)
    }

    /// Follows TensorFlow's rule for the default memory limit, to the byte.
    pub(crate) fn default_limit(
        &self,
        device_type: &str,
        memory: impl FnOnce() -> Result<MemoryInfo>,
    ) -> Result<Option<u64>> {
        if self.memory_fraction > 0.0 {
            return Ok(Some((memory()?.total as f64 * self.memory_fraction) as u64));
        }
        if device_type == CPU {
            return Ok(None);
        }
        let free = memory()?.free;
        let reserve = if free < 2048 * MIB {
            255 * MIB
        } else {
            (300 * MIB).max((free as f32 * 0.06) as u64)
        };
        Ok(Some(if reserve < free { free - reserve } else { free }))
    }
}
