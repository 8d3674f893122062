//! Makes any of a graph's values its results, those in loops, branches and calls included.

use crate::error::{Result, bail, choices, ensure};
use crate::graph::{
    Attr, CodedType, Flow, Graph, Node, NodeId, Port, Signature, decode_dtype, encode_dtype,
    split_tensor_name,
};
use crate::kernels::Registry;
use crate::tensor::{DType, Tensor};

/// One result of a selection.
#[derive(Clone)]
pub enum Selected {
    /// The graph's own result with this index.
    Result(usize),
    /// A node's output, as `name` or `name:index`.
    Tensor(String),
}

/// Keeps only what the new results need. The nodes' names must be unique.
pub fn select(ops: &Registry, graph: &mut Graph, wanted: &[Selected]) -> Result<()> {
    let own = graph.results.len();
    for selected in wanted {
        match selected {
            &Selected::Result(index) => graph.results.push(graph.results[index]),
            Selected::Tensor(tensor) => {
                let (name, index) = split_tensor_name(tensor);
                let found = append_result(ops, graph, name, index);
                if found.map_err(|error| error.within(format_args!("{tensor:?}")))?.is_none() {
                    bail!(
                        NotFound,
                        "it has no node {name:?}, or none once it is optimized; the nearest names are {}",
                        nearest(graph, name)
                    );
                }
            }
        }
    }
    graph.results.drain(..own);
    drop_unneeded(graph);
    Ok(())
}

fn nearest(graph: &Graph, name: &str) -> String {
    let mut known = Vec::new();
    graph.visit(&mut |_, node| {
        known.extend((node.op != Node::PARAMETER).then(|| node.name.clone()))
    });
    known.sort_by_cached_key(|known| {
        let shared = known.bytes().zip(name.bytes()).take_while(|(a, b)| a == b).count();
        (!known.contains(name), usize::MAX - shared, known.len())
    });
    choices(known)
}

/// Prunes effects too, as TensorFlow does for a fetch.
fn drop_unneeded(graph: &mut Graph) {
    graph.targets.clear();
    let effects =
        Vec::from_iter(graph.nodes.iter_mut().map(|it| std::mem::take(&mut it.has_effects)));
    let live = graph.live_nodes();
    for (id, node) in graph.nodes.iter_mut().enumerate() {
        node.has_effects = effects[id] && live[id];
    }
    graph.prune();
}

/// Adds a node's output to the graph's results, and returns its dtype. Returns `None` if no node has
/// the name.
fn append_result(
    ops: &Registry,
    graph: &mut Graph,
    name: &str,
    index: usize,
) -> Result<Option<DType>> {
    for id in 0..graph.nodes.len() {
        let node = &mut graph.nodes[id];
        if node.name == name && node.op != Node::PARAMETER {
            let (port, dtype) = value_of(ops, graph, Port { node: id, index })?;
            graph.results.push(port);
            return Ok(Some(dtype));
        }
        for body in 0..node.bodies.len() {
            if let Some(dtype) = append_result(ops, &mut node.bodies[body], name, index)? {
                ensure!(node.callee().is_none(), Unimplemented, "it is in a recursive function");
                return pass_out(graph, id, body, dtype).map(|()| Some(dtype));
            }
        }
    }
    Ok(None)
}

/// A variable's handle stands for its value.
fn value_of(ops: &Registry, graph: &mut Graph, port: Port) -> Result<(Port, DType)> {
    let node = &graph.nodes[port.node];
    ensure!(port.index < node.outputs, "this {} has {} outputs", node.op, node.outputs);
    if node.is_handle() {
        ensure!(!node.is_table(), "it is a table, which has no one value");
        let (dtype, mut read) =
            (node.attrs.get("dtype")?, Node::new("read", "ReadVariableOp", &[port]));
        read.attrs.set("dtype", Attr::Type(encode_dtype(dtype)));
        ops.resolve(&mut read);
        return Ok((Port::first(graph.add(read)), dtype));
    }
    let declared = Signature::of(&node.op).and_then(|it| it.output_type(&node.attrs, port.index));
    ensure!(declared.and_then(CodedType::of).is_none(), Unimplemented, "its dtype has no tensor");
    let dtype = node.value().map(Tensor::dtype).or(declared.and_then(|it| decode_dtype(it).ok()));
    Ok((port, dtype.unwrap_or(DType::F32)))
}

/// Takes the last result of one of a node's bodies out to the graph's results. A branch that is not
/// taken, or a loop that makes no iteration, gives an empty vector.
fn pass_out(graph: &mut Graph, id: NodeId, body: usize, dtype: DType) -> Result<()> {
    let (node, nothing) = (&mut graph.nodes[id], Tensor::zeros(dtype, [0])?);
    let nothing = || Node::constant("nothing", nothing.clone());
    let is_loop = Flow::of(&node.op) == Some(Flow::While);
    if is_loop && body == 0 {
        // The condition's last test is on the loop's results.
        let mut condition = node.bodies[0].clone();
        condition.results = node.bodies[0].results.split_off(1);
        drop_unneeded(&mut condition);
        let inputs = Vec::from_iter((0..node.outputs).map(|index| Port { node: id, index }));
        let call = Node::new("condition", "PartitionedCall", &inputs);
        let call = graph.add(Node { bodies: vec![condition], ..call });
        graph.results.push(Port::first(call));
        return Ok(());
    }
    graph.results.push(Port { node: id, index: node.outputs });
    node.outputs += 1;
    node.attrs.remove("output_shapes");
    for (other, graph) in node.bodies.iter_mut().enumerate() {
        if is_loop {
            graph.add_parameter("");
            graph.insert_last(&[0]);
        } else if other != body {
            let filler = graph.add(nothing());
            graph.results.push(Port::first(filler));
        }
    }
    if is_loop {
        let start = graph.add(nothing());
        graph.nodes[id].inputs.push(Port::first(start));
        graph.insert_last(&[id]);
    }
    Ok(())
}
