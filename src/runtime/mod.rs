//! The public face: a runtime, the models loaded into it, and calls of their functions.

mod analysis;
mod call;
mod function;
mod info;
mod interface;
mod load;
mod model;
mod outputs;

use std::fmt;
use std::num::NonZero;
use std::path::Path;
use std::sync::Arc;

pub use call::Call;
pub use function::Function;
pub use info::{ModelInfo, SignatureInfo, TensorSpec, VariableInfo};
pub use load::Load;
pub use model::Model;
pub use outputs::Outputs;

use crate::actors::{NewDevice, System};
use crate::cpu::{CpuBackend, Machine};
use crate::device::DeviceInfo;
use crate::error::{Result, ensure};
use crate::pool::Workers;

const MAX_CPUS: usize = 4096;
const MAX_THREADS: usize = 1024;

/// A supervisor, its device actors and the compute threads, all on threads of the runtime's own.
///
/// It works from any executor, tokio or not, and several can live in one process. Keep it alive
/// for as long as its functions are called. [`shutdown`](Self::shutdown) lets calls in flight
/// finish; dropping it cancels them. Either way its threads are joined.
pub struct Runtime {
    system: System,
    machine: Arc<Machine>,
}

impl Runtime {
    /// Begins to configure a runtime.
    pub fn builder() -> RuntimeBuilder {
        let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
        RuntimeBuilder { cpus: 1, threads: cores.min(MAX_THREADS), max_in_flight: 1 << 16 }
    }

    /// Loads a model and compiles its signatures, off the caller's thread. Await the result.
    ///
    /// `path` is a SavedModel folder, its `saved_model.pb`, a folder of numbered versions, of which
    /// the highest is taken, or a frozen GraphDef.
    pub fn load(&self, path: impl AsRef<Path>) -> Load<'_> {
        Load::new(self, path.as_ref().to_owned())
    }

    /// The runtime's devices.
    pub fn devices(&self) -> Devices<'_> {
        Devices(self)
    }

    /// Refuses new calls, waits for those in flight, and joins the runtime's threads.
    ///
    /// To bound the wait, put a timeout around this: dropping the future cancels what is left.
    pub async fn shutdown(self) {
        self.system.shutdown().await;
    }
}

impl fmt::Debug for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Runtime").field("devices", &self.devices().list()).finish_non_exhaustive()
    }
}

/// The options of a [`Runtime`].
#[derive(Clone, Debug)]
#[must_use = "call `start` to get a runtime"]
pub struct RuntimeBuilder {
    cpus: usize,
    threads: usize,
    max_in_flight: u32,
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

    /// How many calls a device holds, running or waiting their turn, before it refuses more with
    /// [`Code::ResourceExhausted`](crate::Code::ResourceExhausted). The default is 65,536.
    pub fn max_in_flight(self, calls: u32) -> Self {
        Self { max_in_flight: calls, ..self }
    }

    /// Starts the threads and the actors.
    pub async fn start(self) -> Result<Runtime> {
        let Self { cpus, threads, max_in_flight } = self;
        ensure!((1..=MAX_CPUS).contains(&cpus), "cpus must be from 1 to {MAX_CPUS}, not {cpus}");
        ensure!(
            (1..=MAX_THREADS).contains(&threads),
            "threads must be from 1 to {MAX_THREADS}, not {threads}"
        );
        ensure!(max_in_flight > 0, "max_in_flight must be at least 1");
        let workers = Workers::start(threads)?;
        let machine = Arc::new(Machine::new(workers.pool().clone())?);
        let system = System::start(workers)?;
        let cpu = |id| NewDevice {
            info: DeviceInfo::local("CPU", id, machine.describe()),
            backend: Arc::new(CpuBackend::new(machine.clone())),
            max_in_flight,
        };
        system.add((0..cpus).map(cpu).collect()).await?;
        Ok(Runtime { system, machine })
    }
}

/// A view of a runtime's devices.
#[derive(Clone, Copy, Debug)]
pub struct Devices<'a>(&'a Runtime);

impl Devices<'_> {
    /// The devices as they are now.
    pub fn list(&self) -> Vec<DeviceInfo> {
        self.0.system.membership().devices.iter().map(|device| device.info.clone()).collect()
    }
}
