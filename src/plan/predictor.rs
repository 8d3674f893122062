//! Places a workload on a cluster, by the rules or by a search, and reports what would happen.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use super::Cluster;
use super::indexed_cluster::IndexedCluster;
use super::report::{DeviceLoad, Gap, Plan, PlannedOp, Transfer};
use super::schedule::{Crossing, Problem, Schedule};
use super::search::Search;
use super::workload::{Role, TaskId, Weight, Workload};
use crate::device::{Device, DeviceName};
use crate::error::Result;
use crate::graph::Graph;
use crate::place::{Assignment, PlacementChoices, Placer};

pub struct Predictor<'a> {
    placer: Placer<'a>,
    graph: &'a Graph,
    workload: &'a Workload,
    hardware: IndexedCluster,
}

/// What the devices hold of a function already.
#[derive(Clone, Copy)]
pub enum DeviceContents<'a> {
    /// The devices are only described, and hold nothing at all.
    Described,
    /// The devices are live. They hold the function's variables, and the weights of this placement.
    Live(Option<&'a Assignment>),
}

fn duration(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds.max(0.0)).unwrap_or(Duration::MAX)
}

impl<'a> Predictor<'a> {
    /// The cluster must describe every one of the placer's devices.
    pub fn new(
        placer: Placer<'a>,
        graph: &'a Graph,
        workload: &'a Workload,
        cluster: &Cluster,
    ) -> Result<Self> {
        Ok(Self {
            hardware: IndexedCluster::new(cluster, placer.devices)?,
            placer,
            graph,
            workload,
        })
    }

    /// Returns the index of each node's device, if the device is one of the placer's.
    fn positions(&self, assignment: &Assignment) -> Vec<Option<usize>> {
        let incarnation = |device: &Device| device.info().incarnation();
        let known: HashMap<_, _> = self.placer.devices.iter().map(incarnation).zip(0..).collect();
        assignment.flatten().into_iter().map(|it| known.get(&incarnation(it)).copied()).collect()
    }

    pub fn place_automatically(
        &self,
        target: &Device,
        contents: DeviceContents,
    ) -> Result<Assignment> {
        let problem = Problem::new(self.workload, &self.hardware);
        let (free_bytes, held): (Vec<_>, _) = match contents {
            DeviceContents::Described => {
                (self.hardware.properties.iter().map(|it| it.memory).collect(), None)
            }
            DeviceContents::Live(held) => {
                let free =
                    |it: &Device| Some(it.memory().limit()?.saturating_sub(it.memory().used()));
                (self.placer.devices.iter().map(free).collect(), held.map(|it| self.positions(it)))
            }
        };
        let has = &|weight: &Weight, device: usize| match &held {
            _ if weight.is_variable => matches!(contents, DeviceContents::Live(_)),
            // A device shares only large weights between two copies of a function.
            Some(held) if weight.bytes >= 32 << 10 => {
                weight.readers.iter().any(|&reader| held[reader] == Some(device))
            }
            _ => false,
        };
        self.placer.place_by(self.graph, target, |choices: PlacementChoices| {
            let allowed = |(id, device): (TaskId, &Option<usize>)| {
                let is_allowed = |device: &usize| choices.candidates[id].contains(device);
                device.filter(|it| is_allowed(it) || !self.workload.tasks[id].is_scheduled())
            };
            let current =
                held.as_ref().and_then(|held| held.iter().enumerate().map(allowed).collect());
            Search { problem: &problem, free_bytes, has }.best(&choices, current)
        })
    }

    pub fn plan(&self, is_automatic: bool) -> Result<Plan> {
        let target = self.placer.targets(self.graph)?[0];
        let automatic = self.predict(&self.place_automatically(target, DeviceContents::Described)?);
        if is_automatic {
            return Ok(automatic);
        }
        let plan = self.predict(&self.placer.place(self.graph, target)?);
        let is_better = automatic.fits() && (!plan.fits() || automatic.latency < plan.latency);
        Ok(Plan { latency_if_automatic: is_better.then_some(automatic.latency), ..plan })
    }

    fn predict(&self, assignment: &Assignment) -> Plan {
        let (hardware, tasks) = (&self.hardware, &self.workload.tasks);
        let placed: Vec<_> = self.positions(assignment).into_iter().flatten().collect();
        let problem = Problem::new(self.workload, hardware);
        let schedule = problem.schedule(&placed);

        // `busy` is each device's time for a call that is alone, and `shares` is each processor's
        // time for a call when the processor is kept full.
        let (mut busy, mut shares) = (vec![0.0; hardware.count()], BTreeMap::<_, f64>::new());
        let mut count = |device: usize, alone: f64, when_full: f64| {
            busy[device] += alone;
            *shares.entry((hardware.processors[device], None)).or_default() += when_full;
        };
        schedule.segments.iter().for_each(|it| count(it.device, it.overhead, it.overhead));
        for &id in &schedule.order {
            let (device, timing) = (placed[id], schedule.timings[id]);
            let when_full = hardware.rates[device].seconds_when_full(&schedule.work(id));
            count(device, timing.end - timing.start, when_full);
        }
        for crossing in &schedule.crossings {
            *shares.entry((crossing.from, Some(crossing.to))).or_default() += crossing.sending;
        }

        let (weights, values) = (schedule.weights(|_, _| false), schedule.values());
        let load = |device: usize| DeviceLoad {
            name: hardware.names[device].clone(),
            properties: hardware.properties[device].clone(),
            busy: duration(busy[device]),
            weights: weights[device],
            peak_memory: weights[device].saturating_add(values[device]),
        };
        let end = |device: usize| Some(device).filter(|&device| device != hardware.caller());
        let transfer = |crossing: &Crossing| Transfer {
            name: tasks[crossing.port.node].name.clone(),
            from: end(crossing.from),
            to: end(crossing.to),
            bytes: crossing.bytes,
            count: crossing.count,
            start: duration(crossing.start),
            duration: duration(crossing.end - crossing.start),
        };
        let is_real = |it: &&Crossing| {
            let is_handed_over = it.from.max(it.to) == hardware.caller() && it.end == it.start;
            it.count > 0.0 && !(is_handed_over && hardware.is_callers(it.from.min(it.to)))
        };
        let gaps = tasks.iter().filter(|task| task.work.runs > 0.0).filter_map(|task| {
            Some(Gap { name: task.name.clone(), op: task.op.clone(), reason: task.gap.clone()? })
        });
        Plan {
            latency: duration(schedule.end.time),
            calls_per_second: shares
                .into_values()
                .reduce(f64::max)
                .unwrap_or(schedule.end.time)
                .max(1e-9)
                .recip(),
            latency_if_automatic: None,
            devices: (0..hardware.count()).map(load).collect(),
            ops: self.ops(&schedule),
            transfers: schedule.crossings.iter().filter(is_real).map(transfer).collect(),
            output_shapes: self.workload.output_shapes.clone(),
            gaps: gaps.collect(),
            assumptions: self.assumptions(&schedule),
        }
    }

    fn ops(&self, schedule: &Schedule) -> Vec<PlannedOp> {
        let causes = |&segment: &usize| schedule.segments[segment].cause.after_segment;
        let critical: BTreeSet<_> =
            std::iter::successors(schedule.end.after_segment, causes).collect();
        let tasks = &self.workload.tasks;
        // For each task, the planned ops that represent it.
        let (mut ops, mut representatives) = (Vec::new(), vec![BTreeSet::new(); tasks.len()]);
        let mut enclosing = vec![None; tasks.len()];
        for &id in &schedule.order {
            let (task, timing, work) = (&tasks[id], schedule.timings[id], schedule.work(id));
            let last = |source: TaskId| tasks[source].bodies.iter().flat_map(|body| &body.results);
            let sources = task.inputs.iter().flat_map(|port| last(port.node).chain([port]));
            let mut inputs: BTreeSet<usize> =
                sources.flat_map(|port| &representatives[port.node]).copied().collect();
            if work.runs == 0.0 {
                if let Role::Absorbed(contraction) = task.role
                    && let Some(&home) = representatives[contraction].first()
                {
                    // A residual that is made after the fused op cannot be shown as that op's
                    // input.
                    let fused: &mut PlannedOp = &mut ops[home];
                    fused.inputs.extend(
                        inputs
                            .range(..home)
                            .filter(|it| !fused.inputs.contains(it))
                            .collect::<Vec<_>>(),
                    );
                    inputs.retain(|&input| input >= home);
                }
                representatives[id] = inputs;
                continue;
            }
            inputs.extend(enclosing[id].filter(|_| inputs.is_empty()));
            enclosing[task.inside.clone()].fill(Some(ops.len()));
            representatives[id].insert(ops.len());
            ops.push(PlannedOp {
                name: task.name.clone(),
                op: task.op.clone(),
                result: task.result.clone(),
                device: schedule.placed[id],
                segment: timing.segment,
                inputs: inputs.into_iter().collect(),
                start: duration(timing.start),
                duration: duration(timing.end - timing.start),
                runs: work.runs,
                operations: work.tally.operations,
                bytes_moved: work.value_bytes + work.weight_bytes,
                memory: task.kept + task.scratch,
                is_critical: critical.contains(&timing.segment),
            });
        }
        ops
    }

    fn assumptions(&self, schedule: &Schedule) -> Vec<String> {
        let IndexedCluster { names, properties, .. } = &self.hardware;
        let mut notes = BTreeSet::new();
        for device in BTreeSet::from_iter(schedule.segments.iter().map(|segment| segment.device)) {
            let lacks = properties[device].assumptions();
            notes.extend(lacks.map(|lack| format!("{} has {lack}", names[device])));
        }
        for Crossing { from, to, .. } in &schedule.crossings {
            if self.hardware.link(*from, *to).is_none() {
                let (one, other) =
                    ((&names[*from]).min(&names[*to]), (&names[*from]).max(&names[*to]));
                notes.insert(format!(
                    "no link joins {one} and {other}, so tensors cross in no time"
                ));
            }
        }
        let mut requests = BTreeSet::new();
        self.graph.visit(&mut |_, node| requests.extend(node.constraint.device.clone()));
        for request in requests {
            let matches =
                |it: DeviceName| self.placer.devices.iter().any(|device| it.matches(device.name()));
            if !DeviceName::parse_full(&request).is_ok_and(matches) {
                notes.insert(format!(
                    "nodes that ask for {request:?} match no device, and run on another"
                ));
            }
        }
        notes.into_iter().collect()
    }
}
