//! The flags that several commands share.

use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::time::Duration;

use bytesize::ByteSize;
use clap::{Args, ValueEnum};
use tensorcast::device::DeviceName;
use tensorcast::{Load, NumericCheck, Optimizer, Precision, Result, Runtime, RuntimeBuilder};

#[derive(Args)]
#[command(next_help_heading = "Runtime")]
pub struct RuntimeOptions {
    /// CPU devices
    #[arg(long, value_name = "N", default_value = "1")]
    cpus: NonZero<usize>,
    /// Compute threads in all [default: the cores available]
    #[arg(long, value_name = "N")]
    threads: Option<NonZero<usize>>,
    /// The memory limit of each CPU device, such as 64MiB [default: they share 3/4 of the machine's or container's]
    #[arg(long, value_name = "SIZE")]
    memory_limit: Option<ByteSize>,
    /// Place nodes by the cost model, within every constraint and memory limit
    #[arg(long)]
    pub auto_place: bool,
    /// Keep nothing to bring variables, tables and handles back after a device's crash
    #[arg(long)]
    no_recovery: bool,
    #[cfg(feature = "pjrt")]
    #[command(flatten)]
    plugins: crate::plugins::PluginOptions,
    #[cfg(feature = "remote")]
    #[command(flatten)]
    pub remote: crate::remote::RemoteOptions,
}

impl RuntimeOptions {
    pub async fn start(&self) -> Result<Runtime> {
        self.start_from(Runtime::builder(), false).await
    }

    /// The flags that are given take the place of the builder's options. A server goes on without
    /// the workers that are down.
    #[cfg_attr(not(feature = "remote"), expect(unused_variables))]
    pub async fn start_from(&self, builder: RuntimeBuilder, is_server: bool) -> Result<Runtime> {
        let mut builder =
            builder.cpus(self.cpus.get()).auto_place(self.auto_place).recovery(!self.no_recovery);
        if let Some(threads) = self.threads {
            builder = builder.threads(threads.get());
        }
        if let Some(limit) = self.memory_limit {
            builder = builder.memory_limit(limit.as_u64());
        }
        #[cfg(feature = "pjrt")]
        let builder = self.plugins.add_to(builder).await?;
        let runtime = builder.start().await?;
        #[cfg(feature = "remote")]
        self.remote.connect(&runtime, is_server).await?;
        Ok(runtime)
    }
}

#[derive(Args)]
pub struct StateOptions {
    /// Resume the variables and tables from this folder, and save them there at intervals and at the end
    #[arg(long = "state-dir", value_name = "FOLDER")]
    state_dir: Option<PathBuf>,
    /// The time between those saves
    #[arg(long = "state-interval", value_name = "TIME", default_value = "60s", requires = "state_dir", value_parser = humantime::parse_duration)]
    state_interval: Duration,
}

impl StateOptions {
    pub fn persistence(&self) -> Option<(&Path, Duration)> {
        Some((self.state_dir.as_deref()?, self.state_interval))
    }
}

#[derive(Args)]
pub struct ModelOptions {
    /// A SavedModel folder, its saved_model.pb, a folder of numbered versions, or a GraphDef
    model: PathBuf,
    /// The tags of the graph to use [default: serve, or those of the only graph]
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    tags: Option<Vec<String>>,
    /// Take the variables from the checkpoint with this prefix instead of the model's own
    #[arg(long, value_name = "PREFIX")]
    checkpoint: Option<PathBuf>,
    /// Let the model's symbolic links lead to anything in this folder; may be repeated
    #[arg(long, value_name = "FOLDER")]
    allow_links_into: Vec<PathBuf>,
    /// The number format of layers with weights: f32, or for speed at some error bf16, int8 or (on a GPU) tf32
    #[arg(long, value_name = "FORMAT", default_value_t, value_parser = precision)]
    pub precision: Precision,
    /// Run each node as it was exported, with no folding, merging, inlining, rewriting or fusion
    #[arg(long)]
    no_optimize: bool,
    /// Fail at the first node that gives NaN or infinity, and name it; with =nan, infinity passes
    #[arg(long, value_name = "WHAT", num_args = 0..=1, require_equals = true, default_missing_value = "all")]
    check_numerics: Option<Numerics>,
    /// Where nodes that name no device run, such as CPU:1; calls spread over all that match
    #[arg(long, value_name = "NAME", value_parser = device_pattern)]
    pub device: Option<String>,
    /// Fail if a node cannot run on a device that it asks for, instead of using another
    #[arg(long)]
    pub strict_placement: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Numerics {
    All,
    Nan,
}

pub fn device_pattern(text: &str) -> Result<String, String> {
    text.parse::<DeviceName>().map(|_| text.to_owned()).map_err(|error| error.message().to_owned())
}

pub fn precision(text: &str) -> Result<Precision, String> {
    text.parse().map_err(|error: tensorcast::Error| error.message().to_owned())
}

impl ModelOptions {
    /// Begins a load without the placement options.
    pub fn open(&self, runtime: &Runtime) -> Load {
        let load = self.tags.iter().fold(runtime.load(&self.model), |load, tags| load.tags(tags));
        let load = self.allow_links_into.iter().fold(load, Load::allow_links_into);
        let load = match self.check_numerics {
            Some(Numerics::All) => load.check_numerics(NumericCheck::NotFinite),
            Some(Numerics::Nan) => load.check_numerics(NumericCheck::Nan),
            None => load,
        };
        let load = if self.no_optimize { load.optimizer(Optimizer::none()) } else { load };
        self.checkpoint
            .iter()
            .fold(load, |load, prefix| load.checkpoint(prefix))
            .precision(self.precision)
    }

    pub fn load(&self, runtime: &Runtime) -> Load {
        self.device
            .iter()
            .fold(self.open(runtime), |load, pattern| load.device(pattern))
            .soft_placement(!self.strict_placement)
    }
}
