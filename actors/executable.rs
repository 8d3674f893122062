//! A function as it is compiled for one placement.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use uuid::Uuid;

use super::admission::{Access, Barrier, CapacityWaker};
use super::device::CompiledPart;
use super::request::CallRequest;
use super::run::Run;
use crate::device::VariableLease;
use crate::partition::ScriptStep;
use crate::place::Placement;

pub struct Executable {
    /// Identifies the model, so that devices can be shared fairly between models.
    pub model: Uuid,
    pub placement: Placement,
    /// One part for each of the placement's devices.
    pub parts: Vec<CompiledPart>,
    /// The leases of the variables that the function uses. `writes` has those that it writes.
    pub uses: Vec<Arc<VariableLease>>,
    pub writes: Vec<Arc<VariableLease>>,
    /// Keeps runs apart from a save or a restore of the variables.
    pub barrier: Arc<Barrier>,
    /// Whether a run that a crash cuts short can be repeated.
    pub is_pure: bool,
    /// How many consecutive runs, up to the latest, have missed their deadlines.
    pub misses: AtomicU64,
}

impl Executable {
    /// The number of calls on the busiest device, or `None` if the executable cannot take calls.
    pub fn load(&self) -> Option<usize> {
        let mut gates = self.parts.iter().map(|compiled| &compiled.device_shared().gate);
        let busiest = gates.try_fold(0, |most, gate| gate.is_open().then(|| gate.load().max(most)));
        busiest.filter(|_| !self.is_outdated())
    }

    /// Whether one of the devices has stopped answering.
    pub fn is_stalled(&self) -> bool {
        self.parts.iter().any(|compiled| compiled.device_shared().device.is_stalled())
    }

    pub fn misses(&self) -> u64 {
        self.misses.load(Relaxed)
    }

    pub(super) fn record_timing(&self, was_late: bool) {
        if was_late {
            self.misses.fetch_add(1, Relaxed);
        } else if self.misses() > 0 {
            self.misses.store(0, Relaxed);
        }
    }

    /// Whether a call would be admitted without queueing. If not, `waker` is woken when that may
    /// have changed.
    pub fn has_room(&self, waker: &CapacityWaker) -> bool {
        self.parts.iter().all(|compiled| compiled.device_shared().gate.has_room(self.model, waker))
    }

    /// Whether all the devices have nothing to do. If not, `waker` is woken when that may have
    /// changed.
    pub fn is_idle(&self, waker: &CapacityWaker) -> bool {
        self.parts.iter().all(|compiled| compiled.device_shared().gate.is_idle(waker))
    }

    /// What a run does with the variables, or `None` if it uses none.
    pub(super) fn access(&self) -> Option<Access> {
        let access = if self.writes.is_empty() { Access::Read } else { Access::Write };
        (!self.uses.is_empty()).then_some(access)
    }

    pub fn is_outdated(&self) -> bool {
        self.uses.iter().any(|lease| lease.is_over())
    }

    /// Whether a variable was given up under the runs in flight, whose results then mean nothing.
    pub(super) fn is_revoked(&self) -> bool {
        self.uses.iter().any(|lease| lease.is_revoked())
    }

    /// Whether a run that has started needs no actor again, and no memory but this process's.
    pub fn can_outlive_crash(&self) -> bool {
        let [only] = &self.parts[..] else { return false };
        let is_one_segment =
            matches!(only.script.steps[..], [ScriptStep::RunSegment { .. }, ScriptStep::Return(_)]);
        is_one_segment && only.device_shared().device.is_in_process()
    }

    /// Starts a run. If a device no longer takes runs, the request goes back to its router.
    pub fn submit(self: &Arc<Self>, request: CallRequest) {
        Run::begin(self.clone(), request);
    }
}
