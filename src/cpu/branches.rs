//! Finds the branches of a graph that do not depend on each other, and makes the nodes of each branch
//! consecutive, so that a thread can run it as one range of steps.

use std::ops::Range;

use crate::graph::{BufferUse, Graph, Node, NodeId, ResourceUse};
use crate::kernels::{Op, Registry};

/// How many forks may lie within each other.
const MAX_DEPTH: usize = 4;
/// Beyond this many, neighbouring branches go together.
const MAX_BRANCHES: usize = 64;
/// A running sum of branches waits for this many at most, since their results are then held together.
const MAX_SUMMED: usize = 8;

/// A new order for a graph's nodes, and the forks that it has.
pub struct Arrangement {
    pub order: Vec<NodeId>,
    /// For each fork, where each branch starts in the new order, and then where the last one ends.
    pub forks: Vec<Vec<NodeId>>,
}

/// Nodes that stay together.
#[derive(Default)]
struct Unit {
    nodes: Vec<NodeId>,
    sources: Vec<usize>,
    /// Only a unit that may take long is worth a branch.
    is_heavy: bool,
    /// No unit may move past this one.
    is_fixed: bool,
}

/// Whether only the node's edges say when it may run, among nodes that write nothing.
fn is_movable(ops: &Registry, node: &Node) -> bool {
    let hides_state = |op: &Op| op.has_hidden_state || op.is_declared && op.stateful;
    !(node.has_effects
        || node.traits.resource_use == ResourceUse::Other
        || node.callee().is_some()
        || ops.get(&node.op).is_some_and(hides_state))
        && node.bodies.iter().flat_map(|body| &body.nodes).all(|node| is_movable(ops, node))
}

/// Returns `None` if the graph has no fork. `together` has the first and the last node of each
/// sequence that must stay as it is.
pub fn arrange(
    ops: &Registry,
    graph: &Graph,
    together: impl IntoIterator<Item = (NodeId, NodeId)>,
    has_own_kernel: &dyn Fn(NodeId) -> bool,
) -> Option<Arrangement> {
    let mut reaches = Vec::from_iter(0..graph.nodes.len());
    together.into_iter().for_each(|(first, last)| reaches[first] = reaches[first].max(last));
    let (mut order, mut units, mut unit_of) = (Vec::new(), Vec::<Unit>::new(), Vec::new());
    let mut next_unit_from = 0;
    for (id, node) in graph.nodes.iter().enumerate() {
        // These nodes become no steps, so they can all come first.
        if node.is_plumbing() {
            order.push(id);
            unit_of.push(None);
            continue;
        }
        if id >= next_unit_from {
            units.push(Unit::default());
        }
        next_unit_from = next_unit_from.max(reaches[id] + 1);
        let index = units.len() - 1;
        let (sources, unit) = (node.sources().filter_map(|&it| unit_of[it]), &mut units[index]);
        unit.sources.extend(sources.filter(|&source| source != index));
        unit.nodes.push(id);
        unit.is_heavy |= node.traits.is_heavy || !node.bodies.is_empty() || has_own_kernel(id);
        // An update in place relies on the reads that come before it.
        unit.is_fixed |= !is_movable(ops, node) || node.traits.buffer_use == BufferUse::Updates;
        unit_of.push(Some(index));
    }

    let places = Vec::from_iter(0..units.len());
    let mut search = Search { units: &units, order: places.clone(), places, forks: Vec::new() };
    search.within(0..units.len(), MAX_DEPTH);
    let mut starts = Vec::new();
    for &unit in &search.order {
        starts.push(order.len());
        order.extend(&units[unit].nodes);
    }
    starts.push(order.len());
    let in_nodes = |cuts: Vec<usize>| cuts.into_iter().map(|cut| starts[cut]).collect();
    let forks = Vec::from_iter(search.forks.into_iter().map(in_nodes));
    (!forks.is_empty()).then_some(Arrangement { order, forks })
}

/// Where a unit goes in relation to a fork.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Side {
    Before,
    Branch(usize),
    After,
}

/// The search works on places, which are positions in `order`.
struct Search<'a> {
    units: &'a [Unit],
    order: Vec<usize>,
    /// The place of each unit.
    places: Vec<usize>,
    forks: Vec<Vec<usize>>,
}

impl Search<'_> {
    fn at(&self, place: usize) -> &Unit {
        &self.units[self.order[place]]
    }

    /// The places of a unit's sources that are not before `start`.
    fn sources(&self, place: usize, start: usize) -> impl Iterator<Item = usize> {
        let places = self.at(place).sources.iter().map(|&source| self.places[source]);
        places.filter(move |&source| source >= start)
    }

    fn within(&mut self, span: Range<usize>, depth: usize) {
        let opens_branch = |unit: &Unit| unit.is_heavy && !unit.is_fixed;
        // For each unit, the first place after all the heavy and fixed units that it must follow.
        let (mut free_from, mut past_fixed) = (Vec::new(), span.start);
        for place in span.clone() {
            let after = |source: usize| match self.at(source).is_heavy {
                true => source + 1,
                false => free_from[source - span.start],
            };
            free_from.push(self.sources(place, span.start).map(after).fold(past_fixed, usize::max));
            past_fixed = if self.at(place).is_fixed { place + 1 } else { past_fixed };
        }
        // A fork starts at a heavy unit that some later one need not follow.
        let (mut starts, mut earliest) = (Vec::new(), usize::MAX);
        for place in span.clone().rev().filter(|&place| opens_branch(self.at(place))) {
            starts.extend((earliest <= place).then_some(place));
            earliest = earliest.min(free_from[place - span.start]);
        }
        let mut done = span.start;
        for start in starts.into_iter().rev() {
            if start >= done {
                let sides = self.sides(start..span.end);
                done = start + sides.len();
                self.fork(start, sides, depth);
            }
        }
    }

    /// Follows the branches from the start of the span until a heavy unit needs them all, and returns
    /// the side of each unit up to there.
    fn sides(&self, span: Range<usize>) -> Vec<Side> {
        // Each branch points to the one that it has been merged into, or to itself.
        let (mut merged, mut open, mut own) = (Vec::new(), 0, Vec::<Option<usize>>::new());
        let mut is_postponed = Vec::new();
        for place in span.clone().take_while(|&place| !self.at(place).is_fixed) {
            let sources = self.sources(place, span.start).filter_map(|it| own[it - span.start]);
            let mut joined = Vec::from_iter(sources.map(|branch| root(&mut merged, branch)));
            joined.sort_unstable();
            joined.dedup();
            let must_wait = (joined.len() > 1 && joined.len() == open)
                || self.sources(place, span.start).any(|it| is_postponed[it - span.start]);
            if must_wait && (self.at(place).is_heavy || open >= MAX_SUMMED) {
                break;
            }
            is_postponed.push(must_wait);
            if must_wait {
                own.push(None);
                continue;
            }
            if joined.is_empty() && self.at(place).is_heavy {
                joined.push(merged.len());
                merged.push(merged.len());
                open += 1;
            }
            joined.iter().for_each(|&branch| merged[branch] = joined[0]);
            open -= joined.len().saturating_sub(1);
            own.push(joined.first().copied());
        }
        let roots = Vec::from_iter((0..merged.len()).filter(|&branch| merged[branch] == branch));
        let mut side = |branch| {
            let rank = roots.binary_search(&root(&mut merged, branch)).expect("it is a root");
            Side::Branch(rank * roots.len().min(MAX_BRANCHES) / roots.len())
        };
        let mut sides = Vec::from_iter(own.iter().map(|it| it.map_or(Side::After, &mut side)));
        // A light unit that depends on no branch goes with its readers, or before them all.
        for offset in (0..sides.len()).rev() {
            let side = sides[offset];
            for source in self.sources(span.start + offset, span.start).map(|it| it - span.start) {
                if own[source].is_none() && side != Side::After && sides[source] != side {
                    sides[source] = if sides[source] == Side::After { side } else { Side::Before };
                }
            }
        }
        sides
    }

    /// Sorts the units from `start` by their sides, and searches each branch in turn.
    fn fork(&mut self, start: usize, sides: Vec<Side>, depth: usize) {
        let mut units = Vec::from_iter(sides.into_iter().zip(self.order[start..].iter().copied()));
        units.sort_by_key(|&(side, _)| side);
        for (place, &(_, unit)) in (start..).zip(&units) {
            (self.order[place], self.places[unit]) = (unit, place);
        }
        let mut cuts = vec![start + units.partition_point(|&(side, _)| side == Side::Before)];
        for group in units.chunk_by(|a, b| a.0 == b.0) {
            if let Side::Branch(_) = group[0].0 {
                cuts.push(cuts[cuts.len() - 1] + group.len());
            }
        }
        self.forks.push(cuts.clone());
        if depth > 1 {
            cuts.windows(2).for_each(|branch| self.within(branch[0]..branch[1], depth - 1));
        }
    }
}

fn root(merged: &mut [usize], mut branch: usize) -> usize {
    while merged[branch] != branch {
        merged[branch] = merged[merged[branch]];
        branch = merged[branch];
    }
    branch
}
