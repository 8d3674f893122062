//! `tensorcast bench`: calls from tokio tasks through the public API, as a service would make them.

use std::num::NonZero;
use std::sync::Arc;
use std::time::{Duration, Instant};

use clap::Args;
use hdrhistogram::Histogram;
use serde_json::json;
use tensorcast::{Code, Error, Result};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use crate::options::{CallOptions, Request, RuntimeOptions};
use crate::trace::Profile;

#[derive(Args)]
pub struct Bench {
    #[command(flatten)]
    call: CallOptions,
    /// How long to measure, after a warm-up of a quarter of that
    #[arg(long, value_name = "S", default_value = "3", value_parser = positive)]
    seconds: f64,
    /// Closed loop: this many tasks each make one call after another
    #[arg(long, value_name = "N", default_value = "1")]
    concurrency: NonZero<u16>,
    /// Open loop: start this many calls a second, and time each from when it was due
    #[arg(long, value_name = "R", conflicts_with = "concurrency", value_parser = positive)]
    rate: Option<f64>,
    /// Then time each op, in single calls for a third as long again
    #[arg(long)]
    profile: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    runtime: RuntimeOptions,
}

fn positive(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|number| (1e-3..=1e7).contains(number))
        .ok_or("expected a number from 0.001 to 10000000")
}

struct Tally {
    /// Of the successful calls, in nanoseconds.
    latencies: Histogram<u64>,
    errors: u64,
    first_error: Option<Error>,
}

impl Tally {
    fn new() -> Self {
        Self {
            latencies: Histogram::new(3).expect("three digits is a valid precision"),
            errors: 0,
            first_error: None,
        }
    }

    fn record(&mut self, outcome: Result<Duration>) {
        match outcome {
            Ok(latency) => self.latencies += latency.as_nanos() as u64,
            Err(error) => {
                self.errors += 1;
                self.first_error.get_or_insert(error);
            }
        }
    }

    fn merge(mut self, other: Self) -> Self {
        self.latencies += other.latencies;
        Self {
            errors: self.errors + other.errors,
            first_error: self.first_error.or(other.first_error),
            ..self
        }
    }
}

impl Bench {
    pub async fn execute(self, process_start: Instant) -> Result<String> {
        let runtime = self.runtime.start().await?;
        let request = Arc::new(self.call.prepare(&runtime, self.runtime.auto_place).await?);
        // Missing a deadline is something to count. Any other failure would spoil every call.
        let first_result_ms = match request.call().await {
            Ok(_) => Some(process_start.elapsed().as_secs_f64() * 1e3),
            Err(error) if error.code() == Code::DeadlineExceeded => None,
            Err(error) => return Err(error),
        };
        let length = Duration::from_secs_f64(self.seconds);
        self.offer_load(&request, length / 4).await;
        let start = Instant::now();
        let Tally { latencies, errors, first_error } = self.offer_load(&request, length).await;
        let seconds = start.elapsed().max(length).as_secs_f64();
        if let Some(error) = first_error {
            eprintln!("{errors} calls failed, the first with {error}");
        }

        let profile = match self.profile {
            true => Some(Profile::measure(&request, length / 3).await?),
            false => None,
        };
        let calls_per_second = latencies.len() as f64 / seconds;
        let [p50, p90, p99, max] = [0.5, 0.9, 0.99, 1.0]
            .map(|quantile| latencies.value_at_quantile(quantile) as f64 / 1e3);
        if self.json {
            let mut report = json!({
                "calls": latencies.len(),
                "errors": errors,
                "seconds": seconds,
                "calls_per_second": calls_per_second,
                "p50_us": p50,
                "p90_us": p90,
                "p99_us": p99,
                "max_us": max,
                "first_result_ms": first_result_ms,
            });
            profile.inspect(|profile| report["profile"] = profile.to_json());
            return Ok(format!("{report:#}\n"));
        }
        let first = first_result_ms
            .map_or("timed out".to_owned(), |ms| format!("{ms:.0} ms after the process started"));
        Ok(format!(
            "calls         {} in {seconds:.2} s, {errors} failed\n\
             throughput    {calls_per_second:.1} calls/s\n\
             latency       p50 {p50:.1} µs, p90 {p90:.1} µs, p99 {p99:.1} µs, max {max:.1} µs\n\
             first result  {first}\n{}",
            latencies.len(),
            profile.map(|profile| profile.to_text()).unwrap_or_default(),
        ))
    }

    async fn offer_load(&self, request: &Arc<Request>, length: Duration) -> Tally {
        if let Some(rate) = self.rate {
            return open_loop(request.clone(), length, rate).await;
        }
        let until = Instant::now() + length;
        let callers: JoinSet<_> =
            (0..self.concurrency.get()).map(|_| closed_loop(request.clone(), until)).collect();
        callers.join_all().await.into_iter().fold(Tally::new(), Tally::merge)
    }
}

async fn closed_loop(request: Arc<Request>, until: Instant) -> Tally {
    let (mut tally, mut start) = (Tally::new(), Instant::now());
    loop {
        let outcome = request.call().await;
        let end = Instant::now();
        tally.record(outcome.map(|_| end - start));
        if end >= until {
            return tally;
        }
        start = end;
    }
}

async fn open_loop(request: Arc<Request>, length: Duration, rate: f64) -> Tally {
    let (outcomes, mut finished) = mpsc::unbounded_channel();
    // On a thread of its own, because tokio's timers round up to whole milliseconds.
    tokio::task::spawn_blocking(move || {
        let start = Instant::now();
        let schedule = (0u64..)
            .map(|call| Duration::from_secs_f64(call as f64 / rate))
            .take_while(|offset| *offset < length);
        for due in schedule.map(|offset| start + offset) {
            std::thread::sleep(due.saturating_duration_since(Instant::now()));
            let outcomes = outcomes.clone();
            request
                .call()
                .on_done(move |result| drop(outcomes.send(result.map(|_| due.elapsed()))));
        }
    });
    let mut tally = Tally::new();
    while let Some(outcome) = finished.recv().await {
        tally.record(outcome);
    }
    tally
}
