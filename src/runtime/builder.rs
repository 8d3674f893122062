//! Configuring and starting a runtime.

use std::collections::BTreeMap;
use std::fmt;
use std::num::NonZero;
use std::sync::Arc;

use super::{Devices, Runtime};
use crate::actors::{Hosting, Supervision, System};
use crate::backend::{Backend, DeviceFactory, Factories};
use crate::cpu::{CpuBackend, CpuFactory, Machine};
use crate::device::{CPU, Device, DeviceManager, DeviceName, DeviceOptions};
use crate::error::{Result, ensure};
use crate::pool::Workers;

const MAX_THREADS: usize = 1024;

/// The options of a [`Runtime`].
#[derive(Clone)]
#[must_use = "call `start` to get a runtime"]
pub struct RuntimeBuilder {
    cpus: usize,
    threads: usize,
    memory_limit: Option<u64>,
    max_in_flight: usize,
    supervision: Supervision,
    factories: Vec<Arc<dyn DeviceFactory>>,
    device_options: BTreeMap<String, DeviceOptions>,
    device_filters: Vec<DeviceName>,
}

impl Default for RuntimeBuilder {
    fn default() -> Self {
        Self {
            cpus: 1,
            threads: std::thread::available_parallelism().map_or(1, NonZero::get).min(MAX_THREADS),
            memory_limit: None,
            max_in_flight: 1 << 16,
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
    /// there is none.
    pub fn memory_limit(self, bytes: u64) -> Self {
        Self { memory_limit: Some(bytes), ..self }
    }

    /// How many calls a device holds, running or waiting their turn, before it refuses more with
    /// [`Code::ResourceExhausted`](crate::Code::ResourceExhausted). The default is 65,536.
    pub fn max_in_flight(self, calls: usize) -> Self {
        Self { max_in_flight: calls, ..self }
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

    async fn start_with(mut self, hosting: Hosting) -> Result<Runtime> {
        ensure!(self.cpus > 0, "cpus must be at least 1");
        ensure!(
            (1..=MAX_THREADS).contains(&self.threads),
            "threads must be from 1 to {MAX_THREADS}, not {}",
            self.threads
        );
        ensure!(self.max_in_flight > 0, "max_in_flight must be at least 1");
        let workers = Workers::start(self.threads)?;
        let machine = Arc::new(Machine::new(workers.pool().clone())?);
        let host = machine.clone();
        let host = Arc::new(move |device: &Device| -> Arc<dyn Backend> {
            Arc::new(CpuBackend::new(host.clone(), device.clone()))
        });
        let factories =
            Factories::new(Arc::new(CpuFactory::new(machine.clone())), host, self.memory_limit);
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

        let system = System::start(workers, hosting, self.supervision, self.max_in_flight)?;
        let devices = Devices::new(system.fleet().clone(), factories);
        devices.create_types(self.device_options).await?;
        ensure!(
            devices.host_cpu().is_some(),
            NotFound,
            "a runtime needs a CPU device, and the options for CPU leave none"
        );
        Ok(Runtime { system, devices, machine })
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
