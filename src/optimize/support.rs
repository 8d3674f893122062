//! Finds everything in a graph that cannot run, so that it can be reported at once.

use std::collections::BTreeSet;

use crate::graph::{Flow, Graph, Node};
use crate::kernels::Registry;

/// Each unknown op by name, and each known op that refuses its attributes, with the reason.
pub fn unsupported(ops: &Registry, graph: &Graph) -> BTreeSet<String> {
    let mut found = BTreeSet::new();
    graph.visit(&mut |_, node| {
        if node.op == Node::PARAMETER || node.op == "Placeholder" || Flow::of(&node.op).is_some() {
            return;
        }
        let name = node.op.escape_debug();
        match ops.get(&node.op).map(|op| op.build(node, None)) {
            None => found.insert(name.to_string()),
            Some(Err(error)) => found.insert(format!("{name} ({})", error.message())),
            Some(Ok(_)) => false,
        };
    });
    found
}
