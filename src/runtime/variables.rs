//! Variables, as users see them.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures::future::OptionFuture;

use super::checkpoint;
use super::recovery::Fallback;
use super::variable_store::VariableStore;
use super::variable_store::journal::{Journal, RecoveryStatus, exclusive};
use crate::actors::{Access, Claim};
use crate::device::Device;
use crate::error::Result;
use crate::tensor::Tensor;

/// How often a read is tried again because its variable was lost once more.
const MAX_RECOVERIES: usize = 16;

/// The variables of a [`Model`](crate::Model) or a [`Library`](crate::Library). They can be read
/// and set while calls are running.
///
/// A save, a restore and a reset each happen between calls. They wait for the calls in flight, and
/// new calls wait while values are taken or set, but not for the disk. After a crash, a read waits
/// until its variable has been recovered.
#[derive(Clone)]
pub struct Variables(pub(super) Arc<VariableStore>);

impl Variables {
    /// The names of the variables and tables that can change, which leaves out the constants.
    pub async fn names(&self) -> Result<Vec<String>> {
        let names = |store: &VariableStore| {
            Ok(store.names().into_iter().filter(|it| !store.is_frozen(it)).collect())
        };
        self.0.blocking(names).await
    }

    /// The present value. Later writes do not change it.
    pub async fn get(&self, name: &str) -> Result<Tensor> {
        self.with_recovery(|| {
            let name = name.to_owned();
            self.0.blocking(move |store| store.get(&name))
        })
        .await
    }

    /// Replaces a value, also one that a crash took. A model's variable that no signature writes
    /// is refused, unless [`Load::constant_variables`](crate::Load::constant_variables) is off.
    pub async fn set(&self, name: &str, value: Tensor) -> Result<()> {
        let name = name.to_owned();
        self.write(vec![name.clone()], false, |store| store.set(vec![(name, value)])).await
    }

    /// Gives every variable its initial value again, those that a crash took included.
    pub async fn reset(&self) -> Result<()> {
        let (names, initial) =
            self.0.blocking(|store| Ok((store.names(), store.initial_values()?))).await?;
        self.write(names, true, |store| store.reset(initial)).await
    }

    /// Writes a checkpoint in TensorFlow's format: `PREFIX.index` and `PREFIX.data-*`. It has the keys of
    /// the model's own checkpoint, or for a library the variables' names.
    ///
    /// An earlier checkpoint there stays whole until this one is, even if the process is killed.
    pub async fn save(&self, prefix: impl Into<PathBuf>) -> Result<()> {
        let (prefix, snapshot) =
            (prefix.into(), self.read_between_calls(VariableStore::snapshot).await?);
        self.0.blocking(move |store| checkpoint::save(store, snapshot, &prefix)).await
    }

    /// Sets every variable and table from a checkpoint, or on an error none. It is refused if the
    /// checkpoint has another value for a constant.
    pub async fn restore(&self, prefix: impl Into<PathBuf>) -> Result<()> {
        let prefix = prefix.into();
        self.set_all(self.0.blocking(move |store| checkpoint::read(store, &prefix)).await?).await
    }

    /// Keeps the state in a folder, so that it outlives the process.
    ///
    /// If the folder has a checkpoint, that is [restored](Self::restore) now. From then on, one is
    /// saved whenever `interval` has passed and something was written, when the model is dropped, and
    /// when the runtime is [shut down](crate::Runtime::shutdown) or dropped. A process that is killed loses
    /// the writes since the last. While the model is in use, no other model or process can take the folder.
    pub async fn persist(&self, folder: impl Into<PathBuf>, interval: Duration) -> Result<()> {
        self.0.runtime.checkpointers.start(self.clone(), folder.into(), interval).await
    }

    /// The device that a variable lives on. A variable has none if it is a constant or is lost, or
    /// until a function needs it.
    pub async fn device(&self, name: &str) -> Result<Option<Device>> {
        let name = name.to_owned();
        self.0.blocking(move |store| store.device_of(&name)).await
    }

    /// What is kept to bring the variables back after a crash. It is all zero if recovery is off, or
    /// while the variables are on this process's CPU devices and need nothing.
    pub async fn recovery(&self) -> Result<RecoveryStatus> {
        self.0
            .blocking(|store| Ok(store.journal.as_ref().map(Journal::status).unwrap_or_default()))
            .await
    }

    /// Gives other variables the values of these, as they are at one moment between calls. `names`
    /// has the name there for each name here.
    pub(super) async fn carry(&self, to: &Self, names: BTreeMap<String, String>) -> Result<()> {
        let own = Arc::new(names.keys().cloned().collect());
        let values = self.read_between_calls(move |store| store.copy_values(&own)).await?;
        to.set_all(values.into_iter().map(|(name, value)| (names[&name].clone(), value)).collect())
            .await
    }

    /// Sets variables between calls, all or none.
    async fn set_all(&self, values: Vec<(String, Tensor)>) -> Result<()> {
        let names = values.iter().map(|(name, _)| name.clone()).collect();
        self.write(names, true, |store| store.set(values)).await
    }

    async fn read_between_calls<T: Send + 'static>(
        &self,
        read: impl Fn(&VariableStore) -> Result<T> + Clone + Send + Sync + 'static,
    ) -> Result<T> {
        self.with_recovery(|| {
            let (store, read) = (self.0.clone(), read.clone());
            self.0
                .runtime
                .system
                .between_runs(store.barrier.clone(), Access::Read, move || read(&store))
        })
        .await
    }

    async fn with_recovery<T, F: Future<Output = Result<T>>>(
        &self,
        read: impl Fn() -> F,
    ) -> Result<T> {
        for _ in 0..MAX_RECOVERIES {
            match read().await {
                Err(error) if error.needs_recovery() => self.0.recover(Fallback::Host).await?,
                outcome => return outcome,
            }
        }
        read().await
    }

    /// Writes these variables, in order with the calls that are journaled.
    async fn write(
        &self,
        names: Vec<String>,
        is_between_calls: bool,
        write: impl FnOnce(&VariableStore) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let store = self.0.clone();
        // The wait is a task, so that no call is held back for a future that is not being polled.
        self.0
            .runtime
            .system
            .attached(async move {
                let claim = Claim { footprint: exclusive(names), is_ordered: false };
                let lock =
                    OptionFuture::from(store.journal.as_ref().map(|it| it.locks.lock(claim))).await;
                let (system, barrier) = (store.runtime.system.clone(), store.barrier.clone());
                let write = move || {
                    let _lock = lock;
                    write(&store).inspect(|()| store.keep_up())
                };
                match is_between_calls {
                    true => system.between_runs(barrier, Access::Write, write).await,
                    false => system.blocking(write).await,
                }
            })
            .await
    }
}

impl fmt::Debug for Variables {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Variables").finish_non_exhaustive()
    }
}
