//! The work that running jobs want help with. An offer has one seat for each helper that it can use.

use std::sync::Arc;

use smallvec::SmallVec;

use crate::sync::Mutex;
use crate::sync::atomic::{AtomicU32, Ordering::SeqCst};

/// Work in chunks that any thread may take.
pub trait Shareable: Send + Sync {
    /// Takes chunks until none is left. Must not panic.
    fn help(&self);

    /// The run that the work is part of, if that run has forked.
    fn group(&self) -> Option<Group>;
}

/// Identifies a run that has forked. A thread that waits for a branch helps only within its group.
#[derive(Clone, Copy, PartialEq)]
pub struct Group(pub usize);

struct Offer {
    work: Arc<dyn Shareable>,
    seats: u32,
}

#[derive(Default)]
pub struct Offers {
    open: Mutex<SmallVec<[Offer; 1]>>,
    /// The seats offered since there was last no open one. Spinning threads watch this, and leave
    /// the lock alone.
    offered: AtomicU32,
}

impl Offers {
    /// The number of seats that have been offered, or 0 if none is open.
    pub fn offered(&self) -> usize {
        self.offered.load(SeqCst) as usize
    }

    pub fn add(&self, work: Arc<dyn Shareable>, seats: usize) {
        let (mut open, seats) = (self.open.lock(), seats as u32);
        open.push(Offer { work, seats });
        self.offered.store(self.offered.load(SeqCst).saturating_add(seats), SeqCst);
    }

    /// Takes a seat in the oldest work that suits.
    pub fn take_seat(&self, suits: impl Fn(&dyn Shareable) -> bool) -> Option<Arc<dyn Shareable>> {
        let mut open = self.open.lock();
        let index = open.iter().position(|offer| suits(&*offer.work))?;
        open[index].seats -= 1;
        Some(match open[index].seats {
            0 => self.remove(&mut open, index).work,
            _ => open[index].work.clone(),
        })
    }

    /// Closes the offer of this work, and returns how many seats were still open.
    pub fn close(&self, work: &Arc<dyn Shareable>) -> usize {
        if self.offered() == 0 {
            return 0;
        }
        let mut open = self.open.lock();
        let index = open.iter().position(|offer| Arc::ptr_eq(&offer.work, work));
        index.map_or(0, |index| self.remove(&mut open, index).seats as usize)
    }

    fn remove(&self, open: &mut SmallVec<[Offer; 1]>, index: usize) -> Offer {
        if open.len() == 1 {
            self.offered.store(0, SeqCst);
        }
        open.remove(index)
    }
}
