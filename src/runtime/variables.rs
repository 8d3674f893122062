//! Variables, as users see them.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use super::checkpoint;
use super::variable_store::VariableStore;
use crate::actors::Access;
use crate::device::Device;
use crate::error::Result;
use crate::tensor::Tensor;

/// The variables of a [`Model`](crate::Model) or a [`Library`](crate::Library). They can be read
/// and set while calls are running.
///
/// A save, a restore and a reset each happen between calls. They wait for the calls in flight, and
/// new calls wait while values are taken or set, but not for the disk.
#[derive(Clone)]
pub struct Variables(pub(super) Arc<VariableStore>);

impl Variables {
    /// The present value. Later writes do not change it.
    pub async fn get(&self, name: &str) -> Result<Tensor> {
        let name = name.to_owned();
        self.with(move |variable_store| variable_store.get(&name)).await
    }

    /// Replaces a value, also one that a crash took. A model's variable that no signature writes
    /// is refused, unless [`Load::constant_variables`](crate::Load::constant_variables) is off.
    pub async fn set(&self, name: &str, value: Tensor) -> Result<()> {
        let name = name.to_owned();
        self.with(move |variable_store| variable_store.set(vec![(name, value)])).await
    }

    /// Gives every variable its initial value again, those that a crash took included.
    pub async fn reset(&self) -> Result<()> {
        let initial = self.with(VariableStore::initial_values).await?;
        self.between_calls(Access::Write, |variable_store| variable_store.reset(initial)).await
    }

    /// Writes a checkpoint in TensorFlow's format: `PREFIX.index` and `PREFIX.data-*`. It has the keys of
    /// the model's own checkpoint, or for a library the variables' names.
    ///
    /// An earlier checkpoint there stays whole until this one is, even if the process is killed.
    pub async fn save(&self, prefix: impl Into<PathBuf>) -> Result<()> {
        let prefix = prefix.into();
        let snapshot = self.between_calls(Access::Read, VariableStore::snapshot).await?;
        self.with(move |variable_store| checkpoint::save(variable_store, snapshot, &prefix)).await
    }

    /// Sets every variable and table from a checkpoint, or on an error none. It is refused if the
    /// checkpoint has another value for a constant.
    pub async fn restore(&self, prefix: impl Into<PathBuf>) -> Result<()> {
        let prefix = prefix.into();
        let values =
            self.with(move |variable_store| checkpoint::read(variable_store, &prefix)).await?;
        self.between_calls(Access::Write, |variable_store| variable_store.set(values)).await
    }

    /// The device that a variable lives on. A variable has none if it is a constant or is lost, or
    /// until a function needs it.
    pub async fn device(&self, name: &str) -> Result<Option<Device>> {
        let name = name.to_owned();
        self.with(move |variable_store| variable_store.device_of(&name)).await
    }

    async fn with<T: Send + 'static>(
        &self,
        access: impl FnOnce(&VariableStore) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let variable_store = self.0.clone();
        self.0.runtime.system.blocking(move || access(&variable_store)).await
    }

    async fn between_calls<T: Send + 'static>(
        &self,
        access: Access,
        work: impl FnOnce(&VariableStore) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (variable_store, barrier) = (self.0.clone(), self.0.barrier.clone());
        self.0.runtime.system.between_runs(barrier, access, move || work(&variable_store)).await
    }
}

impl fmt::Debug for Variables {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Variables").finish_non_exhaustive()
    }
}
