//! Writes nodes, loops and branches. A body may use any value from around it, and gets a parameter
//! for each that it does.

use indexmap::{IndexMap, IndexSet};

use super::copy::Cursor;
use crate::error::{Error, Result, ensure, error};
use crate::graph::{Attr, Flow, Graph, Node, NodeId, Port, encode_dtype};
use crate::kernels::Registry;
use crate::optimize::inline::{MAX_DEPTH, MAX_NODES};
use crate::tensor::{DType, Element, Reservation, Tensor};

/// A tensor in one of the graphs that are being written.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Value {
    /// Frames are numbered in the order in which they are opened.
    pub frame: usize,
    port: Port,
}

#[derive(Default)]
struct Frame {
    number: usize,
    graph: Graph,
    /// The parameter that stands for each value from outside.
    captures: IndexMap<Value, NodeId>,
    last_effect: Option<NodeId>,
    /// The nodes that have read state since the last effect.
    reads: Vec<NodeId>,
}

/// Writes a body, given its position among the node's bodies and its parameters.
type Body<'b, 'a> = dyn FnMut(&mut Writer<'a>, usize, &[Value]) -> Result<Vec<Value>> + 'b;
/// Writes one iteration, and returns whether another follows along with the new values.
pub type Iteration<'b, 'a, T> = dyn FnMut(&mut Writer<'a>, T) -> Result<(Value, T)> + 'b;

pub struct Writer<'a> {
    pub ops: &'a Registry,
    /// The op of a pipeline that the new nodes stand for, and are named after.
    pub origin: Option<&'a Node>,
    pub iterators: Vec<Cursor<'a>>,
    /// How many stages are being written inside one another.
    pub stages: usize,
    frames: Vec<Frame>,
    pub frames_opened: usize,
    nodes: usize,
    reservation: &'a mut Reservation,
    /// The first failure to add a node. It is kept for [`Self::check`], so that adding one cannot fail.
    fault: Option<Error>,
}

impl<'a> Writer<'a> {
    pub fn new(ops: &'a Registry, reservation: &'a mut Reservation) -> Self {
        let (frames, iterators) = (vec![Frame::default()], Vec::new());
        let (origin, fault) = (None, None);
        Self {
            ops,
            origin,
            iterators,
            stages: 0,
            frames,
            frames_opened: 1,
            nodes: 0,
            reservation,
            fault,
        }
    }

    pub fn finish(mut self, results: &[Value]) -> Result<Graph> {
        let mut graph = self.close(results)?.graph;
        parameters_first(&mut graph);
        Ok(graph)
    }

    pub fn check(&self) -> Result<()> {
        ensure!(
            self.nodes <= MAX_NODES,
            ResourceExhausted,
            "the graph has more than {MAX_NODES} nodes once its pipelines are loops"
        );
        self.fault.clone().map_or(Ok(()), Err)
    }

    fn frame(&mut self) -> &mut Frame {
        self.frames.last_mut().expect("the outermost frame is closed last")
    }

    pub fn frame_number(&mut self) -> usize {
        self.frame().number
    }

    pub fn add_target(&mut self, node: NodeId) {
        self.frame().graph.targets.push(node);
    }

    pub fn parameter(&mut self, node: Node) -> Value {
        let frame = self.frame();
        let id = frame.graph.add(node);
        frame.graph.parameters.push(id);
        Value { frame: frame.number, port: Port::first(id) }
    }

    /// The node that gives a value.
    pub fn producer(&self, value: Value) -> Option<&Node> {
        let graph = &self.frames.iter().find(|frame| frame.number == value.frame)?.graph;
        Some(&graph.nodes[graph.source(value.port).node])
    }

    fn port(&mut self, value: Value) -> Port {
        let Frame { number, graph, captures, .. } = self.frame();
        if value.frame == *number {
            return value.port;
        }
        let add = || graph.add(Node::new("", Node::PARAMETER, &[]));
        Port::first(*captures.entry(value).or_insert_with(add))
    }

    /// Adds a node with these inputs. It keeps its order with all others that use state.
    pub fn add(&mut self, mut node: Node, inputs: &[Value]) -> (NodeId, Vec<Value>) {
        node.inputs = inputs.iter().map(|&value| self.port(value)).collect();
        let mut bytes = node.loading_footprint();
        self.nodes += 1;
        for body in &node.bodies {
            body.visit(&mut |_, inner| bytes += inner.loading_footprint());
        }
        self.fault = self.fault.take().or_else(|| self.reservation.grow(bytes).err());
        let uses_state = self.ops.get(&node.op).is_none_or(|op| op.stateful) && !node.is_handle();
        let frame = self.frame();
        let id = frame.graph.nodes.len();
        if node.has_effects {
            node.after.extend(frame.last_effect.replace(id));
            node.after.append(&mut frame.reads);
        } else if uses_state {
            node.after.extend(frame.last_effect);
            frame.reads.push(id);
        }
        let value = |index| Value { frame: frame.number, port: Port { node: id, index } };
        let outputs = (0..node.outputs).map(value).collect();
        (frame.graph.add(node), outputs)
    }

    /// A node that is named after the op that it is a part of.
    pub fn node(&self, op: &str) -> Node {
        let mut node = Node::new(self.origin.map_or("", |origin| &origin.name), op, &[]);
        node.function = self.origin.and_then(|origin| origin.function.clone());
        node.has_effects = self.ops.get(op).is_some_and(|op| op.has_effects);
        self.ops.resolve(&mut node);
        node
    }

    pub fn op(&mut self, op: &str, inputs: &[Value]) -> Value {
        self.add(self.node(op), inputs).1[0]
    }

    /// Adds an op that has one attribute, a dtype.
    pub fn typed(&mut self, op: &str, (name, dtype): (&str, DType), inputs: &[Value]) -> Value {
        let mut node = self.node(op);
        node.attrs.set(name, Attr::Type(encode_dtype(dtype)));
        self.add(node, inputs).1[0]
    }

    pub fn list_op(&mut self, op: &str, dtype: DType, inputs: &[Value]) -> Value {
        self.typed(op, ("element_dtype", dtype), inputs)
    }

    /// Adds an op that has no outputs.
    pub fn effect(&mut self, op: &str, inputs: &[Value]) {
        self.add(Node { outputs: 0, ..self.node(op) }, inputs);
    }

    pub fn constant(&mut self, value: Tensor) -> Value {
        let mut node = self.node("Const");
        node.attrs.set("value", Attr::Tensor(value));
        self.add(node, &[]).1[0]
    }

    pub fn scalar<T: Element>(&mut self, value: T) -> Value {
        self.constant(Tensor::scalar(value))
    }

    /// Applies an op to a value and an `int64` constant.
    pub fn with(&mut self, op: &str, left: Value, right: i64) -> Value {
        let right = self.scalar(right);
        self.op(op, &[left, right])
    }

    pub fn cast(&mut self, value: Value, from: DType, to: DType) -> Value {
        let mut node = self.node("Cast");
        node.attrs.set("SrcT", Attr::Type(encode_dtype(from)));
        node.attrs.set("DstT", Attr::Type(encode_dtype(to)));
        self.add(node, &[value]).1[0]
    }

    /// The same value, once every check so far has passed.
    pub fn after_effects(&mut self, value: Value) -> Value {
        let after = Vec::from_iter(self.frame().last_effect);
        self.add(Node { after, ..self.node("Identity") }, &[value]).1[0]
    }

    pub fn and(&mut self, left: Value, right: Value) -> Value {
        self.op("LogicalAnd", &[left, right])
    }

    pub fn or(&mut self, left: Value, right: Value) -> Value {
        self.op("LogicalOr", &[left, right])
    }

    pub fn not(&mut self, value: Value) -> Value {
        self.op("LogicalNot", &[value])
    }

    pub fn select(&mut self, condition: Value, then: Value, otherwise: Value) -> Value {
        self.op("SelectV2", &[condition, then, otherwise])
    }

    /// Fails the run unless the condition holds.
    pub fn require(&mut self, condition: Value, message: &str) {
        let message = self.scalar(message.as_bytes().to_vec());
        self.effect("Assert", &[condition, message]);
    }

    fn close(&mut self, results: &[Value]) -> Result<Frame> {
        self.frame().graph.results = results.iter().map(|&value| self.port(value)).collect();
        let frame = self.frames.pop().unwrap_or_default();
        let is_open = |value: &Value| self.frames.iter().any(|frame| frame.number == value.frame);
        ensure!(
            frame.captures.keys().all(is_open),
            Unimplemented,
            "a dataset is used outside the loop or branch that makes it"
        );
        self.check().map(|()| frame)
    }

    /// Adds a loop or a branch with `count` bodies. `inputs` has any selector, then the arguments.
    pub fn flow(
        &mut self,
        mut node: Node,
        inputs: &[Value],
        count: usize,
        body: &mut Body<'_, 'a>,
    ) -> Result<Vec<Value>> {
        ensure!(
            self.frames.len() < MAX_DEPTH,
            Unimplemented,
            "its loops and branches are nested more than {MAX_DEPTH} deep"
        );
        let flow =
            Flow::of(&node.op).ok_or_else(|| error!(Internal, "{} has no bodies", node.op))?;
        let (arguments, mut frames) = (flow.first_argument()..inputs.len(), Vec::new());
        for index in 0..count {
            self.frames.push(Frame { number: self.frames_opened, ..Frame::default() });
            self.frames_opened += 1;
            let parameter = |_| self.parameter(Node::new("", Node::PARAMETER, &[]));
            let parameters = Vec::from_iter(arguments.clone().map(parameter));
            let results = body(self, index, &parameters)?;
            frames.push(self.close(&results)?);
        }
        let counts = Vec::from_iter(frames.iter().map(|frame| frame.graph.results.len()));
        let outputs = if flow == Flow::While { arguments.len() } else { counts[0] };
        let fits = counts.iter().skip(usize::from(flow == Flow::While)).all(|&it| it == outputs);
        ensure!(fits, "{} gives another number of tensors than it declares", node.describe());

        let captures = frames.iter().flat_map(|frame| frame.captures.keys().copied());
        let captures: IndexSet<Value> = captures.collect();
        for (index, Frame { mut graph, captures: own, .. }) in frames.into_iter().enumerate() {
            for value in &captures {
                let unused = || graph.add(Node::new("", Node::PARAMETER, &[]));
                let parameter = own.get(value).copied().unwrap_or_else(unused);
                graph.parameters.push(parameter);
                graph
                    .results
                    .extend(((flow, index) == (Flow::While, 1)).then(|| Port::first(parameter)));
            }
            parameters_first(&mut graph);
            node.bodies.push(graph);
        }
        node.outputs = node.bodies[count - 1].results.len();
        node.has_effects = node.bodies.iter().any(Graph::has_effects);
        let inputs = Vec::from_iter(inputs.iter().copied().chain(captures));
        Ok(self.add(node, &inputs).1[..outputs].to_vec())
    }

    /// Gives what `then` computes if the condition holds, and `otherwise` if not.
    pub fn branch(
        &mut self,
        condition: Value,
        otherwise: &[Value],
        then: &mut dyn FnMut(&mut Self) -> Result<Vec<Value>>,
    ) -> Result<Vec<Value>> {
        self.flow(self.node("If"), &[condition], 2, &mut |writer, index, _| match index {
            0 => then(writer),
            _ => Ok(otherwise.to_vec()),
        })
    }

    /// Loops if `starts` holds, and then for as long as the iteration says.
    pub fn repeat(
        &mut self,
        starts: Value,
        initial: &[Value],
        iteration: &mut Iteration<'_, 'a, Vec<Value>>,
    ) -> Result<Vec<Value>> {
        let inputs = [&[starts], initial].concat();
        let outputs =
            self.flow(self.node("While"), &inputs, 2, &mut |writer, index, parameters| {
                if index == 0 {
                    return Ok(vec![parameters[0]]);
                }
                let (again, values) = iteration(writer, parameters[1..].to_vec())?;
                Ok([vec![again], values].concat())
            })?;
        Ok(outputs[1..].to_vec())
    }
}

fn parameters_first(graph: &mut Graph) {
    let others = (0..graph.nodes.len()).filter(|&id| graph.nodes[id].op != Node::PARAMETER);
    graph.reorder(&Vec::from_iter(graph.parameters.iter().copied().chain(others)));
}
