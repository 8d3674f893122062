//! A runtime's factories, and the logical devices that they describe.

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use uuid::Uuid;

use super::{Backend, DeviceContext, DeviceFactory, Partition, Program};
use crate::device::{
    CPU, Device, DeviceName, DeviceOptions, LogicalDevice, MemoryInfo, PhysicalDevice,
};
use crate::error::{Code, Error, Result, bail, choices, ensure, error};
use crate::pool::Pool;
use crate::tensor::Memory;

/// Makes the CPU backend for a device.
pub(crate) type HostBackend = Arc<dyn Fn(&Device) -> Arc<dyn Backend> + Send + Sync>;

/// Draws the id of a new incarnation.
type NewId = Box<dyn Fn() -> Uuid + Send + Sync>;
type Create = dyn Fn(&Device) -> Result<Arc<dyn Backend>> + Send + Sync;

/// How to make a device's backend, for its first incarnation and every later one.
#[derive(Clone)]
pub(crate) struct BackendSpec {
    pub create: Arc<Create>,
    /// The built-in backend never blocks and has no health to check.
    pub is_builtin: bool,
    pub physical_index: usize,
}

pub(crate) struct RegisteredFactory {
    pub factory: Arc<dyn DeviceFactory>,
    pub is_builtin: bool,
}

pub(crate) struct Factories {
    host: HostBackend,
    pool: Pool,
    new_id: NewId,
    builtin: Arc<dyn DeviceFactory>,
    /// The memory limit of the CPU devices that have none of their own.
    cpu_limit: Option<u64>,
    /// The budget that devices share if they have no limit at all.
    budget: Memory,
    by_type: Mutex<BTreeMap<String, Arc<dyn DeviceFactory>>>,
    /// The physical device that options have put each name on. Later options cannot move the name.
    physical_indices: Mutex<BTreeMap<DeviceName, usize>>,
}

impl Factories {
    pub fn new(
        cpu: Arc<dyn DeviceFactory>,
        host: HostBackend,
        pool: Pool,
        cpu_limit: Option<u64>,
        budget: Memory,
        new_id: NewId,
    ) -> Self {
        let by_type = Mutex::new(BTreeMap::from([(CPU.to_owned(), cpu.clone())]));
        let physical_indices = Mutex::default();
        Self { host, pool, new_id, builtin: cpu, cpu_limit, budget, by_type, physical_indices }
    }

    /// Returns whether the factory is now the one for its type.
    pub fn register(&self, factory: Arc<dyn DeviceFactory>) -> Result<bool> {
        let (device_type, priority) = (factory.device_type().to_owned(), factory.priority());
        DeviceName::new("localhost", 0, 0, &device_type, 0)?;
        let mut by_type = self.by_type.lock();
        match by_type
            .get(&device_type)
            .map_or(Ordering::Greater, |current| priority.cmp(&current.priority()))
        {
            Ordering::Equal => bail!(
                AlreadyExists,
                "type {device_type} has a factory of priority \
                 {priority} already; give one of them another"
            ),
            Ordering::Less => Ok(false),
            Ordering::Greater => {
                by_type.insert(device_type, factory);
                Ok(true)
            }
        }
    }

    /// The registered types with their priorities, the CPU first.
    pub fn types(&self) -> Vec<(String, i32)> {
        let mut types: Vec<_> = self
            .by_type
            .lock()
            .iter()
            .map(|(name, factory)| (name.clone(), factory.priority()))
            .collect();
        types.sort_by_key(|(name, _)| name != CPU);
        types
    }

    pub fn by_type(&self) -> BTreeMap<String, RegisteredFactory> {
        let entry = |(name, factory): (&String, _)| {
            let is_builtin = self.is_builtin(factory);
            (name.clone(), RegisteredFactory { factory: Arc::clone(factory), is_builtin })
        };
        self.by_type.lock().iter().map(entry).collect()
    }

    fn is_builtin(&self, factory: &Arc<dyn DeviceFactory>) -> bool {
        Arc::ptr_eq(factory, &self.builtin)
    }

    fn get(&self, device_type: &str) -> Result<Arc<dyn DeviceFactory>> {
        let by_type = self.by_type.lock();
        let missing = || {
            error!(
                NotFound,
                "no factory makes devices of type {device_type:?}; the types are {}",
                choices(by_type.keys())
            )
        };
        by_type.get(device_type).cloned().ok_or_else(missing)
    }

    pub fn physical(&self, device_type: &str) -> Result<Vec<PhysicalDevice>> {
        list(&*self.get(device_type)?)
    }

    pub fn physical_device(&self, device_type: &str, index: usize) -> Result<PhysicalDevice> {
        let missing = || error!(Internal, "there is no physical {device_type} device {index}");
        self.physical(device_type)?.into_iter().nth(index).ok_or_else(missing)
    }

    /// Describes all the devices that `options` ask for, or fails.
    pub fn logical_devices(
        &self,
        device_type: &str,
        options: &DeviceOptions,
    ) -> Result<Vec<(Device, BackendSpec)>> {
        let factory = self.get(device_type)?;
        let physical = list(&*factory)?;
        let logical = options
            .logical_devices(device_type, physical.len(), &|index| memory(&*factory, index))?;
        let physical_indices = self.physical_indices.lock();
        let describe = |LogicalDevice { name, physical_index: index, memory_limit: limit }| {
            if let Some(earlier) = physical_indices.get(&name).filter(|earlier| **earlier != index)
            {
                bail!(
                    AlreadyExists,
                    "{name} was created on physical device {earlier}, and cannot move to {index}"
                );
            }
            self.logical(&factory, &physical[index], name, limit)
        };
        logical.into_iter().map(describe).collect()
    }

    /// Records where devices from [`Self::logical_devices`] went, once they have joined.
    pub fn remember(&self, devices: impl IntoIterator<Item = (DeviceName, usize)>) {
        self.physical_indices.lock().extend(devices);
    }

    /// Describes one device. Without a `limit` it gets the default for its hardware.
    pub fn describe(
        &self,
        name: DeviceName,
        index: usize,
        limit: Option<u64>,
    ) -> Result<(Device, BackendSpec)> {
        ensure!(
            name.is_fully_specified(),
            "{name:?} cannot name a device: it must set the type and id"
        );
        let factory = self.get(name.device_type().unwrap_or_default())?;
        let physical = list(&*factory)?;
        ensure!(
            index < physical.len(),
            "{name} cannot be on physical device {index}: there are {}",
            physical.len()
        );
        let limit = match limit {
            None => DeviceOptions::new()
                .default_limit(factory.device_type(), || memory(&*factory, index))?,
            Some(limit) if factory.device_type() == CPU => Some(limit),
            Some(limit) => {
                let total = memory(&*factory, index)?.total;
                ensure!(
                    limit <= total,
                    "{name} cannot have {limit} bytes: its hardware has {total}"
                );
                Some(limit)
            }
        };
        self.logical(&factory, &physical[index], name, limit)
    }

    fn logical(
        &self,
        factory: &Arc<dyn DeviceFactory>,
        hardware: &PhysicalDevice,
        name: DeviceName,
        limit: Option<u64>,
    ) -> Result<(Device, BackendSpec)> {
        let (info, physical_index) =
            (hardware.logical(name, limit.or(self.cpu_limit))?, hardware.index());
        let (is_builtin, factory, host, pool) =
            (self.is_builtin(factory), factory.clone(), self.host.clone(), self.pool.clone());
        let create = move |device: &Device| {
            let context = DeviceContext {
                device: device.clone(),
                physical_index,
                host: host(device),
                pool: pool.clone(),
            };
            let own = factory
                .create_backend(&context)
                .map_err(|error| error.within(format_args!("cannot create {}", device.name())))?;
            Ok(Arc::new(WithHost { own, host: context.host }) as Arc<dyn Backend>)
        };
        let info = info.reincarnated((self.new_id)());
        let device = match info.memory_limit() {
            Some(_) => Device::new(info),
            None => Device::sharing(info, &self.budget),
        };
        Ok((device, BackendSpec { create: Arc::new(create), is_builtin, physical_index }))
    }
}

/// A device's backend, with the host backend that runs users' kernels for the device.
struct WithHost {
    own: Arc<dyn Backend>,
    host: Arc<dyn Backend>,
}

impl Backend for WithHost {
    fn compile(&self, partition: Partition) -> Result<Arc<dyn Program>> {
        if partition.on_host { self.host.compile(partition) } else { self.own.compile(partition) }
    }

    fn check_health(&self) -> Result<()> {
        self.own.check_health()
    }
}

fn list(factory: &dyn DeviceFactory) -> Result<Vec<PhysicalDevice>> {
    let (device_type, platform) = (factory.device_type(), factory.platform());
    let devices = factory.physical_devices().map_err(|error| {
        error.within(format_args!("cannot list the {device_type} devices of {platform}"))
    })?;
    Ok(devices
        .into_iter()
        .enumerate()
        .map(|(index, device)| device.numbered(device_type, platform, index))
        .collect())
}

/// As in TensorFlow, a query that fails is `UNKNOWN` whatever its cause.
fn memory(factory: &dyn DeviceFactory, index: usize) -> Result<MemoryInfo> {
    let unknown = |error: Error| Error::new(Code::Unknown, error.message());
    factory.memory(index).map_err(|error| {
        unknown(error).within(format_args!(
            "cannot query the memory of physical {} {index}",
            factory.device_type()
        ))
    })
}
