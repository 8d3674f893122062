//! Functions without a model around them, for a worker. Their variables are its clients' concern,
//! and reach them as arguments.

use std::sync::Arc;

use bytes::Bytes;

use super::function::Function;
use super::info::TensorSpec;
use super::interface::Interface;
use super::prepare::{Preparer, ensure_supported};
use super::replica_set::ReplicaSet;
use super::replicas::Compiler;
use super::{Devices, VariableStore};
use crate::device::DeviceName;
use crate::error::Result;
use crate::graph::{FunctionRef, Library, Node};
use crate::kernels::{Args, Context, Registry, Variables};
use crate::optimize::Optimizer;
use crate::place::Policy;
use crate::tensor::{Arena, Tensor};

type Declare = dyn Fn(&Node) -> Result<Tensor> + Send + Sync;

/// A function, with all that it calls.
pub struct WorkerFunction {
    pub functions: Vec<(String, Bytes)>,
    pub function: FunctionRef,
    pub optimizer: Optimizer,
    /// A parameter or a constant for each of its arguments.
    pub arguments: Vec<Node>,
    /// Gives the handle that a node inside it declares.
    pub resource: Box<Declare>,
}

impl Devices {
    pub(crate) fn ops(&self) -> &Registry {
        &self.cpu.ops
    }

    /// The handle of the variable or table that a node declares.
    pub(crate) fn make_handle(&self, node: &Node, variables: &Variables) -> Result<Tensor> {
        let (kernel, mut arena) = (self.ops().build(node, variables)?, Arena::default());
        let cx = Context::new(self.cpu.simd, &self.cpu.pool, &mut arena);
        Ok(kernel(&mut Args::new(&[], &mut [], true), &cx)?.remove(0))
    }

    /// Its calls are never spread or retried.
    pub(crate) async fn compile_for_worker(
        &self,
        name: &str,
        definition: WorkerFunction,
        device: &DeviceName,
    ) -> Result<Function> {
        let (preparer, variable_store) =
            (Preparer::new(self, definition.optimizer), VariableStore::new(self.clone(), None));
        let reload = move || {
            let library = Library::from_iter(definition.functions.iter().cloned());
            let (mut graph, missing) = preparer.draft(&library, |inliner| {
                inliner.function(&definition.function, &definition.arguments)
            })?;
            let mut outcome = ensure_supported(&missing);
            graph.visit_mut(&mut |node| {
                if node.is_handle() {
                    match (definition.resource)(node) {
                        Ok(handle) => {
                            *node = Node {
                                after: node.after.clone(),
                                ..Node::constant(&node.name, handle)
                            }
                        }
                        Err(error) => outcome = Err(error),
                    }
                }
            });
            outcome.map(|()| graph)
        };
        let policy = Policy { pattern: device.clone(), ..Policy::default() };
        let prepare = move || {
            let graph = reload()?;
            Ok((
                Compiler::new(variable_store, &graph, Box::new(reload), policy, true, None)
                    .with_hidden_state(),
                graph,
            ))
        };
        let (compiler, graph) = self.system.blocking(prepare).await?;
        let interface = Interface::of_function(
            name,
            TensorSpec::anything(graph.parameters.len()),
            TensorSpec::anything(graph.results.len()),
        );
        Ok(Function::new(Arc::new(interface), ReplicaSet::new(compiler, graph).await?))
    }
}
