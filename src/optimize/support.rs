//! Finds everything in a graph that cannot run, so that it can be reported at once.

use std::collections::BTreeSet;

use crate::graph::{Flow, Graph, Node};
use crate::kernels::Registry;

const JAX_ADVICE: &str = "a JAX export, which holds a StableHLO program rather than TensorFlow \
    ops; run it with XLA, or export the model with the TensorFlow backend";

/// Marks the nodes that no built-in kernel takes, and lists those that no user's kernel can take
/// either: each unknown op by name, and each known op that refuses its attributes, with the reason.
pub fn unsupported(
    ops: &Registry,
    graph: &mut Graph,
    has_custom_kernel: &dyn Fn(&Node) -> bool,
) -> BTreeSet<String> {
    let mut found = BTreeSet::new();
    graph.visit_mut(&mut |node| {
        if matches!(node.op.as_str(), Node::PARAMETER | Node::RECURSE | "Placeholder")
            || Flow::of(&node.op).is_some()
        {
            return;
        }
        let name = node.op.escape_debug();
        if node.op == "XlaCallModule" && ops.get(&node.op).is_none() {
            return found.extend([format!("{name} ({JAX_ADVICE})")]);
        }
        let Some(op) = ops.get(&node.op) else { return found.extend([name.to_string()]) };
        if let Err(error) = op.build(node, None) {
            if !op.is_declared && !has_custom_kernel(node) {
                found.insert(format!("{name} ({})", error.message()));
            }
            node.lacks_kernel = true;
        }
    });
    found
}
