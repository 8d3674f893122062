//! The public face: a runtime, the models loaded into it, and calls of their functions.

mod analysis;
mod builder;
mod call;
mod devices;
mod function;
mod home;
mod info;
mod interface;
mod load;
mod model;
mod outputs;
mod routine;

use std::fmt;
use std::path::Path;
use std::sync::Arc;

pub use builder::RuntimeBuilder;
pub use call::Call;
pub use devices::{DeviceSpec, Devices};
pub use function::Function;
pub use info::{ModelInfo, SignatureInfo, TensorSpec, VariableInfo};
pub use load::Load;
pub use model::Model;
pub use outputs::Outputs;

use crate::actors::System;
use crate::cpu::Machine;

/// A supervisor, its device actors and the compute threads, all on threads of the runtime's own.
///
/// It works from any executor, tokio or not, and several can live in one process. Keep it alive
/// for as long as its functions are called. [`shutdown`](Self::shutdown) lets calls in flight
/// finish; dropping it cancels them. Either way its threads are joined.
pub struct Runtime {
    system: System,
    devices: Devices,
    machine: Arc<Machine>,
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
    pub fn load(&self, path: impl AsRef<Path>) -> Load<'_> {
        Load::new(self, path.as_ref().to_owned())
    }

    /// The runtime's devices: to list, watch, add and remove.
    pub fn devices(&self) -> &Devices {
        &self.devices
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
        f.debug_struct("Runtime").field("devices", &self.devices).finish_non_exhaustive()
    }
}
