//! TensorFlow Serving's configuration files, which are protobufs in text.

use std::io::Read;
use std::path::Path;
use std::time::Duration;

use prost::Message;

use super::{ModelConfig, VersionPolicy};
use crate::actors::Batching;
use crate::error::{Error, Result, bail, ensure, error};
use crate::proto::schema::Schema;
use crate::proto::serving::{self as proto, schema};
use crate::proto::text::text_to_binary;

const MAX_FILE_BYTES: u64 = 16 << 20;
/// TensorFlow Serving's default.
const MAX_BATCH_SIZE: usize = 1000;

/// Reads a file that holds the message `name`, and converts the message. An error names the file.
pub fn read_config<M: Message + Default, T>(
    path: &Path,
    name: &str,
    schema: &Schema,
    convert: impl FnOnce(M) -> Result<T>,
) -> Result<T> {
    let read = || {
        let mut text = Vec::new();
        let file = std::fs::File::open(path).map_err(Error::from_io)?;
        file.take(MAX_FILE_BYTES + 1).read_to_end(&mut text).map_err(Error::from_io)?;
        ensure!(text.len() as u64 <= MAX_FILE_BYTES, "it is over {} MiB", MAX_FILE_BYTES >> 20);
        let message = text_to_binary(&text, schema).and_then(|binary| {
            M::decode(&binary[..]).map_err(|cause| error!(InvalidArgument, "{cause}"))
        });
        // Scripts look for TensorFlow Serving's words.
        let place = format_args!("Error parsing text-format tensorflow.serving.{name}");
        convert(message.map_err(|error| error.within(place))?)
    };
    read().map_err(|error| error.within(path.display()))
}

impl ModelConfig {
    /// Reads a `ModelServerConfig`, the file of TensorFlow Serving's `--model_config_file`.
    pub fn read_list(path: impl AsRef<Path>) -> Result<Vec<Self>> {
        read_config(path.as_ref(), "ModelServerConfig", &schema::MODEL_SERVER_CONFIG, model_list)
    }
}

pub fn model_list(config: proto::ModelServerConfig) -> Result<Vec<ModelConfig>> {
    ensure!(
        config.custom_model_config.is_none(),
        Unimplemented,
        "custom_model_config is not supported; list the models in model_config_list"
    );
    // A file is empty for a moment while it is rewritten, which must not unload every model.
    let Some(list) = config.model_config_list else {
        bail!(InvalidArgument, "there is no model_config_list")
    };
    let convert = |config: proto::ModelConfig| {
        let name = config.name.clone();
        model(config).map_err(|error| error.about(format_args!("model {name:?}")))
    };
    list.config.into_iter().map(convert).collect()
}

fn model(config: proto::ModelConfig) -> Result<ModelConfig> {
    let platform = &config.model_platform;
    ensure!(
        ["", "tensorflow"].contains(&platform.as_str()),
        Unimplemented,
        r#"the model_platform is {platform:?}, and only "tensorflow" is supported"#
    );
    ensure!(
        config.logging_config.is_none(),
        Unimplemented,
        "logging_config is not supported, since requests are not logged; remove it"
    );
    let number = |version: i64| {
        u64::try_from(version)
            .map_err(|_| error!(InvalidArgument, "the version {version} is negative"))
    };
    let proto::VersionPolicy { latest, all, specific } =
        config.model_version_policy.unwrap_or_default();
    let policy = match (latest, all, specific) {
        (latest, None, None) => {
            VersionPolicy::Latest(latest.map_or(1, |it| it.num_versions.max(1) as usize))
        }
        (None, Some(()), None) => VersionPolicy::All,
        (None, None, Some(specific)) => VersionPolicy::Specific(
            specific.versions.into_iter().map(number).collect::<Result<_>>()?,
        ),
        _ => bail!(InvalidArgument, "model_version_policy takes one of latest, all and specific"),
    };
    let base_path = config.base_path.strip_prefix("file://").unwrap_or(&config.base_path);
    let model = ModelConfig::new(config.name, base_path).versions(policy);
    let mut labels = config.version_labels.into_iter();
    labels.try_fold(model, |model, (label, version)| Ok(model.label(label, number(version)?)))
}

/// The file of TensorFlow Serving's `--batching_parameters_file`. The default is what an empty file
/// means.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BatchingParameters {
    batching: Batching,
    max_queued: Option<usize>,
}

impl Default for BatchingParameters {
    fn default() -> Self {
        Self { batching: Batching::up_to(MAX_BATCH_SIZE), max_queued: None }
    }
}

impl BatchingParameters {
    /// Reads the file, and logs a note on each field that has no effect here.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        read_config(path.as_ref(), "BatchingParameters", &schema::BATCHING_PARAMETERS, Self::of)
    }

    fn of(file: proto::BatchingParameters) -> Result<Self> {
        let at_least = |least: i64, field: &str, value: i64| {
            ensure!(value >= least, "{field} is {value}, and must be at least {least}");
            Ok(value as usize)
        };
        let positive =
            |field, value: Option<i64>| value.map(|it| at_least(1, field, it)).transpose();
        let splits = file.enable_large_batch_splitting == Some(true);
        let rows = match file.max_execution_batch_size.filter(|_| splits) {
            None => positive("max_batch_size", file.max_batch_size)?.unwrap_or(MAX_BATCH_SIZE),
            Some(rows) => at_least(1, "max_execution_batch_size", rows)?,
        };
        let sizes =
            file.allowed_batch_sizes.iter().map(|&it| at_least(1, "allowed_batch_sizes", it));
        let mut batching = Batching::up_to(rows).allowed_sizes(sizes.collect::<Result<Vec<_>>>()?);
        if let Some(micros) = file.batch_timeout_micros {
            let micros = at_least(0, "batch_timeout_micros", micros)?;
            batching = batching.max_delay(Duration::from_micros(micros as u64));
        }
        let batches = positive("max_enqueued_batches", file.max_enqueued_batches)?;

        let threads = "batches run on the compute threads";
        for (field, is_given, why) in [
            ("num_batch_threads", file.num_batch_threads.is_some(), threads),
            ("thread_pool_name", file.thread_pool_name.is_some(), threads),
            (
                "enable_large_batch_splitting",
                splits,
                "a request that is larger than a batch runs whole",
            ),
            (
                "pad_variable_length_inputs",
                file.pad_variable_length_inputs,
                "requests are padded only if the inputs and their pad values are named, as with --pad",
            ),
        ] {
            if is_given {
                tracing::info!("{field} has no effect: {why}");
            }
        }
        Ok(Self { batching, max_queued: batches.map(|batches| batches.saturating_mul(rows)) })
    }

    /// The sizes and the delay.
    pub fn batching(&self) -> Batching {
        self.batching.clone()
    }

    /// The calls that fill `max_enqueued_batches`, for
    /// [`RuntimeBuilder::max_queued`](crate::RuntimeBuilder::max_queued).
    pub fn max_queued(&self) -> Option<usize> {
        self.max_queued
    }
}
