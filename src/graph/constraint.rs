//! What a node asks of the placer.

use std::sync::Arc;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct PlacementConstraint {
    /// A pattern of devices, as the model spells it.
    pub device: Option<Arc<str>>,
    /// Nodes that share a group must share a device.
    pub groups: Vec<Arc<Group>>,
}

/// A colocation group, from TensorFlow's `_class` attribute.
#[derive(Debug, PartialEq)]
pub struct Group {
    /// Each call of a function has groups of its own.
    pub id: usize,
    pub name: String,
    /// The device that the group's namesake node requests. The request holds even once that node is
    /// optimized away.
    pub device: Option<Arc<str>>,
}
