//! Cuts a placed graph into segments for backends, and a script for each device.
//!
//! A segment is what one device can run without hearing from another. A script says when to
//! receive, run a segment, send, loop and branch, so no backend has to do any of that.
//!
//! Nodes are taken in waves, and a value crosses between devices only from one wave to a later one.
//! Every script is a part of that one order and sending never waits, so no run can deadlock. Each
//! edge is a queue, so a loop's iterations need no numbers.

mod flow;
mod partitioner;
mod script;

use partitioner::{PartSpecs, Partitioner};
pub use script::{ArgumentSlot, Script, ScriptStep};

use crate::graph::Graph;
use crate::place::Assignment;

pub struct Segment {
    pub graph: Graph,
    pub on_host: bool,
}

/// One device's share of a function, before it is compiled.
#[derive(Default)]
pub struct PartSpec {
    pub script: Script,
    pub segments: Vec<Segment>,
}

/// Returns a part for each of the assignment's devices.
pub fn partition(graph: Graph, assignment: &Assignment) -> Vec<PartSpec> {
    let Assignment { devices, by_node, inputs, outputs } = assignment;
    if devices.len() == 1 && by_node.iter().all(|assigned| !assigned.is_split && !assigned.on_host)
    {
        let script = Script::of_one_segment(graph.parameters.len(), graph.results.len());
        return vec![PartSpec { script, segments: vec![Segment { graph, on_host: false }] }];
    }
    let mut parts = PartSpecs(devices.iter().map(|_| PartSpec::default()).collect());
    let mut holders = flow::readers(&graph, by_node);
    for (port, &device) in graph.results.iter().zip(outputs) {
        let returned = graph.parameters.iter().position(|&node| node == port.node);
        returned.map(|index| holders[index].insert(device));
    }
    let mut parameters = Vec::new();
    for (index, (readers, pinned)) in holders.into_iter().zip(inputs).enumerate() {
        let slots = parts.slots(&pinned.map_or(readers, |device| [device].into()));
        slots.iter().for_each(|(&device, &slot)| {
            parts.0[device].script.arguments.push(ArgumentSlot { argument: index, slot })
        });
        parameters.push(slots);
    }
    let everyone = (0..devices.len()).collect();
    let mut partitioner = Partitioner::cut(&mut parts, &graph, by_node, &everyone, &parameters);
    let mut results = vec![Vec::new(); devices.len()];
    for (&port, &device) in graph.results.iter().zip(outputs) {
        results[device].push(partitioner.operand(port, device));
    }
    for (device, inputs) in results.into_iter().enumerate() {
        partitioner.push(device, ScriptStep::Return(inputs));
    }
    let is_remote = |device: usize| !devices[device].info().is_local();
    for (device, steps) in partitioner.finish(&parameters) {
        parts.0[device].script.steps = steps;
        if devices[device].store().is_some() {
            parts.0[device].script.mark_staying_results(|to| is_remote(device) && is_remote(to));
        }
    }
    parts.0
}
