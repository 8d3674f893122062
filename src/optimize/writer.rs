//! Writes nodes, loops and branches. A body may use any value from around it, and gets a parameter
//! for each that it does.

use indexmap::{IndexMap, IndexSet};

use super::inline::{MAX_DEPTH, MAX_NODES};
use super::merge::CseTable;
use crate::error::{Error, Result, ensure, error};
use crate::graph::{Flow, Graph, Node, NodeId, Port};
use crate::kernels::Registry;
use crate::tensor::Reservation;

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
    #[cfg_attr(not(feature = "stablehlo"), expect(dead_code))]
    is_loop: bool,
    graph: Graph,
    #[cfg_attr(not(feature = "stablehlo"), expect(dead_code))]
    pure_nodes: CseTable,
    /// The parameter that stands for each value from outside.
    captures: IndexMap<Value, NodeId>,
    last_effect: Option<NodeId>,
    /// The nodes that have read state since the last effect.
    reads: Vec<NodeId>,
}

/// Writes a body, given its position among the node's bodies and its parameters.
type Body<'b, 'a, S> = dyn FnMut(&mut Writer<'a, S>, usize, &[Value]) -> Result<Vec<Value>> + 'b;

pub struct Writer<'a, S> {
    pub ops: &'a Registry,
    /// The node that the new nodes stand for, and are named after.
    pub origin: Option<&'a Node>,
    /// What the pass that is writing keeps track of.
    pub state: S,
    frames: Vec<Frame>,
    pub frames_opened: usize,
    nodes: usize,
    reservation: &'a mut Reservation,
    /// The first failure to add a node. It is kept for [`Self::check`], so that adding one cannot fail.
    fault: Option<Error>,
}

impl Frame {
    fn port(&mut self, value: Value) -> Port {
        if value.frame == self.number {
            return value.port;
        }
        let add = || self.graph.add(Node::new("", Node::PARAMETER, &[]));
        Port::first(*self.captures.entry(value).or_insert_with(add))
    }
}

impl<'a, S> Writer<'a, S> {
    pub fn new(ops: &'a Registry, reservation: &'a mut Reservation, state: S) -> Self {
        let (frames, origin, fault) = (vec![Frame::default()], None, None);
        Self { ops, origin, state, frames, frames_opened: 1, nodes: 0, reservation, fault }
    }

    pub fn finish(mut self, results: &[Value]) -> Result<Graph> {
        let mut graph = self.close(results)?.graph;
        tidy(&mut graph);
        Ok(graph)
    }

    pub fn check(&self) -> Result<()> {
        ensure!(
            self.nodes <= MAX_NODES,
            ResourceExhausted,
            "the graph has more than {MAX_NODES} nodes once its pipelines and JAX modules are written out"
        );
        self.fault.clone().map_or(Ok(()), Err)
    }

    fn frame(&mut self) -> &mut Frame {
        self.frames.last_mut().expect("the outermost frame is closed last")
    }

    pub fn frame_number(&mut self) -> usize {
        self.frame().number
    }

    pub fn last_effect(&mut self) -> Option<NodeId> {
        self.frame().last_effect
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

    /// Adds a node with these inputs. It keeps its order with all others that use state.
    pub fn add(&mut self, mut node: Node, inputs: &[Value]) -> (NodeId, Vec<Value>) {
        node.inputs = inputs.iter().map(|&value| self.frame().port(value)).collect();
        let mut bytes = node.loading_footprint();
        for body in &node.bodies {
            body.visit(&mut |_, inner| bytes += inner.loading_footprint());
        }
        self.count_node(bytes);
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

    fn count_node(&mut self, bytes: u64) {
        self.nodes += 1;
        self.fault = self.fault.take().or_else(|| self.reservation.grow(bytes).err());
    }

    /// A node that is named after the op that it is a part of.
    pub fn node(&self, op: &str) -> Node {
        let mut node = Node::new(self.origin.map_or("", |origin| &origin.name), op, &[]);
        node.function = self.origin.and_then(|origin| origin.function.clone());
        node.has_effects = self.ops.get(op).is_some_and(|op| op.has_effects);
        self.ops.resolve(&mut node);
        node
    }

    fn close(&mut self, results: &[Value]) -> Result<Frame> {
        self.frame().graph.results =
            results.iter().map(|&value| self.frame().port(value)).collect();
        let mut frame = self.frames.pop().unwrap_or_default();
        // A loop would carry a value that only dead nodes read, and so keep it alive.
        let live = frame.graph.live_nodes();
        frame.captures.retain(|_, parameter| live[*parameter]);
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
        body: &mut Body<'_, 'a, S>,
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
            let (number, is_loop) = (self.frames_opened, flow == Flow::While);
            self.frames.push(Frame { number, is_loop, ..Frame::default() });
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
            tidy(&mut graph);
            node.bodies.push(graph);
        }
        node.outputs = node.bodies[count - 1].results.len();
        node.has_effects = node.bodies.iter().any(Graph::has_effects);
        let inputs = Vec::from_iter(inputs.iter().copied().chain(captures));
        Ok(self.add(node, &inputs).1[..outputs].to_vec())
    }
}

#[cfg(feature = "stablehlo")]
impl<S> Writer<'_, S> {
    /// Adds a stateless node, unless an equal one is there already. The node goes outside the loops
    /// that do not change its inputs, but stays inside its branch.
    pub fn add_pure(&mut self, mut node: Node, inputs: &[Value]) -> Vec<Value> {
        let is_barrier =
            |frame: &Frame| !frame.is_loop || inputs.iter().any(|it| it.frame == frame.number);
        let depth = self.frames.iter().rposition(is_barrier).filter(|_| !inputs.is_empty());
        let frame = &mut self.frames[depth.unwrap_or(0)];
        node.inputs = inputs.iter().map(|&value| frame.port(value)).collect();
        let (outputs, bytes, next) =
            (node.outputs, node.loading_footprint(), frame.graph.nodes.len());
        let (node, frame) = (frame.pure_nodes.add(&mut frame.graph, node), frame.number);
        if node == next {
            self.count_node(bytes);
        }
        (0..outputs).map(|index| Value { frame, port: Port { node, index } }).collect()
    }

    /// Whether a loop is being written, and the value comes from outside it.
    pub fn is_loop_invariant(&self, value: Value) -> bool {
        self.frames.last().is_some_and(|frame| frame.is_loop && frame.number != value.frame)
    }
}

impl Value {
    /// Orders values by where they were written.
    #[cfg(feature = "stablehlo")]
    pub fn position(self) -> [usize; 3] {
        [self.frame, self.port.node, self.port.index]
    }
}

/// Drops the dead nodes, and puts the parameters first.
fn tidy(graph: &mut Graph) {
    graph.prune();
    let others = (0..graph.nodes.len()).filter(|&id| graph.nodes[id].op != Node::PARAMETER);
    graph.reorder(&Vec::from_iter(graph.parameters.iter().copied().chain(others)));
}
