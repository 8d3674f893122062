//! The device requests and colocation groups of one graph or call.

use std::collections::HashMap;
use std::sync::Arc;

use crate::device::DeviceName;
use crate::graph::{Group, PlacementConstraint};
use crate::proto::{AttrKind, NodeDef};

/// The placement that a call, loop or branch hands down to the nodes inside it.
#[derive(Clone, Default)]
pub struct InheritedPlacement {
    device: Option<Arc<str>>,
    /// A call's colocation groups.
    groups: Vec<Arc<Group>>,
    /// Whether the inner nodes' own requests are ignored.
    overrides: bool,
}

impl InheritedPlacement {
    /// Returns the constraint of the call itself.
    pub fn constraint(&self) -> PlacementConstraint {
        PlacementConstraint { device: self.device.clone(), groups: self.groups.clone() }
    }

    fn device_of(&self, def: &NodeDef) -> Option<Arc<str>> {
        if self.overrides || def.device.is_empty() {
            return self.device.clone();
        }
        // A name that does not parse is left for the placer to report.
        let parse = |name| DeviceName::parse_full(name).ok();
        let both = parse(&def.device).zip(self.device.as_deref().and_then(parse));
        Some(
            both.map_or_else(|| def.device.clone(), |(own, outer)| own.or(&outer).to_string())
                .into(),
        )
    }
}

pub struct Constraints<'a> {
    inherited: InheritedPlacement,
    groups: HashMap<&'a str, Arc<Group>>,
}

impl<'a> Constraints<'a> {
    /// `groups_made` counts across all the calls of an import.
    pub fn new(
        nodes: &'a [NodeDef],
        definitions: &HashMap<&str, &NodeDef>,
        inherited: InheritedPlacement,
        groups_made: &mut usize,
    ) -> Self {
        let mut groups = HashMap::new();
        for name in nodes.iter().flat_map(classes) {
            groups.entry(name).or_insert_with(|| {
                *groups_made += 1;
                let device = definitions.get(name).and_then(|def| inherited.device_of(def));
                Arc::new(Group { id: *groups_made, name: name.to_owned(), device })
            });
        }
        Self { inherited, groups }
    }

    pub fn of(&self, def: &NodeDef) -> PlacementConstraint {
        let names = classes(def).chain([def.name.as_str()]);
        let mut groups: Vec<_> = names.filter_map(|name| self.groups.get(name).cloned()).collect();
        // Like the call's device, the call's groups are for the nodes that ask for nothing
        // themselves.
        if self.inherited.overrides || (groups.is_empty() && def.device.is_empty()) {
            groups.extend_from_slice(&self.inherited.groups);
        }
        PlacementConstraint { device: self.inherited.device_of(def), groups }
    }

    /// As in TensorFlow, only partitioned calls, and loops and branches that are marked for
    /// lowering, can have bodies that name devices of their own.
    pub fn inside(&self, def: &NodeDef) -> InheritedPlacement {
        let mark = def.attr.get("_lower_using_switch_merge").and_then(|mark| mark.value.as_ref());
        let is_lowered = mark == Some(&AttrKind::Bool(true)) && !self.inherited.overrides;
        let overrides = !is_lowered && !def.op.ends_with("PartitionedCall");
        let PlacementConstraint { device, groups } = self.of(def);
        InheritedPlacement { device, groups, overrides }
    }
}

fn classes(def: &NodeDef) -> impl Iterator<Item = &str> {
    let names = match def.attr.get("_class").and_then(|class| class.value.as_ref()) {
        Some(AttrKind::List(list)) => &list.s[..],
        _ => &[],
    };
    names.iter().filter_map(|name| str::from_utf8(name).ok()?.strip_prefix("loc:@"))
}
