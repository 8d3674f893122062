//! The search for the highest rate that meets a latency target.

use std::fmt;
use std::time::Duration;

use super::{Benchmark, CallFn, OfferedLoad, Report, plot};
use crate::error::Result;

/// The number of callers in the closed loop that sets the scale of the rates.
const CALLERS: usize = 64;
const BISECTIONS: usize = 3;
/// The rates to try, as fractions of the closed loop's throughput. Batches or workers can take more
/// than the closed loop offers.
const STEPS: [f64; 12] = [0.1, 0.25, 0.4, 0.55, 0.7, 0.85, 1.0, 1.25, 2.0, 4.0, 8.0, 16.0];

/// The results of open loops at several rates.
#[derive(Clone, Debug)]
pub struct Sweep {
    target: Duration,
    /// The reports, with the lowest rate first.
    reports: Vec<Report>,
    best: Option<Report>,
}

fn meets(target: Duration, report: &Report) -> bool {
    let is_on_time = 100 * report.calls_within(target) >= 99 * (report.calls() + report.errors());
    // A short run can end before a growing backlog has reached the target.
    let working = report.elapsed().saturating_sub(report.latency(0.1)).as_secs_f64();
    is_on_time && report.calls() as f64 >= 0.97 * report.rate().unwrap_or(0.0) * working
}

/// Tries rates until one misses, then narrows the gap. Returns the highest rate below the lowest
/// miss.
async fn search<F: Future<Output = Result<bool>>>(
    scale: f64,
    mut is_met: impl FnMut(f64) -> F,
) -> Result<Option<f64>> {
    let (mut low, mut high) = (None, None);
    for rate in STEPS.map(|step| step * scale) {
        if !is_met(rate).await? {
            high = Some(rate);
            break;
        }
        low = Some(rate);
    }
    for _ in 0..BISECTIONS {
        let Some(missed) = high else { break };
        let rate = low.unwrap_or(0.0).midpoint(missed);
        *(if is_met(rate).await? { &mut low } else { &mut high }) = Some(rate);
    }
    Ok(low)
}

impl Sweep {
    pub(super) async fn measure(
        benchmark: &Benchmark,
        target: Duration,
        caller: &CallFn,
    ) -> Result<Self> {
        let closed = benchmark.measure(OfferedLoad::Callers(CALLERS), caller).await?;
        if let Some((error, _)) = closed.failures().next().filter(|_| closed.calls() == 0) {
            return Err(error.clone().within("no call succeeded"));
        }
        let reports = parking_lot::Mutex::new(Vec::new());
        let measure = async |rate| {
            let report = benchmark.measure(OfferedLoad::Rate(rate), caller).await?;
            let is_met = meets(target, &report);
            reports.lock().push(report);
            Ok(is_met)
        };
        let best = search(closed.calls_per_second().max(1.0), &measure).await?;
        let mut reports = reports.into_inner();
        reports.sort_by(|a, b| a.rate().partial_cmp(&b.rate()).expect("rates are numbers"));
        let best = reports.iter().find(|report| report.rate() == best).cloned();
        Ok(Self { target, reports, best })
    }

    /// The report of the highest rate that met the target, if any did.
    pub fn best(&self) -> Option<&Report> {
        self.best.as_ref()
    }

    /// Every rate that was tried, the lowest first.
    pub fn reports(&self) -> &[Report] {
        &self.reports
    }

    /// A plot of the median and the 99th percentile against the rate.
    pub fn to_svg(&self, title: &str) -> String {
        plot::render(title, &self.reports, self.target, self.best().and_then(Report::rate))
    }
}

/// A line for each rate, and one for the highest that met the target.
impl fmt::Display for Sweep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.reports.iter().try_for_each(|report| writeln!(f, "{report}"))?;
        match self.best().and_then(Report::rate) {
            Some(rate) => write!(f, "{rate:.1} calls/s with 99% within {:?}", self.target),
            None => write!(f, "no rate had 99% within {:?}", self.target),
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::executor::block_on;

    use super::super::Tally;
    use super::*;
    use crate::error::error;

    #[test]
    fn the_search_ends_just_below_the_limit() {
        for limit in [2.0, 30.0, 93.0, 110.0, 700.0] {
            let found = block_on(search(100.0, |rate| async move { Ok(rate <= limit) }));
            let found = found.unwrap().unwrap();
            assert!(found <= limit && limit - found <= 2f64.max(limit / 8.0), "{found} of {limit}");
        }
        assert_eq!(block_on(search(100.0, |_| async { Ok(false) })).unwrap(), None);
    }

    #[test]
    fn failures_and_a_growing_backlog_miss_the_target() {
        let ms = Duration::from_millis;
        let is_met = |slow: u64, failed: u64, elapsed| {
            let tally = Tally::default();
            for call in 0..1000 - failed {
                tally.record(call as usize, Ok(ms(if call < slow { 11 } else { 9 })));
            }
            tally.record_failures(failed, error!(ResourceExhausted, "shed"));
            meets(ms(10), &tally.report(Some(1000.0), ms(elapsed)))
        };
        assert!(is_met(5, 5, 1000));
        assert!(!is_met(11, 0, 1000) && !is_met(0, 11, 1000) && !is_met(0, 0, 1100));
    }
}
