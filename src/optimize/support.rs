//! Finds everything in a graph that cannot run, so that it can be reported at once.

use std::collections::BTreeSet;

use crate::error::Error;
use crate::graph::{Flow, Graph, JaxModule, Node};
use crate::kernels::Registry;

const NEEDS_PLUGIN: &str = "it holds a StableHLO program, which only a PJRT plugin's device can run; \
    add one, as with --plugin, or export the model with the TensorFlow backend";

/// Marks the nodes that no built-in kernel takes, and lists those that nothing else takes either:
/// each unknown op by name, and each known op that refuses its attributes, with the reason.
pub fn unsupported(
    ops: &Registry,
    graph: &mut Graph,
    has_other_kernel: &dyn Fn(&Node) -> bool,
) -> BTreeSet<String> {
    let mut found = BTreeSet::new();
    graph.visit_mut(&mut |node| {
        if matches!(node.op.as_str(), Node::PARAMETER | Node::RECURSE | "Placeholder")
            || Flow::of(&node.op).is_some()
        {
            return;
        }
        let (name, op) = (node.op.escape_debug(), ops.get(&node.op));
        let lack = match op.map(|op| op.build(node, None)) {
            Some(Ok(_)) => return,
            Some(Err(error)) => format!("{name} ({})", error.message()),
            None if node.op == JaxModule::OP => {
                let refusal = JaxModule::of(node).err();
                format!(
                    "{name} (a JAX export: {})",
                    refusal.as_ref().map_or(NEEDS_PLUGIN, Error::message)
                )
            }
            None => name.to_string(),
        };
        node.lacks_kernel = true;
        if !op.is_some_and(|op| op.is_declared) && !has_other_kernel(node) {
            found.insert(lack);
        }
    });
    found
}
