//! The executor: a synchronous loop over steps, which can pause between any two.

use std::sync::Arc;

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::weights::Lease;
use super::{CpuBackend, Machine};
use crate::backend::{Execution, Program, Turn};
use crate::error::{Result, catch_panic, ensure};
use crate::graph::{Flow, is_true};
use crate::kernels::{Args, Context, Formula, Kernel, Operand};
use crate::tensor::{Arena, DType, Memory, Reservation, Tensor};

/// The work that a brief turn may do, in the units of [`Context`]: roughly 100 µs.
pub const BRIEF_WORK: usize = 100_000;
/// The work of a step itself, whatever its tensors.
const STEP_WORK: usize = 50;
/// The work between two questions whether to pause.
const WORK_BETWEEN_CHECKS: usize = 20_000;

/// How deep a recursion may go.
const MAX_FRAMES: usize = 10_000;

pub enum Action {
    /// With the op.
    Call(Kernel, Box<str>),
    /// Does the work of the steps up to the target and jumps there, or else does nothing. With
    /// their ops.
    Shortcut(Box<Formula>, Box<str>, usize),
    /// Moves all the inputs to the outputs at once.
    Assign,
    Jump(usize),
    /// Jumps if the input is false, by the rules of `If` and `While`.
    JumpUnless(usize),
    /// Jumps to the target that the input selects, or to the last if it is out of range.
    Switch(Box<[usize]>),
    /// Sets the slots aside, and goes to a recursive function with the inputs in new ones.
    Enter(Subroutine),
    /// Goes back to the last `Enter`, whose outputs the inputs become.
    Return,
}

#[derive(Clone)]
pub struct Subroutine {
    pub start: usize,
    pub parameters: Box<[usize]>,
}

pub struct Step {
    pub action: Action,
    pub inputs: Box<[Operand]>,
    pub outputs: SmallVec<[usize; 2]>,
    /// Slots that are emptied after the inputs are read and before the outputs are written.
    pub dying: SmallVec<[usize; 2]>,
    /// Names the node in errors.
    pub about: Box<str>,
}

pub struct Plan {
    pub steps: Vec<Step>,
    pub parameters: usize,
    pub slots: usize,
    pub results: Vec<Operand>,
}

pub struct CpuProgram {
    machine: Arc<Machine>,
    memory: Memory,
    plan: Plan,
    /// One for each thread that has run the program at the same moment.
    arenas: Mutex<Vec<Arena>>,
    _weights: Lease,
}

impl CpuProgram {
    pub fn new(backend: &CpuBackend, plan: Plan, weights: Lease) -> Self {
        let (machine, memory) = (backend.machine.clone(), backend.device.memory().clone());
        Self { machine, memory, plan, arenas: Mutex::default(), _weights: weights }
    }
}

impl Program for CpuProgram {
    fn start(self: Arc<Self>, mut slots: Vec<Tensor>) -> Result<Box<dyn Execution>> {
        ensure!(
            slots.len() == self.plan.parameters,
            "expected {} arguments, got {}",
            self.plan.parameters,
            slots.len()
        );
        slots.resize_with(self.plan.slots, Tensor::default);
        Ok(Box::new(CpuExecution {
            program: self,
            state: State { slots, next: 0, callers: Vec::new() },
        }))
    }
}

struct CpuExecution {
    program: Arc<CpuProgram>,
    state: State,
}

struct State {
    slots: Vec<Tensor>,
    next: usize,
    /// The `Enter` steps that have not returned, each with its slots.
    callers: Vec<(usize, Vec<Tensor>, Reservation)>,
}

impl Execution for CpuExecution {
    fn advance(&mut self, turn: Turn<'_>) -> Result<Option<Vec<Tensor>>> {
        let (CpuProgram { machine, memory, plan, arenas, .. }, state) =
            (&*self.program, &mut self.state);
        let mut arena = arenas.lock().pop().unwrap_or_else(|| Arena::new(memory.clone()));
        let cx = Context::new(machine.simd, &machine.pool, &mut arena);
        let cx = if turn.is_brief() { cx.with_allowance(BRIEF_WORK) } else { cx };
        // A kernel's panic fails its run. It says nothing about the device.
        let outcome = catch_panic(|| state.run(&plan.steps, &cx, turn)).flatten();
        // A step that ran out of allowance has done nothing, and is the first of the next turn.
        let outcome = if cx.is_exhausted() { Ok(false) } else { outcome };
        turn.watcher.inspect(|watcher| {
            watcher.count_work(if cx.is_exhausted() { BRIEF_WORK } else { cx.spent() })
        });
        if let Ok(true) = outcome {
            arena.trim();
        }
        arenas.lock().push(arena);
        if !outcome.map_err(|error| error.within(state.describe(&plan.steps[state.next])))? {
            return Ok(None);
        }
        let results: Vec<_> =
            plan.results.iter().map(|result| result.take(&mut state.slots)).collect();
        state.slots.clear();

        Ok(Some(results))
    }
}

impl State {
    /// Returns whether the program has finished.
    fn run(&mut self, steps: &[Step], cx: &Context, turn: Turn) -> Result<bool> {
        let mut checked_at = 0;
        let mut moving = Vec::new();
        while let Some(step) = steps.get(self.next) {
            cx.spend(STEP_WORK)?;
            if cx.spent() - checked_at > WORK_BETWEEN_CHECKS {
                if turn.should_pause() {
                    return Ok(false);
                }
                checked_at = cx.spent();
            }
            let mut next = self.next + 1;
            match &step.action {
                Action::Call(kernel, op) => {
                    turn.watcher.map_or(Ok(()), |watcher| watcher.allow_op(op))?;
                    let outputs =
                        kernel(&mut Args::new(&step.inputs, &mut self.slots, turn.is_brief()), cx)?;
                    turn.watcher.inspect(|watcher| watcher.end_op(op, &step.about));
                    // A kernel's output slots are never those of its inputs.
                    for (&slot, output) in step.outputs.iter().zip(outputs) {
                        if output.dtype() == DType::String {
                            output.charge_strings()?;
                        }
                        self.slots[slot] = output;
                    }
                }
                Action::Shortcut(formula, ops, target) => {
                    let args = Args::new(&step.inputs, &mut self.slots, true);
                    let Some(layout) = formula.layout(&args) else {
                        self.next = next;
                        continue;
                    };
                    turn.watcher.map_or(Ok(()), |watcher| watcher.allow_op(ops))?;
                    // Without room for all its results, the steps may yet fit one by one.
                    if formula.evaluate(&layout, &args, cx, &mut moving).is_err() {
                        moving.clear();
                        cx.spend(0)?;
                        self.next = next;
                        continue;
                    }
                    turn.watcher.inspect(|watcher| watcher.end_op(ops, &step.about));
                    next = *target;
                }
                Action::Assign => {
                    moving.extend(step.inputs.iter().map(|input| input.take(&mut self.slots)))
                }
                Action::Jump(target) => next = *target,
                Action::JumpUnless(target) => {
                    next = if is_true(step.inputs[0].get(&self.slots))? { next } else { *target }
                }
                Action::Switch(targets) => {
                    next = targets
                        [Flow::Case.choose(step.inputs[0].get(&self.slots), targets.len())?];
                }
                Action::Enter(subroutine) => {
                    self.enter(step, subroutine, cx)?;
                    continue;
                }
                Action::Return => {
                    self.leave(step, steps);
                    continue;
                }
            }
            for &slot in &step.dying {
                cx.release(std::mem::take(&mut self.slots[slot]));
            }
            if !moving.is_empty() {
                for (&slot, value) in step.outputs.iter().zip(moving.drain(..)) {
                    self.slots[slot] = value;
                }
            }
            self.next = next;
        }
        Ok(true)
    }

    fn enter(&mut self, step: &Step, subroutine: &Subroutine, cx: &Context) -> Result<()> {
        ensure!(
            self.callers.len() < MAX_FRAMES,
            ResourceExhausted,
            "the recursion is more than {MAX_FRAMES} calls deep"
        );
        cx.spend(self.slots.len())?;
        let charge = cx.reserve(size_of_val(&self.slots[..]))?;
        let mut slots = vec![Tensor::default(); self.slots.len()];
        for (&slot, input) in subroutine.parameters.iter().zip(&step.inputs) {
            slots[slot] = input.take(&mut self.slots);
        }
        step.dying.iter().for_each(|&slot| self.slots[slot] = Tensor::default());
        self.callers.push((self.next, std::mem::replace(&mut self.slots, slots), charge));
        self.next = subroutine.start;
        Ok(())
    }

    fn leave(&mut self, step: &Step, steps: &[Step]) {
        let (call, mut slots, _) = self.callers.pop().expect("only a call leads to a return");
        for (&slot, result) in steps[call].outputs.iter().zip(&step.inputs) {
            slots[slot] = result.take(&mut self.slots);
        }
        (self.slots, self.next) = (slots, call + 1);
    }

    /// Names a step that has failed. An input that its kernel had already consumed shows as `_`.
    fn describe(&self, step: &Step) -> String {
        let summary = |input: &Operand| match (input, input.get(&self.slots)) {
            (Operand::LastUse(_), tensor) if *tensor == Tensor::default() => "_".to_owned(),
            (_, tensor) => tensor.summary(),
        };
        format!(
            "{}, with inputs {}",
            step.about,
            step.inputs.iter().map(summary).collect::<Vec<_>>().join(", ")
        )
    }
}
