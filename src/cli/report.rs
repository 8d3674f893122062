//! What `bench` prints.

use std::time::Duration;

use serde_json::{Map, Value, json};
use tensorcast::bench::{Report, Sweep};

use crate::table::{self, Table};

const QUANTILES: [(&str, f64); 5] =
    [("p50", 0.5), ("p90", 0.9), ("p99", 0.99), ("p999", 0.999), ("max", 1.0)];

fn microseconds(report: &Report, quantile: f64) -> f64 {
    report.latency(quantile).as_nanos() as f64 / 1e3
}

pub fn to_json(report: &Report) -> Value {
    let by_code = report.failures().map(|(error, count)| (error.code().to_string(), json!(count)));
    let mut fields = json!({
        "calls": report.calls(),
        "errors": report.errors(),
        "errors_by_code": Map::from_iter(by_code),
        "seconds": report.elapsed().as_secs_f64(),
        "rate": report.rate(),
        "calls_per_second": report.calls_per_second(),
    });
    for (name, quantile) in QUANTILES {
        fields[format!("{name}_us")] = json!(microseconds(report, quantile));
    }
    fields
}

pub fn to_text(report: &Report) -> String {
    let latencies = QUANTILES
        .map(|(name, quantile)| format!("{name} {}", table::time(report.latency(quantile))));
    let failures = report.failures().map(|(error, count)| {
        format!("failed        {count} like {}\n", table::printable(&error.to_string()))
    });
    format!(
        "calls         {} in {:.2} s, {} failed\n{}\
         throughput    {:.1} calls/s\n\
         latency       {}\n",
        report.calls(),
        report.elapsed().as_secs_f64(),
        report.errors(),
        String::from_iter(failures),
        report.calls_per_second(),
        latencies.join(", "),
    )
}

/// Reports a sweep. The top-level fields describe the best rate, or the lowest rate if none met the
/// target.
pub fn of_sweep(sweep: &Sweep, target: Duration) -> (Value, String) {
    let best = sweep.best().and_then(Report::rate);
    let mut fields = sweep.best().or(sweep.reports().first()).map_or(json!({}), to_json);
    fields["best_rate"] = json!(best);
    fields["sweep"] = sweep.reports().iter().map(to_json).collect();
    let row = |report: &Report| {
        let rates = [report.rate().unwrap_or_default(), report.calls_per_second()];
        let times = [0.5, 0.99, 1.0].map(|quantile| table::time(report.latency(quantile)));
        [&rates.map(|it| format!("{it:.1}"))[..], &[report.errors().to_string()], &times].concat()
    };
    let table = Table {
        title: "Latency by rate".to_owned(),
        headings: &[">offered/s", ">succeeded/s", ">failed", ">p50", ">p99", ">max"],
        rows: sweep.reports().iter().map(row).collect(),
    };
    let verdict = best.map_or("none".to_owned(), |rate| format!("{rate:.1} calls/s"));
    let table = table.to_text();
    (
        fields,
        format!(
            "{}\nhighest rate  {verdict} with 99% within {target:?}\n",
            table.trim_start_matches('\n')
        ),
    )
}
