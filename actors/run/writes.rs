//! How a run that writes ends: all its writes are committed, or its variables are given up so that the
//! journal brings them back without any.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use super::Run;
use super::outcome::RunFailure;
use crate::actors::protection::Protection;
use crate::actors::request::CallRequest;
use crate::device::DeviceState;
use crate::error::{Code, Error, error};

impl Run {
    /// Whether the run goes on for a while if its caller gives up.
    pub(super) fn needs_grace(&self) -> bool {
        self.is_journaled && self.has_started.load(SeqCst)
    }

    pub(super) fn is_immune_to_crash(&self) -> bool {
        self.outlives_crash && self.has_started.load(SeqCst)
    }

    /// Stops a run that has been launched, and whose caller has given up.
    pub(super) fn stop_for_caller(self: &Arc<Self>, reason: Error) {
        let mut state = self.state.lock();
        let grace = match state.request.as_ref().map(|request| &request.protection) {
            Some(Protection::Journaled(transaction)) if self.needs_grace() => transaction.grace(),
            _ => return self.stop_with(state, RunFailure::Stopped(reason)),
        };
        let (run, timers) = (Arc::downgrade(self), self.device_shared(0).timers());
        let host = timers.clone();
        let stop = async move {
            host.sleep(grace).await;
            run.upgrade().inspect(|run| run.stop(RunFailure::Stopped(reason)));
        };
        state.grace_timer.get_or_insert_with(|| timers.spawn_guarded(stop));
    }

    /// Is called when the gate of one part's device ends under a run that has been launched.
    pub(super) fn goes_on_after_eviction(&self, part_index: usize, reason: &Error) -> bool {
        let has_crashed = self.device_shared(part_index).device.state() == DeviceState::Crashed;
        let state = self.state.lock();
        let Some(request) = &state.request else { return false };
        if has_crashed && self.is_immune_to_crash() {
            self.orphaned.get_or_init(|| request.counted.0.clone());
            return true;
        }
        if self.needs_grace() {
            // The device's variables may be moved next, before the run's other parts have ended.
            self.revoke_writes();
        }
        if self.is_journaled || self.outlives_crash {
            self.stop_with(state, self.failure_of(part_index, reason));
        }
        false
    }

    fn revoke_writes(&self) {
        self.executable.writes.iter().for_each(|lease| lease.revoke());
    }

    /// Whether nothing of a run that has failed with this error can still be going on in a worker or
    /// a plugin.
    fn has_come_to_rest(&self, error: &Error) -> bool {
        use Code::*;
        let parts = &self.executable.parts;
        let is_from_op = !matches!(
            error.code(),
            Cancelled | DeadlineExceeded | Unavailable | Unknown | Internal
        );
        (parts.len() == 1 && is_from_op)
            || parts.iter().all(|part| part.device_shared().device.store().is_none())
    }

    /// Is called when the last part has ended, and returns what the caller is to hear of.
    #[inline]
    pub(super) fn settle_writes(
        &self,
        request: &mut CallRequest,
        failure: Option<RunFailure>,
    ) -> Option<RunFailure> {
        let Protection::Journaled(transaction) = &mut request.protection else {
            return match self.executable.is_revoked() {
                true if self.executable.is_pure => Some(RunFailure::Fenced),
                true => Some(RunFailure::Crash(error!(
                    Unavailable,
                    "a variable was rolled back while the call read it"
                ))),
                false => failure,
            };
        };
        if !self.has_started.load(SeqCst) {
            return failure;
        }
        let is_intact = || !self.executable.is_outdated();
        let failure = match &failure {
            None if transaction.commit(None, &is_intact) => return None,
            Some(RunFailure::Other(error))
                if self.has_come_to_rest(error) && transaction.commit(Some(error), &is_intact) =>
            {
                return failure;
            }
            None | Some(RunFailure::Other(_)) if !is_intact() => Some(RunFailure::Fenced),
            _ => failure,
        };
        self.revoke_writes();
        failure
    }
}
