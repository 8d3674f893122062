//! How a kernel that is under way learns that its run has been cancelled.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::error::{Result, ensure};

/// The work between two questions whether the run is cancelled: a millisecond or so.
pub const WORK_BETWEEN_POLLS: usize = 1 << 19;

/// Answers whether the run is cancelled or late. Any of a kernel's threads may ask.
pub type IsCancelled<'a> = dyn Fn() -> bool + Sync + 'a;

/// Once it has heard of a cancellation, every later check fails. So a kernel that gives up one
/// method for another, or whose helper leaves its part undone, cannot go on to succeed.
#[derive(Default)]
pub struct Cancellation<'a> {
    source: Option<&'a IsCancelled<'a>>,
    is_known: AtomicBool,
}

impl<'a> Cancellation<'a> {
    pub(super) fn new(source: Option<&'a IsCancelled<'a>>) -> Self {
        Self { source, is_known: AtomicBool::new(false) }
    }

    /// Whether some thread has heard of it. This asks nobody.
    #[inline]
    pub fn is_known(&self) -> bool {
        self.is_known.load(Relaxed)
    }

    /// Fails if some thread has heard of it.
    #[inline]
    pub(super) fn check(&self) -> Result<()> {
        if self.is_known() { self.poll() } else { Ok(()) }
    }

    /// Asks the run, and fails if it is cancelled.
    #[cold]
    pub(super) fn poll(&self) -> Result<()> {
        if !self.is_known() && self.source.is_some_and(|is_cancelled| is_cancelled()) {
            self.is_known.store(true, Relaxed);
        }
        ensure!(!self.is_known(), Cancelled, "the run was stopped");
        Ok(())
    }

    /// For one thread's way through a long loop.
    #[inline]
    pub fn progress(&self) -> Progress<'_> {
        Progress { cancellation: self, unpolled: Cell::new(0) }
    }
}

/// Counts the work of a loop that was paid for in advance, and polls at intervals.
///
/// A task of [`Context::fill`](super::Context::fill) or `for_each` just returns when this fails,
/// and the loop then fails as a whole.
pub struct Progress<'a> {
    cancellation: &'a Cancellation<'a>,
    unpolled: Cell<usize>,
}

impl Progress<'_> {
    /// Comes before a step of that much work.
    #[inline]
    pub fn advance(&self, work: usize) -> Result<()> {
        self.unpolled.set(self.unpolled.get().saturating_add(work));
        if self.unpolled.get() < WORK_BETWEEN_POLLS {
            return Ok(());
        }
        self.unpolled.set(0);
        self.cancellation.poll()
    }
}
