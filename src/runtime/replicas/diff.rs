//! Places a function, to find which of its replicas to keep and which to add.

use std::collections::HashSet;

use super::{PreparedFunction, Replica};
use crate::device::Device;
use crate::error::Result;
use crate::place::{Assignment, Placement, Placer};
use crate::plan::{Cluster, DeviceContents, Predictor, Workload};

/// How the replicas that a function should have differ from those that it has.
#[derive(Default)]
pub struct ReplicaDiff {
    /// The replicas that are still placed as they should be.
    pub keep: Vec<Replica>,
    pub add: Option<NewReplica>,
    /// Whether some target would still have no replica.
    pub can_grow: bool,
    /// The targets that are not worth trying.
    pub skipped: Vec<Device>,
}

pub struct NewReplica {
    pub target: Device,
    pub assignment: Assignment,
}

impl ReplicaDiff {
    /// Keeps all the replicas, and adds none.
    pub fn unchanged(current: &[Replica], skipped: Vec<Device>) -> Self {
        Self { keep: current.to_vec(), skipped, ..Self::default() }
    }

    /// Places the function by TensorFlow's rules. Adds a replica if none is kept, or if the caller
    /// `wants_more` and the function has no state.
    pub fn by_rules(
        function: &PreparedFunction,
        placer: Placer,
        current: &[Replica],
        mut skipped: Vec<Device>,
        wants_more: bool,
    ) -> Result<Self> {
        let graph = &function.stripped_graph;
        let can_replicate = function.usage.used.is_empty() && !function.has_stateful_kernels();
        let mut targets = placer.targets(graph)?;
        // The best targets hold the function's variables, and the worst have stopped answering.
        targets.sort_by_cached_key(|&target| {
            (!placer.variables.values().any(|device| device == target), target.is_stalled())
        });

        let incarnation = |device: &Device| device.info().incarnation();
        let wanted: HashSet<_> = targets.iter().copied().map(incarnation).collect();
        let is_current = |replica: &&Replica| {
            wanted.contains(&incarnation(&replica.target))
                && is_well_placed(function, replica, placer)
        };
        let keep: Vec<_> = current.iter().filter(is_current).cloned().collect();
        let covered: HashSet<_> =
            keep.iter().map(|replica| &replica.target).chain(&skipped).map(incarnation).collect();
        targets.retain(|target| !covered.contains(&incarnation(target)));

        let (mut targets, mut add) = (targets.into_iter(), None);
        while add.is_none()
            && (keep.is_empty() || (wants_more && can_replicate))
            && let Some(target) = targets.next()
        {
            let assignment = placer.place(graph, target)?;
            if keep.iter().any(|replica| *replica.assignment() == assignment) {
                skipped.push(target.clone());
            } else {
                add = Some(NewReplica { target: target.clone(), assignment });
            }
        }
        Ok(Self { keep, add, can_grow: can_replicate && targets.len() > 0, skipped })
    }

    /// Places the function by the cost model. It has one replica, which is kept unless the search finds
    /// a better placement. The weights of the `previous` placement are still on its remaining devices.
    pub fn by_cost_model(
        function: &PreparedFunction,
        placer: Placer,
        current: &[Replica],
        skipped: Vec<Device>,
        workload: &Workload,
        cluster: &Cluster,
        previous: Option<&Placement>,
    ) -> Result<Self> {
        let graph = &function.stripped_graph;
        let target = placer.targets(graph)?[0].clone();
        if skipped.contains(&target) {
            return Ok(Self::unchanged(current, skipped));
        }
        let assignment = match Predictor::new(placer, graph, workload, cluster) {
            Ok(predictor) => {
                let contents = DeviceContents::Live(previous.map(Placement::assignment));
                predictor.place_automatically(&target, contents)?
            }
            // The cluster leaves out a device that is only expected back. The rules are enough to tell
            // whether to wait for that device.
            Err(_) => placer.place(graph, &target)?,
        };
        let same = current.iter().find(|replica| *replica.assignment() == assignment);
        let add = same.is_none().then_some(NewReplica { target, assignment });
        Ok(Self { keep: Vec::from_iter(same.cloned()), add, can_grow: false, skipped })
    }
}

/// Whether the placer would give the replica the same devices again.
fn is_well_placed(function: &PreparedFunction, replica: &Replica, placer: Placer) -> bool {
    let assignment = replica.assignment();
    (function.is_unconstrained && assignment.devices == [replica.target.clone()])
        || placer
            .place(&function.stripped_graph, &replica.target)
            .is_ok_and(|now| now == *assignment)
}
