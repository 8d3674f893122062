//! `run --trace` and `bench --profile`: what calls really did.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::path::Path;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tensorcast::device::DeviceName;
use tensorcast::{Activity, Outputs, Result, Trace, TraceEvent};

use crate::choice::Request;
use crate::files::write_text;
use crate::table::{self, Table, microseconds};

/// The trace is written even if the call fails.
pub async fn call_and_write(request: &Request, path: &Path) -> Result<Outputs> {
    let (trace, start) = (Trace::new(), Instant::now());
    let outcome = request.call().trace(&trace).await;
    warn_if_cut_short(&trace);
    write_text(path, &chrome_trace(&trace.take(), start))?;
    outcome
}

fn warn_if_cut_short(trace: &Trace) {
    if trace.dropped() > 0 {
        eprintln!("a call had too many events, and {} were left out", trace.dropped());
    }
}

/// Formats events in the Trace Event Format, with each device as a thread.
fn chrome_trace(events: &[TraceEvent], origin: Instant) -> String {
    let senders = events.iter().filter_map(|event| match &event.activity {
        Activity::Transfer { from, .. } => Some(from),
        _ => None,
    });
    let devices = events.iter().map(|event| &event.device).chain(senders).map(|it| it.name());
    let rows: BTreeMap<&DeviceName, usize> =
        BTreeSet::from_iter(devices).into_iter().zip(1..).collect();
    let process =
        json!({ "ph": "M", "name": "process_name", "pid": 1, "args": { "name": "tensorcast" } });
    let mut text = format!("{{\"displayTimeUnit\": \"ns\", \"traceEvents\": [\n{process}");
    let mut add = |phase: &str, name: &str, row: usize, at: Instant, mut event: Value| {
        (event["ph"], event["name"]) = (phase.into(), name.into());
        (event["pid"], event["tid"]) = (1.into(), row.into());
        event["ts"] = microseconds(at.saturating_duration_since(origin)).into();
        let _ = write!(text, ",\n{event}");
    };
    for (name, &row) in &rows {
        add(
            "M",
            "thread_name",
            row,
            origin,
            json!({ "args": { "name": table::short_name(name) } }),
        );
    }
    let mut events = Vec::from_iter(events);
    events.sort_by_key(|event| (event.start, Reverse(event.duration)));
    for (id, event) in events.into_iter().enumerate() {
        let (row, start, length) =
            (rows[event.device.name()], event.start, microseconds(event.duration));
        match &event.activity {
            Activity::Op { op, node, .. } => {
                add(
                    "X",
                    op,
                    row,
                    start,
                    json!({ "cat": "op", "dur": length, "args": { "node": node } }),
                );
            }
            // An arrow joins two slices, so each of its ends gets a very short slice.
            Activity::Transfer { from, bytes, .. } => {
                let about = json!({ "bytes": bytes, "from": from.name().to_string(), "to": event.device.name().to_string() });
                let ends = [
                    ("send", "s", rows[from.name()], start),
                    ("receive", "f", row, start + event.duration),
                ];
                for (name, phase, row, at) in ends {
                    add(
                        "X",
                        name,
                        row,
                        at,
                        json!({ "cat": "transfer", "dur": 0.01, "args": about }),
                    );
                    add(
                        phase,
                        "tensor",
                        row,
                        at,
                        json!({ "cat": "transfer", "id": id, "bp": "e" }),
                    );
                }
            }
            _ => add("X", "segment", row, start, json!({ "cat": "segment", "dur": length })),
        }
    }
    text + "\n]}\n"
}

/// The runs and the time of each op, over some calls.
pub struct Profile {
    calls: u32,
    /// Each op's runs and total time, with the slowest op first.
    ops: Vec<(String, (u64, Duration))>,
}

impl Profile {
    /// The label for the time that backends spend outside the host's kernels, which for some
    /// backends is all their time.
    const REST: &str = "(between ops, or in other backends)";

    pub async fn measure(request: &Request, length: Duration) -> Result<Self> {
        let (trace, until, mut calls) = (Trace::new(), Instant::now() + length, 0);
        let (mut ops, mut turns) = (BTreeMap::<_, (u64, Duration)>::new(), Duration::ZERO);
        while calls == 0 || Instant::now() < until {
            request.call().trace(&trace).await?;
            calls += 1;
            for event in trace.take() {
                match event.activity {
                    Activity::Op { op, .. } => {
                        let (runs, time) = ops.entry(op).or_default();
                        (*runs, *time) = (*runs + 1, *time + event.duration);
                    }
                    Activity::Turn => turns += event.duration,
                    _ => {}
                }
            }
        }
        warn_if_cut_short(&trace);
        let rest = turns.saturating_sub(ops.values().map(|(_, time)| *time).sum());
        let mut ops = Vec::from_iter(ops);
        ops.sort_by_key(|(_, (_, time))| Reverse(*time));
        ops.push((Self::REST.to_owned(), (0, rest)));
        Ok(Self { calls, ops })
    }

    /// Returns each op, with its runs and its time in one call.
    fn per_call(&self) -> impl Iterator<Item = (&str, f64, Duration)> {
        let calls = self.calls;
        self.ops.iter().map(move |(op, (runs, time))| {
            (op.as_str(), *runs as f64 / f64::from(calls), *time / calls)
        })
    }

    pub fn to_json(&self) -> Value {
        let entry = |(op, runs, time)| json!({ "op": op, "runs": runs, "us": microseconds(time) });
        self.per_call().map(entry).collect()
    }

    pub fn to_text(&self) -> String {
        let total = self.per_call().map(|(.., time)| time).sum();
        let row = |(op, runs, time): (&str, _, _)| {
            let runs = if op == Self::REST { String::new() } else { table::count(runs) };
            vec![op.to_owned(), runs, table::time(time), table::percent(time, total)]
        };
        let title = format!("Time by op, in the mean of {} calls", self.calls);
        let rows = self.per_call().map(row).collect();
        Table { title, headings: &["op", ">runs", ">time", ">share"], rows }.to_text()
    }
}
