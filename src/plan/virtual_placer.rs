//! TensorFlow's virtual placer.

use std::collections::{BTreeMap, BTreeSet};

use super::{Cluster, DeviceProperties};
use crate::device::DeviceName;

const LOCALHOST: &str = "localhost";

/// A device name in lower case, with every field set.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct CanonicalName {
    job: String,
    replica: u32,
    task: u32,
    device_type: String,
    id: u32,
}

/// Tells which device of a [`Cluster`] a node's `device` string means, by the rules of TensorFlow's
/// cost models. The placer knows nothing of kernels or colocation, and never fails.
///
/// Case is ignored. What a request leaves unset is not searched for: a number is 0, and the job is
/// the cluster's if it has only one, or else `localhost`.
///
/// ```
/// use tensorcast::plan::{Cluster, DeviceProperties, VirtualPlacer};
///
/// let cluster = Cluster::new()
///     .device("CPU:0", DeviceProperties::new("CPU"))
///     .device("GPU:0", DeviceProperties::new("GPU"));
/// let placer = VirtualPlacer::new(&cluster);
/// assert_eq!(placer.canonical_name("/cpu:0"), "CPU:0");
/// assert_eq!(placer.canonical_name("/cpu:7"), "GPU:0");
/// assert!(placer.find("/cpu:7").is_none());
/// ```
#[derive(Clone, Debug)]
pub struct VirtualPlacer {
    devices: Vec<(String, DeviceProperties)>,
    index: BTreeMap<CanonicalName, usize>,
    default_job: String,
    default: usize,
}

fn key(name: &str, default_job: &str) -> Option<CanonicalName> {
    let name = name.to_ascii_lowercase();
    let (parsed, job) = match DeviceName::parse_full(&name) {
        Ok(full) => (full, default_job),
        Err(_) if name == "cpu" || name == "gpu" => (format!("{name}:0").parse().ok()?, LOCALHOST),
        Err(_) => (DeviceName::parse_local(&name).ok()?, LOCALHOST),
    };
    Some(CanonicalName {
        job: parsed.job().unwrap_or(job).to_owned(),
        replica: parsed.replica().unwrap_or(0),
        task: parsed.task().unwrap_or(0),
        device_type: parsed.device_type().unwrap_or_default().to_ascii_lowercase(),
        id: parsed.id().unwrap_or(0),
    })
}

impl VirtualPlacer {
    /// Where TensorFlow's choice depends on the order of a hash table, this placer takes the first
    /// device by name, so the order in which devices were added never matters.
    pub fn new(cluster: &Cluster) -> Self {
        let owned = |(name, device): (&str, &DeviceProperties)| (name.to_owned(), device.clone());
        let mut devices: Vec<_> = cluster.devices().map(owned).collect();
        devices.sort_by(|a, b| a.0.cmp(&b.0));
        if devices.is_empty() {
            devices.push(("UNKNOWN".to_owned(), DeviceProperties::new("UNKNOWN")));
        }
        let mut index = BTreeMap::new();
        for (position, (name, _)) in devices.iter().enumerate().rev() {
            index.extend(key(name, LOCALHOST).map(|key| (key, position)));
        }
        let jobs = Vec::from_iter(BTreeSet::from_iter(index.keys().map(|key| key.job.as_str())));
        let default_job = if let [only] = jobs[..] { only } else { LOCALHOST }.to_owned();
        let lowest = |device_type: &str| {
            let of_type = index.iter().filter(|(key, _)| key.device_type == device_type);
            of_type.min_by_key(|(key, _)| key.id).map(|(_, &position)| position)
        };
        let default = lowest("gpu").or_else(|| lowest("cpu")).unwrap_or(0);
        Self { devices, index, default_job, default }
    }

    fn entry(&self, position: usize) -> (&str, &DeviceProperties) {
        (&self.devices[position].0, &self.devices[position].1)
    }

    /// Returns the device that a request names, or `None` if the request is empty, is not a name,
    /// or matches nothing.
    pub fn find(&self, request: &str) -> Option<(&str, &DeviceProperties)> {
        let key = key(request, &self.default_job).filter(|_| !request.is_empty())?;
        self.index.get(&key).map(|&position| self.entry(position))
    }

    /// Returns the GPU with the smallest id, or else the CPU with the smallest id, or else the
    /// first device by name. An empty cluster has one device, called `UNKNOWN`.
    pub fn default_device(&self) -> (&str, &DeviceProperties) {
        self.entry(self.default)
    }

    /// Returns the name, as the cluster has it, of the device that is [found](Self::find), or else
    /// of the [default](Self::default_device).
    pub fn canonical_name(&self, request: &str) -> &str {
        self.find(request).unwrap_or(self.default_device()).0
    }

    /// Returns the properties of the device that [`canonical_name`](Self::canonical_name) names.
    pub fn properties(&self, request: &str) -> &DeviceProperties {
        self.find(request).unwrap_or(self.default_device()).1
    }
}
