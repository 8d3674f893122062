//! Which variables a graph reads and writes.

use std::collections::BTreeSet;

use crate::graph::{Graph, Port};

/// For an op that only reads a variable or table, the op that does the same with its value.
pub fn on_value(op: &str) -> Option<&str> {
    match op {
        "ReadVariableOp" => Some("Identity"),
        "ResourceGather" => Some("GatherV2"),
        "ResourceGatherNd" => Some("GatherNd"),
        "VariableShape" => Some("Shape"),
        "LookupTableFindV2" | "LookupTableSizeV2" | "LookupTableExportV2" => Some(op),
        _ => None,
    }
}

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
            if node.op != "Identity" && on_value(&node.op).is_none() {
                usage.written.extend(node.inputs.iter().filter_map(|port| variable(graph, port)));
            }
            usage.written.extend(node.bodies.iter().flat_map(returned));
        });
        usage
    }
}
