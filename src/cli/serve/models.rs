//! The flags that say which models are served, and how they are loaded and batched.

use std::cell::RefCell;
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::Args;
use tensorcast::repository::{BatchingParameters, ModelConfig, Repository};
use tensorcast::{Batching, Code, Error, Load, Precision, Result, Runtime};

use super::values::{Switch, given, invalid};
use crate::options::{StateOptions, device_pattern, precision};

#[derive(Args)]
#[command(next_help_heading = "Models", rename_all = "snake_case")]
pub struct ModelFlags {
    /// A SavedModel, a folder of numbered versions, or a GraphDef; REST is then on port 8501
    #[arg(conflicts_with_all = ["model_base_path", "model_config_file"], help_heading = None)]
    model: Option<PathBuf>,
    /// The model's name [default: that of MODEL, or else "default"]
    #[arg(long, value_name = "NAME")]
    model_name: Option<String>,
    /// The model's folder of numbered versions
    #[arg(long, value_name = "FOLDER")]
    model_base_path: Option<String>,
    /// A ModelServerConfig in text, which lists models with their version policies and labels
    #[arg(long, value_name = "FILE")]
    model_config_file: Option<String>,
    /// How often that file is read again; 0 for never
    #[arg(long, value_name = "SECONDS", default_value = "0")]
    model_config_file_poll_wait_seconds: u32,
    /// How often the folders are looked at; 0 for only at the start
    #[arg(long, value_name = "SECONDS", default_value = "1")]
    file_system_poll_wait_seconds: u32,
    /// How long a version's files must be still before it loads; 1s if it has no assets
    #[arg(long = "settle-time", value_name = "TIME", default_value = "5s", value_parser = humantime::parse_duration)]
    settle_time: Duration,
    /// How many more times a version that fails to load is tried
    #[arg(long, value_name = "N", default_value = "5")]
    max_num_load_retries: u32,
    /// The time between those tries
    #[arg(long, value_name = "MICROS", default_value = "60000000", allow_negative_numbers = true)]
    load_retry_interval_micros: i64,
    /// How many models load at once
    #[arg(long, value_name = "N", default_value = "1")]
    num_load_threads: usize,
    /// The tags of the graph to use [default: serve, or those of the only graph]
    #[arg(long, value_name = "A,B")]
    saved_model_tags: Option<String>,
    /// Run a version's assets.extra/tf_serving_warmup_requests before it serves
    #[arg(long, switch("true"))]
    enable_model_warmup: bool,
    /// How many times they are run
    #[arg(long, value_name = "N", default_value = "1")]
    num_request_iterations_for_warmup: usize,
    /// The number format of layers with weights: f32, or bf16 or int8 for speed at some error
    #[arg(long, visible_alias = "mixed_precision", value_name = "FORMAT", default_value_t, value_parser = served_precision)]
    precision: Precision,
    /// Where nodes that name no device run, such as /job:worker; calls spread over all that match
    #[arg(long, value_name = "NAME", value_parser = device_pattern)]
    device: Option<String>,
    /// Let the models' symbolic links lead to anything in this folder; may be repeated
    #[arg(long = "allow-links-into", value_name = "FOLDER")]
    allow_links_into: Vec<PathBuf>,
    #[command(flatten)]
    state: StateOptions,
    #[command(flatten)]
    batching: BatchingFlags,
}

/// TensorFlow Serving takes an empty value for its default.
fn served_precision(text: &str) -> Result<Precision, String> {
    if text.is_empty() { Ok(Precision::default()) } else { precision(text) }
}

#[derive(Args)]
#[command(next_help_heading = "Batching", rename_all = "snake_case")]
struct BatchingFlags {
    /// Join concurrent requests, for each signature whose rows are proved to be independent
    #[arg(long, switch("false"))]
    enable_batching: bool,
    /// A BatchingParameters in text, with the sizes and the delay
    #[arg(long, value_name = "FILE")]
    batching_parameters_file: Option<String>,
    /// Take those from a version's assets.extra/batching_params.pbtxt, if it has one
    #[arg(long, switch("false"))]
    enable_per_model_batching_parameters: bool,
    /// Pad this input's second axis, so that requests of different lengths join; may be repeated
    #[arg(long, value_name = "INPUT=VALUE")]
    pad: Vec<String>,
    /// Batch signatures that cannot be proved to treat each row by itself
    #[arg(long = "assume-independent-rows")]
    assume_independent_rows: bool,
}

impl BatchingFlags {
    fn read(&self) -> Result<Option<(Batching, Option<usize>)>> {
        let file = given(&self.batching_parameters_file);
        if !self.enable_batching {
            let needs_it = file.is_some() || !self.pad.is_empty() || self.assume_independent_rows;
            let advice = "--batching_parameters_file, --pad and --assume-independent-rows need --enable_batching";
            return if needs_it { Err(invalid(advice)) } else { Ok(None) };
        }
        let parameters = file.map(BatchingParameters::read).transpose()?.unwrap_or_default();
        let mut batching = self
            .pad
            .iter()
            .try_fold(parameters.batching(), |batching, flag| pad(batching, flag))?;
        if self.assume_independent_rows {
            batching = batching.assume_independent_rows();
        }
        Ok(Some((batching, parameters.max_queued())))
    }
}

/// A value that is not a number or a boolean is a string.
fn pad(batching: Batching, flag: &str) -> Result<Batching> {
    let Some((input, value)) = flag.split_once('=') else {
        return Err(invalid(format!("--pad {flag} has no value; write it as in --pad {flag}=0")));
    };
    Ok(match (value.parse::<i64>(), value.parse::<f64>(), value.parse::<bool>()) {
        (Ok(integer), ..) => batching.pad(input, integer),
        (_, Ok(float), _) => batching.pad(input, float),
        (.., Ok(boolean)) => batching.pad(input, boolean),
        _ => batching.pad(input, value.as_bytes().to_vec()),
    })
}

/// The flags, and the files that they name.
pub struct Models {
    flags: ModelFlags,
    configs: Vec<ModelConfig>,
    batching: Option<(Batching, Option<usize>)>,
}

impl ModelFlags {
    pub fn is_quick_start(&self) -> bool {
        self.model.is_some()
    }

    pub fn read(self) -> Result<Models> {
        let name = given(&self.model_name);
        let configs = match (
            &self.model,
            given(&self.model_config_file),
            given(&self.model_base_path),
        ) {
            (Some(model), ..) => {
                vec![ModelConfig::new(name.map_or_else(|| name_of(model), str::to_owned), model)]
            }
            (_, Some(file), base_path) => {
                if name.or(base_path).is_some() {
                    tracing::info!(
                        "--model_name and --model_base_path have no effect beside --model_config_file"
                    );
                }
                ModelConfig::read_list(file)?
            }
            (.., Some(base_path)) => vec![ModelConfig::new(name.unwrap_or("default"), base_path)],
            _ => return Err(invalid("give a MODEL, --model_base_path or --model_config_file")),
        };
        Ok(Models { configs, batching: self.batching.read()?, flags: self })
    }
}

/// The last part of a path that is neither a version's number nor a SavedModel's file.
fn name_of(model: &Path) -> String {
    let path = std::path::absolute(model).unwrap_or_default();
    let path = if path.is_file() { path.with_extension("") } else { path };
    let mut names = path.ancestors().filter_map(|it| it.file_name()?.to_str());
    names
        .find(|name| *name != "saved_model" && name.parse::<u64>().is_err())
        .unwrap_or("default")
        .to_owned()
}

fn every(seconds: u32) -> Option<Duration> {
    NonZero::new(seconds).map(|seconds| Duration::from_secs(seconds.get().into()))
}

impl Models {
    pub fn max_queued(&self) -> Option<usize> {
        self.batching.as_ref()?.1
    }

    pub async fn start(&self, runtime: &Runtime) -> Result<Repository> {
        let flags = &self.flags;
        let retry_interval = Duration::from_micros(flags.load_retry_interval_micros.max(0) as u64);
        let rounds = flags.num_request_iterations_for_warmup.max(1);
        let builder = Repository::builder()
            .models(self.configs.clone())
            .poll_interval(every(flags.file_system_poll_wait_seconds))
            .settle_time(flags.settle_time)
            .load_retries(flags.max_num_load_retries, retry_interval)
            .concurrent_loads(flags.num_load_threads.max(1))
            .warm_up_rounds(if flags.enable_model_warmup { rounds } else { 0 })
            .per_model_batching(flags.batching.enable_per_model_batching_parameters)
            .load_with(self.load_options(runtime));
        let builder =
            self.batching.iter().fold(builder, |it, (batching, _)| it.batching(batching.clone()));
        let persistence = flags.state.persistence().into_iter();
        let builder =
            persistence.fold(builder, |it, (folder, interval)| it.persist(folder, interval));
        let repository = builder.start(runtime).await?;
        let has_no_version = || {
            repository.names().iter().all(|name| repository.get(name, &Default::default()).is_err())
        };
        if let Some(model) = flags.model.as_ref().filter(|_| has_no_version()) {
            let message = format!(
                "{} has no saved_model.pb, in itself or in a numbered version folder",
                model.display()
            );
            return Err(Error::new(Code::NotFound, message));
        }
        self.warn_of_unknown_pads(&repository);
        Ok(repository)
    }

    fn load_options(&self, runtime: &Runtime) -> impl Fn(Load) -> Load + use<> {
        let tags = given(&self.flags.saved_model_tags).map(str::to_owned);
        let (device, allowed) = (self.flags.device.clone(), self.flags.allow_links_into.clone());
        // With a copy on every device, no request waits for a compilation when a worker is lost.
        let devices = runtime.devices().list();
        let replicas =
            if devices.iter().all(|it| it.info().is_local()) { 1 } else { devices.len() };
        let precision = self.flags.precision;
        move |load| {
            let load =
                tags.iter().fold(load, |load, tags| load.tags(tags.split(',').map(str::trim)));
            let load = device.iter().fold(load, |load, pattern| load.device(pattern));
            allowed
                .iter()
                .fold(load, Load::allow_links_into)
                .replicas(replicas)
                .precision(precision)
        }
    }

    fn warn_of_unknown_pads(&self, repository: &Repository) {
        let models = Vec::from_iter(
            repository.names().iter().flat_map(|name| repository.get(name, &Default::default())),
        );
        for (input, _) in self.flags.batching.pad.iter().filter_map(|flag| flag.split_once('=')) {
            let mut signatures = models.iter().flat_map(|it| it.model().info().signatures());
            if !signatures.any(|signature| signature.input(input).is_some()) {
                tracing::warn!("--pad names {input:?}, which is no input of any model");
            }
        }
    }

    /// Applies each change to the list of models, for ever. A file that is not valid changes nothing.
    pub async fn follow_config_file(&self, repository: &Repository) {
        let interval = every(self.flags.model_config_file_poll_wait_seconds);
        let Some((file, interval)) = given(&self.flags.model_config_file).zip(interval) else {
            return std::future::pending().await;
        };
        let (mut applied, warning) = (Some(self.configs.clone()), RefCell::new(None));
        let report = |outcome: Result<()>| {
            let error = outcome.err().map(|error| error.to_string());
            if let Some(error) = error.as_ref().filter(|_| error != *warning.borrow()) {
                tracing::warn!(?error, "cannot apply --model_config_file");
            }
            warning.replace(error);
        };
        let other_than = async |known: Option<&Vec<ModelConfig>>| loop {
            tokio::time::sleep(interval).await;
            match tokio::task::block_in_place(|| ModelConfig::read_list(file)) {
                Ok(configs) if known == Some(&configs) => {}
                Ok(configs) => return configs,
                Err(error) => report(Err(error)),
            }
        };
        loop {
            let configs = other_than(applied.take().as_ref()).await;
            // A change may wait long for a copy, and must not hold up the next change.
            tokio::select! {
                outcome = repository.configure(configs.clone()) => {
                    applied = outcome.is_ok().then(|| configs.clone());
                    report(outcome);
                }
                _ = other_than(Some(&configs)) => {}
            }
        }
    }
}
