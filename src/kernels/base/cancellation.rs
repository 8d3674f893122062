//! How a kernel that is under way learns that its run has been cancelled.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::error::{Result, ensure};

/// The work between two checks of whether the run is cancelled: a millisecond or so.
pub const WORK_BETWEEN_POLLS: usize = 1 << 19;

/// Answers whether the run is cancelled or late. Any of a kernel's threads may ask.
pub type IsCancelled<'a> = dyn Fn() -> bool + Sync + 'a;

/// A kernel's view of its run's cancellation. Once one check has failed, every later check fails.
/// So a kernel that gives up one method for another, or whose helper leaves its part undone, cannot
/// go on to succeed.
#[derive(Default)]
pub struct Cancellation<'a> {
    source: Option<&'a IsCancelled<'a>>,
    is_known: AtomicBool,
}

impl<'a> Cancellation<'a> {
    pub(super) fn new(source: Option<&'a IsCancelled<'a>>) -> Self {
        Self { source, is_known: AtomicBool::new(false) }
    }

    /// Whether some thread has seen the cancellation. This does not ask the run.
    #[inline]
    pub fn is_known(&self) -> bool {
        self.is_known.load(Relaxed)
    }

    /// Fails if some thread has seen the cancellation.
    #[inline]
    pub(super) fn check(&self) -> Result<()> {
        if self.is_known() { self.poll() } else { Ok(()) }
    }

    /// Asks the run, and fails if it is cancelled.
    #[cold]
    pub fn poll(&self) -> Result<()> {
        if !self.is_known() && self.source.is_some_and(|is_cancelled| is_cancelled()) {
            self.is_known.store(true, Relaxed);
        }
        ensure!(!self.is_known(), Cancelled, "the run was stopped");
        Ok(())
    }

    /// Tracks one thread's way through a long loop.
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
    /// Counts the work of the step that is about to be done, and polls if a poll is due.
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
