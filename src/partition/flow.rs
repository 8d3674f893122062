//! Loops, branches and calls whose bodies are split. Every device that takes part follows the
//! control flow itself, told the condition each time by the device that computes it.

use std::collections::HashMap;

use super::ScriptStep;
use super::partitioner::{
    DeviceIndices, PartSpecs, Partitioner, SlotsByDevice, StageId, StepsByDevice,
};
use crate::graph::{Flow, Graph, Node, NodeId, Port};
use crate::kernels::Operand;
use crate::place::NodeAssignment;

/// For each of a graph's parameters, the devices that read it.
pub fn readers(graph: &Graph, by_node: &[NodeAssignment]) -> Vec<DeviceIndices> {
    let positions: HashMap<_, _> = graph.parameters.iter().zip(0..).collect();
    let mut readers = vec![DeviceIndices::new(); positions.len()];
    for (node, assigned) in graph.nodes.iter().zip(by_node) {
        let needs = if assigned.is_split { needs(node, assigned) } else { Vec::new() };
        for (index, port) in node.inputs.iter().enumerate() {
            if let Some(&parameter) = positions.get(&port.node) {
                let readers: &mut DeviceIndices = &mut readers[parameter];
                readers.extend(needs.get(index).unwrap_or(&[assigned.device].into()));
            }
        }
    }
    readers
}

fn flow_of(node: &Node) -> Flow {
    Flow::of(&node.op).expect("only a node with bodies is split")
}

fn participants(assigned: &NodeAssignment) -> DeviceIndices {
    let mut devices = DeviceIndices::new();
    assigned.collect_devices(&mut devices);
    devices
}

/// For each input of a split node, the devices that take it. There is at least one.
fn needs(node: &Node, assigned: &NodeAssignment) -> Vec<DeviceIndices> {
    let (flow, first) = (flow_of(node), flow_of(node).first_argument());
    let mut needs = vec![DeviceIndices::new(); node.inputs.len()];
    needs[..first].fill(participants(assigned));
    for (body, by_node) in node.bodies.iter().zip(&assigned.bodies) {
        needs[first..]
            .iter_mut()
            .zip(readers(body, by_node))
            .for_each(|(all, more)| all.extend(more));
    }
    for (index, devices) in needs.iter_mut().enumerate().filter(|(_, devices)| devices.is_empty()) {
        devices.insert(if flow == Flow::While {
            producer(node, assigned, 1, index)
        } else {
            assigned.device
        });
    }
    needs
}

/// The device that computes one result of one body.
fn producer(node: &Node, assigned: &NodeAssignment, body: usize, result: usize) -> usize {
    assigned.bodies[body][node.bodies[body].results[result].node].device
}

pub fn split(outer: &mut Partitioner, id: NodeId, node: &Node, assigned: &NodeAssignment) {
    let (flow, devices) = (flow_of(node), participants(assigned));
    let (first, needs) = (flow.first_argument(), needs(node, assigned));
    outer.begin_stage(&devices);
    let parameters: Vec<_> =
        needs[first..].iter().map(|takers| outer.parts.slots(takers)).collect();
    assign(outer, &node.inputs[first..], &parameters, &devices);
    devices.iter().for_each(|&device| outer.wait_for(&node.after, device));

    let split = SplitNode { node, assigned, devices: &devices, parameters: &parameters };
    let holders = |index: usize| match flow {
        Flow::While => needs[index].clone(),
        _ => [producer(node, assigned, 0, index)].into(),
    };
    let outputs: Vec<_> =
        (0..node.outputs).map(|index| outer.parts.slots(&holders(index))).collect();
    let steps = match flow {
        Flow::While => split.repeat(outer.parts, &outputs),
        Flow::Call => split.body(outer.parts, 0, &outputs),
        Flow::If | Flow::Case => split.branch(outer, &outputs),
    };
    for (device, steps) in steps {
        steps.into_iter().for_each(|step| outer.push(device, step));
    }
    outer.define_split(id, &devices, &outputs);
}

/// Puts each value in its slot on every device that has one for it.
fn assign(
    partitioner: &mut Partitioner,
    values: &[Port],
    slots: &[SlotsByDevice],
    devices: &DeviceIndices,
) {
    for &device in devices {
        let wanted = values
            .iter()
            .zip(slots)
            .filter_map(|(&port, slots)| Some((port, *slots.get(&device)?)));
        let (inputs, outputs): (Vec<_>, _) =
            wanted.map(|(port, slot)| (partitioner.operand(port, device), slot)).unzip();
        if !inputs.is_empty() {
            partitioner.push(device, ScriptStep::Assign { inputs, outputs });
        }
    }
}

struct SplitNode<'a> {
    node: &'a Node,
    assigned: &'a NodeAssignment,
    devices: &'a DeviceIndices,
    /// The slots of the parameters, which all the bodies share. A loop's variables live in them
    /// throughout.
    parameters: &'a [SlotsByDevice],
}

impl<'a> SplitNode<'a> {
    fn cut(&self, parts: &'a mut PartSpecs, body: usize) -> Partitioner<'a> {
        Partitioner::cut(
            parts,
            &self.node.bodies[body],
            &self.assigned.bodies[body],
            self.devices,
            self.parameters,
        )
    }

    fn body(&self, parts: &mut PartSpecs, body: usize, outputs: &[SlotsByDevice]) -> StepsByDevice {
        let mut partitioner = self.cut(parts, body);
        assign(&mut partitioner, &self.node.bodies[body].results, outputs, self.devices);
        partitioner.finish(self.parameters)
    }

    fn test(&self, selector: Operand, jumps: Vec<isize>) -> ScriptStep {
        ScriptStep::Branch {
            flow: flow_of(self.node),
            selector,
            jumps,
            about: self.node.describe(),
        }
    }

    fn branch(&self, outer: &mut Partitioner, outputs: &[SlotsByDevice]) -> StepsByDevice {
        let bodies = 0..self.node.bodies.len();
        let mut bodies: Vec<_> = bodies.map(|body| self.body(outer.parts, body, outputs)).collect();
        let script = |&device: &usize| {
            let branches: Vec<_> =
                bodies.iter_mut().flat_map(|body| body.remove(&device)).collect();
            let end = 1 + branches.iter().map(|branch| branch.len() as isize + 1).sum::<isize>();
            let (mut steps, mut starts) = (vec![ScriptStep::Jump(0)], Vec::new());
            for branch in branches {
                starts.push(steps.len() as isize);
                steps.extend(branch);
                steps.push(ScriptStep::Jump(end - steps.len() as isize));
            }
            steps[0] = self.test(outer.operand(self.node.inputs[0], device), starts);
            (device, steps)
        };
        self.devices.iter().map(script).collect()
    }

    fn repeat(&self, parts: &mut PartSpecs, outputs: &[SlotsByDevice]) -> StepsByDevice {
        let leader = producer(self.node, self.assigned, 0, 0);
        let mut partitioner = self.cut(parts, 1);
        assign(&mut partitioner, &self.node.bodies[1].results, self.parameters, self.devices);
        // The leader, which computes the condition, must not run far ahead, or what it sends would
        // pile up. If an iteration has effects, the next one waits for all of it.
        for &follower in self.devices {
            let stage = if self.node.has_effects {
                partitioner.current_stage(follower)
            } else {
                StageId { device: follower, index: 0 }
            };
            partitioner.signal(stage, leader);
        }
        let mut bodies = partitioner.finish(self.parameters);

        let mut partitioner = self.cut(parts, 0);
        let condition = partitioner.operand(self.node.bodies[0].results[0], leader);
        for &device in self.devices.iter().filter(|&&device| device != leader).chain([&leader]) {
            let selector = match device == leader {
                true => condition.clone(),
                false => Operand::Slot(partitioner.transfer(
                    condition.clone(),
                    partitioner.current_stage(leader),
                    device,
                )),
            };
            partitioner
                .push(device, self.test(selector, vec![1, bodies[&device].len() as isize + 2]));
        }
        let mut scripts = partitioner.finish(&[]);
        for (device, steps) in &mut scripts {
            steps.extend(bodies.remove(device).into_iter().flatten());
            steps.push(ScriptStep::Jump(-(steps.len() as isize)));
            let moves = self.parameters.iter().zip(outputs);
            let moves = moves
                .filter_map(|(from, to)| Some((Operand::LastUse(*from.get(device)?), to[device])));
            let (inputs, outputs) = moves.unzip();
            steps.push(ScriptStep::Assign { inputs, outputs });
        }
        scripts
    }
}
