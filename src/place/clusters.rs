//! Keeps nodes off a device that compiles for each shape, if the device would run them badly: nodes
//! whose shapes vary with the data, and light nodes between nodes that the device cannot run.

use std::collections::{HashMap, HashSet};

use super::Placer;
use super::flat::Flat;
use super::groups::Groups;
use crate::graph::{Flow, Graph, Node, OutputShape, Port};

/// What varies from call to call, given inputs of the same shapes.
#[derive(Clone, Copy, Default)]
struct Variation {
    /// The value is more than arithmetic on shapes and on the caller's own numbers.
    value: bool,
    shape: bool,
}

impl Placer<'_> {
    pub(super) fn gather_clusters(
        &self,
        (graph, flat): (&Graph, &Flat),
        groups: &mut Groups,
        target: usize,
        placed: &mut [usize],
    ) {
        let compiles = Vec::from_iter(self.devices.iter().map(|device| device.compiles_shapes()));
        let Some(&first) = placed.iter().find(|&&device| compiles[device]) else { return };
        let kind = self.devices[first].info().kind();
        let is_taken = |node: &Node| self.support(node, kind).is_some();
        let mut fallbacks = HashMap::new();
        let mut fallback = |id: usize| {
            let requirements =
                groups.own_requirements(id).filter(|_| !groups.is_constrained(id))?;
            *fallbacks.entry(requirements.clone()).or_insert_with(|| {
                self.candidates(requirements, target).into_iter().find(|&device| !compiles[device])
            })
        };

        // Marks the nodes that cannot be on the device.
        let mut is_left = Vec::new();
        walk(graph, &vec![Variation::default(); graph.parameters.len()], &is_taken, &mut is_left);
        for (id, entry) in flat.entries.iter().enumerate() {
            if is_left[id] && compiles[placed[id]] {
                placed[id] = fallback(id).unwrap_or(placed[id]);
            }
            is_left[id] =
                !compiles[placed[id]] && !entry.is_free() && (is_left[id] || !is_taken(entry.node));
        }
        for id in light_clusters(flat, placed, &compiles, &is_left) {
            placed[id] = fallback(id).unwrap_or(placed[id]);
        }
    }
}

/// Notes for each node, in the order of [`Graph::visit`], whether a shape varies there.
fn walk(
    graph: &Graph,
    arguments: &[Variation],
    is_taken: &dyn Fn(&Node) -> bool,
    varies: &mut Vec<bool>,
) -> Vec<Variation> {
    let given: HashMap<_, _> = graph.parameters.iter().zip(arguments).collect();
    // Each node has a variation for each output, or else one for all its outputs.
    let mut all = Vec::<Vec<Variation>>::with_capacity(graph.nodes.len());
    let at = |all: &[Vec<Variation>], port: &Port| {
        let outputs = &all[port.node];
        outputs.get(port.index).or(outputs.first()).copied().unwrap_or_default()
    };
    for (id, node) in graph.nodes.iter().enumerate() {
        let inputs = Vec::from_iter(node.inputs.iter().map(|port| at(&all, port)));
        if let Some(flow) = Flow::of(&node.op) {
            varies.push(false);
            all.push(walk_bodies(node, flow, inputs, is_taken, varies));
            continue;
        }
        let takes_varying = inputs.iter().any(|input| input.shape);
        let traits = node.traits;
        let is_sized = inputs[graph.size_inputs(node)].iter().any(|input| input.value);
        let shape = match traits.output_shape {
            OutputShape::Static => takes_varying || is_sized,
            OutputShape::DataDependent => true,
            OutputShape::Fixed => false,
        };
        let value = match traits.reads_only_shapes {
            true => takes_varying,
            false => {
                traits.is_statistic || shape || !is_taken(node) || inputs.iter().any(|it| it.value)
            }
        };
        varies.push(shape || takes_varying || is_sized);
        let own = Variation { value, shape: shape && !traits.reads_only_shapes };
        all.push(vec![given.get(&id).map_or(own, |&&given| given)]);
    }
    graph.results.iter().map(|port| at(&all, port)).collect()
}

fn walk_bodies(
    node: &Node,
    flow: Flow,
    mut inputs: Vec<Variation>,
    is_taken: &dyn Fn(&Node) -> bool,
    varies: &mut Vec<bool>,
) -> Vec<Variation> {
    if flow == Flow::While {
        let body = &node.bodies[1];
        for (index, input) in
            inputs.iter_mut().enumerate().filter(|(index, _)| !body.passes_through(*index))
        {
            let next = &body.nodes[body.source(body.results[index]).node];
            let is_appended_to = next.traits.appends
                && next.inputs.iter().any(|&part| body.source(part).node == body.parameters[index]);
            *input = Variation { value: true, shape: input.shape || is_appended_to };
        }
    }
    let mut outputs = vec![Variation::default(); node.outputs];
    for (index, body) in node.bodies.iter().enumerate() {
        let results = walk(body, &inputs[flow.first_argument()..], is_taken, varies);
        for (output, result) in
            outputs.iter_mut().zip(results).filter(|_| (flow, index) != (Flow::While, 0))
        {
            output.value |= result.value || matches!(flow, Flow::If | Flow::Case);
            output.shape |= result.shape;
        }
    }
    outputs
}

/// The nodes of each cluster that touches a node on another device, and has no heavy node to pay
/// for the transfers. A cluster is what a device can run without hearing from another device.
fn light_clusters(
    flat: &Flat,
    placed: &[usize],
    compiles: &[bool],
    is_left: &[bool],
) -> Vec<usize> {
    let entries = &flat.entries;
    let is_member = |id: usize| compiles[placed[id]] && !entries[id].is_free();
    let (mut waves, mut links) = (Vec::<usize>::new(), vec![Vec::new(); entries.len()]);
    let mut borders = HashSet::new();
    for (id, entry) in entries.iter().enumerate() {
        let sources = entry.inputs.iter().copied().filter(|&source| !entries[source].is_free());
        let sources = Vec::from_iter(sources.chain(entry.parent));
        let after = |&source: &usize| waves[source] + usize::from(placed[source] != placed[id]);
        waves.push(sources.iter().map(after).max().unwrap_or(0));
        for source in sources {
            if is_member(id) && is_member(source) && waves[id] == waves[source] {
                links[id].push(source);
                links[source].push(id);
            }
            borders.extend(is_left[source].then_some(id).or(is_left[id].then_some(source)));
        }
    }
    let (mut light, mut is_seen) = (Vec::new(), vec![false; entries.len()]);
    for start in (0..entries.len()).filter(|&id| is_member(id) && borders.contains(&id)) {
        let (mut cluster, mut unseen) = (Vec::new(), vec![start]);
        while let Some(id) = unseen.pop() {
            if !std::mem::replace(&mut is_seen[id], true) {
                cluster.push(id);
                unseen.extend(&links[id]);
            }
        }
        if !cluster.iter().any(|&id| entries[id].node.traits.is_heavy) {
            light.extend(cluster);
        }
    }
    light
}
