//! One device's part of a run, which follows that device's script.
//!
//! A part is in one place at a time: in a message, in its actor's handler, on a compute thread, or
//! parked in its run until a tensor comes.

use std::sync::Arc;
use std::time::Instant;

use smallvec::SmallVec;
use tracing::Span;

use super::Run;
use super::deferred::{DeferredKind, DeferredWork};
use super::rendezvous::RecvOutcome;
use super::turn::{FirstTurn, HandlerShare, LaterTurn, TurnObserver};
use crate::actors::device::{CompiledPart, Deliver, DeviceShared, Execute};
use crate::actors::done::stopped;
use crate::actors::simulator::{FaultPoint, LinkMessage, RunEvent};
use crate::backend::{Execution, Program};
use crate::error::{Result, ensure};
use crate::kernels::Operand;
use crate::partition::{ArgumentSlot, ScriptStep};
use crate::tensor::Tensor;

/// How many segments and backward jumps a part takes before it gives up its actor's thread.
const STEPS_PER_MESSAGE: usize = 16;

/// The compiled segments. Only the device's actor has them.
pub type Programs = [Arc<dyn Program>];

/// A position in one device's script, with the values that the script has in its slots.
pub struct Part {
    /// This is taken when the part ends. A part that is dropped before then ends with an error.
    run: Option<Arc<Run>>,
    pub part_index: usize,
    slots: Vec<Tensor>,
    /// The index of the current step.
    next: usize,
    has_begun: bool,
    deferred: Option<DeferredWork>,
    pub span: Span,
}

/// Why a part cannot go on where it is.
enum Suspension {
    /// The next step is a segment, and only the device's actor has the programs.
    NeedsActor,
    /// A segment was too long for its first turn.
    Paused {
        execution: Box<dyn Execution>,
        share: HandlerShare,
        first_turn_work: usize,
    },
    /// The device is busy with the last segment until this moment.
    BusyUntil(Instant),
    /// The part has taken its [`STEPS_PER_MESSAGE`].
    OutOfSteps,
    Receiving {
        channel: usize,
    },
    Finished(Vec<Tensor>),
}

impl Part {
    pub fn new(run: Arc<Run>, part_index: usize, arguments: &[Tensor], parent: &Span) -> Box<Self> {
        let compiled = &run.executable.parts[part_index];
        let mut slots = vec![Tensor::default(); compiled.script.slots];
        for &ArgumentSlot { argument, slot } in &compiled.script.arguments {
            slots[slot] = arguments[argument].clone();
        }
        let device = compiled.device_shared().device.info().full_name();
        let span = tracing::info_span!(parent: parent, "partition", device);
        Box::new(Self {
            run: Some(run),
            part_index,
            slots,
            next: 0,
            has_begun: false,
            deferred: None,
            span,
        })
    }

    pub fn run(&self) -> &Arc<Run> {
        self.run.as_ref().expect("a part that has ended is dropped")
    }

    pub fn compiled(&self) -> &CompiledPart {
        &self.run().executable.parts[self.part_index]
    }

    /// Sends the part from the caller to its device.
    pub fn dispatch(self: Box<Self>, shared: &DeviceShared) {
        shared.host().transmit(
            self,
            |part| LinkMessage::Start { to: shared.device.clone(), bytes: bytes_of(&part.slots) },
            |part, _| part.send_to_actor(),
        );
    }

    /// Sends the results from the device back to the caller.
    fn finish(self: Box<Self>, shared: &DeviceShared, results: Vec<Tensor>) {
        let describe = |(part, results): &(Box<Self>, Vec<Tensor>)| {
            let bytes = if part.run().keeps_results { 0 } else { bytes_of(results) };
            LinkMessage::Results { from: shared.device.clone(), bytes }
        };
        shared
            .host()
            .transmit((self, results), describe, |(part, results), _| part.end(Ok(results)));
    }

    /// Sends the part to its device's actor.
    fn send_to_actor(self: Box<Self>) {
        let run = self.run().clone();
        run.executable.parts[self.part_index].address().do_send(Execute(self));
    }

    pub fn end(mut self: Box<Self>, outcome: Result<Vec<Tensor>>) {
        let (Some(run), part_index) = (self.run.take(), self.part_index) else { return };
        // The part is freed before the callback, so that a caller who has its answer sees the
        // memory back.
        drop(self);
        outcome.iter().for_each(|results| Tensor::leave_device(results.iter()));
        run.end_part(part_index, outcome);
    }

    /// Follows the script as far as possible. `arrived` is the tensor that the part was parked for,
    /// if any, and `programs` is given only on the actor's thread.
    pub fn proceed(mut self: Box<Self>, mut arrived: Option<Tensor>, programs: Option<&Programs>) {
        let (run, mut steps_left) = (self.run().clone(), STEPS_PER_MESSAGE);
        let (shared, span) = (run.device_shared(self.part_index), self.span.clone());
        loop {
            let suspension = run.start().and_then(|()| {
                let suspension = span
                    .in_scope(|| self.take_steps(&run, arrived.take(), programs, &mut steps_left));
                suspension.map_err(|error| error.within(shared.device.name()))
            });
            return match suspension {
                Err(error) => self.end(Err(error)),
                Ok(Suspension::Finished(results)) if programs.is_some() => {
                    shared.spawner.spinner.hold_wakes(|| self.finish(shared, results))
                }
                Ok(Suspension::Finished(results)) => self.finish(shared, results),
                Ok(Suspension::BusyUntil(moment)) => {
                    shared.host().run_at(moment, || self.proceed(None, None))
                }
                Ok(Suspension::NeedsActor) => self.send_to_actor(),
                Ok(Suspension::Paused { execution, share, first_turn_work }) => {
                    run.expect_delay(self.part_index);
                    let turn = LaterTurn { execution, part: self };
                    match share {
                        HandlerShare::Least => turn.queue_brief(),
                        HandlerShare::Brief => turn.queue(first_turn_work),
                    }
                }
                // A message straight back to the actor would not let the other actors on this
                // thread run.
                Ok(Suspension::OutOfSteps) => {
                    run.expect_delay(self.part_index);
                    let job = || self.send_to_actor();
                    let spawn = |job| shared.pool.spawn(Box::new(job));
                    shared.host().after_work(&shared.device, 0, job, spawn);
                }
                Ok(Suspension::Receiving { channel }) => match run.receive(self, channel) {
                    RecvOutcome::Parked => {}
                    RecvOutcome::Arrived(part, tensor) => {
                        (self, arrived) = (part, Some(tensor));
                        continue;
                    }
                },
            };
        }
    }

    fn take_steps(
        &mut self,
        run: &Arc<Run>,
        mut arrived: Option<Tensor>,
        programs: Option<&Programs>,
        steps_left: &mut usize,
    ) -> Result<Suspension> {
        let compiled = &run.executable.parts[self.part_index];
        let shared = compiled.device_shared();
        if !std::mem::replace(&mut self.has_begun, true) {
            run.call.record(RunEvent::PartitionStarted(&shared.device));
            shared.guard(|| shared.check_fault(FaultPoint::Run))?;
        }
        loop {
            if self.deferred.is_some() {
                // What arrived was only a wake-up, not a value.
                arrived = None;
                if !self.collect_deferred(run)? {
                    return Ok(Suspension::Receiving { channel: compiled.script.wake_channel() });
                }
            }
            let step = &compiled.script.steps[self.next];
            if let Some(fetch) =
                DeferredWork::fetch_operands(step, &self.slots, run, self.part_index)
            {
                self.deferred = Some(fetch);
            } else if let Some(suspension) =
                self.take_step(run, step, &mut arrived, programs, steps_left)?
            {
                return Ok(suspension);
            }
        }
    }

    /// Stores the results of the deferred work if they have come, and returns whether they have.
    fn collect_deferred(&mut self, run: &Run) -> Result<bool> {
        let compiled = &run.executable.parts[self.part_index];
        let Some(deferred) = &mut self.deferred else { return Ok(true) };
        let Some(values) = deferred.poll(run, compiled.device_shared())? else { return Ok(false) };
        match self.deferred.take().expect("it was just polled").kind {
            DeferredKind::Segment => self.store(compiled, values)?,
            DeferredKind::Fetch(slots) => self.fill(&slots, values),
        }
        Ok(true)
    }

    /// Takes the current step, whose operands have been fetched. Returns `None` if the part can go
    /// on.
    #[inline]
    fn take_step(
        &mut self,
        run: &Arc<Run>,
        step: &ScriptStep,
        arrived: &mut Option<Tensor>,
        programs: Option<&Programs>,
        steps_left: &mut usize,
    ) -> Result<Option<Suspension>> {
        let (shared, mut jump) = (run.device_shared(self.part_index), 1);
        match step {
            ScriptStep::RunSegment { .. } | ScriptStep::Jump(..0) if *steps_left == 0 => {
                return Ok(Some(Suspension::OutOfSteps));
            }
            ScriptStep::RunSegment { segment, inputs, stays, .. } => {
                let Some(programs) = programs else { return Ok(Some(Suspension::NeedsActor)) };
                *steps_left -= 1;
                return self.start_segment(run, &programs[*segment], inputs, *stays);
            }
            ScriptStep::Send { value, to, channel } => {
                let (tensor, to, channel) = (value.take(&mut self.slots), *to, *channel);
                run.tracer.as_ref().inspect(|tracer| tracer.sent(shared, to, channel));
                send(run, shared, Deliver { run: run.clone(), to, channel, tensor });
            }
            ScriptStep::Receive { channel, slot } => {
                let Some(mut tensor) = arrived.take() else {
                    return Ok(Some(Suspension::Receiving { channel: *channel }));
                };
                run.tracer
                    .as_ref()
                    .inspect(|it| it.received(shared, self.part_index, *channel, &tensor));
                tensor.charge_to(shared.device.memory())?;
                self.slots[*slot] = tensor;
            }
            ScriptStep::Assign { inputs, outputs } => {
                let values: SmallVec<[_; 4]> = self.take(inputs);
                self.fill(outputs, values);
            }
            ScriptStep::Jump(distance) => {
                *steps_left -= usize::from(*distance < 0);
                jump = *distance;
            }
            ScriptStep::Branch { flow, selector, jumps, about } => {
                let way = flow.choose(&selector.take(&mut self.slots), jumps.len());
                jump = jumps[way.map_err(|error| error.within(about))?];
            }
            ScriptStep::Return(results) => {
                return Ok(Some(Suspension::Finished(self.take(results))));
            }
        }
        self.next = self.next.wrapping_add_signed(jump);
        Ok(None)
    }

    /// Gives a segment its first turn, on the actor's thread.
    #[inline]
    fn start_segment(
        &mut self,
        run: &Arc<Run>,
        program: &Arc<dyn Program>,
        inputs: &[Operand],
        stays: bool,
    ) -> Result<Option<Suspension>> {
        let compiled = &run.executable.parts[self.part_index];
        let shared = compiled.device_shared();
        let observer = TurnObserver::new(shared, run.tracer.as_ref());
        let share = HandlerShare::of(run, shared);
        match observer.first_turn(program, self.take(inputs), share, stays || run.keeps_results)? {
            FirstTurn::Finished(results) => self.store(compiled, results)?,
            FirstTurn::Paused(execution) => {
                let first_turn_work = observer.work();
                return Ok(Some(Suspension::Paused { execution, share, first_turn_work }));
            }
            FirstTurn::Deferred(results) => {
                self.deferred =
                    Some(DeferredWork::new(DeferredKind::Segment, results, run, self.part_index));
            }
        }
        Ok(shared.host().busy_until(&shared.device, observer.work()).map(Suspension::BusyUntil))
    }

    fn fill(&mut self, slots: &[usize], values: impl IntoIterator<Item = Tensor>) {
        slots.iter().zip(values).for_each(|(&slot, value)| self.slots[slot] = value);
    }

    fn take<C: FromIterator<Tensor>>(&mut self, operands: &[Operand]) -> C {
        operands.iter().map(|operand| operand.take(&mut self.slots)).collect()
    }

    /// Stores the results of the current segment, and moves to the next step.
    pub fn store(&mut self, compiled: &CompiledPart, results: Vec<Tensor>) -> Result<()> {
        let ScriptStep::RunSegment { outputs, .. } = &compiled.script.steps[self.next] else {
            unreachable!("only a segment has results")
        };
        let (given, wanted) = (results.len(), outputs.len());
        ensure!(given == wanted, Internal, "the backend returned {given} results, not {wanted}");
        for (&slot, mut result) in outputs.iter().zip(results) {
            if compiled.script.holds_values() {
                result.charge_to(compiled.device_shared().device.memory())?;
            }
            self.slots[slot] = result;
        }
        self.next += 1;
        Ok(())
    }
}

impl Drop for Part {
    fn drop(&mut self) {
        if let Some(run) = self.run.take() {
            self.slots.clear();
            self.deferred = None;
            run.end_part(self.part_index, Err(run.check().err().unwrap_or_else(stopped)));
        }
    }
}

fn bytes_of(tensors: &[Tensor]) -> usize {
    tensors.iter().map(Tensor::footprint).sum()
}

/// Sends a tensor to the actor of another device of the run.
fn send(run: &Run, sender: &DeviceShared, message: Deliver) {
    let (from, to) = (&sender.device, &run.device_shared(message.to).device);
    run.call.record(RunEvent::TensorSent { from, to, tensor: &message.tensor });
    let describe = |message: &Deliver| LinkMessage::Tensor {
        from: from.clone(),
        to: to.clone(),
        bytes: message.tensor.footprint(),
    };
    sender.host().transmit(message, describe, |message, outcome| {
        let run = message.run.clone();
        match outcome {
            Ok(()) => run.executable.parts[message.to].address().do_send(message),
            Err(error) => run.lose_link(error),
        }
    });
}
