//! The two ways to offer load. Each loop ends when its last call has finished.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::FutureExt;
use futures::executor::block_on;
use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use tokio::task::{JoinSet, coop};
use tokio_util::sync::CancellationToken;

use super::CallFn;
use super::report::Tally;
use crate::error::{Error, Result, error};

/// Bounds the generator's own memory. Calls beyond the limit start late, and are timed as late.
const MAX_OUTSTANDING: u32 = 1 << 17;
/// How soon a sleeping generator notices that it has been stopped.
const LONGEST_SLEEP: Duration = Duration::from_millis(50);

async fn call(caller: &CallFn) -> Result<()> {
    let outcome = AssertUnwindSafe(async { caller().await }).catch_unwind().await;
    outcome.unwrap_or_else(|payload| Err(Error::from_panic(&*payload)))
}

pub async fn closed(callers: usize, length: Duration, caller: &CallFn, tally: &Arc<Tally>) {
    let until = Instant::now() + length;
    let task = |index| {
        let (caller, tally) = (caller.clone(), tally.clone());
        async move {
            let mut start = Instant::now();
            loop {
                let outcome = call(&caller).await;
                let end = Instant::now();
                tally.record(index, outcome.map(|()| end - start));
                if end >= until {
                    return;
                }
                start = end;
                // A call that never waits would keep the other callers from running.
                coop::consume_budget().await;
            }
        }
    };
    JoinSet::from_iter((0..callers).map(task)).join_all().await;
}

pub async fn open(rate: f64, length: Duration, caller: &CallFn, tally: &Arc<Tally>) {
    let (caller, tally, tokio) = (caller.clone(), tally.clone(), Handle::current());
    let (permits, stop) =
        (Arc::new(Semaphore::new(MAX_OUTSTANDING as usize)), CancellationToken::new());
    let (outstanding, _stop_on_drop) = (permits.clone(), stop.clone().drop_guard());
    // The pacing has a thread of its own, because tokio's timers round up to whole milliseconds.
    let pace = move || {
        let (start, count) = (Instant::now(), (length.as_secs_f64() * rate - 1e-6).ceil().max(1.0));
        let too_late = start + 2 * length + Duration::from_secs(1);
        for index in 0..count as u64 {
            let due = start + Duration::from_secs_f64(index as f64 / rate);
            while let Some(wait) = due.checked_duration_since(Instant::now())
                && !stop.is_cancelled()
            {
                std::thread::sleep(wait.min(LONGEST_SLEEP));
            }
            let permit = block_on(stop.run_until_cancelled(permits.clone().acquire_owned()));
            let Some(Ok(permit)) = permit.filter(|_| Instant::now() < too_late) else {
                let behind = error!(Aborted, "the load generator could not keep up with its rate");
                return tally.record_failures(count as u64 - index, behind);
            };
            let (caller, tally) = (caller.clone(), tally.clone());
            tokio.spawn(async move {
                let outcome = call(&caller).await;
                tally.record(index as usize, outcome.map(|()| due.elapsed()));
                drop(permit);
            });
        }
    };
    // The thread does not panic, and nothing closes the semaphore.
    let _ = tokio::task::spawn_blocking(pace).await;
    let _ = outstanding.acquire_many(MAX_OUTSTANDING).await;
}
