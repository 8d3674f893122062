//! Computes the arithmetic of `float16` and `bfloat16` in `f32`, and rounds after each op.
//!
//! The kernels for those dtypes do the same, one op at a time. Spelled out, the ops can be fused and their
//! weights packed like any others, and a value is not stored narrow between two of them.

use std::collections::HashMap;

use crate::error::Result;
use crate::graph::{Attr, Graph, Node, NodeId, Port, encode_dtype};
use crate::kernels::{Activation, Binary, FusedContraction, MatMul};
use crate::tensor::DType;

/// How an op treats values of its dtype `T`.
struct Rule {
    /// The inputs of that dtype.
    inputs: std::ops::Range<usize>,
    /// Whether the results need no rounding.
    is_exact: bool,
    /// Whether the op only moves values, and so is widened only if they are wide already.
    only_moves: bool,
}

fn rule_of(node: &Node) -> Option<Rule> {
    let (op, all) = (node.op.as_str(), 0..node.inputs.len());
    let (inputs, is_exact, only_moves) = match op {
        "Reshape" | "Squeeze" | "ExpandDims" | "Transpose" | "Slice" | "StridedSlice"
        | "SplitV" | "Unpack" | "Pad" => (0..1, true, true),
        "Split" => (1..2, true, true),
        "ConcatV2" => (0..all.end.checked_sub(1)?, true, true),
        "Pack" => (all, true, true),
        "SelectV2" => (1..3, true, true),
        "Relu" | "Relu6" | "Neg" | "Abs" | "Maximum" | "Minimum" => (all, true, false),
        "Max" | "Min" => (0..1, true, false),
        "Sum" | "Mean" | "Softmax" | "MaxPool" | "AvgPool" | "FusedBatchNormV3" => {
            (0..1, false, false)
        }
        "BiasAdd" | "Conv2D" | "DepthwiseConv2dNative" => (all, false, false),
        "Einsum" if is_product(node) => (all, false, false),
        _ if MatMul::implements(op) || Activation::of(node).is_some() => (all, false, false),
        _ => (Binary::named(op, None)?.float_loop().map(|_| all)?, false, false),
    };
    (inputs.end <= node.inputs.len() && !inputs.is_empty()).then_some(Rule {
        inputs,
        is_exact,
        only_moves,
    })
}

fn is_product(node: &Node) -> bool {
    node.inputs.len() == 2
        && (MatMul::implements(&node.op) || matches!(node.op.as_str(), "Einsum" | "Conv2D"))
}

fn half_dtype(node: &Node, attr: &str) -> Option<DType> {
    node.attrs.get(attr).ok().filter(|dtype| matches!(dtype, DType::F16 | DType::BF16))
}

/// Returns, for each node of the new graph, the old node that it serves. `is_builtin` says whether a node
/// runs its op's own kernel.
pub fn widen_halves(graph: &mut Graph, is_builtin: &dyn Fn(&Node) -> bool) -> Result<Vec<NodeId>> {
    let count = graph.nodes.len();
    let mut origins = Vec::from_iter(0..count);
    if !graph.nodes.iter().any(|node| half_dtype(node, "T").is_some()) {
        return Ok(origins);
    }
    let (places, wide, narrow, lost) = Default::default();
    let mut widener = Widener { graph, origins: &mut origins, places, wide, narrow, lost };
    for id in 0..count {
        let is_plain = is_builtin(&widener.graph.nodes[id]);
        if !(is_plain && widener.widen(id)?) {
            let inputs = widener.graph.nodes[id].inputs.clone().into_iter();
            let needs_values = !(is_plain && widener.graph.nodes[id].traits.reads_only_shapes);
            let inputs =
                inputs.map(|port| if needs_values { widener.narrowed(port, id) } else { port });
            widener.graph.nodes[id].inputs = inputs.collect();
        }
    }
    let results = widener.graph.results.clone().into_iter();
    widener.graph.results = results.map(|port| widener.narrowed(port, count)).collect();
    let places = widener.places;
    Ok(graph.insert_last(&places).into_iter().map(|old| origins[old]).collect())
}

struct Widener<'a> {
    graph: &'a mut Graph,
    origins: &'a mut Vec<NodeId>,
    /// For each new node, the old one that it is to come before.
    places: Vec<NodeId>,
    /// The wide form of each value that has one, and the narrow form of those that were cast back.
    wide: HashMap<Port, Port>,
    narrow: HashMap<Port, Port>,
    /// The outputs that have become `f32`, with the dtypes that they had.
    lost: HashMap<Port, DType>,
}

impl Widener<'_> {
    fn add(&mut self, node: Node, origin: NodeId, place: NodeId) -> Port {
        self.origins.push(origin);
        self.places.push(place);
        Port::first(self.graph.add(node))
    }

    fn cast(&self, port: Port, from: DType, to: DType) -> Node {
        let Node { name, function, .. } = &self.graph.nodes[port.node];
        Node { function: function.clone(), ..Node::cast(name, port, from, to) }
    }

    /// Returns whether the node now takes its inputs wide.
    fn widen(&mut self, id: NodeId) -> Result<bool> {
        let (node, result) = (&self.graph.nodes[id], Port::first(id));
        if let ("Cast", &[input], false) =
            (node.op.as_str(), &node.inputs[..], node.is_narrow_weights())
        {
            let is_single = |attr| node.attrs.get(attr).is_ok_and(|dtype| DType::F32 == dtype);
            if let Some(dtype) = half_dtype(node, "DstT").filter(|_| is_single("SrcT")) {
                make_rounding(&mut self.graph.nodes[id], dtype);
                self.wide.insert(result, result);
                self.lost.insert(result, dtype);
                return Ok(true);
            }
            let wide = self.wide.get(&input).filter(|_| is_single("DstT"));
            let Some(&wide) = wide else { return Ok(false) };
            self.graph.nodes[id] = Node::new("", "Identity", &[wide]);
            return Ok(true);
        }
        let Some((dtype, rule)) = half_dtype(node, "T").zip(rule_of(node)) else {
            return Ok(false);
        };
        let is_lost = |port: &Port| self.lost.contains_key(port);
        if rule.only_moves && !node.inputs[rule.inputs.clone()].iter().any(is_lost) {
            return Ok(false);
        }
        let (has_weights, outputs) =
            (is_product(node), if rule.only_moves { node.outputs } else { 1 });
        for index in rule.inputs {
            let is_weights = has_weights && index == FusedContraction::WEIGHTS;
            let wide = self.widened(self.graph.nodes[id].inputs[index], dtype, id, is_weights)?;
            self.graph.nodes[id].inputs[index] = wide;
        }
        self.graph.nodes[id].attrs.set("T", Attr::Type(encode_dtype(DType::F32)));
        for port in (0..outputs).map(|index| Port { node: id, index }) {
            let mut wide = port;
            if !rule.is_exact {
                let mut rounding = self.cast(port, DType::F32, dtype);
                make_rounding(&mut rounding, dtype);
                wide = self.add(rounding, id, id + 1);
            }
            self.wide.insert(port, wide);
            self.lost.insert(port, dtype);
        }
        Ok(true)
    }

    fn widened(
        &mut self,
        port: Port,
        dtype: DType,
        reader: NodeId,
        is_weights: bool,
    ) -> Result<Port> {
        let mut node = self.cast(port, dtype, DType::F32);
        match (self.graph.constant(port), self.wide.get(&port)) {
            (Some(_), _) if is_weights => {
                node.attrs.set(Node::NARROW_WEIGHTS, Attr::Bool(true));
                return Ok(self.add(node, reader, reader));
            }
            (_, Some(&wide)) => return Ok(wide),
            (Some(value), None) => node = Node::constant(&node.name, value.cast(DType::F32)?),
            (None, None) => {}
        }
        let origin = if node.inputs.is_empty() { port.node } else { reader };
        let wide = self.add(node, origin, reader);
        self.wide.insert(port, wide);
        Ok(wide)
    }

    fn narrowed(&mut self, port: Port, reader: NodeId) -> Port {
        let Some(&dtype) = self.lost.get(&port) else { return port };
        if !self.narrow.contains_key(&port) {
            let cast = self.add(self.cast(self.wide[&port], DType::F32, dtype), port.node, reader);
            self.narrow.insert(port, cast);
        }
        self.narrow[&port]
    }
}

/// Turns a `Cast` from `f32` into one that goes there and back.
fn make_rounding(cast: &mut Node, dtype: DType) {
    for (attr, dtype) in [(Node::THROUGH, dtype), ("T", DType::F32), ("DstT", DType::F32)] {
        cast.attrs.set(attr, Attr::Type(encode_dtype(dtype)));
    }
}
