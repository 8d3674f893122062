//! The start of a run: a permit from the gate of each device, and then a part for each.

use std::sync::Arc;

use parking_lot::MutexGuard;
use smallvec::SmallVec;

use super::part::Part;
use super::{Progress, Run};
use crate::actors::admission::{Guest, Pass, Patience, Permit, Refusal, Waiter};
use crate::actors::request::Request;
use crate::actors::simulator::News;
use crate::device::Argument;
use crate::error::{Error, Result};

impl Run {
    /// Every run takes its permits in the order of the devices' names, so none can wait for a run
    /// that waits for it.
    pub(super) fn seek_admission(self: Arc<Self>, seat: usize) {
        match self.site(seat).gate.enter(self.clone(), seat, Some(self.plan.model)) {
            Ok(permit) => self.admit(seat, permit),
            Err(Refusal::Closed(_)) => self.turn_away(),
            Err(Refusal::Full) => self.queue(seat),
        }
    }

    fn queue(self: Arc<Self>, seat: usize) {
        let site = self.site(seat);
        let Some(patience) = self.progress.lock().request.as_mut().map(|request| {
            request.set_alarm(site.timers());
            match request.patience {
                Patience::Bounded => std::mem::replace(&mut request.patience, Patience::Assured),
                other => other,
            }
        }) else {
            return;
        };
        let queued = self.ticket.check().and_then(|()| {
            self.ticket.note(News::Queued(&site.device));
            let queued =
                site.gate.queue(self.clone(), (self.plan.model, seat), &self.ticket, patience);
            queued.map_err(|error| error.within(site.device.name()))
        });
        match queued {
            Ok(place) => {
                let mut progress = self.progress.lock();
                if let Some(seat) = progress.seats.get_mut(seat) {
                    seat.place = Some(place);
                } else {
                    // The run was withdrawn meanwhile.
                    drop(progress);
                    place.give_up();
                }
            }
            Err(error) => {
                self.withdraw().into_iter().for_each(|request| request.fail(error.clone()))
            }
        }
    }

    /// Ends an attempt that has not been launched.
    fn withdraw(&self) -> Option<Request> {
        let mut progress = self.progress.lock();
        if progress.is_launched {
            return None;
        }
        let (request, seats) = (progress.request.take(), std::mem::take(&mut progress.seats));
        drop(progress);
        seats.iter().flat_map(|seat| &seat.place).for_each(|place| place.give_up());
        request
    }

    /// The run keeps its permits while it is held, so the gates still bound and order the calls.
    fn pass_barrier(self: &Arc<Self>, mut progress: MutexGuard<Progress>) {
        let Some(access) = self.plan.access() else { return self.launch(progress, None) };
        let resume = || {
            let run = self.clone();
            Box::new(move |pass| run.launch(run.progress.lock(), Some(pass))) as _
        };
        match (self.plan.barrier.enter(access, resume), &mut progress.request) {
            (None, Some(request)) => request.set_alarm(self.site(0).timers()),
            (pass, _) => self.launch(progress, pass),
        }
    }

    /// Sends each device its part.
    fn launch(self: &Arc<Self>, mut progress: MutexGuard<Progress>, pass: Option<Pass>) {
        let Some(request) = &mut progress.request else { return };
        let instances = &self.plan.instances;
        let arguments =
            request.arguments.iter().map(Argument::value).collect::<Result<SmallVec<[_; 4]>>>();
        let arguments = match arguments {
            Ok(arguments) if !self.plan.is_outdated() => arguments,
            unusable => {
                drop((progress, pass));
                return match (self.withdraw(), unusable) {
                    (Some(request), Err(error)) => request.fail(error),
                    (request, _) => request.into_iter().for_each(Request::reroute),
                };
            }
        };
        request.patience = Patience::Assured;
        if let Some(timers) =
            instances.iter().find_map(|instance| instance.site().outside_timers.as_ref())
        {
            request.set_alarm(timers);
        }
        let span = request.span.clone();
        (progress.is_launched, progress.pass) = (true, pass);
        drop(progress);
        self.ticket.note(News::Admitted);
        if instances.len() > 1 {
            self.watch_for_cancel();
        }
        let first = self.site(0);
        self.ticket.set_imminent(first.gate.load() == 1 && first.spawner.spinner.is_awake());
        (0..instances.len())
            .for_each(|seat| Part::new(self.clone(), seat, &arguments, &span).depart());
    }
}

impl Waiter for Run {
    fn admit(self: Arc<Self>, seat: usize, permit: Permit) {
        let mut progress = self.progress.lock();
        let Some(own) = progress.seats.get_mut(seat) else { return drop(progress) };
        own.permit = Some(permit);
        if seat + 1 == progress.seats.len() {
            return self.pass_barrier(progress);
        }
        drop(progress);
        self.seek_admission(seat + 1);
    }

    fn turn_away(self: Arc<Self>) {
        self.withdraw().into_iter().for_each(Request::reroute);
    }
}

impl Guest for Run {
    fn evict(self: Arc<Self>, seat: usize, reason: &Error) {
        match self.withdraw() {
            Some(request) => request.reroute(),
            None => self.conclude(seat, Err(reason.clone())),
        }
    }
}
