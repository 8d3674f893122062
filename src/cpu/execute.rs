//! The executor: a synchronous loop over steps, which can pause between any two.

use std::sync::Arc;

use smallvec::SmallVec;

use super::fork::{Fork, Forks, Work};
use super::images::Parts;
use super::weights::Lease;
use super::{CpuBackend, CpuContext};
use crate::backend::{Execution, Program, Turn};
use crate::error::{Error, Result, catch_panic, ensure};
use crate::graph::{Flow, is_true};
use crate::kernels::{
    Args, Context, FusedRowwise, Kernel, Operand, RowwisePlan, ScalarOp, TinyValues,
};
use crate::tensor::{DType, IdleArenas, Reservation, Tensor};

/// The work of a step itself, whatever its tensors.
const STEP_WORK: usize = 50;
/// The work between two checks of whether to pause.
const WORK_BETWEEN_CHECKS: usize = 20_000;

/// How deep a recursion may go.
const MAX_FRAMES: usize = 10_000;

pub enum Action {
    /// Calls a kernel.
    Call {
        kernel: Kernel,
        label: Box<str>,
        /// A quicker form of the op, for scalar inputs.
        scalar: Option<ScalarOp>,
    },
    /// Does the work of the steps up to `target` and jumps there, or else does nothing.
    FusedStep {
        rowwise: Box<FusedRowwise>,
        label: Box<str>,
        target: usize,
    },
    /// Moves all the inputs to the outputs at once.
    Assign,
    /// Like `Assign`, for inputs that all die here and are in no output's slot.
    Move,
    /// If the batch in this slot is large, replaces the batch with its first part.
    Divide(usize),
    /// Takes a part's result from the slot `result`. Then puts the next part in the slot `input`
    /// and jumps to `start`, or after the last part puts the joined results in `result`.
    Rejoin {
        result: usize,
        input: usize,
        start: usize,
    },
    /// Begins the fork of this index, and may run all its steps on several threads.
    Fork(usize),
    /// Follows a branch of the fork of this index.
    EndBranch(usize),
    Jump(usize),
    /// Jumps if the input is false, by the rules of `If` and `While`.
    JumpUnless(usize),
    /// Jumps to the target that the input selects, or to the last if it is out of range.
    Switch(Box<[usize]>),
    /// Sets the slots aside, and goes to a recursive function with the inputs in new slots.
    Enter(Subroutine),
    /// Goes back to the last `Enter`, and makes this step's inputs the outputs of that `Enter`.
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
    /// The slots that are emptied after the inputs are read and before the outputs are written.
    pub dying: SmallVec<[usize; 2]>,
    /// Names the node in errors.
    pub about: Box<str>,
}

pub struct LoweredGraph {
    pub steps: Vec<Step>,
    pub forks: Vec<Fork>,
    pub parameters: usize,
    pub slots: usize,
    pub results: Vec<Operand>,
}

pub struct CpuProgram {
    pub cpu: Arc<CpuContext>,
    pub plan: LoweredGraph,
    pub arenas: Arc<IdleArenas>,
    _weights: Lease,
}

impl CpuProgram {
    pub fn new(backend: &CpuBackend, plan: LoweredGraph, weights: Lease) -> Self {
        let arenas = IdleArenas::new(backend.device.memory());
        Self { cpu: backend.cpu.clone(), plan, arenas, _weights: weights }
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
        Ok(Box::new(CpuExecution { program: self, state: State::new(slots, 0) }))
    }
}

struct CpuExecution {
    program: Arc<CpuProgram>,
    state: State,
}

pub struct State {
    pub slots: Vec<Tensor>,
    pub next: usize,
    pub forks: Forks,
    /// The `Enter` steps that have not returned, each with its slots.
    callers: Vec<(usize, Vec<Tensor>, Reservation)>,
    /// The batch that is being divided, between a `Divide` and its last `Rejoin`.
    parts: Option<Box<Parts>>,
}

impl Execution for CpuExecution {
    fn advance(&mut self, turn: Turn<'_>) -> Result<Option<Vec<Tensor>>> {
        let (CpuProgram { cpu, plan, arenas, .. }, state) = (&*self.program, &mut self.state);
        let mut arena = arenas.take();
        let cx = Context::new(cpu.simd, &cpu.pool, &mut arena);
        let cx = if turn.is_brief() {
            cx.brief(turn.allowance)
        } else {
            cx.cancelled_by(turn.is_cancelled)
        };
        // A kernel's panic fails its run. It says nothing about the device.
        let outcome =
            catch_panic(|| state.run(&self.program, plan.steps.len(), &cx, turn)).flatten();
        if let Ok(true) = outcome {
            state.compact(&plan.results, &cx);
        }
        // A step that ran out of allowance has done nothing, and is the first of the next turn.
        let outcome = if cx.is_exhausted() { Ok(false) } else { outcome };
        turn.observer.inspect(|observer| observer.count_work(cx.work_done()));
        state.forks.earlier_work = state.forks.earlier_work + Work::of(&cx);
        if let Ok(true) = outcome {
            arena.trim();
        }
        arenas.put_back(arena);
        if !outcome.map_err(|error| state.locate(error, &plan.steps))? {
            return Ok(None);
        }
        let results: Vec<_> =
            plan.results.iter().map(|result| result.take(&mut state.slots)).collect();
        state.slots.clear();

        Ok(Some(results))
    }
}

impl State {
    pub fn new(slots: Vec<Tensor>, next: usize) -> Self {
        Self { slots, next, forks: Forks::default(), callers: Vec::new(), parts: None }
    }

    /// Copies the results that are small views, since whoever keeps one would keep all of its buffer.
    fn compact(&mut self, results: &[Operand], cx: &Context) {
        for slot in results.iter().filter_map(Operand::slot) {
            if self.slots[slot].pins_larger_buffer()
                && let Ok(copy) = cx.copy(&self.slots[slot])
            {
                cx.release(std::mem::replace(&mut self.slots[slot], copy));
            }
        }
    }

    /// Returns whether the run has got to the step `end`.
    pub fn run(
        &mut self,
        program: &CpuProgram,
        end: usize,
        cx: &Context,
        turn: Turn,
    ) -> Result<bool> {
        let (steps, forks) = (&program.plan.steps[..end], &program.plan.forks);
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
                Action::Call { kernel, label: op, scalar } => {
                    turn.observer.map_or(Ok(()), |observer| observer.allow_op(op))?;
                    if !scalar.is_some_and(|scalar| self.compute_scalar(step, scalar)) {
                        self.call(step, kernel, cx, turn.is_brief())?;
                    }
                    turn.observer.inspect(|observer| observer.end_op(op, &step.about));
                }
                Action::FusedStep { rowwise, label: ops, target } => {
                    let Some(layout) = rowwise.plan(&self.args(step, true)) else {
                        self.next = next;
                        continue;
                    };
                    turn.observer.map_or(Ok(()), |observer| observer.allow_op(ops))?;
                    // Without room for all its results, the steps may yet fit one by one.
                    if self.evaluate(step, rowwise, &layout, cx, &mut moving).is_err() {
                        moving.clear();
                        cx.spend(0)?;
                    } else {
                        turn.observer.inspect(|observer| observer.end_op(ops, &step.about));
                        next = *target;
                    }
                    self.next = next;
                    continue;
                }
                Action::Move => {
                    for (input, &to) in step.inputs.iter().zip(&step.outputs) {
                        input.slot().into_iter().for_each(|from| self.slots.swap(from, to));
                    }
                }
                Action::Assign => {
                    moving.extend(step.inputs.iter().map(|input| input.take(&mut self.slots)))
                }
                &Action::Divide(slot) => {
                    // The whole input and the whole result then exist together.
                    let parts = Parts::of(&self.slots[slot]).filter(|_| cx.has_room_to_spare());
                    self.parts = parts.map(Box::new);
                    if let Some(parts) = &self.parts {
                        self.slots[slot] = parts.current()?;
                    }
                }
                &Action::Rejoin { result, input, start } => {
                    next = if self.rejoin(result, input, cx)? { next } else { start }
                }
                &Action::Fork(fork) => match self.fork(&forks[fork], program, cx, turn)? {
                    Some(step) => next = step,
                    None => return Ok(false),
                },
                &Action::EndBranch(fork) => self.end_branch(&forks[fork], cx),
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
            self.release_dying(step, cx);
            self.store(step, &mut moving);
            self.next = next;
        }
        Ok(true)
    }

    #[inline]
    fn args<'a>(&'a mut self, step: &'a Step, keep_inputs: bool) -> Args<'a> {
        Args::new(&step.inputs, &mut self.slots, keep_inputs)
    }

    /// Runs a step's scalar form. Returns whether that form could take the inputs.
    #[inline]
    fn compute_scalar(&mut self, step: &Step, op: ScalarOp) -> bool {
        let ([a, b], &[slot]) = (&step.inputs[..], &step.outputs[..]) else { return false };
        let result = op.apply(a.get(&self.slots), b.get(&self.slots));
        result.inspect(|result| result.store_in(&mut self.slots[slot])).is_some()
    }

    #[inline]
    fn call(&mut self, step: &Step, kernel: &Kernel, cx: &Context, is_brief: bool) -> Result<()> {
        let mut result = kernel(&mut self.args(step, is_brief), cx);
        // The outputs stay where they are until they go to their slots: each move costs a stall.
        let Ok(outputs) = &mut result else { return result.map(drop) };
        // A kernel's output slots are never those of its inputs.
        for (&slot, output) in step.outputs.iter().zip(outputs.iter_mut()) {
            if output.dtype() == DType::String {
                output.charge_strings()?;
            }
            std::mem::swap(&mut self.slots[slot], output);
        }
        Ok(())
    }

    /// Does all of a fused step, or changes no slot.
    #[inline]
    fn evaluate(
        &mut self,
        step: &Step,
        rowwise: &FusedRowwise,
        layout: &RowwisePlan,
        cx: &Context,
        moving: &mut Vec<Tensor>,
    ) -> Result<()> {
        if !layout.is_tiny() {
            rowwise.evaluate(layout, &self.args(step, true), cx, moving)?;
            self.release_dying(step, cx);
            self.store(step, moving);
            return Ok(());
        }
        let mut values = TinyValues::default();
        rowwise.evaluate_tiny(layout, &self.args(step, true), cx, &mut values)?;
        self.release_dying(step, cx);
        for (result, &slot) in step.outputs.iter().enumerate() {
            layout.store(&values, result, &mut self.slots[slot]);
        }
        Ok(())
    }

    #[inline(always)]
    fn release_dying(&mut self, step: &Step, cx: &Context) {
        for &slot in &step.dying {
            if !self.slots[slot].is_inline() {
                cx.release(std::mem::take(&mut self.slots[slot]));
            }
        }
    }

    #[inline(always)]
    fn store(&mut self, step: &Step, values: &mut Vec<Tensor>) {
        if !values.is_empty() {
            for (&slot, value) in step.outputs.iter().zip(values.drain(..)) {
                self.slots[slot] = value;
            }
        }
    }

    /// Returns whether the batch is whole.
    fn rejoin(&mut self, result: usize, input: usize, cx: &Context) -> Result<bool> {
        let Some(parts) = &mut self.parts else { return Ok(true) };
        parts.finish_part(cx, &self.slots[result])?;
        cx.release(std::mem::take(&mut self.slots[result]));
        self.slots[if parts.is_done() { result } else { input }] = parts.current()?;
        Ok(self.parts.take_if(|parts| parts.is_done()).is_some())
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

    /// Names the step that has failed. An input that its kernel had already consumed shows as `_`.
    pub fn locate(&self, error: Error, steps: &[Step]) -> Error {
        let step = &steps[self.next];
        if let Action::Fork(_) = step.action {
            return error;
        }
        let summary = |input: &Operand| match (input, input.get(&self.slots)) {
            (Operand::LastUse(_), tensor) if *tensor == Tensor::default() => "_".to_owned(),
            (_, tensor) => tensor.summary(),
        };
        let inputs = step.inputs.iter().map(summary).collect::<Vec<_>>().join(", ");
        let part =
            self.parts.as_ref().map(|it| format!(", for part of a batch of {}", it.images()));
        error.within(format_args!(
            "{}, with inputs {inputs}{}",
            step.about,
            part.unwrap_or_default()
        ))
    }
}
