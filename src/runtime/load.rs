//! Loading: analyse the model, then place and compile each signature.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use futures::TryFutureExt;
use futures::future::BoxFuture;
use tracing::Instrument;

use super::analysis::{Analysis, ImportOptions, ImportedFunction};

use super::context::RuntimeContext;
use super::function::Function;
use super::info::ModelInfo;
use super::model::{Model, unknown_signature};
use super::model_context::ModelContext;
use super::planning::sample::{Examples, examples};

use super::replicas::ReplicaSet;
use super::variable_store::VariableStore;
use crate::actors::simulator::ModelLabel;
use crate::device::DeviceName;
use crate::error::{Code, Result, ensure, error};
use crate::files::Snapshot;
use crate::graph::Graph;
use crate::optimize::{NumericCheck, Optimizer, Precision};
use crate::place::Policy;
use crate::saved_model::Location;
use crate::tensor::Tensor;

/// A model that is about to be loaded. Set any options, then await it.
#[derive(Debug)]
#[must_use = "nothing is loaded until this is awaited"]
pub struct Load {
    runtime: Arc<RuntimeContext>,
    import: ImportOptions,
    copies_files: bool,
    name: String,
    version: Option<u64>,
    signatures: Option<BTreeSet<String>>,
    device: Result<DeviceName>,
    is_soft: bool,
    replicas: usize,
    recovers: bool,
    persistence: Option<(PathBuf, Duration)>,
    examples: Examples,
    numeric_check: Option<NumericCheck>,
}

/// The last part of a path that is neither a version number nor a SavedModel's file.
fn name_of(path: &Path) -> String {
    let names = path.components().rev().filter_map(|part| match part {
        Component::Normal(name) => Some(name.to_string_lossy()),
        _ => None,
    });
    let mut names =
        names.filter(|name| !name.starts_with("saved_model.") && name.parse::<u64>().is_err());
    names.next().map_or_else(|| "model".to_owned(), String::from)
}

impl Load {
    pub(super) fn new(runtime: Arc<RuntimeContext>, path: PathBuf) -> Self {
        Self {
            recovers: runtime.recovers,
            persistence: None,
            runtime,
            name: name_of(&path),
            version: None,
            import: ImportOptions {
                location: Location { path, ..Location::default() },
                has_constant_variables: true,
                optimizer: Optimizer::all(),
                precision: Precision::default(),
            },
            copies_files: true,
            signatures: None,
            device: Ok(DeviceName::default()),
            is_soft: true,
            replicas: 1,
            examples: Examples::default(),
            numeric_check: None,
        }
    }

    /// The model's label in the metrics and in a simulation's flow. The default is the name of its folder or file, or for a
    /// numbered version that of the folder above.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self }
    }

    /// The model's version, as its [outputs](crate::Outputs::version) and its metrics give it. The
    /// default is the name of its folder, if that is a number.
    pub fn version(self, number: u64) -> Self {
        Self { version: Some(number), ..self }
    }

    /// Chooses among a SavedModel's graphs. The default is the one tagged `serve`, or the only one.
    pub fn tags<S: Into<String>>(mut self, tags: impl IntoIterator<Item = S>) -> Self {
        self.import.location.tags = Some(tags.into_iter().map(Into::into).collect());
        self
    }

    /// Takes the variables' values from this checkpoint instead of the model's own. It is named by
    /// the prefix of its files, as in [`Variables::save`](crate::Variables::save).
    pub fn checkpoint(mut self, prefix: impl Into<PathBuf>) -> Self {
        self.import.location.checkpoint = Some(prefix.into());
        self
    }

    /// Lets the model's symbolic links lead to anything in this folder, and so lets the model read
    /// it. It may be given several times.
    ///
    /// By default they must stay inside the model, unless all its files are links into one store,
    /// as in the Hugging Face cache.
    pub fn allow_links_into(mut self, folder: impl Into<PathBuf>) -> Self {
        self.import.location.allowed.push(folder.into());
        self
    }

    /// Whether the model keeps a private copy of its files, which is the default. If not, those of
    /// over 1 MiB are kept open instead, and must not be written while the model is in use.
    pub fn copy_files(self, on: bool) -> Self {
        Self { copies_files: on, ..self }
    }

    /// Whether variables that no signature writes are compiled in as constants, which is the default.
    /// If not, all can be set and restored, but calls are slower and stay on the variables' device.
    pub fn constant_variables(mut self, on: bool) -> Self {
        self.import.has_constant_variables = on;
        self
    }

    /// Compiles only these signatures, and fails if one of them cannot run.
    ///
    /// By default every signature that can run is compiled, and [`Model::signature`] says why
    /// another cannot.
    pub fn signatures<S: Into<String>>(self, names: impl IntoIterator<Item = S>) -> Self {
        Self { signatures: Some(names.into_iter().map(Into::into).collect()), ..self }
    }

    /// Compiles no signature, for a model that is only inspected or run by [`Model::subgraph`].
    pub fn no_signatures(self) -> Self {
        Self { signatures: Some(BTreeSet::new()), ..self }
    }

    /// The target: where nodes that name no device run, such as `CPU:1` or `/device:NPU`. Calls of
    /// a pure function spread over all the devices that match.
    ///
    /// By default the target is all the devices of the best type that can run any of the function.
    pub fn device(self, pattern: &str) -> Self {
        Self { device: pattern.parse(), ..self }
    }

    /// Whether a node may run on another device of the same task, when none that it asks for can
    /// run it or when the target has gone. It is on by default, as in Python.
    pub fn soft_placement(self, on: bool) -> Self {
        Self { is_soft: on, ..self }
    }

    /// Compiles this many replicas of each signature that can be spread over devices, or one for
    /// each matching device if those are fewer. A call that finds a replica missing has it compiled
    /// again in the background, so a crash does not make calls wait for a compilation. By default a
    /// further replica is compiled only once the existing ones are busy or late.
    pub fn replicas(self, count: usize) -> Self {
        Self { replicas: count, ..self }
    }

    /// Whether the model's variables, tables and handles are brought back after a crash. The default
    /// is [the runtime's](crate::RuntimeBuilder::recovery), which is on.
    pub fn recovery(self, on: bool) -> Self {
        Self { recovers: on, ..self }
    }

    /// Resumes from the state in this folder, and keeps it up to date. See
    /// [`Variables::persist`](crate::Variables::persist).
    pub fn persist(self, folder: impl Into<PathBuf>, interval: Duration) -> Self {
        Self { persistence: Some((folder.into(), interval)), ..self }
    }

    /// Trades accuracy for speed and memory in the layers with constant weights. The default is
    /// [`Precision::Float32`], which gives TensorFlow's answers.
    pub fn precision(mut self, precision: Precision) -> Self {
        self.import.precision = precision;
        self
    }

    /// Chooses the optimizations, instead of all of them.
    pub fn optimizer(mut self, optimizer: Optimizer) -> Self {
        self.import.optimizer = optimizer;
        self
    }

    /// Fails a call at the first node whose result holds such a value, with an error that names the node.
    /// Calls are several times slower, since no ops are fused.
    pub fn check_numerics(self, check: NumericCheck) -> Self {
        Self { numeric_check: Some(check), ..self }
    }

    /// Typical inputs, for [automatic placement](crate::RuntimeBuilder::auto_place) to size the
    /// work by. Each signature uses those whose name, dtype and shape fit it. For any other input,
    /// each size that is left open counts as 1. A [swap](crate::LiveModel::swap) tries the model on
    /// them.
    pub fn sample_inputs<K: AsRef<str>>(
        self,
        inputs: impl IntoIterator<Item = (K, Tensor)>,
    ) -> Self {
        Self { examples: examples(inputs), ..self }
    }
}

/// The stages of a load.
impl Load {
    async fn run(self) -> Result<Model> {
        let ImportOptions { precision, optimizer, .. } = self.import;
        ensure!(
            optimizer.folds || matches!(precision, Precision::Float32 | Precision::TensorFloat32),
            "the precision {precision} finds its weights by constant folding, so it needs the optimizer"
        );
        let (analysed, files) = self.analyse(self.placement_policy()?).await?;
        let model = async {
            let (context, Analysis { mut info, mut signatures, init_op, .. }) = analysed?;
            info.version = context.variable_store.label.version;
            signatures.iter_mut().for_each(|it| it.interface.version = info.version);
            self.ensure_runnable(&signatures, &info)?;
            if let Some(init_op) = init_op {
                context.run_init_op(init_op).await.map_err(|error| error.within("the init op"))?;
            }
            let functions = self.compile_signatures(&context, signatures).await?;
            self.replicate(&functions).await;
            Ok(Model::new(info, functions, context))
        };
        let model = model.await;
        // If a file changed during the load, that replaces any other outcome.
        let model = self.runtime.system.blocking(|| files.finish(model)).await?;
        if let Some((folder, interval)) = self.persistence {
            model.variables().persist(folder, interval).await?;
        }
        Ok(model)
    }

    fn placement_policy(&self) -> Result<Policy> {
        let pattern = self.device.clone()?;
        self.runtime.ensure_device_matches(&pattern)?;
        Ok(Policy { pattern, is_soft: self.is_soft, is_exported: true, ..Policy::default() })
    }

    /// Opens the files, imports every signature without its weights, and declares the variables. The
    /// snapshot of the files is returned even if that fails.
    async fn analyse(
        &self,
        policy: Policy,
    ) -> Result<(Result<(ModelContext, Analysis)>, Snapshot)> {
        let (runtime, options) = (self.runtime.clone(), self.import.clone());
        let (name, examples) = (Arc::from(self.name.as_str()), self.examples.clone());
        let Self { version, recovers, numeric_check, .. } = *self;
        let mut files =
            Snapshot::new(runtime.spool.clone(), runtime.cpu.budget.clone(), self.copies_files);
        let analyse = move |files: &mut Snapshot| {
            let analysis = Analysis::of(runtime.clone(), options, files)?;
            let source = analysis.source.clone();
            let label = ModelLabel { name, version: version.or(analysis.info.version) };
            let variable_store = VariableStore::new(runtime, Some(source.clone()), label, recovers);
            for graph in analysis.signatures.iter().flat_map(|signature| &signature.graph) {
                variable_store.declare(graph, &policy, true);
            }
            Ok((ModelContext { source, variable_store, policy, examples, numeric_check }, analysis))
        };
        self.runtime.system.blocking(move || Ok((analyse(&mut files), files))).await
    }

    /// Fails if a signature that the user asked for is missing or cannot run.
    fn ensure_runnable(&self, signatures: &[ImportedFunction], info: &ModelInfo) -> Result<()> {
        for name in self.signatures.iter().flatten() {
            let found = signatures.iter().find(|signature| signature.interface.info.name == *name);
            let signature = found.ok_or_else(|| unknown_signature(info, name))?;
            signature.graph.as_ref().map_err(Clone::clone)?;
        }
        Ok(())
    }

    /// Returns each signature's function by name, or the reason why it cannot be called.
    async fn compile_signatures(
        &self,
        context: &ModelContext,
        signatures: Vec<ImportedFunction>,
    ) -> Result<BTreeMap<String, Result<Function>>> {
        let mut compiled = Vec::<(Graph, Arc<ReplicaSet>)>::new();
        let mut functions = BTreeMap::new();
        for ImportedFunction { interface, graph } in signatures {
            let (name, interface) = (interface.info.name.clone(), Arc::new(interface));
            let is_wanted = self.signatures.as_ref().is_none_or(|wanted| wanted.contains(&name));
            let function = match graph {
                // A lack of memory fails the load: it says nothing about whether the signature can run.
                Err(error) if is_wanted && error.code() == Code::ResourceExhausted => {
                    return Err(error);
                }
                Err(error) => Err(error),
                Ok(_) if !is_wanted => Err(error!(
                    FailedPrecondition,
                    "signature {name:?} was left out when the model was loaded"
                )),
                Ok(graph) => {
                    // Keras exports one function under two names, which then share their replicas.
                    let same = compiled.iter().find(|(known, _)| known.computes_same(&graph));
                    let replica_set = match same {
                        Some((_, replica_set)) => replica_set.clone(),
                        None => context.compile(interface.clone(), graph.clone()).await?,
                    };
                    compiled.push((graph, replica_set.clone()));
                    Ok(Function::of_model(interface, replica_set))
                }
            };
            functions.insert(name, function);
        }
        Ok(functions)
    }

    /// Compiles the further replicas that the user asked for.
    async fn replicate(&self, functions: &BTreeMap<String, Result<Function>>) {
        for function in functions.values().flatten() {
            let replica_set = function.with_route(|route| route.replica_set.clone());
            replica_set.keep_replicas(self.replicas).await;
        }
    }
}

impl IntoFuture for Load {
    type Output = Result<Model>;
    type IntoFuture = BoxFuture<'static, Result<Model>>;

    fn into_future(self) -> Self::IntoFuture {
        let span = tracing::info_span!("load", path = ?self.import.location.path);
        let load = self.run().map_err(|error| error.with_reason("the model cannot be loaded"));
        Box::pin(load.instrument(span))
    }
}
