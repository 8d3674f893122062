//! Trials under load, each of which checks every result and fails if a promise is broken.
//!
//! ```sh
//! cargo bench --bench serving                       # the first three
//! cargo bench --bench serving -- batching [CASE]    # a folder that make_cases.py wrote
//! cargo bench --bench serving -- swaps
//! cargo bench --bench serving -- failures
//! cargo bench --bench serving -- soak [SECONDS]     # 600 by default
//! ```

mod batching;
mod changes;
mod mlp;
mod soak;

use std::alloc::System;
use std::fmt;

use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};
use tensorcast::Runtime;
use tensorcast::bench::Report;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

/// In MiB.
#[derive(Clone, Copy)]
struct Memory {
    devices: f64,
    heap: f64,
    /// Zero where there is no `/proc`.
    resident: f64,
}

impl Memory {
    fn of(runtime: &Runtime) -> Self {
        let (stats, mib) = (ALLOCATOR.stats(), |bytes: u64| bytes as f64 / f64::from(1 << 20));
        let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
        let resident = status.lines().find_map(|line| line.strip_prefix("VmRSS:"));
        let resident = resident.and_then(|it| it.split_whitespace().next()?.parse::<u64>().ok());
        Self {
            devices: mib(runtime.devices().list().iter().map(|it| it.memory().used()).sum()),
            heap: mib(stats.bytes_allocated.saturating_sub(stats.bytes_deallocated) as u64),
            resident: mib(resident.unwrap_or(0) << 10),
        }
    }
}

impl fmt::Display for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { devices, heap, resident } = self;
        write!(f, "devices {devices:.2} MiB, heap {heap:.2} MiB, resident {resident:.1} MiB")
    }
}

/// Fails if any call did.
fn show(name: &str, report: &Report) -> Result {
    let [p50, p99, max] = [0.5, 0.99, 1.0].map(|quantile| report.latency(quantile));
    let (calls, rate, errors) = (report.calls(), report.calls_per_second(), report.errors());
    println!(
        "{name}: {calls} calls, {errors} failed, {rate:.0}/s, p50 {p50:.2?}, p99 {p99:.2?}, max {max:.2?}"
    );
    report.failures().next().map_or(Ok(()), |(error, _)| Err(error.clone().into()))
}

#[tokio::main]
async fn main() -> Result {
    let arguments = Vec::from_iter(std::env::args().skip(1).filter(|it| it != "--bench"));
    match Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        [] => {
            batching::of_mlp().await?;
            changes::swaps().await?;
            changes::failures().await
        }
        ["batching"] => batching::of_mlp().await,
        ["batching", case] => batching::of_case(case.as_ref()).await,
        ["swaps"] => changes::swaps().await,
        ["failures"] => changes::failures().await,
        ["soak"] => soak::run(600).await,
        ["soak", seconds] => soak::run(seconds.parse()?).await,
        _ => Err("expected batching [CASE], swaps, failures or soak [SECONDS]".into()),
    }
}
