//! Refuses a call that would miss its deadline behind the others of its function, before any work
//! is spent on it.
//!
//! By Little's law, the time that calls wait grows in step with how many are ahead. The ratio is
//! measured end to end, so it takes in every queue, every replica and other functions' work.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::done::Callback;
use super::host::Host;
use super::request::Router;
use crate::error::{Code, Result, ensure};

/// The means are over about this many of the latest calls.
const WINDOW: f64 = 32.0;
/// A predicted wait is multiplied by this margin. Without one, half of the calls at the limit would
/// be late.
const MARGIN: f64 = 1.5;
/// No wait is predicted that is more than this many times what calls have been waiting.
const MAX_EXTRAPOLATION: f64 = 4.0;

/// The estimator tracks only calls with deadlines, so that other calls pay nothing for it.
#[derive(Default)]
pub struct LatencyEstimator(Mutex<LatencyStats>);

#[derive(Default)]
struct LatencyStats {
    in_progress: usize,
    /// The seconds that a call takes with none ahead, once any has succeeded.
    alone: Option<f64>,
    /// The mean of the seconds that calls took. `ahead` is the mean number of calls that were ahead
    /// of them.
    taken: f64,
    ahead: f64,
    samples: f64,
}

impl LatencyStats {
    /// Returns the seconds of waiting and the seconds of work for a call that comes now.
    fn predict(&self) -> Option<(f64, f64)> {
        let alone = self.alone.filter(|_| self.in_progress > 0 && self.ahead > 0.0)?;
        let wait =
            (self.taken - alone) * (self.in_progress as f64 / self.ahead).min(MAX_EXTRAPOLATION);
        Some((wait, alone)).filter(|_| wait > 0.0 && self.samples >= WINDOW / 4.0)
    }

    fn learn(&mut self, ahead: usize, taken: f64, has_succeeded: bool) {
        self.samples = WINDOW.min(self.samples + 1.0);
        self.taken += (taken - self.taken) / self.samples;
        self.ahead += (ahead as f64 - self.ahead) / self.samples;
        if has_succeeded {
            let alone = self.alone.get_or_insert(taken);
            if ahead == 0 || taken < *alone {
                *alone += (taken - *alone) / 4.0;
            }
        }
    }
}

/// A call that the estimator counts as in progress.
pub struct TrackedCall {
    latency_estimator: Arc<LatencyEstimator>,
    host: Host,
    ahead: usize,
    since: Instant,
}

impl LatencyEstimator {
    pub(super) fn admit(self: &Arc<Self>, host: &Host, deadline: Instant) -> Result<TrackedCall> {
        let (since, mut stats) = (host.now(), self.0.lock());
        let (left, ahead) = (deadline.saturating_duration_since(since), stats.in_progress);
        if let Some((wait, work)) = stats.predict().filter(|_| !left.is_zero()) {
            let is_in_time = MARGIN * wait + work < left.as_secs_f64();
            ensure!(
                is_in_time,
                ResourceExhausted,
                "the call would miss its deadline: it has {left:.1?} left, and would take about {:.1?} behind {ahead} others",
                Duration::from_secs_f64(wait + work)
            );
        }
        stats.in_progress += 1;
        Ok(TrackedCall { latency_estimator: self.clone(), host: host.clone(), ahead, since })
    }

    /// How long a call takes with none ahead, as far as is known.
    pub(super) fn time_alone(&self) -> Duration {
        Duration::from_secs_f64(self.0.lock().alone.unwrap_or(0.0))
    }
}

impl TrackedCall {
    /// Wraps the call's callback, so that the estimator learns how long the call took just before
    /// it is answered.
    pub fn wrap(self, callback: Callback, router: Arc<dyn Router>) -> Callback {
        Box::new(move |result| {
            // A late call took at least this long. Other failures say nothing of the wait, and nor
            // does a device that later calls will not go to.
            let is_representative = result.as_ref().err().is_none_or(|error| {
                error.code() == Code::DeadlineExceeded && !router.avoids_a_replica()
            });
            drop(router);
            let (taken, mut stats) =
                (self.host.now() - self.since, self.latency_estimator.0.lock());
            stats.in_progress -= 1;
            if is_representative {
                stats.learn(self.ahead, taken.as_secs_f64(), result.is_ok());
            }
            drop(stats);
            callback(result);
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(samples: impl IntoIterator<Item = (usize, f64)>, in_progress: usize) -> Option<f64> {
        let mut stats = LatencyStats { in_progress, ..LatencyStats::default() };
        samples.into_iter().for_each(|(ahead, taken)| stats.learn(ahead, taken, true));
        stats.predict().map(|(wait, _)| wait.round())
    }

    #[test]
    fn the_wait_follows_the_calls_ahead_only_where_they_were_seen_to_cause_one() {
        let sequential = || (0..=20).map(|ahead| (ahead, 3.0 * (ahead + 1) as f64));
        assert_eq!(after(sequential(), 15), Some(45.0));
        assert_eq!(after(sequential(), 1000), Some(120.0));
        assert_eq!(after(sequential(), 0), None);
        let side_by_side = (0..=20).map(|ahead| (ahead, 3.0));
        assert_eq!(after(side_by_side, 1000), None);
    }
}
