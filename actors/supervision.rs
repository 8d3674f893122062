//! When the supervisor restarts a device, checks on it, and stops waiting for it.

use std::time::Duration;

/// The supervisor's limits and timeouts. Pass them to
/// [`RuntimeBuilder::supervision`](crate::RuntimeBuilder::supervision).
#[derive(Clone, Debug)]
#[must_use]
pub struct Supervision {
    pub(super) max_restarts: u32,
    pub(super) restart_window: Duration,
    first_backoff: Duration,
    longest_backoff: Duration,
    pub(super) health_interval: Duration,
    pub(super) health_timeout: Duration,
    pub(super) drain_timeout: Duration,
    pub(super) retries: u32,
}

impl Default for Supervision {
    fn default() -> Self {
        Self {
            max_restarts: 5,
            restart_window: Duration::from_secs(60),
            first_backoff: Duration::from_millis(10),
            longest_backoff: Duration::from_secs(5),
            health_interval: Duration::from_secs(1),
            health_timeout: Duration::from_secs(5),
            drain_timeout: Duration::from_secs(30),
            retries: 3,
        }
    }
}

impl Supervision {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Gives a device up rather than restart it more than `restarts` times in any `window`. A
    /// restart that its factory fails counts too. The default is 5 in a minute.
    pub fn restart_budget(self, restarts: u32, window: Duration) -> Self {
        Self { max_restarts: restarts, restart_window: window, ..self }
    }

    /// Waits `first` before a restart, and twice as long for each earlier one in the window, up to
    /// `longest`. The default is from 10 ms to 5 s.
    pub fn backoff(self, first: Duration, longest: Duration) -> Self {
        Self { first_backoff: first, longest_backoff: longest, ..self }
    }

    /// Checks each pluggable device's health every `interval`. A device that neither answers nor
    /// finishes a run within `timeout` has crashed. The default is 1 s and 5 s.
    pub fn health_checks(self, interval: Duration, timeout: Duration) -> Self {
        Self { health_interval: interval, health_timeout: timeout, ..self }
    }

    /// Fails a removal whose devices still have runs after this long. The default is 30 s.
    pub fn drain_timeout(self, timeout: Duration) -> Self {
        Self { drain_timeout: timeout, ..self }
    }

    /// Runs a pure call again at most this many times, when a device crashes under it. The limit
    /// keeps a call that causes crashes from taking down every device. The default is 3.
    pub fn retries(self, retries: u32) -> Self {
        Self { retries, ..self }
    }

    pub(super) fn backoff_after(&self, recent_restarts: usize) -> Duration {
        self.first_backoff.saturating_mul(1 << recent_restarts.min(31)).min(self.longest_backoff)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_backoff_doubles_up_to_its_limit() {
        let policy =
            Supervision::new().backoff(Duration::from_millis(10), Duration::from_millis(50));
        assert_eq!(
            [0, 1, 2, 3, 999].map(|restarts| policy.backoff_after(restarts).as_millis()),
            [10, 20, 40, 50, 50]
        );
    }
}
