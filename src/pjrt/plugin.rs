//! Loading a plugin, and the factory that it becomes.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use futures::FutureExt;
use futures::executor::block_on;
use futures::future::{BoxFuture, ready};
use tokio::sync::{Semaphore, oneshot};

use super::backend::{PluginBackend, PluginStore};
use super::engine::{Counters, Engine, MAX_EXECUTIONS};
use super::ffi::{Api, Client, PjrtDevice, Setting};
use super::gpu;
use super::health::Health;
use super::host::Host;
use super::thread::{ExecutorThread, received};
use crate::backend::{Backend, DeviceContext, DeviceFactory, Node};
use crate::device::{CPU, DeviceName, MemoryInfo, PhysicalDevice};
use crate::error::{Error, Result, ensure, error};
use crate::kernels::{Registry, Simd};

/// A PJRT plugin with a client of its own, as a [`DeviceFactory`]. Clones share the client, which
/// lasts until all clones and their devices have gone. The library itself stays loaded.
#[derive(Clone)]
pub struct Plugin(Arc<Loaded>);

struct Loaded {
    device_type: String,
    platform: String,
    client: Arc<Client>,
    devices: Vec<(PjrtDevice, PhysicalDevice)>,
    ops: Arc<Registry>,
    counters: Arc<Counters>,
    cache_size: usize,
    dump: Option<PathBuf>,
    /// The share of each device's memory that the plugin's statistics cover.
    memory_share: f32,
    fetcher: ExecutorThread,
}

/// What a [`Plugin`]'s devices have done since it was loaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PluginStats {
    /// The number of programs that were compiled.
    pub compilations: u64,
    /// How many of those compilations the plugin refused.
    pub failed_compilations: u64,
    /// The number of programs that were run.
    pub executions: u64,
    /// The number of constants that were copied to a device.
    pub weight_uploads: u64,
    /// The number of buffers that exist now.
    pub buffers: u64,
    /// The number of nodes that were placed on a device but ran on the CPU's kernels, because of
    /// their inputs or because the plugin could not compile them.
    pub host_ops: u64,
}

impl Plugin {
    /// Loads the shared library at `path`, whose devices will have this type, such as `GPU`.
    ///
    /// Loading runs the library's code in this process, with no protection from that code.
    pub fn load(device_type: impl Into<String>, path: impl Into<PathBuf>) -> LoadPlugin {
        let (device_type, path) = (device_type.into(), path.into());
        LoadPlugin { device_type, path, options: Vec::new(), cache_size: 32, dump: None }
    }

    /// Returns the totals for all the plugin's devices.
    pub fn stats(&self) -> PluginStats {
        let Counters { compilations, failed_compilations, executions, weight_uploads, host_ops } =
            &*self.0.counters;
        PluginStats {
            compilations: compilations.load(Relaxed),
            failed_compilations: failed_compilations.load(Relaxed),
            executions: executions.load(Relaxed),
            weight_uploads: weight_uploads.load(Relaxed),
            buffers: self.0.client.buffers(),
            host_ops: host_ops.load(Relaxed),
        }
    }

    fn hardware(&self, index: usize) -> Result<&PjrtDevice> {
        let device = self.0.devices.get(index).map(|(hardware, _)| hardware);
        device.ok_or_else(|| error!(InvalidArgument, "the plugin has no device {index}"))
    }
}

impl DeviceFactory for Plugin {
    fn device_type(&self) -> &str {
        &self.0.device_type
    }

    fn platform(&self) -> &str {
        &self.0.platform
    }

    fn supports(&self, node: Node<'_>) -> bool {
        super::lower::supports(node.inner())
    }

    fn physical_devices(&self) -> Result<Vec<PhysicalDevice>> {
        Ok(self.0.devices.iter().map(|(_, device)| device.clone()).collect())
    }

    /// A plugin that reports no memory is taken to use the host's.
    fn memory(&self, index: usize) -> Result<MemoryInfo> {
        let known =
            memory_of(self.hardware(index)?, self.0.memory_share).or_else(MemoryInfo::of_host);
        Ok(known.unwrap_or(MemoryInfo::new(u64::MAX, u64::MAX)))
    }

    fn create_backend(&self, context: &DeviceContext) -> Result<Arc<dyn Backend>> {
        let (Loaded { platform, ops, counters, cache_size, dump, .. }, device) =
            (&*self.0, context.device());
        let hardware = self.hardware(context.physical_index())?.clone();
        let health = Health::new(hardware.clone(), device.clone());
        // A dead card fails each restart, and so is given up without failing any more calls.
        if device.status().restarts > 0 {
            block_on(health.probe())?;
        }
        let [launcher, compiler] =
            [ExecutorThread::start("tc-launch")?, ExecutorThread::start("tc-compile")?];
        let (simd, pool) = (Simd::from_environment()?, context.pool.clone());
        let engine = Arc::new(Engine {
            hardware,
            health,
            platform: platform.clone(),
            incarnation: device.info().incarnation(),
            host: Arc::new(Host { ops: ops.clone(), simd, pool, memory: device.memory().clone() }),
            launcher: launcher.spawner.clone(),
            compiler: compiler.spawner.clone(),
            fetcher: self.0.fetcher.spawner.clone(),
            execution_permits: Semaphore::new(MAX_EXECUTIONS),
            counters: counters.clone(),
            cache_size: *cache_size,
            dump: dump.clone(),
            weights: Default::default(),
        });
        device.set_store(Arc::new(PluginStore(Arc::downgrade(&engine))));
        Ok(Arc::new(PluginBackend { engine, _threads: [launcher, compiler] }))
    }
}

impl fmt::Debug for Plugin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Plugin")
            .field("device_type", &self.device_type())
            .field("platform", &self.platform())
            .finish_non_exhaustive()
    }
}

/// The options of [`Plugin::load`]. Await it to get the plugin.
#[derive(Clone, Debug)]
#[must_use = "nothing is loaded until this is awaited"]
pub struct LoadPlugin {
    device_type: String,
    path: PathBuf,
    options: Vec<(String, Setting)>,
    cache_size: usize,
    dump: Option<PathBuf>,
}

impl LoadPlugin {
    /// Passes an option to the plugin's client, such as `cpu_device_count` or `memory_fraction`.
    pub fn option(mut self, name: impl Into<String>, value: impl Into<Setting>) -> Self {
        let name = name.into();
        self.options.retain(|(earlier, _)| *earlier != name);
        self.options.push((name, value.into()));
        self
    }

    /// Sets for how many sets of input shapes each program stays compiled. The default is 32. The
    /// least recently used set is evicted first.
    pub fn cache_size(self, shapes: usize) -> Self {
        Self { cache_size: shapes, ..self }
    }

    /// Writes each program to a file of its own in this folder, as StableHLO text, before it is compiled.
    pub fn dump_programs(self, folder: impl Into<PathBuf>) -> Self {
        Self { dump: Some(folder.into()), ..self }
    }

    fn open(self) -> Result<Plugin> {
        let Self { device_type, path, mut options, cache_size, dump } = self;
        DeviceName::new("localhost", 0, 0, &device_type, 0)?;
        ensure!(device_type != CPU, "its type cannot be CPU; choose another, such as XLA");
        ensure!(cache_size > 0, "cache_size must be at least 1");
        if let Some(folder) = &dump {
            std::fs::create_dir_all(folder)
                .map_err(|cause| Error::from_io(cause).within(folder.display()))?;
        }
        let api = Api::load(&path)?;
        let memory_share =
            api.is_xla_gpu.then(|| gpu::complete_options(&mut options)).flatten().unwrap_or(1.0);
        let client = Client::create(api, &options)
            .map_err(|error| error.within("its client cannot start"))?;
        let (platform, version) = client.platform()?;
        let mut common = api.attributes();
        common.push(("platform_version".to_owned(), version.into()));
        common.push(("pjrt_version".to_owned(), format!("0.{}", api.minor).into()));
        let described = client
            .hardware()?
            .into_iter()
            .map(|it| Ok((it.clone(), describe(&it, memory_share, &common)?)));
        let devices = described.collect::<Result<Vec<_>>>()?;
        ensure!(!devices.is_empty(), NotFound, "its platform, {platform}, has no devices");
        let (ops, counters) = (Arc::new(Registry::builtin()), Arc::default());
        Ok(Plugin(Arc::new(Loaded {
            device_type,
            platform,
            client,
            devices,
            ops,
            counters,
            cache_size,
            dump,
            memory_share,
            fetcher: ExecutorThread::start("tc-fetch")?,
        })))
    }
}

/// The plugin reports its allocator's limit, which is a `share` of the hardware's total.
fn memory_of(hardware: &PjrtDevice, share: f32) -> Option<MemoryInfo> {
    let pool = hardware.memory()?;
    let total = (pool.total as f64 / f64::from(share)).round() as u64;
    Some(MemoryInfo::new(pool.free, total.max(pool.total)))
}

fn describe(
    hardware: &PjrtDevice,
    share: f32,
    common: &[(String, Setting)],
) -> Result<PhysicalDevice> {
    let (name, attributes) = hardware.describe()?;
    let memory = memory_of(hardware, share).map(|memory| ("memory_bytes", memory.total));
    let device = memory
        .into_iter()
        .fold(PhysicalDevice::new(name), |it, (key, bytes)| it.with_detail(key, bytes));
    Ok(common.iter().chain(&attributes).fold(device, |device, (name, value)| {
        match (&name[..], value) {
            ("numa_node", &Setting::Int(node @ 0..=0xFFFF)) => device.with_numa_node(node as u32),
            ("pci_bus_id", Setting::Text(id)) => device.with_pci_bus_id(id),
            _ => device.with_detail(name, value),
        }
    }))
}

impl IntoFuture for LoadPlugin {
    type Output = Result<Plugin>;
    type IntoFuture = BoxFuture<'static, Result<Plugin>>;

    /// Starting a GPU's client takes seconds, so loading has a thread of its own.
    fn into_future(self) -> Self::IntoFuture {
        let (about, (sender, outcome)) =
            (format!("plugin {}", self.path.display()), oneshot::channel());
        let load = move || drop(sender.send(self.open().map_err(|error| error.within(about))));
        match std::thread::Builder::new().name("tc-plugin".to_owned()).spawn(load) {
            Ok(_) => received(outcome),
            Err(cause) => {
                ready(Err(error!(ResourceExhausted, "cannot start a thread: {cause}"))).boxed()
            }
        }
    }
}
