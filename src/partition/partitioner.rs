//! Cuts one graph: the function itself, or a body of a loop, branch or call that is split.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use smallvec::SmallVec;

use super::{PartSpec, ScriptStep, Segment, flow};
use crate::graph::{Graph, Node, NodeId, Port};
use crate::kernels::Operand;
use crate::place::NodeAssignment;
use crate::tensor::Tensor;

/// For each device that has a value, its slot there.
pub type SlotsByDevice = BTreeMap<usize, usize>;
pub type DeviceIndices = BTreeSet<usize>;
/// The steps of each device's script.
pub type StepsByDevice = BTreeMap<usize, Vec<ScriptStep>>;

pub struct PartSpecs(pub Vec<PartSpec>);

impl PartSpecs {
    pub fn slot(&mut self, device: usize) -> usize {
        self.0[device].script.slots += 1;
        self.0[device].script.slots - 1
    }

    pub fn slots(&mut self, devices: &DeviceIndices) -> SlotsByDevice {
        devices.iter().map(|&device| (device, self.slot(device))).collect()
    }
}

#[derive(Clone, Copy)]
pub struct StageId {
    pub device: usize,
    /// The position among that device's stages.
    pub index: usize,
}

/// A slot that holds a value from a stage on.
#[derive(Clone, Copy)]
struct ValueSlot {
    since: StageId,
    slot: usize,
}

/// Consecutive nodes of a device share a segment if their keys are equal.
#[derive(Clone, Copy, PartialEq)]
struct SegmentKey {
    wave: usize,
    on_host: bool,
}

/// A section of one device's script: its receives, then at most one segment, then its other steps.
#[derive(Default)]
struct ScriptStage {
    receives: Vec<ScriptStep>,
    segment: SegmentBuilder,
    then: Vec<ScriptStep>,
}

/// A segment that is being filled. Later stages add the results that they need.
#[derive(Default)]
struct SegmentBuilder {
    graph: Graph,
    key: Option<SegmentKey>,
    inputs: Vec<Operand>,
    outputs: Vec<usize>,
    nodes: HashMap<NodeId, NodeId>,
    parameters: HashMap<Port, Port>,
}

pub struct Partitioner<'a> {
    pub parts: &'a mut PartSpecs,
    graph: &'a Graph,
    /// Nodes that each segment gets its own copy of.
    is_copied: Vec<bool>,
    stages: BTreeMap<usize, Vec<ScriptStage>>,
    /// The stages in which each node runs. Only a split node has several.
    node_stages: HashMap<NodeId, SmallVec<[StageId; 1]>>,
    /// The slots that hold each value. Other devices are sent the value from the first slot.
    values: HashMap<Port, SmallVec<[ValueSlot; 1]>>,
    /// For each sender and receiver, the sender's latest stage that the receiver is known to wait
    /// for.
    synchronized: HashMap<(usize, usize), usize>,
    /// The slots, each with its device first, whose value may be moved out at its last read in this
    /// graph.
    owned: HashSet<(usize, usize)>,
}

impl<'a> Partitioner<'a> {
    /// Lays out every node. Each device is left in a last stage, for the graph's results.
    pub fn cut(
        parts: &'a mut PartSpecs,
        graph: &'a Graph,
        by_node: &[NodeAssignment],
        devices: &DeviceIndices,
        parameters: &[SlotsByDevice],
    ) -> Self {
        let stages = devices.iter().map(|&device| (device, vec![ScriptStage::default()])).collect();
        let (node_stages, values, synchronized, owned) = Default::default();
        let is_copied = copied_nodes(graph, by_node);
        let mut partitioner =
            Self { parts, graph, is_copied, stages, node_stages, values, synchronized, owned };
        for (&node, slots) in graph.parameters.iter().zip(parameters) {
            partitioner.define(Port::first(node), slots);
        }
        let targets: HashSet<_> = graph.targets.iter().collect();
        for (wave, _, id) in partitioner.waves(by_node) {
            let (node, assigned) = (&graph.nodes[id], &by_node[id]);
            if assigned.is_split {
                flow::split(&mut partitioner, id, node, assigned);
            } else {
                partitioner.add(
                    id,
                    assigned.device,
                    SegmentKey { wave, on_host: assigned.on_host },
                    targets.contains(&id),
                );
            }
        }
        partitioner.begin_stage(devices);
        partitioner
    }

    /// Returns the wave, rank and id of each node, in the order in which the nodes are laid out.
    /// Within a wave the device's nodes come first, then the host's, then the split nodes.
    fn waves(&self, by_node: &[NodeAssignment]) -> Vec<(usize, u8, NodeId)> {
        let (mut waves, mut order) = (vec![None; by_node.len()], Vec::new());
        // A value is sent when its segment ends. Its readers on the same device wait for the next
        // wave, so that readers on other devices need not wait for them.
        let mut is_sent = vec![false; by_node.len()];
        for (node, assigned) in self.graph.nodes.iter().zip(by_node) {
            for port in &node.inputs {
                is_sent[port.node] |= by_node[port.node].device != assigned.device;
            }
        }
        for (id, (node, assigned)) in self.graph.nodes.iter().zip(by_node).enumerate() {
            if self.is_copied[id] || node.op == Node::PARAMETER {
                continue;
            }
            let after = |&source: &NodeId| {
                let other = &by_node[source];
                let is_apart = (other.device, other.on_host) != (assigned.device, assigned.on_host);
                let wave: usize = waves[source]?;
                Some(
                    wave + usize::from(
                        is_apart || is_sent[source] || other.is_split || assigned.is_split,
                    ),
                )
            };
            let wave = node.sources().filter_map(after).max().unwrap_or(0);
            waves[id] = Some(wave);
            order.push((wave, if assigned.is_split { 2 } else { u8::from(assigned.on_host) }, id));
        }
        order.sort_unstable();
        order
    }

    pub fn begin_stage(&mut self, devices: &DeviceIndices) {
        devices.iter().for_each(|device| {
            self.stages.entry(*device).or_default().push(ScriptStage::default())
        });
    }

    pub fn current_stage(&self, device: usize) -> StageId {
        StageId { device, index: self.stages[&device].len() - 1 }
    }

    fn stage(&mut self, StageId { device, index }: StageId) -> &mut ScriptStage {
        &mut self.stages.entry(device).or_default()[index]
    }

    /// Adds a step to the device's current stage.
    pub fn push(&mut self, device: usize, step: ScriptStep) {
        self.stage(self.current_stage(device)).then.push(step);
    }

    /// Records that a value is in these slots from the current stages on.
    fn define(&mut self, port: Port, slots: &SlotsByDevice) {
        let holders = slots
            .iter()
            .map(|(&device, &slot)| ValueSlot { since: self.current_stage(device), slot })
            .collect();
        self.values.insert(port, holders);
    }

    /// Records a split node that ran in the current stages of these devices.
    pub fn define_split(
        &mut self,
        node: NodeId,
        devices: &DeviceIndices,
        outputs: &[SlotsByDevice],
    ) {
        self.node_stages
            .insert(node, devices.iter().map(|&device| self.current_stage(device)).collect());
        for (index, slots) in outputs.iter().enumerate() {
            self.define(Port { node, index }, slots);
            self.owned.extend(slots.clone());
        }
    }

    fn add(&mut self, id: NodeId, device: usize, key: SegmentKey, is_target: bool) {
        if self.stage(self.current_stage(device)).segment.key != Some(key) {
            self.begin_stage(&[device].into());
        }
        let (current_stage, mut node) = (self.current_stage(device), self.graph.nodes[id].clone());
        node.inputs.iter_mut().for_each(|input| *input = self.segment_input(*input, current_stage));
        self.wait_for(&node.after, device);
        let builder = &mut self.stage(current_stage).segment;
        node.after =
            node.after.iter().filter_map(|source| builder.nodes.get(source).copied()).collect();
        let local = builder.graph.add(node);
        builder.key = Some(key);
        builder.nodes.insert(id, local);
        builder.graph.targets.extend(is_target.then_some(local));
        self.node_stages.insert(id, [current_stage].into());
    }

    /// Returns the port through which a segment's nodes read a value, adding a parameter if needed.
    fn segment_input(&mut self, port: Port, current_stage: StageId) -> Port {
        let (source, is_copied) = (&self.graph.nodes[port.node], self.is_copied[port.node]);
        let SegmentBuilder { graph, nodes, parameters, .. } =
            &mut self.stage(current_stage).segment;
        if is_copied {
            nodes.entry(port.node).or_insert_with(|| graph.add(source.clone()));
        }
        let inside = nodes.get(&port.node).map(|&node| Port { node, ..port });
        inside.or(parameters.get(&port).copied()).unwrap_or_else(|| {
            let operand = self.operand(port, current_stage.device);
            let builder = &mut self.stage(current_stage).segment;
            builder.inputs.push(operand);
            *builder.parameters.entry(port).or_insert(builder.graph.add_parameter(&source.name))
        })
    }

    /// Brings a value to a device in time for its current stage. The value's readers on that device
    /// share one transfer.
    pub fn operand(&mut self, port: Port, device: usize) -> Operand {
        if let Some(value) = self.graph.constant(port).filter(|_| self.is_copied[port.node]) {
            return Operand::Constant(value.clone());
        }
        if !self.values.contains_key(&port) {
            self.export(port);
        }
        let holders = &self.values[&port];
        if let Some(holder) = holders.iter().find(|holder| holder.since.device == device) {
            return Operand::Slot(holder.slot);
        }
        let (source, since) = (holders[0], self.current_stage(device));
        let slot = self.transfer(Operand::Slot(source.slot), source.since, device);
        self.values.entry(port).or_default().push(ValueSlot { since, slot });
        Operand::Slot(slot)
    }

    /// Makes a value a result of the segment that computes it.
    fn export(&mut self, port: Port) {
        let origin = self.node_stages[&port.node][0];
        let slot = self.parts.slot(origin.device);
        let builder = &mut self.stage(origin).segment;
        builder.graph.results.push(Port { node: builder.nodes[&port.node], ..port });
        builder.outputs.push(slot);
        self.owned.insert((origin.device, slot));
        self.values.insert(port, [ValueSlot { since: origin, slot }].into());
    }

    /// Sends a value at the end of one stage, and receives it at the start of a device's current
    /// stage. Returns the receiving slot.
    pub fn transfer(&mut self, value: Operand, from: StageId, to: usize) -> usize {
        let (slot, channel) = (self.parts.slot(to), self.parts.0[to].script.channels);
        self.parts.0[to].script.channels += 1;
        self.stage(from).then.push(ScriptStep::Send { value, to, channel });
        self.stage(self.current_stage(to)).receives.push(ScriptStep::Receive { channel, slot });
        let synchronized = self.synchronized.entry((from.device, to)).or_default();
        *synchronized = from.index.max(*synchronized);
        self.owned.insert((to, slot));
        slot
    }

    /// Holds a device's current stage back until another device's stage has ended, unless a
    /// transfer does so already.
    pub fn signal(&mut self, from: StageId, to: usize) {
        if from.device != to
            && self
                .synchronized
                .get(&(from.device, to))
                .is_none_or(|&synchronized| synchronized < from.index)
        {
            self.transfer(Operand::Constant(Tensor::default()), from, to);
        }
    }

    /// Keeps control edges that lead to a device's current stage.
    pub fn wait_for(&mut self, nodes: &[NodeId], device: usize) {
        for node in nodes {
            for stage in self.node_stages.get(node).cloned().unwrap_or_default() {
                let SegmentBuilder { graph, nodes, .. } = &mut self.stage(stage).segment;
                graph.targets.extend(nodes.get(node));
                self.signal(stage, device);
            }
        }
    }

    /// Returns each device's steps. `given_up` are the parameters that nothing reads afterwards.
    pub fn finish(mut self, given_up: &[SlotsByDevice]) -> StepsByDevice {
        self.owned.extend(given_up.iter().flatten().map(|(&device, &slot)| (device, slot)));
        let flatten = |(device, stages): (usize, Vec<ScriptStage>)| {
            let (mut steps, segments) = (Vec::new(), &mut self.parts.0[device].segments);
            for ScriptStage {
                receives,
                segment: SegmentBuilder { graph, key, inputs, outputs, .. },
                then,
            } in stages
            {
                steps.extend(receives);
                if graph.nodes.iter().any(|node| node.op != "NoOp") {
                    let on_host = key.is_some_and(|key| key.on_host);
                    steps.push(ScriptStep::RunSegment {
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
            for read in steps.iter_mut().flat_map(ScriptStep::reads).rev() {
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

/// Marks the nodes that each segment gets its own copy of: constants, and variables' handles that
/// only segments on their own device read.
fn copied_nodes(graph: &Graph, by_node: &[NodeAssignment]) -> Vec<bool> {
    let is_source = |node: &Node| node.after.is_empty() && (node.op == "Const" || node.is_handle());
    let mut is_copied: Vec<_> = graph.nodes.iter().map(is_source).collect();
    let reads = graph.nodes.iter().zip(by_node).flat_map(|(node, assigned)| {
        node.inputs
            .iter()
            .map(move |port| (port, Some(assigned.device).filter(|_| !assigned.is_split)))
    });
    for (port, reader) in reads.chain(graph.results.iter().map(|port| (port, None))) {
        if graph.constant(*port).is_none() && reader != Some(by_node[port.node].device) {
            is_copied[port.node] = false;
        }
    }
    is_copied
}
