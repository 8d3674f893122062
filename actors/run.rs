//! One attempt to run a call by one plan: admission to its devices, the tensors between its parts,
//! and its one outcome.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::task::{Wake, Waker};
use std::time::Instant;

use parking_lot::{Mutex, MutexGuard};
use smallvec::SmallVec;

use super::done::{Answer, Ticket};
use super::gate::{Guest, Patience, Permit, Place, Refusal, Waiter};
use super::part::Part;
use super::plan::Plan;
use super::request::Request;
use super::simulator::News;
use super::site::Site;
use super::tracer::Tracer;
use crate::device::{Argument, DeviceState, TensorHandle};
use crate::error::{Error, Result, ensure, error};
use crate::tensor::Tensor;

pub struct Run {
    pub plan: Arc<Plan>,
    pub ticket: Ticket,
    pub keeps_results: bool,
    pub tracer: Option<Tracer>,
    /// Some device has begun to compute.
    has_started: AtomicBool,
    has_failed: AtomicBool,
    progress: Mutex<Progress>,
}

/// Nothing is called or dropped while this is locked.
struct Progress {
    /// Taken by whoever ends the attempt.
    request: Option<Request>,
    is_launched: bool,
    /// One for each of the plan's instances.
    seats: SmallVec<[Seat; 1]>,
    /// The first, and the cause of any others.
    failure: Option<Failure>,
}

#[derive(Default)]
struct Seat {
    /// If it has had to queue.
    place: Option<Arc<Place>>,
    /// Held from admission until the part ends.
    permit: Option<Permit>,
    /// Tensors that came before the part asked for them, by channel.
    inbox: Vec<VecDeque<Tensor>>,
    /// The part, while it waits for that channel. It holds no thread.
    parked: Option<(usize, Box<Part>)>,
    results: Vec<Argument>,
}

#[derive(Clone)]
enum Failure {
    Crash(Error),
    Other(Error),
}

/// Stops a cancelled run's parked parts, which would otherwise wait for tensors that are held up.
struct Abandon(Weak<Run>);

impl Wake for Abandon {
    fn wake(self: Arc<Self>) {
        if let Some(run) = self.0.upgrade()
            && let Err(error) = run.ticket.check()
        {
            run.stop(Failure::Other(error));
        }
    }
}

/// What a part gets when it asks for a tensor.
pub enum Receipt {
    Arrived(Box<Part>, Tensor),
    Parked,
}

impl Run {
    pub fn begin(plan: Arc<Plan>, request: Request) {
        let seats = plan.instances.iter().map(|_| Seat::default()).collect();
        let run = Self {
            plan,
            ticket: request.ticket(),
            keeps_results: request.keeps_results,
            tracer: request.trace.clone().map(Tracer::new),
            has_started: AtomicBool::new(false),
            has_failed: AtomicBool::new(false),
            progress: Mutex::new(Progress {
                request: Some(request),
                is_launched: false,
                seats,
                failure: None,
            }),
        };
        Arc::new(run).seek_admission(0);
    }

    fn site(&self, seat: usize) -> &Site {
        self.plan.instances[seat].site()
    }

    /// Every run takes its permits in the order of the devices' names, so none can wait for a run
    /// that waits for it.
    fn seek_admission(self: Arc<Self>, seat: usize) {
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
                let is_kept = self
                    .progress
                    .lock()
                    .seats
                    .get_mut(seat)
                    .map(|seat| seat.place = Some(place.clone()));
                is_kept.unwrap_or_else(|| place.give_up());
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

    /// Sends each device its part.
    fn launch(self: &Arc<Self>, mut progress: MutexGuard<Progress>) {
        let Some(request) = &mut progress.request else { return };
        let instances = &self.plan.instances;
        let arguments =
            request.arguments.iter().map(Argument::value).collect::<Result<SmallVec<[_; 4]>>>();
        let arguments = match arguments {
            Ok(arguments) if !self.plan.is_outdated() => arguments,
            unusable => {
                drop(progress);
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
        progress.is_launched = true;
        drop(progress);
        self.ticket.note(News::Admitted);
        if instances.len() > 1 {
            self.watch_for_cancel();
        }
        let first = self.site(0);
        self.ticket.set_imminent(first.gate.load() == 1 && first.spawner.vigil.is_awake());
        (0..instances.len())
            .for_each(|seat| Part::new(self.clone(), seat, &arguments, &span).depart());
    }

    /// Comes before any part can be parked.
    pub fn watch_for_cancel(self: &Arc<Self>) {
        let abandon = Waker::from(Arc::new(Abandon(Arc::downgrade(self))));
        self.ticket.on_cancel(&abandon);
        if self.ticket.is_cancelled() {
            abandon.wake();
        }
    }

    /// Fails if the run should go no further.
    pub fn check(&self) -> Result<()> {
        ensure!(!self.has_failed.load(SeqCst), Cancelled, "another part of the run has failed");
        self.ticket.check()
    }

    /// Comes before any device computes.
    pub fn start(&self) -> Result<()> {
        self.check()?;
        if !self.has_started.load(SeqCst) {
            self.plan.writes.iter().for_each(|stay| stay.set_written(true));
            self.has_started.store(true, SeqCst);
            // Either this sees a crash, or the crash sees that the run has started.
            ensure!(!self.has_failed.load(SeqCst), Cancelled, "a device of the run has failed");
        }
        Ok(())
    }

    /// The run will not be over in a moment.
    pub fn expect_delay(&self, seat: usize) {
        self.ticket.set_imminent(false);
        if let Some(request) = &mut self.progress.lock().request {
            request.set_alarm(self.site(seat).timers());
        }
    }

    /// Queues a long turn for the compute threads. See [`Site::compute`].
    pub fn take_turn(&self, seat: usize, work: usize, turn: impl FnOnce() + Send + 'static) {
        let site = self.site(seat);
        if site.simulator().is_some() {
            return site.compute(work, turn);
        }
        let timed = self.ticket.reading().map(|reading| (reading.clone(), Instant::now()));
        let job = move || {
            timed.inspect(|(reading, since)| reading.add_wait(since.elapsed()));
            turn();
        };
        site.rota.spawn(&site.pool, self.plan.model, Box::new(job));
    }

    /// Takes a tensor for a part, or else keeps the part until one comes.
    pub fn receive(&self, part: Box<Part>, channel: usize) -> Receipt {
        let mut progress = self.progress.lock();
        if progress.failure.is_some() {
            drop(progress);
            return Receipt::Parked;
        }
        let seat = &mut progress.seats[part.seat];
        if let Some(tensor) = seat.inbox.get_mut(channel).and_then(VecDeque::pop_front) {
            return Receipt::Arrived(part, tensor);
        }
        seat.parked = Some((channel, part));
        Receipt::Parked
    }

    /// Hands over a tensor that has reached its device. Returns the part if it was waiting for it.
    pub fn deliver(&self, to: usize, channel: usize, tensor: Tensor) -> Receipt {
        let mut progress = self.progress.lock();
        if progress.failure.is_none()
            && let Some(seat) = progress.seats.get_mut(to)
        {
            if let Some((_, part)) = seat.parked.take_if(|(awaited, _)| *awaited == channel) {
                return Receipt::Arrived(part, tensor);
            }
            // The last is for news of an errand.
            seat.inbox.resize_with(self.plan.instances[to].script.channels + 1, VecDeque::new);
            seat.inbox[channel].push_back(tensor);
        }
        Receipt::Parked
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

    fn conclude(&self, index: usize, outcome: Result<Vec<Argument>>) {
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
        drop(progress);
        // Given back before the callback, so that it can make the next call.
        drop(permit);
        if let Some((Some(request), seats)) = ending {
            self.answer(request, seats, failure);
        }
    }

    fn answer(&self, request: Request, seats: SmallVec<[Seat; 1]>, failure: Option<Failure>) {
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

impl Guest for Run {
    fn evict(self: Arc<Self>, seat: usize, reason: &Error) {
        match self.withdraw() {
            Some(request) => request.reroute(),
            None => self.conclude(seat, Err(reason.clone())),
        }
    }
}

impl Waiter for Run {
    fn admit(self: Arc<Self>, seat: usize, permit: Permit) {
        let mut progress = self.progress.lock();
        let Some(place) = progress.seats.get_mut(seat) else { return drop(progress) };
        place.permit = Some(permit);
        if seat + 1 == progress.seats.len() {
            return self.launch(progress);
        }
        drop(progress);
        self.seek_admission(seat + 1);
    }

    fn turn_away(self: Arc<Self>) {
        self.withdraw().into_iter().for_each(Request::reroute);
    }
}
