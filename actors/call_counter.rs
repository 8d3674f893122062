//! Counts a runtime's calls, wherever they are, so that a shutdown can wait for them.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use tokio::sync::Notify;

use super::host::{Host, wait_until};

pub struct CallCounter {
    /// Their number, with [`Self::CLOSED`].
    count: AtomicUsize,
    ended: Notify,
    /// What each starts with: its allowance of retries, and its clock.
    pub retries: u32,
    pub host: Host,
}

/// One call's part of the count.
pub struct CallGuard(pub Arc<CallCounter>);

impl CallCounter {
    const CLOSED: usize = 1 << (usize::BITS - 1);

    pub fn new(retries: u32, host: Host) -> Arc<Self> {
        Arc::new(Self { count: AtomicUsize::new(0), ended: Notify::new(), retries, host })
    }

    /// The call is counted even if the answer is that no new call may start.
    pub fn begin(self: &Arc<Self>) -> (CallGuard, bool) {
        (CallGuard(self.clone()), self.count.fetch_add(1, SeqCst) < Self::CLOSED)
    }

    pub fn is_closed(&self) -> bool {
        self.count.load(SeqCst) >= Self::CLOSED
    }

    pub fn close(&self) {
        self.count.fetch_or(Self::CLOSED, SeqCst);
    }

    /// Waits, once closed, for the last call to end.
    pub async fn ended(&self) {
        wait_until(&self.ended, || self.count.load(SeqCst) == Self::CLOSED).await;
    }
}

impl Drop for CallGuard {
    fn drop(&mut self) {
        if self.0.count.fetch_sub(1, SeqCst) == CallCounter::CLOSED + 1 {
            self.0.ended.notify_waiters();
        }
    }
}
