//! An optimized graph, with all that placing, compiling and replaying need to know about it. It refers
//! to no variable's value, so a journal can keep it.

use std::sync::Arc;

use crate::actors::{Footprint, Use};
use crate::cpu::CpuContext;
use crate::error::Result;
use crate::graph::{Attr, Graph, Node, Signature};
use crate::optimize::Usage;
use crate::place::Policy;
use crate::tensor::{DType, Tensor};

/// A graph with more bytes of constants than this is imported again for each replica, since keeping
/// the graph would keep its weights twice.
const MAX_KEPT_BYTES: usize = 1 << 20;
/// A stripped graph keeps constants up to this size, since the placer looks at sizes and strides.
const MAX_SMALL_CONSTANT_BYTES: usize = 256;

/// Imports a function's graph again, with its weights. It may block.
pub type GraphLoader = Box<dyn Fn() -> Result<Graph> + Send + Sync>;

/// What a function is made from, besides its graph.
pub struct FunctionOptions {
    pub name: String,
    pub reload: GraphLoader,
    pub policy: Policy,
    pub fuses: bool,
}

/// How the writes of a call can be had again.
#[derive(Clone, PartialEq)]
pub enum Redo {
    /// The same call on the same variables writes the same.
    ByReplay,
    /// It would write something else, so the values that it has written are copied.
    ByValue,
    /// This describes what keeps the call from being repeated.
    Never(Arc<str>),
}

pub struct FunctionSource {
    pub name: String,
    pub policy: Policy,
    pub fuses: bool,
    /// The graph, without its weights if `reload` is set.
    pub stripped_graph: Arc<Graph>,
    reload: Option<GraphLoader>,
    pub usage: Usage,
    pub footprint: Arc<Footprint>,
    pub redo: Redo,
    pub has_hidden_state: bool,
    /// Whether the graph has a random op whose sequence a new kernel would begin again.
    pub is_seeded: bool,
    /// Whether no node has a placement constraint. A replica that is all on its target then has no
    /// better placement.
    pub is_unconstrained: bool,
    /// Whether every node has a built-in kernel, and no user's.
    pub is_builtin: bool,
    pub writes_sparsely: bool,
    /// For each result, whether no random op or clock has a part in it.
    pub is_deterministic: Vec<bool>,
}

impl FunctionSource {
    pub fn new(cpu: &CpuContext, graph: &Graph, options: FunctionOptions) -> Self {
        let FunctionOptions { name, reload, policy, fuses } = options;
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
        let hides_state = |node: &Node| match cpu.ops.get(&node.op) {
            Some(op) => op.has_hidden_state,
            None => Signature::of(&node.op).is_some_and(|op| op.is_stateful),
        };
        let (usage, redo) = (Usage::of(graph), redo_of(graph, &hides_state));
        Self {
            footprint: Arc::new(footprint_of(&usage, &redo)),
            has_hidden_state: graph.any(&hides_state),
            is_seeded: graph
                .any(&|node| cpu.ops.get(&node.op).is_some_and(|op| op.is_seeded(node))),
            is_unconstrained: !graph.any(&|node| node.constraint != Default::default()),
            is_builtin: !graph.any(&|node| node.lacks_kernel || cpu.custom.has_any(node)),
            writes_sparsely: graph.any(&|node| node.traits.writes_sparsely),
            is_deterministic: deterministic_results(graph),
            stripped_graph: Arc::new(stripped_graph),
            name,
            policy,
            fuses,
            reload,
            usage,
            redo,
        }
    }

    /// Returns the graph with its weights. This may block.
    pub fn graph(&self) -> Result<Graph> {
        self.reload
            .as_ref()
            .map_or_else(|| Ok(Graph::clone(&self.stripped_graph)), |reload| reload())
    }

    pub fn writes(&self) -> bool {
        !self.usage.written.is_empty()
    }

    pub fn has_stateful_kernels(&self) -> bool {
        self.has_hidden_state || self.is_seeded
    }
}

fn redo_of(graph: &Graph, hides_state: &dyn Fn(&Node) -> bool) -> Redo {
    let mut obstacle = None;
    graph.visit(&mut |_, node| {
        if hides_state(node) {
            obstacle.get_or_insert_with(|| format!("the stateful {}", node.describe()));
        } else if node.is_handle() && node.attrs.get("dtype").is_ok_and(|it| DType::Variant == it) {
            obstacle.get_or_insert_with(|| format!("a variant in {}", node.describe()));
        }
    });
    match obstacle {
        Some(obstacle) => Redo::Never(obstacle.into()),
        None if graph.any(&|node| node.traits.is_nondeterministic) => Redo::ByValue,
        None => Redo::ByReplay,
    }
}

fn footprint_of(usage: &Usage, redo: &Redo) -> Footprint {
    let use_of = |name: &String| match usage.written.contains(name) {
        true if *redo == Redo::ByReplay && usage.only_added_to.contains(name) => Use::Add,
        true => Use::Write,
        false => Use::Read,
    };
    usage.used.iter().map(|name| (name.clone(), use_of(name))).collect()
}

fn deterministic_results(graph: &Graph) -> Vec<bool> {
    let (draws, mut is_deterministic) = (|node: &Node| node.traits.is_nondeterministic, Vec::new());
    for node in &graph.nodes {
        let has_own_chance = draws(node) || node.bodies.iter().any(|body| body.any(&draws));
        let takes_none = node.inputs.iter().all(|port| is_deterministic[port.node]);
        is_deterministic.push(takes_none && !has_own_chance);
    }
    graph.results.iter().map(|port| is_deterministic[port.node]).collect()
}
