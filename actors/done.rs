//! The done-callback, which is called exactly once however a run ends.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Poll;

use futures::task::AtomicWaker;
use parking_lot::Mutex;

use super::spin;
use crate::error::{Error, Result, catch_panic, error};
use crate::tensor::Tensor;

pub type Callback = Box<dyn FnOnce(Result<Vec<Tensor>>) + Send>;

/// Runs a user's callback, whose panic must not take a thread or a device with it.
pub fn call_back(callback: impl FnOnce()) {
    if let Err(error) = catch_panic(callback) {
        tracing::error!(%error, "a done-callback failed");
    }
}

struct Shared {
    callback: Mutex<Option<Callback>>,
    cancelled: AtomicBool,
    on_cancel: AtomicWaker,
    /// The answer is likely to come sooner than a parked thread could be woken.
    imminent: AtomicBool,
}

impl Shared {
    fn cancel(&self) {
        self.cancelled.store(true, Ordering::Release);
        self.on_cancel.wake();
    }

    fn fire(&self, result: Result<Vec<Tensor>>) {
        let callback = self.callback.lock().take();
        if let Some(callback) = callback {
            call_back(|| callback(result));
        }
        self.imminent.store(false, Ordering::Release);
    }
}

/// The run's end of a callback. Dropping it reports an error, so no path can lose a caller.
pub struct Done(Arc<Shared>);

/// The other end, for whoever may have to stop the run.
pub struct Ticket {
    shared: Arc<Shared>,
    cancels_on_drop: bool,
}

impl Done {
    pub fn new(callback: Callback) -> Self {
        let callback = Mutex::new(Some(callback));
        Self(Arc::new(Shared {
            callback,
            cancelled: AtomicBool::new(false),
            on_cancel: AtomicWaker::new(),
            imminent: AtomicBool::new(false),
        }))
    }

    pub fn ticket(&self) -> Ticket {
        Ticket { shared: self.0.clone(), cancels_on_drop: false }
    }

    pub fn finish(self, result: Result<Vec<Tensor>>) {
        self.0.fire(result);
    }

    pub fn is_cancelled(&self) -> bool {
        self.0.cancelled.load(Ordering::Acquire)
    }

    pub fn set_imminent(&self, imminent: bool) {
        self.0.imminent.store(imminent, Ordering::Release);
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
    /// Once cancelled, a queued run never starts, and a running one stops at its next op or loop
    /// turn.
    pub fn cancel_on_drop(mut self) -> Self {
        self.cancels_on_drop = true;
        self
    }

    /// Answers the caller now, ahead of the run's own end, and cancels the run.
    pub(super) fn fail(&self, error: Error) {
        // The callback is claimed first, or the run could answer that it was merely cancelled.
        let claimed = self.shared.callback.lock().take();
        self.shared.cancel();
        if let Some(callback) = claimed {
            call_back(|| callback(Err(error)));
        }
    }

    /// Resolves when nobody waits for the answer any more. Only one task may wait for this.
    pub(super) async fn cancelled(&self) {
        poll_fn(|context| {
            self.shared.on_cancel.register(context.waker());
            if self.shared.cancelled.load(Ordering::Acquire) {
                Poll::Ready(())
            } else {
                Poll::Pending
            }
        })
        .await;
    }

    /// Waits a moment for an answer that is about to come.
    pub fn linger(&self) {
        spin::until(|| !self.shared.imminent.load(Ordering::Acquire));
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        if self.cancels_on_drop {
            self.shared.cancel();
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
