//! Finds a moment between the runs that use a model's variables, for a save, a restore or a reset.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, OwnedMutexGuard};

use crate::actors::host::{Host, wait_until};

/// How long new runs are held back, at first, for the sake of those in flight.
const FIRST_PATIENCE: Duration = Duration::from_millis(100);

/// What a run, or a pause between runs, does with the variables.
#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    Read,
    Write,
}

impl Access {
    fn excludes(self, other: Self) -> bool {
        self == Self::Write || other == Self::Write
    }
}

/// Runs pass it freely, and do not exclude each other, until a [pause](Self::pause) is wanted.
#[derive(Default)]
pub struct Barrier {
    ledger: Mutex<Ledger>,
    turn: Arc<tokio::sync::Mutex<()>>,
    changed: Notify,
}

type Resume = Box<dyn FnOnce(Pass) + Send>;

#[derive(Default)]
struct Ledger {
    readers: usize,
    writers: usize,
    wanted: Option<Access>,
    /// The runs of earlier rounds that a wanted pause excludes. It holds none back until they end.
    stragglers: usize,
    round: u64,
    held: Vec<(Access, Resume)>,
}

impl Ledger {
    fn count(&mut self, access: Access) -> &mut usize {
        match access {
            Access::Read => &mut self.readers,
            Access::Write => &mut self.writers,
        }
    }

    /// How many runs stand in the way of the wanted pause.
    fn obstacles(&self) -> usize {
        self.writers + if self.wanted == Some(Access::Write) { self.readers } else { 0 }
    }

    fn is_obstacle(&self, access: Access) -> bool {
        self.wanted.is_some_and(|wanted| wanted.excludes(access))
    }
}

/// Held by a run from its launch until its last part has ended.
pub struct Pass {
    barrier: Arc<Barrier>,
    access: Access,
    round: u64,
}

/// While it lives, no run that it excludes is in flight.
pub struct Pause {
    barrier: Arc<Barrier>,
    _turn: OwnedMutexGuard<()>,
}

impl Barrier {
    /// Gives a pass at once, or else later to what `resume` makes, with no lock held.
    pub fn enter(
        self: &Arc<Self>,
        access: Access,
        resume: impl FnOnce() -> Resume,
    ) -> Option<Pass> {
        let mut ledger = self.ledger.lock();
        if ledger.is_obstacle(access) && ledger.stragglers == 0 {
            ledger.held.push((access, resume()));
            return None;
        }
        Some(self.pass(&mut ledger, access))
    }

    fn pass(self: &Arc<Self>, ledger: &mut Ledger, access: Access) -> Pass {
        *ledger.count(access) += 1;
        Pass { barrier: self.clone(), access, round: ledger.round }
    }

    /// Holds back new runs and waits for those in flight. If they take long, the others go on until
    /// those have ended, so a run that never ends holds up nothing but the pause.
    ///
    /// Only a task of the host may await this.
    pub async fn pause(self: Arc<Self>, access: Access, host: &Host) -> Pause {
        let pause = Pause { _turn: self.turn.clone().lock_owned().await, barrier: self.clone() };
        self.ledger.lock().wanted = Some(access);
        let mut patience = FIRST_PATIENCE;
        loop {
            let began = host.now();
            let cleared = wait_until(&self.changed, || self.ledger.lock().obstacles() == 0);
            if host.timeout(patience, cleared).await.is_some() {
                return pause;
            }
            self.release(|ledger| {
                ledger.stragglers = ledger.obstacles();
                ledger.round += 1;
            });
            wait_until(&self.changed, || self.ledger.lock().stragglers == 0).await;
            // The runs that were let in may take as long as those did.
            patience = 2 * host.now().duration_since(began);
        }
    }

    /// Makes a change, and lets the runs that are held go, in their order.
    fn release(self: &Arc<Self>, change: impl FnOnce(&mut Ledger)) {
        let mut ledger = self.ledger.lock();
        change(&mut ledger);
        let held = std::mem::take(&mut ledger.held).into_iter();
        let held = Vec::from_iter(held.map(|(access, it)| (self.pass(&mut ledger, access), it)));
        drop(ledger);
        held.into_iter().for_each(|(pass, resume)| resume(pass));
    }
}

impl Drop for Pause {
    fn drop(&mut self) {
        self.barrier.release(|ledger| (ledger.wanted, ledger.stragglers) = (None, 0));
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        let mut ledger = self.barrier.ledger.lock();
        *ledger.count(self.access) -= 1;
        if ledger.is_obstacle(self.access) {
            if self.round < ledger.round {
                ledger.stragglers = ledger.stragglers.saturating_sub(1);
            }
            drop(ledger);
            self.barrier.changed.notify_waiters();
        }
    }
}
