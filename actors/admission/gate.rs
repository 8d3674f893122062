//! Mailboxes are unbounded, so a gate is what bounds the runs on a device, and queues the rest. The
//! gate also knows each run, so that it can answer them all even if their actor never runs again.

use std::sync::{Arc, Weak};
use std::task::{Wake, Waker};

use slab::Slab;
use tokio::sync::Notify;
use uuid::Uuid;

use super::capacity_waker::{CapacityWaker, CapacityWakers};
use super::model_queues::ModelQueues;
use super::wait_estimator::WaitEstimator;
use crate::actors::done::CallHandle;
use crate::actors::host::{Host, wait_until};
use crate::error::{Error, Result, ensure};
use crate::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use crate::sync::{Mutex, MutexGuard};

/// How many calls a device takes.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    pub in_flight: usize,
    /// How many calls of each model may queue.
    pub queued: usize,
}

impl Default for Capacity {
    fn default() -> Self {
        Self { in_flight: 64, queued: 1 << 16 }
    }
}

/// A run that a gate admits. A run with several devices tells their gates apart by `part_index`.
/// The gate holds no lock while it calls these methods.
pub trait PermitHolder: Send + Sync {
    /// Is called if the gate ends while the run holds its permit.
    fn evict(self: Arc<Self>, part_index: usize, reason: &Error);
}

/// A run that can queue. The gate calls exactly one of these methods, once.
pub trait Waiter: PermitHolder {
    fn admit(self: Arc<Self>, part_index: usize, permit: Permit);

    /// Is called if the gate closes, or if the waiter's caller gives up.
    fn reject(self: Arc<Self>);
}

/// Whether a call may queue for a device that is full.
#[derive(Clone, Copy, PartialEq)]
pub enum QueuePolicy {
    /// The call fails rather than queue.
    NoWait,
    /// The call queues if the queue has room, and there is time before its deadline.
    Bounded,
    /// The call always queues: it was accepted before, and must not fail because a device did.
    Unbounded,
}

pub enum Refusal {
    /// The gate admits nothing. There is an error if it has ended for good.
    Closed(Option<Error>),
    Full,
}

pub struct Gate {
    capacity: Capacity,
    host: Host,
    state: Mutex<GateState>,
    /// The number of runs and waiters. This and `is_open` can be read without the lock.
    load: Arc<AtomicUsize>,
    is_open: AtomicBool,
    arrivals: AtomicU64,
    emptied: Notify,
}

/// Identifies the part of a run that holds, or waits for, a permit of this gate.
struct PartRef<R: ?Sized> {
    run: Arc<R>,
    part_index: usize,
}

struct GateState {
    ended: Option<Error>,
    runs: Slab<PartRef<dyn PermitHolder>>,
    /// Counts the runs that take from the capacity, and holds the waiters.
    queues: ModelQueues<PartRef<dyn Waiter>>,
    wakers: CapacityWakers,
    /// Whether some thread is admitting from the queue. Allowing only one keeps the order, and the
    /// stack flat.
    is_admitting: bool,
    finished: u64,
    wait_estimator: WaitEstimator,
}

/// The right to run on a device. Dropping the permit gives it back.
pub struct Permit {
    gate: Arc<Gate>,
    key: usize,
    /// This is `None` for work that does not count against the capacity.
    model: Option<Uuid>,
}

/// A waiter's entry in a queue. As the call's cancellation waker, it leaves the queue when woken.
pub struct QueueEntry {
    gate: Weak<Gate>,
    model: Uuid,
    arrival: u64,
}

impl QueueEntry {
    /// Leaves the queue, unless the waiter has been admitted or rejected already.
    pub fn give_up(&self) {
        let Some(gate) = self.gate.upgrade() else { return };
        let mut state = gate.state.lock();
        let withdrawn = state.queues.remove(self.model, self.arrival);
        gate.admit_queued(state, self.model);
        withdrawn.into_iter().for_each(|part| part.run.reject());
    }
}

impl Wake for QueueEntry {
    fn wake(self: Arc<Self>) {
        self.give_up();
    }
}

impl Gate {
    /// No one model gets the last eighth of the permits.
    pub fn new(capacity: Capacity, host: Host, load: Arc<AtomicUsize>) -> Arc<Self> {
        Self::with_share(capacity, capacity.in_flight - capacity.in_flight / 8, host, load)
    }

    /// A gate for the calls that have no device yet. It takes as many as one device can run and
    /// queue.
    pub fn for_pending_calls(device: Capacity, host: Host) -> Arc<Self> {
        let in_flight = device.in_flight.saturating_add(device.queued);
        Self::with_share(Capacity { in_flight, queued: 0 }, in_flight, host, Arc::default())
    }

    fn with_share(
        capacity: Capacity,
        share: usize,
        host: Host,
        load: Arc<AtomicUsize>,
    ) -> Arc<Self> {
        let (ended, runs, wakers, is_admitting, finished, wait_estimator) = Default::default();
        let queues = ModelQueues::new(capacity.in_flight, share);
        let state = Mutex::new(GateState {
            ended,
            runs,
            queues,
            wakers,
            is_admitting,
            finished,
            wait_estimator,
        });
        let (arrivals, emptied) = Default::default();
        Arc::new(Self {
            capacity,
            host,
            state,
            load,
            is_open: AtomicBool::new(true),
            arrivals,
            emptied,
        })
    }

    /// Admits at once or not at all. Work that is not a `model`'s call, such as compiling, is
    /// admitted past the capacity and the queue.
    pub fn enter(
        self: &Arc<Self>,
        holder: Arc<dyn PermitHolder>,
        part_index: usize,
        model: Option<Uuid>,
    ) -> Result<Permit, Refusal> {
        let mut state = self.state.lock();
        if !self.is_open() {
            return Err(Refusal::Closed(state.ended.clone()));
        }
        if model.is_some_and(|model| state.is_admitting || state.queues.ahead(model).is_some()) {
            return Err(Refusal::Full);
        }
        Ok(self.permit(&mut state, holder, part_index, model))
    }

    /// Queues a waiter that [`enter`](Self::enter) found no room for.
    pub fn queue(
        self: &Arc<Self>,
        waiter: Arc<dyn Waiter>,
        model: Uuid,
        part_index: usize,
        call: &CallHandle,
        queue_policy: QueuePolicy,
    ) -> Result<Arc<QueueEntry>> {
        let arrival = self.arrivals.fetch_add(1, Relaxed);
        let queue_entry = Arc::new(QueueEntry { gate: Arc::downgrade(self), model, arrival });
        call.on_cancel(&Waker::from(queue_entry.clone()));
        let mut state = self.state.lock();
        if !self.is_open() || call.is_cancelled() {
            drop(state);
            waiter.reject();
            return Ok(queue_entry);
        }
        self.check_wait(&state, model, call, queue_policy).map_err(Error::into_overload)?;
        state.queues.push(model, arrival, PartRef { run: waiter, part_index });
        self.admit_queued(state, model);
        Ok(queue_entry)
    }

    /// Fails if the call would have to wait and its policy, the queue's length or its deadline
    /// forbids that.
    fn check_wait(
        &self,
        state: &GateState,
        model: Uuid,
        call: &CallHandle,
        queue_policy: QueuePolicy,
    ) -> Result<()> {
        let Some(ahead) =
            state.queues.ahead(model).filter(|_| queue_policy != QueuePolicy::Unbounded)
        else {
            return Ok(());
        };
        let Capacity { in_flight, queued } = self.capacity;
        ensure!(
            queue_policy != QueuePolicy::NoWait,
            ResourceExhausted,
            "the model has its full share of the device's {in_flight} places (max_in_flight), and this call may not wait"
        );
        ensure!(
            state.queues.queued(model) < queued,
            ResourceExhausted,
            "{queued} calls are waiting already; retry later, or raise max_queued"
        );
        if let Some((deadline, wait)) =
            call.deadline().zip(state.wait_estimator.time_for(ahead + 1))
        {
            let left = deadline.saturating_duration_since(self.host.now());
            ensure!(
                wait < left,
                ResourceExhausted,
                "the call would miss its deadline: it has {left:.1?} left, and would wait about {wait:.1?} behind {ahead} others"
            );
        }
        Ok(())
    }

    /// Whether a call of the model would be admitted without queueing. If not, `waker` is woken
    /// when that may have changed.
    pub fn has_room(&self, model: Uuid, waker: &CapacityWaker) -> bool {
        self.check_or_register(waker, |state| {
            !self.is_open() || state.queues.ahead(model).is_none()
        })
    }

    pub fn is_idle(&self, waker: &CapacityWaker) -> bool {
        self.check_or_register(waker, |state| state.runs.is_empty())
    }

    fn check_or_register(
        &self,
        waker: &CapacityWaker,
        check: impl FnOnce(&GateState) -> bool,
    ) -> bool {
        let mut state = self.state.lock();
        let is_true = check(&state);
        if !is_true {
            state.wakers.add(waker);
        }
        is_true
    }

    fn permit(
        self: &Arc<Self>,
        state: &mut GateState,
        holder: Arc<dyn PermitHolder>,
        part_index: usize,
        model: Option<Uuid>,
    ) -> Permit {
        let key = state.runs.insert(PartRef { run: holder, part_index });
        if let Some(model) = model {
            state.queues.acquire(model);
            if state.queues.is_full(model) {
                state.wait_estimator.filled(self.host.now());
            }
        }
        self.load.store(state.runs.len() + state.queues.waiting(), Relaxed);
        Permit { gate: self.clone(), key, model }
    }

    /// Admits from the queue while there is room, and unlocks. `changed` is the model that has had
    /// a call come or go.
    fn admit_queued<'a>(self: &'a Arc<Self>, mut state: MutexGuard<'a, GateState>, changed: Uuid) {
        if !std::mem::replace(&mut state.is_admitting, true) {
            while self.is_open()
                && let Some((model, PartRef { run: waiter, part_index })) = state.queues.pop()
            {
                let permit = self.permit(&mut state, waiter.clone(), part_index, Some(model));
                drop(state);
                waiter.admit(part_index, permit);
                state = self.state.lock();
            }
            state.is_admitting = false;
        }
        self.load.store(state.runs.len() + state.queues.waiting(), Relaxed);
        if !state.wakers.is_empty() && state.queues.ahead(changed).is_none() {
            let wakers = std::mem::take(&mut state.wakers);
            drop(state);
            wakers.wake_all();
        }
    }

    pub fn is_open(&self) -> bool {
        self.is_open.load(Relaxed)
    }

    pub fn load(&self) -> usize {
        self.load.load(Relaxed)
    }

    /// How many runs have ended, which shows whether a busy device is making progress.
    pub fn finished(&self) -> u64 {
        self.state.lock().finished
    }

    /// Has no effect once the gate has ended.
    pub fn open(&self) {
        let state = self.state.lock();
        self.is_open.store(state.ended.is_none(), Relaxed);
    }

    /// Stops admitting, and calls `explain` to record the reason before any run can be refused. The
    /// caller must [end](Self::end) the gate next.
    pub fn refuse_with<T>(&self, explain: impl FnOnce() -> T) -> T {
        let _ledger = self.state.lock();
        self.is_open.store(false, Relaxed);
        explain()
    }

    /// Stops admitting, and rejects the waiters.
    pub fn close(&self) {
        let (queue, wakers) = {
            let mut state = self.state.lock();
            self.is_open.store(false, Relaxed);
            self.load.store(state.runs.len(), Relaxed);
            (state.queues.drain(), std::mem::take(&mut state.wakers))
        };
        queue.for_each(|part| part.run.reject());
        wakers.wake_all();
    }

    /// Waits until a closed gate has no run in flight.
    pub async fn drained(&self) {
        wait_until(&self.emptied, || self.state.lock().runs.is_empty()).await;
    }

    /// Closes for good, and evicts every run in flight. Those runs stop at their next check.
    pub fn end(&self, reason: &Error) {
        let (runs, queue, wakers) = {
            let mut state = self.state.lock();
            state.ended.get_or_insert_with(|| reason.clone());
            self.is_open.store(false, Relaxed);
            self.load.store(0, Relaxed);
            let wakers = std::mem::take(&mut state.wakers);
            (std::mem::take(&mut state.runs), state.queues.drain(), wakers)
        };
        runs.into_iter().for_each(|(_, part)| part.run.evict(part.part_index, reason));
        queue.for_each(|part| part.run.reject());
        wakers.wake_all();
        self.emptied.notify_waiters();
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let gate = &self.gate;
        let mut state = gate.state.lock();
        if let Some(model) = self.model {
            if state.queues.is_full(model) {
                state.wait_estimator.freed(gate.host.now());
            }
            state.queues.release(model);
        }
        // The holder is dropped only after the lock has been released.
        let _holder = state.runs.try_remove(self.key);
        state.finished += 1;
        let is_drained = !gate.is_open() && state.runs.is_empty();
        gate.admit_queued(state, self.model.unwrap_or_default());
        if is_drained {
            gate.emptied.notify_waiters();
        }
    }
}
