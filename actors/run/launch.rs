//! The start of a run: a permit from the gate of each device, and then a part for each.

use std::sync::Arc;

use parking_lot::MutexGuard;
use smallvec::SmallVec;

use super::part::Part;
use super::{Run, RunState};
use crate::actors::admission::{BarrierPermit, Permit, PermitHolder, QueuePolicy, Refusal, Waiter};
use crate::actors::request::CallRequest;
use crate::actors::simulator::RunEvent;
use crate::device::Argument;
use crate::error::{Error, Result};

impl Run {
    /// Asks the gate of one part's device for a permit. Every run takes its permits in the order of
    /// the devices' names, so runs cannot deadlock.
    pub(super) fn request_permit(self: Arc<Self>, part_index: usize) {
        match self.device_shared(part_index).gate.enter(
            self.clone(),
            part_index,
            Some(self.executable.model),
        ) {
            Ok(permit) => self.admit(part_index, permit),
            Err(Refusal::Closed(_)) => self.reject(),
            Err(Refusal::Full) => self.queue(part_index),
        }
    }

    fn queue(self: Arc<Self>, part_index: usize) {
        let shared = self.device_shared(part_index);
        let Some(queue_policy) = self.state.lock().request.as_mut().map(|request| {
            request.set_alarm(shared.timers());
            match request.queue_policy {
                QueuePolicy::Bounded => {
                    std::mem::replace(&mut request.queue_policy, QueuePolicy::Unbounded)
                }
                other => other,
            }
        }) else {
            return;
        };
        let queued = self.call.check().and_then(|()| {
            self.call.record(RunEvent::Queued(&shared.device));
            let queued = shared.gate.queue(
                self.clone(),
                self.executable.model,
                part_index,
                &self.call,
                queue_policy,
            );
            queued.map_err(|error| error.within(shared.device.name()))
        });
        match queued {
            Ok(queue_entry) => {
                let mut state = self.state.lock();
                if let Some(part_state) = state.parts.get_mut(part_index) {
                    part_state.queue_entry = Some(queue_entry);
                } else {
                    // The run was withdrawn meanwhile.
                    drop(state);
                    queue_entry.give_up();
                }
            }
            Err(error) => {
                self.withdraw().into_iter().for_each(|request| request.fail(error.clone()))
            }
        }
    }

    /// Ends an attempt that has not been launched.
    pub(super) fn withdraw(&self) -> Option<CallRequest> {
        let mut state = self.state.lock();
        if state.is_launched {
            return None;
        }
        let (request, parts) = (state.request.take(), std::mem::take(&mut state.parts));
        drop(state);
        parts
            .iter()
            .flat_map(|part| &part.queue_entry)
            .for_each(|queue_entry| queue_entry.give_up());
        request
    }

    /// Launches the run, now or when the variables' barrier lets it through. The run keeps its
    /// gates' permits meanwhile, so the gates still bound and order the calls.
    fn pass_barrier(self: &Arc<Self>, mut state: MutexGuard<RunState>) {
        let Some(access) = self.executable.access() else { return self.launch(state, None) };
        let resume = || {
            let run = self.clone();
            Box::new(move |barrier_permit| run.launch(run.state.lock(), Some(barrier_permit))) as _
        };
        match (self.executable.barrier.enter(access, resume), &mut state.request) {
            (None, Some(request)) => {
                request.set_alarm(self.device_shared(0).timers());
                drop(state);
                self.watch_for_cancel();
            }
            (barrier_permit, _) => self.launch(state, barrier_permit),
        }
    }

    /// Sends each device its part.
    fn launch(
        self: &Arc<Self>,
        mut state: MutexGuard<RunState>,
        barrier_permit: Option<BarrierPermit>,
    ) {
        let Some(request) = &mut state.request else { return };
        let parts = &self.executable.parts;
        let arguments =
            request.arguments.iter().map(Argument::value).collect::<Result<SmallVec<[_; 4]>>>();
        let arguments = match arguments {
            Ok(arguments) if !self.executable.is_outdated() => arguments,
            unusable => {
                drop((state, barrier_permit));
                return match (self.withdraw(), unusable) {
                    (Some(request), Err(error)) if !request.has_handle_to_restore() => {
                        request.fail(error)
                    }
                    (request, _) => request.into_iter().for_each(CallRequest::reroute),
                };
            }
        };
        request.queue_policy = QueuePolicy::Unbounded;
        let outside = parts.iter().find_map(|it| it.device_shared().outside_timers.as_ref());
        if let Some(timers) = outside.or(self.is_journaled.then(|| self.device_shared(0).timers()))
        {
            request.set_alarm(timers);
        }
        let span = request.span.clone();
        (state.is_launched, state.barrier_permit) = (true, barrier_permit);
        drop(state);
        self.call.record(RunEvent::Admitted);
        if parts.len() > 1 || self.is_journaled {
            self.watch_for_cancel();
        }
        let first = self.device_shared(0);
        self.call.set_imminent(first.spawner.spinner.is_worth_spinning_for(first.gate.load()));
        for (part_index, compiled) in parts.iter().enumerate() {
            Part::new(self.clone(), part_index, &arguments, &span)
                .dispatch(compiled.device_shared());
        }
    }
}

impl Waiter for Run {
    fn admit(self: Arc<Self>, part_index: usize, permit: Permit) {
        let mut state = self.state.lock();
        let Some(own) = state.parts.get_mut(part_index) else { return drop(state) };
        (own.permit, own.is_open) = (Some(permit), true);
        if part_index + 1 == state.parts.len() {
            return self.pass_barrier(state);
        }
        drop(state);
        self.request_permit(part_index + 1);
    }

    fn reject(self: Arc<Self>) {
        self.withdraw().into_iter().for_each(CallRequest::reroute);
    }
}

impl PermitHolder for Run {
    fn evict(self: Arc<Self>, part_index: usize, reason: &Error) {
        match self.withdraw() {
            Some(request) => request.reroute(),
            None if self.goes_on_after_eviction(part_index, reason) => {}
            None => self.finish_part(part_index, Err(reason.clone())),
        }
    }
}
