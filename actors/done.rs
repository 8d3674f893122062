//! The done-callback, which is called exactly once however a run ends.

use std::future::pending;
use std::pin::pin;
use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use futures::future::{Either, select};
use futures::task::AtomicWaker;
use tokio_util::sync::CancellationToken;

use super::admission::PermitHolder;
use super::host::{CallHost, Host};
use super::meters::CallMeter;
use super::simulator::RunEvent;
use crate::device::Argument;
use crate::error::{Error, Result, catch_panic, ensure, error};
use crate::place::Placement;
use crate::pool::wakes;
use crate::sync::Mutex;
use crate::sync::atomic::{AtomicBool, Ordering};

const LATE: &str = "the deadline passed before the run had finished";
const CANCELLED: &str = "the call was cancelled";

/// The outcome of a call that succeeded.
pub struct CallOutput {
    /// The results are all tensors or all handles, as the caller asked.
    pub results: Vec<Argument>,
    pub placement: Placement,
}

pub type Callback = Box<dyn FnOnce(Result<CallOutput>) + Send>;

pub fn stopped() -> Error {
    error!(Unavailable, "the device stopped before the run had finished")
}

/// Runs a user's callback, whose panic must not take a thread or a device with it.
pub fn call_back(callback: impl FnOnce()) {
    if let Err(error) = catch_panic(callback) {
        tracing::error!(%error, "a done-callback failed");
    }
}

struct CallState {
    host: CallHost,
    meter: Option<Arc<CallMeter>>,
    callback: Mutex<Option<Callback>>,
    deadline: Option<Instant>,
    /// A child of the caller's token, so that nothing here can cancel other calls.
    token: Option<CancellationToken>,
    cancelled: AtomicBool,
    on_cancel: AtomicWaker,
    /// The task that awaits the call, which is woken after the callback.
    caller: AtomicWaker,
    /// Whether the answer is likely to come sooner than a parked thread could be woken.
    imminent: AtomicBool,
}

impl CallState {
    fn cancel(&self) {
        self.cancelled.store(true, Ordering::Release);
        self.on_cancel.wake();
    }

    fn record(&self, event: RunEvent) {
        if let Some(meter) = &self.meter {
            meter.record(&event);
        }
        self.host.record(event);
    }

    fn answer(&self, callback: Option<Callback>, result: Result<CallOutput>) {
        if let Some(callback) = callback {
            self.record(RunEvent::Done(result.as_ref().err()));
            call_back(|| callback(result));
            self.caller.take().into_iter().for_each(wakes::wake);
        }
    }

    fn fire(&self, result: Result<CallOutput>) {
        let callback = self.callback.lock().take();
        self.answer(callback, result);
        self.imminent.store(false, Ordering::Release);
    }
}

/// Owns a call's callback. Dropping it unfinished reports an error, so no path can lose a caller.
pub struct DoneCallback(Arc<CallState>);

/// A handle through which a call is checked, cancelled or failed early.
pub struct CallHandle {
    shared: Arc<CallState>,
    cancels_on_drop: bool,
}

impl DoneCallback {
    pub fn new(
        callback: Callback,
        deadline: Option<Instant>,
        token: Option<CancellationToken>,
        host: CallHost,
        meter: Option<Arc<CallMeter>>,
    ) -> Self {
        let callback = Mutex::new(Some(callback));
        Self(Arc::new(CallState {
            host,
            meter,
            callback,
            deadline,
            token,
            cancelled: AtomicBool::new(false),
            on_cancel: AtomicWaker::new(),
            caller: AtomicWaker::new(),
            imminent: AtomicBool::new(false),
        }))
    }

    pub fn call_handle(&self) -> CallHandle {
        CallHandle { shared: self.0.clone(), cancels_on_drop: false }
    }

    pub fn finish(self, result: Result<CallOutput>) {
        self.0.fire(result);
    }
}

impl Drop for DoneCallback {
    fn drop(&mut self) {
        if self.0.callback.lock().is_some() {
            self.0.fire(Err(self.call_handle().check().err().unwrap_or_else(stopped)));
        }
    }
}

impl CallHandle {
    /// Makes dropping this handle cancel the call. A queued run then never starts, and a running
    /// one stops, even within an op.
    pub fn cancel_on_drop(mut self) -> Self {
        self.cancels_on_drop = true;
        self
    }

    /// Undoes [`Self::cancel_on_drop`] for a call that has been answered, whose cancellation would only
    /// take a gate's lock.
    pub fn keep_on_drop(&mut self) {
        self.cancels_on_drop = false;
    }

    /// Whether nobody is waiting for the answer any more.
    pub(super) fn is_cancelled(&self) -> bool {
        self.shared.cancelled.load(Ordering::Acquire)
    }

    /// The call's id in a simulation's flow.
    pub(super) fn simulated_id(&self) -> Option<u128> {
        self.shared.host.simulated_id()
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.shared.deadline
    }

    pub(super) fn is_late(&self) -> bool {
        self.shared.deadline.is_some_and(|deadline| self.shared.host.now() >= deadline)
    }

    /// Fails if the call should go no further.
    pub(super) fn check(&self) -> Result<()> {
        ensure!(!self.is_late(), DeadlineExceeded, "{LATE}");
        let token = &self.shared.token;
        let is_cancelled =
            self.is_cancelled() || token.as_ref().is_some_and(CancellationToken::is_cancelled);
        ensure!(!is_cancelled, Cancelled, "{CANCELLED}");
        Ok(())
    }

    /// Returns a task that fails the call at its deadline or when its token is cancelled, or `None`
    /// if the call has neither.
    pub(super) fn alarm(self, host: &Host) -> Option<impl Future<Output = ()> + use<>> {
        let (deadline, token) = (self.shared.deadline, self.shared.token.clone());
        let host = (deadline.is_some() || token.is_some()).then(|| host.clone())?;
        Some(async move {
            let late = deadline.map_or(Either::Left(pending()), |deadline| {
                Either::Right(host.sleep_until(deadline))
            });
            let cancelled = token
                .map_or(Either::Left(pending()), |token| Either::Right(token.cancelled_owned()));
            self.fail(match select(pin!(late), pin!(cancelled)).await {
                Either::Left(_) => error!(DeadlineExceeded, "{LATE}"),
                Either::Right(_) => error!(Cancelled, "{CANCELLED}"),
            });
        })
    }

    pub(super) fn record(&self, event: RunEvent) {
        self.shared.record(event);
    }

    pub(super) fn meter(&self) -> Option<&Arc<CallMeter>> {
        self.shared.meter.as_ref()
    }

    pub(super) fn set_imminent(&self, imminent: bool) {
        self.shared.imminent.store(imminent, Ordering::Release);
    }

    /// Sets the waker that is woken when the call is cancelled, in place of any earlier one.
    pub(super) fn on_cancel(&self, waker: &Waker) {
        self.shared.on_cancel.register(waker);
    }

    /// Answers the caller now, ahead of the run's own end, and cancels the run.
    pub(super) fn fail(&self, error: Error) {
        // The callback is claimed first, or the run could answer that it was merely cancelled.
        let claimed = self.shared.callback.lock().take();
        self.shared.cancel();
        self.shared.answer(claimed, Err(error));
    }

    /// Whether the answer is about to come, so that the caller had better not be parked.
    pub fn is_imminent(&self) -> bool {
        self.shared.imminent.load(Ordering::Acquire)
    }

    /// Sets the waker that is woken after the callback. The caller must then look for the answer.
    pub fn on_answer(&self, waker: &Waker) {
        self.shared.caller.register(waker);
    }
}

impl PermitHolder for CallHandle {
    fn evict(self: Arc<Self>, _: usize, reason: &Error) {
        self.fail(reason.clone());
    }
}

impl Drop for CallHandle {
    fn drop(&mut self) {
        if self.cancels_on_drop {
            self.shared.cancel();
        }
    }
}
