//! Wakes callers in batches.
//!
//! Waking a task on another thread can cost more than its call did, and the tasks after the first
//! cost little. So a thread that ends one short call after another holds their wakers. It must
//! [`flush`] them before anything that may take long.

use std::cell::RefCell;
use std::task::Waker;
use std::time::{Duration, Instant};

use crate::error::catch_panic;
use crate::sync::thread_local;

const MOST_HELD: usize = 32;
const LONGEST_HOLD: Duration = Duration::from_millis(1);

#[derive(Default)]
struct Batch {
    is_open: bool,
    wakers: Vec<Waker>,
    since: Option<Instant>,
}

thread_local! {
    static BATCH: RefCell<Batch> = RefCell::default();
}

/// Wakes a task, now or with this thread's batch.
pub fn wake(waker: Waker) {
    let mut waker = Some(waker);
    // A thread that is ending has no batch.
    let is_full = BATCH.try_with(|batch| {
        let mut batch = batch.borrow_mut();
        if batch.is_open {
            batch.wakers.extend(waker.take());
        }
        batch.wakers.len() >= MOST_HELD
    });
    waker.into_iter().for_each(wake_now);
    if matches!(is_full, Ok(true)) {
        flush();
    }
}

/// A waker is users' code, whose panic must not cost other tasks their wake-ups.
fn wake_now(waker: Waker) {
    if let Err(error) = catch_panic(|| waker.wake()) {
        tracing::error!(%error, "a waker failed");
    }
}

/// Holds the wakers of the calls that `work` ends. The caller must flush them soon.
pub fn hold<T>(work: impl FnOnce() -> T) -> T {
    struct Close;

    impl Drop for Close {
        fn drop(&mut self) {
            BATCH.with(|batch| batch.borrow_mut().is_open = false);
        }
    }

    BATCH.with(|batch| batch.borrow_mut().is_open = true);
    let _close = Close;
    work()
}

/// Whether this thread holds any waker.
pub fn are_held() -> bool {
    BATCH.with(|batch| !batch.borrow().wakers.is_empty())
}

/// Wakes the tasks that this thread holds.
pub fn flush() {
    let take = |batch: &RefCell<Batch>| {
        let mut batch = batch.borrow_mut();
        batch.since = None;
        std::mem::take(&mut batch.wakers)
    };
    BATCH.try_with(take).into_iter().flatten().for_each(wake_now);
}

/// Flushes if at least `enough` wakers are held, or if they have been held for long.
pub fn flush_if_due(enough: usize) {
    let is_due = BATCH.with(|batch| {
        let mut batch = batch.borrow_mut();
        let held = batch.wakers.len();
        held > 0
            && (held >= enough
                || batch.since.get_or_insert_with(Instant::now).elapsed() > LONGEST_HOLD)
    });
    if is_due {
        flush();
    }
}
