//! Which variables a graph reads and writes, and where the checkpoint keeps each.

use std::collections::{BTreeMap, BTreeSet};

use crate::error::{Result, bail, ensure};
use crate::graph::{Graph, Node, Port};
use crate::saved_model::Bundle;
use crate::tensor::Tensor;

/// The variables that some folded graphs use.
#[derive(Clone, Default)]
pub struct Usage {
    pub used: BTreeSet<String>,
    pub written: BTreeSet<String>,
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
        usage.written.extend(returned(graph));
        graph.visit(&mut |graph, node| {
            usage.used.extend(node.variable());
            if !matches!(node.op.as_str(), "ReadVariableOp" | "ResourceGather" | "Identity") {
                usage.written.extend(node.inputs.iter().filter_map(|port| variable(graph, port)));
            }
            usage.written.extend(node.bodies.iter().flat_map(returned));
        });
        usage
    }
}

/// Where the restore function gets a variable's value.
pub struct Saved {
    /// The `VarHandleOp`, which declares the dtype and shape.
    pub handle: Node,
    /// The checkpoint key and slice, or else the op that computes the value.
    source: Result<(Vec<u8>, String), String>,
}

impl Saved {
    pub fn read(&self, bundle: &Bundle) -> Result<Tensor> {
        let name = self.handle.variable().unwrap_or_default();
        let (key, part) = match &self.source {
            Ok(source) => source,
            Err(op) => bail!(
                Unimplemented,
                "variable {name:?} is restored through {op}, which is not supported"
            ),
        };
        let value = bundle.read(key, part)?;
        let fits = self.handle.attrs.get("dtype").is_ok_and(|dtype| value.dtype() == dtype)
            && self
                .handle
                .attrs
                .optional::<&crate::tensor::PartialShape>("shape")?
                .is_none_or(|shape| shape.accepts(value.shape()));
        ensure!(
            fits,
            "the checkpoint has {} for variable {name:?}; do the \
             graph and variables come from one export?",
            value.summary()
        );
        Ok(value)
    }
}

/// Reads the folded restore function rather than running it. Each value then stays in the
/// checkpoint until a function needs it, and only that function's packed form stays in memory.
pub fn saved_variables(restore: &Graph) -> BTreeMap<String, Saved> {
    let source = |port: Port| {
        let Port { node, index } = restore.source(port);
        let node = &restore.nodes[node];
        let text = |input: usize| {
            restore
                .constant(*node.inputs.get(input)?)?
                .as_slice::<Vec<u8>>()
                .ok()?
                .get(index)
                .cloned()
        };
        let source = text(1).zip(text(2).and_then(|part| String::from_utf8(part).ok()));
        source.filter(|_| node.op == "RestoreV2").ok_or_else(|| node.op.clone())
    };
    let assignment = |node: &Node| {
        let ("AssignVariableOp", &[handle, value]) = (node.op.as_str(), &node.inputs[..]) else {
            return None;
        };
        let handle = restore.nodes[restore.source(handle).node].clone();
        Some((handle.variable()?, Saved { handle, source: source(value) }))
    };
    restore.nodes.iter().filter_map(assignment).collect()
}
