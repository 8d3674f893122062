//! What the passes that fuse nodes have in common. None of them changes a node's position.

use crate::graph::{Graph, Node, NodeId, Port};
use crate::kernels::Kernel;

pub const GET_ITEM: &str = "TensorListGetItem";

/// The kernel of a matrix multiplication or convolution, and the nodes that it stands for.
pub struct Fused {
    pub kernel: Kernel,
    pub product: NodeId,
    /// Whether the first input is a batch of images, which the kernel keeps apart.
    pub is_convolution: bool,
    /// Whether the first input is a matrix, whose rows the kernel keeps apart.
    pub keeps_rows_apart: bool,
    /// The other nodes whose work the kernel does.
    pub absorbed: Vec<NodeId>,
    /// The constant that the kernel has packed, if any, and the bytes that the packed form takes.
    pub weights: Option<(NodeId, usize)>,
}

pub fn remove(graph: &mut Graph, id: NodeId) -> Node {
    std::mem::replace(&mut graph.nodes[id], Node::join("", Vec::new()))
}

/// Steps run in the graph's order, so the control edges that identities carry are kept anyway.
pub fn bypass_identities(graph: &mut Graph) {
    for id in 0..graph.nodes.len() {
        graph.nodes[id].inputs =
            graph.nodes[id].inputs.iter().map(|&port| graph.source(port)).collect();
    }
    graph.results = graph.results.iter().map(|&port| graph.source(port)).collect();
    for id in 0..graph.nodes.len() {
        if graph.nodes[id].op == "Identity" {
            remove(graph, id);
        }
    }
}

/// How many inputs and results read some output of a node, and the last node that does.
#[derive(Clone, Copy, Default)]
pub struct Readers {
    pub count: usize,
    last: Option<NodeId>,
    /// Whether any reader takes an output other than the first.
    pub beyond_first: bool,
    /// Whether any reader does more than get an item of the node's list.
    pub may_change: bool,
}

impl Readers {
    pub fn of(graph: &Graph) -> Vec<Self> {
        let mut readers = vec![Self::default(); graph.nodes.len()];
        let inputs = graph
            .nodes
            .iter()
            .enumerate()
            .flat_map(|(id, node)| node.inputs.iter().map(move |port| (port, Some(id))));
        for (port, last) in inputs.chain(graph.results.iter().map(|port| (port, None))) {
            let known = &mut readers[port.node];
            (known.count, known.last) = (known.count + 1, last);
            known.beyond_first |= port.index > 0;
            known.may_change |= last.is_some_and(|id: NodeId| !graph.nodes[id].runs(GET_ITEM));
        }
        readers
    }

    /// The one node that reads `id`, if it has its op's own kernel, and the input through which it reads.
    pub fn sole(&self, graph: &Graph, id: NodeId) -> Option<(NodeId, usize)> {
        let reader = self.last.filter(|&it| self.count == 1 && graph.nodes[it].label.is_none())?;
        Some((reader, graph.nodes[reader].inputs.iter().position(|&port| port == Port::first(id))?))
    }
}
