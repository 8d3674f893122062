//! Places a graph, to find which of its replicas to keep and which to add.

use std::collections::HashSet;

use super::automatic::Outlook;
use super::scene::Scene;
use super::{Compiler, Replica};
use crate::device::Device;
use crate::error::Result;
use crate::place::{Assignment, Placer};
use crate::runtime::state::Whereabouts;

/// The replicas that are still placed as they should be, and one to add.
pub struct Survey {
    pub kept: Vec<Replica>,
    pub next: Option<(Device, Assignment)>,
    pub can_grow: bool,
    pub passed_over: Vec<Device>,
}

impl Compiler {
    /// `None` means that nothing can be placed until the devices have changed.
    pub(super) fn survey(
        &self,
        scene: &Scene,
        current: &[Replica],
        passed_over: Vec<Device>,
        is_busy: bool,
        outlook: Option<Outlook>,
    ) -> Result<Option<(Survey, Whereabouts)>> {
        let Some(whereabouts) = self.state.settle(&self.usage.used, scene)? else {
            return Ok(None);
        };
        let may_move = !self.kernels_remember() || current.is_empty();
        let survey = |placer: Placer| match self.automatic.as_ref().zip(outlook.as_ref()) {
            Some((automatic, outlook)) if may_move => {
                automatic.survey((placer, &self.outline), outlook, current, passed_over.clone())
            }
            _ => self.survey_by_rules(placer, current, passed_over.clone(), is_busy),
        };
        Ok(scene
            .solve(&self.policy, &whereabouts.homes, survey)?
            .map(|survey| (survey, whereabouts)))
    }

    fn survey_by_rules(
        &self,
        placer: Placer,
        current: &[Replica],
        mut passed_over: Vec<Device>,
        is_busy: bool,
    ) -> Result<Survey> {
        if self.kernels_remember() && !current.is_empty() {
            return Ok(Survey { kept: current.to_vec(), next: None, can_grow: false, passed_over });
        }
        let mut targets = placer.targets(&self.outline)?;
        let spreads = self.usage.used.is_empty() && !self.kernels_remember();
        // One that is not spread goes to its state if it can, and none to a worker that is silent.
        targets.sort_by_cached_key(|&target| {
            (!placer.variables.values().any(|home| home == target), target.is_stalled())
        });
        let wanted: HashSet<_> = targets.iter().map(|target| target.info().incarnation()).collect();
        let is_current = |replica: &&Replica| {
            wanted.contains(&replica.target.info().incarnation())
                && self.is_well_placed(replica, placer)
        };
        let kept: Vec<_> = current.iter().filter(is_current).cloned().collect();
        let settled: HashSet<_> = kept
            .iter()
            .map(|replica| &replica.target)
            .chain(&passed_over)
            .map(|target| target.info().incarnation())
            .collect();
        targets.retain(|target| !settled.contains(&target.info().incarnation()));
        let (mut targets, mut next) = (targets.into_iter(), None);
        while next.is_none()
            && (kept.is_empty() || (is_busy && spreads))
            && let Some(target) = targets.next()
        {
            let assignment = placer.place(&self.outline, target)?;
            if kept.iter().any(|replica| *replica.plan.placement.assignment() == assignment) {
                passed_over.push(target.clone());
            } else {
                next = Some((target.clone(), assignment));
            }
        }
        Ok(Survey { kept, next, can_grow: spreads && targets.len() > 0, passed_over })
    }

    /// Whether the placer would give it the same devices today.
    fn is_well_placed(&self, replica: &Replica, placer: Placer) -> bool {
        let assignment = replica.plan.placement.assignment();
        (self.is_indifferent && assignment.devices == [replica.target.clone()])
            || placer.place(&self.outline, &replica.target).is_ok_and(|now| now == *assignment)
    }
}
