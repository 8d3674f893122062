//! Which variables a graph reads and writes.

use std::collections::BTreeSet;

use crate::graph::{Graph, Node, Port, ResourceUse};

/// The variables that some folded graphs use.
#[derive(Clone, Default)]
pub struct Usage {
    pub used: BTreeSet<String>,
    pub written: BTreeSet<String>,
    /// The variables that are written by additions alone, and never read.
    pub only_added_to: BTreeSet<String>,
}

impl Usage {
    /// A handle that goes anywhere but into a known reader counts as written.
    pub fn of(graph: &Graph) -> Self {
        let mut usage = Self::default();
        let variable =
            |graph: &Graph, port: &Port| graph.nodes[graph.source(*port).node].variable();
        let returned = |graph: &Graph| {
            graph.results.iter().filter_map(|port| variable(graph, port)).collect::<Vec<_>>()
        };
        let mut observed = BTreeSet::from_iter(returned(graph));
        usage.written.clone_from(&observed);
        graph.visit(&mut |graph, node| {
            usage.used.extend(node.variable());
            let escaping = Vec::from_iter(node.bodies.iter().flat_map(returned));
            let inputs = node.inputs.iter().filter(|_| node.op != "Identity");
            let inputs = Vec::from_iter(inputs.filter_map(|port| variable(graph, port)));
            if !matches!(node.traits.resource_use, ResourceUse::Reads { .. }) {
                usage.written.extend(inputs.iter().chain(&escaping).cloned());
            }
            if !node.traits.adds_to_variable {
                observed.extend(inputs.into_iter().chain(escaping));
            }
        });
        usage.only_added_to = &usage.written - &observed;
        usage
    }
}

/// Removes the assignments that give a variable the value that was read from it, unless the graph
/// writes that variable in another way too. Returns whether there were any.
///
/// Keras on JAX assigns every statistic and seed back after each call. Without those assignments the
/// function is pure, and the variables are constants.
pub fn drop_self_assignments(graph: &mut Graph) -> bool {
    fn reassigned(graph: &Graph, node: &Node) -> Option<String> {
        let producer = |port| &graph.nodes[graph.source(port).node];
        let ("AssignVariableOp", &[handle, value]) = (&*node.op, &node.inputs[..]) else {
            return None;
        };
        let read = Some(producer(value)).filter(|read| read.op == "ReadVariableOp")?;
        let name = producer(handle).variable()?;
        (producer(*read.inputs.first()?).variable()? == name).then_some(name)
    }
    fn remove(graph: &mut Graph, is_dropped: &dyn Fn(&String) -> bool) -> bool {
        let mut has_changed = false;
        for id in 0..graph.nodes.len() {
            let is_found = reassigned(graph, &graph.nodes[id]).as_ref().is_some_and(is_dropped);
            let node = &mut graph.nodes[id];
            if is_found {
                *node = Node::join(&node.name, std::mem::take(&mut node.after));
            }
            has_changed |=
                node.bodies.iter_mut().fold(is_found, |any, body| remove(body, is_dropped) | any);
        }
        has_changed
    }
    let mut is_any = false;
    graph.visit(&mut |graph, node| is_any |= reassigned(graph, node).is_some());
    if !is_any {
        return false;
    }
    let mut trial = graph.clone();
    remove(&mut trial, &|_| true);
    let written = Usage::of(&trial).written;
    remove(graph, &|name| !written.contains(name))
}
