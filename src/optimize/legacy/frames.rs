//! Finds the frames of TF1's loops, and which nodes are in each.
//!
//! A loop variable is `Enter -> Merge -> Switch`, whose first output goes to an `Exit` and whose
//! second goes through the body and a `NextIteration` back to the `Merge`.

use std::collections::HashMap;

use super::BACK_EDGE;
use crate::error::{Result, ensure, error};
use crate::graph::{Graph, Node, NodeId, Port};

const MAX_DEPTH: usize = 64;

pub const OUTERMOST: usize = 0;

#[derive(Default)]
pub struct LoopFrame {
    parent: usize,
    depth: usize,
    /// The `Enter`s, in the order of the `While`'s inputs.
    pub enters: Vec<NodeId>,
    /// For each `Enter` of a value that changes, its `Merge`.
    pub merges: HashMap<NodeId, NodeId>,
    pub condition: Option<NodeId>,
    /// The frame's own nodes and inner frames that must run.
    pub effects: Vec<CopyUnit>,
}

/// A node or a whole loop, either of which is copied as one node.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum CopyUnit {
    Node(NodeId),
    Frame(usize),
}

pub struct Frames<'a> {
    graph: &'a Graph,
    pub list: Vec<LoopFrame>,
    /// The frame that each node's outputs are in.
    pub frame_of: Vec<usize>,
    /// Whether each node waits for its loop's condition to hold.
    in_body: Vec<bool>,
    by_name: HashMap<(usize, &'a str), usize>,
    next_iterations: HashMap<&'a str, NodeId>,
}

impl<'a> Frames<'a> {
    pub fn find(graph: &'a Graph) -> Result<Self> {
        let (frame_of, in_body, by_name, next_iterations) = Default::default();
        let list = vec![LoopFrame::default()];
        let mut frames = Self { graph, list, frame_of, in_body, by_name, next_iterations };
        for (id, node) in graph.nodes.iter().enumerate() {
            frames.classify(id, node).map_err(|error| error.within(node.describe()))?;
        }
        Ok(frames)
    }

    fn classify(&mut self, id: NodeId, node: &'a Node) -> Result<()> {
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
            "Enter" => (frame, in_body) = (self.enter(frame, id, node)?, false),
            "Merge" if node.attrs.raw(BACK_EDGE).is_some() => {
                let is_entered = matches!(node.inputs[..], [enter] if self.graph.nodes[enter.node].op == "Enter");
                ensure!(is_entered, Unimplemented, "a loop's Merge must take an Enter");
                let is_first = self.list[frame].merges.insert(node.inputs[0].node, id).is_none();
                ensure!(is_first, Unimplemented, "another Merge takes the same Enter");
            }
            "LoopCond" => ensure!(
                self.list[frame].condition.replace(id).is_none(),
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
                (frame, in_body) =
                    (self.list[frame].parent, self.is_in_body(CopyUnit::Frame(frame)));
            }
            _ => {}
        }
        self.frame_of.push(frame);
        self.in_body.push(in_body);
        if node.has_effects {
            self.add_effect(frame, id);
        }
        Ok(())
    }

    /// Returns the frame inside `parent` that an `Enter` leads to.
    fn enter(&mut self, parent: usize, id: NodeId, node: &'a Node) -> Result<usize> {
        let depth = self.list[parent].depth + 1;
        ensure!(depth <= MAX_DEPTH, Unimplemented, "loops are nested more than {MAX_DEPTH} deep");
        let frame =
            *self.by_name.entry((parent, node.attrs.get("frame_name")?)).or_insert_with(|| {
                self.list.push(LoopFrame { parent, depth, ..LoopFrame::default() });
                self.list.len() - 1
            });
        self.list[frame].enters.push(id);
        Ok(frame)
    }

    /// A frame with an effect is itself an effect of the frame around it.
    fn add_effect(&mut self, mut frame: usize, id: NodeId) {
        self.list[frame].effects.push(CopyUnit::Node(id));
        while frame != OUTERMOST && self.list[frame].effects.len() == 1 {
            let parent = self.list[frame].parent;
            self.list[parent].effects.push(CopyUnit::Frame(frame));
            frame = parent;
        }
    }

    /// Whether the unit waits for the condition of the loop around it to hold.
    pub fn is_in_body(&self, unit: CopyUnit) -> bool {
        match unit {
            CopyUnit::Node(id) => self.in_body[id],
            CopyUnit::Frame(inner) => {
                let mut sources = self.list[inner]
                    .enters
                    .iter()
                    .flat_map(|&enter| self.graph.nodes[enter].sources());
                sources.any(|&source| self.in_body[source])
            }
        }
    }

    /// Returns the next iteration's value of the loop variable that `enter` brings into the loop
    /// `name`.
    pub fn next_value(&self, frame: &LoopFrame, name: &str, enter: NodeId) -> Result<Port> {
        let Some(&merge) = frame.merges.get(&enter) else {
            let node = &self.graph.nodes[enter];
            let is_constant = node.attrs.get("is_constant").unwrap_or(false);
            ensure!(
                is_constant,
                Unimplemented,
                "{} is neither constant nor merged",
                node.describe()
            );
            return Ok(Port::first(enter));
        };
        let next = self.next_iterations.get(self.graph.nodes[merge].attrs.get::<&str>(BACK_EDGE)?);
        let next = next.filter(|&&next| self.frame_of[next] == self.frame_of[merge]);
        next.map(|&next| Port::first(next)).ok_or_else(|| {
            error!(InvalidArgument, "loop {name:?} has a NextIteration of another loop")
        })
    }

    pub fn is_loop_switch(&self, node: &Node) -> bool {
        node.op == "Switch" && self.graph.nodes[node.inputs[1].node].op == "LoopCond"
    }

    /// Returns the `Enter` of the variable that an `Exit` gives.
    pub fn exited(&self, exit: &Node) -> Option<NodeId> {
        let switch = &self.graph.nodes[exit.inputs[0].node];
        let is_sound = self.is_loop_switch(switch) && exit.inputs[0].index == 0;
        let merge = is_sound.then(|| &self.graph.nodes[switch.inputs[0].node])?;
        merge.attrs.raw(BACK_EDGE).map(|_| merge.inputs[0].node)
    }

    /// Returns what stands for a node in the frame that its outputs are in.
    pub fn unit(&self, id: NodeId) -> CopyUnit {
        match &self.graph.nodes[id] {
            node if node.op == "Exit" => CopyUnit::Frame(self.frame_of[node.inputs[0].node]),
            _ => CopyUnit::Node(id),
        }
    }

    /// Returns what a unit reads, and what it waits for.
    pub fn edges(&self, unit: CopyUnit) -> (Vec<Port>, Vec<NodeId>) {
        match unit {
            CopyUnit::Node(id) => {
                let node = &self.graph.nodes[id];
                let count = if self.is_loop_switch(node) { 1 } else { node.inputs.len() };
                (node.inputs[..count].to_vec(), node.after.clone())
            }
            CopyUnit::Frame(frame) => {
                let enters = self.list[frame].enters.iter().map(|&enter| &self.graph.nodes[enter]);
                let inputs = enters.clone().map(|enter| enter.inputs[0]).collect();
                (inputs, enters.flat_map(|enter| enter.after.clone()).collect())
            }
        }
    }
}
