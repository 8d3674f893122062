//! Describes a runtime's devices for the cost model, from what was declared or else by timing
//! probes.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::probes::{Measured, measure};
use crate::cpu::largest_cache;
use crate::device::{CPU, Device, DeviceName};
use crate::error::Result;
use crate::plan::{Cluster, DeviceProperties, Link};
use crate::runtime::Devices;
use crate::runtime::context::RuntimeContext;
use crate::runtime::device_snapshot::DeviceSnapshot;

/// Devices with equal keys are assumed to have equal speeds, so only one of them is timed.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct HardwareKey {
    task: DeviceName,
    device_type: String,
    /// This is empty for a CPU.
    description: String,
}

/// What a runtime knows of its hardware.
pub struct HardwareProfiles {
    pub places_automatically: bool,
    declared: Mutex<DeclaredHardware>,
    /// This is locked while probes run, so that they do not disturb each other.
    measured: tokio::sync::Mutex<BTreeMap<HardwareKey, Measured>>,
}

/// The speeds that the user or a simulation has given.
#[derive(Clone)]
struct DeclaredHardware {
    devices: BTreeMap<DeviceName, DeviceProperties>,
    /// A cluster with links and no devices.
    links: Cluster,
}

impl HardwareProfiles {
    pub fn new(places_automatically: bool, cluster: Cluster) -> Result<Self> {
        let devices = cluster.resolve()?.into_iter().map(|(name, it)| (name, it.clone())).collect();
        let links = with_links_of(Cluster::new(), &cluster);
        let declared = Mutex::new(DeclaredHardware { devices, links });
        Ok(Self { places_automatically, declared, measured: Default::default() })
    }
}

fn with_links_of(cluster: Cluster, other: &Cluster) -> Cluster {
    other.links().fold(cluster, |cluster, ([one, other], link)| cluster.link(one, other, link))
}

fn hardware_key(device: &Device) -> HardwareKey {
    let info = device.info();
    let description = if info.device_type() == CPU { "" } else { info.description() };
    HardwareKey {
        task: info.name().address_space(),
        device_type: info.device_type().to_owned(),
        description: description.to_owned(),
    }
}

impl Devices {
    /// Describes the devices that are serving, for [plans](crate::plan).
    ///
    /// Those that [`RuntimeBuilder::cluster`](crate::RuntimeBuilder::cluster) did not describe are
    /// timed on some small functions, which takes about a second for each kind of device, once.
    /// Other work on the machine makes them look slower. A device that can run none of them is left
    /// without rates.
    pub async fn calibrate(&self) -> Cluster {
        self.runtime.calibrate().await
    }

    /// Tells the cost model the speed of a simulated device.
    #[cfg(feature = "testkit")]
    pub(crate) fn declare_device(&self, name: DeviceName, properties: DeviceProperties) {
        self.runtime.hardware.declared.lock().devices.insert(name, properties);
    }

    /// Tells the cost model the speed of a simulated link.
    #[cfg(feature = "testkit")]
    pub(crate) fn declare_link(&self, one: &str, other: &str, link: Link) {
        let links = &mut self.runtime.hardware.declared.lock().links;
        *links = std::mem::take(links).link(one, other, link);
    }
}

impl RuntimeContext {
    pub async fn calibrate(self: &Arc<Self>) -> Cluster {
        self.describe(&DeviceSnapshot::of(self).serving, true).await
    }

    /// Describes devices, timing those that were not declared. Without `needs_times`, devices that
    /// are all one processor are not timed, since no speed would change a choice between them.
    pub async fn describe(self: &Arc<Self>, devices: &[Device], needs_times: bool) -> Cluster {
        let DeclaredHardware { devices: declared, links } = self.hardware.declared.lock().clone();
        let is_simulated = self.system.host.is_simulated();
        let is_one_processor =
            devices.iter().all(|it| it.info().is_local() && it.info().device_type() == CPU);
        let mut measured = self.hardware.measured.lock().await;
        let (mut cluster, mut distances) = (Cluster::new(), Vec::new());
        for device in devices {
            let mut properties = match declared.get(device.name()) {
                Some(properties) => properties.clone(),
                None if is_simulated => {
                    DeviceProperties::simulated(device.info().device_type(), 1.0)
                }
                None if !needs_times && (is_one_processor || devices.len() == 1) => {
                    self.reported(device)
                }
                None => {
                    let known = match measured.get(&hardware_key(device)) {
                        Some(known) => Some(known.clone()),
                        None => measure(self, device, self.reported(device)).await,
                    };
                    measured.extend(known.clone().map(|known| (hardware_key(device), known)));
                    distances.extend(known.as_ref().and_then(|it| Some((it.link?, device))));
                    known.map_or_else(|| self.reported(device), |known| known.properties)
                }
            };
            properties.memory = device.memory().limit();
            cluster = cluster.device(device.info().full_name(), properties);
        }
        // Two devices are taken to be as far apart as the further is from the caller.
        distances.sort_by_key(|(link, _)| link.latency);
        for (link, device) in &distances {
            cluster = cluster.link("", device.info().full_name(), *link);
        }
        for (_, device) in distances.iter().filter(|(_, device)| !device.info().is_local()) {
            let task = device.name().address_space().to_string();
            cluster = cluster.link(&task, &task, Link::default());
        }
        if is_simulated {
            cluster = cluster.link("", "", Link::default());
        }
        with_links_of(cluster, &links)
    }

    /// What is known of a device without timing it.
    fn reported(&self, device: &Device) -> DeviceProperties {
        let info = device.info();
        let mut properties = DeviceProperties::new(info.device_type());
        properties.model = Some(info.description().to_owned()).filter(|text| !text.is_empty());
        if info.device_type() == CPU {
            properties.processor = Some(info.name().address_space().to_string());
            if info.is_local() {
                let cores = std::thread::available_parallelism().map_or(1, usize::from);
                properties.cores = Some(self.cpu.pool.threads().min(cores) as u32);
                properties.cache = largest_cache();
            }
        }
        properties
    }
}
