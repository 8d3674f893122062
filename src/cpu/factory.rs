//! The host's processor as a physical device.

use std::fs;
use std::sync::{Arc, OnceLock};

use super::CpuContext;
use crate::backend::{Backend, DeviceContext, DeviceFactory};
use crate::device::{CPU, MemoryInfo, PhysicalDevice};
use crate::error::{Result, error};
use crate::files::system_field;

pub struct CpuFactory {
    cpu: Arc<CpuContext>,
    hardware: OnceLock<PhysicalDevice>,
}

impl CpuFactory {
    pub fn new(cpu: Arc<CpuContext>) -> Self {
        Self { cpu, hardware: OnceLock::new() }
    }

    /// Describes the processor. Its model and NUMA node come from Linux, and elsewhere the
    /// architecture stands in.
    fn inspect(&self) -> PhysicalDevice {
        let architecture = std::env::consts::ARCH;
        let device = PhysicalDevice::new(
            system_field("/proc/cpuinfo", "model name").unwrap_or_else(|| architecture.to_owned()),
        )
        .with_detail("architecture", architecture)
        .with_detail("instruction_set", self.cpu.simd.name())
        .with_detail("cores", std::thread::available_parallelism().map_or(1, usize::from))
        .with_detail("compute_threads", self.cpu.pool.threads());
        numa_node().into_iter().fold(device, PhysicalDevice::with_numa_node)
    }
}

impl DeviceFactory for CpuFactory {
    fn device_type(&self) -> &str {
        CPU
    }

    fn platform(&self) -> &str {
        "host"
    }

    fn priority(&self) -> i32 {
        60
    }

    fn physical_devices(&self) -> Result<Vec<PhysicalDevice>> {
        Ok(vec![self.hardware.get_or_init(|| self.inspect()).clone()])
    }

    fn memory(&self, _: usize) -> Result<MemoryInfo> {
        MemoryInfo::of_host().ok_or_else(|| {
            error!(Unknown, "this system does not report it; give each CPU device a limit in bytes")
        })
    }

    fn create_backend(&self, context: &DeviceContext) -> Result<Arc<dyn Backend>> {
        Ok(context.host_backend())
    }
}

/// The NUMA node of the first core that this process may use.
fn numa_node() -> Option<u32> {
    let cores = system_field("/proc/self/status", "Cpus_allowed_list")?;
    let entries =
        fs::read_dir(format!("/sys/devices/system/cpu/cpu{}", cores.split([',', '-']).next()?))
            .ok()?;
    entries
        .flatten()
        .find_map(|entry| entry.file_name().to_str()?.strip_prefix("node")?.parse().ok())
}

/// The size in bytes of the largest cache, where Linux reports it.
pub fn largest_cache() -> Option<u64> {
    let size = |entry: fs::DirEntry| {
        let text = fs::read_to_string(entry.path().join("size")).ok()?;
        Some(text.trim().strip_suffix('K')?.parse::<u64>().ok()? << 10)
    };
    fs::read_dir("/sys/devices/system/cpu/cpu0/cache").ok()?.flatten().filter_map(size).max()
}
