//! The names that are visible in one graph or one call, and what they have been imported as.

use std::collections::HashMap;
use std::sync::Arc;

use super::constraints::{Constraints, InheritedPlacement};
use crate::error::{Result, choices, ensure, error};
use crate::graph::{Attrs, NodeId, Port, split_tensor_name};
use crate::optimize::legacy::has_dataflow_control;
use crate::proto::NodeDef;

/// The nodes of the top-level graph or of one call.
pub struct Scope<'a> {
    pub definitions: HashMap<&'a str, &'a NodeDef>,
    pub function: Option<Arc<str>>,
    /// The values of the function's attribute placeholders.
    pub attrs: &'a Attrs,
    pub constraints: Constraints<'a>,
    pub has_dataflow_control: bool,
    /// Feeds, or the call's arguments.
    pub given: HashMap<(&'a str, usize), Port>,
    /// What the call itself has to wait for.
    pub entry: Option<NodeId>,
    /// What each node was imported as, or `None` while its inputs are being imported.
    pub imported: HashMap<&'a str, Option<Imported>>,
}

pub struct Imported {
    /// The node itself, or for a call, a node that follows the whole call.
    pub node: NodeId,
    pub call_results: Option<Vec<Port>>,
}

/// One entry of a node's input list.
pub enum Input<'a> {
    Control(&'a str),
    /// A data input. Without an index, it stands for a whole list of outputs.
    Data {
        node: &'a str,
        output: Option<&'a str>,
        index: Option<usize>,
    },
}

impl<'a> Scope<'a> {
    pub fn new(
        nodes: &'a [NodeDef],
        function: Option<Arc<str>>,
        attrs: &'a Attrs,
        inherited: InheritedPlacement,
        groups_made: &mut usize,
    ) -> Result<Self> {
        let mut definitions = HashMap::with_capacity(nodes.len());
        for node in nodes {
            ensure!(
                definitions.insert(node.name.as_str(), node).is_none(),
                "two nodes are named {:?}",
                node.name
            );
        }
        Ok(Self {
            constraints: Constraints::new(nodes, &definitions, inherited, groups_made),
            has_dataflow_control: has_dataflow_control(nodes),
            definitions,
            function,
            attrs,
            given: HashMap::new(),
            entry: None,
            imported: HashMap::new(),
        })
    }

    pub fn definition(&self, name: &str) -> Result<&'a NodeDef> {
        self.definitions.get(name).copied().ok_or_else(|| {
            let shared_start = |known: &str| {
                known
                    .chars()
                    .zip(name.chars())
                    .take_while(|(a, b)| a.eq_ignore_ascii_case(b))
                    .count()
            };
            let mut known: Vec<_> = self.definitions.keys().collect();
            known.sort_by_cached_key(|known| {
                (usize::MAX - shared_start(known), known.len(), **known)
            });
            error!(NotFound, "there is no node {name:?}; the nodes are {}", choices(known))
        })
    }

    pub fn parse(&self, input: &'a str) -> Input<'a> {
        if let Some(node) = input.strip_prefix('^') {
            return Input::Control(node);
        }
        let (node, index) = split_tensor_name(input);
        match (&self.function, node.split_once(':')) {
            (Some(_), Some((name, output))) => Input::Data {
                node: name,
                output: Some(output),
                index: (node != input).then_some(index),
            },
            _ => Input::Data { node, output: None, index: Some(index) },
        }
    }

    /// Returns the node that must be imported before this input can be resolved.
    pub fn dependency(&self, input: &'a str) -> Option<&'a str> {
        match self.parse(input) {
            Input::Data { node, output: None, index: Some(index) }
                if self.given.contains_key(&(node, index)) =>
            {
                None
            }
            // Any other node that is fed must still run for the nodes that wait for it.
            Input::Control(node)
                if self.given.contains_key(&(node, 0))
                    && self
                        .definitions
                        .get(node)
                        .is_none_or(|def| def.op.starts_with("Placeholder")) =>
            {
                None
            }
            Input::Data { node, .. } | Input::Control(node) => Some(node),
        }
    }
}
