//! The choices that the rules leave open, for a search to make.

use std::collections::HashMap;
use std::rc::Rc;

use super::groups::{Demand, Groups};
use super::{Assignment, Placer};
use crate::device::Device;
use crate::error::Result;
use crate::graph::Graph;

/// Each list has an entry for every node, in the order of [`Graph::visit`]. Devices are positions
/// among the placer's.
pub struct Freedom {
    /// Nodes with the same number here must share a device. It is the position of one of them.
    pub groups: Vec<usize>,
    pub candidates: Vec<Rc<[usize]>>,
    /// What the rules would choose.
    pub default: Vec<usize>,
}

impl Placer<'_> {
    /// Like [`place`](Self::place), with each node's device from `choose`.
    pub fn place_by(
        &self,
        graph: &Graph,
        target: &Device,
        choose: impl FnOnce(Freedom) -> Vec<usize>,
    ) -> Result<Assignment> {
        self.place_with(graph, target, |groups, target, placed| {
            *placed = choose(self.freedom(groups, target, std::mem::take(placed)));
        })
    }

    fn freedom(&self, groups: &mut Groups, target: usize, default: Vec<usize>) -> Freedom {
        let roots: Vec<_> = (0..default.len()).map(|id| groups.root(id)).collect();
        let mut known = HashMap::new();
        let candidates = roots.iter().map(|&root| {
            let demand = groups.demand(root);
            known.entry(demand).or_insert_with(|| self.choices(demand, target)).clone()
        });
        Freedom { candidates: candidates.collect(), groups: roots, default }
    }

    /// A node stays among the devices that the user named for the function, if it can.
    fn choices(&self, demand: &Demand, target: usize) -> Rc<[usize]> {
        let all = self.candidates(demand, target);
        let is_named = |&device: &usize| self.policy.pattern.matches(self.devices[device].name());
        let named: Rc<[_]> = all.iter().copied().filter(is_named).collect();
        if named.is_empty() { all.into() } else { named }
    }
}
