//! Functions without a model around them, for a worker. The worker's clients manage the variables,
//! which reach the functions as arguments.

use std::sync::Arc;

use bytes::Bytes;

use super::context::RuntimeContext;
use super::function::Function;
use super::function_source::{FunctionOptions, FunctionSource};
use super::interface::Interface;
use super::prepare::ensure_supported;
use super::replicas::{PreparedFunction, ReplicaSet};
use super::{Devices, VariableStore};
use crate::device::DeviceName;
use crate::error::Result;
use crate::graph::{FunctionRef, Graph, Library, Node};
use crate::kernels::{Registry, Variables};
use crate::optimize::Optimizer;
use crate::place::Policy;
use crate::tensor::{Arena, Memory, Tensor};

type ResolveHandle = dyn Fn(&Node) -> Result<Tensor> + Send + Sync;

/// A function, with all that it calls.
pub struct WorkerFunction {
    pub functions: Vec<(String, Bytes)>,
    pub function: FunctionRef,
    pub optimizer: Optimizer,
    /// A parameter or a constant for each of the function's arguments.
    pub arguments: Vec<Node>,
    /// Returns the handle that a node inside the function declares.
    pub resource: Box<ResolveHandle>,
}

impl WorkerFunction {
    /// Imports the graph, with each node that declares a resource replaced by that resource's handle.
    fn import(&self, runtime: &RuntimeContext) -> Result<Graph> {
        let library = Library::from_iter(self.functions.iter().cloned());
        let (mut graph, missing) = runtime.import_graph(&library, self.optimizer, |inliner| {
            inliner.function(&self.function, &self.arguments)
        })?;
        let mut outcome = ensure_supported(&missing);
        graph.visit_mut(&mut |node| {
            if node.is_handle() {
                match (self.resource)(node) {
                    Ok(handle) => {
                        *node =
                            Node { after: node.after.clone(), ..Node::constant(&node.name, handle) }
                    }
                    Err(error) => outcome = Err(error),
                }
            }
        });
        outcome.map(|()| graph)
    }
}

/// What a worker needs from the runtime whose devices it serves.
impl Devices {
    /// The budget that the CPU devices share, which also counts the memory that is on no device.
    pub(crate) fn budget(&self) -> &Memory {
        &self.runtime.cpu.budget
    }

    pub(crate) fn ops(&self) -> &Registry {
        &self.runtime.cpu.ops
    }

    /// Whether an op's outputs are just its inputs, so that it needs no kernel.
    pub(crate) fn forwards_inputs(&self, op: &str) -> bool {
        let mut node = Node::new("", op, &[]);
        self.ops().resolve(&mut node);
        node.traits.forwards_inputs && !self.runtime.cpu.custom.has_any(&node)
    }

    /// The handle of the variable or table that a node declares.
    pub(crate) fn make_handle(&self, node: &Node, variables: &Variables) -> Result<Tensor> {
        let mut evaluator = self.runtime.cpu.evaluator(Arena::default()).with_variables(variables);
        Ok(evaluator.evaluate(node, Vec::new())?.remove(0))
    }

    /// Compiles a function for one device. Its calls are never spread over replicas or retried.
    pub(crate) async fn compile_for_worker(
        &self,
        name: &str,
        definition: WorkerFunction,
        device: &DeviceName,
    ) -> Result<Function> {
        let (runtime, variable_store) =
            (self.runtime.clone(), VariableStore::of_library(self.runtime.clone(), false));
        let reload = move || definition.import(&runtime);
        let policy = Policy { pattern: device.clone(), ..Policy::default() };
        let options = FunctionOptions {
            name: name.to_owned(),
            reload: Box::new(reload),
            policy,
            fuses: true,
        };
        let prepare = move || {
            let graph = (options.reload)()?;
            let mut source = FunctionSource::new(&variable_store.runtime.cpu, &graph, options);
            // The arguments may be resources, which the runtime does not follow.
            source.has_hidden_state = true;
            Ok((
                PreparedFunction { variable_store, source: Arc::new(source), workload: None },
                graph,
            ))
        };
        let (prepared, graph) = self.runtime.system.blocking(prepare).await?;
        let interface = Interface::positional(name, graph.parameters.len(), graph.results.len());
        Ok(Function::new(Arc::new(interface), ReplicaSet::compile(prepared, Some(graph)).await?))
    }
}
