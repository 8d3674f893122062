//! Gives each node of a function a name that no other has, so that any can be fetched.

use std::collections::HashMap;
use std::sync::Arc;

use crate::graph::{Graph, Group, Node};

/// A function that is called twice repeats its names, and so does an op that is rewritten as several.
/// The last of a name keeps it, since that has the op's own result. The others become `name@1` and so on.
pub fn make_names_unique(graph: &mut Graph) {
    let mut counts = HashMap::<String, [usize; 2]>::new();
    // A handle's name may be its variable's, so it keeps that. It still counts, so no other node does.
    let is_named = |node: &Node| node.op != Node::PARAMETER && !node.is_handle();
    graph.visit_mut(&mut |node| {
        if node.name.is_empty() && is_named(node) {
            node.name.clone_from(&node.op);
        }
        if node.op != Node::PARAMETER {
            counts.entry(node.name.clone()).or_default()[1] += 1;
        }
    });
    graph.visit_mut(&mut |node| {
        let Some([seen, total]) = counts.get_mut(&node.name).filter(|_| is_named(node)) else {
            return;
        };
        *seen += 1;
        if seen < total {
            let name = format!("{}@{seen}", node.name);
            // A group knows its head by name.
            for group in node.constraint.groups.iter_mut().filter(|it| it.name == node.name) {
                *group = Arc::new(Group {
                    id: group.id,
                    name: name.clone(),
                    device: group.device.clone(),
                });
            }
            node.name = name;
        }
    });
}
