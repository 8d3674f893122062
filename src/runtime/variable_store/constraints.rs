//! What all the functions that use a variable need of its device.
//!
//! A variable has one device for all of them, so it is placed by itself: in a small graph of its
//! handle and of every kind of node that takes it.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use crate::device::Device;
use crate::error::{Result, ensure};
use crate::graph::{Graph, Node, Port};
use crate::kernels::Table;
use crate::place::{Placer, Policy, variable_users};
use crate::runtime::device_snapshot::{DeviceSnapshot, VariableDevices};
use crate::tensor::{PartialShape, Tensor};

#[derive(Clone, Default)]
pub struct VariableConstraints(BTreeMap<String, VariableConstraint>);

#[derive(Clone)]
struct VariableConstraint {
    handle: Node,
    /// The policy of the first function that uses the variable.
    policy: Policy,
    users: Vec<VariableUser>,
}

/// A node that takes a variable.
#[derive(Clone)]
struct VariableUser {
    node: Node,
    /// All the variables that the node takes.
    takes: Vec<String>,
}

/// Copies a node out of its graph. Colocation groups are numbered within a graph, so only the
/// device that they request is kept.
fn detached(node: &Node) -> Node {
    let mut node = Node { after: Vec::new(), bodies: Vec::new(), ..node.clone() };
    let groups = std::mem::take(&mut node.constraint.groups);
    node.constraint.device =
        node.constraint.device.or_else(|| groups.iter().find_map(|group| group.device.clone()));
    node
}

impl VariableConstraints {
    pub fn add(&mut self, graph: &Graph, policy: &Policy, is_wanted: &dyn Fn(&str) -> bool) {
        let policy = Policy { inputs: Vec::new(), outputs: Vec::new(), ..policy.clone() };
        for (user, handles) in variable_users(graph) {
            let handles = handles.into_iter().chain([user]);
            let handles = handles.filter_map(|handle| Some((handle.variable()?, handle)));
            let handles: BTreeMap<_, _> = handles.filter(|(name, _)| is_wanted(name)).collect();
            let names: Vec<_> = handles.keys().cloned().collect();
            for (name, handle) in handles {
                let new = || VariableConstraint {
                    handle: detached(handle),
                    policy: policy.clone(),
                    users: Vec::new(),
                };
                let (users, user) =
                    (&mut self.0.entry(name).or_insert_with(new).users, detached(user));
                let is_same = |VariableUser { node: known, takes }: &VariableUser| {
                    (&known.op, &known.attrs, &known.constraint, takes)
                        == (&user.op, &user.attrs, &user.constraint, &names)
                };
                if !users.iter().any(is_same) {
                    users.push(VariableUser { node: user, takes: names.clone() });
                }
            }
        }
    }

    pub fn names(&self) -> impl Iterator<Item = &String> {
        self.0.keys()
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    pub fn handle(&self, name: &str) -> &Node {
        &self.0[name].handle
    }

    /// Refuses a value that the variable's functions could not read.
    pub fn check_value(
        &self,
        name: &str,
        declared: Option<&Node>,
        initial: Option<&Tensor>,
        value: &Tensor,
    ) -> Result<()> {
        let handle = self.0.get(name).map(|constraint| &constraint.handle).or(declared);
        ensure!(
            !handle.is_some_and(Node::is_table) || value.opaque::<Table>().is_some(),
            "{name:?} is a table, which only a function or a checkpoint can fill"
        );
        if let Some((table, handle)) = value.opaque::<Table>().zip(handle) {
            ensure!(
                Table::of(handle).is_ok_and(|empty| empty.is_of_the_kind_of(table)),
                "{name:?} is not a table of the same kind, with the same types and shape"
            );
        }
        let attrs = handle.map(|handle| &handle.attrs);
        let dtype = attrs.and_then(|attrs| attrs.get("dtype").ok()).or(initial.map(Tensor::dtype));
        let shape = attrs
            .and_then(|attrs| attrs.get::<&PartialShape>("shape").ok())
            .cloned()
            .unwrap_or_default();
        let dtype = dtype.unwrap_or(value.dtype());
        ensure!(
            dtype == value.dtype() && shape.accepts(value.shape()),
            "variable {name:?} is {dtype} {shape}, so it cannot be {}",
            value.summary()
        );
        Ok(())
    }

    /// Returns these variables, and all that some op needs on one device with them.
    pub fn with_colocated(&self, names: &BTreeSet<String>) -> BTreeSet<String> {
        let (mut found, mut unseen) = (BTreeSet::new(), Vec::from_iter(names));
        while let Some(name) = unseen.pop() {
            if found.insert(name.clone()) {
                unseen.extend(self.0[name].users.iter().flat_map(|user| &user.takes));
            }
        }
        found
    }

    /// Places the variables of `names` that share the first one's policy, and those of `names` that
    /// are colocated with them. Returns `None` if a device's restart is worth waiting for.
    pub fn place(
        &self,
        names: &BTreeSet<String>,
        fixed_device: &dyn Fn(&str) -> Option<Device>,
        snapshot: &DeviceSnapshot,
    ) -> Result<Option<VariableDevices>> {
        let Some(policy) = names.first().map(|name| &self.0[name].policy) else {
            return Ok(Some(VariableDevices::new()));
        };
        let batch = names.iter().filter(|&name| self.0[name].policy == *policy).cloned().collect();
        let all = self.with_colocated(&batch);
        let graph = self.graph_of(&all);
        let fixed =
            all.iter().filter_map(|name| Some((name.clone(), fixed_device(name)?))).collect();
        let solve = |placer: Placer| {
            let assignment = placer.place(&graph, placer.targets(&graph)?[0])?;
            let devices = assignment
                .by_node
                .iter()
                .map(|assigned| assignment.devices[assigned.device].clone());
            Ok(all.iter().cloned().zip(devices).filter(|(name, _)| names.contains(name)).collect())
        };
        // A variable stays where it is put, so it does not settle for less while its own device
        // is restarting.
        let exact = snapshot.solve(&Policy { is_soft: false, ..policy.clone() }, &fixed, solve);
        if exact.is_err() && policy.is_soft { snapshot.solve(policy, &fixed, solve) } else { exact }
    }

    /// Builds the graph that the placer is given. The handles come first, in the order of their
    /// names.
    fn graph_of(&self, names: &BTreeSet<String>) -> Graph {
        let mut graph = Graph::default();
        let handles: HashMap<_, _> = names
            .iter()
            .map(|name| (name, Port::first(graph.add(self.0[name].handle.clone()))))
            .collect();
        for (name, VariableUser { node: user, takes }) in
            names.iter().flat_map(|name| self.0[name].users.iter().map(move |user| (name, user)))
        {
            if *name == takes[0] {
                let inputs = takes.iter().map(|name| handles[name]).collect();
                // A handle that may stand for another only ties the two together.
                let tie = user.is_handle().then(|| Node {
                    constraint: user.constraint.clone(),
                    ..Node::join(&user.name, Vec::new())
                });
                graph.add(Node { inputs, ..tie.unwrap_or_else(|| user.clone()) });
            }
        }
        graph
    }
}
