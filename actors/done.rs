//! The done-callback, which is called exactly once however a run ends.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

use super::spin;
use crate::error::{Error, Result, error};
use crate::tensor::Tensor;

pub type Callback = Box<dyn FnOnce(Result<Vec<Tensor>>) + Send>;

struct Shared {
    callback: Mutex<Option<Callback>>,
    cancelled: AtomicBool,
    /// The callback has been called, or the run has gone to a compute thread.
    left_actor: AtomicBool,
}

impl Shared {
    fn fire(&self, result: Result<Vec<Tensor>>) {
        let callback = self.callback.lock().take();
        if let Some(callback) = callback
            && let Err(payload) = catch_unwind(AssertUnwindSafe(|| callback(result)))
        {
            tracing::error!(error = %Error::from_panic(&*payload), "a done-callback failed");
        }
        self.left_actor.store(true, Ordering::Release);
    }
}

/// The run's end of a callback. Dropping it reports an error, so no path can lose a caller.
pub struct Done(Arc<Shared>);

/// The caller's end.
pub struct Ticket {
    shared: Arc<Shared>,
    /// Whether the answer is likely to come sooner than a parked thread could be woken.
    pub(super) expect_soon: bool,
}

impl Done {
    pub fn new(callback: Callback) -> Self {
        let callback = Mutex::new(Some(callback));
        Self(Arc::new(Shared {
            callback,
            cancelled: AtomicBool::new(false),
            left_actor: AtomicBool::new(false),
        }))
    }

    pub fn ticket(&self) -> Ticket {
        Ticket { shared: self.0.clone(), expect_soon: false }
    }

    pub fn finish(self, result: Result<Vec<Tensor>>) {
        self.0.fire(result);
    }

    pub fn is_cancelled(&self) -> bool {
        self.0.cancelled.load(Ordering::Relaxed)
    }

    pub fn note_handed_off(&self) {
        self.0.left_actor.store(true, Ordering::Release);
    }
}

impl Drop for Done {
    fn drop(&mut self) {
        if self.0.callback.lock().is_some() {
            self.0.fire(Err(error!(Unavailable, "the device stopped before the run had finished")));
        }
    }
}

impl Ticket {
    /// A queued run never starts, and a running one stops at its next op or loop turn.
    pub fn cancel(&self) {
        self.shared.cancelled.store(true, Ordering::Relaxed);
    }

    /// Answers the caller now, ahead of the run's own end.
    pub(super) fn fail(&self, error: Error) {
        self.cancel();
        self.shared.fire(Err(error));
    }

    /// Waits a moment for an answer that is about to come.
    pub fn linger(&self) {
        if self.expect_soon {
            spin::until(|| self.shared.left_actor.load(Ordering::Acquire));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::Code;

    fn outcomes(end: impl FnOnce(Done)) -> Vec<Result<(), Code>> {
        let (sender, receiver) = crossbeam_channel::unbounded();
        end(Done::new(Box::new(move |result| {
            sender.send(result.map(drop).map_err(|error| error.code())).unwrap()
        })));
        receiver.into_iter().collect()
    }

    #[test]
    fn every_way_of_ending_calls_back_once() {
        assert_eq!(outcomes(|done| done.finish(Ok(Vec::new()))), [Ok(())]);
        assert_eq!(outcomes(drop), [Err(Code::Unavailable)]);
        let late = |done: Done| {
            done.ticket().fail(error!(DeadlineExceeded, "late"));
            done.finish(Ok(Vec::new()));
        };
        assert_eq!(outcomes(late), [Err(Code::DeadlineExceeded)]);
    }
}
