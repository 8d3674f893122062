//! Takes a batch through a sequence of convolutions a few images at a time.
//!
//! Layer by layer, a large batch's activations outgrow the caches, and with depthwise convolutions
//! the batch then costs more than its images would as separate calls. Dense convolutions alone have
//! arithmetic enough to hide the traffic, and do better with the whole batch.

use std::collections::HashMap;

use super::fuse::Fused;
use crate::error::Result;
use crate::graph::{Graph, Node, NodeId, Port, RowRule};
use crate::kernels::Context;
use crate::tensor::{DType, Shape, Tensor};

const DEPTHWISE: &str = "DepthwiseConv2dNative";
/// Every part of the batch reads all the layers' weights, so the weights should stay in the cache.
const MAX_WEIGHT_BYTES: usize = 2 << 20;
/// The limit on the nodes that the search looks at.
const MAX_NODES: usize = 2048;
/// Smaller images go together, so that a matrix multiplication has rows enough.
const PART_PIXELS: usize = 4096;

/// Consecutive steps that keep images apart, and that begin and end with a convolution. No other
/// step reads their one input, nor any of their values but the last.
pub struct Layers {
    pub input: Port,
    pub last: NodeId,
}

/// Finds a graph's sequences of layers, keyed by their first nodes.
pub fn find_layers(graph: &Graph, fused: &HashMap<NodeId, Fused>) -> HashMap<NodeId, Layers> {
    let last_readers = graph.last_readers();
    let last_reader = |port: Port| last_readers.get(&port).copied().unwrap_or(0);
    let convolution = |id: NodeId| fused.get(&id).filter(|fused| fused.is_convolution);
    let starting_at = |first: NodeId| {
        convolution(first)?;
        let input = graph.nodes[first].inputs[0];
        let has_images = |port: Port| {
            port == input
                || (port.node >= first && port.index == 0 && !graph.nodes[port.node].is_plumbing())
        };
        let (mut weights, mut reach, mut last) = (0, last_reader(input), None);
        for (id, node) in graph.nodes.iter().enumerate().skip(first) {
            let conv = convolution(id);
            weights += conv.map_or(0, |conv| conv.weights.1);
            if node.is_plumbing() {
                continue;
            }
            let is_known = conv.is_some() || keeps_images_apart(graph, node, &has_images);
            let fits =
                |&port: &Port| has_images(port) || graph.constant(port).is_some_and(is_shared);
            if !(is_known && node.inputs.iter().all(fits))
                || (conv.is_some() && !has_images(node.inputs[0]))
                || weights > MAX_WEIGHT_BYTES
                || id > first + MAX_NODES
            {
                break;
            }
            if conv.is_some() && id > first && reach <= id {
                last = Some(id);
            }
            let readers = (0..node.outputs).map(|index| last_reader(Port { node: id, index }));
            reach = readers.fold(reach, usize::max);
        }
        let is_depthwise = |node: &Node| node.op == DEPTHWISE;
        let last = last.filter(|&last| graph.nodes[first..=last].iter().any(is_depthwise))?;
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

/// Whether a constant, broadcast against a batch, is the same for each image.
fn is_shared(constant: &Tensor) -> bool {
    matches!(constant.shape(), [] | [_] | [_, _] | [_, _, _] | [1, _, _, _])
}

/// Whether each image of the node's first output comes from the same image of its inputs. The
/// inputs are batches of rank 4 or shared constants.
fn keeps_images_apart(graph: &Graph, node: &Node, has_images: &dyn Fn(Port) -> bool) -> bool {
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

/// A batch on its way through some layers.
pub struct Parts {
    batch: Tensor,
    /// The number of images in a part.
    each: usize,
    done: usize,
    results: Option<Tensor>,
}

impl Parts {
    /// Divides a batch, or returns `None` if the batch is best left whole.
    pub fn of(batch: &Tensor) -> Option<Self> {
        let (DType::F32, &[images @ (2..), height, width, _]) = (batch.dtype(), batch.shape())
        else {
            return None;
        };
        let most = (PART_PIXELS / (height * width).max(1)).max(1);
        let each = images.div_ceil(images.div_ceil(most));
        (each < images && !batch.is_empty()).then(|| Self {
            batch: batch.clone(),
            each,
            done: 0,
            results: None,
        })
    }

    pub fn images(&self) -> usize {
        self.batch.shape()[0]
    }

    /// The next part, or after the last part the joined results.
    pub fn current(&self) -> Result<Tensor> {
        if let Some(results) = self.results.as_ref().filter(|_| self.is_done()) {
            return Ok(results.clone());
        }
        let shape = with_images(&self.batch, self.each.min(self.images() - self.done));
        self.batch.view(self.batch.len() / self.images() * self.done, &shape)
    }

    pub fn is_done(&self) -> bool {
        self.done == self.images()
    }

    /// Takes the current part's result. After a failure the call may be repeated.
    pub fn finish_part(&mut self, cx: &Context, result: &Tensor) -> Result<()> {
        let (shape, part) = (with_images(result, self.images()), result.as_slice::<f32>()?);
        let results = match &mut self.results {
            Some(results) => results,
            none => none.insert(cx.allocate(DType::F32, &shape)?),
        };
        let start = results.len() / shape[0] * self.done;
        cx.fill(&mut results.words_mut()[start..][..part.len()], 16, 1, &|start, to| {
            to.copy_from_slice(&part[start..][..to.len()])
        })?;
        self.done += result.shape()[0];
        Ok(())
    }
}

fn with_images(like: &Tensor, images: usize) -> Shape {
    std::iter::once(images).chain(like.shape()[1..].iter().copied()).collect()
}
