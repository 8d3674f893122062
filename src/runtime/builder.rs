//! Configuring and starting a runtime.

use std::collections::BTreeMap;
use std::fmt;
use std::num::NonZero;
use std::sync::Arc;

use super::context::RuntimeContext;
use super::persist::SaveOnDrop;
use super::planning::calibrate::HardwareProfiles;
use super::{Devices, Runtime};
use crate::actors::{ActorSystem, Capacity, Hosting, Supervision};
use crate::backend::{
    Backend, CustomKernels, DeviceFactory, Factories, KernelContext, KernelCreator, OpDef,
    with_context,
};
use crate::cpu::{CpuBackend, CpuContext, CpuFactory};
use crate::device::{CPU, Device, DeviceManager, DeviceName, DeviceOptions, MemoryInfo};
use crate::error::{Result, ensure};
use crate::plan::Cluster;
use crate::pool::ComputePool;
use crate::tensor::{Memory, Tensor};

/// The options of a [`Runtime`].
#[derive(Clone)]
#[must_use = "call `start` to get a runtime"]
pub struct RuntimeBuilder {
    cpus: usize,
    threads: usize,
    memory_limit: Option<u64>,
    memory_budget: Option<u64>,
    recovers: bool,
    journal_limit: Option<u64>,
    auto_place: bool,
    cluster: Cluster,
    pool: Option<ComputePool>,
    max_in_flight: Option<usize>,
    max_queued: usize,
    custom: CustomKernels,
    supervision: Supervision,
    factories: Vec<Arc<dyn DeviceFactory>>,
    device_options: BTreeMap<String, DeviceOptions>,
    device_filters: Vec<DeviceName>,
}

impl Default for RuntimeBuilder {
    fn default() -> Self {
        Self {
            cpus: 1,
            threads: std::thread::available_parallelism()
                .map_or(1, NonZero::get)
                .min(ComputePool::MAX_THREADS),
            memory_limit: None,
            memory_budget: None,
            recovers: true,
            journal_limit: None,
            auto_place: false,
            cluster: Cluster::new(),
            pool: None,
            max_in_flight: None,
            max_queued: Capacity::default().queued,
            custom: CustomKernels::default(),
            supervision: Supervision::default(),
            factories: Vec::new(),
            device_options: BTreeMap::new(),
            device_filters: Vec::new(),
        }
    }
}

impl RuntimeBuilder {
    /// The number of CPU devices, one by default. They share the compute threads.
    pub fn cpus(self, cpus: usize) -> Self {
        Self { cpus, ..self }
    }

    /// The number of compute threads, by default one for each available core.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads, ..self }
    }

    /// The memory limit, in bytes, of each CPU device that is not given one of its own. By default
    /// they share the [budget](Self::memory_budget) instead.
    pub fn memory_limit(self, bytes: u64) -> Self {
        Self { memory_limit: Some(bytes), ..self }
    }

    /// The bytes that loading, and all the CPU devices without a limit, may use together.
    ///
    /// The default is three quarters of the memory of the host, or in a container of its cgroup. If
    /// the devices' [limits](Self::memory_limit) add up to more, it is their sum.
    pub fn memory_budget(self, bytes: u64) -> Self {
        Self { memory_budget: Some(bytes), ..self }
    }

    /// Whether variables, tables and handles are brought back after a crash, which is the default. If
    /// not, calls that write never wait for each other and nothing is copied, but what a crash takes
    /// is [`Code::DataLoss`](crate::Code::DataLoss). [`Load::recovery`](crate::Load::recovery) chooses for one model.
    pub fn recovery(self, on: bool) -> Self {
        Self { recovers: on, ..self }
    }

    /// The most bytes of inputs that one model's journal holds, besides those of the calls in flight.
    /// At the limit, calls that write wait for a snapshot. The default is an eighth of the
    /// [budget](Self::memory_budget).
    pub fn journal_limit(self, bytes: u64) -> Self {
        Self { journal_limit: Some(bytes), ..self }
    }

    /// Places each function by the [cost model](crate::plan#automatic-placement): within every
    /// constraint and memory limit, and for the shortest call. It is off by default.
    pub fn auto_place(self, on: bool) -> Self {
        Self { auto_place: on, ..self }
    }

    /// The speeds of devices and links, for the cost model to use instead of
    /// [calibrating](Devices::calibrate) them. It adds no device, and sets no memory limit.
    pub fn cluster(self, cluster: Cluster) -> Self {
        Self { cluster, ..self }
    }

    /// Runs kernels on threads that you have started, and may share with other runtimes. This
    /// overrides [`threads`](Self::threads).
    pub fn compute_pool(self, pool: ComputePool) -> Self {
        Self { pool: Some(pool), ..self }
    }

    /// How many calls a device works on at once. Others queue for it. The default is 64, or four
    /// for each compute thread if that is more. No one model gets the last eighth of the places.
    pub fn max_in_flight(self, calls: usize) -> Self {
        Self { max_in_flight: Some(calls), ..self }
    }

    /// How many calls of one model may queue for a device before it refuses more with
    /// [`Code::ResourceExhausted`](crate::Code::ResourceExhausted). The default is 65,536.
    pub fn max_queued(self, calls: usize) -> Self {
        Self { max_queued: calls, ..self }
    }

    /// Declares an op that tensorcast does not have, so that models and functions can use it.
    pub fn op(mut self, op: OpDef) -> Self {
        self.custom.ops.push(op);
        self
    }

    /// Runs every node of an op with this closure on one type of device, instead of any built-in
    /// kernel. To read the node's attributes, use [`kernel_creator`](Self::kernel_creator).
    pub fn kernel(
        mut self,
        device_type: &str,
        op: &str,
        compute: impl Fn(&[Tensor]) -> Result<Vec<Tensor>> + Send + Sync + 'static,
    ) -> Self {
        self.custom.add(device_type, op, compute);
        self
    }

    /// Like [`kernel`](Self::kernel), for a closure that also takes a [`KernelContext`]: the compute
    /// threads, the memory budget and its model's resources.
    pub fn kernel_with_context(
        mut self,
        device_type: &str,
        op: &str,
        compute: impl Fn(&KernelContext, &[Tensor]) -> Result<Vec<Tensor>> + Send + Sync + 'static,
    ) -> Self {
        self.custom.add(device_type, op, with_context(compute));
        self
    }

    /// Adds a hook that is asked first for the kernel of each node on one type of device. Of several
    /// hooks and kernels that take a node, the last to be added gets it.
    pub fn kernel_creator(mut self, device_type: &str, creator: impl KernelCreator) -> Self {
        self.custom.creators.push((device_type.to_owned(), Arc::new(creator)));
        self
    }

    /// How devices are checked, restarted and drained.
    pub fn supervision(self, supervision: Supervision) -> Self {
        Self { supervision, ..self }
    }

    /// Adds a type of device, whose devices are created when the runtime starts. Of two factories
    /// for one type the one with the higher priority is used; equal priorities are an error.
    pub fn factory(mut self, factory: impl DeviceFactory) -> Self {
        self.factories.push(Arc::new(factory));
        self
    }

    /// Which devices of a type to create at the start. For `CPU` this overrides
    /// [`cpus`](Self::cpus).
    pub fn device_options(
        mut self,
        device_type: impl Into<String>,
        options: DeviceOptions,
    ) -> Self {
        self.device_options.insert(device_type.into(), options);
        self
    }

    /// If any of these patterns names a type, only the CPU and the named types are created.
    pub fn device_filters(self, filters: impl IntoIterator<Item = DeviceName>) -> Self {
        Self { device_filters: filters.into_iter().collect(), ..self }
    }

    /// Starts the threads and the actors.
    pub async fn start(self) -> Result<Runtime> {
        self.start_with(Hosting::Threads).await
    }

    /// Starts the device actors on the tokio `LocalSet` that is running this future.
    ///
    /// A short call from that thread then never leaves it. Long runs still go to the compute
    /// threads, and the supervisor keeps a thread of its own. The devices work only while the
    /// `LocalSet` is polled, and a backend that blocks will block it. Outside a `LocalSet` this
    /// fails, after tokio has printed a panic message.
    pub async fn start_local(self) -> Result<Runtime> {
        self.start_with(Hosting::CurrentLocalSet).await
    }

    /// The last quarter of the host's memory is left for inputs, results, code and whatever else
    /// the process does.
    fn default_budget(&self) -> u64 {
        let limits = self.memory_limit.unwrap_or(0).saturating_mul(self.cpus as u64);
        MemoryInfo::of_host().map_or(u64::MAX, |host| limits.max(host.total / 4 * 3))
    }

    pub(crate) async fn start_with(mut self, hosting: Hosting) -> Result<Runtime> {
        ensure!(self.cpus > 0, "cpus must be at least 1");
        ensure!(self.max_in_flight != Some(0), "max_in_flight must be at least 1");
        let bytes = self.memory_budget.unwrap_or_else(|| self.default_budget());
        let (budget, journal_limit) =
            (Memory::budget(bytes), self.journal_limit.unwrap_or(bytes / 8));
        let hardware = HardwareProfiles::new(self.auto_place, self.cluster)?;
        let compute_pool = self.pool.map_or_else(|| ComputePool::new(self.threads), Ok)?;
        let in_flight = self
            .max_in_flight
            .unwrap_or(Capacity::default().in_flight.max(4 * compute_pool.threads()));
        let capacity = Capacity { in_flight, queued: self.max_queued };
        let cpu = Arc::new(CpuContext::new(compute_pool.pool().clone(), self.custom, budget)?);
        let system = ActorSystem::start(compute_pool, hosting, self.supervision, capacity)?;
        let (host, ids) = (cpu.clone(), system.handle().host.clone());
        let host = Arc::new(move |device: &Device| -> Arc<dyn Backend> {
            Arc::new(CpuBackend::new(host.clone(), device.clone()))
        });
        let factories = Factories::new(
            Arc::new(CpuFactory::new(cpu.clone())),
            host,
            cpu.pool.clone(),
            self.memory_limit,
            cpu.budget.clone(),
            Box::new(move || ids.new_id()),
        );
        self.factories.into_iter().try_for_each(|factory| factories.register(factory).map(drop))?;

        let named: Vec<_> =
            self.device_filters.iter().filter_map(DeviceName::device_type).collect();
        self.device_options
            .entry(CPU.to_owned())
            .or_insert_with(|| DeviceOptions::new().count(self.cpus));
        for (device_type, _) in factories.types() {
            self.device_options.entry(device_type).or_default();
        }
        self.device_options.retain(|device_type, _| {
            device_type == CPU || named.is_empty() || named.contains(&device_type.as_str())
        });
        let context = RuntimeContext {
            system: system.handle().clone(),
            factories,
            cpu,
            hardware,
            spool: Arc::default(),
            recovers: self.recovers,
            journal_limit,
            checkpointers: Default::default(),
            #[cfg(feature = "remote")]
            connections: Arc::default(),
        };
        let devices = Devices { runtime: Arc::new(context) };
        devices.create_types(self.device_options).await?;
        ensure!(
            devices.host_cpu().is_some(),
            NotFound,
            "a runtime needs a CPU device, and the options for CPU leave none"
        );
        let owner = SaveOnDrop { system, context: devices.runtime.clone() };
        Ok(Runtime { owner: Arc::new(owner), devices })
    }
}

impl fmt::Debug for RuntimeBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RuntimeBuilder")
            .field("cpus", &self.cpus)
            .field("threads", &self.threads)
            .finish_non_exhaustive()
    }
}
