//! Admission to a device. Mailboxes are unbounded, so this is what bounds the calls in flight.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::error::{Error, Result, error};

/// Travels with a run, and is given back when the run has ended.
pub type Permit = OwnedSemaphorePermit;

pub struct Gate {
    permits: Arc<Semaphore>,
    capacity: u32,
    closed: AtomicBool,
    abandoned: AtomicBool,
}

pub fn shut_down() -> Error {
    error!(
        Unavailable,
        "the runtime has shut down; keep the Runtime alive for as long as its functions are called"
    )
}

impl Gate {
    pub fn new(capacity: u32) -> Self {
        let permits = Arc::new(Semaphore::new(capacity as usize));
        Self {
            permits,
            capacity,
            closed: AtomicBool::new(false),
            abandoned: AtomicBool::new(false),
        }
    }

    pub fn admit(&self) -> Result<Permit> {
        self.permits.clone().try_acquire_owned().map_err(|_| {
            if self.closed.load(SeqCst) {
                return shut_down();
            }
            error!(
                ResourceExhausted,
                "{} calls are in flight already; retry later, or raise max_in_flight",
                self.capacity
            )
        })
    }

    pub fn in_flight(&self) -> usize {
        self.capacity as usize - self.permits.available_permits()
    }

    /// Refuses new runs, and waits for those that were admitted.
    pub async fn drain(&self) {
        self.closed.store(true, SeqCst);
        // The semaphore is fair, so while this waits it takes every permit that comes back.
        let all = self.permits.acquire_many(self.capacity).await;
        self.permits.close();
        drop(all);
    }

    /// Tells the admitted runs to stop.
    pub fn abandon(&self) {
        self.abandoned.store(true, SeqCst);
    }

    pub fn is_abandoned(&self) -> bool {
        self.abandoned.load(SeqCst)
    }
}
