//! Which variables a graph reads and writes.

use std::collections::BTreeSet;

use crate::graph::{Graph, Port, ResourceUse};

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
            let only_reads = matches!(node.traits.resource_use, ResourceUse::Reads { .. });
            if node.op != "Identity" && !only_reads {
                usage.written.extend(node.inputs.iter().filter_map(|port| variable(graph, port)));
            }
            usage.written.extend(node.bodies.iter().flat_map(returned));
        });
        usage
    }
}
