//! Imports a function, or the part of a `GraphDef` that some tensors need, with the calls in it.

mod calls;
mod coded;
mod constraints;
mod modules;
mod nodes;
mod scope;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::legacy::modernize;
use super::pipelines::into_loops;
use crate::error::Result;
use crate::graph::{Attrs, FunctionRef, Graph, Library, Node, Port, Ports, split_tensor_name};
use crate::kernels::Registry;
use crate::proto::GraphDef;
use crate::tensor::{Memory, Reservation};
use constraints::InheritedPlacement;
use scope::Scope;

/// The limit on nodes after inlining, which can multiply a small file without bound.
pub const MAX_NODES: usize = 2_000_000;
/// The limit on the nesting of calls, loops and branches.
pub const MAX_DEPTH: usize = 64;

/// Where a computation starts and ends within a graph.
#[derive(Default)]
pub struct Boundary<'a> {
    /// Tensors that become the parameters. The nodes that compute them are cut off. A tensor that
    /// is named twice has the value of its first parameter.
    pub feeds: Vec<&'a str>,
    pub fetches: Vec<&'a str>,
    /// Nodes to run for their effects.
    pub targets: Vec<&'a str>,
}

/// Ops that the registry lacks are kept as they are, so that all of them can be reported at once.
pub struct Inliner<'a> {
    ops: &'a Registry,
    library: &'a Library,
    /// Whether calls are inlined. If not, each call stays a node with a body.
    inlines: bool,
    /// The calls being imported, the outermost first.
    active: Vec<FunctionRef>,
    /// Whether one of those calls is of a function that XLA compiles.
    is_under_xla: bool,
    /// Functions that were found to call themselves. Such functions are never inlined.
    recursive: HashSet<String>,
    nodes: usize,
    /// The budget that constants count against, each with a reservation of its own.
    budget: &'a Memory,
    /// The memory of the nodes that have been imported so far.
    reservation: Reservation,
    /// The nodes and arguments of every call so far, imported or not.
    looked_at: usize,
    groups: usize,
    /// The decoded constants, keyed by function and node so that all the calls of a function share
    /// them.
    constants: HashMap<(Arc<str>, String), Attrs>,
}

impl<'a> Inliner<'a> {
    pub fn new(
        ops: &'a Registry,
        library: &'a Library,
        inlines: bool,
        budget: &'a Memory,
    ) -> Result<Self> {
        let (active, recursive, constants) = Default::default();
        Ok(Self {
            ops,
            library,
            inlines,
            active,
            is_under_xla: false,
            recursive,
            nodes: 0,
            budget,
            reservation: budget.reserve(0)?,
            looked_at: 0,
            groups: 0,
            constants,
        })
    }

    pub fn subgraph(self, def: &GraphDef, boundary: &Boundary) -> Result<Graph> {
        self.build(|inliner, graph| {
            let (no_attrs, inherited) = (Attrs::default(), InheritedPlacement::default());
            let mut scope = Scope::new(&def.node, None, &no_attrs, inherited, &mut inliner.groups)?;
            for &feed in &boundary.feeds {
                let (node, index) = split_tensor_name(feed);
                let def = scope.definition(node)?;
                coded::ensure_plain(node, &def.op, &Attrs::types_of(&def.attr), index)?;
                let parameter = graph.add_parameter(feed);
                scope.given.entry((node, index)).or_insert(parameter);
            }
            for &fetch in &boundary.fetches {
                let port = inliner.value(graph, &mut scope, fetch)?;
                graph.results.push(port);
            }
            for &target in &boundary.targets {
                let node = inliner.completion(graph, &mut scope, split_tensor_name(target).0)?;
                graph.targets.extend(node);
            }
            Ok(())
        })
    }

    /// Imports a function. For each of its arguments, `arguments` has a node without inputs: a
    /// parameter, or a variable's handle.
    pub fn function(self, function: &FunctionRef, arguments: &[Node]) -> Result<Graph> {
        self.build(|inliner, graph| {
            let add = |node: &Node| match node.op.as_str() {
                Node::PARAMETER => graph.add_parameter(&node.name),
                _ => Port::first(graph.add(node.clone())),
            };
            let arguments: Ports = arguments.iter().map(add).collect();
            inliner.fill(graph, function, &arguments, InheritedPlacement::default())
        })
    }

    /// Runs an import, and begins again whenever a function that was being inlined turns out to be
    /// recursive.
    fn build(mut self, import: impl Fn(&mut Self, &mut Graph) -> Result<()>) -> Result<Graph> {
        loop {
            let (mut graph, known) = (Graph::default(), self.recursive.len());
            match import(&mut self, &mut graph) {
                Err(_) if self.recursive.len() > known => {
                    (self.active, self.is_under_xla, self.nodes) = (Vec::new(), false, 0);
                    self.reservation.give_back();
                }
                outcome => {
                    let graph = outcome.and_then(|()| modernize(self.ops, graph))?;
                    let mut graph = into_loops(self.ops, graph, &mut self.reservation)?;
                    return coded::use_carriers(self.ops, &mut graph).map(|()| graph);
                }
            }
        }
    }
}
