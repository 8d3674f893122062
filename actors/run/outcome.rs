//! The end of a run: its first failure stops every part, and its last part answers the caller.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};
use std::task::{Wake, Waker};

use smallvec::SmallVec;

use super::{Progress, Run, Seat};
use crate::actors::done::Answer;
use crate::actors::request::Request;
use crate::actors::simulator::News;
use crate::device::{Argument, DeviceState, TensorHandle};
use crate::error::{Error, Result, error};
use crate::tensor::Tensor;

#[derive(Clone)]
pub(super) enum Failure {
    /// A device or a link was lost, so the call may succeed elsewhere.
    Crash(Error),
    Other(Error),
}

/// Stops a cancelled run's parked parts, which would otherwise wait for tensors that are held up.
struct StopOnCancel(Weak<Run>);

impl Wake for StopOnCancel {
    fn wake(self: Arc<Self>) {
        if let Some(run) = self.0.upgrade()
            && let Err(error) = run.ticket.check()
        {
            run.stop(Failure::Other(error));
        }
    }
}

impl Run {
    /// Has a cancel stop the parked parts. It comes before any part can be parked.
    pub fn watch_for_cancel(self: &Arc<Self>) {
        let stop = Waker::from(Arc::new(StopOnCancel(Arc::downgrade(self))));
        self.ticket.on_cancel(&stop);
        if self.ticket.is_cancelled() {
            stop.wake();
        }
    }

    /// Ends one part. Only the first word on a part counts.
    pub fn end_part(&self, seat: usize, outcome: Result<Vec<Tensor>>) {
        // This is done while the permit still keeps a drain from ending the device.
        let device = &self.site(seat).device;
        let present = |tensor| match self.keeps_results {
            true => TensorHandle::new(device, tensor, true).map(Argument::Handle),
            false => Ok(Argument::Tensor(tensor)),
        };
        let outcome = outcome.and_then(|results| results.into_iter().map(present).collect());
        // A part that outlived its device reports that, even if it got to its end: what it wrote
        // is gone.
        self.conclude(seat, device.check().and(outcome));
    }

    /// A tensor did not reach its device.
    pub fn lose_link(&self, error: Error) {
        self.stop(Failure::Crash(error));
    }

    /// Notes the first failure, and ends the parts that are parked. The others see it when they
    /// next look.
    fn stop(&self, failure: Failure) {
        let mut progress = self.progress.lock();
        progress.failure.get_or_insert(failure);
        self.has_failed.store(true, SeqCst);
        let parked: Vec<_> =
            progress.seats.iter_mut().filter_map(|seat| seat.parked.take()).collect();
        drop(progress);
        drop(parked);
    }

    pub(super) fn conclude(&self, index: usize, outcome: Result<Vec<Argument>>) {
        let is_open = |progress: &Progress| {
            progress.seats.get(index).is_some_and(|seat| seat.permit.is_some())
        };
        let device = &self.site(index).device;
        if let Err(error) = &outcome
            && is_open(&self.progress.lock())
        {
            self.stop(match (device.state(), device.check()) {
                (DeviceState::Crashed, Err(crash)) => Failure::Crash(crash),
                _ if error.is_interruption() => Failure::Crash(error.clone()),
                _ => Failure::Other(error.clone()),
            });
        }
        let mut progress = self.progress.lock();
        if !is_open(&progress) {
            return;
        }
        self.ticket.note(News::PartitionEnded(device, outcome.as_ref().err()));
        let seat = &mut progress.seats[index];
        let permit = seat.permit.take();
        seat.results = outcome.unwrap_or_default();
        let is_last = progress.seats.iter().all(|seat| seat.permit.is_none());
        let ending =
            is_last.then(|| (progress.request.take(), std::mem::take(&mut progress.seats)));
        let failure = progress.failure.clone().filter(|_| is_last);
        let pass = progress.pass.take_if(|_| is_last);
        drop(progress);
        // Given back before the callback, so that it can make the next call.
        drop((pass, permit));
        if let Some((Some(request), seats)) = ending {
            self.answer(request, seats, failure);
        }
    }

    fn answer(&self, request: Request, seats: SmallVec<[Seat; 1]>, failure: Option<Failure>) {
        // A batch has no deadline, but is cancelled when the last of its callers has given up.
        let is_late = || self.ticket.is_late() || (request.is_batch && self.ticket.is_cancelled());
        // A run that was neither stopped nor failed was on time, and need not read the clock.
        if failure.is_none() && !self.ticket.is_cancelled() {
            self.plan.note_timing(false);
        } else if self.has_started.load(SeqCst) && is_late() {
            self.plan.note_timing(true);
        }
        let Some(failure) = failure else {
            let (results, placement) = (self.gather(seats), self.plan.placement.clone());
            return request.finish(Ok(Answer { results, placement }));
        };
        drop(seats);
        self.ticket.set_imminent(false);
        match failure {
            Failure::Other(error) => request.fail(error),
            Failure::Crash(_) if !self.has_started.load(SeqCst) => request.reroute(),
            Failure::Crash(crash) if self.plan.is_pure => request.retry(crash),
            Failure::Crash(crash) => {
                request.fail(error!(
                    Unavailable,
                    "{}; the call may have written state, so it was not retried",
                    crash.message()
                ));
            }
        }
    }

    /// Puts the parts' results in the function's order.
    fn gather(&self, mut seats: SmallVec<[Seat; 1]>) -> Vec<Argument> {
        if let [only] = &mut seats[..] {
            return std::mem::take(&mut only.results);
        }
        let mut parts: Vec<_> = seats.into_iter().map(|seat| seat.results.into_iter()).collect();
        let devices = &self.plan.placement.assignment().outputs;
        let results: Vec<_> = devices.iter().filter_map(|&seat| parts[seat].next()).collect();
        // A result that was also sent to another device could not be let go of until now.
        Tensor::leave_device(results.iter().filter_map(Argument::tensor));
        results
    }
}
