//! `tensorcast bench`: calls from tokio tasks through the public API, as a service would make them.

use std::io::{self, IsTerminal};
use std::num::NonZero;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use clap::Args;
use futures::TryFutureExt;
use serde_json::json;
use tensorcast::bench::{Benchmark, Progress};
use tensorcast::{Batching, Code, Error, Result};

use crate::choice::{CallOptions, Request};
use crate::device_usage::{DeviceUsage, report_changes};
use crate::options::RuntimeOptions;
use crate::trace::Profile;
use crate::{files, report};

#[derive(Args)]
pub struct Bench {
    #[command(flatten)]
    call: CallOptions,
    /// Without --inputs, make up inputs with this many rows
    #[arg(long, value_name = "N", default_value = "1", conflicts_with = "inputs")]
    rows: NonZero<usize>,
    /// How long to measure, after a warm-up of a quarter of the time
    #[arg(long, value_name = "S", default_value = "3", value_parser = seconds)]
    seconds: f64,
    /// Closed loop: this many tasks each make one call after another
    #[arg(long, value_name = "N", default_value = "1", group = "load")]
    concurrency: NonZero<u16>,
    /// Open loop: start this many calls a second, and time each from when it was due
    #[arg(long, value_name = "R", group = "load", value_parser = positive)]
    rate: Option<f64>,
    /// Find the highest rate at which 99% of calls succeed within this time, such as 10ms
    #[arg(long, value_name = "TIME", group = "load", value_parser = humantime::parse_duration)]
    sweep: Option<Duration>,
    /// Write the sweep's latency against rate as SVG
    #[arg(long, value_name = "FILE", requires = "sweep", conflicts_with_all = ["rate", "concurrency"])]
    plot: Option<PathBuf>,
    /// Join concurrent calls into batches of up to this many rows
    #[arg(long, value_name = "N")]
    batch: Option<NonZero<usize>>,
    /// How long a call waits for its batch to fill while the device is busy [default: 2ms]
    #[arg(long, value_name = "TIME", requires = "batch", value_parser = humantime::parse_duration)]
    batch_delay: Option<Duration>,
    /// Batch a function that cannot be proved to treat each row by itself
    #[arg(long, requires = "batch")]
    assume_independent_rows: bool,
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

/// Parses a bare number, or a time with its unit as the other flags take.
fn seconds(text: &str) -> Result<f64, &'static str> {
    let with_unit = humantime::parse_duration(text).map(|time| time.as_secs_f64().to_string());
    positive(with_unit.as_deref().unwrap_or(text))
}

/// Returns to the start of the line, and clears it.
const ERASE: &str = "\r\x1b[K";

fn show(progress: &Progress) {
    let Progress { rate, is_warm_up, elapsed, length, calls, errors, .. } = progress;
    let stage = if *is_warm_up { "warming up" } else { "measuring" };
    let rate = rate.map(|rate| format!(" at {rate:.0}/s")).unwrap_or_default();
    let [elapsed, length] = [elapsed, length].map(Duration::as_secs_f64);
    eprint!("{ERASE}{stage}{rate}: {elapsed:.1} of {length:.1} s, {calls} calls, {errors} failed");
}

impl Bench {
    pub async fn execute(self, process_start: Instant) -> Result<String> {
        let runtime = self.runtime.start().await?;
        let mut request = self.call.prepare(&runtime, self.runtime.auto_place).await?;
        let first_result_ms = self.first_call(&mut request).await?.map(|end| end - process_start);
        let first_result_ms = first_result_ms.map(|time| time.as_secs_f64() * 1e3);
        if let Some(rows) = self.batch {
            let mut batching = Batching::up_to(rows.get());
            batching = self.batch_delay.into_iter().fold(batching, Batching::max_delay);
            if self.assume_independent_rows {
                batching = batching.assume_independent_rows();
            }
            request.function = request.function.batched(batching).await.map_err(|error| {
                let (method, flag) =
                    ("Batching::assume_independent_rows", "--assume-independent-rows");
                Error::new(error.code(), error.message().replace(method, flag))
            })?;
        }

        let (request, length) = (Arc::new(request), Duration::from_secs_f64(self.seconds));
        let erase = if io::stderr().is_terminal() { ERASE } else { "" };
        let changes = tokio::spawn(report_changes(runtime.devices().events(), erase));
        // With one device there is nothing to tell, and counting would slow the quickest calls.
        let usage = (runtime.devices().count() > 1).then(Arc::<DeviceUsage>::default);
        let measured = self.measure(request.clone(), usage.clone(), length).await;
        changes.abort();
        eprint!("{erase}");
        let (mut fields, mut text) = measured?;
        if let Some(usage) = usage {
            fields["devices"] = usage.to_json();
            text += &usage.to_text();
        }
        let profile = match self.profile {
            true => Some(Profile::measure(&request, length / 3).await?),
            false => None,
        };
        runtime.save_state().await?;
        if self.json {
            fields["first_result_ms"] = json!(first_result_ms);
            profile.inspect(|profile| fields["profile"] = profile.to_json());
            return Ok(format!("{fields:#}\n"));
        }
        let first = first_result_ms
            .map_or("timed out".to_owned(), |ms| format!("{ms:.0} ms after the process started"));
        let profile = profile.map(|profile| profile.to_text()).unwrap_or_default();
        Ok(format!("{text}first result  {first}\n{profile}"))
    }

    /// Makes one call, and returns when it succeeded. A missed deadline gives `None`, since the
    /// benchmark counts those. Any other failure would spoil every call, and so is an error.
    async fn first_call(&self, request: &mut Request) -> Result<Option<Instant>> {
        if request.inputs.is_empty() {
            request.inputs = request.function.made_up_inputs(self.rows.get())?;
            for (name, tensor) in &request.inputs {
                eprintln!("made up input {name:?}: {} {:?}", tensor.dtype(), tensor.shape());
            }
        }
        match request.call().await {
            Ok(_) => Ok(Some(Instant::now())),
            Err(error) if error.code() == Code::DeadlineExceeded => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Runs the benchmark, and returns the outcome as JSON and as text.
    async fn measure(
        &self,
        request: Arc<Request>,
        usage: Option<Arc<DeviceUsage>>,
        length: Duration,
    ) -> Result<(serde_json::Value, String)> {
        let mut benchmark = Benchmark::lasting(length);
        if io::stderr().is_terminal() {
            benchmark = benchmark.on_progress(show);
        }
        let name = request.function.info().name().to_owned();
        let call = move || {
            let usage = usage.clone();
            request.call().map_ok(move |outputs| usage.inspect(|usage| usage.count(&outputs)))
        };
        let measured = match (self.sweep, self.rate) {
            (Some(target), _) => {
                let sweep = benchmark.sweep(target, call).await?;
                if let Some(path) = &self.plot {
                    let batches = self.batch.map(|rows| format!(", in batches of up to {rows}"));
                    let title = format!("Latency of {name}{}", batches.unwrap_or_default());
                    files::write_text(path, &sweep.to_svg(&title))?;
                }
                return Ok(report::of_sweep(&sweep, target));
            }
            (_, Some(rate)) => benchmark.open_loop(rate, call).await?,
            _ => benchmark.closed_loop(self.concurrency.get().into(), call).await?,
        };
        Ok((report::to_json(&measured), report::to_text(&measured)))
    }
}
