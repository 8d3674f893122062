//! The public face: a runtime, the models loaded into it, and calls of their functions.

mod analysis;
mod batched;
mod builder;
mod call;
mod checkpoint;
#[cfg(feature = "remote")]
mod connect;
mod context;
mod device_snapshot;
mod devices;
mod function;
mod function_source;
mod handover;
mod info;
mod inside;
mod instantiate;
mod interface;
mod library;
mod live;
mod load;
mod made_up_inputs;
mod model;
mod model_context;
mod outputs;
mod padding;
mod persist;
mod planning;
mod prepare;
mod recovery;
mod replicas;
mod service;
mod variable_store;
mod variables;
mod warm_up;
#[cfg(feature = "remote")]
mod worker_function;

use std::fmt;
use std::path::Path;
use std::sync::Arc;

pub use builder::RuntimeBuilder;
pub use call::Call;
#[cfg(feature = "remote")]
pub use connect::Connect;
#[cfg(all(feature = "remote", feature = "testkit"))]
pub(crate) use connect::SimulatedWorkers;
pub use devices::{DeviceSpec, Devices};
pub use function::Function;
pub use info::{ModelInfo, NodeInfo, SignatureInfo, TensorSpec, VariableInfo};
pub use instantiate::Instantiate;
#[cfg(feature = "json")]
pub(crate) use interface::input_position;
pub(crate) use interface::{DEFAULT_SIGNATURE, position};
pub use library::Library;
pub use live::LiveModel;
pub use load::Load;
pub use model::Model;
pub use outputs::Outputs;
use persist::SaveOnDrop;
pub use planning::planner::Planner;
pub use service::FunctionService;
use variable_store::VariableStore;
pub use variable_store::journal::RecoveryStatus;
pub use variables::Variables;
#[cfg(feature = "remote")]
pub(crate) use worker_function::WorkerFunction;

use crate::actors::SystemHandle;

/// A supervisor, its device actors and the compute threads, all on threads of the runtime's own.
///
/// It works from any executor, tokio or not, and several can live in one process. Clones refer to
/// the same runtime. Keep one alive for as long as its functions are called.
/// [`shutdown`](Self::shutdown) lets calls in flight finish; dropping the last clone cancels them.
/// Either way its threads are joined.
///
/// ```
/// use tensorcast::Runtime;
///
/// # futures::executor::block_on(async {
/// let runtime = Runtime::builder().cpus(2).memory_limit(64 << 20).start().await?;
/// let model = runtime.load("examples/digits/model").await?;
/// assert_eq!(runtime.devices().count(), 2);
/// runtime.shutdown().await;
/// # Ok::<(), tensorcast::Error>(())
/// # }).unwrap();
/// ```
#[derive(Clone)]
pub struct Runtime {
    owner: Arc<SaveOnDrop>,
    devices: Devices,
}

impl Runtime {
    /// Begins to configure a runtime.
    pub fn builder() -> RuntimeBuilder {
        RuntimeBuilder::default()
    }

    /// Loads a model and compiles its signatures, off the caller's thread. Await the result.
    ///
    /// `path` is a SavedModel folder, its `saved_model.pb`, a folder of numbered versions, of which
    /// the highest is taken, or a frozen GraphDef.
    pub fn load(&self, path: impl AsRef<Path>) -> Load {
        Load::new(self.devices.runtime.clone(), path.as_ref().to_owned())
    }

    /// An empty library, for functions that are [written in Rust](crate::builder) or come as
    /// protobufs.
    pub fn new_library(&self) -> Library {
        let runtime = &self.devices.runtime;
        Library::new(
            VariableStore::of_library(runtime.clone(), runtime.recovers),
            Default::default(),
        )
    }

    /// Connects to a worker at `HOST:PORT`: a stock `tf.distribute.Server` or a [tensorcast
    /// one](crate::worker). Set any options, then await it.
    ///
    /// The worker's devices join as `/job:worker/replica:0/task:N`. If the worker is lost they
    /// crash, and whenever it is back they join again, until the worker is
    /// [disconnected](Self::disconnect).
    #[cfg(feature = "remote")]
    pub fn connect(&self, address: impl fmt::Display) -> Connect {
        Connect::new(self.devices.runtime.clone(), address.to_string())
    }

    /// [Removes](Devices::remove_all) the devices of the worker that was connected at this address,
    /// and frees all that this runtime has there. If the devices cannot be removed, the worker
    /// stays connected.
    #[cfg(feature = "remote")]
    pub async fn disconnect(&self, address: impl fmt::Display) -> crate::error::Result<()> {
        self.devices.runtime.connections.disconnect(&address.to_string()).await
    }

    /// The runtime's devices: to list, watch, add and remove.
    pub fn devices(&self) -> &Devices {
        &self.devices
    }

    pub(crate) fn system(&self) -> &SystemHandle {
        &self.devices.runtime.system
    }

    /// Saves now the state of every model that [persists](Variables::persist) it, and returns the
    /// first error. A [shutdown](Self::shutdown) does this too, but can only log an error.
    pub async fn save_state(&self) -> crate::error::Result<()> {
        self.devices.runtime.checkpointers.save_all().await
    }

    /// Refuses new calls, waits for those in flight, [saves](Self::save_state) the state that
    /// persists, and joins the runtime's threads. This affects every clone of the runtime.
    ///
    /// To bound the wait, put a timeout around this: dropping the future cancels what is left.
    pub async fn shutdown(self) {
        self.owner.system.shutdown(self.devices.runtime.checkpointers.close_all()).await;
    }
}

impl fmt::Debug for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Runtime").field("devices", &self.devices).finish_non_exhaustive()
    }
}
