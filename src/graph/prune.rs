//! Removing the nodes that nothing needs, and moving others.

use super::{Graph, Node, NodeId};

impl Graph {
    /// Marks the parameters, results, targets and effects, and all that those depend on.
    pub fn live_nodes(&self) -> Vec<bool> {
        let mut live: Vec<bool> = self.nodes.iter().map(|node| node.has_effects).collect();
        let results = self.results.iter().map(|port| &port.node);
        for &root in self.parameters.iter().chain(&self.targets).chain(results) {
            live[root] = true;
        }
        for (id, node) in self.nodes.iter().enumerate().rev() {
            if live[id] {
                for &needed in node.sources() {
                    live[needed] = true;
                }
            }
        }
        live
    }

    /// Keeps only the [live nodes](Self::live_nodes).
    pub fn prune(&mut self) {
        let (live, mut kept) = (self.live_nodes(), 0);
        let mut new_ids = Vec::with_capacity(live.len());
        self.nodes.retain(|_| {
            let keep = live[new_ids.len()];
            new_ids.push(kept);
            kept += usize::from(keep);
            keep
        });
        self.renumber(&new_ids);
    }

    /// Puts the nodes in another order, in which each must still come after its sources.
    pub fn reorder(&mut self, order: &[NodeId]) {
        let mut new_ids = vec![0; order.len()];
        order.iter().enumerate().for_each(|(new, &old)| new_ids[old] = new);
        let mut nodes = Vec::from_iter(new_ids.iter().zip(self.nodes.drain(..)));
        nodes.sort_unstable_by_key(|(id, _)| **id);
        self.nodes = nodes.into_iter().map(|(_, node)| node).collect();
        self.renumber(&new_ids);
    }

    /// Moves each of the last nodes to just before the older node that `places` gives for it. Returns
    /// the former position of each node.
    pub fn insert_last(&mut self, places: &[NodeId]) -> Vec<NodeId> {
        let (older, mut order) =
            (self.nodes.len() - places.len(), Vec::from_iter(0..self.nodes.len()));
        order.sort_by_key(|&id| {
            id.checked_sub(older).map_or((id, true), |new| (places[new], false))
        });
        self.reorder(&order);
        order
    }

    fn renumber(&mut self, new_ids: &[NodeId]) {
        let edges = self.nodes.iter_mut().flat_map(Node::sources_mut);
        let results = self.results.iter_mut().map(|port| &mut port.node);
        for id in edges.chain(results).chain(&mut self.parameters).chain(&mut self.targets) {
            *id = new_ids[*id];
        }
    }
}
