//! The executor: a synchronous loop over steps, which can pause between any two.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::Machine;
use super::weights::Lease;
use crate::backend::{Execution, Program, Turn};
use crate::error::{Error, Result, ensure};
use crate::kernels::{Args, Context, Kernel, Operand, Variables};
use crate::tensor::{Arena, DType, Tensor};

/// The work that a brief turn may do, in the units of [`Context`]: roughly 100 µs.
const BRIEF_WORK: usize = 100_000;
/// The work of a step itself, whatever its tensors.
const STEP_WORK: usize = 50;
/// The work between two questions whether to pause.
const WORK_BETWEEN_CHECKS: usize = 20_000;

pub enum Action {
    Call(Kernel),
    /// Moves all the inputs to the outputs at once.
    Assign,
    Jump(usize),
    /// Jumps if the input is false, by the rules of `If` and `While`.
    JumpUnless(usize),
    /// Jumps to the target that the input selects, or to the last if it is out of range.
    Switch(Box<[usize]>),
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

pub struct CpuProgram {
    machine: Arc<Machine>,
    steps: Vec<Step>,
    slots: usize,
    results: Vec<Operand>,
    /// One for each thread that has run the program at the same moment.
    arenas: Mutex<Vec<Arena>>,
    _keep_alive: (Arc<Variables>, Lease),
}

impl CpuProgram {
    pub fn new(
        machine: Arc<Machine>,
        steps: Vec<Step>,
        slots: usize,
        results: Vec<Operand>,
        keep_alive: (Arc<Variables>, Lease),
    ) -> Self {
        Self { machine, steps, slots, results, arenas: Mutex::default(), _keep_alive: keep_alive }
    }
}

impl Program for CpuProgram {
    fn start(self: Arc<Self>, mut slots: Vec<Tensor>) -> Box<dyn Execution> {
        slots.resize_with(self.slots, Tensor::default);
        Box::new(CpuExecution { program: self, state: State { slots, next: 0 } })
    }
}

struct CpuExecution {
    program: Arc<CpuProgram>,
    state: State,
}

struct State {
    slots: Vec<Tensor>,
    next: usize,
}

impl Execution for CpuExecution {
    fn advance(&mut self, turn: Turn) -> Result<Option<Vec<Tensor>>> {
        let (program, state) = (&*self.program, &mut self.state);
        let mut arena = program.arenas.lock().pop().unwrap_or_default();
        let cx = Context::new(program.machine.simd, &program.machine.pool, &mut arena);
        let cx = if let Turn::Brief = turn { cx.with_allowance(BRIEF_WORK) } else { cx };
        let outcome = catch_unwind(AssertUnwindSafe(|| state.run(&program.steps, &cx, turn)));
        let outcome = outcome.unwrap_or_else(|payload| Err(Error::from_panic(&*payload)));
        // A step that ran out of allowance has done nothing, and is the first of the next turn.
        let outcome = if cx.is_exhausted() { Ok(false) } else { outcome };
        if let Ok(true) = outcome {
            arena.trim();
        }
        program.arenas.lock().push(arena);
        let finished =
            outcome.map_err(|error| error.within(state.describe(&program.steps[state.next])))?;
        Ok(finished
            .then(|| program.results.iter().map(|result| result.take(&mut state.slots)).collect()))
    }
}

impl State {
    /// Returns whether the program has finished.
    fn run(&mut self, steps: &[Step], cx: &Context, turn: Turn) -> Result<bool> {
        let mut checked_at = 0;
        let mut moving = Vec::new();
        while let Some(step) = steps.get(self.next) {
            cx.spend(STEP_WORK)?;
            if let Turn::Until(should_pause) = turn
                && cx.spent() - checked_at > WORK_BETWEEN_CHECKS
            {
                if should_pause() {
                    return Ok(false);
                }
                checked_at = cx.spent();
            }
            let mut next = self.next + 1;
            match &step.action {
                Action::Call(kernel) => {
                    let outputs = kernel(
                        &mut Args::new(&step.inputs, &mut self.slots, matches!(turn, Turn::Brief)),
                        cx,
                    )?;
                    // A kernel's output slots are never those of its inputs.
                    for (&slot, output) in step.outputs.iter().zip(outputs) {
                        self.slots[slot] = output;
                    }
                }
                Action::Assign => {
                    moving.extend(step.inputs.iter().map(|input| input.take(&mut self.slots)))
                }
                Action::Jump(target) => next = *target,
                Action::JumpUnless(target) => {
                    next = if is_true(step.inputs[0].get(&self.slots))? { next } else { *target }
                }
                Action::Switch(targets) => {
                    let index = step.inputs[0].get(&self.slots);
                    ensure!(index.rank() == 0, "the branch index must be a scalar");
                    next =
                        targets[(index.integer()? as u64).min(targets.len() as u64 - 1) as usize];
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

/// A scalar is true unless it is zero or an empty string. Anything else is true unless it is empty.
fn is_true(condition: &Tensor) -> Result<bool> {
    Ok(match condition.dtype() {
        _ if condition.rank() > 0 => !condition.is_empty(),
        DType::Bool => condition.words()[0],
        DType::String => !condition.words::<Vec<u8>>()[0].is_empty(),
        _ => condition.cast(DType::Bool)?.words()[0],
    })
}
