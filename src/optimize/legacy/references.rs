//! Reference variables become resource variables.
//!
//! In TensorFlow a reference that passes through `Identity` still shares the variable's buffer, and
//! so shows later writes. It therefore stays a handle here, and is read by the node that needs the
//! value, once all else that the node waits for is done.

use std::collections::HashMap;

use crate::graph::{Attr, Graph, Node, NodeId, Port, Signature};
use crate::kernels::Registry;
use crate::tensor::PartialShape;

pub fn is_variable(op: &str) -> bool {
    matches!(op, "Variable" | "VariableV2")
}

/// Returns the op that does to a resource what `op` does to a reference, and how many variables
/// that op takes.
fn resource_op(ops: &Registry, op: &str) -> Option<(String, usize)> {
    let name = match op {
        "IsVariableInitialized" => return Some(("VarIsInitializedOp".to_owned(), 1)),
        "Assign" | "AssignAdd" | "AssignSub" => format!("{op}VariableOp"),
        _ => format!("Resource{op}"),
    };
    let variables = ops.get(&name)?.written_variables;
    (variables > 0).then_some((name, variables))
}

#[derive(Default)]
struct ReferenceRewriter {
    graph: Graph,
    /// The dtype of each value that is a handle in place of a reference.
    references: HashMap<Port, Attr>,
}

pub fn into_resources(ops: &Registry, old: Graph) -> Graph {
    let (mut rewrite, mut moved) = (ReferenceRewriter::default(), Vec::<NodeId>::new());
    for mut node in old.nodes {
        node.sources_mut().for_each(|id| *id = moved[*id]);
        moved.push(rewrite.add(ops, node));
    }
    let targets: Vec<_> = old.targets.iter().map(|&id| moved[id]).collect();
    let results: Vec<_> =
        old.results.iter().map(|&port| Port { node: moved[port.node], ..port }).collect();
    let writes = results.iter().filter(|port| rewrite.references.contains_key(port));
    let last = Node::join("", writes.map(|port| port.node).collect());
    let results = results.into_iter().map(|port| rewrite.value(port, &last)).collect();
    rewrite.graph.nodes.iter_mut().for_each(|node| ops.resolve(node));
    Graph {
        results,
        targets,
        parameters: old.parameters.iter().map(|&id| moved[id]).collect(),
        ..rewrite.graph
    }
}

impl ReferenceRewriter {
    fn add(&mut self, ops: &Registry, mut node: Node) -> NodeId {
        if is_variable(&node.op) {
            let dtype = node.attrs.raw("dtype").cloned().unwrap_or(Attr::Type(0));
            if node.op == "Variable"
                && node
                    .attrs
                    .get("shape")
                    .is_ok_and(|shape: &PartialShape| shape.dims() == Some(&[]))
            {
                // The first version of the op wrote an unknown shape as a scalar's.
                node.attrs.remove("shape");
            }
            let id = self.graph.add(Node { op: "VarHandleOp".to_owned(), ..node });
            self.references.insert(Port::first(id), dtype);
            return id;
        }
        let Some(dtype) = node.inputs.first().and_then(|first| self.references.get(first)).cloned()
        else {
            self.read_inputs(&mut node, 0);
            return self.graph.add(node);
        };
        if let Some((op, variables)) = resource_op(ops, &node.op) {
            return self.add_on_resource(Node { op, ..node }, variables, dtype);
        }
        let forwards = match node.op.as_str() {
            "Identity" | "Switch" => true,
            "Enter" => node.attrs.get("is_constant").unwrap_or(false),
            _ => false,
        };
        self.read_inputs(&mut node, usize::from(forwards));
        let (outputs, id) = (if forwards { node.outputs } else { 0 }, self.graph.add(node));
        self.references.extend((0..outputs).map(|index| (Port { node: id, index }, dtype.clone())));
        id
    }

    fn add_on_resource(&mut self, mut node: Node, variables: usize, dtype: Attr) -> NodeId {
        self.read_inputs(&mut node, variables);
        if node.op == "VarIsInitializedOp" {
            return self.graph.add(node);
        }
        node.attrs.remove("use_locking");
        // Most of the ops on resources have another name for the type.
        if Signature::of(&node.op).is_some_and(|signature| signature.has_type_attr("dtype"))
            && let Some(dtype) = node.attrs.remove("T")
        {
            node.attrs.set("dtype", dtype);
        }
        if node.op == "AssignVariableOp" && node.attrs.raw("validate_shape").is_none() {
            node.attrs.set("validate_shape", Attr::Bool(true));
        }
        let mut same = Node {
            constraint: node.constraint.clone(),
            ..Node::new(&node.name, "Identity", &node.inputs[..1])
        };
        same.after.push(self.graph.add(Node { outputs: 0, has_effects: true, ..node }));
        let id = self.graph.add(same);
        self.references.insert(Port::first(id), dtype);
        id
    }

    fn read_inputs(&mut self, node: &mut Node, first: usize) {
        if !node.inputs.iter().skip(first).any(|input| self.references.contains_key(input)) {
            return;
        }
        let mut reader =
            Node { constraint: node.constraint.clone(), ..Node::join(&node.name, Vec::new()) };
        // A `Merge` waits for only one of its inputs, and a `Switch` has no order to give.
        if node.op != "Merge" {
            let producers = node.inputs.iter().map(|input| input.node);
            reader.after.extend(
                producers
                    .filter(|&id| self.graph.nodes[id].op != "Switch")
                    .chain(node.after.iter().copied()),
            );
        }
        for input in node.inputs.iter_mut().skip(first) {
            *input = self.value(*input, &reader);
        }
    }

    /// Returns the value of a port, at the time that `reader` could run.
    fn value(&mut self, port: Port, reader: &Node) -> Port {
        let Some(dtype) = self.references.get(&port) else { return port };
        let name = &self.graph.nodes[port.node].name;
        let mut read =
            Node { after: reader.after.clone(), ..Node::new(name, "ReadVariableOp", &[port]) };
        read.attrs.set("dtype", dtype.clone());
        Port::first(self.graph.add(read))
    }
}
