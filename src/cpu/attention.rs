//! Finds attention, and other products of two computed values, with the transposes around them.

use std::collections::HashMap;

use super::rewrite::{Fused, Readers, remove};
use crate::error::Result;
use crate::graph::{Graph, Node, NodeId, Port};
use crate::kernels::{
    Activation, Args, Attention, Axes, BatchedProduct, Binary, Context, Kernel, MatMul, Registry,
    ScoreStep, Setup, kernel,
};
use crate::tensor::{DType, Tensor};

/// The most ops between the two products.
const MAX_STEPS: usize = 16;

/// Replaces each group of nodes by one node, in the place of the group's last. The graph must have no
/// `Identity`.
pub fn fuse_products(ops: &Registry, graph: &mut Graph) -> HashMap<NodeId, Fused> {
    let (readers, mut found) = (Readers::of(graph), HashMap::new());
    for id in 0..graph.nodes.len() {
        let group = || Group { graph, readers: &readers, members: Vec::new(), inputs: Vec::new() };
        let Some((group, quick)) = group().attention(id).or_else(|| group().product(id)) else {
            continue;
        };
        let Group { mut members, inputs, .. } = group;
        members.sort_unstable();
        let Ok(one_by_one) = OneByOne::new(ops, graph, &members, &inputs) else { continue };
        let run = move |args: &mut Args, cx: &Context| {
            quick(cx, args).unwrap_or_else(|| one_by_one.run(cx, args))
        };
        let Ok(kernel) = kernel(run) else { continue };

        let (home, mut ops) = (members[members.len() - 1], Vec::<String>::new());
        let mut node = Node { inputs: inputs.into(), ..graph.nodes[id].clone() };
        for op in members.iter().map(|&member| remove(graph, member).op) {
            ops.extend((op != "Transpose").then_some(op));
        }
        node.set_label(ops.join("+"));
        graph.nodes[home] = node;
        members.retain(|&member| member != id);
        let (is_convolution, keeps_rows_apart, weights) = Default::default();
        let (product, absorbed) = (id, members);
        found.insert(
            home,
            Fused { kernel, product, is_convolution, keeps_rows_apart, absorbed, weights },
        );
    }
    found
}

/// A kernel that may decline its inputs.
type Quick = Box<dyn Fn(&Context, &Args) -> Option<Result<Tensor>> + Send + Sync>;

/// Nodes that become one. Only the last is read by any other node.
struct Group<'a> {
    graph: &'a Graph,
    readers: &'a [Readers],
    members: Vec<NodeId>,
    inputs: Vec<Port>,
}

impl Group<'_> {
    fn product(mut self, id: NodeId) -> Option<(Self, Quick)> {
        let node = &self.graph.nodes[id];
        let (mut product, [left, right]) = self.parse(node, None)?;
        (product.left, product.right) =
            (self.read(left, product.left), self.read(right, product.right));
        product.result = self.end(id, product.result);
        let is_new = self.members.len() > 1 || node.op == "Einsum";
        is_new.then(|| {
            (
                self,
                Box::new(move |cx: &Context, args: &Args| product.apply(cx, &args[0], &args[1]))
                    as _,
            )
        })
    }

    fn attention(mut self, first: NodeId) -> Option<(Self, Quick)> {
        let (mut scores, [queries, keys]) = self.parse(&self.graph.nodes[first], None)?;
        (scores.left, scores.right) =
            (self.read(queries, scores.left), self.read(keys, scores.right));
        // The values' place is kept until they are found.
        self.inputs.push(keys);
        let (mut current, mut steps) = (first, Vec::new());
        let (second, (mut mix, [_, values])) = loop {
            self.members.push(current);
            let (id, operand) = self.readers[current].sole(self.graph, current)?;
            let node = &self.graph.nodes[id];
            if let Some(mix) = self.parse(node, Some(operand)) {
                break (id, mix);
            }
            steps.push(self.step(node, operand).filter(|_| steps.len() < MAX_STEPS)?);
            current = id;
        };
        mix.right = self.read(values, mix.right);
        self.inputs.swap_remove(2);
        mix.result = self.end(second, mix.result);
        let has_softmax = steps.iter().any(|step| matches!(step, ScoreStep::Softmax));
        let fits = has_softmax && is_natural(&scores.result) && is_natural(&mix.left);
        let attention = Attention { scores, steps, mix };
        fits.then(|| {
            (self, Box::new(move |cx: &Context, args: &Args| attention.apply(cx, args)) as _)
        })
    }

    /// Reads a product of `f32` and its two operands. `left` chooses the input that gives the rows.
    fn parse(&self, node: &Node, left: Option<usize>) -> Option<(BatchedProduct, [Port; 2])> {
        let &[a, b] = &node.inputs[..] else { return None };
        let is_constant = |port: Port| {
            let maker = &self.graph.nodes[port.node];
            maker.value().is_some() || maker.is_narrow_weights()
        };
        let dtypes = ["T", "Ta", "Tb", "Tout"].map(|name| node.attrs.get::<DType>(name).ok());
        let is_float = dtypes.iter().flatten().all(|&dtype| dtype == DType::F32);
        if node.label.is_some() || !is_float || is_constant(b) {
            return None;
        }
        if node.op == "Einsum" {
            let (product, is_swapped) = parse_equation(node.attrs.get("equation").ok()?, left)?;
            return Some((product, if is_swapped { [b, a] } else { [a, b] }));
        }
        let matmul =
            MatMul::implements(&node.op).then(|| MatMul::parse(&Setup::new(node)).ok())??;
        (matmul.batched && left != Some(1)).then(|| (matmul.as_batched(), [a, b]))
    }

    fn step(&mut self, node: &Node, operand: usize) -> Option<ScoreStep> {
        node.attrs.get("T").ok().filter(|dtype: &DType| *dtype == DType::F32)?;
        let graph = self.graph;
        let mut input = |index: usize| {
            self.inputs.push(node.inputs[index]);
            self.inputs.len() - 1
        };
        Some(match (node.op.as_str(), &node.inputs[..], operand) {
            ("Softmax", [_], _) => ScoreStep::Softmax,
            ("SelectV2", [_, _, _], 1 | 2) => {
                let (condition, other) = (input(0), input(3 - operand));
                ScoreStep::Select { condition, other, replaces_if: operand == 2 }
            }
            (_, [_], _) => ScoreStep::Unary(Activation::of(node)?),
            (op, &[_, right], _) => {
                let op = Binary::named(op, graph.constant(right))?.float_loop()?;
                ScoreStep::Binary { op, other: input(1 - operand), is_other_first: operand == 1 }
            }
            _ => return None,
        })
    }

    /// Adds an input, and takes in the transposes that only it needs. Returns the input's axes.
    fn read(&mut self, mut port: Port, mut axes: Axes) -> Axes {
        while self.readers[port.node].count == 1
            && let Some(before) =
                self.permutation(port.node).and_then(|it| axes.before_transpose(&it))
        {
            self.members.push(port.node);
            (port, axes) = (self.graph.nodes[port.node].inputs[0], before);
        }
        self.inputs.push(port);
        axes
    }

    /// Adds the last product, and a transpose of its result. Returns the axes of the group's result.
    fn end(&mut self, id: NodeId, axes: Axes) -> Axes {
        self.members.push(id);
        let transposed = self.readers[id].sole(self.graph, id).and_then(|(reader, _)| {
            let order = self.permutation(reader)?;
            let inverse = Vec::from_iter(
                (0..order.len()).flat_map(|axis| order.iter().position(|&it| it == axis)),
            );
            Some((reader, axes.before_transpose(&inverse)?))
        });
        self.members.extend(transposed.as_ref().map(|(reader, _)| reader));
        transposed.map_or(axes, |(_, axes)| axes)
    }

    fn permutation(&self, id: NodeId) -> Option<Vec<usize>> {
        let node = &self.graph.nodes[id];
        let order = self.graph.constant(*node.inputs.get(1).filter(|_| node.runs("Transpose"))?)?;
        let order = Vec::from_iter(order.integers().ok()?.into_iter().map(|axis| axis as usize));
        (0..order.len()).all(|axis| order.contains(&axis)).then_some(order)
    }
}

fn is_natural(axes: &Axes) -> bool {
    match axes {
        Axes::Natural { is_transposed } => !is_transposed,
        Axes::Picked(axes) => axes.iter().enumerate().all(|(at, &axis)| axis == Some(at)),
    }
}

/// Reads an equation that sums over one label, and gives whether its second operand has the rows.
///
/// The rows and the columns are the last labels that only one operand has. The batch labels are in the
/// order of the `left` operand if one is chosen, and otherwise in that of the result.
fn parse_equation(equation: &str, left: Option<usize>) -> Option<(BatchedProduct, bool)> {
    let (inputs, result) = equation.split_once("->")?;
    let (a, b) = inputs.split_once(',')?;
    let is_plain = |labels: &str| {
        labels
            .chars()
            .all(|label| label.is_ascii_alphabetic() && labels.matches(label).count() == 1)
    };
    let is_swapped = left.map_or_else(|| result.ends_with(|it| a.contains(it)), |left| left == 1);
    let (a, b) = if is_swapped { (b, a) } else { (a, b) };
    let leading = if left.is_some() { a } else { result };
    let depth = a.chars().find(|&label| b.contains(label) && !result.contains(label))?;
    let row = leading.chars().rfind(|&label| a.contains(label) && !b.contains(label))?;
    let column = result.chars().rfind(|&label| b.contains(label) && !a.contains(label))?;
    let batch = || leading.chars().filter(|label| ![row, column, depth].contains(label));
    let axes = |labels: &str, last: [char; 2]| {
        let axes = Vec::from_iter(batch().chain(last).map(|label| labels.find(label)));
        let is_complete = axes.iter().flatten().count() == labels.len();
        (is_plain(labels) && is_complete).then(|| Axes::Picked(axes.into()))
    };
    let is_kept =
        batch().chain([row]).all(|it| result.contains(it) && (a.contains(it) || b.contains(it)));
    let (left, right) = (axes(a, [row, depth])?, axes(b, [depth, column])?);
    let result = axes(result, [row, column]).filter(|_| is_kept)?;
    Some((BatchedProduct { left, right, result, broadcasts: false }, is_swapped))
}

/// The members' own kernels, for the inputs that the fused kernel declines.
struct OneByOne(Vec<(Kernel, Vec<Source>, String)>);

enum Source {
    Input(usize),
    Member(usize),
    Constant(Tensor),
}

impl OneByOne {
    fn new(ops: &Registry, graph: &Graph, members: &[NodeId], inputs: &[Port]) -> Result<Self> {
        let source = |&port: &Port| {
            let input = || inputs.iter().position(|&input| input == port).map(Source::Input);
            let member = members.binary_search(&port.node).ok().map(Source::Member);
            let constant = || graph.constant(port).cloned().map(Source::Constant);
            member.or_else(input).or_else(constant).expect("any other input is a permutation")
        };
        let member = |node: &Node| {
            let kernel = ops.find(&node.op)?.build(node, None)?;
            Ok((kernel, node.inputs.iter().map(source).collect(), node.describe()))
        };
        members.iter().map(|&id| member(&graph.nodes[id])).collect::<Result<_>>().map(Self)
    }

    fn run(&self, cx: &Context, args: &Args) -> Result<Tensor> {
        let mut values = Vec::new();
        for (kernel, sources, about) in &self.0 {
            let inputs = sources.iter().map(|source| match source {
                Source::Input(index) => args[*index].clone(),
                Source::Member(index) => std::mem::take(&mut values[*index]),
                Source::Constant(tensor) => tensor.clone(),
            });
            let outputs = cx.call(kernel, inputs.collect()).map_err(|error| error.within(about))?;
            values.extend(outputs);
        }
        Ok(values.pop().expect("a group has members"))
    }
}
