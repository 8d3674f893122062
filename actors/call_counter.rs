//! Counts a runtime's calls, wherever they are, so that a shutdown can wait for them.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use tokio::sync::Notify;

use super::host::{Host, wait_until};

pub struct CallCounter {
    /// The number of calls, plus [`Self::CLOSED`] once no new call may start.
    count: AtomicUsize,
    ended: Notify,
    /// Whether the runtime has been dropped, for the runs that no gate knows any more.
    pub is_dropped: AtomicBool,
    /// How many retries each call is allowed.
    pub retries: u32,
    pub host: Host,
}

/// Counts one call until it is dropped.
pub struct CallGuard(pub Arc<CallCounter>);

impl CallCounter {
    const CLOSED: usize = 1 << (usize::BITS - 1);

    pub fn new(retries: u32, host: Host) -> Arc<Self> {
        let (count, ended, is_dropped) = Default::default();
        Arc::new(Self { count, ended, is_dropped, retries, host })
    }

    /// Counts a call. Returns how many others there are, or `None` if the call may not start.
    pub fn begin(self: &Arc<Self>) -> (CallGuard, Option<usize>) {
        let others = self.count.fetch_add(1, SeqCst);
        (CallGuard(self.clone()), (others < Self::CLOSED).then_some(others))
    }

    pub fn is_closed(&self) -> bool {
        self.count.load(SeqCst) >= Self::CLOSED
    }

    pub fn close(&self) {
        self.count.fetch_or(Self::CLOSED, SeqCst);
    }

    /// Waits until the counter has been closed and the last call has ended.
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
