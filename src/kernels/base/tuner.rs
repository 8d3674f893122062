//! Finds by trial whether a short loop that is run again and again is quicker on one thread.
//!
//! That depends on whether its data fit one core's cache, and on how far apart the cores are, which in a
//! virtual machine changes from moment to moment.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Instant;

/// Each way is tried this many times in a row, so that the caches adapt to it.
const TRIAL: u32 = 6;
/// The runs from one trial to the next.
const PERIOD: u32 = 1024;

/// Runs that overlap may lose a count or a time, which only delays a decision.
#[derive(Default)]
#[repr(align(64))]
pub struct Tuner {
    runs: AtomicU32,
    /// The shortest times of the latest trial in nanoseconds, shared and alone.
    times: [AtomicU32; 2],
}

impl Tuner {
    /// Calls `run` with whether to keep the loop to this thread.
    pub(super) fn run<T>(&self, run: impl FnOnce(bool) -> T) -> T {
        let number = self.runs.load(Relaxed);
        self.runs.store((number + 1) % PERIOD, Relaxed);
        let Some(best) = self.times.get((number / TRIAL) as usize) else {
            // A shared loop also leaves its results in other caches, which its own time does not show.
            let [shared, alone] = self.times.each_ref().map(|time| time.load(Relaxed));
            return run(alone / 8 * 7 < shared);
        };
        let start = Instant::now();
        let outcome = run(number >= TRIAL);
        let time = u32::try_from(start.elapsed().as_nanos()).unwrap_or(u32::MAX);
        let earlier = if number.is_multiple_of(TRIAL) { u32::MAX } else { best.load(Relaxed) };
        best.store(earlier.min(time), Relaxed);
        outcome
    }
}
