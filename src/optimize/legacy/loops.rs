//! Each frame, from its `Enter`s to its `Exit`s, becomes one `While`.

use std::cell::Cell;
use std::collections::HashMap;
use std::collections::hash_map::Entry;

use super::frames::{CopyUnit, Frames, LoopFrame, OUTERMOST};
use super::{BACK_EDGE, branches};
use crate::error::{Result, bail, ensure, error};
use crate::graph::{Graph, Node, NodeId, Port};
use crate::kernels::Registry;

struct Loops<'a> {
    ops: &'a Registry,
    old: &'a Graph,
    frames: Frames<'a>,
    /// Bounds the copying. Nodes that both a condition and its body need are copied twice, at every
    /// depth.
    copies_left: Cell<usize>,
}

/// One graph while it is built, and where the old nodes are in it.
#[derive(Default)]
struct NewGraph {
    graph: Graph,
    /// Each unit's new node, or `None` while the unit's inputs are being copied.
    units: HashMap<CopyUnit, Option<NodeId>>,
}

pub fn into_flows(ops: &Registry, old: &Graph) -> Result<Graph> {
    let copies_left = Cell::new(16 * old.nodes.len());
    let loops = Loops { ops, old, frames: Frames::find(old)?, copies_left };
    let mut copy = NewGraph::default();
    for &id in &old.parameters {
        copy.units
            .insert(CopyUnit::Node(id), Some(copy.graph.add_parameter(&old.nodes[id].name).node));
    }
    for &id in old.targets.iter().chain(old.results.iter().map(|port| &port.node)) {
        ensure!(
            loops.frames.frame_of[id] == OUTERMOST,
            "{} is inside a loop, so it cannot be fetched",
            old.nodes[id].describe()
        );
    }
    for &id in &old.targets {
        let target = loops.copy(&mut copy, loops.frames.unit(id))?;
        copy.graph.targets.push(target);
    }
    loops.finish(copy, &old.results, loops.frames.list[OUTERMOST].effects.iter())
}

impl Loops<'_> {
    /// Returns where a value is in a new graph that has the value's unit.
    fn port(&self, copy: &NewGraph, port: Port) -> Result<Port> {
        let (node, unit) = (&self.old.nodes[port.node], self.frames.unit(port.node));
        let index = match unit {
            CopyUnit::Frame(frame) => {
                let enter = self
                    .frames
                    .exited(node)
                    .and_then(|enter| self.frames.list[frame].enters.binary_search(&enter).ok());
                enter.expect("an Exit was checked to have its Enter")
            }
            _ if self.frames.is_loop_switch(node) || node.attrs.raw(BACK_EDGE).is_some() => {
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
    fn copy(&self, copy: &mut NewGraph, root: CopyUnit) -> Result<NodeId> {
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
                let (inputs, after) = self.frames.edges(unit);
                let sources = inputs.iter().map(|port| port.node).chain(after);
                stack.extend(sources.rev().map(|id| (self.frames.unit(id), false)));
            }
        }
        Ok(copy.units[&root].expect("the root is copied last"))
    }

    fn copied(&self, copy: &NewGraph, unit: CopyUnit) -> Result<Node> {
        let mut node = match unit {
            CopyUnit::Frame(frame) => self.flow(&self.frames.list[frame])?,
            CopyUnit::Node(id) => match &self.old.nodes[id] {
                node if matches!(node.op.as_str(), "LoopCond" | "NextIteration")
                    || self.frames.is_loop_switch(node) =>
                {
                    Node::new(&node.name, "Identity", &[])
                }
                node => node.clone(),
            },
        };
        let (inputs, after) = self.frames.edges(unit);
        node.inputs =
            inputs.into_iter().map(|port| self.port(copy, port)).collect::<Result<_>>()?;
        let wait = |id: NodeId| {
            copy.units[&self.frames.unit(id)]
                .ok_or_else(|| error!(InvalidArgument, "{} depends on itself", node.describe()))
        };
        node.after = after.into_iter().map(wait).collect::<Result<_>>()?;
        Ok(node)
    }

    /// Returns the `While` for a frame, without its inputs.
    fn flow(&self, frame: &LoopFrame) -> Result<Node> {
        let first = &self.old.nodes[frame.enters[0]];
        let name: &str = first.attrs.get("frame_name")?;
        let Some(predicate) = frame.condition else {
            bail!(InvalidArgument, "loop {name:?} has no LoopCond")
        };
        let next = frame.enters.iter().map(|&enter| self.frames.next_value(frame, name, enter));
        let next = next.collect::<Result<Vec<_>>>()?;
        let is_in_body = |unit: &&CopyUnit| self.frames.is_in_body(**unit);
        let condition = self.finish(
            self.begin(frame),
            &[Port::first(predicate)],
            frame.effects.iter().filter(|unit| !is_in_body(unit)),
        )?;
        let mut body = self.begin(frame);
        for port in &next {
            self.copy(&mut body, self.frames.unit(port.node))?;
        }
        for &unit in body.units.keys().filter(|unit| !is_in_body(unit)) {
            let CopyUnit::Node(id) = unit else { continue };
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

    /// Begins a graph whose parameters stand for the frame's `Enter`s and `Merge`s.
    fn begin(&self, frame: &LoopFrame) -> NewGraph {
        let mut copy = NewGraph::default();
        for enter in &frame.enters {
            let parameter = Some(copy.graph.add_parameter("").node);
            copy.units.extend(
                [enter]
                    .into_iter()
                    .chain(frame.merges.get(enter))
                    .map(|&id| (CopyUnit::Node(id), parameter)),
            );
        }
        copy
    }

    fn finish<'u>(
        &self,
        mut copy: NewGraph,
        results: &[Port],
        effects: impl Iterator<Item = &'u CopyUnit>,
    ) -> Result<Graph> {
        for &port in results {
            self.copy(&mut copy, self.frames.unit(port.node))?;
            let result = self.port(&copy, port)?;
            copy.graph.results.push(result);
        }
        for &unit in effects {
            self.copy(&mut copy, unit)?;
        }
        branches::into_flows(copy.graph)
    }
}
