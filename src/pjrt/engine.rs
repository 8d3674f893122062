//! One incarnation of a plugin's device: its arrays and programs, within its memory limit.

use std::any::Any;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use futures::FutureExt;
use tokio::sync::Semaphore;

use super::ffi::{Buffer, Executable, PjrtDevice, Type};
use super::health::Health;
use super::host::Host;
use super::thread::ThreadSpawner;
use crate::device::{Device, DeviceBuffer, Pending, Uploads};
use crate::error::{Code, Error, Result, ensure};
use crate::tensor::{DType, Reservation, Tensor};

/// How many programs a device is given at once. This many keep the device busy, while the other
/// runs wait on the host, where they hold no device memory and can still be cancelled.
pub const MAX_EXECUTIONS: usize = 4;

/// The counters that all the devices of a plugin share.
#[derive(Default)]
pub struct Counters {
    pub compilations: AtomicU64,
    pub failed_compilations: AtomicU64,
    pub executions: AtomicU64,
    pub weight_uploads: AtomicU64,
    pub host_ops: AtomicU64,
}

pub struct Engine {
    pub hardware: PjrtDevice,
    pub health: Arc<Health>,
    pub platform: String,
    pub incarnation: u64,
    pub host: Arc<Host>,
    /// The thread that starts runs and follows them. Nothing on this thread blocks for long.
    pub launcher: ThreadSpawner,
    pub compiler: ThreadSpawner,
    /// The thread that downloads values. It belongs to the plugin, since a run elsewhere may fetch
    /// a value after this device has been removed.
    pub fetcher: ThreadSpawner,
    pub execution_permits: Semaphore,
    pub counters: Arc<Counters>,
    pub cache_size: usize,
    /// The folder that each module is written to.
    pub dump: Option<PathBuf>,
    pub weights: Uploads<DeviceArray>,
}

/// An array on a device.
pub struct DeviceArray {
    buffer: Buffer,
    pub array_type: Type,
    incarnation: u64,
    fetcher: ThreadSpawner,
    health: Arc<Health>,
    _charge: Reservation,
}

/// A value during a run, on the host or on the device.
#[derive(Clone)]
pub enum RunValue {
    Host(Tensor),
    Device(Arc<DeviceArray>),
}

pub struct CompiledProgram {
    pub executable: Executable,
    results: Vec<Type>,
    scratch: u64,
}

impl Engine {
    pub fn upload(&self, tensor: &Tensor) -> Result<Arc<DeviceArray>> {
        let array_type = Type::of(tensor);
        let charge = self.host.memory.reserve(array_type.bytes()?)?;
        Ok(self.array(self.hardware.upload(tensor).map_err(loss)?, array_type, charge))
    }

    /// Uploads a weight. Identical weights are held once, whichever functions use them.
    pub fn weight(&self, tensor: &Tensor) -> Result<Arc<DeviceArray>> {
        let digest = self.weights.digest((), std::slice::from_ref(tensor));
        if let Some(known) = self.weights.get(digest) {
            return Ok(known);
        }
        self.counters.weight_uploads.fetch_add(1, Relaxed);
        self.upload(tensor).inspect(|new| self.weights.insert(digest, new))
    }

    fn array(&self, buffer: Buffer, array_type: Type, _charge: Reservation) -> Arc<DeviceArray> {
        let (incarnation, fetcher) = (self.incarnation, self.fetcher.clone());
        let health = self.health.clone();
        Arc::new(DeviceArray { buffer, array_type, incarnation, fetcher, health, _charge })
    }

    pub fn place(&self, operand: &RunValue) -> Result<Arc<DeviceArray>> {
        match operand {
            RunValue::Host(tensor) => self.upload(tensor),
            RunValue::Device(array) => Ok(array.clone()),
        }
    }

    /// Compiles a module, and blocks until the plugin has finished.
    pub fn compile(&self, module: &[u8], results: Vec<Type>) -> Result<CompiledProgram> {
        let _span = tracing::info_span!("compile", platform = self.platform, bytes = module.len())
            .entered();
        self.counters.compilations.fetch_add(1, Relaxed);
        if let Some(folder) = &self.dump {
            let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(module);
            let path = folder.join(format!("{hash:016x}.mlir"));
            if let Err(error) = std::fs::write(&path, module) {
                tracing::warn!(%error, "cannot write {}", path.display());
            }
        }
        let executable = self.hardware.compile(module).map_err(|error| {
            self.counters.failed_compilations.fetch_add(1, Relaxed);
            error.within("the plugin cannot compile it")
        })?;
        Ok(CompiledProgram {
            scratch: executable.scratch_bytes().unwrap_or(0),
            executable,
            results,
        })
    }

    /// Starts a program. Its results can be asked for at once, but mean nothing until the future has
    /// succeeded.
    pub fn launch(
        &self,
        program: &CompiledProgram,
        arguments: &[Arc<DeviceArray>],
    ) -> Result<(Vec<Arc<DeviceArray>>, Pending<()>)> {
        let (memory, types) = (&self.host.memory, &program.results);
        let scratch = memory.reserve(program.scratch)?;
        let charges = types.iter().map(|result| memory.reserve(result.bytes()?));
        let charges = charges.collect::<Result<Vec<_>>>()?;
        self.counters.executions.fetch_add(1, Relaxed);
        let arguments = Vec::from_iter(arguments.iter().map(|argument| &argument.buffer));
        let (buffers, done) = program.executable.execute(&arguments).map_err(loss)?;
        let made = buffers.iter().map(Buffer::array_type).collect::<Result<Vec<_>>>()?;
        ensure!(made == *types, "the program gave {made:?}, where {types:?} were declared");
        let results = buffers.into_iter().zip(made).zip(charges);
        let results = results.map(|((buffer, made), charge)| self.array(buffer, made, charge));
        let done = done.map(move |outcome| {
            drop(scratch);
            outcome.map_err(loss)
        });
        Ok((results.collect(), done.boxed()))
    }
}

/// Makes an error fatal if its code says that the hardware has gone. Any other error fails only its
/// run.
fn loss(error: Error) -> Error {
    match error.code() {
        Code::Unavailable | Code::DataLoss => Error::fatal(error.message()),
        _ => error,
    }
}

impl DeviceBuffer for DeviceArray {
    fn dtype_and_shape(&self) -> (DType, &[usize]) {
        (self.array_type.dtype, &self.array_type.shape)
    }

    fn is_local(&self) -> bool {
        true
    }

    fn is_colocated_with(&self, device: &Device) -> bool {
        self.incarnation == device.info().incarnation()
    }

    fn fetch(self: Arc<Self>) -> Pending<Option<Tensor>> {
        let (fetcher, health) = (self.fetcher.clone(), self.health.clone());
        fetcher.run(async move {
            health.explain(RunValue::Device(self).into_host().await).await.map(Some)
        })
    }
}

impl RunValue {
    /// Wraps an argument, which the runtime has fetched unless it is on this device.
    pub fn of(tensor: Tensor) -> Self {
        let device_buffer =
            tensor.device_buffer().map(|value| value.clone() as Arc<dyn Any + Send + Sync>);
        device_buffer
            .and_then(|value| value.downcast().ok())
            .map_or(Self::Host(tensor), Self::Device)
    }

    pub fn into_tensor(self) -> Tensor {
        match self {
            Self::Host(tensor) => tensor,
            Self::Device(array) => Tensor::from_device_buffer(array),
        }
    }

    pub fn dtype_and_shape(&self) -> (DType, &[usize]) {
        match self {
            Self::Host(tensor) => (tensor.dtype(), tensor.shape()),
            Self::Device(array) => array.dtype_and_shape(),
        }
    }

    pub fn array_type(&self) -> Type {
        let (dtype, shape) = self.dtype_and_shape();
        Type::new(dtype, shape)
    }

    pub fn on_host(&self) -> Option<&Tensor> {
        if let Self::Host(tensor) = self { Some(tensor) } else { None }
    }

    /// Returns the value as a host tensor. The future must run on a [`ThreadSpawner`]'s thread.
    pub async fn into_host(self) -> Result<Tensor> {
        match self {
            Self::Host(tensor) => Ok(tensor),
            Self::Device(array) => array.buffer.download()?.await,
        }
    }
}
