//! Finds a moment between the runs that use a model's variables, for a save, a restore or a reset.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, OwnedMutexGuard};

use crate::actors::host::{Host, wait_until};

/// How long a pause holds new runs back at its first attempt, while it waits for those in flight.
const FIRST_HOLD_TIME: Duration = Duration::from_millis(100);

/// What a run, or a pause between runs, does with the variables.
#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    Read,
    Write,
}

impl Access {
    fn excludes(self, other: Self) -> bool {
        self == Self::Write || other == Self::Write
    }
}

/// Runs pass the barrier freely, and do not exclude each other, until a [pause](Self::pause) is
/// wanted.
#[derive(Default)]
pub struct Barrier {
    state: Mutex<BarrierState>,
    pause_lock: Arc<tokio::sync::Mutex<()>>,
    changed: Notify,
}

type OnPermit = Box<dyn FnOnce(BarrierPermit) + Send>;

#[derive(Default)]
struct BarrierState {
    readers: usize,
    writers: usize,
    /// How many writes have begun, by runs and from outside them.
    writes: u64,
    wanted: Option<Access>,
    /// The runs of earlier rounds that conflict with the wanted pause. No new run is held back
    /// until they have ended.
    stragglers: usize,
    round: u64,
    held: Vec<(Access, OnPermit)>,
}

impl BarrierState {
    fn count(&mut self, access: Access) -> &mut usize {
        match access {
            Access::Read => &mut self.readers,
            Access::Write => &mut self.writers,
        }
    }

    /// How many runs stand in the way of the wanted pause.
    fn conflicting_runs(&self) -> usize {
        self.writers + if self.wanted == Some(Access::Write) { self.readers } else { 0 }
    }

    fn conflicts_with_pause(&self, access: Access) -> bool {
        self.wanted.is_some_and(|wanted| wanted.excludes(access))
    }
}

/// A run holds this permit from its launch until its last part has ended.
pub struct BarrierPermit {
    barrier: Arc<Barrier>,
    access: Access,
    round: u64,
}

/// While this guard lives, no run that conflicts with the pause is in flight.
pub struct PauseGuard {
    barrier: Arc<Barrier>,
    _pause_lock: OwnedMutexGuard<()>,
}

impl Barrier {
    /// Returns a permit, unless a pause holds the run back. In that case `resume` makes a callback,
    /// which gets the permit later, with no lock held.
    pub fn enter(
        self: &Arc<Self>,
        access: Access,
        resume: impl FnOnce() -> OnPermit,
    ) -> Option<BarrierPermit> {
        let mut state = self.state.lock();
        if state.conflicts_with_pause(access) && state.stragglers == 0 {
            state.held.push((access, resume()));
            return None;
        }
        Some(self.permit(&mut state, access))
    }

    /// A number that is the same at two moments only if nothing was written in between. It is `None`
    /// while a write is in flight.
    pub fn version(&self) -> Option<u64> {
        let state = self.state.lock();
        (state.writers == 0).then_some(state.writes)
    }

    /// Notes a write that is no run's. It must be called both before and after the write.
    pub fn note_write(&self) {
        self.state.lock().writes += 1;
    }

    fn permit(self: &Arc<Self>, state: &mut BarrierState, access: Access) -> BarrierPermit {
        *state.count(access) += 1;
        state.writes += u64::from(access == Access::Write);
        BarrierPermit { barrier: self.clone(), access, round: state.round }
    }

    /// Holds back new runs and waits for those in flight. If the runs in flight take long, new runs
    /// are let through until the old ones have ended, so a run that never ends delays only the
    /// pause.
    ///
    /// Only a task of the host may await this.
    pub async fn pause(self: Arc<Self>, access: Access, host: &Host) -> PauseGuard {
        let pause = PauseGuard {
            _pause_lock: self.pause_lock.clone().lock_owned().await,
            barrier: self.clone(),
        };
        self.state.lock().wanted = Some(access);
        let mut hold_time = FIRST_HOLD_TIME;
        loop {
            let began = host.now();
            let cleared = wait_until(&self.changed, || self.state.lock().conflicting_runs() == 0);
            if host.timeout(hold_time, cleared).await.is_some() {
                return pause;
            }
            self.release(|state| {
                state.stragglers = state.conflicting_runs();
                state.round += 1;
            });
            wait_until(&self.changed, || self.state.lock().stragglers == 0).await;
            // The runs that were let through may take as long as the stragglers did.
            hold_time = 2 * host.now().duration_since(began);
        }
    }

    /// Applies a change to the state, and resumes the runs that were held back, in their order.
    fn release(self: &Arc<Self>, change: impl FnOnce(&mut BarrierState)) {
        let mut state = self.state.lock();
        change(&mut state);
        let held = std::mem::take(&mut state.held).into_iter();
        let held = Vec::from_iter(held.map(|(access, it)| (self.permit(&mut state, access), it)));
        drop(state);
        held.into_iter().for_each(|(permit, resume)| resume(permit));
    }
}

impl Drop for PauseGuard {
    fn drop(&mut self) {
        self.barrier.release(|state| (state.wanted, state.stragglers) = (None, 0));
    }
}

impl Drop for BarrierPermit {
    fn drop(&mut self) {
        let mut state = self.barrier.state.lock();
        *state.count(self.access) -= 1;
        if state.conflicts_with_pause(self.access) {
            if self.round < state.round {
                state.stragglers = state.stragglers.saturating_sub(1);
            }
            drop(state);
            self.barrier.changed.notify_waiters();
        }
    }
}
