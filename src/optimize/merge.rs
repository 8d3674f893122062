//! Common-subexpression elimination.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};

use crate::graph::{Attr, Graph, Node, NodeId};

/// Larger constants are the same only if they share their memory.
const COMPARED_BYTES: usize = 256;

/// The nodes of one graph, keyed by what they compute.
#[derive(Default)]
pub struct CseTable(HashMap<u64, NodeId>);

impl CseTable {
    /// Adds a stateless node, unless the graph has an equivalent node already.
    pub fn add(&mut self, graph: &mut Graph, node: Node) -> NodeId {
        let Some(hash) = identity(&node).map(hash_of) else { return graph.add(node) };
        let is_equivalent = |&known: &NodeId| {
            let known = &graph.nodes[known];
            identity(known) == identity(&node)
                && (node.value().is_some() || known.attrs == node.attrs)
        };
        self.0.get(&hash).copied().filter(is_equivalent).unwrap_or_else(|| {
            self.0.insert(hash, graph.nodes.len());
            graph.add(node)
        })
    }
}

fn hash_of(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}

/// Returns all that two equivalent nodes share, except for the attributes that are compared
/// directly.
fn identity(node: &Node) -> Option<impl Hash + Eq> {
    let value = match node.value() {
        None => None,
        Some(value) => {
            let bytes = value.raw().ok()?;
            let is_small = bytes.len() <= COMPARED_BYTES;
            let content = if is_small { Ok(bytes) } else { Err(bytes.as_ptr()) };
            Some((value.dtype(), value.shape(), content))
        }
    };
    let mut numbers = Vec::new();
    node.attrs.iter().for_each(|(_, attr)| push_numbers(attr, &mut numbers));
    let Node { op, inputs, after, constraint, .. } = node;
    constraint.groups.is_empty().then_some((op, inputs, after, &constraint.device, value, numbers))
}

/// Adds an attribute's numbers by their bits, since zero has a sign.
fn push_numbers(attr: &Attr, numbers: &mut Vec<i64>) {
    match attr {
        Attr::Int(value) => numbers.push(*value),
        Attr::Float(value) => numbers.push(value.to_bits().into()),
        Attr::Bool(value) => numbers.push((*value).into()),
        Attr::List(items) => items.iter().for_each(|item| push_numbers(item, numbers)),
        _ => {}
    }
}
