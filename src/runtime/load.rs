//! Loading: analyse, restore, initialise, then compile each signature on a device.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;

use futures::future::BoxFuture;
use tokio::sync::oneshot;
use tracing::Instrument;
use uuid::Uuid;

use super::Runtime;
use super::analysis::{Analysis, Draft, Source};
use super::function::Function;
use super::model::{Model, unknown_signature};
use crate::actors::{Blocking, DeviceHandle, Partition};
use crate::error::{Result, error};
use crate::graph::Graph;
use crate::tensor::Tensor;

/// A model that is about to be loaded. Set any options, then await it.
#[derive(Debug)]
#[must_use = "nothing is loaded until this is awaited"]
pub struct Load<'a> {
    runtime: &'a Runtime,
    path: PathBuf,
    tags: Option<BTreeSet<String>>,
    signatures: Option<BTreeSet<String>>,
}

impl<'a> Load<'a> {
    pub(super) fn new(runtime: &'a Runtime, path: PathBuf) -> Self {
        Self { runtime, path, tags: None, signatures: None }
    }

    /// Chooses among a SavedModel's graphs. The default is the one tagged `serve`, or the only one.
    pub fn tags<S: Into<String>>(self, tags: impl IntoIterator<Item = S>) -> Self {
        Self { tags: Some(tags.into_iter().map(Into::into).collect()), ..self }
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

    async fn run(self) -> Result<Model> {
        let Self { runtime, path, tags, signatures: wanted } = self;
        let (machine, blocking) = (runtime.machine.clone(), runtime.system.blocking().clone());
        let Analysis { source, info, signatures, init } =
            blocking.run(move || Analysis::of(machine, &path, tags)).await?;
        for name in wanted.iter().flatten() {
            let draft = signatures.iter().find(|draft| draft.interface.info.name == *name);
            draft
                .ok_or_else(|| unknown_signature(&info, name))?
                .graph
                .as_ref()
                .map_err(Clone::clone)?;
        }

        let device = runtime.system.membership().devices[0].clone();
        let compiler =
            Compiler { source: Arc::new(source), blocking, device, model: Uuid::new_v4() };
        let source = compiler.source.clone();
        let (restore, values) = compiler.blocking.run(move || source.restore()).await?;
        let variables = compiler.run_once("the restore op", restore, values).await?;
        if let Some((graph, assets)) = init {
            compiler.run_once("the init op", graph, assets).await?;
        }

        let mut compiled = Vec::<(Graph, Partition)>::new();
        let mut functions = BTreeMap::new();
        for Draft { interface, graph } in signatures {
            let name = interface.info.name.clone();
            let function = match graph {
                Err(error) => Err(error),
                Ok(_) if wanted.as_ref().is_some_and(|wanted| !wanted.contains(&name)) => {
                    Err(error!(
                        FailedPrecondition,
                        "signature {name:?} was left out when the model was loaded"
                    ))
                }
                Ok(graph) => {
                    // Keras exports one function under two names.
                    let partition =
                        match compiled.iter().find(|(known, _)| known.computes_same(&graph)) {
                            Some((_, twin)) => twin.alias(&name),
                            None => compiler.compile(&name, graph.clone()).await?,
                        };
                    compiled.push((graph, partition.alias(&name)));
                    Ok(Function::new(interface, partition))
                }
            };
            functions.insert(name, function);
        }
        Ok(Model::new(info, functions, compiler, variables))
    }
}

impl<'a> IntoFuture for Load<'a> {
    type Output = Result<Model>;
    type IntoFuture = BoxFuture<'a, Result<Model>>;

    fn into_future(self) -> Self::IntoFuture {
        let span = tracing::info_span!("load", path = ?self.path);
        Box::pin(self.run().instrument(span))
    }
}

/// Takes one model's graphs the rest of the way to its device.
pub struct Compiler {
    pub source: Arc<Source>,
    pub blocking: Blocking,
    device: DeviceHandle,
    model: Uuid,
}

impl Compiler {
    pub async fn compile(&self, name: &str, graph: Graph) -> Result<Partition> {
        let source = self.source.clone();
        let graph = self.blocking.run(move || source.freeze(graph)).await?;
        self.device.compile(name, graph, self.model).await
    }

    async fn run_once(
        &self,
        name: &str,
        graph: Graph,
        arguments: Vec<Tensor>,
    ) -> Result<Partition> {
        let partition = self.compile(name, graph).await?;
        let (sender, receiver) = oneshot::channel();
        partition.run(arguments, None, Box::new(|result| drop(sender.send(result))));
        receiver.await.map_err(|_| error!(Internal, "{name} was never answered"))??;
        Ok(partition)
    }
}
