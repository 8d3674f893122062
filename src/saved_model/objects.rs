//! Finds variables in the checkpoint through the object graph, as Python's loader does.
//!
//! The restore op is not always enough. For a Keras 3 variable that a `tf.Module` tracks, it fills a
//! copy, while the signatures read the original.

use std::collections::{BTreeMap, HashMap, VecDeque};

use prost::Message;

use super::{Bundle, MetaGraph};
use crate::error::{Result, error};
use crate::graph::split_tensor_name;
use crate::proto::{AttrKind, NodeDef, ObjectGraph};
use crate::tensor::Memory;

const OBJECT_GRAPH_KEY: &[u8] = b"_CHECKPOINTABLE_OBJECT_GRAPH";
const VARIABLE_VALUE: &str = "VARIABLE_VALUE";

impl MetaGraph {
    /// Each `VarHandleOp` that a call of the top-level graph captures, with its object's number.
    pub fn captured_variables(&self) -> Vec<(&NodeDef, i32)> {
        let Some(objects) = &self.meta.object_graph_def else { return Vec::new() };
        let handles = self.graph.node.iter().filter(|node| node.op == "VarHandleOp");
        let handles: HashMap<_, _> = handles.map(|node| (node.name.as_str(), node)).collect();
        let mut captured = BTreeMap::new();
        for call in &self.graph.node {
            let Some(AttrKind::Func(callee)) =
                call.attr.get("f").and_then(|attr| attr.value.as_ref())
            else {
                continue;
            };
            let bound = objects.concrete_functions.get(&callee.name).into_iter();
            // Captures are a call's last arguments.
            let inputs = call.input.iter().rev().filter(|input| !input.starts_with('^'));
            for (input, &object) in inputs.zip(bound.flat_map(|it| it.bound_inputs.iter().rev())) {
                let handle = handles.get(split_tensor_name(input).0);
                captured.extend(handle.map(|&handle| (&handle.name, (handle, object))));
            }
        }
        captured.into_values().collect()
    }

    /// The checkpoint's key for each object that is a variable. The model's objects are matched with
    /// the checkpoint's by their paths from the root.
    pub fn checkpoint_keys(
        &self,
        bundle: &Bundle,
        budget: &Memory,
    ) -> Result<HashMap<i32, String>> {
        let mut keys = HashMap::new();
        let has_objects = bundle.keys().any(|key| key == OBJECT_GRAPH_KEY);
        let Some(objects) = self.meta.object_graph_def.as_ref().filter(|_| has_objects) else {
            return Ok(keys);
        };
        let encoded = bundle.read(OBJECT_GRAPH_KEY, "", budget)?;
        let encoded = encoded.as_slice::<Vec<u8>>()?.first().map_or(&[][..], Vec::as_slice);
        // An empty object takes two bytes in the file.
        let _decoded = budget.reserve(32 * encoded.len() as u64)?;
        let stored = ObjectGraph::decode(encoded).map_err(|cause| {
            error!(DataLoss, "the checkpoint's object graph is damaged: {cause}")
        })?;

        let (mut unvisited, mut is_seen) =
            (VecDeque::from([(0, 0)]), vec![false; objects.nodes.len()]);
        let mut children = HashMap::new();
        for (parent, object) in (0..).zip(&stored.nodes) {
            children
                .extend(object.children.iter().map(|it| ((parent, &it.local_name), it.node_id)));
        }
        while let Some((id, stored_id)) = unvisited.pop_front() {
            let pair = objects.nodes.get(id as usize).zip(stored.nodes.get(stored_id as usize));
            let Some((object, counterpart)) = pair else { continue };
            if std::mem::replace(&mut is_seen[id as usize], true) {
                continue;
            }
            let value = counterpart.attributes.first().filter(|it| it.name == VARIABLE_VALUE);
            keys.extend(value.map(|value| (id, value.checkpoint_key.clone())));
            unvisited.extend(object.children.iter().filter_map(|child| {
                Some((child.node_id, *children.get(&(stored_id, &child.local_name))?))
            }));
        }
        Ok(keys)
    }
}
