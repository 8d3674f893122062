//! A gate keeps to its capacity, and every run that comes to it is answered once.

use std::sync::Arc;

use shuttle::sync::mpsc;
use shuttle::thread;
use uuid::Uuid;

use crate::actors::admission::{
    Capacity, Gate, Permit, PermitHolder, QueuePolicy, Refusal, Waiter,
};
use crate::actors::done::CallHandle;
use crate::actors::host::Host;
use crate::check;
use crate::done_checks::callback;
use crate::error::{Error, error};
use crate::sync::atomic::{AtomicUsize, Ordering::SeqCst};

/// A run that is told of its permit, or of its rejection, through a channel.
struct Run {
    answers: mpsc::Sender<Option<Permit>>,
    evictions: AtomicUsize,
}

impl PermitHolder for Run {
    fn evict(self: Arc<Self>, _: usize, _: &Error) {
        assert_eq!(self.evictions.fetch_add(1, SeqCst), 0);
    }
}

impl Waiter for Run {
    fn admit(self: Arc<Self>, _: usize, permit: Permit) {
        self.answers.send(Some(permit)).ok().unwrap();
    }

    fn reject(self: Arc<Self>) {
        self.answers.send(None).ok().unwrap();
    }
}

/// Takes a permit as a run does, and gives it back. Returns whether the run was admitted.
fn pass(gate: &Arc<Gate>, model: u128, call: &CallHandle, inside: &AtomicUsize) -> bool {
    let ((answers, answer), model) = (mpsc::channel(), Uuid::from_u128(model));
    let run = Arc::new(Run { answers, evictions: AtomicUsize::new(0) });
    let permit = match gate.enter(run.clone(), 0, Some(model)) {
        Ok(permit) => Some(permit),
        Err(Refusal::Closed(_)) => None,
        Err(Refusal::Full) => {
            gate.queue(run.clone(), model, 0, call, QueuePolicy::Bounded).unwrap();
            answer.recv().unwrap()
        }
    };
    if permit.is_some() {
        assert_eq!(inside.fetch_add(1, SeqCst), 0, "the gate has one place");
        inside.fetch_sub(1, SeqCst);
    }
    let was_admitted = permit.is_some();
    drop(permit);
    assert!(answer.try_recv().is_err(), "the run was answered twice");
    was_admitted
}

/// Sends three runs of two models through a gate with one place, and returns which were admitted.
/// `meanwhile` is given the gate and the first run's call.
fn race(meanwhile: impl FnOnce(&Arc<Gate>, CallHandle)) -> Vec<bool> {
    let gate = Gate::new(Capacity { in_flight: 1, queued: 8 }, Host, Arc::default());
    let (inside, calls) = (Arc::new(AtomicUsize::new(0)), [(); 3].map(|()| callback().0));
    let start = |(call, model): (&crate::actors::done::DoneCallback, u128)| {
        let (gate, call, inside) = (gate.clone(), call.call_handle(), inside.clone());
        thread::spawn(move || pass(&gate, model, &call, &inside))
    };
    let runs = Vec::from_iter(calls.iter().zip([1, 1, 2]).map(start));
    meanwhile(&gate, calls[0].call_handle());
    let admitted = runs.into_iter().map(|run| run.join().unwrap()).collect();
    assert_eq!(gate.load(), 0);
    admitted
}

#[test]
fn every_run_gets_its_turn() {
    check(|| assert_eq!(race(|_, _| {}), [true; 3]));
}

#[test]
fn a_run_that_gives_up_costs_no_other_its_turn() {
    check(|| assert_eq!(race(|_, call| drop(call.cancel_on_drop()))[1..], [true; 2]));
}

#[test]
fn a_gate_that_closes_answers_its_queue_and_drains() {
    check(|| {
        race(|gate, _| {
            gate.close();
            shuttle::future::block_on(gate.drained());
            assert_eq!(gate.load(), 0);
        });
    });
}

#[test]
fn a_gate_that_ends_answers_every_run() {
    check(|| drop(race(|gate, _| gate.end(&error!(Unavailable, "a crash")))));
}
