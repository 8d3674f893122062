//! A dense table's inputs become attributes, so that its node is a handle like any other table's.

use crate::graph::{Attr, Graph, Node};

pub fn absorb_reserved_keys(graph: &mut Graph) {
    for id in 0..graph.nodes.len() {
        let node = &graph.nodes[id];
        if node.op != "MutableDenseHashTableV2" {
            continue;
        }
        let keys = node.inputs.iter().map(|&key| graph.constant(graph.source(key)).cloned());
        if let Some(keys) = keys.collect::<Option<Vec<_>>>() {
            let node = &mut graph.nodes[id];
            node.inputs.clear();
            for (name, key) in Node::RESERVED_KEYS.into_iter().zip(keys) {
                node.attrs.set(name, Attr::Tensor(key));
            }
        }
    }
}
