//! The flags that several commands share.

use std::num::NonZero;
use std::path::PathBuf;

use bytesize::ByteSize;
use clap::Args;
use tensorcast::device::DeviceName;
use tensorcast::{Load, Result, Runtime, RuntimeBuilder};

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
    #[cfg(feature = "pjrt")]
    #[command(flatten)]
    plugins: crate::plugins::PluginOptions,
    #[cfg(feature = "remote")]
    #[command(flatten)]
    pub remote: crate::remote::RemoteOptions,
}

impl RuntimeOptions {
    pub async fn start(&self) -> Result<Runtime> {
        self.start_from(Runtime::builder()).await
    }

    /// The flags that are given take the place of the builder's options.
    pub async fn start_from(&self, builder: RuntimeBuilder) -> Result<Runtime> {
        let mut builder = builder.cpus(self.cpus.get()).auto_place(self.auto_place);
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
        self.remote.connect(&runtime).await?;
        Ok(runtime)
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
    /// Where nodes that name no device run, such as CPU:1; calls spread over all that match
    #[arg(long, value_name = "NAME", value_parser = device_pattern)]
    pub device: Option<String>,
    /// Fail if a node cannot run on a device that it asks for, instead of using another
    #[arg(long)]
    pub strict_placement: bool,
}

pub fn device_pattern(text: &str) -> Result<String, String> {
    text.parse::<DeviceName>().map(|_| text.to_owned()).map_err(|error| error.message().to_owned())
}

impl ModelOptions {
    /// Begins a load without the placement options.
    pub fn open(&self, runtime: &Runtime) -> Load {
        let load = self.tags.iter().fold(runtime.load(&self.model), |load, tags| load.tags(tags));
        let load = self.allow_links_into.iter().fold(load, Load::allow_links_into);
        self.checkpoint.iter().fold(load, |load, prefix| load.checkpoint(prefix))
    }

    pub fn load(&self, runtime: &Runtime) -> Load {
        self.device
            .iter()
            .fold(self.open(runtime), |load, pattern| load.device(pattern))
            .soft_placement(!self.strict_placement)
    }
}
