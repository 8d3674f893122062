//! One run, from the request to its callback.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::runtime::Handle;
use tokio::task::AbortHandle;
use tracing::Span;
use uuid::Uuid;

use super::done::{Callback, Done, Ticket};
use super::gate::Permit;
use super::site::Site;
use crate::backend::{Execution, Program, Turn};
use crate::error::{Error, Result, ensure, error};
use crate::tensor::Tensor;

/// How long a run keeps a compute thread while others wait for one. Most runs finish within it,
/// and so are answered in order; an endless loop delays the others by no more.
const TIME_SLICE: Duration = Duration::from_millis(50);

/// A run that no device has admitted yet.
pub struct Request {
    pub(super) arguments: Vec<Tensor>,
    deadline: Option<Instant>,
    alarm: Option<Alarm>,
    span: Span,
    pub(super) done: Done,
}

fn deadline_exceeded() -> Error {
    error!(DeadlineExceeded, "the deadline passed before the run had finished")
}

impl Request {
    pub fn new(
        function: &str,
        arguments: Vec<Tensor>,
        deadline: Option<Instant>,
        callback: Callback,
    ) -> Self {
        let span = tracing::info_span!("run", id = %Uuid::new_v4(), function);
        Self { arguments, deadline, alarm: None, span, done: Done::new(callback) }
    }

    pub fn ticket(&self) -> Ticket {
        self.done.ticket()
    }

    pub fn finish(self, result: Result<Vec<Tensor>>) {
        let _entered = self.span.enter();
        if let Err(error) = &result {
            tracing::debug!(%error, "the run failed");
        }
        self.done.finish(result);
    }

    /// Whether nobody is waiting for the answer any more.
    pub fn is_abandoned(&self) -> bool {
        self.done.is_cancelled()
    }

    fn check(&self) -> Result<()> {
        if self.deadline.is_some_and(|deadline| Instant::now() >= deadline) {
            return Err(deadline_exceeded());
        }
        ensure!(!self.is_abandoned(), Cancelled, "the run was cancelled");
        Ok(())
    }

    /// Answers on time even if the run is then waiting, or in the middle of a long op. A run that
    /// is sure to be quick does without.
    pub(super) fn set_alarm(&mut self, timers: &Handle) {
        if let (Some(deadline), None) = (self.deadline, &self.alarm) {
            let ticket = self.ticket();
            let ring = async move {
                tokio::time::sleep_until(deadline.into()).await;
                ticket.fail(deadline_exceeded());
            };
            self.alarm = Some(Alarm(timers.spawn(ring).abort_handle()));
        }
    }
}

struct Alarm(AbortHandle);

impl Drop for Alarm {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// A request that a device has admitted.
pub struct Run {
    pub site: Arc<Site>,
    pub permit: Permit,
    pub request: Request,
}

impl Run {
    /// Takes the first turn on the actor's thread, and leaves any others to the compute threads.
    pub fn start(mut self, program: Arc<dyn Program>) {
        let device = self.site.device.info().full_name();
        let span = tracing::info_span!(parent: &self.request.span, "partition", device);
        let arguments = std::mem::take(&mut self.request.arguments);
        let first_turn = || {
            self.request.check()?;
            let mut execution = program.start(arguments)?;
            Ok(execution.advance(Turn::BRIEF)?.ok_or(execution))
        };
        match span.in_scope(|| self.site.guard(first_turn)) {
            Err(error) => self.finish(Err(error)),
            Ok(Ok(results)) => self.finish(Ok(results)),
            Ok(Err(execution)) => {
                self.request.done.set_imminent(false);
                self.request.set_alarm(&self.site.host.tokio);
                LongRun { execution, span, run: self }.queue();
            }
        }
    }

    pub fn finish(self, result: Result<Vec<Tensor>>) {
        // A run that outlived its device reports that, even if it got to its end: what it wrote is
        // gone. This is asked while the permit still keeps a drain from ending the device.
        let device = &self.site.device;
        let result = device.check().and(result.map_err(|error| error.within(device.name())));
        // Given back before the callback, so that it can make the next call.
        drop(self.permit);
        self.request.finish(result);
    }
}

/// A run that is too long for the actor's thread.
struct LongRun {
    execution: Box<dyn Execution>,
    span: Span,
    run: Run,
}

impl LongRun {
    fn queue(self) {
        self.run.site.pool.clone().spawn(move || self.take_turn());
    }

    fn take_turn(mut self) {
        let (started, Run { site, request, .. }) = (Instant::now(), &self.run);
        let should_pause = || {
            request.check().is_err() || (site.pool.has_backlog() && started.elapsed() > TIME_SLICE)
        };
        let turn =
            || request.check().and_then(|()| self.execution.advance(Turn::until(&should_pause)));
        let outcome = self.span.in_scope(|| site.guard(turn));
        match outcome.transpose().or_else(|| request.check().err().map(Err)) {
            None => self.queue(),
            Some(result) => {
                // Freed before the callback, so that a caller who has its answer sees the memory
                // back.
                let freed = site.guard(|| {
                    drop(self.execution);
                    Ok(())
                });
                drop(self.span);
                self.run.finish(freed.and(result));
            }
        }
    }
}
