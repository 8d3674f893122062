//! `Switch` and `Merge` become `If`s.
//!
//! The output of a `Switch` that was not chosen is dead, as is whatever depends on it, up to a
//! `Merge`. Here each value has a guard: the tests that all pass if it is alive. Neighbouring nodes
//! with one guard go into one `If`, whose other branch gives `false` for each dead value. The
//! method does not rely on the graph's structure, which optimizers and converters do not keep.

use std::collections::{BTreeSet, HashMap};
use std::rc::Rc;

use indexmap::IndexSet;

use crate::error::{Result, ensure};
use crate::graph::{Graph, Node, NodeId, Port};
use crate::tensor::Tensor;

const MAX_TESTS: usize = 256;

/// A set of tests, each of which is a boolean value of the flat graph.
type LivenessGuard = Rc<BTreeSet<NodeId>>;

pub fn into_flows(old: Graph) -> Result<Graph> {
    if !old
        .nodes
        .iter()
        .any(|node| matches!(node.op.as_str(), "Switch" | "Merge" | "ControlTrigger"))
    {
        return Ok(old);
    }
    let mut flat = FlatGraph::default();
    let mut moved = Vec::<FlatNode>::new();
    for node in old.nodes {
        let about = node.describe();
        moved.push(flat.place(node, &moved).map_err(|error| error.within(about))?);
    }
    flat.graph.parameters = old.parameters.iter().map(|&id| moved[id].wait.0).collect();
    flat.graph.targets = old.targets.iter().map(|&id| moved[id].wait.0).collect();
    for port in old.results {
        let (value, guard) = moved[port.node].outputs[port.index].clone();
        flat.ensure_alive(value, &guard);
        flat.graph.results.push(value);
    }
    Ok(flat.into_blocks())
}

/// What a node became in the flat graph: the node to wait for, and its outputs, each with its
/// guard.
struct FlatNode {
    wait: (NodeId, LivenessGuard),
    outputs: Vec<(Port, LivenessGuard)>,
}

/// The graph without `Switch` and `Merge`, before its nodes are put into `If`s.
#[derive(Default)]
struct FlatGraph {
    graph: Graph,
    /// For each node, the value that says whether it runs, if it does not always.
    runs_if: Vec<Option<NodeId>>,
    /// For each predicate, the tests that it is false and that it is true.
    tests: HashMap<Port, [NodeId; 2]>,
    opposites: HashMap<NodeId, NodeId>,
    conjunctions: HashMap<LivenessGuard, NodeId>,
}

fn union<'a>(mut guards: impl Iterator<Item = &'a LivenessGuard>) -> LivenessGuard {
    let first = guards.next().cloned().unwrap_or_default();
    guards.fold(first, |all, next| match () {
        () if next.is_subset(&all) => all,
        () if all.is_subset(next) => next.clone(),
        () => Rc::new(&*all | next),
    })
}

fn with_test(guard: &BTreeSet<NodeId>, test: NodeId) -> Result<LivenessGuard> {
    ensure!(guard.len() < MAX_TESTS, Unimplemented, "it is inside more than {MAX_TESTS} branches");
    Ok(Rc::new(guard.iter().copied().chain([test]).collect()))
}

/// Whether the node may as well run on dead values.
fn is_harmless(node: &Node) -> bool {
    node.is_plumbing() || node.variable().is_some()
}

impl FlatGraph {
    fn add(&mut self, node: Node, guard: &LivenessGuard) -> NodeId {
        let runs_if = if is_harmless(&node) { None } else { self.conjunction(guard) };
        self.runs_if.push(runs_if);
        self.graph.add(node)
    }

    fn logic(&mut self, op: &str, inputs: &[NodeId]) -> NodeId {
        let inputs = Vec::from_iter(inputs.iter().copied().map(Port::first));
        self.add(Node::new("", op, &inputs), &LivenessGuard::default())
    }

    fn constant(&mut self, value: Tensor) -> Port {
        Port::first(self.add(Node::constant("", value), &LivenessGuard::default()))
    }

    /// Returns the value that says whether all the tests pass, or `None` if there are no tests.
    fn conjunction(&mut self, guard: &LivenessGuard) -> Option<NodeId> {
        if let Some(&known) = self.conjunctions.get(guard) {
            return Some(known);
        }
        let all =
            guard.iter().copied().reduce(|all, test| self.logic("LogicalAnd", &[all, test]))?;
        self.conjunctions.insert(guard.clone(), all);
        Some(all)
    }

    fn place(&mut self, mut node: Node, moved: &[FlatNode]) -> Result<FlatNode> {
        let inputs =
            Vec::from_iter(node.inputs.iter().map(|port| &moved[port.node].outputs[port.index]));
        let waits = Vec::from_iter(node.after.iter().map(|&id| &moved[id].wait));
        node.inputs = inputs.iter().map(|(port, _)| *port).collect();
        node.after = waits.iter().map(|(id, _)| *id).collect();
        let mut guard = union(
            inputs.iter().map(|(_, guard)| guard).chain(waits.iter().map(|(_, guard)| guard)),
        );
        match node.op.as_str() {
            "Merge" => return self.merge(node, &inputs),
            "Switch" => {
                let tests = self.tests_of(node.inputs[1], &inputs[1].1);
                let id = self.add(
                    Node {
                        after: node.after,
                        ..Node::new(node.name, "Identity", &node.inputs[..1])
                    },
                    &guard,
                );
                let outputs =
                    tests.iter().map(|&test| Ok((Port::first(id), with_test(&guard, test)?)));
                return Ok(FlatNode {
                    outputs: outputs.collect::<Result<_>>()?,
                    wait: (id, guard),
                });
            }
            "ControlTrigger" => {
                (node, guard) = (Node::join(node.name, node.after), LivenessGuard::default())
            }
            _ => {}
        }
        let (outputs, id) = (0..node.outputs, self.add(node, &guard));
        Ok(FlatNode {
            outputs: outputs.map(|index| (Port { node: id, index }, guard.clone())).collect(),
            wait: (id, guard),
        })
    }

    fn tests_of(&mut self, predicate: Port, guard: &LivenessGuard) -> [NodeId; 2] {
        let source = self.graph.source(predicate);
        // The same predicate under another guard has tests of its own, since a dead test fails.
        let runs_if = self.conjunction(guard);
        if let Some(&tests) =
            self.tests.get(&source).filter(|tests| self.runs_if[tests[0]] == runs_if)
        {
            return tests;
        }
        let is_false = self.add(Node::new("", "LogicalNot", &[predicate]), guard);
        let is_true = self.add(Node::new("", "LogicalNot", &[Port::first(is_false)]), guard);
        self.opposites.extend([(is_false, is_true), (is_true, is_false)]);
        self.tests.insert(source, [is_false, is_true]);
        [is_false, is_true]
    }

    /// Rewrites a `Merge`, which gives the first input that is alive, and that input's position.
    fn merge(&mut self, node: Node, inputs: &[&(Port, LivenessGuard)]) -> Result<FlatNode> {
        ensure!(!inputs.is_empty(), "it has no inputs");
        let mut merged: Option<([Port; 2], LivenessGuard)> = None;
        for (position, (value, guard)) in inputs.iter().copied().enumerate().rev() {
            let own = [*value, self.constant(Tensor::scalar(position as i32))];
            merged = Some(match (merged, self.conjunction(guard)) {
                (Some((later, other)), Some(is_alive)) => {
                    let choice = Node {
                        outputs: 2,
                        bodies: vec![passing(4, 0..2), passing(4, 2..4)],
                        ..Node::new(
                            &node.name,
                            "If",
                            &[&[Port::first(is_alive)][..], &own, &later].concat(),
                        )
                    };
                    let id = self.add(choice, &LivenessGuard::default());
                    ([0, 1].map(|index| Port { node: id, index }), self.either(guard, &other)?)
                }
                _ => (own, guard.clone()),
            });
        }
        let (values, guard) = merged.expect("there is an input");
        let [value, position] = values.map(|value| {
            self.add(
                Node { after: node.after.clone(), ..Node::new(&node.name, "Identity", &[value]) },
                &guard,
            )
        });
        Ok(FlatNode {
            outputs: [value, position].map(|id| (Port::first(id), guard.clone())).into(),
            wait: (value, guard),
        })
    }

    fn either(&mut self, left: &LivenessGuard, right: &LivenessGuard) -> Result<LivenessGuard> {
        let common = &**left & right;
        let own = |guard: &LivenessGuard| Vec::from_iter(guard.difference(&common).copied());
        if matches!((&own(left)[..], &own(right)[..]), ([a], [b]) if self.opposites.get(a) == Some(b))
        {
            return Ok(Rc::new(common));
        }
        let (Some(left), Some(right)) = (self.conjunction(left), self.conjunction(right)) else {
            return Ok(LivenessGuard::default());
        };
        with_test(&common, self.logic("LogicalOr", &[left, right]))
    }

    fn ensure_alive(&mut self, value: Port, guard: &LivenessGuard) {
        let Some(is_alive) = self.conjunction(guard) else { return };
        let name = self.graph.nodes[value.node].name.clone();
        let message = format!("{name:?} has no value, as its branch was not taken");
        let inputs = [Port::first(is_alive), self.constant(Tensor::scalar(message.into_bytes()))];
        let check = self.add(
            Node { outputs: 0, ..Node::new(name, "Assert", &inputs) },
            &LivenessGuard::default(),
        );
        self.graph.targets.push(check);
    }

    fn into_blocks(self) -> Graph {
        let Self { graph: Graph { nodes, parameters, results, targets }, runs_if, .. } = self;
        let mut last_use = vec![0; nodes.len()];
        for (id, node) in nodes.iter().enumerate() {
            node.inputs.iter().for_each(|input| last_use[input.node] = id);
        }
        results.iter().for_each(|result| last_use[result.node] = usize::MAX);
        let mut blocks = IfBuilder { last_use, ..IfBuilder::default() };
        for (id, (node, runs_if)) in nodes.into_iter().zip(runs_if).enumerate() {
            blocks.add(id, node, runs_if);
        }
        blocks.close(usize::MAX);
        Graph {
            parameters: parameters.iter().map(|id| blocks.waits[id]).collect(),
            results: results.iter().map(|port| blocks.ports[port]).collect(),
            targets: targets.iter().map(|id| blocks.waits[id]).collect(),
            ..blocks.graph
        }
    }
}

/// Returns a branch that gives some of its arguments.
fn passing(arguments: usize, given: std::ops::Range<usize>) -> Graph {
    let mut graph = Graph::default();
    let parameters = Vec::from_iter((0..arguments).map(|_| graph.add_parameter("")));
    Graph { results: parameters[given].to_vec(), ..graph }
}

/// The final graph while it is built. The maps are keyed by the flat graph's nodes.
#[derive(Default)]
struct IfBuilder {
    graph: Graph,
    ports: HashMap<Port, Port>,
    waits: HashMap<NodeId, NodeId>,
    last_use: Vec<NodeId>,
    /// The nodes for the next `If`, whose condition is `runs_if`.
    open: Vec<(NodeId, Node)>,
    runs_if: Option<NodeId>,
}

impl IfBuilder {
    fn add(&mut self, id: NodeId, mut node: Node, runs_if: Option<NodeId>) {
        let needs_open = node.sources().any(|source| !self.waits.contains_key(source));
        if runs_if != self.runs_if && (needs_open || runs_if.is_some()) {
            self.close(id);
        }
        if runs_if.is_some() {
            self.runs_if = runs_if;
            return self.open.push((id, node));
        }
        node.inputs.iter_mut().for_each(|input| *input = self.ports[input]);
        node.after.iter_mut().for_each(|wait| *wait = self.waits[wait]);
        let (outputs, new) = (0..node.outputs, self.graph.add(node));
        self.ports
            .extend(outputs.map(|index| (Port { node: id, index }, Port { node: new, index })));
        self.waits.insert(id, new);
    }

    /// Turns the open nodes into an `If`, which gives what nodes from `next` on read.
    fn close(&mut self, next: NodeId) {
        let (Some(condition), nodes) = (self.runs_if.take(), std::mem::take(&mut self.open)) else {
            return;
        };
        let inputs = nodes.iter().flat_map(|(_, node)| &node.inputs);
        let taken: IndexSet<Port> =
            inputs.filter(|input| self.ports.contains_key(input)).copied().collect();
        let (mut alive, mut dead) = (passing(taken.len(), 0..0), passing(taken.len(), 0..0));
        let arguments = [Port::first(condition)].into_iter().chain(taken.iter().copied());
        let mut flow = Node::new(
            &nodes[0].1.name,
            "If",
            &Vec::from_iter(arguments.map(|port| self.ports[&port])),
        );
        let (mut inside, mut given) = (HashMap::new(), Vec::new());
        for (id, mut node) in nodes {
            for input in &mut node.inputs {
                *input = taken
                    .get_index_of(input)
                    .map_or_else(|| Port { node: inside[&input.node], ..*input }, Port::first);
            }
            flow.after.extend(node.after.iter().filter_map(|wait| self.waits.get(wait)));
            node.after = node.after.iter().filter_map(|wait| inside.get(wait).copied()).collect();
            let (outputs, is_wanted) = (0..node.outputs, self.last_use[id] >= next);
            let new = alive.add(node);
            inside.insert(id, new);
            // Whatever was imported was needed, if only to be waited for.
            alive.targets.extend((self.last_use[id] == 0).then_some(new));
            for index in outputs.filter(|_| is_wanted) {
                alive.results.push(Port { node: new, index });
                given.push(Port { node: id, index });
            }
        }
        dead.results =
            vec![Port::first(dead.add(Node::constant("dead", Tensor::scalar(false)))); given.len()];
        (flow.outputs, flow.has_effects) = (given.len(), alive.has_effects());
        let new = self.graph.add(Node { bodies: vec![alive, dead], ..flow });
        self.ports.extend(given.into_iter().zip((0..).map(|index| Port { node: new, index })));
        self.waits.extend(inside.into_keys().map(|id| (id, new)));
    }
}
