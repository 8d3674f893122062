//! A function as it is compiled for one placement.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use uuid::Uuid;

use super::admission::{Access, Barrier, Bell};
use super::device::Instance;
use super::request::Request;
use super::run::Run;
use crate::device::Stay;
use crate::place::Placement;

pub struct Plan {
    /// Devices are shared fairly between models.
    pub model: Uuid,
    pub placement: Placement,
    /// One for each of the placement's devices.
    pub instances: Vec<Instance>,
    /// The variables that it uses, where it expects them.
    pub uses: Vec<Arc<Stay>>,
    pub writes: Vec<Arc<Stay>>,
    /// Keeps its runs apart from a save or a restore of those variables.
    pub barrier: Arc<Barrier>,
    /// A run that a crash cuts short can be repeated.
    pub is_pure: bool,
    /// How many of its latest runs in a row have missed their deadlines.
    pub misses: AtomicU64,
}

impl Plan {
    /// The calls on its busiest device, or `None` if it cannot take any.
    pub fn load(&self) -> Option<usize> {
        let mut gates = self.instances.iter().map(|instance| &instance.site().gate);
        let busiest = gates.try_fold(0, |most, gate| gate.is_open().then(|| gate.load().max(most)));
        busiest.filter(|_| !self.is_outdated())
    }

    /// Whether one of its devices has stopped answering.
    pub fn is_stalled(&self) -> bool {
        self.instances.iter().any(|instance| instance.site().device.is_stalled())
    }

    pub fn misses(&self) -> u64 {
        self.misses.load(Relaxed)
    }

    pub(super) fn note_timing(&self, was_late: bool) {
        if was_late {
            self.misses.fetch_add(1, Relaxed);
        } else if self.misses() > 0 {
            self.misses.store(0, Relaxed);
        }
    }

    /// Whether a call would not have to queue. If it would, the bell rings when that may have changed.
    pub fn has_room(&self, bell: &Bell) -> bool {
        self.instances.iter().all(|instance| instance.site().gate.has_room(self.model, bell))
    }

    /// Likewise, whether its devices have nothing to do.
    pub fn is_idle(&self, bell: &Bell) -> bool {
        self.instances.iter().all(|instance| instance.site().gate.is_idle(bell))
    }

    /// `None` if it uses no variable.
    pub(super) fn access(&self) -> Option<Access> {
        let access = if self.writes.is_empty() { Access::Read } else { Access::Write };
        (!self.uses.is_empty()).then_some(access)
    }

    pub(super) fn is_outdated(&self) -> bool {
        self.uses.iter().any(|stay| stay.is_over())
    }

    /// If its devices do not take the request, that goes back to its router.
    pub fn submit(self: &Arc<Self>, request: Request) {
        Run::begin(self.clone(), request);
    }
}
