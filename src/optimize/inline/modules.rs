//! Imports the StableHLO module of a JAX export in the place of its `XlaCallModule`.

use super::Inliner;
use super::scope::Imported;
use crate::error::{Code, Result};
use crate::graph::{Attr, Graph, Node, Port};

pub const CALL_MODULE: &str = "XlaCallModule";

impl Inliner<'_> {
    /// A module that cannot run stays a node with the reason, which is then reported with all else
    /// that is unsupported.
    pub(super) fn add_module(&mut self, graph: &mut Graph, mut node: Node) -> Result<Imported> {
        match self.translate(graph, &node) {
            Ok(module) => {
                self.nodes += module.nodes.len();
                Ok(splice(graph, module, &node))
            }
            Err(error) if error.code() == Code::Unimplemented => {
                let reason = format!("{CALL_MODULE} (a JAX export that needs {})", error.message());
                node.attrs.remove("module");
                node.attrs.set(Node::REFUSAL, Attr::Bytes(reason.into()));
                Ok(Imported { node: graph.add(node), call_results: None })
            }
            Err(error) => Err(error),
        }
    }

    #[cfg(feature = "stablehlo")]
    fn translate(&mut self, graph: &Graph, node: &Node) -> Result<Graph> {
        let is_weight = |&input: &Port| {
            matches!(&*graph.nodes[graph.source(input).node].op, "Const" | "ReadVariableOp")
        };
        let are_weights = Vec::from_iter(node.inputs.iter().map(is_weight));
        let Self { ops, budget, reservation, .. } = self;
        crate::optimize::xla::translate(ops, node, &are_weights, budget, reservation)
    }

    #[cfg(not(feature = "stablehlo"))]
    fn translate(&mut self, _: &Graph, _: &Node) -> Result<Graph> {
        crate::error::bail!(
            Unimplemented,
            "tensorcast to be built with the cargo feature `stablehlo`"
        )
    }
}

/// Adds a module's nodes, with the call's inputs for its parameters and the call's device.
fn splice(graph: &mut Graph, mut module: Graph, call: &Node) -> Imported {
    module.visit_mut(&mut |node| {
        (node.constraint, node.is_from_xla) = (call.constraint.clone(), true);
    });
    // The parameters are the first nodes.
    let (parameters, first) = (module.parameters.len(), graph.nodes.len());
    let id = |old: usize| first + old - parameters;
    let port = |old: &Port| match call.inputs.get(old.node) {
        Some(&input) => input,
        None => Port { node: id(old.node), ..*old },
    };
    let mut finished = call.after.clone();
    for mut node in module.nodes.drain(parameters..) {
        node.inputs = node.inputs.iter().map(port).collect();
        node.after = node.after.iter().map(|&old| id(old)).collect();
        if node.has_effects {
            node.after.extend(&call.after);
            finished.push(graph.nodes.len());
        }
        graph.add(node);
    }
    let call_results = Some(module.results.iter().map(port).collect());
    Imported { node: graph.add(Node::join(&call.name, finished)), call_results }
}
