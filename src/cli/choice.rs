//! Which function of a model is called, by the flags and by the input file.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use tensorcast::{Call, Code, Error, Function, Load, Model, ModelInfo, Result, Runtime, Variables};

use crate::inputs::{InputFile, Inputs, NamedTensors};
use crate::options::{ModelOptions, StateOptions};

#[derive(Args)]
pub struct FunctionOptions {
    #[command(flatten)]
    pub model: ModelOptions,
    /// The signature to call [default: the request's signature_name, serving_default, or the only one]
    #[arg(long, value_name = "NAME")]
    signature: Option<String>,
    /// Compute these tensors instead of the outputs; `inspect --nodes` lists their names
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    fetch: Option<Vec<String>>,
    /// The inputs, as .npz, .npy or JSON
    #[arg(long, value_name = "FILE")]
    inputs: Option<PathBuf>,
}

pub fn default_signature(model: &ModelInfo) -> &str {
    if let [only] = model.signatures() { only.name() } else { "serving_default" }
}

/// A function that may not have been compiled.
pub enum ChosenFunction {
    Signature(String),
    Subgraph(Function),
}

impl ChosenFunction {
    pub fn function(self, model: &Model) -> Result<Function> {
        match self {
            Self::Signature(name) => model.signature(&name),
            Self::Subgraph(function) => Ok(function),
        }
    }

    /// Returns the inputs as the function takes them. A signature that is missing has no inputs.
    pub fn tensors(&self, model: &Model, inputs: &Inputs<'_>) -> Result<NamedTensors> {
        let info = match self {
            Self::Signature(name) => model.info().signatures().iter().find(|it| it.name() == name),
            Self::Subgraph(function) => Some(function.info()),
        };
        info.map_or(Ok(Vec::new()), |info| inputs.tensors(info))
    }
}

impl FunctionOptions {
    pub fn read_inputs(&self) -> Result<InputFile> {
        Ok(self.inputs.as_deref().map(InputFile::read).transpose()?.unwrap_or_default())
    }

    /// Returns the signature that the flag or the file names.
    fn signature<'a>(&'a self, inputs: &'a Inputs<'_>) -> Result<Option<&'a str>> {
        let Some(name) = inputs.signature_name() else { return Ok(self.signature.as_deref()) };
        let Some(other) = self.signature.as_ref().filter(|other| *other != name) else {
            return Ok(Some(name));
        };
        let cause = format!(
            r#"its "signature_name" is {name:?}, but --signature is {other:?}; leave one out"#
        );
        Err(inputs.locate(Error::new(Code::InvalidArgument, cause)))
    }

    /// Begins a load that compiles no more than is called.
    pub fn load(&self, runtime: &Runtime, inputs: &Inputs<'_>) -> Result<Load> {
        let load = self.model.load(runtime);
        Ok(match (self.signature(inputs)?, &self.fetch) {
            (_, Some(_)) => load.no_signatures(),
            (Some(name), None) => load.signatures([name]),
            (None, None) => load,
        })
    }

    pub async fn choose(&self, model: &Model, inputs: &Inputs<'_>) -> Result<ChosenFunction> {
        let (named, signatures) = (self.signature(inputs)?, model.info().signatures());
        let default = default_signature(model.info());
        let Some(fetches) = &self.fetch else {
            return Ok(ChosenFunction::Signature(named.unwrap_or(default).to_owned()));
        };
        if let Some(signature) = named {
            return model.fetch(signature, fetches).await.map(ChosenFunction::Subgraph);
        }
        if let Some(feeds) = inputs.names()? {
            // The key `inputs` or `instances` belongs to a TensorFlow Serving request, unless the
            // graph has a tensor of that name. Without a file, the inputs may yet be made up.
            let may_be_request = feeds == ["inputs"] || feeds == ["instances"];
            match model.subgraph(feeds, fetches).await {
                Err(error) if may_be_request && error.code() == Code::NotFound => {}
                Err(error) if self.inputs.is_none() && error.code() == Code::InvalidArgument => {}
                outcome => return outcome.map(ChosenFunction::Subgraph),
            }
        }
        // Inputs without names are for the default signature, or for a frozen graph's placeholders.
        let specs = signatures.iter().filter(|it| it.name() == default).flat_map(|it| it.inputs());
        let feeds = Vec::from_iter(specs.map(|spec| spec.name()));
        model.subgraph(feeds, fetches).await.map(ChosenFunction::Subgraph)
    }
}

#[derive(Args)]
pub struct CallOptions {
    #[command(flatten)]
    function: FunctionOptions,
    /// Fail a call that takes longer than this, such as 100ms
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    timeout: Option<Duration>,
    #[command(flatten)]
    state: StateOptions,
}

/// A function with its inputs, to call any number of times.
pub struct Request {
    pub function: Function,
    pub variables: Variables,
    pub inputs: NamedTensors,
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
        let (options, file) = (&self.function, self.function.read_inputs()?);
        let inputs = file.parse()?;
        let (mut load, mut samples) = (options.load(runtime, &inputs)?, None);
        if is_sized {
            // JSON has no dtypes, so only the model can tell what the inputs are.
            let uncompiled = options.model.load(runtime).no_signatures().copy_files(false).await?;
            let tensors =
                options.choose(&uncompiled, &inputs).await?.tensors(&uncompiled, &inputs)?;
            load = load.sample_inputs(samples.insert(tensors).clone());
        }
        if let Some((folder, interval)) = self.state.persistence() {
            load = load.persist(folder, interval);
        }
        let model = load.await.map_err(|error| inputs.blame(error))?;
        let chosen = options.choose(&model, &inputs).await?;
        let inputs = samples.map_or_else(|| chosen.tensors(&model, &inputs), Ok)?;
        let function = chosen.function(&model)?;
        Ok(Request { function, inputs, variables: model.variables(), timeout: self.timeout })
    }
}
