//! The turns of one segment: the first on the actor's thread, and any others on compute threads.

use std::cell::Cell;
use std::sync::Arc;
use std::time::Instant;

use super::Run;
use super::part::Part;
use super::tracer::RunTracer;
use crate::actors::device::DeviceShared;
use crate::actors::simulator::FaultPoint;
use crate::backend::{BRIEF_WORK, Deferral, Execution, OpObserver, Program, Turn};
use crate::device::Pending;
use crate::error::{Code, Result};
use crate::pool::{Job, wakes};
use crate::tensor::Tensor;
use crate::trace::Activity;

/// About the work of passing a segment to a compute thread that is awake.
const HAND_OFF_WORK: usize = 2_000;
/// The work of a segment's first turn on a compute thread, if the handler passed it on to share a load.
/// The thread holds other callers' wake-ups meanwhile.
const BRIEF_JOB_WORK: usize = 5 * BRIEF_WORK;

/// How much of a segment a device computes in its handler.
#[derive(Clone, Copy, PartialEq)]
pub enum HandlerShare {
    /// About 100 µs. A call that is alone is spared the wait for another thread, and so is one that
    /// would queue behind long runs.
    Brief,
    /// No more than it would cost to pass on, so that the handler is free for other calls.
    Least,
}

impl HandlerShare {
    pub fn of(run: &Run, shared: &DeviceShared) -> Self {
        let is_loaded = run.came_under_load || shared.gate.load() > 1;
        match shared.device.is_in_process() && is_loaded && shared.pool.is_responsive() {
            true => Self::Least,
            false => Self::Brief,
        }
    }
}

pub enum FirstTurn {
    Finished(Vec<Tensor>),
    Paused(Box<dyn Execution>),
    Deferred(Pending<Vec<Tensor>>),
}

/// Observes a turn's ops: counts their work and injects faults for a simulation, and times them for
/// a trace.
pub struct TurnObserver<'a> {
    shared: &'a DeviceShared,
    work: Cell<usize>,
    tracer: Option<&'a RunTracer>,
    op_started: Cell<Option<Instant>>,
}

impl<'a> TurnObserver<'a> {
    pub fn new(shared: &'a DeviceShared, tracer: Option<&'a RunTracer>) -> Self {
        Self { shared, work: Cell::new(0), tracer, op_started: Cell::new(None) }
    }

    pub fn work(&self) -> usize {
        self.work.get()
    }

    fn advance(&self, execution: &mut dyn Execution, turn: Turn) -> Result<Option<Vec<Tensor>>> {
        let Some(tracer) = self.tracer else {
            return execution.advance(self.shared.host().observe(turn, self));
        };
        let start = self.shared.host().now();
        let outcome = execution.advance(turn.observed_by(self));
        tracer.record(self.shared, start, || Activity::Turn);
        outcome
    }

    pub fn first_turn(
        &self,
        program: &Arc<dyn Program>,
        arguments: Vec<Tensor>,
        share: HandlerShare,
        keeps_results: bool,
    ) -> Result<FirstTurn> {
        let allowance = match share {
            HandlerShare::Least => HAND_OFF_WORK,
            HandlerShare::Brief => {
                wakes::flush();
                BRIEF_WORK
            }
        };
        self.shared.guard(|| {
            let mut execution = program.clone().start(arguments)?;
            let deferral = Deferral { keeps_results, ..Deferral::default() };
            let results = self.advance(&mut *execution, Turn::first(allowance, &deferral))?;
            Ok(match (results, deferral.results.take()) {
                (Some(results), _) => FirstTurn::Finished(results),
                (None, Some(results)) => FirstTurn::Deferred(results),
                (None, None) => FirstTurn::Paused(execution),
            })
        })
    }
}

impl OpObserver for TurnObserver<'_> {
    fn allow_op(&self, op: &str) -> Result<()> {
        self.op_started.set(self.tracer.map(|_| self.shared.host().now()));
        self.shared.check_fault(FaultPoint::Op(op))
    }

    fn end_op(&self, op: &str, node: &str) {
        if let Some((tracer, start)) = self.tracer.zip(self.op_started.get()) {
            tracer.record(self.shared, start, || Activity::Op { op: op.into(), node: node.into() });
        }
    }

    fn count_work(&self, work: usize) {
        self.work.set(self.work() + work);
    }
}

/// A segment that goes on outside the handler.
pub struct LaterTurn {
    pub execution: Box<dyn Execution>,
    pub part: Box<Part>,
}

impl LaterTurn {
    /// Queues a brief turn for the compute threads. Like turns in the handler, these go in order.
    pub fn queue_brief(self) {
        let run = self.part.run().clone();
        let pool = &run.device_shared(self.part.part_index).pool;
        pool.spawn_brief(with_wait_measured(&run, || self.run(Some(BRIEF_JOB_WORK))));
    }

    /// Queues the turn for the compute threads. `work` is what the previous turn computed.
    pub fn queue(self, work: usize) {
        let run = self.part.run().clone();
        let shared = run.device_shared(self.part.part_index);
        shared.host().after_work(
            &shared.device,
            work,
            || self.run(None),
            |turn| {
                let job = with_wait_measured(&run, turn);
                shared.long_turns.spawn(&shared.pool, run.executable.model, job);
            },
        );
    }

    /// A brief turn has an allowance.
    fn run(mut self, allowance: Option<usize>) {
        let run = self.part.run().clone();
        let compiled = &run.executable.parts[self.part.part_index];
        let (shared, observer) = (
            compiled.device_shared(),
            TurnObserver::new(compiled.device_shared(), run.tracer.as_ref()),
        );
        let time_slice = shared.host().start_time_slice();
        let is_cancelled = || run.check().is_err();
        let should_pause = || is_cancelled() || time_slice.is_over(&shared.pool);
        let outcome = run.check().and_then(|()| {
            let long = || Turn::until(&should_pause, Some(&is_cancelled));
            let turn = allowance.map_or_else(long, Turn::brief);
            let turn = || observer.advance(&mut *self.execution, turn);
            self.part.span.in_scope(|| shared.guard(turn)).map_err(|error| match run.check() {
                // A kernel that was stopped does not know why.
                Err(reason) if error.code() == Code::Cancelled => reason,
                _ => error.within(shared.device.name()),
            })
        });
        let Some(outcome) = outcome.transpose().or_else(|| run.check().err().map(Err)) else {
            return self.queue(observer.work());
        };
        let Self { execution, mut part } = self;
        let freed = shared.guard(|| {
            drop(execution);
            Ok(())
        });
        match freed.and(outcome).and_then(|results| part.store(compiled, results)) {
            Err(error) => part.end(Err(error)),
            Ok(()) => {
                let proceed = || part.proceed(None, None);
                shared
                    .host()
                    .after_work(&shared.device, observer.work(), proceed, |proceed| proceed());
            }
        }
    }
}

fn with_wait_measured(run: &Run, turn: impl FnOnce() + Send + 'static) -> Job {
    let timed = run.call.meter().map(|meter| (meter.clone(), Instant::now()));
    Box::new(move || {
        timed.inspect(|(meter, since)| meter.add_wait(since.elapsed()));
        turn();
    })
}
