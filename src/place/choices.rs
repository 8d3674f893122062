//! The choices that the rules leave open, for a search to make.

use std::collections::HashMap;
use std::rc::Rc;

use super::groups::{Groups, Requirements};
use super::{Assignment, Placer};
use crate::device::Device;
use crate::error::Result;
use crate::graph::Graph;

/// The placements that the rules allow. Each list has an entry for every node, in the order of
/// [`Graph::visit`]. A device is given by its position among the placer's devices.
pub struct PlacementChoices {
    /// Nodes with the same number here must share a device. The number is the position of one of
    /// those nodes.
    pub groups: Vec<usize>,
    pub candidates: Vec<Rc<[usize]>>,
    /// The device that the rules would choose for each node.
    pub default: Vec<usize>,
}

impl Placer<'_> {
    /// Like [`place`](Self::place), with each node's device from `choose`.
    pub fn place_by(
        &self,
        graph: &Graph,
        target: &Device,
        choose: impl FnOnce(PlacementChoices) -> Vec<usize>,
    ) -> Result<Assignment> {
        self.place_with(graph, target, |groups, target, placed| {
            *placed = choose(self.allowed(groups, target, std::mem::take(placed)));
        })
    }

    fn allowed(&self, groups: &mut Groups, target: usize, default: Vec<usize>) -> PlacementChoices {
        let roots: Vec<_> = (0..default.len()).map(|id| groups.root(id)).collect();
        let mut known = HashMap::new();
        let candidates = roots.iter().map(|&root| {
            let requirements = groups.requirements(root);
            known.entry(requirements).or_insert_with(|| self.choices(requirements, target)).clone()
        });
        PlacementChoices { candidates: candidates.collect(), groups: roots, default }
    }

    /// A node stays among the devices that the user named for the function, if it can.
    fn choices(&self, requirements: &Requirements, target: usize) -> Rc<[usize]> {
        let all = self.candidates(requirements, target);
        let is_named = |&device: &usize| self.policy.pattern.matches(self.devices[device].name());
        let named: Rc<[_]> = all.iter().copied().filter(is_named).collect();
        if named.is_empty() { all.into() } else { named }
    }
}
