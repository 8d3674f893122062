//! The flags that several commands share.

use std::num::NonZero;
use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;
use clap::Args;
use tensorcast::device::DeviceName;
use tensorcast::{Call, Function, Load, Model, Result, Runtime, RuntimeBuilder, Tensor, Variables};

use crate::files::Inputs;

#[derive(Args)]
#[command(next_help_heading = "Runtime")]
pub struct RuntimeOptions {
    /// CPU devices
    #[arg(long, value_name = "N", default_value = "1")]
    cpus: NonZero<usize>,
    /// Compute threads in all [default: the cores available]
    #[arg(long, value_name = "N")]
    threads: Option<NonZero<usize>>,
    /// The memory limit of each CPU device, such as 64MiB [default: none, or for a worker 3/4 of the machine's in all]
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

    /// Unless they are given a limit, the CPU devices share this part of the machine's memory.
    #[cfg(feature = "remote")]
    pub async fn start_within(&self, share: f64) -> Result<Runtime> {
        // Only Linux says how much there is.
        if self.memory_limit.is_some() || !cfg!(target_os = "linux") {
            return self.start().await;
        }
        let (cpus, options) = (self.cpus.get(), tensorcast::device::DeviceOptions::new());
        let options = options.count(cpus).memory_fraction(share / cpus as f64);
        self.start_from(Runtime::builder().device_options("CPU", options)).await
    }

    async fn start_from(&self, builder: RuntimeBuilder) -> Result<Runtime> {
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
    /// Where nodes that name no device run, such as CPU:1; calls spread over all that match
    #[arg(long, value_name = "NAME", value_parser = device_pattern)]
    pub device: Option<String>,
    /// Fail if a node cannot run on a device that it asks for, instead of using another
    #[arg(long)]
    pub strict_placement: bool,
}

fn device_pattern(text: &str) -> Result<String, String> {
    text.parse::<DeviceName>().map(|_| text.to_owned()).map_err(|error| error.message().to_owned())
}

impl ModelOptions {
    /// Without the options of placement.
    pub fn open(&self, runtime: &Runtime) -> Load {
        let load = self.tags.iter().fold(runtime.load(&self.model), |load, tags| load.tags(tags));
        self.checkpoint.iter().fold(load, |load, prefix| load.checkpoint(prefix))
    }

    pub fn load(&self, runtime: &Runtime) -> Load {
        self.device
            .iter()
            .fold(self.open(runtime), |load, pattern| load.device(pattern))
            .soft_placement(!self.strict_placement)
    }
}

#[derive(Args)]
pub struct FunctionOptions {
    #[command(flatten)]
    pub model: ModelOptions,
    /// The signature to call [default: serving_default, or the only one]
    #[arg(long, value_name = "NAME")]
    signature: Option<String>,
    /// Compute these tensors of the graph instead; the inputs then name the tensors that they feed
    #[arg(long, value_name = "A,B", value_delimiter = ',', conflicts_with = "signature")]
    fetch: Option<Vec<String>>,
    /// The inputs, as .npz, .npy or JSON
    #[arg(long, value_name = "FILE")]
    inputs: Option<PathBuf>,
}

/// A function that may not have been compiled.
pub enum Chosen {
    Signature(String),
    Subgraph(Function),
}

impl FunctionOptions {
    pub fn read_inputs(&self) -> Result<Inputs> {
        Ok(self.inputs.as_deref().map(Inputs::read).transpose()?.unwrap_or_default())
    }

    /// The function, and the inputs as it takes them. A signature that is missing has none.
    pub async fn choose(&self, model: &Model, inputs: Inputs) -> Result<(Chosen, Named)> {
        let signatures = model.info().signatures();
        let Some(fetches) = &self.fetch else {
            let only = if let [only] = signatures { only.name() } else { "serving_default" };
            let name = self.signature.as_deref().unwrap_or(only);
            let found = signatures.iter().find(|signature| signature.name() == name);
            let inputs = found.map(|signature| inputs.into_tensors(signature.inputs()));
            return Ok((
                Chosen::Signature(name.to_owned()),
                inputs.transpose()?.unwrap_or_default(),
            ));
        };
        // An input without a name can only be for a frozen graph's placeholder.
        let placeholders = signatures.iter().take(1).flat_map(|whole| whole.inputs());
        let feeds = inputs
            .names()?
            .unwrap_or_else(|| placeholders.map(|it| it.name().to_owned()).collect());
        let function = model.subgraph(feeds, fetches).await?;
        let inputs = inputs.into_tensors(function.info().inputs())?;
        Ok((Chosen::Subgraph(function), inputs))
    }
}

type Named = Vec<(String, Tensor)>;

#[derive(Args)]
pub struct CallOptions {
    #[command(flatten)]
    function: FunctionOptions,
    /// Fail a call that takes longer than this, such as 100ms
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    timeout: Option<Duration>,
}

/// A function with its inputs, to call any number of times.
pub struct Request {
    pub function: Function,
    pub variables: Variables,
    pub inputs: Named,
    timeout: Option<Duration>,
}

impl Request {
    pub fn call(&self) -> Call {
        let call =
            self.function.call(self.inputs.iter().map(|(name, tensor)| (name, tensor.clone())));
        self.timeout.into_iter().fold(call, Call::timeout)
    }
}

impl CallOptions {
    /// With `is_sized`, the inputs are also the samples for automatic placement.
    pub async fn prepare(&self, runtime: &Runtime, is_sized: bool) -> Result<Request> {
        let options = &self.function;
        let (inputs, mut load) = (options.read_inputs()?, options.model.load(runtime));
        if is_sized {
            // JSON has no dtypes, so only the model can tell what the inputs are.
            let outline = options.model.load(runtime).no_signatures().await?;
            load = load.sample_inputs(options.choose(&outline, inputs.clone()).await?.1);
        }
        let model = match (&options.signature, &options.fetch) {
            (Some(name), _) => load.signatures([name]),
            (None, None) => load,
            (None, Some(_)) => load.no_signatures(),
        }
        .await?;
        let (function, inputs) = match options.choose(&model, inputs).await? {
            (Chosen::Signature(name), inputs) => (model.signature(&name)?, inputs),
            (Chosen::Subgraph(function), inputs) => (function, inputs),
        };
        Ok(Request { function, inputs, variables: model.variables(), timeout: self.timeout })
    }
}
