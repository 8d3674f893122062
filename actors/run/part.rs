//! One device's part of a run: it follows that device's script.
//!
//! A part is in one place at a time: in a message, in its actor's handler, on a compute thread, or
//! parked in its run until a tensor comes.

use std::sync::Arc;

use smallvec::SmallVec;
use tracing::Span;

use super::Run;
use super::deferred::{DeferredWork, Purpose};
use super::rendezvous::Receipt;
use super::turn::{FirstTurn, LongTurn, TurnWatcher};
use crate::actors::device::{Deliver, Execute, Instance, Site};
use crate::actors::done::stopped;
use crate::actors::simulator::{Message, News, Occasion};
use crate::backend::{Execution, Program};
use crate::error::{Result, ensure};
use crate::kernels::Operand;
use crate::partition::Step;
use crate::tensor::Tensor;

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
    has_begun: bool,
    deferred: Option<DeferredWork>,
    pub span: Span,
}

/// Why a part cannot go on where it is.
enum Halt {
    /// It needs its actor.
    AtSegment,
    /// With the work of the first turn.
    Long(Box<dyn Execution>, usize),
    /// A simulated device takes time for this work.
    Busy(usize),
    /// It has had its [`STEPS_PER_VISIT`].
    OutOfSteps,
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
        Box::new(Self {
            run: Some(run),
            seat,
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

    pub fn instance(&self) -> &Instance {
        &self.run().plan.instances[self.seat]
    }

    /// Sends it from the caller to its device.
    pub fn depart(self: Box<Self>) {
        let site = self.instance().site();
        let Some(simulator) = site.simulator().cloned() else { return self.hand_over() };
        let message = Message::Start { to: site.device.clone(), bytes: bytes_of(&self.slots) };
        simulator.carry(message, Box::new(|_| self.hand_over()));
    }

    fn finish(self: Box<Self>, results: Vec<Tensor>) {
        let site = self.instance().site();
        let Some(simulator) = site.simulator().cloned() else { return self.end(Ok(results)) };
        let bytes = if self.run().keeps_results { 0 } else { bytes_of(&results) };
        simulator.carry(
            Message::Results { from: site.device.clone(), bytes },
            Box::new(|_| self.end(Ok(results))),
        );
    }

    /// Sends it to its device's actor.
    fn hand_over(self: Box<Self>) {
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
        let (run, mut steps_left) = (self.run().clone(), STEPS_PER_VISIT);
        let (instance, span) = (&run.plan.instances[self.seat], self.span.clone());
        loop {
            let halt = run.start().and_then(|()| {
                let halt = span
                    .in_scope(|| self.take_steps(&run, arrived.take(), programs, &mut steps_left));
                halt.map_err(|error| error.within(instance.site().device.name()))
            });
            return match halt {
                Err(error) => self.end(Err(error)),
                Ok(Halt::Finished(results)) => self.finish(results),
                Ok(Halt::Busy(work)) => instance.site().compute(work, || self.proceed(None, None)),
                Ok(Halt::AtSegment) => self.hand_over(),
                Ok(Halt::Long(execution, work)) => {
                    run.expect_delay(self.seat);
                    LongTurn { execution, part: self }.queue(work);
                }
                // A message to itself would not let the other actors on this thread run.
                Ok(Halt::OutOfSteps) => {
                    run.expect_delay(self.seat);
                    instance.site().compute(0, || self.hand_over());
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
        steps_left: &mut usize,
    ) -> Result<Halt> {
        let instance = &run.plan.instances[self.seat];
        let site = instance.site();
        if !std::mem::replace(&mut self.has_begun, true) {
            run.ticket.note(News::PartitionStarted(&site.device));
            site.guard(|| site.allow(Occasion::Run))?;
        }
        loop {
            if self.deferred.is_some() {
                // What arrived was only the news that the wait may be over.
                arrived = None;
                if !self.collect_deferred(run)? {
                    return Ok(Halt::Receiving(instance.script.wake_channel()));
                }
            }
            let step = &instance.script.steps[self.next];
            if let Some(fetch) = DeferredWork::before(step, &self.slots, run, self.seat) {
                self.deferred = Some(fetch);
            } else if let Some(halt) =
                self.take_step(run, step, &mut arrived, programs, steps_left)?
            {
                return Ok(halt);
            }
        }
    }

    /// Keeps what a worker or a plugin has answered. Returns whether it has.
    fn collect_deferred(&mut self, run: &Run) -> Result<bool> {
        let instance = &run.plan.instances[self.seat];
        let Some(deferred) = &mut self.deferred else { return Ok(true) };
        let Some(values) = deferred.poll(run, instance.site())? else { return Ok(false) };
        match self.deferred.take().expect("it was just polled").purpose {
            Purpose::Segment => self.store(instance, values)?,
            Purpose::Fetch(slots) => self.fill(&slots, values),
        }
        Ok(true)
    }

    /// Takes the step that it is at, whose operands are in reach. `None` means that it can go on.
    #[inline]
    fn take_step(
        &mut self,
        run: &Arc<Run>,
        step: &Step,
        arrived: &mut Option<Tensor>,
        programs: Option<&Programs>,
        steps_left: &mut usize,
    ) -> Result<Option<Halt>> {
        let (site, mut jump) = (run.site(self.seat), 1);
        match step {
            Step::Run { .. } | Step::Jump(..0) if *steps_left == 0 => {
                return Ok(Some(Halt::OutOfSteps));
            }
            Step::Run { segment, inputs, stays, .. } => {
                let Some(programs) = programs else { return Ok(Some(Halt::AtSegment)) };
                *steps_left -= 1;
                return self.start_segment(run, &programs[*segment], inputs, *stays);
            }
            Step::Send { value, to, channel } => {
                let (tensor, to, channel) = (value.take(&mut self.slots), *to, *channel);
                run.tracer.as_ref().inspect(|tracer| tracer.sent(site, to, channel));
                send(site, Deliver { run: run.clone(), to, channel, tensor });
            }
            Step::Receive { channel, slot } => {
                let Some(mut tensor) = arrived.take() else {
                    return Ok(Some(Halt::Receiving(*channel)));
                };
                run.tracer.as_ref().inspect(|it| it.received(site, self.seat, *channel, &tensor));
                tensor.charge_to(site.device.memory())?;
                self.slots[*slot] = tensor;
            }
            Step::Assign { inputs, outputs } => {
                let values: SmallVec<[_; 4]> = self.take(inputs);
                self.fill(outputs, values);
            }
            Step::Jump(distance) => {
                *steps_left -= usize::from(*distance < 0);
                jump = *distance;
            }
            Step::Branch { flow, selector, jumps, about } => {
                let way = flow.choose(&selector.take(&mut self.slots), jumps.len());
                jump = jumps[way.map_err(|error| error.within(about))?];
            }
            Step::Return(results) => return Ok(Some(Halt::Finished(self.take(results)))),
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
    ) -> Result<Option<Halt>> {
        let instance = &run.plan.instances[self.seat];
        let watcher = TurnWatcher::new(instance.site(), run.tracer.as_ref());
        match watcher.first_turn(program, self.take(inputs), stays || run.keeps_results)? {
            FirstTurn::Finished(results) => self.store(instance, results)?,
            FirstTurn::Paused(execution) => return Ok(Some(Halt::Long(execution, watcher.work()))),
            FirstTurn::Deferred(results) => {
                self.deferred = Some(DeferredWork::new(Purpose::Segment, results, run, self.seat));
            }
        }
        Ok(instance.site().simulator().map(|_| Halt::Busy(watcher.work())))
    }

    fn fill(&mut self, slots: &[usize], values: impl IntoIterator<Item = Tensor>) {
        slots.iter().zip(values).for_each(|(&slot, value)| self.slots[slot] = value);
    }

    fn take<C: FromIterator<Tensor>>(&mut self, operands: &[Operand]) -> C {
        operands.iter().map(|operand| operand.take(&mut self.slots)).collect()
    }

    /// Keeps the results of the segment that it is at, and steps past it.
    pub fn store(&mut self, instance: &Instance, results: Vec<Tensor>) -> Result<()> {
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
        self.next += 1;
        Ok(())
    }
}

impl Drop for Part {
    fn drop(&mut self) {
        if let Some(run) = self.run.take() {
            self.slots.clear();
            self.deferred = None;
            run.end_part(self.seat, Err(run.check().err().unwrap_or_else(stopped)));
        }
    }
}

fn bytes_of(tensors: &[Tensor]) -> usize {
    tensors.iter().map(Tensor::footprint).sum()
}

fn send(from: &Site, message: Deliver) {
    let run = message.run.clone();
    let to = &run.plan.instances[message.to];
    let Some(simulator) = from.simulator().cloned() else {
        return to.address().do_send(message);
    };
    let (from, to, bytes) =
        (from.device.clone(), to.site().device.clone(), message.tensor.footprint());
    run.ticket.note(News::TensorSent { from: &from, to: &to, bytes });
    let arrive = move |outcome| match outcome {
        Ok(()) => run.plan.instances[message.to].address().do_send(message),
        Err(error) => run.lose_link(error),
    };
    simulator.carry(Message::Tensor { from, to, bytes }, Box::new(arrive));
}
