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
use super::clock::Clock;
use super::report::Tally;
use crate::error::{Error, Result, error};

/// Bounds the generator's own memory. Calls beyond the limit start late, and are timed as late.
const MAX_OUTSTANDING: u32 = 1 << 17;
/// How soon a sleeping generator notices that it has been stopped.
const LONGEST_SLEEP: Duration = Duration::from_millis(50);
/// How long a simulated caller waits after a call that took no time, such as one that was refused.
const VIRTUAL_PAUSE: Duration = Duration::from_micros(10);

async fn call(caller: &CallFn) -> Result<()> {
    let outcome = AssertUnwindSafe(async { caller().await }).catch_unwind().await;
    outcome.unwrap_or_else(|payload| Err(Error::from_panic(&*payload)))
}

pub async fn closed(
    callers: usize,
    length: Duration,
    caller: &CallFn,
    tally: &Arc<Tally>,
    clock: &Clock,
) {
    let until = clock.now() + length;
    let task = |index| {
        let (caller, tally, clock) = (caller.clone(), tally.clone(), clock.clone());
        async move {
            let mut start = clock.now();
            loop {
                let outcome = call(&caller).await;
                let end = clock.now();
                tally.record(index, outcome.map(|()| end - start));
                if end >= until {
                    return;
                }
                start = match &clock.0 {
                    // Virtual time moves only while every task waits.
                    Some(simulator) if end == start => {
                        simulator.sleep_until(end + VIRTUAL_PAUSE).await;
                        clock.now()
                    }
                    _ => end,
                };
                // A call that never waits would keep the other callers from running.
                coop::consume_budget().await;
            }
        }
    };
    JoinSet::from_iter((0..callers).map(task)).join_all().await;
}

pub async fn open(rate: f64, length: Duration, caller: &CallFn, tally: &Arc<Tally>, clock: &Clock) {
    let (caller, tally, tokio, clock) =
        (caller.clone(), tally.clone(), Handle::current(), clock.clone());
    let (permits, stop) =
        (Arc::new(Semaphore::new(MAX_OUTSTANDING as usize)), CancellationToken::new());
    let (outstanding, _stop_on_drop) = (permits.clone(), stop.clone().drop_guard());
    let is_simulated = clock.0.is_some();
    let pace = async move {
        let (start, count) = (clock.now(), (length.as_secs_f64() * rate - 1e-6).ceil().max(1.0));
        let too_late = start + 2 * length + Duration::from_secs(1);
        for index in 0..count as u64 {
            let due = start + Duration::from_secs_f64(index as f64 / rate);
            match &clock.0 {
                Some(simulator) => simulator.sleep_until(due).await,
                None => sleep_until(due, &stop),
            }
            let permit = stop.run_until_cancelled(permits.clone().acquire_owned()).await;
            let Some(Ok(permit)) = permit.filter(|_| clock.now() < too_late) else {
                let behind = error!(Aborted, "the load generator could not keep up with its rate");
                return tally.record_failures(count as u64 - index, behind);
            };
            let (caller, tally, clock) = (caller.clone(), tally.clone(), clock.clone());
            tokio.spawn(async move {
                let outcome = call(&caller).await;
                tally.record(index as usize, outcome.map(|()| clock.now() - due));
                drop(permit);
            });
        }
    };
    if is_simulated {
        pace.await;
    } else {
        // Real pacing has a thread of its own, because tokio's timers round up to whole milliseconds.
        // The thread does not panic.
        let _ = tokio::task::spawn_blocking(|| block_on(pace)).await;
    }
    // Nothing closes the semaphore.
    let _ = outstanding.acquire_many(MAX_OUTSTANDING).await;
}

/// Blocks the thread.
fn sleep_until(due: Instant, stop: &CancellationToken) {
    while let Some(wait) = due.checked_duration_since(Instant::now())
        && !stop.is_cancelled()
    {
        std::thread::sleep(wait.min(LONGEST_SLEEP));
    }
}
