//! Decides a graph's final order, and finds the ranges of its nodes that become more than plain steps.

use std::collections::{HashMap, HashSet};

use super::branches::{Arrangement, arrange};
use super::fork::Division;
use super::fused_step::{FusedStep, fused_steps};
use super::layers::{Layers, convolution_layers, dense_layers};
use super::rewrite::Fused;
use super::sizes::fuse_sizes;
use crate::graph::{Graph, NodeId};
use crate::kernels::{Kernel, Registry};

/// Consecutive nodes that several threads can share.
pub struct Region {
    pub division: Division,
    /// Where each branch starts, and then where the last one ends.
    pub cuts: Vec<NodeId>,
    /// Whether several branches have users' kernels, which count as long until a run shows otherwise.
    pub is_promising: bool,
}

/// Each is keyed by its first node, in the final order.
#[derive(Default)]
pub struct Regions {
    /// The kernels of users' nodes and of fused ones.
    pub kernels: HashMap<NodeId, Kernel>,
    pub fused_steps: HashMap<NodeId, FusedStep>,
    pub divided: HashMap<NodeId, Layers>,
    /// Of those that begin at one node, the outermost is first.
    pub forks: HashMap<NodeId, Vec<Region>>,
}

impl Regions {
    /// Reorders the graph, in a way that does not depend on the number of threads. `fused` is `None`
    /// if nothing may be fused.
    pub fn find(
        ops: &Registry,
        graph: &mut Graph,
        mut custom: HashMap<NodeId, Kernel>,
        fused: Option<HashMap<NodeId, Fused>>,
    ) -> Self {
        let (fuses, mut fused) = (fused.is_some(), fused.unwrap_or_default());
        let mut found = Self::default();
        if fuses {
            found.kernels = fuse_sizes(graph);
            found.find_sequences(graph, &custom, &fused, &HashSet::new());
        }
        let steps = found.fused_steps.iter().map(|(&first, step)| (first, step.last));
        let layers = found.divided.iter().map(|(&first, layers)| (first, layers.last));
        let has_own_kernel = |id| custom.contains_key(&id) || fused.contains_key(&id);
        let mut cuts = HashSet::new();
        if let Some(Arrangement { order, forks }) =
            arrange(ops, graph, steps.chain(layers), &has_own_kernel)
        {
            graph.reorder(&order);
            (custom, fused) = (renumbered(custom, &order), renumbered(fused, &order));
            found.kernels = renumbered(found.kernels, &order);
            cuts.extend(forks.iter().flatten());
            for cuts in forks {
                let is_custom =
                    |branch: &&[NodeId]| (branch[0]..branch[1]).any(|id| custom.contains_key(&id));
                let is_promising = cuts.windows(2).filter(is_custom).count() > 1;
                found.add_fork(Region { division: Division::Branches, cuts, is_promising });
            }
            if fuses {
                found.find_sequences(graph, &custom, &fused, &cuts);
            }
        }
        let dense = dense_layers(graph, &fused, &cuts).into_iter();
        let images = found.divided.iter().map(|(&first, it)| (Division::Images, first, it.last));
        let rows = dense.map(|(first, layers)| (Division::Rows, first, layers.last));
        for (division, first, last) in Vec::from_iter(rows.chain(images)) {
            found.add_fork(Region { division, cuts: vec![first, last + 1], is_promising: false });
        }
        found.kernels.extend(custom);
        found.kernels.extend(fused.into_iter().map(|(id, fused)| (id, fused.kernel)));
        found
    }

    fn find_sequences(
        &mut self,
        graph: &Graph,
        custom: &HashMap<NodeId, Kernel>,
        fused: &HashMap<NodeId, Fused>,
        cuts: &HashSet<NodeId>,
    ) {
        let is_taken = |id| custom.contains_key(&id) || fused.contains_key(&id);
        self.fused_steps = fused_steps(graph, &is_taken, cuts);
        self.divided = convolution_layers(graph, fused, cuts);
    }

    fn add_fork(&mut self, region: Region) {
        self.forks.entry(region.cuts[0]).or_default().push(region);
    }
}

fn renumbered<T>(mut by_node: HashMap<NodeId, T>, order: &[NodeId]) -> HashMap<NodeId, T> {
    order.iter().enumerate().filter_map(|(new, old)| Some((new, by_node.remove(old)?))).collect()
}
