//! Finds the sequences of layers that keep the rows of a batch apart, so that the batch can go through
//! them in parts.

use std::collections::{HashMap, HashSet};

use super::rewrite::Fused;
use crate::graph::{Graph, Node, NodeId, Port, RowRule};
use crate::tensor::Tensor;

const DEPTHWISE: &str = "DepthwiseConv2dNative";
/// Every part of the batch reads all the layers' weights, so the weights should stay in the cache.
const MAX_WEIGHT_BYTES: usize = 2 << 20;
/// The limit on the nodes that the search looks at.
const MAX_NODES: usize = 2048;

/// Consecutive steps that keep rows apart, and that begin and end with a layer. They have one input,
/// and no other step reads any of their values but the last.
pub struct Layers {
    pub input: Port,
    pub last: NodeId,
}

type HasRows<'a> = dyn Fn(Port) -> bool + 'a;

/// What a kind of sequence is made of.
struct Kind {
    is_layer: fn(&Node, &Fused) -> bool,
    /// Whether a node that is no layer may lie between two.
    keeps_rows_apart: fn(&Graph, &Node, &HasRows) -> bool,
    /// Whether a constant, broadcast against a batch, is the same for each row.
    is_shared: fn(&Tensor) -> bool,
    /// Whether the parts replace the input, which no later step may then read.
    consumes_input: bool,
    /// An op that the sequence must have.
    needs: &'static str,
}

/// Finds the sequences of convolutions, keyed by their first nodes. None goes on across a cut.
pub fn convolution_layers(
    graph: &Graph,
    fused: &HashMap<NodeId, Fused>,
    cuts: &HashSet<NodeId>,
) -> HashMap<NodeId, Layers> {
    let kind = Kind {
        is_layer: |_, fused| fused.is_convolution,
        keeps_rows_apart: keeps_images_apart,
        is_shared: |it| matches!(it.shape(), [] | [_] | [_, _] | [_, _, _] | [1, _, _, _]),
        consumes_input: true,
        needs: DEPTHWISE,
    };
    find(&kind, graph, fused, cuts)
}

/// The same for matrix multiplications.
pub fn dense_layers(
    graph: &Graph,
    fused: &HashMap<NodeId, Fused>,
    cuts: &HashSet<NodeId>,
) -> HashMap<NodeId, Layers> {
    let kind = Kind {
        is_layer: |node, fused| node.op == "MatMul" && fused.keeps_rows_apart,
        keeps_rows_apart: keeps_matrix_rows_apart,
        is_shared: |it| matches!(it.shape(), [] | [_] | [1, _]),
        consumes_input: false,
        needs: "MatMul",
    };
    find(&kind, graph, fused, cuts)
}

fn find(
    kind: &Kind,
    graph: &Graph,
    fused: &HashMap<NodeId, Fused>,
    cuts: &HashSet<NodeId>,
) -> HashMap<NodeId, Layers> {
    let last_readers = graph.last_readers();
    let last_reader = |port: Port| last_readers.get(&port).copied().unwrap_or(0);
    let layer_at = |id| fused.get(&id).filter(|fused| (kind.is_layer)(&graph.nodes[id], fused));
    let starting_at = |first: NodeId| {
        layer_at(first)?;
        let input = graph.nodes[first].inputs[0];
        let has_rows = |port: Port| {
            port == input
                || (port.node >= first && port.index == 0 && !graph.nodes[port.node].is_plumbing())
        };
        let (mut weights, mut last) = (0, None);
        let mut reach = if kind.consumes_input { last_reader(input) } else { 0 };
        for (id, node) in graph.nodes.iter().enumerate().skip(first) {
            let layer = layer_at(id);
            weights += layer.and_then(|layer| layer.weights).map_or(0, |(_, bytes)| bytes);
            if node.is_plumbing() {
                continue;
            }
            let is_known = layer.is_some() || (kind.keeps_rows_apart)(graph, node, &has_rows);
            let fits =
                |&port: &Port| has_rows(port) || graph.constant(port).is_some_and(kind.is_shared);
            if !(is_known && node.inputs.iter().all(fits))
                || (layer.is_some() && !has_rows(node.inputs[0]))
                || (id > first && cuts.contains(&id))
                || weights > MAX_WEIGHT_BYTES
                || id > first + MAX_NODES
            {
                break;
            }
            if layer.is_some() && id > first && reach <= id {
                last = Some(id);
            }
            let readers = (0..node.outputs).map(|index| last_reader(Port { node: id, index }));
            reach = readers.fold(reach, usize::max);
        }
        let is_needed = |node: &Node| node.op == kind.needs;
        let last = last.filter(|&last| graph.nodes[first..=last].iter().any(is_needed))?;
        Some(Layers { input, last })
    };
    let (mut found, mut next) = (HashMap::new(), 0);
    while next < graph.nodes.len() {
        let first = next;
        next = 1 + starting_at(first)
            .map_or(first, |layers| found.entry(first).or_insert(layers).last);
    }
    found
}

/// Whether each row of the node's output comes from the same row of its inputs, which are matrices or
/// shared constants.
fn keeps_matrix_rows_apart(graph: &Graph, node: &Node, has_rows: &HasRows) -> bool {
    let is_last_axis = |port: Port| {
        let axes = graph.constant(port).and_then(|axes| axes.integers().ok());
        axes.is_some_and(|axes| matches!(axes[..], [-1 | 1]))
    };
    match (node.traits.rows, &node.inputs[..]) {
        _ if node.has_effects => false,
        (Some(RowRule::Elementwise), inputs) => inputs.iter().any(|&input| has_rows(input)),
        (Some(RowRule::BiasAdd), &[x, bias]) => has_rows(x) && !has_rows(bias),
        (Some(RowRule::LAST_AXIS), &[x]) => has_rows(x),
        (Some(RowRule::Reduce), &[x, axes]) => {
            has_rows(x) && is_last_axis(axes) && node.attrs.get("keep_dims").unwrap_or(false)
        }
        (Some(RowRule::Concat { is_axis_first: false }), [parts @ .., axis]) => {
            parts.iter().all(|&part| has_rows(part)) && is_last_axis(*axis)
        }
        _ => false,
    }
}

/// Whether each image of the node's first output comes from the same image of its inputs. The
/// inputs are batches of rank 4 or shared constants.
fn keeps_images_apart(graph: &Graph, node: &Node, has_images: &HasRows) -> bool {
    let integers = |port: Port| graph.constant(port)?.integers().ok();
    match (node.traits.rows, &node.inputs[..]) {
        (Some(RowRule::Elementwise), inputs) => {
            !node.has_effects && inputs.iter().any(|&input| has_images(input))
        }
        (Some(RowRule::Concat { is_axis_first: false }), [parts @ .., axis]) => {
            parts.iter().all(|&part| has_images(part))
                && integers(*axis).is_some_and(|axis| matches!(axis[..], [-3..=-1 | 1..=3]))
        }
        (Some(rule), &[x, ref rest @ ..])
            if has_images(x) && !rest.iter().any(|&it| has_images(it)) =>
        {
            match (rule, rest) {
                (RowRule::BATCH, []) | (RowRule::BiasAdd, _) => true,
                (RowRule::BatchNorm, _) => {
                    node.attrs.get::<bool>("is_training").is_ok_and(|it| !it)
                }
                (RowRule::Pad, &[sizes, ..]) => {
                    integers(sizes).is_some_and(|it| it.starts_with(&[0, 0]))
                }
                _ => false,
            }
        }
        _ => false,
    }
}
