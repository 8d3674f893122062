//! The end of a run: its first failure stops every part, and its last part answers the caller.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};
use std::task::{Wake, Waker};

use parking_lot::MutexGuard;
use smallvec::SmallVec;

use super::{PartState, Run, RunState};
use crate::actors::done::CallOutput;
use crate::actors::protection::Protection;
use crate::actors::request::CallRequest;
use crate::actors::simulator::RunEvent;
use crate::device::{Argument, DeviceState, TensorHandle};
use crate::error::{Error, Result, error};
use crate::tensor::Tensor;

#[derive(Clone)]
pub(super) enum RunFailure {
    /// A device or a link was lost, so the call may succeed elsewhere.
    Crash(Error),
    /// A variable was given up because of another call, so the run counts for nothing.
    Fenced,
    /// The run was stopped, and a worker may not have heard of that yet.
    Stopped(Error),
    Other(Error),
}

/// Frees the places of a cancelled run, which would otherwise wait for a tensor or for the barrier.
struct StopOnCancel(Weak<Run>);

impl Wake for StopOnCancel {
    fn wake(self: Arc<Self>) {
        if let Some(run) = self.0.upgrade()
            && let Err(error) = run.call.check()
        {
            match run.withdraw() {
                Some(request) => request.fail(error),
                None => run.stop_for_caller(error),
            }
        }
    }
}

impl Run {
    /// Makes a cancellation stop the parked parts, or withdraw a run that waits at the barrier. This
    /// must be called before any part is parked, and only the first call has an effect.
    pub fn watch_for_cancel(self: &Arc<Self>) {
        if self.watches_for_cancel.swap(true, SeqCst) {
            return;
        }
        let stop = Waker::from(Arc::new(StopOnCancel(Arc::downgrade(self))));
        self.call.on_cancel(&stop);
        if self.call.is_cancelled() {
            stop.wake();
        }
    }

    /// Ends one part. Only the first outcome reported for a part counts.
    pub fn end_part(&self, part_index: usize, outcome: Result<Vec<Tensor>>) {
        // Handles are made while the permit still keeps a drain from ending the device.
        let device = &self.device_shared(part_index).device;
        let to_result = |tensor| match self.keeps_results {
            true => TensorHandle::new(device, tensor, true).map(Argument::Handle),
            false => Ok(Argument::Tensor(tensor)),
        };
        let outcome = outcome.and_then(|results| results.into_iter().map(to_result).collect());
        // A part that outlived its device reports that, even if it got to its end: what it wrote
        // is gone.
        let is_alive = if self.is_immune_to_crash() { Ok(()) } else { device.check() };
        self.finish_part(part_index, is_alive.and(outcome));
    }

    /// Stops the run because a tensor did not reach its device.
    pub fn lose_link(&self, error: Error) {
        self.stop(RunFailure::Crash(error));
    }

    /// Records the first failure, and ends the parts that are parked. The other parts stop at their
    /// next check.
    pub(super) fn stop(&self, failure: RunFailure) {
        self.stop_with(self.state.lock(), failure);
    }

    pub(super) fn stop_with(&self, mut state: MutexGuard<RunState>, failure: RunFailure) {
        state.failure.get_or_insert(failure);
        self.has_failed.store(true, SeqCst);
        let parked: Vec<_> = state.parts.iter_mut().filter_map(|part| part.parked.take()).collect();
        drop(state);
        drop(parked);
    }

    pub(super) fn failure_of(&self, part_index: usize, error: &Error) -> RunFailure {
        let device = &self.device_shared(part_index).device;
        match (device.state(), device.check()) {
            _ if self.is_immune_to_crash() && !error.is_fatal() => RunFailure::Other(error.clone()),
            (DeviceState::Crashed, Err(crash)) => RunFailure::Crash(crash),
            _ if error.is_interruption() => RunFailure::Crash(error.clone()),
            _ => RunFailure::Other(error.clone()),
        }
    }

    pub(super) fn finish_part(&self, index: usize, outcome: Result<Vec<Argument>>) {
        let is_open = |state: &RunState| state.parts.get(index).is_some_and(|part| part.is_open);
        if let Err(error) = &outcome
            && is_open(&self.state.lock())
        {
            self.stop(self.failure_of(index, error));
        }
        let mut state = self.state.lock();
        if !is_open(&state) {
            return;
        }
        let device = &self.device_shared(index).device;
        self.call.record(RunEvent::PartitionEnded { device, error: outcome.as_ref().err() });
        let part_state = &mut state.parts[index];
        let permit = part_state.permit.take_if(|_| !self.is_journaled);
        (part_state.is_open, part_state.results) = (false, outcome.unwrap_or_default());
        let is_last = state.parts.iter().all(|part| !part.is_open);
        let Some(mut request) = state.request.take_if(|_| is_last) else { return drop(state) };
        let (mut parts, failure) = (std::mem::take(&mut state.parts), state.failure.clone());
        let (barrier_permit, timer) = (state.barrier_permit.take(), state.grace_timer.take());
        drop(state);
        let failure = self.settle_writes(&mut request, failure);
        // The permits are given back before the callback, so that the callback can make the next
        // call.
        drop((barrier_permit, permit, timer));
        parts.iter_mut().for_each(|part| part.permit = None);
        self.answer(request, parts, failure);
    }

    fn answer(
        &self,
        mut request: CallRequest,
        parts: SmallVec<[PartState; 1]>,
        failure: Option<RunFailure>,
    ) {
        // A batch has no deadline, but is cancelled when the last of its callers has given up.
        let is_late = || self.call.is_late() || (request.is_batch && self.call.is_cancelled());
        // A run that was neither stopped nor failed was on time, and need not read the clock.
        if failure.is_none() && !self.call.is_cancelled() {
            self.executable.record_timing(false);
        } else if self.has_started.load(SeqCst) && is_late() {
            self.executable.record_timing(true);
        }
        let Some(failure) = failure else {
            let (results, placement) = (self.gather(parts), self.executable.placement.clone());
            let output = CallOutput { results, placement };
            return match std::mem::take(&mut request.protection) {
                Protection::Journaled(transaction) => transaction.acknowledge(request, output),
                Protection::None | Protection::OutlivesCrash => request.finish(Ok(output)),
            };
        };
        drop(parts);
        self.call.set_imminent(false);
        match failure {
            RunFailure::Other(error) | RunFailure::Stopped(error) => request.fail(error),
            RunFailure::Fenced => request.reroute(),
            RunFailure::Crash(_) if !self.has_started.load(SeqCst) => request.reroute(),
            RunFailure::Crash(crash) if self.executable.is_pure || self.is_journaled => {
                request.retry(crash)
            }
            RunFailure::Crash(crash) => {
                request.fail(error!(
                    Unavailable,
                    "{}; the call may have written state, so it was not retried",
                    crash.message()
                ));
            }
        }
    }

    /// Puts the parts' results in the function's order.
    fn gather(&self, mut parts: SmallVec<[PartState; 1]>) -> Vec<Argument> {
        if let [only] = &mut parts[..] {
            return std::mem::take(&mut only.results);
        }
        let mut parts: Vec<_> = parts.into_iter().map(|part| part.results.into_iter()).collect();
        let devices = &self.executable.placement.assignment().outputs;
        let results: Vec<_> =
            devices.iter().filter_map(|&part_index| parts[part_index].next()).collect();
        // A result that was also sent to another device was shared until now, so its memory could
        // not be released earlier.
        Tensor::leave_device(results.iter().filter_map(Argument::tensor));
        results
    }
}
