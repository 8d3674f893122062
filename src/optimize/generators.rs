//! Moves the state of random ops out of their kernels and into variables, as `tf.random.Generator`
//! keeps it. A call that is replayed from a snapshot then draws the same numbers, on any device.

use uuid::Uuid;

use crate::graph::{Attr, Graph, Node, NodeId, Port, encode_dtype};
use crate::kernels::Registry;
use crate::tensor::{DType, Tensor};

const PREFIX: &str = "_generator/";
/// TensorFlow's number for the Philox algorithm.
const PHILOX: i32 = 1;
/// How many results an op without a seed is taken to draw. No op draws more.
const UNSEEDED_RESULTS: u64 = 1 << 40;

/// Whether a variable is one that this pass has added. Users never see those.
pub fn is_generator(variable: &str) -> bool {
    variable.starts_with(PREFIX)
}

/// Rewrites the random ops that have an equivalent without state, and returns the new variables with
/// their initial values. Their names depend only on the graph and the `scope`.
pub fn use_generator_variables(
    ops: &Registry,
    graph: &mut Graph,
    scope: u64,
    has_custom_kernel: &dyn Fn(&Node) -> bool,
) -> Vec<(String, Tensor)> {
    let mut pass = Pass { ops, scope, has_custom_kernel, variables: Vec::new() };
    pass.rewrite(graph);
    pass.variables
}

struct Pass<'a> {
    ops: &'a Registry,
    scope: u64,
    has_custom_kernel: &'a dyn Fn(&Node) -> bool,
    variables: Vec<(String, Tensor)>,
}

fn seeds(node: &Node) -> Option<[i64; 2]> {
    Some(["seed", "seed2"].map(|name| node.attrs.get(name).unwrap_or(0))).filter(|it| *it != [0; 2])
}

/// An op with a seed is rewritten only if it then gives TensorFlow's very numbers.
fn stateless_op(node: &Node) -> Option<&'static str> {
    match (&*node.op, seeds(node)) {
        ("RandomUniform", _) => Some("StatelessRandomUniformV2"),
        ("RandomUniformInt", _) => Some("StatelessRandomUniformIntV2"),
        ("RandomStandardNormal", _) => Some("StatelessRandomNormalV2"),
        ("TruncatedNormal", _) => Some("StatelessTruncatedNormalV2"),
        ("RandomShuffle", None) => Some("StatelessShuffle"),
        ("Multinomial", None) => Some("StatelessMultinomial"),
        _ => None,
    }
}

impl Pass<'_> {
    fn rewrite(&mut self, graph: &mut Graph) {
        let (count, mut order) = (graph.nodes.len(), Vec::new());
        for id in 0..count {
            let (node, before) = (&mut graph.nodes[id], self.variables.len());
            node.bodies.iter_mut().for_each(|body| self.rewrite(body));
            node.has_effects |= self.variables.len() > before;
            let is_builtin = !node.lacks_kernel && !(self.has_custom_kernel)(node);
            if let Some(op) = stateless_op(node).filter(|_| is_builtin) {
                let first_new = graph.nodes.len();
                self.replace(graph, id, op);
                order.extend(first_new..graph.nodes.len());
            }
            order.push(id);
        }
        if order.len() > count {
            graph.reorder(&order);
        }
    }

    fn replace(&mut self, graph: &mut Graph, id: NodeId, op: &str) {
        let mut node = graph.nodes[id].clone();
        let (name, seeds) =
            (format!("{PREFIX}{:x}/{}", self.scope, self.variables.len()), seeds(&node));
        let fresh = || <[u64; 2]>::from(Uuid::new_v4().as_u64_pair()).map(u64::cast_signed);
        let [key, stream] = seeds.unwrap_or_else(fresh);
        self.variables.push((name.clone(), Tensor::from(vec![0, stream, key])));

        let mut new = NewNodes { ops: self.ops, graph, origin: &node };
        let mut handle = Node::handle(&name);
        handle.attrs.set("dtype", typed(DType::I64));
        let (handle, algorithm) = (new.add(handle), new.constant(Tensor::scalar(PHILOX)));
        let results = match seeds {
            None => new.constant(Tensor::scalar(UNSEEDED_RESULTS)),
            Some(_) => {
                let (shape, axis) =
                    (new.cast(node.inputs[0], DType::I64), new.constant(Tensor::scalar(0)));
                let count = new.op("Prod", &[shape, axis], None);
                new.cast(count, DType::U64)
            }
        };
        let state = new.op("RngReadAndSkip", &[handle, algorithm, results], None);
        let counter = new.slice(state, 0, 2);
        let inputs = if op == "StatelessMultinomial" {
            [&node.inputs[..], &[counter]].concat()
        } else {
            let key = new.slice(state, 2, 1);
            let [key, counter] =
                [key, counter].map(|it| new.op("Bitcast", &[it], Some(("type", DType::U64))));
            [&node.inputs[..1], &[key, counter, algorithm], &node.inputs[1..]].concat()
        };
        graph.nodes[state.node].after.clone_from(&node.after);

        (node.op, node.inputs) = (op.to_owned(), inputs.into());
        node.attrs.remove("seed");
        node.attrs.remove("seed2");
        if op.ends_with("V2") {
            node.attrs.remove("T").into_iter().for_each(|it| node.attrs.set("Tshape", it));
            node.attrs.remove("Tout").into_iter().for_each(|it| node.attrs.set("dtype", it));
        }
        self.ops.resolve(&mut node);
        graph.nodes[id] = node;
    }
}

fn typed(dtype: DType) -> Attr {
    Attr::Type(encode_dtype(dtype))
}

/// Adds nodes that are named after the random op.
struct NewNodes<'a> {
    ops: &'a Registry,
    graph: &'a mut Graph,
    origin: &'a Node,
}

impl NewNodes<'_> {
    fn add(&mut self, mut node: Node) -> Port {
        node.name =
            format!("{}/generator/{}_{}", self.origin.name, node.op, self.graph.nodes.len());
        node.function.clone_from(&self.origin.function);
        node.has_effects = self.ops.get(&node.op).is_some_and(|op| op.has_effects);
        self.ops.resolve(&mut node);
        Port::first(self.graph.add(node))
    }

    fn constant(&mut self, value: Tensor) -> Port {
        self.add(Node::constant("", value))
    }

    fn op(&mut self, op: &str, inputs: &[Port], dtype: Option<(&str, DType)>) -> Port {
        let mut node = Node::new("", op, inputs);
        dtype.into_iter().for_each(|(attr, dtype)| node.attrs.set(attr, typed(dtype)));
        self.add(node)
    }

    fn cast(&mut self, value: Port, dtype: DType) -> Port {
        self.op("Cast", &[value], Some(("DstT", dtype)))
    }

    fn slice(&mut self, vector: Port, start: i32, len: i32) -> Port {
        let [start, len] = [start, len].map(|it| self.constant(Tensor::from(vec![it])));
        self.op("Slice", &[vector, start, len], None)
    }
}
