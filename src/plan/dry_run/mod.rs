//! Walks a function as a run would, with a dry run of each kernel, to find the function's
//! [`Workload`].

mod kernel;
mod loops;
mod stage;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use parking_lot::Mutex;

use super::workload::{Task, TaskId, Work, Workload};
use crate::cpu::CpuContext;
use crate::error::Result;
use crate::graph::{Flow, Graph, Node, Port};
use crate::kernels::{Kernel, Table};
use crate::tensor::{Arena, DType, Tensor, Variable};
use kernel::{KernelProbe, ProbeCall};
use stage::{NodeAction, Stage, StagedNode, Stager, bytes_of};

pub use kernel::Value;

/// What a call starts from.
#[derive(Default)]
pub struct Sample {
    pub arguments: Vec<Value>,
    /// The dry run writes to copies of these variables.
    pub variables: Vec<(String, Tensor)>,
}

pub struct Walker<'a> {
    cpu: &'a CpuContext,
    probe: KernelProbe<'a>,
    pub workload: Workload,
    /// How many nodes the walker has been through.
    pub steps: usize,
}

/// The values of a graph's nodes. A value that nothing will read again is dropped, unless it is
/// small.
pub type Values = HashMap<Port, Value>;

impl Workload {
    pub fn of(cpu: &CpuContext, graph: &Graph, fuses: bool, sample: Sample) -> Self {
        let Sample { arguments, variables } = sample;
        let sizes = variables.iter().map(|(name, value)| (name.clone(), bytes_of(value))).collect();
        let cell = |(name, value): (String, Tensor)| {
            let cell = Variable::unassigned(&name);
            cell.contents.write().value = match value.opaque::<Table>() {
                Some(_) => Table::copy_value(&value, &mut Arena::default()).ok(),
                None => Some(value),
            };
            (name, cell)
        };
        let cells = Mutex::new(BTreeMap::from_iter(variables.into_iter().map(cell)));
        let variables = &|_: &str, name: &str| {
            let mut cells = cells.lock();
            Ok(Arc::clone(cells.entry(name.into()).or_insert_with(|| Variable::unassigned(name))))
        };
        let (workload, weights) = Default::default();
        let mut stager = Stager { cpu, fuses, variables, variable_bytes: sizes, workload, weights };
        let (stage, top) = stager.stage(graph);
        let workload = Self { top, ..stager.workload };
        let mut walker = Walker { cpu, probe: KernelProbe::new(cpu), workload, steps: 0 };
        let results = stage.results(walker.walk(&stage, arguments, 1.0));
        walker.workload.output_shapes =
            results.iter().map(|it| Some(it.tensor()?.shape().to_vec())).collect();
        walker.workload.top.runs = 1.0;
        walker.workload.complete();
        walker.workload
    }
}

impl Stage {
    pub fn results(&self, values: Values) -> Vec<Value> {
        self.graph
            .results
            .iter()
            .map(|port| values.get(port).cloned().unwrap_or_default())
            .collect()
    }
}

impl Walker<'_> {
    /// Goes through a graph once, and counts the work `times` times.
    pub fn walk(&mut self, stage: &Stage, arguments: Vec<Value>, times: f64) -> Values {
        let (graph, mut reads_left, mut values) =
            (&stage.graph, stage.reads.clone(), Values::new());
        for (&node, argument) in graph.parameters.iter().zip(arguments) {
            self.note_outputs(stage.tasks[node], std::slice::from_ref(&argument));
            values.insert(Port::first(node), argument);
        }
        for (id, (node, step)) in graph.nodes.iter().zip(&stage.steps).enumerate() {
            values.extend(node.value().map(|value| (Port::first(id), Value::Exact(value.clone()))));
            let Some(StagedNode { task, action }) = step else { continue };
            self.steps += 1;
            // As in a run, a value's last reader gets to change it in place.
            let take = |port: &Port| {
                let left = reads_left.entry(*port).and_modify(|left| *left -= 1).or_default();
                let is_flag = |value: &Value| value.tensor().is_some_and(is_flag);
                match *left == 0 && !values.get(port).is_some_and(is_flag) {
                    true => values.remove(port).unwrap_or_default(),
                    false => values.get(port).cloned().unwrap_or_default(),
                }
            };
            let inputs: Vec<_> = node.inputs.iter().map(take).collect();
            let outputs = match action {
                NodeAction::Call { kernel, packed } => {
                    self.call(stage, node, *task, (kernel, *packed), inputs, times)
                }
                NodeAction::Flow(flow, bodies) => self.follow(*flow, *task, bodies, inputs, times),
            };
            self.note_outputs(*task, &outputs);
            values.extend((0..).map(|index| Port { node: id, index }).zip(outputs));
        }
        values
    }

    /// Walks one of a task's bodies.
    pub fn enter(
        &mut self,
        (task, bodies): (TaskId, &[Stage]),
        body: usize,
        arguments: Vec<Value>,
        times: f64,
    ) -> Values {
        let task = &mut self.workload.tasks[task];
        task.bodies[body].runs += times;
        // Jumping and passing values on is a step too.
        task.work.runs += times;
        self.walk(&bodies[body], arguments, times)
    }

    pub fn doubt(&mut self, task: TaskId, reason: impl Into<String>) {
        self.workload.tasks[task].gap.get_or_insert_with(|| reason.into());
    }

    fn note_outputs(&mut self, task: TaskId, outputs: &[Value]) {
        let Task { outputs: sizes, result, bodies, kept, .. } = &mut self.workload.tasks[task];
        sizes.resize(sizes.len().max(outputs.len()), 0);
        for (size, tensor) in sizes.iter_mut().zip(outputs.iter().map(Value::tensor)) {
            *size = tensor.map_or(0, bytes_of).max(*size);
        }
        if let Some(first) = outputs.first().and_then(Value::tensor).filter(|_| result.is_empty()) {
            *result = first.summary();
        }
        if !bodies.is_empty() {
            *kept = sizes.iter().sum();
        }
    }

    fn call(
        &mut self,
        stage: &Stage,
        node: &Node,
        id: TaskId,
        (kernel, packed): (&Result<Kernel>, Option<usize>),
        inputs: Vec<Value>,
        times: f64,
    ) -> Vec<Value> {
        let is_constant =
            Vec::from_iter(node.inputs.iter().map(|&port| stage.graph.constant(port).is_some()));
        let sizes =
            Vec::from_iter(inputs.iter().map(|input| input.tensor().map_or(0, Tensor::footprint)));
        let is_first = self.workload.tasks[id].work.runs == 0.0;
        let reads_only_shapes = node.traits.reads_only_shapes;
        let is_pure =
            node.label.is_none() && self.cpu.ops.get(&node.op).is_some_and(|op| !op.stateful);
        let outcome = kernel.as_ref().map_err(Clone::clone).and_then(|kernel| {
            let call =
                ProbeCall { kernel, reads_only_shapes, is_pure, packed, is_constant, is_first };
            self.probe.dry_run(&call, inputs)
        });
        let largest = self.workload.tasks[id]
            .inputs
            .iter()
            .rev()
            .max_by_key(|&&port| self.workload.bytes(port))
            .copied();
        let task = &mut self.workload.tasks[id];
        match outcome {
            Ok(outcome) => {
                task.work.add(&outcome.work, times);
                (task.kept, task.scratch) =
                    (task.kept.max(outcome.kept), task.scratch.max(outcome.scratch));
                // An output that needed no memory of its own is a view, or was written over its
                // input.
                let is_large = |output: &Value| output.tensor().is_some_and(|it| bytes_of(it) > 32);
                if outcome.kept == 0 && outcome.outputs.iter().any(is_large) {
                    task.borrows = largest;
                }
                task.gap = task.gap.take().or(outcome.doubt);
                outcome.outputs
            }
            Err(error) => {
                // A node costs at least a step, and a look at its inputs.
                let (value_bytes, weight_bytes) =
                    (sizes.iter().sum::<usize>() as f64, packed.unwrap_or(0) as f64);
                task.work
                    .add(&Work { runs: 1.0, value_bytes, weight_bytes, ..Work::default() }, times);
                self.doubt(id, error.message());
                Vec::new()
            }
        }
    }

    fn follow(
        &mut self,
        flow: Flow,
        task: TaskId,
        bodies: &[Stage],
        mut inputs: Vec<Value>,
        times: f64,
    ) -> Vec<Value> {
        let chosen = match flow {
            Flow::While => return self.repeat((task, bodies), inputs, times),
            Flow::Call => Some(0),
            Flow::If | Flow::Case => {
                inputs.remove(0).exact().and_then(|value| flow.choose(value, bodies.len()).ok())
            }
        };
        if let Some(body) = chosen {
            return bodies[body].results(self.enter((task, bodies), body, inputs, times));
        }
        self.doubt(task, "which branch it takes is not known, so each counts as equally likely");
        let share = times / bodies.len() as f64;
        let each = |body: usize| {
            bodies[body].results(self.enter((task, bodies), body, inputs.clone(), share))
        };
        let bytes = |results: &Vec<Value>| {
            results.iter().filter_map(Value::tensor).map(bytes_of).sum::<u64>()
        };
        let largest = (0..bodies.len()).map(each).max_by_key(bytes).unwrap_or_default();
        largest.into_iter().map(Value::into_shape_only).collect()
    }
}

/// Whether the tensor may be part of a loop's condition, which is examined after the loop's
/// iteration.
fn is_flag(tensor: &Tensor) -> bool {
    tensor.dtype() == DType::Bool && tensor.rank() == 0
}
