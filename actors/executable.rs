//! A function as it is compiled for one placement.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use uuid::Uuid;

use super::admission::{Access, Barrier, CapacityWaker};
use super::device::CompiledPart;
use super::request::CallRequest;
use super::run::Run;
use crate::device::VariableLease;
use crate::place::Placement;

pub struct Executable {
    /// Devices are shared fairly between models.
    pub model: Uuid,
    pub placement: Placement,
    /// One for each of the placement's devices.
    pub parts: Vec<CompiledPart>,
    /// The variables that it uses, where it expects them.
    pub uses: Vec<Arc<VariableLease>>,
    pub writes: Vec<Arc<VariableLease>>,
    /// Keeps its runs apart from a save or a restore of those variables.
    pub barrier: Arc<Barrier>,
    /// A run that a crash cuts short can be repeated.
    pub is_pure: bool,
    /// How many of its latest runs in a row have missed their deadlines.
    pub misses: AtomicU64,
}

impl Executable {
    /// The calls on its busiest device, or `None` if it cannot take any.
    pub fn load(&self) -> Option<usize> {
        let mut gates = self.parts.iter().map(|compiled| &compiled.device_shared().gate);
        let busiest = gates.try_fold(0, |most, gate| gate.is_open().then(|| gate.load().max(most)));
        busiest.filter(|_| !self.is_outdated())
    }

    /// Whether one of its devices has stopped answering.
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

    /// Whether a call would not have to queue. If it would, the bell rings when that may have changed.
    pub fn has_room(&self, waker: &CapacityWaker) -> bool {
        self.parts.iter().all(|compiled| compiled.device_shared().gate.has_room(self.model, waker))
    }

    /// Likewise, whether its devices have nothing to do.
    pub fn is_idle(&self, waker: &CapacityWaker) -> bool {
        self.parts.iter().all(|compiled| compiled.device_shared().gate.is_idle(waker))
    }

    /// `None` if it uses no variable.
    pub(super) fn access(&self) -> Option<Access> {
        let access = if self.writes.is_empty() { Access::Read } else { Access::Write };
        (!self.uses.is_empty()).then_some(access)
    }

    pub(super) fn is_outdated(&self) -> bool {
        self.uses.iter().any(|lease| lease.is_over())
    }

    /// If its devices do not take the request, that goes back to its router.
    pub fn submit(self: &Arc<Self>, request: CallRequest) {
        Run::begin(self.clone(), request);
    }
}
