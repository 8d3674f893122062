//! Each frame, from its `Enter`s to its `Exit`s, becomes one `While`.
//!
//! A loop variable is `Enter -> Merge -> Switch`, whose first output goes to an `Exit` and whose
//! second goes through the body and a `NextIteration` back to the `Merge`.

use std::cell::Cell;
use std::collections::HashMap;
use std::collections::hash_map::Entry;

use super::{BACK_EDGE, branches};
use crate::error::{Result, bail, ensure, error};
use crate::graph::{Graph, Node, NodeId, Port};
use crate::kernels::Registry;

const MAX_DEPTH: usize = 64;
const OUTERMOST: usize = 0;

#[derive(Default)]
struct Frame {
    parent: usize,
    depth: usize,
    /// What the `While` takes, in order.
    enters: Vec<NodeId>,
    /// For each `Enter` of a value that changes, its `Merge`.
    merges: HashMap<NodeId, NodeId>,
    condition: Option<NodeId>,
    /// Its own nodes and inner frames that must run.
    effects: Vec<Unit>,
}

/// What is copied as one node.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Unit {
    Node(NodeId),
    Frame(usize),
}

struct Loops<'a> {
    ops: &'a Registry,
    old: &'a Graph,
    frames: Vec<Frame>,
    /// The frame that each node's outputs are in.
    frame_of: Vec<usize>,
    /// Whether each node waits for its loop's condition to hold.
    in_body: Vec<bool>,
    next_iterations: HashMap<&'a str, NodeId>,
    /// What both a condition and its body need is copied twice, at every depth.
    copies_left: Cell<usize>,
}

/// One graph in the making, and where the old nodes are in it.
#[derive(Default)]
struct Part {
    graph: Graph,
    /// `None` while the unit's inputs are being copied.
    units: HashMap<Unit, Option<NodeId>>,
}

pub fn into_flows(ops: &Registry, old: &Graph) -> Result<Graph> {
    let loops = Loops::find(ops, old)?;
    let mut copy = Part::default();
    for &id in &old.parameters {
        copy.units.insert(Unit::Node(id), Some(copy.graph.add_parameter(&old.nodes[id].name).node));
    }
    for &id in old.targets.iter().chain(old.results.iter().map(|port| &port.node)) {
        ensure!(
            loops.frame_of[id] == OUTERMOST,
            "{} is inside a loop, so it cannot be fetched",
            old.nodes[id].describe()
        );
    }
    for &id in &old.targets {
        let target = loops.copy(&mut copy, loops.unit(id))?;
        copy.graph.targets.push(target);
    }
    loops.finish(copy, &old.results, loops.frames[OUTERMOST].effects.iter())
}

impl<'a> Loops<'a> {
    fn find(ops: &'a Registry, old: &'a Graph) -> Result<Self> {
        let (frame_of, in_body, next_iterations) = Default::default();
        let (frames, copies_left) = (vec![Frame::default()], Cell::new(16 * old.nodes.len()));
        let mut loops = Self { ops, old, frames, frame_of, in_body, next_iterations, copies_left };
        let mut by_name = HashMap::new();
        for (id, node) in old.nodes.iter().enumerate() {
            loops
                .classify(id, node, &mut by_name)
                .map_err(|error| error.within(node.describe()))?;
        }
        Ok(loops)
    }

    fn classify(
        &mut self,
        id: NodeId,
        node: &'a Node,
        by_name: &mut HashMap<(usize, &'a str), usize>,
    ) -> Result<()> {
        let sources = || node.sources().copied();
        let mut frame = sources().next().map_or(OUTERMOST, |source| self.frame_of[source]);
        ensure!(
            sources().all(|source| self.frame_of[source] == frame),
            "its inputs come from different loops"
        );
        let mut in_body = sources().any(|source| self.in_body[source]);
        let arity = if node.op == "Switch" { 2 } else { 1 };
        let is_unary =
            matches!(node.op.as_str(), "Enter" | "Exit" | "Switch" | "LoopCond" | "NextIteration");
        ensure!(
            !is_unary || node.inputs.len() == arity,
            "it cannot take {} inputs",
            node.inputs.len()
        );
        match node.op.as_str() {
            "Enter" => {
                let (parent, depth) = (frame, self.frames[frame].depth + 1);
                ensure!(
                    depth <= MAX_DEPTH,
                    Unimplemented,
                    "loops are nested more than {MAX_DEPTH} deep"
                );
                frame =
                    *by_name.entry((parent, node.attrs.get("frame_name")?)).or_insert_with(|| {
                        self.frames.push(Frame { parent, depth, ..Frame::default() });
                        self.frames.len() - 1
                    });
                self.frames[frame].enters.push(id);
                in_body = false;
            }
            "Merge" if node.attrs.raw(BACK_EDGE).is_some() => {
                let is_entered =
                    matches!(node.inputs[..], [enter] if self.old.nodes[enter.node].op == "Enter");
                ensure!(is_entered, Unimplemented, "a loop's Merge must take an Enter");
                let is_first = self.frames[frame].merges.insert(node.inputs[0].node, id).is_none();
                ensure!(is_first, Unimplemented, "another Merge takes the same Enter");
            }
            "LoopCond" => ensure!(
                self.frames[frame].condition.replace(id).is_none(),
                "its loop has two conditions"
            ),
            "Switch" => in_body |= self.is_loop_switch(node),
            "NextIteration" => drop(self.next_iterations.insert(&node.name, id)),
            "Exit" => {
                ensure!(
                    self.exited(node).is_some(),
                    Unimplemented,
                    "an Exit must take a loop variable from its Switch"
                );
                let Frame { parent, enters, .. } = &self.frames[frame];
                (frame, in_body) = (*parent, enters.iter().any(|&enter| self.follows_body(enter)));
            }
            _ => {}
        }
        self.frame_of.push(frame);
        self.in_body.push(in_body);
        if node.has_effects {
            self.frames[frame].effects.push(Unit::Node(id));
            while frame != OUTERMOST && self.frames[frame].effects.len() == 1 {
                let parent = self.frames[frame].parent;
                self.frames[parent].effects.push(Unit::Frame(frame));
                frame = parent;
            }
        }
        Ok(())
    }

    fn follows_body(&self, enter: NodeId) -> bool {
        self.old.nodes[enter].sources().any(|&source| self.in_body[source])
    }

    fn is_loop_switch(&self, node: &Node) -> bool {
        node.op == "Switch" && self.old.nodes[node.inputs[1].node].op == "LoopCond"
    }

    /// The `Enter` of the variable that an `Exit` gives.
    fn exited(&self, exit: &Node) -> Option<NodeId> {
        let switch = &self.old.nodes[exit.inputs[0].node];
        let is_sound = self.is_loop_switch(switch) && exit.inputs[0].index == 0;
        let merge = is_sound.then(|| &self.old.nodes[switch.inputs[0].node])?;
        merge.attrs.raw(BACK_EDGE).map(|_| merge.inputs[0].node)
    }

    /// What stands for a node in the frame that its outputs are in.
    fn unit(&self, id: NodeId) -> Unit {
        match &self.old.nodes[id] {
            node if node.op == "Exit" => Unit::Frame(self.frame_of[node.inputs[0].node]),
            _ => Unit::Node(id),
        }
    }

    /// Where a value is in a copy that has its unit.
    fn port(&self, copy: &Part, port: Port) -> Result<Port> {
        let (node, unit) = (&self.old.nodes[port.node], self.unit(port.node));
        let index = match unit {
            Unit::Frame(frame) => {
                let enter = self
                    .exited(node)
                    .and_then(|enter| self.frames[frame].enters.binary_search(&enter).ok());
                enter.expect("an Exit was checked to have its Enter")
            }
            _ if self.is_loop_switch(node) || node.attrs.raw(BACK_EDGE).is_some() => {
                ensure!(
                    port.index == usize::from(node.op == "Switch"),
                    Unimplemented,
                    "output {} of {} is not supported",
                    port.index,
                    node.describe()
                );
                0
            }
            _ => port.index,
        };
        let node = copy.units[&unit]
            .ok_or_else(|| error!(InvalidArgument, "{} depends on itself", node.describe()))?;
        Ok(Port { node, index })
    }

    /// Copies a unit and all that it needs, depth first with a stack of its own.
    fn copy(&self, copy: &mut Part, root: Unit) -> Result<NodeId> {
        let mut stack = vec![(root, false)];
        while let Some((unit, inputs_ready)) = stack.pop() {
            if inputs_ready {
                let node = self.copied(copy, unit)?;
                copy.units.insert(unit, Some(copy.graph.add(node)));
            } else if let Entry::Vacant(entry) = copy.units.entry(unit) {
                ensure!(
                    self.copies_left.get() > 0,
                    ResourceExhausted,
                    "its loops' conditions hold too many loops"
                );
                self.copies_left.update(|left| left - 1);
                entry.insert(None);
                stack.push((unit, true));
                let (inputs, after) = self.edges(unit);
                stack.extend(
                    inputs
                        .iter()
                        .map(|port| port.node)
                        .chain(after)
                        .rev()
                        .map(|id| (self.unit(id), false)),
                );
            }
        }
        Ok(copy.units[&root].expect("the root is copied last"))
    }

    fn edges(&self, unit: Unit) -> (Vec<Port>, Vec<NodeId>) {
        match unit {
            Unit::Node(id) => {
                let node = &self.old.nodes[id];
                (
                    node.inputs[..if self.is_loop_switch(node) { 1 } else { node.inputs.len() }]
                        .to_vec(),
                    node.after.clone(),
                )
            }
            Unit::Frame(frame) => {
                let enters =
                    || self.frames[frame].enters.iter().map(|&enter| &self.old.nodes[enter]);
                (
                    enters().map(|enter| enter.inputs[0]).collect(),
                    enters().flat_map(|enter| enter.after.clone()).collect(),
                )
            }
        }
    }

    fn copied(&self, copy: &Part, unit: Unit) -> Result<Node> {
        let mut node = match unit {
            Unit::Frame(frame) => self.flow(&self.frames[frame])?,
            Unit::Node(id) => match &self.old.nodes[id] {
                node if matches!(node.op.as_str(), "LoopCond" | "NextIteration")
                    || self.is_loop_switch(node) =>
                {
                    Node::new(&node.name, "Identity", &[])
                }
                node => node.clone(),
            },
        };
        let (inputs, after) = self.edges(unit);
        node.inputs =
            inputs.into_iter().map(|port| self.port(copy, port)).collect::<Result<_>>()?;
        let wait = |id: NodeId| {
            copy.units[&self.unit(id)]
                .ok_or_else(|| error!(InvalidArgument, "{} depends on itself", node.describe()))
        };
        node.after = after.into_iter().map(wait).collect::<Result<_>>()?;
        Ok(node)
    }

    fn flow(&self, frame: &Frame) -> Result<Node> {
        let first = &self.old.nodes[frame.enters[0]];
        let name: &str = first.attrs.get("frame_name")?;
        let Some(verdict) = frame.condition else {
            bail!(InvalidArgument, "loop {name:?} has no LoopCond")
        };
        let next = |enter: &NodeId| match frame.merges.get(enter) {
            Some(&merge) => {
                let next =
                    self.next_iterations.get(self.old.nodes[merge].attrs.get::<&str>(BACK_EDGE)?);
                let next = next.filter(|&&next| self.frame_of[next] == self.frame_of[merge]);
                next.map(|&next| Port::first(next)).ok_or_else(|| {
                    error!(InvalidArgument, "loop {name:?} has a NextIteration of another loop")
                })
            }
            None => {
                let is_constant = self.old.nodes[*enter].attrs.get("is_constant").unwrap_or(false);
                ensure!(
                    is_constant,
                    Unimplemented,
                    "{} is neither constant nor merged",
                    self.old.nodes[*enter].describe()
                );
                Ok(Port::first(*enter))
            }
        };
        let next = frame.enters.iter().map(next).collect::<Result<Vec<_>>>()?;
        let is_in_body = |unit: &&Unit| match **unit {
            Unit::Node(id) => self.in_body[id],
            Unit::Frame(inner) => {
                self.frames[inner].enters.iter().any(|&enter| self.follows_body(enter))
            }
        };
        let condition = self.finish(
            self.begin(frame),
            &[Port::first(verdict)],
            frame.effects.iter().filter(|unit| !is_in_body(unit)),
        )?;
        let mut body = self.begin(frame);
        for port in &next {
            self.copy(&mut body, self.unit(port.node))?;
        }
        for &unit in body.units.keys().filter(|unit| !is_in_body(unit)) {
            let Unit::Node(id) = unit else { continue };
            let node = &self.old.nodes[id];
            let is_repeatable =
                !node.has_effects && !self.ops.get(&node.op).is_some_and(|op| op.is_random);
            ensure!(
                is_repeatable,
                Unimplemented,
                "the body of loop {name:?} uses {} of its condition",
                node.describe()
            );
        }
        let bodies =
            vec![condition, self.finish(body, &next, frame.effects.iter().filter(is_in_body))?];
        let (outputs, has_effects) = (next.len(), bodies.iter().any(Graph::has_effects));
        Ok(Node {
            outputs,
            has_effects,
            bodies,
            function: first.function.clone(),
            ..Node::new(name, "While", &[])
        })
    }

    /// A graph whose parameters stand for the frame's `Enter`s and `Merge`s.
    fn begin(&self, frame: &Frame) -> Part {
        let mut copy = Part::default();
        for enter in &frame.enters {
            let parameter = Some(copy.graph.add_parameter("").node);
            copy.units.extend(
                [enter]
                    .into_iter()
                    .chain(frame.merges.get(enter))
                    .map(|&id| (Unit::Node(id), parameter)),
            );
        }
        copy
    }

    fn finish<'u>(
        &self,
        mut copy: Part,
        results: &[Port],
        effects: impl Iterator<Item = &'u Unit>,
    ) -> Result<Graph> {
        for &port in results {
            self.copy(&mut copy, self.unit(port.node))?;
            let result = self.port(&copy, port)?;
            copy.graph.results.push(result);
        }
        for &unit in effects {
            self.copy(&mut copy, unit)?;
        }
        branches::into_flows(copy.graph)
    }
}
