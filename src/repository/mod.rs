//! Named models, each served from a folder of numbered versions that is watched for changes.
//!
//! ```
//! use tensorcast::Runtime;
//! use tensorcast::repository::{ModelConfig, Repository, Version};
//!
//! # futures::executor::block_on(async {
//! let runtime = Runtime::builder().start().await?;
//! let digits = ModelConfig::new("digits", "examples/digits/model");
//! let repository = Repository::builder().model(digits).start(&runtime).await?;
//!
//! // For each request, so that it goes to the version that is served at that moment:
//! let classify = repository.get("digits", &Version::Latest)?.default_signature()?;
//! let outputs = classify.call(classify.made_up_inputs(1)?).await?;
//! assert_eq!(outputs.version(), Some(1));
//! # Ok::<(), tensorcast::Error>(())
//! # }).unwrap();
//! ```

mod assets;
mod builder;
mod config;
pub(crate) mod config_file;
mod copying;
mod folder;
pub(crate) mod inference;
mod served;
mod staging;
mod warmup_requests;
mod watcher;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{Either, select};
use futures::{FutureExt, StreamExt};
use tokio::sync::{Mutex, Notify};
use tokio_util::sync::{CancellationToken, DropGuard};

pub use builder::RepositoryBuilder;
pub use config::{ModelConfig, VersionPolicy};
pub use config_file::BatchingParameters;
pub use served::{ServedModel, Version, VersionState, VersionStatus};

use crate::error::{Result, ensure};
use crate::runtime::Runtime;
use served::Catalog;
use staging::Stager;
use watcher::{Progress, Watcher};

/// How often a version is looked at while it seems to be being copied.
const RECHECK_INTERVAL: Duration = Duration::from_millis(500);

/// Serves each model's versions as its folder and its [policy](VersionPolicy) say. Clones share it.
///
/// A version is served once its files have stopped changing, and it has loaded and been warmed up.
/// Until then, and if any of that fails, the version before it serves on. Versions need not have
/// the same signatures. The repository keeps its runtime alive.
#[derive(Clone)]
pub struct Repository {
    shared: Arc<Shared>,
    _stops_polling: Arc<DropGuard>,
}

struct Shared {
    stager: Stager,
    catalog: Catalog,
    /// This is locked while versions load, so requests use the catalog instead.
    watchers: Mutex<BTreeMap<String, Watcher>>,
    reconfigured: Notify,
}

impl Repository {
    /// Begins to configure a repository.
    pub fn builder() -> RepositoryBuilder {
        RepositoryBuilder::default()
    }

    fn start(runtime: &Runtime, options: builder::Options) -> Self {
        let (stager, stop) =
            (Stager { runtime: runtime.clone(), options }, CancellationToken::new());
        let (catalog, watchers, reconfigured) = Default::default();
        let shared = Arc::new(Shared { stager, catalog, watchers, reconfigured });
        let polling = stop.clone().run_until_cancelled_owned(shared.clone().poll());
        runtime.system().host.spawn(polling.map(drop));
        Self { shared, _stops_polling: Arc::new(stop.drop_guard()) }
    }

    /// Returns a version that is served now, or [`NotFound`](crate::Code::NotFound). It stays in
    /// memory for as long as you keep it, or one of its functions.
    pub fn get(&self, name: &str, version: &Version) -> Result<ServedModel> {
        self.shared.catalog.get(name, version)
    }

    /// The names of the models, in order, whether or not they have a version.
    pub fn names(&self) -> Vec<String> {
        self.shared.catalog.names()
    }

    /// The state of a model's versions, highest first. Of those that have ended, the highest 16 are
    /// listed.
    pub fn status(&self, name: &str) -> Result<Vec<VersionStatus>> {
        self.shared.catalog.status(name)
    }

    /// Whether some model has a version to serve that is not waiting for a worker, or no model is listed.
    /// One model that is added or emptied should not take the others out of service.
    pub fn is_ready(&self) -> bool {
        self.shared.catalog.is_ready()
    }

    /// Looks at every model's folder now, and loads and unloads what is due.
    pub async fn refresh(&self) {
        self.shared.refresh().await;
    }

    /// Replaces the list of models, and waits until each has a version or an empty folder. This
    /// also waits for any [specific](VersionPolicy::Specific) version that is being copied.
    ///
    /// If a name is repeated or a folder cannot be read, nothing changes. If none of a model's
    /// versions loads, that is the error, and the rest of the change has been made.
    pub async fn configure(&self, models: impl IntoIterator<Item = ModelConfig>) -> Result<()> {
        self.apply(Vec::from_iter(models), true).await
    }

    async fn apply(&self, models: Vec<ModelConfig>, awaits_specific: bool) -> Result<()> {
        let system = self.shared.stager.runtime.system();
        let models = system.blocking(|| validate(&models).map(|()| models)).await?;
        self.shared.replace(models).await;
        loop {
            let progress = self.shared.refresh().await;
            let is_needed = |it: &Progress| !it.is_serving || (awaits_specific && it.is_specific);
            if !progress.iter().any(|it| it.is_waiting && is_needed(it)) {
                let unserved = progress.into_iter().filter(|it| !it.is_serving);
                return unserved.filter_map(|it| it.failure).next().map_or(Ok(()), Err);
            }
            system.host.sleep(RECHECK_INTERVAL).await;
        }
    }
}

fn validate(models: &[ModelConfig]) -> Result<()> {
    let mut names = BTreeSet::new();
    for model in models {
        ensure!(names.insert(&model.name), "the model {:?} is listed twice", model.name);
        model.validate().map_err(|error| error.about(format_args!("model {:?}", model.name)))?;
    }
    Ok(())
}

impl Shared {
    async fn replace(&self, models: Vec<ModelConfig>) {
        let mut watchers = self.watchers.lock().await;
        let mut dropped = std::mem::take(&mut *watchers);
        for config in models {
            let mut watcher =
                dropped.remove(&config.name).unwrap_or_else(|| Watcher::new(config.clone()));
            watcher.configure(config.clone());
            watchers.insert(config.name, watcher);
        }
        for name in dropped.keys() {
            tracing::info!(model = ?name, "the model is no longer served");
            self.catalog.remove(name);
        }
        self.stager.free(dropped);
        self.reconfigured.notify_one();
    }

    async fn refresh(&self) -> Vec<Progress> {
        let mut watchers = self.watchers.lock().await;
        let scans = watchers.values_mut().map(|it| it.refresh(&self.stager, &self.catalog).boxed());
        let scans = futures::stream::iter(Vec::from_iter(scans));
        scans.buffer_unordered(self.stager.options.concurrent_loads).collect().await
    }

    async fn poll(self: Arc<Self>) {
        let (host, interval) =
            (&self.stager.runtime.system().host, self.stager.options.poll_interval);
        let mut is_waiting = false;
        loop {
            let wait = interval.into_iter().chain(is_waiting.then_some(RECHECK_INTERVAL)).min();
            let due = match wait {
                Some(wait) => Either::Left(host.sleep(wait)),
                None => Either::Right(std::future::pending()),
            };
            let (due, reconfigured) =
                (std::pin::pin!(due), std::pin::pin!(self.reconfigured.notified()));
            is_waiting = match select(due, reconfigured).await {
                Either::Left(_) => self.refresh().await.iter().any(|it| it.is_waiting),
                Either::Right(_) => true,
            };
        }
    }
}

impl fmt::Debug for Repository {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Repository").field(&self.names()).finish()
    }
}
