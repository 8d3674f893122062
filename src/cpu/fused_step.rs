//! Finds the runs of nodes that one formula can compute.
//!
//! Their own steps stay in the program, and the formula's step jumps over them. So whatever it
//! cannot take, and every error, is left to the ordinary kernels.

use std::collections::HashMap;

use crate::graph::{Graph, Node, NodeId, Port};
use crate::kernels::FusedRowwise;

/// Bounds a step's time, and the search through its values.
const MAX_NODES: usize = 48;

pub struct FusedStep {
    pub rowwise: FusedRowwise,
    pub last: NodeId,
    pub results: Vec<Port>,
    /// Its first node, with all its ops.
    pub about: Node,
}

/// By their first nodes. `is_taken` tells of the nodes that have another kernel already.
pub fn fused_steps(graph: &Graph, is_taken: &dyn Fn(NodeId) -> bool) -> HashMap<NodeId, FusedStep> {
    let last_readers = graph.last_readers();
    let is_step = |&id: &NodeId| is_taken(id) || !graph.nodes[id].is_plumbing();
    let (mut steps, mut found) =
        ((0..graph.nodes.len()).filter(is_step).peekable(), HashMap::new());
    while steps.peek().is_some() {
        let mut rowwise = FusedRowwise::default();
        let joins = || steps.next_if(|&id| !is_taken(id) && rowwise.extend(graph, id).is_some());
        let members = Vec::from_iter(std::iter::from_fn(joins).take(MAX_NODES));
        let [first, .., last] = members[..] else {
            steps.next_if(|_| members.is_empty());
            continue;
        };
        let outputs = members.iter().flat_map(|&node| {
            (0..graph.nodes[node].outputs).map(move |index| Port { node, index })
        });
        let is_read_later = |port: &Port| last_readers.get(port).is_some_and(|&it| it > last);
        let results = Vec::from_iter(outputs.filter(is_read_later));
        // Of a batch normalisation it has only the first output.
        let is_missed = |port: &Port| (first..=last).contains(&port.node);
        let reads_missed = |port: &Port| is_missed(port) && !graph.nodes[port.node].is_plumbing();
        if rowwise.inputs.iter().any(reads_missed)
            || results.iter().any(|&port| rowwise.give(port).is_none())
        {
            continue;
        }
        let mut ops = Vec::new();
        for op in members.iter().map(|&id| graph.nodes[id].op.as_str()) {
            ops.extend((!ops.contains(&op)).then_some(op));
        }
        let about = Node { op: ops.join("+"), ..graph.nodes[first].clone() };
        found.insert(first, FusedStep { rowwise, last, results, about });
    }
    found
}
