//! One call of a function: a future that is a thin layer over the done-callback.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use tokio::sync::oneshot;

use super::function::Function;
use super::outputs::Outputs;
use crate::actors::{Ticket, call_back};
use crate::error::{Result, error};
use crate::tensor::Tensor;

/// A call of a [`Function`]. It starts when it is first polled, on any executor.
///
/// Dropping it cancels the run: a queued one never starts, and a running one stops at its next op
/// or loop turn. Writes to variables that it has already made stay made.
#[must_use = "a call does nothing until it is awaited or given a callback"]
pub struct Call {
    function: Function,
    deadline: Option<Instant>,
    /// Taken when the call starts.
    arguments: Option<Result<Vec<Tensor>>>,
    running: Option<Running>,
}

struct Running {
    answer: oneshot::Receiver<Result<Outputs>>,
    _cancel: Ticket,
}

impl Call {
    pub(super) fn new(function: Function, arguments: Result<Vec<Tensor>>) -> Self {
        Self { function, deadline: None, arguments: Some(arguments), running: None }
    }

    /// Fails the call with [`Code::DeadlineExceeded`](crate::Code::DeadlineExceeded) if it has not
    /// finished this long from now. Set it before the call starts.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { deadline: Instant::now().checked_add(timeout), ..self }
    }

    /// Starts the call now, and has it call `done` exactly once, whatever happens.
    ///
    /// `done` runs on one of the runtime's threads, so it must not block. If the call is refused,
    /// as for a wrong input, `done` runs at once on this thread.
    pub fn on_done(mut self, done: impl FnOnce(Result<Outputs>) + Send + 'static) {
        let polled = || Err(error!(FailedPrecondition, "the call has started already"));
        match self.arguments.take().unwrap_or_else(polled) {
            Ok(arguments) => drop(self.function.start(arguments, self.deadline, done)),
            Err(error) => call_back(|| done(Err(error))),
        }
    }
}

impl Future for Call {
    type Output = Result<Outputs>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        if let Some(arguments) = self.arguments.take() {
            let (sender, answer) = oneshot::channel();
            let ticket =
                self.function.start(arguments?, self.deadline, |result| drop(sender.send(result)));
            ticket.linger();
            self.running = Some(Running { answer, _cancel: ticket.cancel_on_drop() });
        }
        let running = self.running.as_mut().expect("a call was polled after it had finished");
        // This also takes from tokio's budget, so a loop of quick calls still lets other tasks run.
        let answer = std::task::ready!(Pin::new(&mut running.answer).poll(context));
        Poll::Ready(answer.unwrap_or_else(|_| Err(error!(Internal, "the call was never answered"))))
    }
}

impl fmt::Debug for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Call")
            .field("function", &self.function)
            .field("deadline", &self.deadline)
            .finish_non_exhaustive()
    }
}
