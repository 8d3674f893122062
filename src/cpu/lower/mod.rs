//! Turns a graph into steps over numbered slots. Loops and branches become jumps.
//!
//! Lowering also plans memory. Each value's last reader is marked, and may overwrite the value in
//! place. After that reader the buffer goes back to the arena, and the slot to the next value.

mod forks;

use std::collections::HashMap;

use uuid::Uuid;

use super::custom::take_custom_kernels;
use super::execute::{Action, CpuProgram, LoweredGraph, Step, Subroutine};
use super::fork::Fork;
use super::fuse::fuse;
use super::fused_step::FusedStep;
use super::halves::widen_halves;
use super::in_place::{copying, read_before_writing, slices_to_copy};
use super::layers::Layers;
use super::regions::Regions;
use super::rewrite::bypass_identities;
use super::weights::Lease;
use super::{CpuBackend, CpuContext};
use crate::backend::Partition;
use crate::device::Device;
use crate::error::Result;
use crate::graph::{Flow, Graph, Node, Port};
use crate::kernels::{Context, Operand, ScalarOp, Variables};
use crate::tensor::Arena;

/// The limit on the search for slots that an assignment both reads and writes.
const MAX_MOVED: usize = 64;

pub fn lower(backend: &CpuBackend, partition: Partition) -> Result<CpuProgram> {
    let Partition { graph, model, fuses, .. } = partition;
    let CpuBackend { cpu, device, weights } = backend;
    let variables =
        &|container: &str, name: &str| device.resources().variable(container, name, model);
    let mut lowering = Lowering {
        cpu,
        device,
        model,
        variables,
        fuses,
        subroutines: HashMap::new(),
        lease: Lease::new(weights.clone())?,
        steps: Vec::new(),
        forks: Vec::new(),
        slots: Slots::default(),
    };
    // The arguments arrive in the first slots.
    let parameters = graph.parameters.len();
    let arguments = lowering.slots.take(parameters).into_iter().map(Operand::LastUse).collect();
    let results = lowering.graph(graph, arguments)?.operands;
    let Lowering { steps, forks, slots, lease, .. } = lowering;
    Ok(CpuProgram::new(
        backend,
        LoweredGraph { steps, forks, parameters, slots: slots.count, results },
        lease,
    ))
}

#[derive(Default)]
struct Slots {
    count: usize,
    free: Vec<usize>,
    /// Slots that a loop or branch in progress will write or read again.
    reserved: Vec<usize>,
}

impl Slots {
    fn take(&mut self, count: usize) -> Vec<usize> {
        let mut next = || {
            self.free.pop().unwrap_or_else(|| {
                self.count += 1;
                self.count - 1
            })
        };
        (0..count).map(|_| next()).collect()
    }

    fn give_back(&mut self, slots: &[usize]) {
        self.free.extend(slots.iter().filter(|slot| !self.reserved.contains(slot)));
    }
}

/// The values of one graph. [`Operand::LastUse`] marks the values that the graph owns.
struct Values {
    operands: HashMap<Port, Operand>,
    reads_left: HashMap<Port, usize>,
}

/// One step's inputs, and the slots that are dead after the step.
#[derive(Default)]
struct Reads {
    operands: Vec<Operand>,
    dying: Vec<usize>,
}

impl Values {
    fn of(graph: &Graph) -> Self {
        let mut reads_left = HashMap::new();
        for &port in graph.nodes.iter().flat_map(|node| &node.inputs).chain(&graph.results) {
            *reads_left.entry(port).or_default() += 1;
        }
        Self { operands: HashMap::new(), reads_left }
    }

    /// Records a value. Returns the value's slot if the graph owns the value and nothing will read
    /// it.
    fn define(&mut self, port: Port, operand: Operand) -> Option<usize> {
        match (self.reads_left.contains_key(&port), &operand) {
            (false, Operand::LastUse(slot)) => Some(*slot),
            _ => self.operands.insert(port, operand).and(None),
        }
    }

    fn read(&mut self, ports: &[Port]) -> Reads {
        // A value that this step reads twice is not moved, even on its last use.
        let only_read: Vec<bool> = ports.iter().map(|port| self.reads_left[port] == 1).collect();
        let mut reads = Reads::default();
        for (port, only_read) in ports.iter().zip(only_read) {
            let left = self.reads_left.entry(*port).and_modify(|left| *left -= 1).or_default();
            reads.operands.push(match self.operands[port] {
                Operand::LastUse(slot) => {
                    reads.dying.extend((*left == 0).then_some(slot));
                    if only_read { Operand::LastUse(slot) } else { Operand::Slot(slot) }
                }
                ref borrowed => borrowed.clone(),
            });
        }
        reads
    }
}

struct Lowering<'a> {
    cpu: &'a CpuContext,
    device: &'a Device,
    model: Uuid,
    variables: &'a Variables<'a>,
    fuses: bool,
    /// The recursive calls around the nodes being lowered, by their callee.
    subroutines: HashMap<usize, Subroutine>,
    lease: Lease,
    steps: Vec<Step>,
    forks: Vec<Fork>,
    slots: Slots,
}

impl Lowering<'_> {
    /// Emits a graph and returns the reads of its results.
    fn graph(&mut self, mut graph: Graph, arguments: Vec<Operand>) -> Result<Reads> {
        let CpuContext { ops, simd, pool, budget, .. } = self.cpu;
        if self.fuses {
            widen_halves(&mut graph, &|node| !self.cpu.custom.has_any(node))?;
        }
        read_before_writing(ops, &mut graph);
        let custom = take_custom_kernels(self.cpu, self.device, self.model, &mut graph)?;
        bypass_identities(&mut graph);
        let fused = self.fuses.then(|| {
            let arena = &mut Arena::for_weights(budget.clone());
            let adopt = &mut |packed| self.lease.adopt(packed);
            fuse(&Context::new(*simd, pool, arena), ops, &mut graph, adopt)
        });
        let Regions { mut kernels, fused_steps: mut ahead, divided: mut layers, mut forks } =
            Regions::find(ops, &mut graph, custom, fused.transpose()?);
        if pool.threads() == 1 {
            forks.clear();
        }
        let (mut open, mut divided, mut open_forks) = (None, None, Vec::new());
        let (mut values, copied) = (Values::of(&graph), slices_to_copy(&graph));
        let unread = graph
            .parameters
            .iter()
            .zip(arguments)
            .filter_map(|(&node, operand)| values.define(Port::first(node), operand));
        let unread = unread.collect();
        self.release(unread);

        for id in 0..graph.nodes.len() {
            for region in forks.remove(&id).unwrap_or_default() {
                open_forks.extend(self.begin_fork(region, &graph, &values));
            }
            let mut node = std::mem::replace(&mut graph.nodes[id], Node::join("", Vec::new()));
            if let Some(value) = node.value() {
                let value = self
                    .lease
                    .adopt(value.clone())
                    .map_err(|error| error.within(node.describe()))?;
                values.define(Port::first(id), Operand::Constant(value));
                continue;
            }
            if matches!(node.op.as_str(), "NoOp" | Node::PARAMETER) {
                continue;
            }
            if let Some(Layers { input, last }) = layers.remove(&id)
                && let Operand::LastUse(input) = values.operands[&input]
            {
                let step = self.push_bare(Action::Divide(input), &node);
                divided = Some((last, input, step + 1));
            }
            if let Some(fused_step) = ahead.remove(&id) {
                open = Some((self.jump(Reads::default(), &fused_step.about), fused_step));
            }
            let (reads, outputs) = (values.read(&node.inputs), self.slots.take(node.outputs));
            let define =
                |(index, &slot)| values.define(Port { node: id, index }, Operand::LastUse(slot));
            let unread: Vec<_> = outputs.iter().enumerate().filter_map(define).collect();
            let rejoin = divided.take_if(|(last, ..)| *last == id);
            let rejoin =
                rejoin.map(|(_, input, start)| Action::Rejoin { result: outputs[0], input, start });
            let bodies = std::mem::take(&mut node.bodies);
            match Flow::of(&node.op) {
                Some(Flow::While) => self.repeat(&node, bodies, reads, &outputs)?,
                Some(Flow::Call) => self.call(&node, bodies, reads, outputs)?,
                Some(flow) => self.branch(&node, flow, bodies, reads, &outputs)?,
                None if node.op == Node::RECURSE => self.enter(&node, reads, outputs),
                None => {
                    let special = kernels.remove(&id);
                    let scalar = ScalarOp::named(&node.op).filter(|_| special.is_none());
                    let kernel = special.map_or_else(|| ops.build(&node, self.variables), Ok);
                    let kernel = kernel.map_err(|error| error.within(node.describe()))?;
                    let kernel = if copied.contains(&id) { copying(kernel) } else { kernel };
                    self.push(
                        Action::Call { kernel, label: node.label().into(), scalar },
                        reads,
                        outputs,
                        node.describe(),
                    );
                }
            }
            if let Some(rejoin) = rejoin {
                self.push_bare(rejoin, &node);
            }
            self.release(unread);
            if let Some((step, fused_step)) = open.take_if(|(_, fused_step)| fused_step.last == id)
            {
                self.complete(step, fused_step, &values);
            }
            self.end_branches(&mut open_forks, id + 1, &values);
        }
        Ok(values.read(&graph.results))
    }

    /// Fills in the step that precedes a fused sequence, so that the step leaves the slots as the
    /// sequence would.
    fn complete(&mut self, step: usize, fused_step: FusedStep, values: &Values) {
        let (FusedStep { rowwise, results, about, .. }, past) = (fused_step, self.steps.len());
        let step = &mut self.steps[step];
        step.inputs = rowwise.inputs.iter().map(|port| values.operands[port].clone()).collect();
        for (port, input) in rowwise.inputs.iter().zip(&mut step.inputs) {
            if let Operand::LastUse(slot) = *input {
                step.dying.extend((values.reads_left[port] == 0).then_some(slot));
                *input = Operand::Slot(slot);
            }
        }
        step.outputs = results.iter().filter_map(|port| values.operands[port].slot()).collect();
        step.action = Action::FusedStep {
            rowwise: Box::new(rowwise),
            label: about.label().into(),
            target: past,
        };
    }

    fn push(&mut self, action: Action, reads: Reads, outputs: Vec<usize>, about: String) -> usize {
        self.slots.give_back(&reads.dying);
        let (inputs, outputs, dying) =
            (reads.operands.into(), outputs[..].into(), reads.dying[..].into());
        self.steps.push(Step { action, inputs, outputs, dying, about: about.into() });
        self.steps.len() - 1
    }

    /// Emits a step with no inputs or outputs.
    fn push_bare(&mut self, action: Action, about: &Node) -> usize {
        self.push(action, Reads::default(), Vec::new(), about.describe())
    }

    fn assign(&mut self, reads: Reads, outputs: Vec<usize>) {
        if !outputs.is_empty() || !reads.dying.is_empty() {
            let is_free = |input: &Operand| matches!(input, Operand::LastUse(slot) if !outputs.contains(slot));
            let is_simple = outputs.len() <= MAX_MOVED && reads.operands.iter().all(is_free);
            let action = if is_simple { Action::Move } else { Action::Assign };
            self.push(action, reads, outputs, String::new());
        }
    }

    fn release(&mut self, dying: Vec<usize>) {
        self.assign(Reads { operands: Vec::new(), dying }, Vec::new());
    }

    /// Emits a jump whose target is filled in later.
    fn jump(&mut self, reads: Reads, about: &Node) -> usize {
        self.push(Action::Jump(0), reads, Vec::new(), about.describe())
    }

    fn call(
        &mut self,
        node: &Node,
        mut bodies: Vec<Graph>,
        reads: Reads,
        outputs: Vec<usize>,
    ) -> Result<()> {
        let (body, parameters) = (bodies.remove(0), self.slots.take(reads.operands.len()));
        let arguments = parameters.iter().copied().map(Operand::LastUse).collect();
        let Some(callee) = node.callee() else {
            self.assign(reads, parameters);
            let results = self.graph(body, arguments)?;
            self.assign(results, outputs);
            return Ok(());
        };
        // The body lies behind the step that enters it and a jump past it.
        let subroutine = Subroutine { start: self.steps.len() + 2, parameters: parameters.into() };
        self.subroutines.insert(callee, subroutine);
        self.enter(node, reads, outputs);
        let past = self.jump(Reads::default(), node);
        let results = self.graph(body, arguments)?;
        self.push(Action::Return, results, Vec::new(), node.describe());
        self.steps[past].action = Action::Jump(self.steps.len());
        Ok(())
    }

    fn enter(&mut self, node: &Node, reads: Reads, outputs: Vec<usize>) {
        let subroutine = node.callee().and_then(|callee| self.subroutines.get(&callee).cloned());
        let subroutine = subroutine.expect("a recursion lies inside its call");
        self.push(Action::Enter(subroutine), reads, outputs, node.describe());
    }

    /// Emits a loop, whose variables live in its output slots throughout.
    fn repeat(
        &mut self,
        node: &Node,
        bodies: Vec<Graph>,
        initial: Reads,
        variables: &[usize],
    ) -> Result<()> {
        let [condition, mut body] =
            <[Graph; 2]>::try_from(bodies).expect("a loop has a condition and a body");
        self.assign(initial, variables.to_vec());
        let reserved = self.slots.reserved.len();
        self.slots.reserved.extend(variables);

        let top = self.steps.len();
        let verdict =
            self.graph(condition, variables.iter().copied().map(Operand::Slot).collect())?;
        let test = self.jump(verdict, node);
        // The body only borrows the variables that it passes through unchanged.
        let changing: Vec<bool> =
            (0..variables.len()).map(|index| !body.passes_through(index)).collect();
        let lend =
            |(&slot, &changes)| if changes { Operand::LastUse(slot) } else { Operand::Slot(slot) };
        let changed = (0..variables.len()).filter(|&index| changing[index]);
        body.results = changed.clone().map(|index| body.results[index]).collect();
        let next = self.graph(body, variables.iter().zip(&changing).map(lend).collect())?;
        self.assign(next, changed.map(|index| variables[index]).collect());
        self.push(Action::Jump(top), Reads::default(), Vec::new(), String::new());
        self.steps[test].action = Action::JumpUnless(self.steps.len());
        self.slots.reserved.truncate(reserved);
        Ok(())
    }

    fn branch(
        &mut self,
        node: &Node,
        flow: Flow,
        bodies: Vec<Graph>,
        mut reads: Reads,
        outputs: &[usize],
    ) -> Result<()> {
        // Each branch gets the same arguments, and frees those that it owns.
        let reserved = self.slots.reserved.len();
        self.slots.reserved.extend(&reads.dying);
        let test =
            self.jump(Reads { operands: vec![reads.operands.remove(0)], dying: Vec::new() }, node);
        let (mut starts, mut exits) = (Vec::new(), Vec::new());
        for body in bodies {
            starts.push(self.steps.len());
            let results = self.graph(body, reads.operands.clone())?;
            self.assign(results, outputs.to_vec());
            exits.push(self.jump(Reads::default(), node));
        }
        self.steps[test].action = if flow == Flow::If {
            Action::JumpUnless(starts[1])
        } else {
            Action::Switch(starts.into())
        };
        for exit in exits {
            self.steps[exit].action = Action::Jump(self.steps.len());
        }
        self.slots.reserved.truncate(reserved);
        self.release(reads.dying);
        Ok(())
    }
}
