//! Makes a version ready to serve: loads it, checks it, warms it up and batches it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Instant;

use super::builder::Options;
use super::folder::Listing;
use super::{BatchingParameters, ModelConfig, ServedModel, warmup_requests};
use crate::actors::Batching;
use crate::error::{Code, Result, ensure, error};
use crate::runtime::{DEFAULT_SIGNATURE, Function, Model, Runtime, position};

pub struct Stager {
    pub runtime: Runtime,
    pub options: Options,
}

impl Stager {
    pub fn now(&self) -> Instant {
        self.runtime.system().host.now()
    }

    pub async fn list(&self, version: &Path) -> Result<Listing> {
        let version = version.to_owned();
        self.runtime.system().blocking(move || Ok(Listing::of(&version))).await
    }

    /// Freeing a model takes time, so a loader thread does it.
    pub fn free(&self, models: impl Send + 'static) {
        self.runtime.system().host.spawn_blocking(move || drop(models));
    }

    /// `old` is the version whose calls the new one will take.
    pub async fn stage(
        &self,
        config: &ModelConfig,
        number: u64,
        path: &Path,
        old: Option<ServedModel>,
    ) -> Result<ServedModel> {
        let load = self.runtime.load(path).name(&config.name).version(number);
        let model = (self.options.adjust_load)(load).await?;
        let assets = model.info().assets.clone();
        self.runtime.system().blocking(|| ensure_present(assets)).await?;

        let functions = runnable_functions(&model, old.as_ref())?;
        for (name, function) in &functions {
            if let Some(before) = old.as_ref().and_then(|old| old.signature(name).ok()) {
                function.replicate_like(&before).await;
            }
        }
        let extra = path.join("assets.extra");
        if self.options.warm_up_rounds > 0 && !functions.values().any(Function::awaits_worker) {
            let unmetered = functions.iter().map(|(name, it)| (name.clone(), it.unmetered()));
            let unmetered =
                ServedModel::new(&config.name, number, model.clone(), unmetered.collect());
            self.warm_up(&unmetered, &extra)
                .await
                .map_err(|it| it.with_reason("a warm-up request failed"))?;
        }

        if let Some((folder, interval)) = &self.options.persistence
            && functions.values().any(|function| !function.is_pure())
        {
            let is_plain =
                Path::new(&config.name).file_name().is_some_and(|it| *it == *config.name);
            ensure!(
                is_plain,
                "the model's name {:?} cannot be that of a folder for its state",
                config.name
            );
            model
                .variables()
                .persist(folder.join(&config.name).join(number.to_string()), *interval)
                .await?;
        }

        let mut batched = BTreeMap::new();
        if let Some(batching) = self.batching(config, &extra).await? {
            for (name, function) in functions {
                batched.insert(name, batch(&config.name, function, batching.clone()).await?);
            }
        }
        Ok(ServedModel::new(&config.name, number, model, batched))
    }

    async fn warm_up(&self, served: &ServedModel, extra: &Path) -> Result<()> {
        let (file, system) = (extra.join("tf_serving_warmup_requests"), self.runtime.system());
        let requests = system.blocking({
            let file = file.clone();
            move || warmup_requests::read(&file)
        });
        let replay = async {
            let requests = requests.await?;
            for _ in 0..self.options.warm_up_rounds {
                warmup_requests::replay(served, &requests, &|| self.now()).await?;
            }
            Ok(requests.len())
        };
        let replayed: Result<usize> = replay.await;
        if replayed.map_err(|error| error.within(file.display()))? == 0 {
            let signatures = served.model().info().signatures().iter();
            for function in Vec::from_iter(signatures.flat_map(|it| served.signature(it.name()))) {
                function.warm_up(served.model()).await?;
            }
        }
        Ok(())
    }

    async fn batching(&self, config: &ModelConfig, extra: &Path) -> Result<Option<Batching>> {
        let given = config.batching.as_ref().or(self.options.batching.as_ref());
        let Some(given) = given.filter(|_| self.options.reads_batching_files) else {
            return Ok(given.cloned());
        };
        let file = extra.join("batching_params.pbtxt");
        let read = move || file.exists().then(|| BatchingParameters::read(&file)).transpose();
        let own = self.runtime.system().blocking(read).await;
        let own = own
            .map_err(|error| error.with_reason("the model's batching parameters are not valid"))?;
        let mut batching = own.map_or_else(|| given.clone(), |own| own.batching());
        (batching.pads, batching.assumes_independence) =
            (given.pads.clone(), given.assumes_independence);
        Ok(Some(batching))
    }
}

/// A load misses an asset only if the init op reads it.
fn ensure_present(assets: Vec<PathBuf>) -> Result<()> {
    let Some(missing) = assets.iter().find(|asset| !asset.exists()) else { return Ok(()) };
    let error = error!(
        NotFound,
        "the asset {} is missing; copy or export the model again",
        missing.display()
    );
    Err(error.with_reason("one of the model's assets is missing"))
}

/// Fails if a signature cannot run that clients are likely to call: the default one, or one that
/// runs in the old version.
fn runnable_functions(
    model: &Model,
    old: Option<&ServedModel>,
) -> Result<BTreeMap<String, Function>> {
    let (mut functions, mut first_error) = (BTreeMap::new(), None);
    let path = model.info().path().display();
    for name in model.info().signatures().iter().map(|signature| signature.name()) {
        match model.signature(name) {
            Ok(function) => _ = functions.insert(name.to_owned(), function),
            Err(error)
                if name == DEFAULT_SIGNATURE
                    || old.is_some_and(|old| old.signature(name).is_ok()) =>
            {
                return Err(error.within(path));
            }
            Err(error) => {
                tracing::warn!(path = ?model.info().path(), error = ?error.message(), "a signature cannot be called");
                first_error.get_or_insert(error);
            }
        }
    }
    match first_error {
        _ if !functions.is_empty() => Ok(functions),
        Some(error) => Err(error.within(path)),
        None => {
            let error =
                error!(FailedPrecondition, "the model has no signature; export it with one");
            Err(error.within(path))
        }
    }
}

/// Batches a function as far as is safe: with padding, or else without, or else not at all.
async fn batch(model: &str, function: Function, mut batching: Batching) -> Result<Function> {
    ensure!(batching.max_rows > 0, "a batch must have at least 1 row");
    batching.pads.retain(|pad| position(function.info().inputs(), &pad.input).is_some());
    loop {
        let error = match function.batched(batching.clone()).await {
            Ok(batched) => return Ok(batched),
            Err(error) if error.code() == Code::ResourceExhausted => return Err(error),
            Err(error) => error,
        };
        if std::mem::take(&mut batching.pads).is_empty() {
            tracing::info!(?model, why = ?error.message(), "a signature's calls run one by one");
            return Ok(function);
        }
        tracing::warn!(?model, why = ?error.message(), "a signature's calls are not padded");
    }
}
