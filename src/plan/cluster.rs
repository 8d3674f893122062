//! A described set of devices, and the links between them.

use std::path::Path;
use std::str::FromStr;
use std::time::Duration;

use indexmap::IndexMap;

use super::DeviceProperties;
use crate::device::DeviceName;
use crate::error::{Error, Result, ensure, error};

/// A larger file is surely not a cluster file.
const MAX_FILE_BYTES: u64 = 16 << 20;

/// A description of devices, which need not exist. A cluster is built in Rust, [read](Self::read)
/// or parsed from TOML, or [measured](crate::Devices::calibrate) on a running runtime.
#[derive(Clone, Debug, Default, PartialEq)]
#[must_use]
pub struct Cluster {
    devices: IndexMap<String, DeviceProperties>,
    links: Vec<([String; 2], Link)>,
}

impl Cluster {
    /// Returns a cluster with no devices.
    pub fn new() -> Self {
        Self::default()
    }

    /// Reads a TOML file. An error names the line.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        use std::io::Read;
        let (path, mut bytes) = (path.as_ref(), Vec::new());
        let read = |file: std::fs::File| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes);
        std::fs::File::open(path).and_then(read).map_err(|error| Error::in_file(path, error))?;
        let parse = || {
            ensure!(bytes.len() as u64 <= MAX_FILE_BYTES, "a cluster file is at most 16 MiB");
            let text = str::from_utf8(&bytes)
                .map_err(|_| error!(InvalidArgument, "it is not UTF-8 text; save it as that"))?;
            text.parse::<Self>()
        };
        parse().map_err(|error| error.within(path.display()))
    }

    /// Adds a device, or replaces the one that was added under this name. A job, replica or task
    /// that the name leaves unset is taken from this process.
    pub fn device(mut self, name: &str, properties: DeviceProperties) -> Self {
        self.devices.insert(name.to_owned(), properties);
        self
    }

    /// Joins all devices that match one pattern to all that match the other, in both directions,
    /// and in the place of any earlier link between them. Callers are at this process's `CPU:0`.
    pub fn link(mut self, one: &str, other: &str, link: Link) -> Self {
        self.links.push(([one.to_owned(), other.to_owned()], link));
        self
    }

    /// Returns the devices in the order in which they were added, under the names that they were
    /// given.
    pub fn devices(&self) -> impl ExactSizeIterator<Item = (&str, &DeviceProperties)> {
        self.devices.iter().map(|(name, properties)| (name.as_str(), properties))
    }

    /// Returns the links, each with its two patterns.
    pub fn links(&self) -> impl ExactSizeIterator<Item = ([&str; 2], Link)> {
        self.links.iter().map(|([one, other], link)| ([one.as_str(), other.as_str()], *link))
    }

    /// Returns the devices by their full names, and fails unless all of them could exist.
    pub(crate) fn resolve(&self) -> Result<IndexMap<DeviceName, &DeviceProperties>> {
        let mut resolved = IndexMap::new();
        for (name, properties) in self.devices() {
            let full = full_name(name)?;
            properties.check().map_err(|error| error.within(name))?;
            ensure!(!resolved.contains_key(&full), "the cluster has {full} twice");
            resolved.insert(full, properties);
        }
        self.resolve_links().map(|_| resolved)
    }

    pub(super) fn resolve_links(&self) -> Result<Vec<([DeviceName; 2], Link)>> {
        let ends =
            |([one, other], link): ([&str; 2], _)| Ok(([pattern(one)?, pattern(other)?], link));
        self.links().map(ends).collect()
    }
}

/// Parses the text of a TOML file.
impl FromStr for Cluster {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        super::cluster_file::parse(text)
    }
}

pub fn full_name(text: &str) -> Result<DeviceName> {
    let name = text.parse::<DeviceName>()?.or(&DeviceName::localhost());
    ensure!(
        name.is_fully_specified(),
        "{text:?} does not name one device: it must set the type and id, as GPU:0 does"
    );
    Ok(name)
}

/// A local name such as `GPU:0` means that device in this process.
pub fn pattern(text: &str) -> Result<DeviceName> {
    let local = DeviceName::parse_local(text).map(|name| name.or(&DeviceName::localhost()));
    local.or_else(|_| DeviceName::parse_full(text))
}

/// How messages travel between two devices. By default they take no time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[must_use]
#[non_exhaustive]
pub struct Link {
    /// How long each message takes to arrive once it has been sent.
    pub latency: Duration,
    /// The bandwidth that the messages in one direction share, if there is a limit.
    pub bytes_per_second: Option<u64>,
}

impl Link {
    /// Returns a link on which each message takes this long to arrive.
    pub fn with_latency(latency: Duration) -> Self {
        Self { latency, bytes_per_second: None }
    }

    /// Sets the bytes a second that the messages in one direction share.
    pub fn with_bandwidth(self, bytes_per_second: u64) -> Self {
        Self { bytes_per_second: Some(bytes_per_second.max(1)), ..self }
    }

    pub(crate) fn time_to_send(&self, bytes: usize) -> Duration {
        let nanoseconds = |rate: u64| bytes as u128 * 1_000_000_000 / u128::from(rate.max(1));
        Duration::from_nanos(self.bytes_per_second.map_or(0, nanoseconds).min(1 << 60) as u64)
    }
}
