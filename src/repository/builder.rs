//! The options that all of a repository's models share.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::{ModelConfig, Repository};
use crate::actors::Batching;
use crate::error::{Result, ensure};
use crate::runtime::{Load, Runtime};

#[derive(Clone)]
pub struct Options {
    pub poll_interval: Option<Duration>,
    pub settle_time: Duration,
    pub retries: u32,
    pub retry_interval: Duration,
    pub concurrent_loads: usize,
    pub warm_up_rounds: usize,
    pub batching: Option<Batching>,
    pub reads_batching_files: bool,
    pub persistence: Option<(PathBuf, Duration)>,
    pub adjust_load: Arc<dyn Fn(Load) -> Load + Send + Sync>,
}

/// The models and options of a [`Repository`].
#[derive(Clone)]
#[must_use = "call `start` to get a repository"]
pub struct RepositoryBuilder {
    models: Vec<ModelConfig>,
    options: Options,
}

impl Default for RepositoryBuilder {
    fn default() -> Self {
        let options = Options {
            poll_interval: Some(Duration::from_secs(1)),
            settle_time: Duration::from_secs(5),
            retries: 5,
            retry_interval: Duration::from_secs(60),
            concurrent_loads: 1,
            warm_up_rounds: 1,
            batching: None,
            reads_batching_files: false,
            persistence: None,
            adjust_load: Arc::new(|load| load),
        };
        Self { models: Vec::new(), options }
    }
}

impl RepositoryBuilder {
    /// Adds a model.
    pub fn model(self, model: ModelConfig) -> Self {
        self.models([model])
    }

    /// Adds several models, such as [`ModelConfig::read_list`] gives.
    pub fn models(mut self, models: impl IntoIterator<Item = ModelConfig>) -> Self {
        self.models.extend(models);
        self
    }

    /// How often the folders are looked at, by default every second. With `None`, that is only at
    /// the start and on [`Repository::refresh`].
    pub fn poll_interval(mut self, interval: Option<Duration>) -> Self {
        self.options.poll_interval = interval;
        self
    }

    /// How long the files of a version with assets must stay unchanged before it is loaded. The
    /// default is 5 s. Nothing in a SavedModel tells whether an asset is whole, but its other files
    /// are checked as they load, so a version without assets waits for only a second.
    ///
    /// A copy that has paused before must be still for twice its longest pause: up to twelve times
    /// this time with assets, and up to this time without.
    /// If every version is renamed into place once it is whole, zero will do, and then no asset is
    /// suspected of being cut short.
    pub fn settle_time(mut self, time: Duration) -> Self {
        self.options.settle_time = time;
        self
    }

    /// How many more times a version that failed to load is tried, and how far apart. The default
    /// is 5 times, a minute apart. A version whose files change is always tried again.
    pub fn load_retries(mut self, retries: u32, interval: Duration) -> Self {
        (self.options.retries, self.options.retry_interval) = (retries, interval);
        self
    }

    /// How many models may load at once. The default is 1, which takes the least memory.
    pub fn concurrent_loads(mut self, models: usize) -> Self {
        self.options.concurrent_loads = models;
        self
    }

    /// How many times the requests in a version's `assets.extra/tf_serving_warmup_requests` are
    /// run before it is served. The default is 1. With 0, nothing is called to warm a version up.
    pub fn warm_up_rounds(mut self, rounds: usize) -> Self {
        self.options.warm_up_rounds = rounds;
        self
    }

    /// [Batches](crate::Function::batched) every signature that can be batched, unless its model
    /// has [options of its own](ModelConfig::batching). Each pads those of the named inputs that it
    /// has.
    pub fn batching(mut self, batching: Batching) -> Self {
        self.options.batching = Some(batching);
        self
    }

    /// Whether a version's `assets.extra/batching_params.pbtxt` takes the place of the sizes and
    /// the delay that a batched model would have. It does not by default.
    pub fn per_model_batching(mut self, on: bool) -> Self {
        self.options.reads_batching_files = on;
        self
    }

    /// Has each version that writes state [persist](crate::Variables::persist) it in
    /// `FOLDER/NAME/VERSION`, from when it has been warmed up.
    pub fn persist(mut self, folder: impl Into<PathBuf>, interval: Duration) -> Self {
        self.options.persistence = Some((folder.into(), interval));
        self
    }

    /// Sets options on every load, such as its tags or its device.
    pub fn load_with(mut self, adjust: impl Fn(Load) -> Load + Send + Sync + 'static) -> Self {
        self.options.adjust_load = Arc::new(adjust);
        self
    }

    /// Waits until each model has a version or an empty folder, and starts to watch the folders.
    /// This fails if a folder cannot be read, or if none of a model's versions loads.
    pub async fn start(self, runtime: &Runtime) -> Result<Repository> {
        ensure!(self.options.concurrent_loads > 0, "concurrent_loads must be at least 1");
        ensure!(
            self.options.poll_interval != Some(Duration::ZERO),
            "poll_interval must not be zero"
        );
        let repository = Repository::start(runtime, self.options);
        repository.apply(self.models, false).await.map(|()| repository)
    }
}

impl fmt::Debug for RepositoryBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RepositoryBuilder").field("models", &self.models).finish_non_exhaustive()
    }
}
