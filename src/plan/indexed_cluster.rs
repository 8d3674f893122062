//! A cluster whose devices are numbered in the order of a placer's devices.

use std::cell::OnceCell;

use super::rates::Rates;
use super::{Cluster, DeviceProperties, Link};
use crate::device::{CPU, Device, DeviceName};
use crate::error::{Result, error};

pub struct IndexedCluster {
    /// The devices' names, followed by the caller's, whether or not the caller is one of the
    /// devices.
    pub names: Vec<DeviceName>,
    pub properties: Vec<DeviceProperties>,
    pub rates: Vec<Rates>,
    /// For each device, the first device that shares its processor.
    pub processors: Vec<usize>,
    patterns: Vec<([DeviceName; 2], Link)>,
    /// The link from each device to each other device, worked out when it is needed.
    links: Vec<OnceCell<Vec<Option<Link>>>>,
}

impl IndexedCluster {
    pub fn new(cluster: &Cluster, devices: &[Device]) -> Result<Self> {
        let described = cluster.resolve()?;
        let describe = |device: &Device| {
            let found = described.get(device.name()).copied().cloned();
            found.ok_or_else(|| error!(InvalidArgument, "the cluster lacks {}", device.name()))
        };
        let properties = devices.iter().map(describe).collect::<Result<Vec<_>>>()?;
        let first_to_share = |(index, own): (usize, &DeviceProperties)| {
            let shares =
                |name| properties.iter().position(|it| it.processor.as_ref() == Some(name));
            own.processor.as_ref().and_then(shares).unwrap_or(index)
        };
        let names = devices.iter().map(|device| device.name().clone());
        Ok(Self {
            names: names.chain([DeviceName::localhost().host_cpu()]).collect(),
            rates: properties.iter().map(Rates::of).collect(),
            processors: properties.iter().enumerate().map(first_to_share).collect(),
            patterns: cluster.resolve_links()?,
            links: vec![OnceCell::new(); devices.len() + 1],
            properties,
        })
    }

    pub fn count(&self) -> usize {
        self.properties.len()
    }

    /// Returns the number that stands for the caller at the end of a link.
    pub fn caller(&self) -> usize {
        self.count()
    }

    /// Whether a device works in the caller's own memory.
    pub fn is_callers(&self, device: usize) -> bool {
        Self::share_memory(&self.names[device], &self.names[self.caller()])
    }

    fn share_memory(one: &DeviceName, other: &DeviceName) -> bool {
        [one, other].iter().all(|name| name.device_type() == Some(CPU))
            && one.shares_address_space(other) == Some(true)
    }

    /// Returns the link between two devices, or `None` if the cluster does not describe one.
    pub fn link(&self, from: usize, to: usize) -> Option<Link> {
        let own = &self.names[from];
        let to_each = |other: &DeviceName| {
            let joins = |[a, b]: &[DeviceName; 2]| {
                (a.matches(own) && b.matches(other)) || (a.matches(other) && b.matches(own))
            };
            let described = self.patterns.iter().rfind(|(ends, _)| own != other && joins(ends));
            let needs_none = own == other || Self::share_memory(own, other);
            described.map(|&(_, link)| link).or(needs_none.then(Link::default))
        };
        self.links[from].get_or_init(|| self.names.iter().map(to_each).collect())[to]
    }
}
