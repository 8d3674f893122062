//! The load generator behind `tensorcast bench`, for benchmarks of your own.
//!
//! A benchmark calls an async function of yours from tokio tasks, so it can measure your handler as
//! well as a model. Failures are counted by [`Code`](crate::Code), so turn any other error into an
//! [`Error`](crate::Error::new). The module needs a tokio runtime with timers, and the cargo
//! feature `bench`. In a simulation of the test kit, it measures virtual time.
//!
//! ```
//! use std::time::Duration;
//! use tensorcast::bench::Benchmark;
//!
//! # #[tokio::main]
//! # async fn main() -> tensorcast::Result<()> {
//! let runtime = tensorcast::Runtime::builder().start().await?;
//! let classify = runtime.load("examples/digits/model").await?.default_signature()?;
//! let inputs = classify.made_up_inputs(1)?;
//!
//! let benchmark = Benchmark::lasting(Duration::from_millis(100));
//! let call = move || classify.call(inputs.clone());
//! println!("{}", benchmark.closed_loop(8, call.clone()).await?);
//! let report = benchmark.open_loop(500.0, call).await?;
//! assert_eq!(report.calls(), 50);
//! println!("99% took at most {:?}", report.latency(0.99));
//! # Ok(())
//! # }
//! ```

mod clock;
mod loops;
mod plot;
mod report;
mod sweep;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use clock::Clock;
use futures::FutureExt;
use futures::future::{BoxFuture, Either, select};
use report::Tally;
pub use report::{Progress, Report};
pub use sweep::Sweep;

use crate::error::{Result, ensure};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(500);
const LONGEST: Duration = Duration::from_hours(24 * 365);

/// Makes one call.
type CallFn = Arc<dyn Fn() -> BoxFuture<'static, Result<()>> + Send + Sync>;
type Observer = dyn Fn(&Progress) + Send + Sync;

fn caller<F, T>(call: impl Fn() -> F + Send + Sync + 'static) -> CallFn
where
    F: Future<Output = Result<T>> + Send + 'static,
{
    Arc::new(move || call().map(|outcome| outcome.map(drop)).boxed())
}

#[derive(Clone, Copy)]
enum OfferedLoad {
    Callers(usize),
    Rate(f64),
}

/// A benchmark's settings, chiefly how long it measures for. Dropping a measurement's future stops
/// its load.
#[derive(Clone)]
#[must_use]
pub struct Benchmark {
    length: Duration,
    warm_up: Duration,
    observer: Option<Arc<Observer>>,
}

impl Benchmark {
    /// Offers each load for this long, after a warm-up of a quarter of the length.
    pub fn lasting(length: Duration) -> Self {
        Self { length, warm_up: length / 4, observer: None }
    }

    /// Sets how long each load is offered before it is measured.
    pub fn warm_up(self, warm_up: Duration) -> Self {
        Self { warm_up, ..self }
    }

    /// Calls `observe` twice a second.
    pub fn on_progress(self, observe: impl Fn(&Progress) + Send + Sync + 'static) -> Self {
        Self { observer: Some(Arc::new(observe)), ..self }
    }

    /// Runs `callers` tasks, each of which makes one call after another. A closed loop finds the
    /// throughput, but it hides stalls, since no call starts during a stall.
    pub async fn closed_loop<F, T>(
        &self,
        callers: usize,
        call: impl Fn() -> F + Send + Sync + 'static,
    ) -> Result<Report>
    where
        F: Future<Output = Result<T>> + Send + 'static,
    {
        self.measure(OfferedLoad::Callers(callers), &caller(call)).await
    }

    /// Starts `rate` calls a second, evenly spaced, whether or not earlier calls have finished.
    /// Each call is timed from when it was due, so a stall anywhere shows in the latencies.
    ///
    /// If the generator itself falls so far behind that a call has not started after twice the
    /// length and a second, that call counts as failed.
    pub async fn open_loop<F, T>(
        &self,
        rate: f64,
        call: impl Fn() -> F + Send + Sync + 'static,
    ) -> Result<Report>
    where
        F: Future<Output = Result<T>> + Send + 'static,
    {
        self.measure(OfferedLoad::Rate(rate), &caller(call)).await
    }

    /// Finds the highest rate that is kept up with while 99% of all calls succeed within `target`.
    /// The search takes a closed loop and about ten open loops.
    pub async fn sweep<F, T>(
        &self,
        target: Duration,
        call: impl Fn() -> F + Send + Sync + 'static,
    ) -> Result<Sweep>
    where
        F: Future<Output = Result<T>> + Send + 'static,
    {
        Sweep::measure(self, target, &caller(call)).await
    }

    async fn measure(&self, offered: OfferedLoad, caller: &CallFn) -> Result<Report> {
        match offered {
            OfferedLoad::Callers(count) => {
                ensure!(
                    (1..=1 << 20).contains(&count),
                    "there must be 1 to 2^20 callers, not {count}"
                )
            }
            OfferedLoad::Rate(rate) => {
                ensure!((1e-3..=1e9).contains(&rate), "the rate must be 0.001 to 1e9, not {rate}")
            }
        }
        let is_valid = !self.length.is_zero() && self.length.max(self.warm_up) <= LONGEST;
        ensure!(is_valid, "a benchmark must last for more than no time, and at most a year");
        ensure!(
            tokio::runtime::Handle::try_current().is_ok(),
            FailedPrecondition,
            "a benchmark must be awaited inside a tokio runtime"
        );
        if !self.warm_up.is_zero() {
            self.phase(offered, caller, true).await;
        }
        Ok(self.phase(offered, caller, false).await)
    }

    async fn phase(&self, offered: OfferedLoad, caller: &CallFn, is_warm_up: bool) -> Report {
        let length = if is_warm_up { self.warm_up } else { self.length };
        let (tally, clock) = (Arc::new(Tally::default()), Clock::of_this_thread());
        let start = clock.now();
        let elapsed = || clock.now() - start;
        let (rate, mut load) = match offered {
            OfferedLoad::Callers(count) => {
                (None, loops::closed(count, length, caller, &tally, &clock).boxed())
            }
            OfferedLoad::Rate(rate) => {
                (Some(rate), loops::open(rate, length, caller, &tally, &clock).boxed())
            }
        };
        let Some(observe) = &self.observer else {
            load.await;
            return tally.report(rate, elapsed().max(length));
        };
        while let Either::Right(_) =
            select(&mut load, Box::pin(tokio::time::sleep(PROGRESS_INTERVAL))).await
        {
            let (calls, errors) = tally.counts();
            observe(&Progress { rate, is_warm_up, elapsed: elapsed(), length, calls, errors });
        }
        tally.report(rate, elapsed().max(length))
    }
}

impl fmt::Debug for Benchmark {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Benchmark").field("length", &self.length).finish_non_exhaustive()
    }
}
