//! Counts the idle threads against the work that waits for one, and parks and wakes them.
//!
//! Each queued job and each open seat is one unit of demand. The surplus is the number of threads
//! that are awake and searching, less the demand, so a searcher that takes a unit leaves it as it
//! was. A thread parks only if it can take itself out of a positive surplus, and whoever leaves the
//! surplus negative wakes a thread by name. So no wake-up is lost, and none can be taken by another
//! thread.

use std::collections::BTreeMap;

use crate::sync::atomic::{AtomicIsize, Ordering::SeqCst};
use crate::sync::{Mutex, Thread, current, park};

/// Waking a thread is a system call, so each thread wakes this many at most, and those wake others.
const FAN_OUT: usize = 2;

pub struct IdleThreads {
    surplus: AtomicIsize,
    /// The length of `parked`, which can be read without its lock.
    sleeping: AtomicIsize,
    /// The threads by index. The lowest is woken first, so light loads stay on the same threads.
    parked: Mutex<BTreeMap<usize, Thread>>,
}

impl IdleThreads {
    /// Every thread begins by searching.
    pub fn new(threads: usize) -> Self {
        let surplus = AtomicIsize::new(threads as isize);
        Self { surplus, sleeping: AtomicIsize::new(0), parked: Mutex::default() }
    }

    /// How many threads would be left idle once all the demand was met. It is negative if some
    /// demand must wait.
    pub fn spare(&self) -> isize {
        self.surplus.load(SeqCst) + self.sleeping.load(SeqCst)
    }

    #[cfg(test)]
    pub fn sleeping(&self) -> usize {
        self.parked.lock().len()
    }

    pub fn add_demand(&self, units: usize) {
        self.surplus.fetch_sub(units as isize, SeqCst);
        self.wake_for_demand();
    }

    /// Takes back demand that no searcher has met.
    pub fn withdraw_demand(&self, units: usize) {
        self.surplus.fetch_add(units as isize, SeqCst);
    }

    /// Counts this thread as searching again, after its work.
    pub fn begin_search(&self) {
        self.surplus.fetch_add(1, SeqCst);
    }

    /// Wakes threads if the searchers are too few. A searcher calls this when it has found work.
    pub fn wake_for_demand(&self) {
        for _ in 0..FAN_OUT {
            if self.surplus.load(SeqCst) >= 0 || self.sleeping.load(SeqCst) == 0 {
                return;
            }
            let mut parked = self.parked.lock();
            let Some((_, thread)) = parked.pop_first() else { return };
            self.surplus.fetch_add(1, SeqCst);
            self.sleeping.fetch_sub(1, SeqCst);
            drop(parked);
            thread.unpark();
        }
    }

    /// Parks a searching thread until it is wanted. Returns at once if it is wanted now.
    pub fn sleep(&self, index: usize) {
        let mut parked = self.parked.lock();
        // Either this sees the new demand, or whoever adds that demand sees the sleeper.
        self.sleeping.fetch_add(1, SeqCst);
        let leave = |surplus| (surplus > 0).then(|| surplus - 1);
        if self.surplus.fetch_update(SeqCst, SeqCst, leave).is_err() {
            self.sleeping.fetch_sub(1, SeqCst);
            return;
        }
        parked.insert(index, current());
        while parked.contains_key(&index) {
            drop(parked);
            park();
            parked = self.parked.lock();
        }
    }
}
