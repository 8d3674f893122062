//! Fuses the ops around a matrix multiplication or convolution into its kernel.

use std::collections::HashMap;

use crate::error::Result;
use crate::graph::{Graph, Node, NodeId, Port, RowRule};
use crate::kernels::{Activation, Context, FusedContraction, Fusion, Kernel, Setup};
use crate::tensor::Tensor;

const GET_ITEM: &str = "TensorListGetItem";

/// Takes a kernel's final weights, and returns the shared copy to keep.
type Adopt<'a> = dyn FnMut(Tensor) -> Result<Tensor> + 'a;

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
    /// The constant that the kernel has packed, and the bytes that the packed form takes.
    pub weights: (NodeId, usize),
}

/// Rewrites `graph` and returns the kernels of its fused nodes, which get labels such as
/// `Conv2D+BiasAdd+Relu`. The graph must have no `Identity`, and gets none.
pub fn fuse(cx: &Context, graph: &mut Graph, adopt: &mut Adopt) -> Result<HashMap<NodeId, Fused>> {
    let mut fuser = Fuser { readers: readers(graph), graph, kernels: HashMap::new() };
    // Where two contractions meet in a sum, the later one takes the sum, so it goes first.
    for id in (0..fuser.graph.nodes.len()).rev() {
        fuser.fuse_contraction(cx, id, adopt)?;
    }
    let kernels = fuser.kernels;
    bypass_identities(graph);
    Ok(kernels)
}

fn remove(graph: &mut Graph, id: NodeId) -> Node {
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
struct Readers {
    count: usize,
    last: Option<NodeId>,
    /// Whether any reader takes an output other than the first.
    beyond_first: bool,
    /// Whether any reader does more than get an item of the node's list.
    may_change: bool,
}

fn readers(graph: &Graph) -> Vec<Readers> {
    let mut readers = vec![Readers::default(); graph.nodes.len()];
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
        let Some(weights) = self.graph.constant(source).cloned() else { return Ok(()) };
        let Some(mut product) = FusedContraction::parse(&Setup::new(node), &weights) else {
            return Ok(());
        };
        let chain =
            if product.has_channels_last() { self.chain(id, &product) } else { Chain::default() };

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
        self.readers[source.node].count -= 1;
        if self.readers[source.node].count == 0 {
            remove(self.graph, source.node);
        }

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
                weights: (source.node, kept),
            },
        );
        self.graph.nodes[home] = node;
        Ok(())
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

    /// The one node that reads `id`, and the input through which it reads.
    fn sole_reader(&self, id: NodeId) -> Option<(NodeId, usize)> {
        let reader = self.readers[id].last.filter(|reader| {
            self.readers[id].count == 1 && self.graph.nodes[*reader].label.is_none()
        })?;
        Some((
            reader,
            self.graph.nodes[reader].inputs.iter().position(|&port| port == Port::first(id))?,
        ))
    }

    fn chain(&self, mut current: NodeId, product: &FusedContraction) -> Chain {
        let (mut chain, mut rank, mut reshaped) = (Chain::default(), product.rank, false);
        while let Some((id, operand)) = self.sole_reader(current) {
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
