//! What one call of a function asks of any hardware: each node's work, values and weights.

use std::ops::Range;

use smallvec::SmallVec;

use crate::graph::Port;
use crate::kernels::Tally;

/// A node's position in the order of [`Graph::visit`](crate::graph::Graph::visit).
pub type TaskId = usize;

/// The total work of all a node's runs in one call.
#[derive(Clone, Copy, Debug, Default)]
pub struct Work {
    pub runs: f64,
    pub tally: Tally,
    /// The bytes of values that are read and written.
    pub value_bytes: f64,
    pub weight_bytes: f64,
    /// The reuse distance: the bytes of weights that are read between one of the node's runs and
    /// the next.
    pub reach: f64,
}

impl Work {
    pub fn add(&mut self, other: &Self, times: f64) {
        let (sum, more) = (&mut self.tally, &other.tally);
        let loops =
            sum.whole.iter_mut().zip(more.whole).chain(sum.split.iter_mut().zip(more.split));
        let rest = [
            (&mut sum.splits, more.splits),
            (&mut sum.operations, more.operations),
            (&mut self.runs, other.runs),
            (&mut self.value_bytes, other.value_bytes),
            (&mut self.weight_bytes, other.weight_bytes),
        ];
        loops.chain(rest).for_each(|(total, amount)| *total += amount * times);
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Role {
    Parameter,
    Constant,
    /// The task only names or orders values.
    Plumbing,
    /// The given contraction does this task's work, if the two are in one segment.
    Absorbed(TaskId),
    #[default]
    Step,
}

#[derive(Clone, Debug, Default)]
pub struct Task {
    pub name: String,
    /// The op and the ops that it absorbs, as in `Conv2D+BiasAdd+Relu`.
    pub op: String,
    pub role: Role,
    /// The values that the task reads, constants aside. Their nodes are tasks.
    pub inputs: SmallVec<[Port; 2]>,
    pub after: Vec<TaskId>,
    pub bodies: Vec<Frame>,
    /// The tasks in this task's bodies.
    pub inside: Range<TaskId>,
    /// For a loop, each task that reads what another made in the previous iteration.
    pub carried: Vec<(Port, TaskId)>,
    pub work: Work,
    /// The bytes of each output. These sizes are the largest of any run.
    pub outputs: SmallVec<[u64; 1]>,
    /// The bytes that the task allocates and keeps. `scratch` is the bytes that it frees again.
    pub kept: u64,
    pub scratch: u64,
    /// The value whose memory the task's outputs use.
    pub borrows: Option<Port>,
    /// The dtype and shape of the task's first output.
    pub result: String,
    /// Why the task's cost is not known.
    pub gap: Option<String>,
}

impl Task {
    pub fn is_scheduled(&self) -> bool {
        !matches!(self.role, Role::Parameter | Role::Constant)
    }

    pub fn sources(&self) -> impl Iterator<Item = TaskId> {
        self.inputs.iter().map(|port| port.node).chain(self.after.iter().copied())
    }
}

/// A function, or a body of a loop, branch or call.
#[derive(Clone, Debug, Default)]
pub struct Frame {
    /// The tasks that are scheduled, in order.
    pub tasks: Vec<TaskId>,
    pub results: Vec<Port>,
    pub runs: f64,
}

/// A constant or a variable. Each device that has one of its readers holds a copy.
#[derive(Clone, Debug, Default)]
pub struct Weight {
    pub bytes: u64,
    pub readers: Vec<TaskId>,
    pub is_variable: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Workload {
    pub tasks: Vec<Task>,
    pub top: Frame,
    pub weights: Vec<Weight>,
    pub output_shapes: Vec<Option<Vec<usize>>>,
}

impl Workload {
    pub fn works(&self) -> Vec<Work> {
        self.tasks.iter().map(|task| task.work).collect()
    }

    pub(super) fn bytes(&self, port: Port) -> u64 {
        self.tasks[port.node].outputs.get(port.index).copied().unwrap_or(0)
    }

    /// Fills in what follows from the tasks, once the dry run has been through all of them.
    pub(super) fn complete(&mut self) {
        for id in 0..self.tasks.len() {
            let size = match (self.tasks[id].role, self.tasks[id].borrows) {
                (Role::Absorbed(contraction), _) if contraction < id => {
                    self.bytes(Port::first(contraction))
                }
                (Role::Absorbed(_) | Role::Plumbing, Some(source)) => self.bytes(source),
                _ => continue,
            };
            self.tasks[id].outputs = [size].into();
        }
        let held = self.weights.iter().map(|weight| weight.bytes as f64).sum::<f64>();
        let read = |tasks: &[Task]| {
            let each = tasks.iter().map(|task| task.work.weight_bytes / task.work.runs.max(1.0));
            each.sum::<f64>().min(held)
        };
        let everything = read(&self.tasks);
        self.tasks.iter_mut().for_each(|task| task.work.reach = everything);
        // An inner loop comes after the one around it, and so has the last word.
        for id in 0..self.tasks.len() {
            let Task { bodies, inside, work, .. } = &self.tasks[id];
            if bodies.iter().any(|body| body.runs > 2.0 * work.runs) {
                let (inside, per_iteration) = (inside.clone(), read(&self.tasks[inside.clone()]));
                self.tasks[inside].iter_mut().for_each(|task| task.work.reach = per_iteration);
            }
        }
    }
}
