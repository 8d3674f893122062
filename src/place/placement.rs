//! The placer's outcome, for the partitioner and for users.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use super::Placer;
use crate::device::{Device, DeviceName};
use crate::graph::{Graph, Node};

/// Where one node runs.
#[derive(Clone, Debug, PartialEq)]
pub struct NodeAssignment {
    /// A position in [`Assignment::devices`].
    pub device: usize,
    /// The host runs the node on the device's behalf.
    pub on_host: bool,
    /// The node is a loop, branch or call that no one backend can take whole.
    pub is_split: bool,
    pub bodies: Vec<Vec<NodeAssignment>>,
}

impl NodeAssignment {
    /// Adds the devices of this node and of all that is inside it.
    pub fn collect_devices(&self, devices: &mut BTreeSet<usize>) {
        devices.insert(self.device);
        self.bodies.iter().flatten().for_each(|assigned| assigned.collect_devices(devices));
    }

    fn needs_host(&self) -> bool {
        self.on_host || self.bodies.iter().flatten().any(Self::needs_host)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Assignment {
    /// The devices that take part, sorted by name. Runs ask them for admission in this order.
    pub devices: Vec<Device>,
    /// The assignment of each node of the graph.
    pub by_node: Vec<NodeAssignment>,
    /// For each parameter, the only device that the caller hands it to, if there is one.
    pub inputs: Vec<Option<usize>>,
    /// For each result, the device that returns it.
    pub outputs: Vec<usize>,
}

impl Assignment {
    /// The device of every node, in the order of [`Graph::visit`].
    pub fn flatten(&self) -> Vec<&Device> {
        fn add<'a>(by_node: &[NodeAssignment], devices: &'a [Device], all: &mut Vec<&'a Device>) {
            for assigned in by_node {
                all.push(&devices[assigned.device]);
                assigned.bodies.iter().for_each(|body| add(body, devices, all));
            }
        }
        let mut all = Vec::new();
        add(&self.by_node, &self.devices, &mut all);
        all
    }

    /// `placed` and `outputs` are positions among the placer's devices.
    pub(super) fn new(
        placer: &Placer,
        graph: &Graph,
        placed: &[usize],
        outputs: &[Option<usize>],
        target: usize,
    ) -> Self {
        let used: BTreeSet<_> = placed.iter().chain(outputs.iter().flatten()).copied().collect();
        // Even a function with no nodes runs somewhere.
        let mut used = if used.is_empty() { vec![target] } else { Vec::from_iter(used) };
        used.sort_by_key(|&device| placer.devices[device].name());
        let renumbered: BTreeMap<_, _> = used.iter().copied().zip(0..).collect();
        let devices: Vec<_> = used.iter().map(|&device| placer.devices[device].clone()).collect();
        let by_node =
            spots_of(placer, &devices, graph, &mut placed.iter().map(|device| renumbered[device]));
        let input = |(index, &node): (usize, &usize)| {
            placer.policy.inputs.get(index)?.as_ref().map(|_| by_node[node].device)
        };
        let output = |index: usize| match outputs.get(index) {
            Some(Some(device)) => renumbered[device],
            _ => by_node[graph.results[index].node].device,
        };
        Self {
            inputs: graph.parameters.iter().enumerate().map(input).collect(),
            outputs: (0..graph.results.len()).map(output).collect(),
            devices,
            by_node,
        }
    }
}

fn spots_of(
    placer: &Placer,
    devices: &[Device],
    graph: &Graph,
    placed: &mut dyn Iterator<Item = usize>,
) -> Vec<NodeAssignment> {
    let assigned = |node: &Node| {
        let device = placed.next().expect("every node has been placed");
        let bodies =
            node.bodies.iter().map(|body| spots_of(placer, devices, body, placed)).collect();
        let mut assigned = NodeAssignment { device, on_host: false, is_split: false, bodies };
        if !node.is_plumbing() {
            let support = (placer.kernels)(node, devices[device].info().kind());
            assigned.on_host = support.is_some_and(|support| support.on_host);
            let is_apart =
                |inner: &NodeAssignment| inner.device != device || inner.is_split || inner.on_host;
            if node.callee().is_some() {
                assigned.on_host = assigned.needs_host();
            } else if !node.bodies.is_empty() {
                assigned.is_split =
                    support.is_none() || assigned.bodies.iter().flatten().any(is_apart);
            }
        }
        assigned
    };
    graph.nodes.iter().map(assigned).collect()
}

/// Which device runs each node of a function, after optimization and before any fusion.
#[derive(Clone)]
pub struct Placement(Arc<(Arc<Graph>, Assignment)>);

/// One node of a [`Placement`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct PlacedNode<'a> {
    /// The node's name. In a model it is one that [`Model::fetch`](crate::Model::fetch) takes.
    pub name: &'a str,
    /// TensorFlow's name for the op.
    pub op: &'a str,
    /// Where the node runs. A constant is counted with its first reader, and a loop or branch that
    /// spans devices is counted with one of those devices.
    pub device: &'a Device,
}

impl Placement {
    pub(crate) fn new(graph: Arc<Graph>, assignment: Assignment) -> Self {
        Self(Arc::new((graph, assignment)))
    }

    pub(crate) fn assignment(&self) -> &Assignment {
        &self.0.1
    }

    /// The devices that take part, in the order of their names.
    pub fn devices(&self) -> &[Device] {
        &self.assignment().devices
    }

    /// Every node, those in loops and branches included.
    pub fn nodes(&self) -> impl Iterator<Item = PlacedNode<'_>> {
        fn pairs<'a>(
            graph: &'a Graph,
            by_node: &'a [NodeAssignment],
        ) -> impl Iterator<Item = (&'a Node, &'a NodeAssignment)> {
            graph.nodes.iter().zip(by_node).rev()
        }
        let mut stack: Vec<_> = pairs(&self.0.0, &self.assignment().by_node).collect();
        let all = std::iter::from_fn(move || {
            let (node, assigned) = stack.pop()?;
            let bodies = node.bodies.iter().zip(&assigned.bodies).rev();
            stack.extend(bodies.flat_map(|(body, by_node)| pairs(body, by_node)));
            Some(PlacedNode {
                name: &node.name,
                op: &node.op,
                device: &self.devices()[assigned.device],
            })
        });
        all.filter(|node| node.op != Node::PARAMETER)
    }

    /// For each device, how many nodes of each op it runs.
    pub fn op_counts(&self) -> BTreeMap<&DeviceName, BTreeMap<&str, usize>> {
        let mut counts = BTreeMap::<_, BTreeMap<_, _>>::new();
        for node in self.nodes() {
            *counts.entry(node.device.name()).or_default().entry(node.op).or_default() += 1;
        }
        counts
    }
}

impl fmt::Debug for Placement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.op_counts().fmt(f)
    }
}
