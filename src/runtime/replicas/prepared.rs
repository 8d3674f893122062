//! A function that is ready to be placed and compiled, any number of times.

use std::sync::Arc;

use crate::actors::SystemHandle;
use crate::error::{Result, choices, ensure};
use crate::graph::{Attr, Graph, Node, Signature};
use crate::optimize::Usage;
use crate::place::Policy;
use crate::plan::Workload;
use crate::runtime::variable_store::VariableStore;
use crate::tensor::Tensor;

/// A graph with more bytes of constants than this is imported again for each replica, since keeping
/// the graph would keep its weights twice.
const MAX_KEPT_BYTES: usize = 1 << 20;
/// A stripped graph keeps constants up to this size, since the placer looks at sizes and strides.
const MAX_SMALL_CONSTANT_BYTES: usize = 256;

/// Imports a function's graph again, with its weights. It may block.
pub type GraphLoader = Box<dyn Fn() -> Result<Graph> + Send + Sync>;

/// An optimized graph, with all that placing and compiling need to know about it.
pub struct PreparedFunction {
    pub variable_store: Arc<VariableStore>,
    pub policy: Policy,
    pub fuses: bool,
    /// A function with a workload is placed by the cost model, and any other by the rules.
    pub(super) workload: Option<Workload>,
    /// The graph, without its weights if `reload` is set.
    pub(super) stripped_graph: Arc<Graph>,
    reload: Option<GraphLoader>,
    pub(super) usage: Usage,
    pub(super) has_hidden_state: bool,
    /// Whether the graph has a random op whose sequence a new kernel would begin again.
    is_seeded: bool,
    /// Whether no node has a placement constraint. A replica that is all on its target then has no
    /// better placement.
    pub(super) is_unconstrained: bool,
}

impl PreparedFunction {
    /// Also declares the graph's variables to their store. This may block.
    pub fn new(
        variable_store: Arc<VariableStore>,
        graph: &Graph,
        reload: GraphLoader,
        policy: Policy,
        fuses: bool,
        workload: Option<Workload>,
    ) -> Self {
        variable_store.declare(graph, &policy, false);
        let (mut stripped_graph, mut bytes) = (graph.clone(), 0);
        graph.visit(&mut |_, node| bytes += node.value().map_or(0, Tensor::footprint));
        let reload = (bytes > MAX_KEPT_BYTES).then_some(reload);
        stripped_graph.visit_mut(&mut |node| {
            if reload.is_some()
                && node.value().is_some_and(|value| value.footprint() > MAX_SMALL_CONSTANT_BYTES)
            {
                node.attrs.set("value", Attr::Tensor(Tensor::default()));
            }
        });
        let ops = &variable_store.runtime.cpu.ops;
        let hides_state = |node: &Node| match ops.get(&node.op) {
            Some(op) => op.has_hidden_state,
            None => Signature::of(&node.op).is_some_and(|op| op.is_stateful),
        };
        Self {
            usage: Usage::of(graph),
            has_hidden_state: graph.any(&hides_state),
            is_seeded: graph.any(&|node| ops.get(&node.op).is_some_and(|op| op.is_seeded(node))),
            is_unconstrained: !graph.any(&|node| node.constraint != Default::default()),
            stripped_graph: Arc::new(stripped_graph),
            variable_store,
            policy,
            fuses,
            workload,
            reload,
        }
    }

    /// Marks a function whose arguments may be resources, which the runtime does not follow.
    #[cfg(feature = "remote")]
    pub fn with_hidden_state(self) -> Self {
        Self { has_hidden_state: true, ..self }
    }

    /// Returns the graph with its weights. This may block.
    pub fn graph(&self) -> Result<Graph> {
        self.reload
            .as_ref()
            .map_or_else(|| Ok(Graph::clone(&self.stripped_graph)), |reload| reload())
    }

    pub(super) fn has_stateful_kernels(&self) -> bool {
        self.has_hidden_state || self.is_seeded
    }

    /// Fails if each call must be a run of its own.
    pub fn ensure_pure(&self) -> Result<()> {
        let written = &self.usage.written;
        ensure!(written.is_empty(), FailedPrecondition, "the function writes {}", choices(written));
        ensure!(
            !self.has_stateful_kernels(),
            FailedPrecondition,
            "the function has a stateful or seeded op"
        );
        Ok(())
    }

    pub fn system(&self) -> &SystemHandle {
        &self.variable_store.runtime.system
    }
}
