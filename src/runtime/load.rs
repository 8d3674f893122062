//! Loading: analyse the model, then compile each signature on a device.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;

use futures::future::BoxFuture;
use tracing::Instrument;

use super::Runtime;
use super::analysis::{Analysis, Draft};
use super::function::Function;
use super::home::Resident;
use super::model::{Model, unknown_signature};
use super::routine::Routine;
use crate::device::DeviceName;
use crate::error::{Result, error};
use crate::graph::Graph;

/// A model that is about to be loaded. Set any options, then await it.
#[derive(Debug)]
#[must_use = "nothing is loaded until this is awaited"]
pub struct Load<'a> {
    runtime: &'a Runtime,
    path: PathBuf,
    tags: Option<BTreeSet<String>>,
    signatures: Option<BTreeSet<String>>,
    device: Result<DeviceName>,
}

impl<'a> Load<'a> {
    pub(super) fn new(runtime: &'a Runtime, path: PathBuf) -> Self {
        Self { runtime, path, tags: None, signatures: None, device: "/device:CPU".parse() }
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

    /// Puts the model on the best device that matches a pattern, such as `CPU:1` or `/device:NPU`,
    /// rather than on a CPU. If that device goes, the model moves to another that matches.
    pub fn device(self, pattern: &str) -> Self {
        Self { device: pattern.parse(), ..self }
    }

    async fn run(self) -> Result<Model> {
        let Self { runtime, path, tags, signatures: wanted, device } = self;
        let (pattern, machine, devices) =
            (device?, runtime.machine.clone(), runtime.devices().clone());
        let Analysis { source, info, signatures, init } =
            devices.fleet.blocking(move || Analysis::of(machine, &path, tags)).await?;
        for name in wanted.iter().flatten() {
            let draft = signatures.iter().find(|draft| draft.interface.info.name == *name);
            draft
                .ok_or_else(|| unknown_signature(&info, name))?
                .graph
                .as_ref()
                .map_err(Clone::clone)?;
        }
        let resident = Resident::new(source, devices, pattern, init);

        let mut compiled = Vec::<(Graph, Arc<Routine>)>::new();
        let mut functions = BTreeMap::new();
        for Draft { interface, graph } in signatures {
            let (name, interface) = (interface.info.name.clone(), Arc::new(interface));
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
                    let routine =
                        match compiled.iter().find(|(known, _)| known.computes_same(&graph)) {
                            Some((_, twin)) => twin.clone(),
                            None => {
                                Routine::compile(resident.clone(), interface.clone(), graph.clone())
                                    .await?
                            }
                        };
                    compiled.push((graph, routine.clone()));
                    Ok(Function::new(interface, routine))
                }
            };
            functions.insert(name, function);
        }
        Ok(Model::new(info, functions, resident))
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
