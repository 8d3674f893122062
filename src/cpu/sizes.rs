//! Has a `Reshape` work out its own shape, in place of the steps that slice, gather, multiply and join
//! sizes for it. Those are most of the steps in a loop that generates text.

use std::collections::HashMap;

use super::rewrite::remove;
use crate::error::{Result, ensure, error};
use crate::graph::{Graph, Node, NodeId, Port};
use crate::kernels::{Args, Kernel, kernel, reshape};
use crate::tensor::DType;

/// Bounds the work for one `Reshape`, since a graph can share one value many times over.
const MAX_NODES: usize = 24;

type Sizes = smallvec::SmallVec<[i64; 8]>;

/// A part of a vector of sizes. The inputs that it numbers are the results of `Shape`.
#[derive(Clone)]
enum Term {
    Constant(i64),
    /// One size. A negative index counts from the end.
    Size {
        input: usize,
        index: i64,
    },
    /// The sizes from `begin` up to `end`, which are clamped as a slice's bounds are.
    Span {
        input: usize,
        begin: i64,
        end: i64,
    },
    Product(Vec<Term>),
}

impl Term {
    fn evaluate(&self, args: &Args, sizes: &mut Sizes) -> Result<()> {
        let resolve = |at: i64, shape: &[i32]| if at < 0 { at + shape.len() as i64 } else { at };
        match *self {
            Self::Constant(size) => sizes.push(size),
            Self::Size { input, index } => {
                let (shape, rank) = (args[input].words::<i32>(), args[input].len());
                let size = usize::try_from(resolve(index, shape)).ok().and_then(|at| shape.get(at));
                let missing =
                    || error!(InvalidArgument, "it needs axis {index} of a tensor of rank {rank}");
                sizes.push((*size.ok_or_else(missing)?).into());
            }
            Self::Span { input, begin, end } => {
                let shape = args[input].words::<i32>();
                let [begin, end] = [begin, end].map(|at| resolve(at, shape).max(0) as usize);
                sizes.extend(shape.iter().take(end).skip(begin).map(|&size| i64::from(size)));
            }
            Self::Product(ref factors) => {
                let first = sizes.len();
                factors.iter().try_for_each(|factor| factor.evaluate(args, sizes))?;
                let product = sizes.drain(first..).fold(1, i64::saturating_mul);
                ensure!(i32::try_from(product).is_ok(), "the size {product} does not fit in int32");
                sizes.push(product);
            }
        }
        Ok(())
    }
}

/// Rewrites the graph, and returns the new kernels of its `Reshape` nodes.
pub fn fuse_sizes(graph: &mut Graph) -> HashMap<NodeId, Kernel> {
    let (mut kernels, mut replaced) = (HashMap::new(), vec![false; graph.nodes.len()]);
    for id in 0..graph.nodes.len() {
        let (true, &[x, shape]) = (graph.nodes[id].runs("Reshape"), &graph.nodes[id].inputs[..])
        else {
            continue;
        };
        let mut parser = Parser { graph, inputs: vec![x], nodes: Vec::new() };
        let Some(terms) = parser.vector(shape).filter(|_| !parser.nodes.is_empty()) else {
            continue;
        };
        let Parser { inputs, nodes, .. } = parser;
        nodes.into_iter().for_each(|node| replaced[node] = true);
        graph.nodes[id].inputs = inputs.into();
        let fused = kernel(move |args, _| {
            let mut sizes = Sizes::new();
            terms.iter().try_for_each(|term| term.evaluate(args, &mut sizes))?;
            reshape(args, &sizes)
        });
        kernels.extend(fused.map(|kernel| (id, kernel)));
    }
    let mut is_read = vec![false; graph.nodes.len()];
    graph.results.iter().for_each(|port| is_read[port.node] = true);
    for id in (0..graph.nodes.len()).rev() {
        if replaced[id] && !is_read[id] {
            remove(graph, id);
        }
        graph.nodes[id].inputs.iter().for_each(|port| is_read[port.node] = true);
    }
    kernels
}

struct Parser<'a> {
    graph: &'a Graph,
    inputs: Vec<Port>,
    /// The nodes whose work the terms do.
    nodes: Vec<NodeId>,
}

impl<'a> Parser<'a> {
    fn constant(&self, port: Port, rank: usize) -> Option<Sizes> {
        self.graph.constant(port).filter(|it| it.rank() == rank && it.len() <= 8)?.integers().ok()
    }

    fn enter(&mut self, port: Port) -> Option<&'a Node> {
        self.nodes.push(port.node);
        Some(&self.graph.nodes[port.node])
            .filter(|it| it.label.is_none() && self.nodes.len() <= MAX_NODES)
    }

    /// The input that a port becomes, if it is a `Shape` of `int32`.
    fn shape(&mut self, port: Port) -> Option<usize> {
        let node = &self.graph.nodes[port.node];
        let dtype = node.attrs.optional("out_type").ok()?.unwrap_or(DType::I32);
        (node.runs("Shape") && dtype == DType::I32).then(|| {
            self.inputs.iter().skip(1).position(|&known| known == port).map_or_else(
                || {
                    self.inputs.push(port);
                    self.inputs.len() - 1
                },
                |at| at + 1,
            )
        })
    }

    /// The shape, the bounds and whether the axis is dropped, for a slice of a `Shape` with a step of 1.
    fn slice(&mut self, node: &Node) -> Option<(usize, [i64; 2], bool)> {
        let ("StridedSlice", &[shape, begin, end, step]) = (node.op.as_str(), &node.inputs[..])
        else {
            return None;
        };
        let has = |mask| node.attrs.optional::<i64>(mask).ok().map(|it| it.unwrap_or(0) != 0);
        let only = |port| self.constant(port, 1).filter(|it| it.len() == 1).map(|it| it[0]);
        let (shrinks, is_open) = (has("shrink_axis_mask")?, [has("begin_mask")?, has("end_mask")?]);
        let begin = if is_open[0] && !shrinks { 0 } else { only(begin)? };
        let end = if is_open[1] { i64::MAX } else { only(end)? };
        let is_plain = only(step)? == 1 && !has("ellipsis_mask")? && !has("new_axis_mask")?;
        Some((self.shape(shape).filter(|_| is_plain)?, [begin, end], shrinks))
    }

    fn vector(&mut self, port: Port) -> Option<Vec<Term>> {
        if let Some(sizes) = self.constant(port, 1) {
            return Some(sizes.into_iter().map(Term::Constant).collect());
        }
        if let Some(input) = self.shape(port) {
            return Some(vec![Term::Span { input, begin: 0, end: i64::MAX }]);
        }
        let node = self.enter(port)?;
        let is_zero = |attr| node.attrs.optional::<i64>(attr).is_ok_and(|it| it.unwrap_or(0) == 0);
        match (node.op.as_str(), &node.inputs[..]) {
            ("Pack", parts) if is_zero("axis") => {
                parts.iter().map(|&part| self.scalar(part)).collect()
            }
            ("ConcatV2", [parts @ .., axis])
                if matches!(self.constant(*axis, 0)?[..], [0 | -1]) =>
            {
                Some(
                    parts
                        .iter()
                        .map(|&part| self.vector(part))
                        .collect::<Option<Vec<_>>>()?
                        .concat(),
                )
            }
            ("GatherV2", &[shape, indices, axis]) if is_zero("batch_dims") => {
                let input = self
                    .shape(shape)
                    .filter(|_| self.constant(axis, 0).is_some_and(|it| it[0] == 0))?;
                let size = |index: i64| (index >= 0).then_some(Term::Size { input, index });
                self.constant(indices, 1)?.into_iter().map(size).collect()
            }
            _ => {
                let (input, [begin, end], shrinks) = self.slice(node)?;
                (!shrinks).then(|| vec![Term::Span { input, begin, end }])
            }
        }
    }

    fn scalar(&mut self, port: Port) -> Option<Term> {
        if let Some(size) = self.constant(port, 0) {
            return Some(Term::Constant(size[0]));
        }
        let node = self.enter(port)?;
        match (node.op.as_str(), &node.inputs[..]) {
            ("Mul", &[a, b]) => Some(Term::Product(vec![self.scalar(a)?, self.scalar(b)?])),
            ("Prod", &[sizes, axes]) if !node.attrs.get("keep_dims").unwrap_or(false) => {
                let axes = self.constant(axes, 1).or_else(|| self.constant(axes, 0))?;
                Some(Term::Product(self.vector(sizes).filter(|_| axes[..] == [0])?))
            }
            _ => {
                let (input, [index, _], shrinks) = self.slice(node)?;
                shrinks.then_some(Term::Size { input, index })
            }
        }
    }
}
