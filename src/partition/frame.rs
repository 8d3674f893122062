//! Cuts one graph: the function itself, or a body of a loop, branch or call that is split.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use smallvec::SmallVec;

use super::{Part, Segment, Step, flow};
use crate::graph::{Graph, Node, NodeId, Port};
use crate::kernels::Operand;
use crate::place::Spot;
use crate::tensor::Tensor;

/// For each device that has a value, its slot there.
pub type Slots = BTreeMap<usize, usize>;
pub type Devices = BTreeSet<usize>;
/// For each device.
pub type Steps = BTreeMap<usize, Vec<Step>>;

pub struct Parts(pub Vec<Part>);

impl Parts {
    pub fn slot(&mut self, device: usize) -> usize {
        self.0[device].script.slots += 1;
        self.0[device].script.slots - 1
    }

    pub fn slots(&mut self, devices: &Devices) -> Slots {
        devices.iter().map(|&device| (device, self.slot(device))).collect()
    }
}

/// A device, and one of its stages.
pub type Moment = (usize, usize);

/// What a device receives, then a segment if it has one, then what else it does.
#[derive(Default)]
struct Stage {
    receives: Vec<Step>,
    segment: Draft,
    then: Vec<Step>,
}

/// A segment that is being filled. Later stages add the results that they need.
#[derive(Default)]
struct Draft {
    graph: Graph,
    /// The wave, and whether it is on the host.
    key: Option<(usize, bool)>,
    inputs: Vec<Operand>,
    outputs: Vec<usize>,
    nodes: HashMap<NodeId, NodeId>,
    parameters: HashMap<Port, Port>,
}

pub struct Frame<'a> {
    pub parts: &'a mut Parts,
    graph: &'a Graph,
    /// Nodes that each segment gets its own copy of.
    is_copied: Vec<bool>,
    stages: BTreeMap<usize, Vec<Stage>>,
    /// Where each node runs.
    moments: HashMap<NodeId, SmallVec<[Moment; 1]>>,
    /// The slots that hold each value. It is sent from the first.
    values: HashMap<Port, SmallVec<[(Moment, usize); 1]>>,
    /// For two devices, the latest stage of the first that the second has heard from.
    heard: HashMap<(usize, usize), usize>,
    /// The slots that are free for the taking after their last read here.
    owned: HashSet<(usize, usize)>,
}

impl<'a> Frame<'a> {
    /// Lays out every node. Each device is left in a last stage, for the graph's results.
    pub fn cut(
        parts: &'a mut Parts,
        graph: &'a Graph,
        spots: &[Spot],
        devices: &Devices,
        parameters: &[Slots],
    ) -> Self {
        let stages = devices.iter().map(|&device| (device, vec![Stage::default()])).collect();
        let (moments, values, heard, owned) = Default::default();
        let is_copied = copied_nodes(graph, spots);
        let mut frame = Self { parts, graph, is_copied, stages, moments, values, heard, owned };
        for (&node, slots) in graph.parameters.iter().zip(parameters) {
            frame.define(Port::first(node), slots);
        }
        let targets: HashSet<_> = graph.targets.iter().collect();
        for (wave, _, id) in frame.waves(spots) {
            let (node, spot) = (&graph.nodes[id], &spots[id]);
            if spot.is_split {
                flow::split(&mut frame, id, node, spot);
            } else {
                frame.add(id, spot.device, (wave, spot.on_host), targets.contains(&id));
            }
        }
        frame.begin_stage(devices);
        frame
    }

    /// The nodes in the order in which they are laid out: by wave, then by what runs them.
    fn waves(&self, spots: &[Spot]) -> Vec<(usize, u8, NodeId)> {
        let (mut waves, mut order) = (vec![None; spots.len()], Vec::new());
        // A value leaves when its segment ends. Its readers here wait for the next wave, so that
        // those on other devices need not wait for them.
        let mut is_sent = vec![false; spots.len()];
        for (node, spot) in self.graph.nodes.iter().zip(spots) {
            for port in &node.inputs {
                is_sent[port.node] |= spots[port.node].device != spot.device;
            }
        }
        for (id, (node, spot)) in self.graph.nodes.iter().zip(spots).enumerate() {
            if self.is_copied[id] || node.op == Node::PARAMETER {
                continue;
            }
            let after = |&source: &NodeId| {
                let other = &spots[source];
                let is_apart = (other.device, other.on_host) != (spot.device, spot.on_host);
                let wave: usize = waves[source]?;
                Some(
                    wave + usize::from(
                        is_apart || is_sent[source] || other.is_split || spot.is_split,
                    ),
                )
            };
            let wave = node.sources().filter_map(after).max().unwrap_or(0);
            waves[id] = Some(wave);
            order.push((wave, if spot.is_split { 2 } else { u8::from(spot.on_host) }, id));
        }
        order.sort_unstable();
        order
    }

    pub fn begin_stage(&mut self, devices: &Devices) {
        devices
            .iter()
            .for_each(|device| self.stages.entry(*device).or_default().push(Stage::default()));
    }

    pub fn now(&self, device: usize) -> Moment {
        (device, self.stages[&device].len() - 1)
    }

    fn stage(&mut self, (device, stage): Moment) -> &mut Stage {
        &mut self.stages.entry(device).or_default()[stage]
    }

    /// Adds a step to the device's current stage.
    pub fn push(&mut self, device: usize, step: Step) {
        self.stage(self.now(device)).then.push(step);
    }

    /// Records that a value is in these slots from the current stages on.
    fn define(&mut self, port: Port, slots: &Slots) {
        let homes = slots.iter().map(|(&device, &slot)| (self.now(device), slot)).collect();
        self.values.insert(port, homes);
    }

    /// Records a split node that ran in the current stages of these devices.
    pub fn define_split(&mut self, node: NodeId, devices: &Devices, outputs: &[Slots]) {
        self.moments.insert(node, devices.iter().map(|&device| self.now(device)).collect());
        for (index, slots) in outputs.iter().enumerate() {
            self.define(Port { node, index }, slots);
            self.owned.extend(slots.clone());
        }
    }

    fn add(&mut self, id: NodeId, device: usize, key: (usize, bool), is_target: bool) {
        if self.stage(self.now(device)).segment.key != Some(key) {
            self.begin_stage(&[device].into());
        }
        let (now, mut node) = (self.now(device), self.graph.nodes[id].clone());
        node.inputs.iter_mut().for_each(|input| *input = self.segment_input(*input, now));
        self.wait_for(&node.after, device);
        let draft = &mut self.stage(now).segment;
        node.after =
            node.after.iter().filter_map(|source| draft.nodes.get(source).copied()).collect();
        let local = draft.graph.add(node);
        draft.key = Some(key);
        draft.nodes.insert(id, local);
        draft.graph.targets.extend(is_target.then_some(local));
        self.moments.insert(id, [now].into());
    }

    /// A value as the nodes of a segment know it.
    fn segment_input(&mut self, port: Port, now: Moment) -> Port {
        let (source, is_copied) = (&self.graph.nodes[port.node], self.is_copied[port.node]);
        let Draft { graph, nodes, parameters, .. } = &mut self.stage(now).segment;
        if is_copied {
            nodes.entry(port.node).or_insert_with(|| graph.add(source.clone()));
        }
        let inside = nodes.get(&port.node).map(|&node| Port { node, ..port });
        inside.or(parameters.get(&port).copied()).unwrap_or_else(|| {
            let operand = self.operand(port, now.0);
            let draft = &mut self.stage(now).segment;
            draft.inputs.push(operand);
            *draft.parameters.entry(port).or_insert(draft.graph.add_parameter(&source.name))
        })
    }

    /// Brings a value to a device in time for its current stage. Its readers there share that.
    pub fn operand(&mut self, port: Port, device: usize) -> Operand {
        if let Some(value) = self.graph.constant(port).filter(|_| self.is_copied[port.node]) {
            return Operand::Constant(value.clone());
        }
        if !self.values.contains_key(&port) {
            self.export(port);
        }
        let homes = &self.values[&port];
        if let Some(&(_, slot)) = homes.iter().find(|((home, _), _)| *home == device) {
            return Operand::Slot(slot);
        }
        let (origin, slot) = homes[0];
        let home = (self.now(device), self.transfer(Operand::Slot(slot), origin, device));
        self.values.entry(port).or_default().push(home);
        Operand::Slot(home.1)
    }

    /// Makes a value a result of the segment that computes it.
    fn export(&mut self, port: Port) {
        let origin = self.moments[&port.node][0];
        let slot = self.parts.slot(origin.0);
        let draft = &mut self.stage(origin).segment;
        draft.graph.results.push(Port { node: draft.nodes[&port.node], ..port });
        draft.outputs.push(slot);
        self.owned.insert((origin.0, slot));
        self.values.insert(port, [(origin, slot)].into());
    }

    /// Sends at the end of one stage, and receives at the start of a device's current one.
    pub fn transfer(&mut self, value: Operand, from: Moment, to: usize) -> usize {
        let (slot, channel) = (self.parts.slot(to), self.parts.0[to].script.channels);
        self.parts.0[to].script.channels += 1;
        self.stage(from).then.push(Step::Send { value, to, channel });
        self.stage(self.now(to)).receives.push(Step::Receive { channel, slot });
        let heard = self.heard.entry((from.0, to)).or_default();
        *heard = from.1.max(*heard);
        self.owned.insert((to, slot));
        slot
    }

    /// Holds a device's current stage back until another's has ended, unless a value does.
    pub fn signal(&mut self, from: Moment, to: usize) {
        if from.0 != to && self.heard.get(&(from.0, to)).is_none_or(|&heard| heard < from.1) {
            self.transfer(Operand::Constant(Tensor::default()), from, to);
        }
    }

    /// Keeps control edges that lead to a device's current stage.
    pub fn wait_for(&mut self, nodes: &[NodeId], device: usize) {
        for node in nodes {
            for moment in self.moments.get(node).cloned().unwrap_or_default() {
                let Draft { graph, nodes, .. } = &mut self.stage(moment).segment;
                graph.targets.extend(nodes.get(node));
                self.signal(moment, device);
            }
        }
    }

    /// Returns each device's steps. `given_up` are the parameters that nothing reads afterwards.
    pub fn finish(mut self, given_up: &[Slots]) -> Steps {
        self.owned.extend(given_up.iter().flatten().map(|(&device, &slot)| (device, slot)));
        let flatten = |(device, stages): (usize, Vec<Stage>)| {
            let (mut steps, segments) = (Vec::new(), &mut self.parts.0[device].segments);
            for Stage { receives, segment: Draft { graph, key, inputs, outputs, .. }, then } in
                stages
            {
                steps.extend(receives);
                if graph.nodes.iter().any(|node| node.op != "NoOp") {
                    let on_host = key.is_some_and(|key| key.1);
                    steps.push(Step::Run {
                        segment: segments.len(),
                        inputs,
                        outputs,
                        stays: false,
                        on_host,
                    });
                    segments.push(Segment { graph, on_host });
                }
                steps.extend(then);
            }
            // A value that is moved on its last read can be overwritten, and is freed on time.
            for read in steps.iter_mut().flat_map(Step::reads).rev() {
                if let Operand::Slot(slot) = *read
                    && self.owned.remove(&(device, slot))
                {
                    *read = Operand::LastUse(slot);
                }
            }
            (device, steps)
        };
        self.stages.into_iter().map(flatten).collect()
    }
}

/// Constants, and variables' handles that only segments on their own device read.
fn copied_nodes(graph: &Graph, spots: &[Spot]) -> Vec<bool> {
    let is_source = |node: &Node| node.after.is_empty() && (node.op == "Const" || node.is_handle());
    let mut is_copied: Vec<_> = graph.nodes.iter().map(is_source).collect();
    let reads = graph.nodes.iter().zip(spots).flat_map(|(node, spot)| {
        node.inputs.iter().map(move |port| (port, Some(spot.device).filter(|_| !spot.is_split)))
    });
    for (port, reader) in reads.chain(graph.results.iter().map(|port| (port, None))) {
        if graph.constant(*port).is_none() && reader != Some(spots[port.node].device) {
            is_copied[port.node] = false;
        }
    }
    is_copied
}
