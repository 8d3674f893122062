//! Lets a part of a value be written in place, although other parts of the value are read.
//!
//! A write to a variable, or to a tensor that a loop updates, is in place only if nothing else
//! holds the buffer. So reads of parts come before the write where they can, and their results are
//! copies.

use std::collections::HashSet;

use crate::graph::{BufferUse, Graph, Node, NodeId, Port};
use crate::kernels::{Kernel, Registry};

fn is_slice(node: &Node) -> bool {
    node.traits.buffer_use == BufferUse::Slices
}

/// Whether the node may need far less than all of its first input.
fn reads_part(node: &Node) -> bool {
    is_slice(node) || node.traits.buffer_use == BufferUse::Gathers || node.traits.reads_only_shapes
}

fn updates_tensor(node: &Node) -> bool {
    node.traits.buffer_use == BufferUse::Updates
}

fn writes(ops: &Registry, node: &Node) -> bool {
    updates_tensor(node)
        || ops.get(&node.op).is_some_and(|op| op.written_variables > 0)
        || node.bodies.iter().flat_map(|body| &body.nodes).any(|node| writes(ops, node))
}

/// Whether only the node's edges say when the node may run.
fn is_movable(ops: &Registry, node: &Node) -> bool {
    let is_pure = ops.get(&node.op).is_some_and(|op| !op.stateful && !op.is_declared);
    (is_pure || node.is_plumbing()) && !node.has_effects && node.bodies.is_empty()
}

/// The nodes that read part of a buffer that may be written in place.
fn partial_readers(graph: &Graph) -> Vec<NodeId> {
    let updates = graph.nodes.iter().filter(|node| updates_tensor(node));
    let updated = updates.filter_map(|node| node.inputs.first());
    let (mut written, mut readers) =
        (HashSet::<Port>::from_iter(updated.map(|&port| graph.source(port))), Vec::new());
    for (id, node) in graph.nodes.iter().enumerate() {
        let reads_one = node.inputs.first().is_some_and(|input| written.contains(input));
        let shares = reads_one && (is_slice(node) || node.traits.buffer_use == BufferUse::Reshapes);
        if shares || node.op == "ReadVariableOp" || updates_tensor(node) {
            written.insert(Port::first(id));
        }
        readers.extend((reads_one && reads_part(node)).then_some(id));
    }
    readers
}

/// Moves each partial reader, with the nodes that it needs, before the writes that it does not wait
/// for.
pub fn read_before_writing(ops: &Registry, graph: &mut Graph) {
    let (readers, nodes) = (partial_readers(graph), &graph.nodes);
    if readers.is_empty() {
        return;
    }
    let (mut writers, mut earliest) = (Vec::new(), Vec::<NodeId>::new());
    for (id, node) in nodes.iter().enumerate() {
        let is_writer = writes(ops, node);
        writers.extend(is_writer.then_some(id));
        earliest.push(match is_movable(ops, node) && !is_writer {
            true => node.sources().map(|&source| earliest[source]).max().unwrap_or(0),
            false => id + 1,
        });
    }
    // For each node, the node that it is to come just before, or the node itself if it stays.
    let mut places = Vec::from_iter(0..nodes.len());
    for reader in readers {
        let next = writers.get(writers.partition_point(|&writer| writer < earliest[reader]));
        places[reader] = next.map_or(reader, |&writer| writer.min(reader));
    }
    for (id, node) in nodes.iter().enumerate().rev() {
        node.sources().for_each(|&source| places[source] = places[source].min(places[id]));
    }
    let mut order = Vec::from_iter(0..nodes.len());
    order.sort_by_key(|&id| (places[id], places[id] == id));
    graph.reorder(&order);
}

/// The slices whose results should be copies. A slice that is only sliced further may stay a view.
pub fn slices_to_copy(graph: &Graph) -> HashSet<NodeId> {
    let mut slices = HashSet::<NodeId>::from_iter(partial_readers(graph));
    slices.retain(|&id| is_slice(&graph.nodes[id]));
    let inputs =
        graph.nodes.iter().flat_map(|node| node.inputs.iter().skip(reads_part(node).into()));
    inputs.chain(&graph.results).map(|port| port.node).filter(|id| slices.contains(id)).collect()
}

/// A slice's kernel that copies its result if that is a small part of the buffer.
pub fn copying(slice: Kernel) -> Kernel {
    Box::new(move |args, cx| {
        let mut outputs = slice(args, cx)?;
        if outputs[0].pins_larger_buffer() {
            outputs[0] = cx.copy(&outputs[0])?;
        }
        Ok(outputs)
    })
}
