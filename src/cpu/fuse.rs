//! Fuses the ops around a matrix multiplication or convolution into its kernel.

use std::collections::HashMap;

use super::attention::fuse_products;
use super::rewrite::{Fused, GET_ITEM, Readers, bypass_identities, remove};
use crate::error::Result;
use crate::graph::{Graph, Node, NodeId, Port, RowRule};
use crate::kernels::{Activation, Context, FusedContraction, Fusion, Registry, Setup, Weights};
use crate::tensor::{DType, Tensor};

/// Takes a kernel's final weights, and returns the shared copy to keep.
type Adopt<'a> = dyn FnMut(Tensor) -> Result<Tensor> + 'a;

/// Rewrites `graph` and returns the kernels of its fused nodes, which get labels such as
/// `Conv2D+BiasAdd+Relu`. The graph must have no `Identity`, and gets none.
pub fn fuse(
    cx: &Context,
    ops: &Registry,
    graph: &mut Graph,
    adopt: &mut Adopt,
) -> Result<HashMap<NodeId, Fused>> {
    let kernels = fuse_products(ops, graph);
    let mut fuser = Fuser { readers: Readers::of(graph), graph, kernels };
    // Where two contractions meet in a sum, the later one takes the sum, so it goes first.
    for id in (0..fuser.graph.nodes.len()).rev() {
        fuser.fuse_contraction(cx, id, adopt)?;
    }
    let kernels = fuser.kernels;
    bypass_identities(graph);
    Ok(kernels)
}

struct Fuser<'a> {
    graph: &'a mut Graph,
    readers: Vec<Readers>,
    kernels: HashMap<NodeId, Fused>,
}

/// The nodes that a matrix multiplication or convolution can absorb.
#[derive(Default)]
struct Chain {
    fusion: Fusion,
    /// Each absorbed node, with the input through which the contraction's value reaches that node.
    absorbed: Vec<(NodeId, Port)>,
    /// The node that adds the residual, and the residual.
    sum: Option<(NodeId, Port)>,
}

impl Fuser<'_> {
    fn fuse_contraction(&mut self, cx: &Context, id: NodeId, adopt: &mut Adopt) -> Result<()> {
        let node = &self.graph.nodes[id];
        let source = node.inputs.get(FusedContraction::WEIGHTS).filter(|_| node.label.is_none());
        let Some(&source) = source else { return Ok(()) };
        let Some((weights, constant)) = self.weights(source) else { return Ok(()) };
        let is_narrow = constant != source.node;
        let dtype = if is_narrow { DType::F32 } else { weights.values.dtype() };
        let product = FusedContraction::parse(&Setup::new(node), dtype, weights.values.shape());
        let Some(mut product) = product else { return Ok(()) };
        let chain =
            if product.takes_epilogue() { self.chain(id, &product) } else { Chain::default() };

        let mut node = remove(self.graph, id);
        let pad = node.inputs[0].node;
        let mut absorbed = Vec::from_iter(chain.absorbed.iter().map(|&(absorbed, _)| absorbed));
        if let ("Pad", &[image, paddings], 1) = (
            self.graph.nodes[pad].label(),
            &self.graph.nodes[pad].inputs[..],
            self.readers[pad].count,
        ) && self
            .graph
            .constant(paddings)
            .is_some_and(|paddings| product.absorb_padding(paddings))
        {
            node.inputs[0] = image;
            remove(self.graph, pad);
            absorbed.push(pad);
        }
        // The unpacked weights are freed as soon as their last reader has packed them.
        node.inputs[FusedContraction::WEIGHTS] = node.inputs[0];
        self.stop_reading(source.node, &mut absorbed);

        // A residual exists only by the time of its sum, so the kernel then runs there.
        let home = chain.sum.map_or(id, |(sum, _)| sum);
        node.inputs.extend(chain.sum.map(|(_, residual)| residual));
        let keeps_rows_apart = product.keeps_rows_apart();
        if chain.sum.is_none() && keeps_rows_apart {
            node.inputs.extend(self.list_and_index(node.inputs[0]).into_iter().flatten());
        }
        let (mut label, is_convolution) =
            (node.op.clone(), node.traits.rows == Some(RowRule::Convolution));
        for &(absorbed, input) in &chain.absorbed {
            label = format!("{label}+{}", remove(self.graph, absorbed).op);
            if absorbed > home {
                self.graph.nodes[absorbed] = Node::new("", "Identity", &[input]);
            }
        }
        node.set_label(label);
        let mut kept = 0;
        let keep = &mut |tensor| adopt(tensor).inspect(|tensor| kept += tensor.footprint());
        let kernel = product
            .fuse(cx, weights, chain.fusion, keep)
            .map_err(|error| error.within(node.describe()))?;
        self.kernels.insert(
            home,
            Fused {
                kernel,
                product: id,
                is_convolution,
                keeps_rows_apart,
                absorbed,
                weights: Some((constant, kept)),
            },
        );
        self.graph.nodes[home] = node;
        Ok(())
    }

    /// The constant weights that a port has or is widened from, and the node of their values.
    fn weights(&self, port: Port) -> Option<(Weights, NodeId)> {
        let node = &self.graph.nodes[port.node];
        match node.inputs[..] {
            [] => Some((Weights { values: node.value()?.clone(), scales: None }, port.node)),
            _ if !node.is_narrow_weights() || node.label.is_some() => None,
            [narrow] => self.weights(narrow),
            [wide, scales, ..] => {
                let ((weights, constant), scales) =
                    (self.weights(wide)?, self.graph.constant(scales)?);
                Some((Weights { scales: Some(scales.clone()), ..weights }, constant))
            }
        }
    }

    /// Counts one reader less of some weights, and removes their nodes after the last.
    fn stop_reading(&mut self, id: NodeId, absorbed: &mut Vec<NodeId>) {
        self.readers[id].count -= 1;
        if self.readers[id].count == 0 {
            let inputs = remove(self.graph, id).inputs;
            absorbed.extend((!inputs.is_empty()).then_some(id));
            inputs.iter().for_each(|port| self.stop_reading(port.node, absorbed));
        }
    }

    /// The list and the index of an item, if the list is a parameter that is only ever read.
    /// Holding any other list would keep its next writer from changing it in place.
    fn list_and_index(&self, item: Port) -> Option<[Port; 2]> {
        let node = &self.graph.nodes[item.node];
        let (GET_ITEM, &[list, index, _]) = (node.label(), &node.inputs[..]) else {
            return None;
        };
        (self.graph.nodes[list.node].op == Node::PARAMETER && !self.readers[list.node].may_change)
            .then_some([list, index])
    }

    fn chain(&self, mut current: NodeId, product: &FusedContraction) -> Chain {
        let (mut chain, mut rank, mut reshaped) = (Chain::default(), product.rank, false);
        while let Some((id, operand)) = self.readers[current].sole(self.graph, current) {
            let node = &self.graph.nodes[id];
            let input = Port::first(std::mem::replace(&mut current, id));
            if let Some(new_rank) =
                self.rank_after_reshape(node, rank, product.channels).filter(|_| operand == 0)
            {
                (rank, reshaped) = (new_rank, true);
                continue;
            }
            let constants: Vec<_> =
                node.inputs.iter().map(|&port| self.graph.constant(port)).collect();
            let affine = chain.fusion.affine.then(
                &Setup::new(node),
                operand,
                &constants,
                product.channels,
                rank,
            );
            // Batch norm's other outputs are not computed, so nothing may read them.
            let reads_first_only = !self.readers[id].beyond_first;
            if let Some(affine) = affine.filter(|_| chain.sum.is_none() && reads_first_only) {
                chain.fusion.affine = affine;
            } else if matches!(node.op.as_str(), "Add" | "AddV2")
                && chain.sum.is_none()
                && !reshaped
            {
                (chain.fusion.residual, chain.sum) = (true, Some((id, node.inputs[1 - operand])));
            } else if node.op == "Cast" {
                // A rounding is followed by more arithmetic, whose fused step takes it at no cost.
                break;
            } else if let Some(activation) = Activation::of(node) {
                chain.fusion.activation = Some(activation);
                chain.absorbed.push((id, input));
                break;
            } else {
                break;
            }
            chain.absorbed.push((id, input));
        }
        chain
    }

    /// The least rank of the node's result, if the node only reshapes its input and keeps the last
    /// axis.
    fn rank_after_reshape(&self, node: &Node, rank: usize, channels: usize) -> Option<usize> {
        match (node.op.as_str(), &node.inputs[..]) {
            ("Squeeze", _) if channels > 1 => {
                let axes: Vec<i64> = node.attrs.get("squeeze_dims").ok()?;
                Some(if axes.is_empty() { 1 } else { rank.saturating_sub(axes.len()).max(1) })
            }
            ("Reshape", &[_, shape]) => {
                let maker = &self.graph.nodes[shape.node];
                let (last_part, rank) = match (maker.label(), &maker.inputs[..]) {
                    ("Pack", [.., last]) => (*last, maker.inputs.len()),
                    ("ConcatV2", [.., last, _axis]) => (*last, 1),
                    _ => (shape, self.graph.constant(shape)?.len()),
                };
                (self.graph.constant(last_part)?.integers().ok()?.last()
                    == Some(&(channels as i64)))
                .then_some(rank)
            }
            _ => None,
        }
    }
}
