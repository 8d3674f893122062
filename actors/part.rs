//! One device's part of a run: it follows that device's script.
//!
//! A part is in one place at a time: in a message, in its actor's handler, on a compute thread, or
//! parked in its run until a tensor comes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use smallvec::SmallVec;
use tracing::Span;

use super::handle::Instance;
use super::messages::{Deliver, Execute};
use super::run::{Receipt, Run};
use crate::backend::{Execution, Program, Turn};
use crate::error::{Error, Result, ensure, error};
use crate::kernels::Operand;
use crate::partition::Step;
use crate::tensor::Tensor;

/// How long a run keeps a compute thread while others wait for one. Most runs finish within it,
/// and so are answered in order; an endless loop delays the others by no more.
const TIME_SLICE: Duration = Duration::from_millis(50);
/// The segments and jumps back that a part takes before it lets others have its actor's thread.
const STEPS_PER_VISIT: usize = 16;

/// The compiled segments. Only the device's actor has them.
pub type Programs = [Arc<dyn Program>];

pub struct Part {
    /// Taken when the part ends. A part that is dropped before that ends with an error.
    run: Option<Arc<Run>>,
    pub seat: usize,
    slots: Vec<Tensor>,
    next: usize,
    span: Span,
}

/// Why a part cannot go on where it is.
enum Halt {
    /// It needs its actor.
    AtSegment,
    Long(Box<dyn Execution>),
    Tired,
    Receiving(usize),
    Finished(Vec<Tensor>),
}

impl Part {
    pub fn new(run: Arc<Run>, seat: usize, arguments: &[Tensor], parent: &Span) -> Box<Self> {
        let instance = &run.plan.instances[seat];
        let mut slots = vec![Tensor::default(); instance.script.slots];
        for &(argument, slot) in &instance.script.arguments {
            slots[slot] = arguments[argument].clone();
        }
        let device = instance.site().device.info().full_name();
        let span = tracing::info_span!(parent: parent, "partition", device);
        Box::new(Self { run: Some(run), seat, slots, next: 0, span })
    }

    fn run(&self) -> &Arc<Run> {
        self.run.as_ref().expect("a part that has ended is dropped")
    }

    pub fn instance(&self) -> &Instance {
        &self.run().plan.instances[self.seat]
    }

    /// Sends it to its device's actor.
    pub fn hand_over(self: Box<Self>) {
        let run = self.run().clone();
        run.plan.instances[self.seat].address().do_send(Execute(self));
    }

    pub fn end(mut self: Box<Self>, outcome: Result<Vec<Tensor>>) {
        let (Some(run), seat) = (self.run.take(), self.seat) else { return };
        // Freed before the callback, so that a caller who has its answer sees the memory back.
        drop(self);
        outcome.iter().for_each(|results| Tensor::leave_device(results.iter()));
        run.end_part(seat, outcome);
    }

    /// Goes on as far as it can, with the tensor that it was waiting for if it was.
    pub fn proceed(mut self: Box<Self>, mut arrived: Option<Tensor>, programs: Option<&Programs>) {
        let (run, mut energy) = (self.run().clone(), STEPS_PER_VISIT);
        let (instance, span) = (&run.plan.instances[self.seat], self.span.clone());
        loop {
            let halt = run.start().and_then(|()| {
                let halt =
                    span.in_scope(|| self.take_steps(&run, arrived.take(), programs, &mut energy));
                halt.map_err(|error| error.within(instance.site().device.name()))
            });
            return match halt {
                Err(error) => self.end(Err(error)),
                Ok(Halt::Finished(results)) => self.end(Ok(results)),
                Ok(Halt::AtSegment) => self.hand_over(),
                Ok(Halt::Long(execution)) => {
                    run.expect_delay(self.seat);
                    LongTurn { execution, part: self }.queue();
                }
                // A message to itself would not let the other actors on this thread run.
                Ok(Halt::Tired) => {
                    run.expect_delay(self.seat);
                    instance.site().pool.spawn(|| self.hand_over());
                }
                Ok(Halt::Receiving(channel)) => match run.receive(self, channel) {
                    Receipt::Parked => {}
                    Receipt::Arrived(part, tensor) => {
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
        energy: &mut usize,
    ) -> Result<Halt> {
        let instance = &run.plan.instances[self.seat];
        let site = instance.site();
        loop {
            let mut jump = 1;
            match &instance.script.steps[self.next] {
                Step::Run { .. } | Step::Jump(..0) if *energy == 0 => return Ok(Halt::Tired),
                Step::Run { segment, inputs, .. } => {
                    let Some(programs) = programs else { return Ok(Halt::AtSegment) };
                    *energy -= 1;
                    let arguments = self.take(inputs);
                    let first_turn = || {
                        let mut execution = programs[*segment].clone().start(arguments)?;
                        Ok(execution.advance(Turn::BRIEF)?.ok_or(execution))
                    };
                    match site.guard(first_turn)? {
                        Ok(results) => self.store(instance, results)?,
                        Err(execution) => return Ok(Halt::Long(execution)),
                    }
                }
                Step::Send { value, to, channel } => {
                    let (tensor, to, channel) = (value.take(&mut self.slots), *to, *channel);
                    run.plan.instances[to].address().do_send(Deliver {
                        run: run.clone(),
                        to,
                        channel,
                        tensor,
                    });
                }
                Step::Receive { channel, slot } => {
                    let Some(mut tensor) = arrived.take() else {
                        return Ok(Halt::Receiving(*channel));
                    };
                    tensor.charge_to(site.device.memory())?;
                    self.slots[*slot] = tensor;
                }
                Step::Assign { inputs, outputs } => {
                    let values: SmallVec<[_; 4]> = self.take(inputs);
                    outputs.iter().zip(values).for_each(|(&slot, value)| self.slots[slot] = value);
                }
                Step::Jump(distance) => {
                    *energy -= usize::from(*distance < 0);
                    jump = *distance;
                }
                Step::Branch { flow, selector, jumps, about } => {
                    let way = flow.choose(&selector.take(&mut self.slots), jumps.len());
                    jump = jumps[way.map_err(|error| error.within(about))?];
                }
                Step::Return(results) => return Ok(Halt::Finished(self.take(results))),
            }
            self.next = self.next.wrapping_add_signed(jump);
        }
    }

    fn take<C: FromIterator<Tensor>>(&mut self, operands: &[Operand]) -> C {
        operands.iter().map(|operand| operand.take(&mut self.slots)).collect()
    }

    /// Keeps the results of the segment that it is at.
    fn store(&mut self, instance: &Instance, results: Vec<Tensor>) -> Result<()> {
        let Step::Run { outputs, .. } = &instance.script.steps[self.next] else {
            unreachable!("only a segment has results")
        };
        let (given, wanted) = (results.len(), outputs.len());
        ensure!(given == wanted, Internal, "the backend returned {given} results, not {wanted}");
        for (&slot, mut result) in outputs.iter().zip(results) {
            if instance.script.holds_values() {
                result.charge_to(instance.site().device.memory())?;
            }
            self.slots[slot] = result;
        }
        Ok(())
    }
}

impl Drop for Part {
    fn drop(&mut self) {
        if let Some(run) = self.run.take() {
            self.slots.clear();
            run.end_part(self.seat, Err(stopped()));
        }
    }
}

pub fn stopped() -> Error {
    error!(Unavailable, "the device stopped before the run had finished")
}

/// A segment that is too long for the actor's thread.
struct LongTurn {
    execution: Box<dyn Execution>,
    part: Box<Part>,
}

impl LongTurn {
    fn queue(self) {
        self.part.instance().site().pool.clone().spawn(move || self.take());
    }

    fn take(mut self) {
        let (started, run) = (Instant::now(), self.part.run().clone());
        let instance = &run.plan.instances[self.part.seat];
        let site = instance.site();
        let should_pause =
            || run.check().is_err() || (site.pool.has_backlog() && started.elapsed() > TIME_SLICE);
        let outcome = run.check().and_then(|()| {
            let turn = || self.execution.advance(Turn::until(&should_pause));
            self.part
                .span
                .in_scope(|| site.guard(turn))
                .map_err(|error| error.within(site.device.name()))
        });
        let Some(outcome) = outcome.transpose().or_else(|| run.check().err().map(Err)) else {
            return self.queue();
        };
        let Self { execution, mut part } = self;
        let freed = site.guard(|| {
            drop(execution);
            Ok(())
        });
        match freed.and(outcome).and_then(|results| part.store(instance, results)) {
            Err(error) => part.end(Err(error)),
            Ok(()) => {
                part.next += 1;
                part.proceed(None, None);
            }
        }
    }
}
