//! Places a graph, to find which of its replicas to keep and which to add.

use std::collections::HashSet;

use super::automatic::Outlook;
use super::{Compiler, Replica};
use crate::device::Device;
use crate::error::Result;
use crate::place::{Assignment, Placer};
use crate::runtime::device_snapshot::DeviceSnapshot;
use crate::runtime::variable_store::VariableLocations;

/// The replicas that are still placed as they should be, and one to add.
pub struct Survey {
    pub kept: Vec<Replica>,
    pub next: Option<(Device, Assignment)>,
    pub can_grow: bool,
    pub skipped: Vec<Device>,
}

impl Compiler {
    /// `None` means that nothing can be placed until the devices have changed.
    pub(super) fn survey(
        &self,
        snapshot: &DeviceSnapshot,
        current: &[Replica],
        skipped: Vec<Device>,
        is_busy: bool,
        outlook: Option<Outlook>,
    ) -> Result<Option<(Survey, VariableLocations)>> {
        let Some(locations) = self.variable_store.place_variables(&self.usage.used, snapshot)?
        else {
            return Ok(None);
        };
        let may_move = !self.has_stateful_kernels() || current.is_empty();
        let survey = |placer: Placer| match self.automatic.as_ref().zip(outlook.as_ref()) {
            Some((automatic, outlook)) if may_move => {
                automatic.survey((placer, &self.stripped_graph), outlook, current, skipped.clone())
            }
            _ => self.survey_by_rules(placer, current, skipped.clone(), is_busy),
        };
        Ok(snapshot
            .solve(&self.policy, &locations.devices, survey)?
            .map(|survey| (survey, locations)))
    }

    fn survey_by_rules(
        &self,
        placer: Placer,
        current: &[Replica],
        mut skipped: Vec<Device>,
        is_busy: bool,
    ) -> Result<Survey> {
        if self.has_stateful_kernels() && !current.is_empty() {
            return Ok(Survey { kept: current.to_vec(), next: None, can_grow: false, skipped });
        }
        let mut targets = placer.targets(&self.stripped_graph)?;
        let spreads = self.usage.used.is_empty() && !self.has_stateful_kernels();
        // One that is not spread goes to its state if it can, and none to a worker that is silent.
        targets.sort_by_cached_key(|&target| {
            (!placer.variables.values().any(|device| device == target), target.is_stalled())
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
            .chain(&skipped)
            .map(|target| target.info().incarnation())
            .collect();
        targets.retain(|target| !settled.contains(&target.info().incarnation()));
        let (mut targets, mut next) = (targets.into_iter(), None);
        while next.is_none()
            && (kept.is_empty() || (is_busy && spreads))
            && let Some(target) = targets.next()
        {
            let assignment = placer.place(&self.stripped_graph, target)?;
            if kept.iter().any(|replica| *replica.executable.placement.assignment() == assignment) {
                skipped.push(target.clone());
            } else {
                next = Some((target.clone(), assignment));
            }
        }
        Ok(Survey { kept, next, can_grow: spreads && targets.len() > 0, skipped })
    }

    /// Whether the placer would give it the same devices today.
    fn is_well_placed(&self, replica: &Replica, placer: Placer) -> bool {
        let assignment = replica.executable.placement.assignment();
        (self.is_unconstrained && assignment.devices == [replica.target.clone()])
            || placer
                .place(&self.stripped_graph, &replica.target)
                .is_ok_and(|now| now == *assignment)
    }
}
