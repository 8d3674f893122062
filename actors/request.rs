//! One call, through all its attempts to run.

use std::sync::Arc;
use std::time::Instant;

use tokio_util::sync::CancellationToken;
use tracing::Span;

use super::admission::{CapacityWaker, QueuePolicy};
use super::call_counter::CallGuard;
use super::done::{CallHandle, CallOutput, Callback, DoneCallback};
use super::host::{Host, TaskGuard};
use super::latency_estimator::LatencyEstimator;
use super::meters::CallMeter;
use super::protection::Protection;
use super::simulator::{CallOrigin, ModelLabel, RunEvent};
use super::write_locks::WriteLock;
use crate::device::Argument;
use crate::error::{Error, Result};
use crate::trace::Trace;

/// Chooses an executable for a request: at first, and again whenever a device fails the request.
pub trait Router: Send + Sync {
    fn route(self: Arc<Self>, request: CallRequest);

    fn model(&self) -> &ModelLabel;

    fn latency_estimator(&self) -> &Arc<LatencyEstimator>;

    /// Whether a call would be admitted without queueing. If not, `waker` is woken when that may
    /// have changed.
    fn has_room(&self, waker: &CapacityWaker) -> bool;

    /// Whether calls are kept away from some replica, because one of its devices has stopped
    /// answering.
    fn avoids_a_replica(&self) -> bool;
}

/// Something that is to be dropped when a request has ended.
pub type KeepAlive = Arc<dyn Send + Sync>;

/// What a caller asks of a call, beyond its arguments.
#[derive(Clone, Debug, Default)]
pub struct CallOptions {
    pub deadline: Option<Instant>,
    pub token: Option<CancellationToken>,
    pub refuses_to_wait: bool,
    pub keeps_results: bool,
    pub trace: Option<Trace>,
}

pub struct CallRequest {
    pub arguments: Vec<Argument>,
    pub(super) keeps_results: bool,
    pub(super) queue_policy: QueuePolicy,
    pub(super) span: Span,
    pub(super) trace: Option<Trace>,
    pub(super) router: Arc<dyn Router>,
    /// A batch is not retried: its calls are, each by itself.
    pub(super) is_batch: bool,
    /// Whether the runtime had other callers when the call began.
    pub(super) came_under_load: bool,
    pub(super) has_been_deferred: bool,
    retries_left: u32,
    alarm: Option<TaskGuard>,
    done: DoneCallback,
    pub(super) keep_alive: Option<KeepAlive>,
    /// A call that writes keeps its lock through its retries, so no later call overtakes it.
    pub write_lock: Option<WriteLock>,
    /// This is set anew for each attempt.
    pub protection: Protection,
    /// This is declared after `done`, so that a shutdown waits for the callback.
    pub(super) counted: CallGuard,
}

impl CallRequest {
    pub(super) fn new(
        (function, origin): (&str, CallOrigin),
        arguments: Vec<Argument>,
        options: CallOptions,
        callback: Callback,
        router: Arc<dyn Router>,
        counted: CallGuard,
        meter: Option<Arc<CallMeter>>,
    ) -> Self {
        let host = counted.0.host.begin_call(|| router.model(), function, origin);
        Self {
            arguments,
            keeps_results: options.keeps_results,
            queue_policy: if options.refuses_to_wait {
                QueuePolicy::NoWait
            } else {
                QueuePolicy::Bounded
            },
            span: tracing::info_span!("run", id = %host.span_id(), function),
            trace: options.trace,
            router,
            is_batch: origin == CallOrigin::Batch,
            came_under_load: false,
            has_been_deferred: false,
            retries_left: counted.0.retries,
            alarm: None,
            done: DoneCallback::new(
                callback,
                options.deadline,
                options.token.map(|token| token.child_token()),
                host,
                meter,
            ),
            keep_alive: None,
            write_lock: None,
            protection: Protection::None,
            counted,
        }
    }

    pub fn call_handle(&self) -> CallHandle {
        self.done.call_handle()
    }

    pub fn finish(mut self, result: Result<CallOutput>) {
        let _entered = self.span.enter();
        if let Err(error) = &result {
            tracing::debug!(%error, "the run failed");
        }
        // The arguments are freed first, so that a caller who has its answer sees its handles'
        // memory back.
        self.arguments.clear();
        (self.protection, self.write_lock) = (Protection::None, None);
        self.done.finish(result);
    }

    /// Whether the call was under way at a crash, and is still first in its order.
    pub fn is_interrupted_write(&self) -> bool {
        self.write_lock.is_some() && self.retries_left < self.counted.0.retries
    }

    pub fn has_handle_to_restore(&self) -> bool {
        self.arguments.iter().any(|argument| argument.handle_to_restore().is_some())
    }

    pub fn fail(self, error: Error) {
        self.finish(Err(error));
    }

    /// Gives the request to its router again, unless the caller has given up.
    pub fn reroute(mut self) {
        self.protection = Protection::None;
        match self.call_handle().check() {
            Ok(()) => self.router.clone().route(self),
            Err(error) => self.fail(error),
        }
    }

    /// Reroutes the request after a crash that it may have caused, unless it has no retry left.
    pub fn retry(mut self, crash: Error) {
        if self.is_batch {
            return self.fail(Error::fatal(crash.message()));
        }
        let Some(left) = self.retries_left.checked_sub(1) else {
            return self.fail(crash.within("no retry is left"));
        };
        if self.call_handle().check().is_ok() {
            tracing::debug!(parent: &self.span, %crash, "retrying");
            self.call_handle().record(RunEvent::Retried(&crash));
        }
        self.retries_left = left;
        self.reroute();
    }

    /// Starts a task that fails the call at its deadline or when its token is cancelled, even if
    /// the call is then waiting or inside a long op. A run that is sure to be quick needs no alarm.
    pub(super) fn set_alarm(&mut self, timers: &Host) {
        if self.alarm.is_none()
            && let Some(alarm) = self.call_handle().alarm(timers)
        {
            self.alarm = Some(timers.spawn_guarded(alarm));
        }
    }
}
