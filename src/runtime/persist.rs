//! Keeps a model's state in a folder: resumes from it, and saves to it at intervals and at the end.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;

use super::context::RuntimeContext;
use super::variable_store::VariableStore;
use super::variables::Variables;
use crate::actors::simulator::ModelEvent;
use crate::actors::{ActorSystem, SystemHandle};
use crate::error::{Error, Result, ensure, error};

const PREFIX: &str = "state";
const LOCK_FILE: &str = "lock";
/// Stands in a folder during its first save, to tell data that was cut short from data that has lost its index.
const FIRST_SAVE_FILE: &str = "first-save";
/// How soon a model that has been dropped is noticed, saved and freed.
const POLL: Duration = Duration::from_millis(250);
/// A model that has just been dropped may still be held by its last call. A load that wants its folder
/// waits this many milliseconds for that.
const RELEASE_MILLIS: u32 = 100;

/// A runtime's checkpointers. Each is owned by its task.
#[derive(Default)]
pub struct Checkpointers(Mutex<Vec<Weak<Checkpointer>>>);

/// Owns a runtime's threads, and saves the state that persists before it stops them.
pub struct SaveOnDrop {
    pub system: ActorSystem,
    pub context: Arc<RuntimeContext>,
}

impl Drop for SaveOnDrop {
    fn drop(&mut self) {
        if !self.context.checkpointers.all().is_empty() {
            let context = self.context.clone();
            self.system.finish_blocking(async move { context.checkpointers.close_all().await });
        }
    }
}

struct Checkpointer {
    folder: PathBuf,
    /// The variables of `active`, which can be looked at during a save.
    store: Mutex<Weak<VariableStore>>,
    /// This is `None` once the last checkpoint has been written.
    active: tokio::sync::Mutex<Option<Active>>,
}

struct Active {
    variables: Variables,
    /// The version of the variables that the folder has.
    saved: Option<u64>,
    _lock: File,
}

impl Checkpointers {
    fn all(&self) -> Vec<Arc<Checkpointer>> {
        let mut all = self.0.lock();
        all.retain(|checkpointer| checkpointer.strong_count() > 0);
        all.iter().filter_map(Weak::upgrade).collect()
    }

    fn of(&self, variables: &Variables) -> Option<Arc<Checkpointer>> {
        let is_own = |it: &Arc<Checkpointer>| it.store.lock().as_ptr() == Arc::as_ptr(&variables.0);
        self.all().into_iter().find(is_own)
    }

    pub async fn start(
        &self,
        variables: Variables,
        folder: PathBuf,
        interval: Duration,
    ) -> Result<()> {
        let place = format!("cannot keep the state in {}", folder.display());
        self.try_start(variables, folder, interval).await.map_err(|error| error.within(place))
    }

    async fn try_start(
        &self,
        variables: Variables,
        folder: PathBuf,
        interval: Duration,
    ) -> Result<()> {
        ensure!(!interval.is_zero(), "the interval must not be zero");
        ensure!(!folder.as_os_str().is_empty(), "the folder must have a name");
        if let Some(other) = self.of(&variables) {
            return Err(error!(AlreadyExists, "it is kept in {} already", other.folder.display()));
        }
        let system = variables.0.runtime.system.clone();
        let create = move || {
            fs::create_dir_all(&folder).and_then(|()| folder.canonicalize()).map_err(Error::from_io)
        };
        let folder = system.blocking(create).await?;
        for earlier in self.all().into_iter().filter(|it| it.folder == folder) {
            system.attached(earlier.close_once_dropped(system.clone())).await?;
        }
        let (prefix, to_lock) = (folder.join(PREFIX), folder.clone());
        let open = move || Ok((lock(&to_lock)?, has_checkpoint(&to_lock)?));
        let (_lock, has_checkpoint) = system.blocking(open).await?;
        if has_checkpoint {
            variables.restore(prefix).await?;
        }
        // Writes from before this call are not in the folder.
        let saved = variables.0.barrier.version().filter(|&version| has_checkpoint || version == 0);
        let store = Arc::downgrade(&variables.0).into();
        let active = Some(Active { variables, saved, _lock }).into();
        let checkpointer = Arc::new(Checkpointer { folder, store, active });
        self.0.lock().push(Arc::downgrade(&checkpointer));
        system.host.spawn(checkpointer.run(system.clone(), interval));
        Ok(())
    }

    /// Has a model's folder follow the version that takes its state over, unless that has its own.
    pub async fn hand_over(&self, old: &Variables, new: &Variables) {
        let Some(checkpointer) = self.of(old).filter(|_| self.of(new).is_none()) else { return };
        if let Some(active) = &mut *checkpointer.active.lock().await {
            *checkpointer.store.lock() = Arc::downgrade(&new.0);
            (active.variables, active.saved) = (new.clone(), None);
            // An error is logged, and the next interval tries again.
            let _ = active.save(&checkpointer.folder).await;
        }
    }

    pub async fn save_all(&self) -> Result<()> {
        let mut outcome = Ok(());
        for checkpointer in self.all() {
            outcome = outcome.and(checkpointer.save().await);
        }
        outcome
    }

    pub async fn close_all(&self) {
        for checkpointer in self.all() {
            let _ = checkpointer.save().await;
            checkpointer.active.lock().await.take();
        }
    }
}

fn lock(folder: &Path) -> Result<File> {
    let file = File::create(folder.join(LOCK_FILE)).map_err(Error::from_io)?;
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::Error(cause)) => Err(Error::from_io(cause)),
        Err(TryLockError::WouldBlock) => Err(error!(
            AlreadyExists,
            "another model or process is using the folder; give each its own"
        )),
    }
}

fn has_index(folder: &Path) -> Result<bool> {
    folder.join(PREFIX).with_extension("index").try_exists().map_err(Error::from_io)
}

/// Refuses a checkpoint that has lost its index, since starting afresh would overwrite its data.
fn has_checkpoint(folder: &Path) -> Result<bool> {
    if has_index(folder)? {
        return Ok(true);
    }
    if !folder.join(FIRST_SAVE_FILE).exists() {
        for file in fs::read_dir(folder).map_err(Error::from_io)? {
            let name = file.map_err(Error::from_io)?.file_name();
            ensure!(
                !name.to_string_lossy().starts_with(&format!("{PREFIX}.data-")),
                DataLoss,
                "it has {} but no {PREFIX}.index; put that back, or empty the folder to start afresh",
                name.display()
            );
        }
    }
    Ok(false)
}

impl Active {
    async fn write(&self, folder: &Path) -> Result<()> {
        let system = &self.variables.0.runtime.system;
        let (to_mark, marker) = (folder.to_owned(), folder.join(FIRST_SAVE_FILE));
        let mark = move || match has_index(&to_mark)? {
            true => Ok(()),
            false => fs::create_dir_all(&to_mark)
                .and_then(|()| fs::write(to_mark.join(FIRST_SAVE_FILE), ""))
                .map_err(Error::from_io),
        };
        system.blocking(mark).await?;
        self.variables.save(folder.join(PREFIX)).await?;
        system.blocking(move || fs::remove_file(marker).or(Ok(()))).await
    }

    /// Writes a checkpoint, unless nothing has changed since the last.
    async fn save(&mut self, folder: &Path) -> Result<()> {
        let store = &self.variables.0;
        let version = store.barrier.version();
        if version.is_some() && version == self.saved {
            return Ok(());
        }
        let outcome = self.write(folder).await;
        let outcome = outcome
            .map_err(|it| it.within(format_args!("cannot save the state in {}", folder.display())));
        store
            .runtime
            .system
            .host
            .record_model(&store.label, ModelEvent::Saved(outcome.as_ref().err()));
        match &outcome {
            Ok(()) => self.saved = version,
            Err(error) => tracing::error!(model = ?store.label.name, %error),
        }
        outcome
    }
}

impl Checkpointer {
    async fn save(&self) -> Result<()> {
        match &mut *self.active.lock().await {
            Some(active) => active.save(&self.folder).await,
            None => Ok(()),
        }
    }

    /// Whether nothing but the checkpointer holds the variables.
    fn is_dropped(&self) -> bool {
        self.store.lock().strong_count() <= 1
    }

    /// Writes the last checkpoint and frees the folder. If that fails, the state is kept.
    async fn close(&self, system: &SystemHandle) -> Result<()> {
        self.save().await?;
        let active = self.active.lock().await.take();
        // The folder is free at once, and the model's memory soon.
        let variables = active.map(|active| active.variables);
        system.host.spawn_blocking(|| drop(variables));
        Ok(())
    }

    async fn close_once_dropped(self: Arc<Self>, system: SystemHandle) -> Result<()> {
        for _ in 0..RELEASE_MILLIS {
            if self.is_dropped() {
                return self.close(&system).await;
            }
            system.host.sleep(Duration::from_millis(1)).await;
        }
        Ok(())
    }

    async fn run(self: Arc<Self>, system: SystemHandle, interval: Duration) {
        let (mut last, mut has_failed) = (system.host.now(), false);
        loop {
            let left = interval.saturating_sub(system.host.now() - last);
            system.host.sleep(left.min(POLL)).await;
            if system.is_dropped() || self.active.lock().await.is_none() {
                return;
            }
            let is_due = system.host.now() - last >= interval;
            let outcome = match self.is_dropped() {
                true if is_due || !has_failed => self.close(&system).await,
                false if is_due => self.save().await,
                _ => continue,
            };
            (last, has_failed) = (system.host.now(), outcome.is_err());
        }
    }
}
