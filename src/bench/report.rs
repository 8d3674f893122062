//! Counting calls and their latencies.

use std::fmt;
use std::time::Duration;

use hdrhistogram::Histogram;
use parking_lot::Mutex;

use crate::error::{Code, Error, Result};

/// The tally is sharded, so that callers seldom wait for one another to record.
const SHARDS: usize = 8;

#[derive(Clone)]
struct Outcomes {
    /// The latencies of the successful calls, in nanoseconds.
    latencies: Histogram<u64>,
    /// For each code, one example and the number of errors.
    failures: Vec<(Error, u64)>,
}

impl Default for Outcomes {
    fn default() -> Self {
        let latencies = Histogram::new(3).expect("three digits is a valid precision");
        Self { latencies, failures: Vec::new() }
    }
}

impl Outcomes {
    fn add_failures(&mut self, count: u64, error: Error) {
        match self.failures.iter_mut().find(|(known, _)| known.code() == error.code()) {
            Some((_, total)) => *total += count,
            None => self.failures.push((error, count)),
        }
    }

    fn errors(&self) -> u64 {
        self.failures.iter().map(|(_, count)| count).sum()
    }
}

#[derive(Default)]
pub struct Tally([Mutex<Outcomes>; SHARDS]);

impl Tally {
    pub fn record(&self, shard: usize, outcome: Result<Duration>) {
        let mut outcomes = self.0[shard % SHARDS].lock();
        match outcome {
            Ok(latency) => outcomes.latencies += latency.as_nanos() as u64,
            Err(error) => outcomes.add_failures(1, error),
        }
    }

    pub fn record_failures(&self, count: u64, error: Error) {
        self.0[0].lock().add_failures(count, error);
    }

    /// Returns the numbers of successes and failures so far.
    pub fn counts(&self) -> (u64, u64) {
        self.0.iter().map(Mutex::lock).fold((0, 0), |(calls, errors), outcomes| {
            (calls + outcomes.latencies.len(), errors + outcomes.errors())
        })
    }

    pub fn report(&self, rate: Option<f64>, elapsed: Duration) -> Report {
        let mut all = Outcomes::default();
        for Outcomes { latencies, failures } in self.0.iter().map(|shard| shard.lock().clone()) {
            all.latencies += latencies;
            failures.into_iter().for_each(|(error, count)| all.add_failures(count, error));
        }
        all.failures.sort_by_key(|(error, _)| error.code() as u8);
        Report { outcomes: all, rate, elapsed }
    }
}

/// How far a load has come.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Progress {
    /// The calls offered each second, in an open loop.
    pub rate: Option<f64>,
    /// Whether this is the warm-up. The counts start again after the warm-up.
    pub is_warm_up: bool,
    /// The time so far.
    pub elapsed: Duration,
    /// How long calls are started for.
    pub length: Duration,
    /// The number of calls that have succeeded.
    pub calls: u64,
    /// The number of calls that have failed.
    pub errors: u64,
}

/// The outcome of one load.
#[derive(Clone)]
pub struct Report {
    outcomes: Outcomes,
    rate: Option<f64>,
    elapsed: Duration,
}

impl Report {
    /// The calls offered each second, in an open loop.
    pub fn rate(&self) -> Option<f64> {
        self.rate
    }

    /// The time from the start of the first call to the end of the last, which is at least the
    /// length that was asked for.
    pub fn elapsed(&self) -> Duration {
        self.elapsed
    }

    /// The number of calls that succeeded.
    pub fn calls(&self) -> u64 {
        self.outcomes.latencies.len()
    }

    /// The throughput, counting only successful calls.
    pub fn calls_per_second(&self) -> f64 {
        self.calls() as f64 / self.elapsed.as_secs_f64()
    }

    /// The number of calls that failed. A panic counts as [`Code::Internal`].
    pub fn errors(&self) -> u64 {
        self.outcomes.errors()
    }

    /// For each [`Code`] that occurred, one of the errors and their number.
    pub fn failures(&self) -> impl Iterator<Item = (&Error, u64)> {
        self.outcomes.failures.iter().map(|(error, count)| (error, *count))
    }

    /// The latency that this fraction of the successful calls did not exceed, to three digits: 0.5
    /// gives the median, and 1.0 the longest. The result is zero if no call succeeded.
    pub fn latency(&self, quantile: f64) -> Duration {
        Duration::from_nanos(self.outcomes.latencies.value_at_quantile(quantile))
    }

    pub(super) fn calls_within(&self, limit: Duration) -> u64 {
        let latencies = &self.outcomes.latencies;
        latencies.count_between(0, limit.as_nanos().min(latencies.max().into()) as u64)
    }
}

/// The rates, failures and main latencies, on one line.
impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(rate) = self.rate {
            write!(f, "offered {rate:.1}/s: ")?;
        }
        let [p50, p99, max] = [0.5, 0.99, 1.0].map(|quantile| self.latency(quantile));
        write!(f, "{:.1} calls/s, {} failed, ", self.calls_per_second(), self.errors())?;
        write!(f, "p50 {p50:.2?}, p99 {p99:.2?}, max {max:.2?}")
    }
}

impl fmt::Debug for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let errors: Vec<(Code, u64)> = self.failures().map(|(it, n)| (it.code(), n)).collect();
        f.debug_struct("Report")
            .field("rate", &self.rate)
            .field("calls", &self.calls())
            .field("errors", &errors)
            .field("p50", &self.latency(0.5))
            .field("p99", &self.latency(0.99))
            .finish_non_exhaustive()
    }
}
