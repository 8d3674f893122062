//! Rewrites TF1's reference variables and dataflow control ops into their TF2 forms, so that no
//! later stage and no backend meets them.

mod branches;
mod forests;
mod frames;
mod loops;
mod references;
mod tables;

use crate::error::Result;
use crate::graph::Graph;
use crate::kernels::Registry;
use crate::proto::NodeDef;

/// On a loop's `Merge`, the name of the `NextIteration` that leads back to it. The edge itself is
/// left out, so that an imported graph has no cycle.
pub const BACK_EDGE: &str = "_next";

/// Whether these nodes use `Switch` and `Merge`. Such a graph is never inlined and inlines
/// nothing, since whether a node runs then depends on the nodes around it.
pub fn has_dataflow_control(nodes: &[NodeDef]) -> bool {
    nodes.iter().any(|node| is_control(node.op.strip_prefix("Ref").unwrap_or(&node.op)))
}

fn is_control(op: &str) -> bool {
    matches!(
        op,
        "Switch" | "Merge" | "Enter" | "Exit" | "NextIteration" | "LoopCond" | "ControlTrigger"
    )
}

pub fn modernize(ops: &Registry, mut graph: Graph) -> Result<Graph> {
    for node in &mut graph.nodes {
        for body in &mut node.bodies {
            *body = modernize(ops, std::mem::take(body))?;
        }
        node.has_effects |= node.bodies.iter().any(Graph::has_effects);
    }
    tables::absorb_reserved_keys(&mut graph);
    if graph.nodes.iter().any(forests::lacks_handle) {
        graph = forests::add_handles(ops, graph);
    }
    if graph.nodes.iter().any(|node| references::is_variable(&node.op)) {
        graph = references::into_resources(ops, graph);
    }
    if graph.nodes.iter().any(|node| is_control(&node.op)) {
        graph = loops::into_flows(ops, &graph)?;
    }
    Ok(graph)
}
