//! One run, from its first turn to its callback.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::task::AbortHandle;
use tracing::Span;

use super::done::Done;
use super::gate::{Gate, Permit};
use crate::backend::{Execution, Turn};
use crate::error::{Error, Result, ensure, error};
use crate::pool::Pool;
use crate::tensor::Tensor;

/// How long a run keeps a compute thread while others wait for one. Most runs finish within it,
/// and so are answered in order; an endless loop delays the others by no more.
const TIME_SLICE: Duration = Duration::from_millis(50);

/// What all the runs of one function on one device have in common.
pub struct Site {
    /// Names the function and the device in errors.
    pub about: String,
    pub gate: Arc<Gate>,
}

pub struct Run {
    pub site: Arc<Site>,
    pub deadline: Option<Instant>,
    pub span: Span,
    pub permit: Permit,
    pub done: Done,
}

fn deadline_exceeded() -> Error {
    error!(DeadlineExceeded, "the deadline passed before the run had finished")
}

impl Run {
    /// Takes the first turn on the actor's thread, and leaves any others to `pool`.
    pub fn start(self, mut execution: Box<dyn Execution>, span: Span, pool: &Pool) {
        match span.in_scope(|| self.advance(&mut *execution, Turn::Brief)).transpose() {
            Some(result) => self.finish(result),
            None => {
                self.done.note_handed_off();
                LongRun {
                    _alarm: self.deadline.map(|deadline| self.alarm(deadline)),
                    run: self,
                    execution,
                    span,
                }
                .queue(pool);
            }
        }
    }

    pub fn finish(self, result: Result<Vec<Tensor>>) {
        let Self { site, span, permit, done, .. } = self;
        let _entered = span.enter();
        let result = result.map_err(|error| error.within(&site.about));
        if let Err(error) = &result {
            tracing::debug!(%error, "the run failed");
        }
        // Given back first, so that the callback can make the next call.
        drop(permit);
        done.finish(result);
    }

    fn check(&self) -> Result<()> {
        if self.deadline.is_some_and(|deadline| Instant::now() >= deadline) {
            return Err(deadline_exceeded());
        }
        ensure!(!self.done.is_cancelled(), Cancelled, "the caller cancelled the run");
        ensure!(
            !self.site.gate.is_abandoned(),
            Cancelled,
            "the runtime was dropped; use Runtime::shutdown to let calls finish"
        );
        Ok(())
    }

    fn advance(&self, execution: &mut dyn Execution, turn: Turn) -> Result<Option<Vec<Tensor>>> {
        self.check()?;
        execution.advance(turn)
    }

    /// Answers on time even if the run is then in a queue or in the middle of a long op.
    fn alarm(&self, deadline: Instant) -> Alarm {
        let (ticket, site) = (self.done.ticket(), self.site.clone());
        let task = tokio::task::spawn_local(async move {
            tokio::time::sleep_until(deadline.into()).await;
            ticket.fail(deadline_exceeded().within(&site.about));
        });
        Alarm(task.abort_handle())
    }
}

struct Alarm(AbortHandle);

impl Drop for Alarm {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// A run that is too long for the actor's thread.
struct LongRun {
    run: Run,
    execution: Box<dyn Execution>,
    span: Span,
    _alarm: Option<Alarm>,
}

impl LongRun {
    fn queue(self, pool: &Pool) {
        let own_pool = pool.clone();
        pool.spawn(move || self.take_turn(&own_pool));
    }

    fn take_turn(mut self, pool: &Pool) {
        let (started, run) = (Instant::now(), &self.run);
        let should_pause =
            || run.check().is_err() || (pool.has_backlog() && started.elapsed() > TIME_SLICE);
        let outcome =
            self.span.in_scope(|| run.advance(&mut *self.execution, Turn::Until(&should_pause)));
        match outcome.transpose().or_else(|| run.check().err().map(Err)) {
            Some(result) => {
                // Freed before the callback, so that a caller who has its answer sees the memory back.
                drop((self.execution, self.span));
                self.run.finish(result);
            }
            None => self.queue(pool),
        }
    }
}
