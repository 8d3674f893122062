//! A graph and the bodies inside it as one list, with the paths of its variables' handles.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;

use smallvec::SmallVec;

use crate::graph::{Flow, Graph, Node, Port};

pub struct FlatEntry<'a> {
    pub node: &'a Node,
    /// The entries that this entry reads, then the entries that it waits for.
    pub inputs: SmallVec<[usize; 2]>,
    /// The loop, branch or call that holds this entry.
    pub parent: Option<usize>,
    /// The entries of this entry's bodies, which follow it in the list.
    pub inside: Range<usize>,
}

impl FlatEntry<'_> {
    /// Whether the entry's value can be had on any device that wants it.
    pub fn is_free(&self) -> bool {
        matches!(self.node.op.as_str(), "Const" | Node::PARAMETER)
    }
}

#[derive(Default)]
pub struct Flat<'a> {
    pub entries: Vec<FlatEntry<'a>>,
    /// The entries of the outermost graph's parameters.
    pub parameters: Vec<usize>,
    /// Pairs of an entry and a `VarHandleOp` whose variable must be on that entry's device.
    pub resource_edges: Vec<(usize, usize)>,
    /// The first `VarHandleOp` of each variable.
    pub variables: BTreeMap<String, usize>,
}

/// For each value that is a handle, the `VarHandleOp` that made the handle.
type Handles = Vec<Option<usize>>;

impl<'a> Flat<'a> {
    pub fn of(graph: &'a Graph) -> Self {
        let mut flat = Self::default();
        flat.add(graph, None, &[]);
        flat
    }

    fn add(
        &mut self,
        graph: &'a Graph,
        parent: Option<usize>,
        arguments: &[Option<usize>],
    ) -> Handles {
        let given = graph.parameters.iter().zip(arguments);
        let mut handles: HashMap<Port, usize> =
            given.filter_map(|(&node, &handle)| Some((Port::first(node), handle?))).collect();
        let mut ids = Vec::<usize>::with_capacity(graph.nodes.len());
        for (position, node) in graph.nodes.iter().enumerate() {
            let id = self.entries.len();
            let inputs = node.sources().map(|&source| ids[source]).collect();
            self.entries.push(FlatEntry { node, inputs, parent, inside: id + 1..id + 1 });
            ids.push(id);
            let taken: Handles =
                node.inputs.iter().map(|port| handles.get(port).copied()).collect();
            let given = self.follow_handles(id, node, taken);
            self.entries[id].inside.end = self.entries.len();
            let ports = (0..).map(|index| Port { node: position, index });
            handles.extend(ports.zip(given).filter_map(|(port, handle)| Some((port, handle?))));
        }
        if parent.is_none() {
            self.parameters = graph.parameters.iter().map(|&node| ids[node]).collect();
        }
        graph.results.iter().map(|port| handles.get(port).copied()).collect()
    }

    /// Records what a node does with the handles that it takes, and returns those that it gives.
    fn follow_handles(&mut self, id: usize, node: &'a Node, taken: Handles) -> Handles {
        if let Some(name) = node.variable() {
            let first = *self.variables.entry(name).or_insert(id);
            self.resource_edges.push((id, first));
            return vec![Some(first)];
        }
        let Some(flow) = Flow::of(&node.op) else {
            if node.op != "IdentityN" {
                self.resource_edges.extend(taken.iter().flatten().map(|&handle| (id, handle)));
            }
            return if node.traits.forwards_inputs { taken } else { Vec::new() };
        };
        let (arguments, edges_before) =
            (&taken[flow.first_argument()..], self.resource_edges.len());
        let mut given = if flow == Flow::While { taken.clone() } else { vec![None; node.outputs] };
        for (index, body) in node.bodies.iter().enumerate() {
            let results = self.add(body, Some(id), arguments);
            // A value that may be either of two handles ties their variables together.
            for (given, result) in given.iter_mut().zip(results) {
                if let Some(result) = result.filter(|_| (flow, index) != (Flow::While, 0)) {
                    self.resource_edges.push((result, *given.get_or_insert(result)));
                }
            }
        }
        // A recursive function runs on one device, so all its variables must be there.
        if node.callee().is_some() {
            let inside = self.resource_edges[edges_before..].iter().map(|(_, handle)| handle);
            let used: BTreeSet<_> =
                inside.chain(taken.iter().flatten()).map(|&handle| (id, handle)).collect();
            self.resource_edges.extend(used);
        }
        given
    }

    /// Moves the nodes that do no work to where the work is: a loop, branch or call to a device of
    /// its bodies, and a constant or parameter to its first reader.
    pub fn settle_the_rest(
        &self,
        placed: &mut [usize],
        target: usize,
        is_constrained: impl Fn(usize) -> bool,
    ) {
        let works = |id: &usize| !self.entries[*id].is_free();
        for (id, entry) in self.entries.iter().enumerate().rev() {
            let mut inner = entry.inside.clone().filter(works).map(|inner| placed[inner]);
            if !inner.clone().any(|device| device == placed[id]) {
                placed[id] = inner.next().unwrap_or(placed[id]);
            }
        }
        let mut readers = vec![None; placed.len()];
        for (id, entry) in self.entries.iter().enumerate().rev().filter(|(id, _)| works(id)) {
            entry.inputs.iter().for_each(|&input| readers[input] = Some(id));
        }
        let idle = (0..placed.len()).find(works).map_or(target, |id| placed[id]);
        for (id, entry) in self.entries.iter().enumerate().filter(|(id, _)| !works(id)) {
            let is_read = readers[id].is_some() && entry.node.op == "Const";
            if entry.parent.is_some() || is_read || !is_constrained(id) {
                placed[id] = readers[id].or(entry.parent).map_or(idle, |other| placed[other]);
            }
        }
    }
}

/// Each node that makes or takes variables' handles, with those variables' `VarHandleOp`s.
pub fn variable_users(graph: &Graph) -> Vec<(&Node, Vec<&Node>)> {
    let flat = Flat::of(graph);
    let mut users = BTreeMap::<usize, Vec<&Node>>::new();
    for &(user, handle) in &flat.resource_edges {
        users.entry(user).or_default().push(flat.entries[handle].node);
    }
    users.into_iter().map(|(user, handles)| (flat.entries[user].node, handles)).collect()
}
