//! `tensorcast plan`.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use serde_json::{Value, json};
use tensorcast::Result;
use tensorcast::plan::{Cluster, DeviceLoad, Gap, Plan, PlannedOp, Transfer};

use crate::choice::{ChosenFunction, FunctionOptions};
use crate::files::write_text;
use crate::options::RuntimeOptions;
use crate::page;
use crate::table::{self, Table, microseconds, printable, short_name, shortened};

/// How many rows of a long table are printed.
const ROWS: usize = 8;
const NAME_WIDTH: usize = 44;

#[derive(Args)]
pub struct PlanCommand {
    #[command(flatten)]
    function: FunctionOptions,
    /// Plan for the devices in this TOML file [default: this machine's, after a calibration]
    #[arg(long, value_name = "FILE", conflicts_with_all = ["cpus", "memory_limit"])]
    cluster: Option<PathBuf>,
    /// Also write a page with each device's timeline and the partitioned graph
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    runtime: RuntimeOptions,
}

impl PlanCommand {
    pub async fn execute(self) -> Result<String> {
        let cluster = self.cluster.as_ref().map(Cluster::read).transpose()?;
        let file = self.function.read_inputs()?;
        let (inputs, runtime) = (file.parse()?, self.runtime.start().await?);
        let options = &self.function.model;
        let model = options.open(&runtime).no_signatures().copy_files(false).await?;
        let chosen = self.function.choose(&model, &inputs).await?;
        let planner = match &chosen {
            ChosenFunction::Signature(name) => model.plan(name),
            ChosenFunction::Subgraph(function) => function.plan(),
        };
        let planner = planner.inputs(chosen.tensors(&model, &inputs)?);
        let planner = cluster.into_iter().fold(planner, |planner, it| planner.cluster(it));
        let planner = options.device.iter().fold(planner, |planner, it| planner.device(it));
        let plan = planner.soft_placement(!options.strict_placement).await;
        let plan = plan.map_err(|error| inputs.blame(error))?;
        if let Some(path) = &self.html {
            write_text(path, &page::render(&model.info().path().display().to_string(), &plan))?;
        }
        if self.json {
            return Ok(format!("{:#}\n", as_json(&plan)));
        }
        let line = |(name, text): (&str, String)| format!("{name:<12}{}\n", printable(&text));
        let tables = tables(&plan, ROWS).into_iter().map(|table| table.to_text());
        Ok(summary(&plan).into_iter().map(line).chain(tables).collect())
    }
}

/// Returns the headline figures, each with its name.
pub fn summary(plan: &Plan) -> Vec<(&'static str, String)> {
    let doubt = match plan.gaps.len() {
        0 => String::new(),
        1 => ", but 1 node is not estimated".to_owned(),
        count => format!(", but {count} nodes are not estimated"),
    };
    let excess = |device: &DeviceLoad| {
        let [needs, has] = [device.peak_memory, device.properties.memory.unwrap_or(0)];
        let [needs, has] = [needs, has].map(|bytes| table::bytes(bytes as f64));
        format!("{} needs {needs} and has {has}", short_name(&device.name))
    };
    let full = Vec::from_iter(plan.devices.iter().filter(|device| !device.fits()).map(excess));
    let total = plan.devices.iter().map(|device| device.peak_memory as f64).sum();
    let memory = match plan.fits() {
        true => format!("fits, in {}", table::bytes(total)),
        false => format!("does not fit: {}", full.join("; ")),
    };
    let mut lines = vec![
        ("latency", format!("{}{doubt}", table::time(plan.latency))),
        ("throughput", format!("up to {} calls/s", table::count(plan.calls_per_second))),
        ("memory", memory),
    ];
    lines.extend(plan.latency_if_automatic.map(|latency| {
        let fits = if plan.fits() { "" } else { "fit, and " };
        ("better", format!("with --auto-place it would {fits}take {}", table::time(latency)))
    }));
    lines.extend(plan.assumptions.iter().map(|note| ("note", note.clone())));
    lines
}

pub fn end_name(plan: &Plan, device: Option<usize>) -> String {
    device.map_or("the caller".to_owned(), |device| short_name(&plan.devices[device].name))
}

/// Returns the `limit` items that take longest, and a title that says so if there were more.
fn longest<T>(
    title: &str,
    limit: usize,
    items: impl Iterator<Item = T>,
    time: impl Fn(&T) -> Duration,
) -> (String, Vec<T>) {
    let mut items = Vec::from_iter(items);
    items.sort_by_key(|item| Reverse(time(item)));
    let title = match items.len() {
        count if count > limit => format!("{title}: the longest {limit} of {count}"),
        _ => title.to_owned(),
    };
    items.truncate(limit);
    (title, items)
}

pub fn tables(plan: &Plan, limit: usize) -> Vec<Table> {
    vec![
        devices(plan),
        by_op(plan, limit),
        critical_path(plan, limit),
        transfers(plan, limit),
        gaps(plan, limit),
    ]
}

fn devices(plan: &Plan) -> Table {
    let row = |(index, device): (usize, &DeviceLoad)| {
        let rate = |rate: Option<f64>, unit| rate.map_or("-".into(), |it| table::amount(it, unit));
        vec![
            short_name(&device.name),
            rate(device.properties.flops, "FLOP/s"),
            rate(device.properties.bandwidth, "B/s"),
            plan.ops.iter().filter(|op| op.device == index).count().to_string(),
            table::time(device.busy),
            table::percent(device.busy, plan.latency),
            table::bytes(device.weights as f64),
            table::bytes(device.peak_memory as f64),
            device.properties.memory.map_or("none".into(), |limit| table::bytes(limit as f64)),
        ]
    };
    Table {
        title: "Devices".to_owned(),
        headings: &[
            "device",
            ">arithmetic",
            ">bandwidth",
            ">ops",
            ">busy",
            ">load",
            ">weights",
            ">peak",
            ">limit",
        ],
        rows: plan.devices.iter().enumerate().map(row).collect(),
    }
}

fn by_op(plan: &Plan, limit: usize) -> Table {
    let mut kinds = BTreeMap::<&str, Vec<&PlannedOp>>::new();
    plan.ops.iter().for_each(|op| kinds.entry(&op.op).or_default().push(op));
    let time = |ops: &Vec<&PlannedOp>| {
        ops.iter().fold(Duration::ZERO, |sum, op| sum.saturating_add(op.duration))
    };
    let total = time(&plan.ops.iter().collect());
    let (title, kinds) = longest("Time by op", limit, kinds.into_values(), time);
    let row = |ops: Vec<&PlannedOp>| {
        let sum = |amount: fn(&PlannedOp) -> f64| ops.iter().map(|op| amount(op)).sum();
        vec![
            ops[0].op.clone(),
            table::count(sum(|op| op.runs)),
            table::time(time(&ops)),
            table::percent(time(&ops), total),
            table::amount(sum(|op| op.operations), "FLOP"),
            table::bytes(sum(|op| op.bytes_moved)),
        ]
    };
    let headings = &["op", ">runs", ">time", ">share", ">arithmetic", ">moved"];
    Table { title, headings, rows: kinds.into_iter().map(row).collect() }
}

fn critical_path(plan: &Plan, limit: usize) -> Table {
    let (title, mut ops) = longest("Critical path", limit, plan.critical_path(), |op| op.duration);
    ops.sort_by_key(|op| op.start);
    let row = |op: &PlannedOp| {
        let (name, device) = (shortened(&op.name, NAME_WIDTH), end_name(plan, Some(op.device)));
        vec![name, op.result.clone(), device, table::time(op.start), table::time(op.duration)]
    };
    let headings = &["node", "result", "device", ">start", ">time"];
    Table { title, headings, rows: ops.into_iter().map(row).collect() }
}

fn transfers(plan: &Plan, limit: usize) -> Table {
    let (title, transfers) = longest("Transfers", limit, plan.transfers.iter(), |it| it.duration);
    let row = |transfer: &Transfer| {
        vec![
            shortened(&transfer.name, NAME_WIDTH),
            end_name(plan, transfer.from),
            end_name(plan, transfer.to),
            table::bytes(transfer.bytes as f64),
            table::count(transfer.count),
            table::time(transfer.duration),
        ]
    };
    let headings = &["value", "from", "to", ">size", ">times", ">time"];
    Table { title, headings, rows: transfers.into_iter().map(row).collect() }
}

/// Returns a table with a row for each reason, in the order in which the reasons first arise.
fn gaps(plan: &Plan, limit: usize) -> Table {
    let mut reasons = indexmap::IndexMap::<&str, Vec<&Gap>>::new();
    plan.gaps.iter().for_each(|gap| reasons.entry(&gap.reason).or_default().push(gap));
    let row = |(reason, gaps): (&&str, &Vec<&Gap>)| {
        let more = if gaps.len() > 1 { format!(" and {} more", gaps.len() - 1) } else { "".into() };
        vec![
            format!("{} ({}){more}", shortened(&gaps[0].name, NAME_WIDTH), gaps[0].op),
            reason.to_string(),
        ]
    };
    let title = match reasons.len() {
        count if count > limit => format!("Not estimated: the first {limit} of {count} reasons"),
        _ => "Not estimated".to_owned(),
    };
    Table { title, headings: &["node", "why"], rows: reasons.iter().take(limit).map(row).collect() }
}

fn as_json(plan: &Plan) -> Value {
    let name = |device: usize| plan.devices[device].name.to_string();
    let device = |device: &DeviceLoad| {
        let known = &device.properties;
        json!({
            "name": device.name.to_string(),
            "type": known.device_type,
            "vendor": known.vendor,
            "model": known.model,
            "cores": known.cores,
            "flops": known.flops,
            "bandwidth": known.bandwidth,
            "cache": known.cache,
            "cache_bandwidth": known.cache_bandwidth,
            "op_overhead_us": known.op_overhead.map(microseconds),
            "launch_overhead_us": known.launch_overhead.map(microseconds),
            "memory_limit": known.memory,
            "busy_us": microseconds(device.busy),
            "weights": device.weights,
            "peak_memory": device.peak_memory,
        })
    };
    let op = |op: &PlannedOp| {
        json!({
            "name": op.name,
            "op": op.op,
            "result": op.result,
            "device": name(op.device),
            "segment": op.segment,
            "inputs": op.inputs,
            "start_us": microseconds(op.start),
            "us": microseconds(op.duration),
            "runs": op.runs,
            "operations": op.operations,
            "bytes_moved": op.bytes_moved,
            "memory": op.memory,
            "critical": op.is_critical,
        })
    };
    let transfer = |transfer: &Transfer| {
        json!({
            "name": transfer.name,
            "from": transfer.from.map(name),
            "to": transfer.to.map(name),
            "bytes": transfer.bytes,
            "count": transfer.count,
            "start_us": microseconds(transfer.start),
            "us": microseconds(transfer.duration),
        })
    };
    let gap = |gap: &Gap| json!({ "name": gap.name, "op": gap.op, "reason": gap.reason });
    json!({
        "predicted_us": microseconds(plan.latency),
        "calls_per_second": plan.calls_per_second,
        "fits": plan.fits(),
        "auto_placed_us": plan.latency_if_automatic.map(microseconds),
        "assumptions": plan.assumptions,
        "not_estimated": plan.gaps.iter().map(gap).collect::<Value>(),
        "devices": plan.devices.iter().map(device).collect::<Value>(),
        "ops": plan.ops.iter().map(op).collect::<Value>(),
        "transfers": plan.transfers.iter().map(transfer).collect::<Value>(),
    })
}
