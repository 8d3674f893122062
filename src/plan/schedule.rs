//! The virtual schedule: when each task of a placed workload would run.
//!
//! The tasks are cut into segments by the partitioner's rule. A segment starts when its processor
//! is free and all its inputs have come, and sends its results when it ends. A loop is laid out
//! once, with each task and transfer taking as long as it does in all the iterations together.

use std::cell::OnceCell;
use std::collections::{BTreeSet, HashMap};

use super::indexed_cluster::IndexedCluster;
use super::workload::{Frame, Role, TaskId, Work, Workload};
use crate::graph::Port;

/// The `index` of a port that stands for a control edge.
const SIGNAL: usize = usize::MAX;

/// A workload and the hardware for it.
pub struct Problem<'a> {
    pub workload: &'a Workload,
    pub hardware: &'a IndexedCluster,
    /// For each device, the seconds that each task would take there.
    seconds: Vec<OnceCell<Vec<f64>>>,
}

#[derive(Clone, Copy, Default)]
pub struct TaskTiming {
    pub start: f64,
    pub end: f64,
    pub segment: usize,
    /// Whether the task is an absorbed one that a cut has parted from the contraction that it fuses
    /// into.
    pub is_unfused: bool,
}

pub struct ScheduledSegment {
    pub device: usize,
    /// How long the segment keeps its processor, apart from its tasks.
    pub overhead: f64,
    /// The position of the segment's first task in [`Schedule::order`].
    pub first: usize,
    /// The last event that the segment waited for.
    pub cause: TimePoint,
}

pub struct Crossing {
    pub port: Port,
    pub from: usize,
    pub to: usize,
    pub bytes: u64,
    pub count: f64,
    pub start: f64,
    pub end: f64,
    /// How long the transfer keeps its link busy.
    pub sending: f64,
}

/// A point in the schedule.
#[derive(Clone, Copy, Default)]
pub struct TimePoint {
    /// The seconds since the start of the call.
    pub time: f64,
    /// The segment whose end led to this point.
    pub after_segment: Option<usize>,
}

impl TimePoint {
    fn or_later(self, other: Self) -> Self {
        if other.time > self.time || (other.time == self.time && self.after_segment.is_none()) {
            other
        } else {
            self
        }
    }
}

pub struct Schedule<'a> {
    pub problem: &'a Problem<'a>,
    /// Each task's device.
    pub placed: &'a [usize],
    pub timings: Vec<TaskTiming>,
    /// An order of the tasks that each device keeps to.
    pub order: Vec<TaskId>,
    pub segments: Vec<ScheduledSegment>,
    pub crossings: Vec<Crossing>,
    /// For a value and a device, the index of the crossing that brings the value to the device.
    pub received: HashMap<(Port, usize), usize>,
    /// When the caller has its answer.
    pub end: TimePoint,
    segment_ends: Vec<f64>,
    waves: Vec<usize>,
    is_sent: Vec<bool>,
    /// When each processor is next free.
    free: Vec<TimePoint>,
    link_free: HashMap<(usize, usize), f64>,
}

impl<'a> Problem<'a> {
    pub fn new(workload: &'a Workload, hardware: &'a IndexedCluster) -> Self {
        Self { workload, hardware, seconds: vec![OnceCell::new(); hardware.count()] }
    }

    pub fn seconds(&self, device: usize) -> &[f64] {
        let (tasks, rates) = (&self.workload.tasks, &self.hardware.rates[device]);
        self.seconds[device]
            .get_or_init(|| tasks.iter().map(|it| rates.seconds(&it.work)).collect())
    }

    pub fn schedule(&'a self, placed: &'a [usize]) -> Schedule<'a> {
        let (tasks, caller) = (placed.len(), self.hardware.caller());
        let (segments, crossings, received, end, segment_ends, link_free) = Default::default();
        let mut schedule = Schedule {
            problem: self,
            placed,
            timings: vec![TaskTiming::default(); tasks],
            order: Vec::with_capacity(tasks),
            waves: vec![0; tasks],
            is_sent: vec![false; tasks],
            free: vec![TimePoint::default(); self.hardware.count()],
            segments,
            crossings,
            received,
            end,
            segment_ends,
            link_free,
        };
        let top = &self.workload.top;
        schedule.lay_out(top, true);
        for &port in &top.results {
            let arrival = schedule.fetch(port, caller, top, true);
            schedule.end = schedule.end.or_later(arrival);
        }
        for (index, segment) in schedule.segments.iter().enumerate() {
            let heard = schedule.segment_ends[index] + self.latency(segment.device, caller);
            schedule.end =
                schedule.end.or_later(TimePoint { time: heard, after_segment: Some(index) });
        }
        // Even a function with nothing to do is a message to a device.
        schedule.end.time =
            schedule.end.time.max(self.hardware.rates[placed.first().map_or(0, |it| *it)].launch);
        schedule
    }

    fn latency(&self, from: usize, to: usize) -> f64 {
        self.hardware.link(from, to).unwrap_or_default().latency.as_secs_f64()
    }
}

impl Schedule<'_> {
    /// Returns the work that a task really has in this placement.
    pub fn work(&self, id: TaskId) -> Work {
        let tasks = &self.problem.workload.tasks;
        match tasks[id].role {
            Role::Absorbed(contraction) if self.timings[id].is_unfused => {
                let (runs, bytes) =
                    (tasks[contraction].work.runs, tasks[id].outputs.iter().sum::<u64>());
                Work { runs, value_bytes: 2.0 * runs * bytes as f64, ..Work::default() }
            }
            _ => tasks[id].work,
        }
    }

    /// Returns the devices of a loop, branch or call, if it has several.
    fn participants(&self, id: TaskId) -> Option<BTreeSet<usize>> {
        let tasks = &self.problem.workload.tasks;
        let inner = tasks[id].inside.clone().filter(|&inner| tasks[inner].is_scheduled());
        let mut devices = inner.map(|inner| self.placed[inner]);
        let apart = devices.find(|&device| device != self.placed[id])?;
        Some(devices.chain([apart, self.placed[id]]).collect())
    }

    fn lay_out(&mut self, frame: &Frame, is_top: bool) {
        let (tasks, placed) = (&self.problem.workload.tasks, self.placed);
        let mut keys = Vec::with_capacity(frame.tasks.len());
        let split: Vec<_> =
            frame.tasks.iter().filter(|&&id| self.participants(id).is_some()).collect();
        let is_split = |id: TaskId| split.binary_search(&&id).is_ok();
        for &id in &frame.tasks {
            for port in &tasks[id].inputs {
                self.is_sent[port.node] |= placed[port.node] != placed[id];
            }
        }
        for &id in &frame.tasks {
            let sources = tasks[id].sources().filter(|&source| tasks[source].is_scheduled());
            let after = |source: TaskId| {
                let is_apart = placed[source] != placed[id] || is_split(source) || is_split(id);
                self.waves[source] + usize::from(is_apart || self.is_sent[source])
            };
            self.waves[id] = sources.map(after).max().unwrap_or(0);
            keys.push((self.waves[id], is_split(id).then_some(id), placed[id], id));
        }
        keys.sort_unstable();
        for group in keys.chunk_by(|a, b| (a.0, a.1, a.2) == (b.0, b.1, b.2)) {
            let (_, split, device, _) = group[0];
            let mut ready = self.free[self.problem.hardware.processors[device]];
            ready = ready.or_later(TimePoint {
                time: self.problem.latency(self.problem.hardware.caller(), device),
                after_segment: None,
            });
            for &(.., id) in group {
                let signals = tasks[id].after.iter().map(|&node| Port { node, index: SIGNAL });
                for port in tasks[id].inputs.iter().copied().chain(signals) {
                    if placed[port.node] != device || !tasks[port.node].is_scheduled() {
                        ready = ready.or_later(self.fetch(port, device, frame, is_top));
                    }
                }
            }
            match split {
                Some(id) => self.lay_out_split(id, ready),
                None => {
                    let start = self.begin_segment(device, ready, frame.runs);
                    let end = group.iter().fold(start, |now, &(.., id)| self.run(id, now));
                    self.end_segment(device, end);
                }
            }
        }
    }

    /// Begins a segment, and returns when its first task starts.
    fn begin_segment(&mut self, device: usize, cause: TimePoint, runs: f64) -> f64 {
        let overhead = runs * self.problem.hardware.rates[device].launch;
        self.segments.push(ScheduledSegment { device, overhead, first: self.order.len(), cause });
        cause.time + overhead
    }

    fn end_segment(&mut self, device: usize, end: f64) {
        self.free[self.problem.hardware.processors[device]] =
            TimePoint { time: end, after_segment: Some(self.segment_ends.len()) };
        self.segment_ends.push(end);
    }

    /// Runs a task, and all that is inside it, in the latest segment. Returns when it ends.
    fn run(&mut self, id: TaskId, start: f64) -> f64 {
        let (problem, device, segment) = (self.problem, self.placed[id], self.segments.len() - 1);
        let task = &problem.workload.tasks[id];
        let is_unfused = match task.role {
            Role::Absorbed(contraction) => {
                (self.placed[contraction], self.waves[contraction]) != (device, self.waves[id])
            }
            _ => false,
        };
        self.timings[id] = TaskTiming { start, end: start, segment, is_unfused };
        self.timings[id].end += match is_unfused {
            true => problem.hardware.rates[device].seconds(&self.work(id)),
            false => problem.seconds(device)[id],
        };
        self.order.push(id);
        let inner = task.bodies.iter().flat_map(|body| &body.tasks);
        inner.fold(self.timings[id].end, |now, &inner| self.run(inner, now))
    }

    /// Lays out a loop, branch or call that spans devices. The devices go through each body
    /// together, and receive the condition in between.
    fn lay_out_split(&mut self, id: TaskId, ready: TimePoint) {
        let (problem, leader) = (self.problem, self.placed[id]);
        let (task, devices) =
            (&problem.workload.tasks[id], self.participants(id).unwrap_or_default());
        let slowest =
            devices.iter().map(|&device| problem.latency(leader, device)).fold(0.0, f64::max);
        let meet = |schedule: &mut Self, at: TimePoint, delay: f64| {
            let processors = devices.iter().map(|&device| problem.hardware.processors[device]);
            let all = processors.clone().fold(at, |at, it| at.or_later(schedule.free[it]));
            processors.for_each(|it| {
                schedule.free[it] =
                    TimePoint { time: all.time + delay, after_segment: all.after_segment }
            });
            TimePoint { time: all.time + delay, after_segment: all.after_segment }
        };
        let mut now = meet(self, ready, 0.0);
        self.order.push(id);
        for body in &task.bodies {
            meet(self, now, body.runs * slowest);
            self.lay_out(body, false);
        }
        for &(port, reader) in &task.carried {
            now = now.or_later(self.fetch(port, self.placed[reader], &task.bodies[1], false));
        }
        let start = meet(self, now, 0.0);
        let end = self.begin_segment(leader, start, 0.0) + problem.seconds(leader)[id];
        self.timings[id] = TaskTiming {
            start: start.time,
            end,
            segment: self.segments.len() - 1,
            is_unfused: false,
        };
        self.end_segment(leader, end);
    }

    /// Returns when a value reaches a device or the caller, and schedules the transfer if there is
    /// none yet.
    fn fetch(&mut self, port: Port, to: usize, frame: &Frame, is_top: bool) -> TimePoint {
        let Problem { workload, hardware, .. } = self.problem;
        let (from, made) = match workload.tasks[port.node].role {
            Role::Parameter if is_top => (hardware.caller(), TimePoint::default()),
            Role::Parameter | Role::Constant => return TimePoint::default(),
            _ => {
                let segment = self.timings[port.node].segment;
                (
                    self.placed[port.node],
                    TimePoint { time: self.segment_ends[segment], after_segment: Some(segment) },
                )
            }
        };
        if from == to
            || (from.max(to) == hardware.caller() && hardware.names[from] == hardware.names[to])
        {
            return made;
        }
        let index = *self.received.entry((port, to)).or_insert_with(|| {
            let (link, bytes) = (hardware.link(from, to).unwrap_or_default(), workload.bytes(port));
            let sending = frame.runs * link.time_to_send(bytes as usize).as_secs_f64();
            let free = self.link_free.entry((from, to)).or_default();
            let start = made.time.max(*free);
            *free = start + sending;
            let (end, count) = (*free + frame.runs * link.latency.as_secs_f64(), frame.runs);
            self.crossings.push(Crossing { port, from, to, bytes, count, start, end, sending });
            self.crossings.len() - 1
        });
        TimePoint { time: self.crossings[index].end, after_segment: made.after_segment }
    }
}
