//! Describes a runtime's devices: as the user or a simulation has, or else by timing probes.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::probes::{Measured, measure};
use crate::cpu::largest_cache;
use crate::device::{CPU, Device, DeviceName};
use crate::error::Result;
use crate::plan::{Cluster, DeviceProperties, Link};
use crate::runtime::Devices;
use crate::runtime::device_snapshot::DeviceSnapshot;

/// Devices of one task and type, and with one description, are taken to be alike.
type HardwareKey = (DeviceName, String, String);

/// What a runtime knows of its hardware.
#[derive(Default)]
pub struct HardwareProfiles {
    pub places_automatically: bool,
    described: Mutex<(BTreeMap<DeviceName, DeviceProperties>, Cluster)>,
    /// Locked while probes run, so that they do not disturb each other.
    measured: tokio::sync::Mutex<BTreeMap<HardwareKey, Measured>>,
}

impl HardwareProfiles {
    pub fn new(places_automatically: bool, cluster: Cluster) -> Result<Arc<Self>> {
        let devices = cluster.resolve()?.into_iter().map(|(name, it)| (name, it.clone())).collect();
        let described = Mutex::new((devices, with_links_of(Cluster::new(), &cluster)));
        Ok(Arc::new(Self { places_automatically, described, measured: Default::default() }))
    }
}

fn with_links_of(cluster: Cluster, other: &Cluster) -> Cluster {
    other.links().fold(cluster, |cluster, ([one, other], link)| cluster.link(one, other, link))
}

fn hardware_key(device: &Device) -> HardwareKey {
    let info = device.info();
    let hardware = if info.device_type() == CPU { "" } else { info.description() };
    (info.name().address_space(), info.device_type().to_owned(), hardware.to_owned())
}

impl Devices {
    /// Describes the devices that are serving, for [plans](crate::plan).
    ///
    /// Those that [`RuntimeBuilder::cluster`](crate::RuntimeBuilder::cluster) did not describe are
    /// timed on some small functions, which takes about a second for each kind of device, once.
    /// Other work on the machine makes them look slower. A device that can run none of them is left
    /// without rates.
    pub async fn calibrate(&self) -> Cluster {
        self.describe(&DeviceSnapshot::of(self).serving, true).await
    }

    /// Without `needs_times`, devices that are all one processor are not timed, since no speed
    /// would change a choice between them.
    pub(in crate::runtime) async fn describe(
        &self,
        devices: &[Device],
        needs_times: bool,
    ) -> Cluster {
        let (described, links) = self.hardware.described.lock().clone();
        let is_simulated = self.system.host.simulator().is_some();
        let is_one =
            devices.iter().all(|it| it.info().is_local() && it.info().device_type() == CPU);
        let mut measured = self.hardware.measured.lock().await;
        let (mut cluster, mut distances) = (Cluster::new(), Vec::new());
        for device in devices {
            let mut properties = match described.get(device.name()) {
                Some(properties) => properties.clone(),
                None if is_simulated => {
                    DeviceProperties::simulated(device.info().device_type(), 1.0)
                }
                None if !needs_times && (is_one || devices.len() == 1) => self.reported(device),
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

    /// For a simulation, which knows its devices' speeds.
    #[cfg(feature = "testkit")]
    pub(crate) fn describe_device(&self, name: DeviceName, properties: DeviceProperties) {
        self.hardware.described.lock().0.insert(name, properties);
    }

    #[cfg(feature = "testkit")]
    pub(crate) fn describe_link(&self, one: &str, other: &str, link: Link) {
        let links = &mut self.hardware.described.lock().1;
        *links = std::mem::take(links).link(one, other, link);
    }
}
