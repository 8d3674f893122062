//! Measures how quickly a full device frees permits, which tells how long its queue will take.

use std::time::{Duration, Instant};

/// The mean is over about this many of the latest waits.
const WINDOW: u32 = 32;
/// Nothing is predicted until this many waits have been measured.
const MIN_SAMPLES: u32 = 4;

#[derive(Default)]
pub struct WaitEstimator {
    full_since: Option<Instant>,
    /// The mean time from the last permit being taken to one being given back.
    mean_wait: Duration,
    waits: u32,
}

impl WaitEstimator {
    pub fn filled(&mut self, now: Instant) {
        self.full_since.get_or_insert(now);
    }

    pub fn freed(&mut self, now: Instant) {
        if let Some(since) = self.full_since.take() {
            self.waits = WINDOW.min(self.waits + 1);
            self.mean_wait = (self.mean_wait * (self.waits - 1) + (now - since)) / self.waits;
        }
    }

    /// How long it takes for that many permits to come free, if that is known.
    pub fn time_for(&self, permits: usize) -> Option<Duration> {
        let permits = u32::try_from(permits).unwrap_or(u32::MAX);
        (self.waits >= MIN_SAMPLES).then(|| self.mean_wait.saturating_mul(permits))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_time_spent_full_counts() {
        let (mut wait_estimator, start, second) =
            (WaitEstimator::default(), Instant::now(), Duration::from_secs(1));
        for (round, wait) in [1, 3, 1, 3].into_iter().enumerate() {
            assert_eq!(wait_estimator.time_for(10), None);
            wait_estimator.filled(start + second * 100 * round as u32);
            wait_estimator.freed(start + second * (100 * round as u32 + wait));
        }
        assert_eq!(wait_estimator.time_for(10).map(|time| time.as_secs_f32().round()), Some(20.0));
    }
}
