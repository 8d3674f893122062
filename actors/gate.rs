//! Admission. Mailboxes are unbounded, so this is what bounds the runs in flight. It also knows
//! each of them, so that it can answer them all even if their actor never runs again.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;
use slab::Slab;
use tokio::sync::Notify;

use super::done::{Done, Ticket};
use crate::error::{Error, error};

pub struct Gate {
    capacity: usize,
    ledger: Mutex<Ledger>,
    /// The ledger's count, for readers that take no lock.
    in_flight: Arc<AtomicUsize>,
    emptied: Notify,
}

struct Ledger {
    state: State,
    runs: Slab<Ticket>,
    finished: u64,
}

#[derive(PartialEq)]
enum State {
    Open,
    Closed,
    Ended,
}

pub enum Refusal {
    Closed,
    Full(Error),
}

/// Travels with a run, and is given back when the run has ended.
pub struct Permit {
    gate: Arc<Gate>,
    key: usize,
}

pub fn shut_down() -> Error {
    error!(
        Unavailable,
        "the runtime has shut down; keep the Runtime alive for as long as its functions are called"
    )
}

impl Gate {
    pub fn new(capacity: usize, in_flight: Arc<AtomicUsize>) -> Arc<Self> {
        let ledger = Mutex::new(Ledger { state: State::Open, runs: Slab::new(), finished: 0 });
        Arc::new(Self { capacity, ledger, in_flight, emptied: Notify::new() })
    }

    /// Work that is not `bounded`, such as loading a model, is admitted past the capacity.
    pub fn admit(self: &Arc<Self>, done: &Done, bounded: bool) -> Result<Permit, Refusal> {
        let mut ledger = self.ledger.lock();
        if ledger.state != State::Open {
            return Err(Refusal::Closed);
        }
        if bounded && ledger.runs.len() >= self.capacity {
            let full = error!(
                ResourceExhausted,
                "{} calls are in flight already; retry later, or raise max_in_flight",
                self.capacity
            );
            return Err(Refusal::Full(full));
        }
        let key = ledger.runs.insert(done.ticket());
        self.in_flight.store(ledger.runs.len(), Ordering::Relaxed);
        Ok(Permit { gate: self.clone(), key })
    }

    pub fn in_flight(&self) -> usize {
        self.in_flight.load(Ordering::Relaxed)
    }

    /// How many runs have ended, which shows whether a busy device is making progress.
    pub fn finished(&self) -> u64 {
        self.ledger.lock().finished
    }

    /// Has no effect once the gate has ended.
    pub fn set_open(&self, open: bool) {
        let mut ledger = self.ledger.lock();
        if ledger.state != State::Ended {
            ledger.state = if open { State::Open } else { State::Closed };
        }
    }

    /// Waits until a closed gate has no run in flight.
    pub async fn drained(&self) {
        loop {
            let mut emptied = pin!(self.emptied.notified());
            emptied.as_mut().enable();
            if self.ledger.lock().runs.is_empty() {
                return;
            }
            emptied.await;
        }
    }

    /// Closes for good, and fails every run in flight. They stop when they next look.
    pub fn end(&self, reason: &Error) {
        let runs = {
            let mut ledger = self.ledger.lock();
            ledger.state = State::Ended;
            self.in_flight.store(0, Ordering::Relaxed);
            std::mem::take(&mut ledger.runs)
        };
        runs.iter().for_each(|(_, run)| run.fail(reason.clone()));
        self.emptied.notify_waiters();
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut ledger = self.gate.ledger.lock();
        ledger.runs.try_remove(self.key);
        ledger.finished += 1;
        self.gate.in_flight.store(ledger.runs.len(), Ordering::Relaxed);
        if ledger.state == State::Closed && ledger.runs.is_empty() {
            drop(ledger);
            self.gate.emptied.notify_waiters();
        }
    }
}
