//! The rewrites of TensorFlow's default optimizer that change a result, which models rely on.
//!
//! The rewrites run before variables become constants, since TensorFlow treats the two differently.
//! Where TensorFlow rewrites only a node with one reader, so does this module.

use std::collections::HashSet;

use num_complex::Complex;

use crate::graph::{Attrs, Graph, Node, Port};
use crate::kernels::Registry;
use crate::tensor::{DType, Tensor};

/// How far into a sum the 1 of `log(1 + a + b)` is looked for.
const MAX_SUM_DEPTH: usize = 8;

/// The two groups of rewrites, in the order in which TensorFlow runs them, with constant folding in
/// between.
#[derive(Clone, Copy)]
pub enum RewriteStage {
    /// Division by a constant, and chains of constant terms or factors.
    Constants,
    /// Pairs of functions that have a better form.
    Functions,
}

/// Applies one stage's rewrites, and returns whether any changed the graph. No rewrite crosses
/// devices, or removes or makes a node that has a user's kernel.
pub fn rewrite_arithmetic(
    ops: &Registry,
    graph: &mut Graph,
    stage: RewriteStage,
    has_custom_kernel: &dyn Fn(&Node) -> bool,
) -> bool {
    let mut readers = vec![0; graph.nodes.len()];
    let inputs = graph.nodes.iter().flat_map(|node| &node.inputs);
    inputs.chain(&graph.results).for_each(|port| readers[port.node] += 1);

    // XLA makes the rewrites of the first stage too, but not those of the second.
    let is_fixed = |node: &Node| {
        has_custom_kernel(node) || (node.is_from_xla && matches!(stage, RewriteStage::Functions))
    };
    let mut rewriter = Rewriter { ops, nodes: Vec::new(), is_fixed: &is_fixed };
    let (mut new_ids, mut has_changed) = (Vec::with_capacity(readers.len()), false);
    for (mut node, readers) in std::mem::take(&mut graph.nodes).into_iter().zip(readers) {
        node.sources_mut().for_each(|source| *source = new_ids[*source]);
        for body in &mut node.bodies {
            has_changed |= rewrite_arithmetic(ops, body, stage, has_custom_kernel);
        }
        for rule in stage.rules() {
            has_changed |= rewriter.apply(*rule, &mut node);
        }
        new_ids.push(rewriter.add(node, readers).node);
    }
    graph.nodes = rewriter.nodes.into_iter().map(|entry| entry.node).collect();
    let results = graph.results.iter_mut().map(|port| &mut port.node);
    for id in results.chain(&mut graph.parameters).chain(&mut graph.targets) {
        *id = new_ids[*id];
    }
    graph.prune();
    has_changed
}

/// A rule returns the node that replaces the given one, after adding any other nodes that the
/// replacement needs.
type Rule = fn(&mut Rewriter, &Node) -> Option<Node>;

impl RewriteStage {
    fn rules(self) -> &'static [Rule] {
        match self {
            Self::Constants => &[multiply_by_reciprocal, combine_constants],
            Self::Functions => &[log_softmax, log1p, expm1, root, negate_comparison, reduce_first],
        }
    }
}

struct NodeEntry {
    node: Node,
    readers: usize,
    /// The node's dtype, if the node is a constant or will be folded into one.
    constant: Option<DType>,
}

struct Rewriter<'a> {
    ops: &'a Registry,
    nodes: Vec<NodeEntry>,
    /// Whether no rewrite may remove or make the node.
    is_fixed: &'a dyn Fn(&Node) -> bool,
}

impl Rewriter<'_> {
    fn apply(&mut self, rule: Rule, node: &mut Node) -> bool {
        let before = self.nodes.len();
        let new = rule(self, node).and_then(|new| self.in_place_of(node, new, before));
        if new.is_none() {
            self.nodes.truncate(before);
        }
        new.map(|new| *node = new).is_some()
    }

    /// Gives `new` the control edges of the nodes that it replaces, or returns `None` if it may not
    /// replace them. The nodes from `added` on were made for `new`.
    fn in_place_of(&self, old: &Node, mut new: Node, added: usize) -> Option<Node> {
        let made = || self.nodes[added..].iter().map(|entry| &entry.node).chain([&new]);
        if made().any(self.is_fixed) {
            return None;
        }
        let kept = HashSet::<&Port>::from_iter(made().flat_map(|node| &node.inputs));
        let (mut replaced, mut after) = (vec![old], Vec::new());
        while let Some(node) = replaced.pop() {
            if (self.is_fixed)(node)
                || (node.constraint != old.constraint && node.value().is_none())
            {
                return None;
            }
            after.extend(&node.after);
            let unread = node.inputs.iter().filter(|port| !kept.contains(port));
            replaced.extend(unread.map(|port| &self.nodes[port.node].node));
        }
        after.sort_unstable();
        after.dedup();
        new.after = after;
        Some(new)
    }

    fn add(&mut self, node: Node, readers: usize) -> Port {
        let constant = node.value().map(Tensor::dtype);
        self.nodes.push(NodeEntry { node, readers, constant });
        Port::first(self.nodes.len() - 1)
    }

    /// Adds an op on constants.
    fn add_constant(&mut self, node: Node) -> Port {
        let (dtype, port) = (self.constant(node.inputs[0]), self.add(node, 1));
        self.nodes[port.node].constant = dtype;
        port
    }

    fn constant(&self, port: Port) -> Option<DType> {
        self.nodes[port.node].constant
    }

    fn producer(&self, port: Port) -> &Node {
        &self.nodes[port.node].node
    }

    /// Returns the node that makes a value, if the node has only one reader.
    fn sole_producer(&self, port: Port) -> Option<&Node> {
        (self.nodes[port.node].readers == 1).then(|| self.producer(port))
    }

    /// Returns the number that fills a constant of real or complex floats.
    fn uniform(&self, port: Port) -> Option<f64> {
        let value = self.producer(port).value().filter(|it| is_inexact(it.dtype()))?;
        let (bytes, size) = (value.raw().ok()?, value.dtype().size()?);
        let first = value.view(0, &[]).ok().filter(|_| !bytes.is_empty())?;
        let number = first.cast(DType::Complex128).ok()?.words::<Complex<f64>>()[0];
        (number.im == 0.0 && bytes.chunks(size).all(|it| *it == bytes[..size])).then_some(number.re)
    }

    /// Returns `op(x)`, broadcast as it would have been against the `dropped` constant.
    fn unary_beside(&mut self, like: &Node, op: &str, x: Port, dropped: Port) -> Option<Node> {
        let result = derive(like, op, &[x]);
        let Some(dropped) = self.producer(dropped).value().filter(|it| it.rank() > 0) else {
            return Some(result);
        };
        let zeros =
            Node::constant(&like.name, Tensor::zeros(dropped.dtype(), dropped.shape()).ok()?);
        Some(derive(like, "AddV2", &[self.add(result, 1), self.add(zeros, 1)]))
    }

    /// Returns the sum without a term of ones, and that term.
    fn without_ones(&mut self, sum: Port, depth: usize) -> Option<[Port; 2]> {
        let node = if depth == 0 { self.producer(sum) } else { self.sole_producer(sum)? };
        let ("Add" | "AddV2", &[a, b], ..MAX_SUM_DEPTH) = (&*node.op, &node.inputs[..], depth)
        else {
            return None;
        };
        let like = node.clone();
        [[a, b], [b, a]].into_iter().find_map(|[term, rest]| {
            let is_like_rest = |it: &Node| it.op == "OnesLike" && it.inputs[..] == [rest];
            if self.uniform(term) == Some(1.0) || is_like_rest(self.producer(term)) {
                return Some([rest, term]);
            }
            let [term, ones] = self.without_ones(term, depth + 1)?;
            Some([self.add(derive(&like, "AddV2", &[term, rest]), 1), ones])
        })
    }

    /// Matches an addition, subtraction or multiplication with exactly one constant operand.
    fn as_chain_link(&self, node: &Node) -> Option<ChainLink> {
        let &[left, right] = &node.inputs[..] else { return None };
        let (value, constant, dtype) = match (self.constant(left), self.constant(right)) {
            (None, Some(dtype)) => (left, right, dtype),
            (Some(dtype), None) => (right, left, dtype),
            _ => return None,
        };
        let (is_sum, negated) = match node.op.as_str() {
            "Add" | "AddV2" => (true, None),
            "Sub" => (true, Some(right)),
            "Mul" => (false, None),
            _ => return None,
        };
        let [negates_value, negates_constant] = [value, constant].map(|it| negated == Some(it));
        // Integers are exact in any order, and TensorFlow leaves the 16-bit floats alone.
        matches!(dtype.real(), DType::F32 | DType::F64).then_some(ChainLink {
            value,
            constant,
            is_sum,
            negates_value,
            negates_constant,
        })
    }
}

struct ChainLink {
    value: Port,
    constant: Port,
    is_sum: bool,
    negates_value: bool,
    negates_constant: bool,
}

fn is_inexact(dtype: DType) -> bool {
    dtype.real().is_float()
}

/// Returns a node with the name, the device and the dtype of another.
fn derive(like: &Node, op: &str, inputs: &[Port]) -> Node {
    let mut attrs = Attrs::default();
    like.attrs.raw("T").into_iter().for_each(|dtype| attrs.set("T", dtype.clone()));
    let (function, constraint) = (like.function.clone(), like.constraint.clone());
    let is_from_xla = like.is_from_xla;
    Node { function, constraint, attrs, is_from_xla, ..Node::new(&like.name, op, inputs) }
}

/// `x / c` is `x * (1 / c)`, so that `floor(41 / 41)` is 0.
fn multiply_by_reciprocal(rewriter: &mut Rewriter, node: &Node) -> Option<Node> {
    let ("Div" | "RealDiv" | "Xdivy", &[x, divisor]) = (&*node.op, &node.inputs[..]) else {
        return None;
    };
    rewriter.constant(divisor).filter(|&dtype| is_inexact(dtype))?;
    let factor = rewriter.add_constant(derive(node, "Reciprocal", &[divisor]));
    Some(match node.op.as_str() {
        "Xdivy" => derive(node, "MulNoNan", &[factor, x]),
        _ => derive(node, "Mul", &[x, factor]),
    })
}

/// `(x * a) * b` is `x * (a * b)`, which need not overflow. The same goes for sums.
fn combine_constants(rewriter: &mut Rewriter, node: &Node) -> Option<Node> {
    let outer = rewriter.as_chain_link(node)?;
    let inner = rewriter.as_chain_link(rewriter.sole_producer(outer.value)?)?;
    if inner.is_sum != outer.is_sum {
        return None;
    }
    let mut signed = |constant: Port, is_negated: bool| match is_negated {
        true => rewriter.add_constant(derive(node, "Neg", &[constant])),
        false => constant,
    };
    let constants = [
        signed(inner.constant, inner.negates_constant != outer.negates_value),
        signed(outer.constant, outer.negates_constant),
    ];
    let op = if outer.is_sum { "AddV2" } else { "Mul" };
    let constant = rewriter.add_constant(derive(node, op, &constants));
    let op = if inner.negates_value == outer.negates_value { op } else { "Sub" };
    Some(derive(node, op, &[constant, inner.value]))
}

/// Returns the only input of a node, if the node's op is `op`.
fn operand(node: &Node, op: &str) -> Option<Port> {
    match node.inputs[..] {
        [x] if node.op == op => Some(x),
        _ => None,
    }
}

fn log_softmax(rewriter: &mut Rewriter, node: &Node) -> Option<Node> {
    let logits = operand(rewriter.sole_producer(operand(node, "Log")?)?, "Softmax")?;
    Some(derive(node, "LogSoftmax", &[logits]))
}

fn log1p(rewriter: &mut Rewriter, node: &Node) -> Option<Node> {
    let [x, ones] = rewriter.without_ones(operand(node, "Log")?, 0)?;
    rewriter.unary_beside(node, "Log1p", x, ones)
}

fn expm1(rewriter: &mut Rewriter, node: &Node) -> Option<Node> {
    let ("Sub", &[power, ones]) = (&*node.op, &node.inputs[..]) else { return None };
    let x = operand(rewriter.producer(power), "Exp")?;
    rewriter.uniform(ones).filter(|&number| number == 1.0)?;
    rewriter.unary_beside(node, "Expm1", x, ones)
}

/// Rewrites `pow` by 0.5, -0.5 and -1. The results differ from `pow`'s at minus infinity and minus
/// zero.
fn root(rewriter: &mut Rewriter, node: &Node) -> Option<Node> {
    let ("Pow", &[x, exponent]) = (&*node.op, &node.inputs[..]) else { return None };
    rewriter.constant(exponent).filter(|dtype| dtype.is_float())?;
    let op = match rewriter.uniform(exponent)? {
        0.5 => "Sqrt",
        -0.5 => "Rsqrt",
        -1.0 => "Reciprocal",
        _ => return None,
    };
    rewriter.unary_beside(node, op, x, exponent)
}

/// `!(a < b)` is `a >= b`, which is false for NaN.
fn negate_comparison(rewriter: &mut Rewriter, node: &Node) -> Option<Node> {
    let comparison = rewriter.sole_producer(operand(node, "LogicalNot")?)?;
    let op = match comparison.op.as_str() {
        "Less" => "GreaterEqual",
        "LessEqual" => "Greater",
        "Greater" => "LessEqual",
        "GreaterEqual" => "Less",
        _ => return None,
    };
    Some(Node { attrs: comparison.attrs.clone(), ..derive(node, op, &comparison.inputs) })
}

/// `max(log(x))` is `log(max(x))`, which negative elements do not make NaN, and `argmax(log(x))` is
/// `argmax(x)`.
fn reduce_first(rewriter: &mut Rewriter, node: &Node) -> Option<Node> {
    let (opposite, is_index) = match node.op.as_str() {
        "Max" => (Some("Min"), false),
        "Min" => (Some("Max"), false),
        "ArgMax" => (Some("ArgMin"), true),
        "ArgMin" => (Some("ArgMax"), true),
        "MaxPool" | "MaxPoolV2" | "MaxPool3D" => (None, false),
        _ => return None,
    };
    let (mut functions, mut input) = (Vec::new(), *node.inputs.first()?);
    while let Some(function) = rewriter.sole_producer(input)
        && let (Some(kind), &[x]) =
            (rewriter.ops.get(&function.op)?.traits.monotonic, &function.inputs[..])
        && (kind.is_strict || !is_index)
        && (opposite.is_some() || !kind.reverses)
    {
        functions.push((function, kind));
        input = x;
    }
    // Moving any other function would change no value, and would stop an activation from fusing
    // with its matrix multiplication or convolution.
    functions.truncate(1 + functions.iter().rposition(|(_, kind)| is_index || kind.is_partial)?);
    let is_reversed = functions.iter().filter(|(_, kind)| kind.reverses).count() % 2 == 1;
    let op = if is_reversed { opposite? } else { &node.op };
    let mut result = Node { op: op.to_owned(), ..node.clone() };
    result.inputs[0] = functions.last()?.0.inputs[0];
    let functions = functions.into_iter().rev().filter(|_| !is_index);
    for op in Vec::from_iter(functions.map(|(function, _)| function.op.clone())) {
        result = derive(node, &op, &[rewriter.add(result, 1)]);
    }
    Some(result)
}
