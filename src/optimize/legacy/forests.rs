//! The ops that name their forest in an attribute get a handle, as the later forms have.

use crate::graph::{Attr, Graph, Node, NodeId, Port};
use crate::kernels::Registry;

const NAME: &str = "model_identifier";

pub fn lacks_handle(node: &Node) -> bool {
    node.op.starts_with("SimpleML") && node.attrs.raw(NAME).is_some()
}

pub fn add_handles(ops: &Registry, old: Graph) -> Graph {
    let (mut graph, mut moved) = (Graph::default(), Vec::<NodeId>::new());
    for mut node in old.nodes {
        node.sources_mut().for_each(|id| *id = moved[*id]);
        if let Some(name) = lacks_handle(&node).then(|| node.attrs.remove(NAME)).flatten() {
            let mut handle = Node::new(&node.name, "SimpleMLCreateModelResource", &[]);
            handle.attrs.set("container", Attr::Bytes("simple_ml_model_serving".into()));
            handle.attrs.set("shared_name", name);
            ops.resolve(&mut handle);
            let position = if node.traits.reads_assets { 0 } else { node.inputs.len() };
            node.inputs.insert(position, Port::first(graph.add(handle)));
        }
        moved.push(graph.add(node));
    }
    let all_moved = |ids: &[NodeId]| ids.iter().map(|&id| moved[id]).collect();
    Graph {
        results: old.results.iter().map(|&port| Port { node: moved[port.node], ..port }).collect(),
        targets: all_moved(&old.targets),
        parameters: all_moved(&old.parameters),
        ..graph
    }
}
