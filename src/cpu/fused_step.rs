//! Finds the sequences of nodes that one [`FusedRowwise`] can compute.
//!
//! The nodes' own steps stay in the program, and the fused step jumps over them. So the ordinary
//! kernels handle any inputs that the fused step cannot take, and report every error.

use std::collections::{HashMap, HashSet};

use crate::graph::{Graph, Node, NodeId, Port};
use crate::kernels::FusedRowwise;

/// The limit on the nodes of a fused step, which bounds the step's time and the search through its
/// values.
const MAX_NODES: usize = 48;

pub struct FusedStep {
    pub rowwise: FusedRowwise,
    pub last: NodeId,
    pub results: Vec<Port>,
    /// The sequence's first node, labelled with all the sequence's ops.
    pub about: Node,
}

/// Finds a graph's fused steps, keyed by their first nodes. `is_taken` says whether a node has
/// another kernel already. No step goes on across a cut.
pub fn fused_steps(
    graph: &Graph,
    is_taken: &dyn Fn(NodeId) -> bool,
    cuts: &HashSet<NodeId>,
) -> HashMap<NodeId, FusedStep> {
    let last_readers = graph.last_readers();
    let is_step = |&id: &NodeId| is_taken(id) || !graph.nodes[id].is_plumbing();
    let (mut steps, mut found) =
        ((0..graph.nodes.len()).filter(is_step).peekable(), HashMap::new());
    while let Some(&start) = steps.peek() {
        let mut rowwise = FusedRowwise::default();
        let is_free = |id| !is_taken(id) && (id == start || !cuts.contains(&id));
        let joins = || steps.next_if(|&id| is_free(id) && rowwise.extend(graph, id).is_some());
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
        // A fused step computes only the first output of a batch normalization.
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
        let about = Node { label: Some(ops.join("+")), ..graph.nodes[first].clone() };
        found.insert(first, FusedStep { rowwise, last, results, about });
    }
    found
}
