//! Mailboxes are unbounded, so a gate is what bounds the runs on a device, and queues the rest. It
//! also knows each run, so that it can answer them all even if their actor never runs again.

use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::task::{Wake, Waker};

use parking_lot::{Mutex, MutexGuard};
use slab::Slab;
use tokio::sync::Notify;
use uuid::Uuid;

use super::bell::{Bell, Bells};
use super::lanes::Lanes;
use super::pace::Pace;
use crate::actors::done::Ticket;
use crate::actors::host::{Host, wait_until};
use crate::error::{Error, Result, ensure};

/// How many calls a device takes.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    pub in_flight: usize,
    /// For each model.
    pub queued: usize,
}

impl Default for Capacity {
    fn default() -> Self {
        Self { in_flight: 64, queued: 1 << 16 }
    }
}

/// What a gate admits. `seat` tells a guest's gates apart. No lock is held during these calls.
pub trait Guest: Send + Sync {
    /// The gate has ended while the guest held its permit.
    fn evict(self: Arc<Self>, seat: usize, reason: &Error);
}

/// A guest that can queue. One of these is called, once.
pub trait Waiter: Guest {
    fn admit(self: Arc<Self>, seat: usize, permit: Permit);

    /// The gate has closed, or the waiter's caller has given up.
    fn turn_away(self: Arc<Self>);
}

/// On what terms a call queues.
#[derive(Clone, Copy, PartialEq)]
pub enum Patience {
    None,
    /// If there is room in the queue, and time before its deadline.
    Bounded,
    /// It has been accepted before, and must not fail because a device did.
    Assured,
}

pub enum Refusal {
    /// With the reason, if it is for good.
    Closed(Option<Error>),
    Full,
}

pub struct Gate {
    capacity: Capacity,
    host: Host,
    ledger: Mutex<Ledger>,
    /// Copies for readers that take no lock: the runs and waiters, and whether it is open.
    load: Arc<AtomicUsize>,
    is_open: AtomicBool,
    arrivals: AtomicU64,
    emptied: Notify,
}

struct Ledger {
    ended: Option<Error>,
    runs: Slab<(Arc<dyn Guest>, usize)>,
    /// Those of them that count against the capacity, and the waiters.
    lanes: Lanes<(Arc<dyn Waiter>, usize)>,
    bells: Bells,
    /// Some thread is admitting from the queue. One at a time keeps the order, and the stack flat.
    is_calling: bool,
    finished: u64,
    pace: Pace,
}

/// A place on the device, which is given back when this is dropped.
pub struct Permit {
    gate: Arc<Gate>,
    key: usize,
    /// `None` if it does not count against the capacity.
    model: Option<Uuid>,
}

/// A waiter's place in a queue. It is given up when the call is cancelled.
pub struct QueuePlace(Weak<Gate>, Uuid, u64);

impl QueuePlace {
    /// Has no effect once the waiter has been admitted or turned away.
    pub fn give_up(&self) {
        let Some(gate) = self.0.upgrade() else { return };
        let mut ledger = gate.ledger.lock();
        let withdrawn = ledger.lanes.remove(self.1, self.2);
        gate.call_next(ledger, self.1);
        withdrawn.into_iter().for_each(|(waiter, _)| waiter.turn_away());
    }
}

impl Wake for QueuePlace {
    fn wake(self: Arc<Self>) {
        self.give_up();
    }
}

impl Gate {
    /// No one model gets the last eighth of the places.
    pub fn new(capacity: Capacity, host: Host, load: Arc<AtomicUsize>) -> Arc<Self> {
        Self::with_share(capacity, capacity.in_flight - capacity.in_flight / 8, host, load)
    }

    /// For the calls that wait for a device, of which there may be as many as on one.
    pub fn lobby(device: Capacity, host: Host) -> Arc<Self> {
        let in_flight = device.in_flight.saturating_add(device.queued);
        Self::with_share(Capacity { in_flight, queued: 0 }, in_flight, host, Arc::default())
    }

    fn with_share(
        capacity: Capacity,
        share: usize,
        host: Host,
        load: Arc<AtomicUsize>,
    ) -> Arc<Self> {
        let (ended, runs, bells, is_calling, finished, pace) = Default::default();
        let lanes = Lanes::new(capacity.in_flight, share);
        let ledger = Mutex::new(Ledger { ended, runs, lanes, bells, is_calling, finished, pace });
        let (arrivals, emptied) = Default::default();
        Arc::new(Self {
            capacity,
            host,
            ledger,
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
        guest: Arc<dyn Guest>,
        seat: usize,
        model: Option<Uuid>,
    ) -> Result<Permit, Refusal> {
        let mut ledger = self.ledger.lock();
        if !self.is_open() {
            return Err(Refusal::Closed(ledger.ended.clone()));
        }
        if model.is_some_and(|model| ledger.is_calling || ledger.lanes.ahead(model).is_some()) {
            return Err(Refusal::Full);
        }
        Ok(self.permit(&mut ledger, guest, seat, model))
    }

    /// Queues a waiter that [`enter`](Self::enter) found no room for.
    pub fn queue(
        self: &Arc<Self>,
        waiter: Arc<dyn Waiter>,
        (model, seat): (Uuid, usize),
        ticket: &Ticket,
        patience: Patience,
    ) -> Result<Arc<QueuePlace>> {
        let arrival = self.arrivals.fetch_add(1, Relaxed);
        let place = Arc::new(QueuePlace(Arc::downgrade(self), model, arrival));
        ticket.on_cancel(&Waker::from(place.clone()));
        let mut ledger = self.ledger.lock();
        if !self.is_open() || ticket.is_cancelled() {
            drop(ledger);
            waiter.turn_away();
            return Ok(place);
        }
        self.check_wait(&ledger, model, ticket, patience)?;
        ledger.lanes.push(model, arrival, (waiter, seat));
        self.call_next(ledger, model);
        Ok(place)
    }

    /// Fails if a call that would have to wait may not.
    fn check_wait(
        &self,
        ledger: &Ledger,
        model: Uuid,
        ticket: &Ticket,
        patience: Patience,
    ) -> Result<()> {
        let Some(ahead) = ledger.lanes.ahead(model).filter(|_| patience != Patience::Assured)
        else {
            return Ok(());
        };
        let Capacity { in_flight, queued } = self.capacity;
        ensure!(
            patience != Patience::None,
            ResourceExhausted,
            "its model has all that it can get of the {in_flight} places (max_in_flight), and this call may not wait"
        );
        ensure!(
            ledger.lanes.queued(model) < queued,
            ResourceExhausted,
            "{queued} calls are waiting already; retry later, or raise max_queued"
        );
        if let Some((deadline, wait)) = ticket.deadline().zip(ledger.pace.time_for(ahead + 1)) {
            let left = deadline.saturating_duration_since(self.host.now());
            ensure!(
                wait < left,
                ResourceExhausted,
                "the call would miss its deadline: it has {left:.1?} left, and would wait about {wait:.1?} behind {ahead} others"
            );
        }
        Ok(())
    }

    /// Whether a call of the model would not have to queue. If it would, the bell rings when that
    /// may have changed.
    pub fn has_room(&self, model: Uuid, bell: &Bell) -> bool {
        self.check_or_ring(bell, |ledger| !self.is_open() || ledger.lanes.ahead(model).is_none())
    }

    pub fn is_idle(&self, bell: &Bell) -> bool {
        self.check_or_ring(bell, |ledger| ledger.runs.is_empty())
    }

    fn check_or_ring(&self, bell: &Bell, check: impl FnOnce(&Ledger) -> bool) -> bool {
        let mut ledger = self.ledger.lock();
        let holds = check(&ledger);
        if !holds {
            ledger.bells.add(bell);
        }
        holds
    }

    fn permit(
        self: &Arc<Self>,
        ledger: &mut Ledger,
        guest: Arc<dyn Guest>,
        seat: usize,
        model: Option<Uuid>,
    ) -> Permit {
        let key = ledger.runs.insert((guest, seat));
        if let Some(model) = model {
            ledger.lanes.take_place(model);
            if ledger.lanes.is_full(model) {
                ledger.pace.filled(self.host.now());
            }
        }
        self.load.store(ledger.runs.len() + ledger.lanes.waiting(), Relaxed);
        Permit { gate: self.clone(), key, model }
    }

    /// Admits from the queue while there is room, and unlocks. `changed` is the model that has had
    /// a call come or go.
    fn call_next(self: &Arc<Self>, mut ledger: MutexGuard<Ledger>, changed: Uuid) {
        if !std::mem::replace(&mut ledger.is_calling, true) {
            while self.is_open()
                && let Some((model, (waiter, seat))) = ledger.lanes.pop()
            {
                let permit = self.permit(&mut ledger, waiter.clone(), seat, Some(model));
                MutexGuard::unlocked(&mut ledger, || waiter.admit(seat, permit));
            }
            ledger.is_calling = false;
        }
        self.load.store(ledger.runs.len() + ledger.lanes.waiting(), Relaxed);
        if !ledger.bells.is_empty() && ledger.lanes.ahead(changed).is_none() {
            let bells = std::mem::take(&mut ledger.bells);
            drop(ledger);
            bells.ring();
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
        self.ledger.lock().finished
    }

    /// Has no effect once the gate has ended.
    pub fn open(&self) {
        let ledger = self.ledger.lock();
        self.is_open.store(ledger.ended.is_none(), Relaxed);
    }

    /// Admits no more, and has `explain` note why before anyone can be refused. It must be
    /// [ended](Self::end) next.
    pub fn bar<T>(&self, explain: impl FnOnce() -> T) -> T {
        let _ledger = self.ledger.lock();
        self.is_open.store(false, Relaxed);
        explain()
    }

    /// Admits no more, and turns the queue away.
    pub fn close(&self) {
        let (queue, bells) = {
            let mut ledger = self.ledger.lock();
            self.is_open.store(false, Relaxed);
            self.load.store(ledger.runs.len(), Relaxed);
            (ledger.lanes.drain(), std::mem::take(&mut ledger.bells))
        };
        queue.for_each(|(waiter, _)| waiter.turn_away());
        bells.ring();
    }

    /// Waits until a closed gate has no run in flight.
    pub async fn drained(&self) {
        wait_until(&self.emptied, || self.ledger.lock().runs.is_empty()).await;
    }

    /// Closes for good, and evicts every run in flight. They stop when they next look.
    pub fn end(&self, reason: &Error) {
        let (runs, queue, bells) = {
            let mut ledger = self.ledger.lock();
            ledger.ended.get_or_insert_with(|| reason.clone());
            self.is_open.store(false, Relaxed);
            self.load.store(0, Relaxed);
            let bells = std::mem::take(&mut ledger.bells);
            (std::mem::take(&mut ledger.runs), ledger.lanes.drain(), bells)
        };
        runs.into_iter().for_each(|(_, (guest, seat))| guest.evict(seat, reason));
        queue.for_each(|(waiter, _)| waiter.turn_away());
        bells.ring();
        self.emptied.notify_waiters();
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let gate = &self.gate;
        let mut ledger = gate.ledger.lock();
        if let Some(model) = self.model {
            if ledger.lanes.is_full(model) {
                ledger.pace.freed(gate.host.now());
            }
            ledger.lanes.free_place(model);
        }
        // Dropped after the lock is released.
        let _guest = ledger.runs.try_remove(self.key);
        ledger.finished += 1;
        let is_drained = !gate.is_open() && ledger.runs.is_empty();
        gate.call_next(ledger, self.model.unwrap_or_default());
        if is_drained {
            gate.emptied.notify_waiters();
        }
    }
}
