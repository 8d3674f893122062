//! One call of a function: a future that is a thin layer over the done-callback.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use tokio::sync::oneshot::{self, error::TryRecvError};
use tokio_util::sync::CancellationToken;

use super::function::Function;
use super::outputs::{Outputs, Unwrap};
use crate::actors::{CallHandle, CallOptions, call_back, spin_until};
use crate::device::{Argument, TensorHandle};
use crate::error::{Error, Result, error};
use crate::pool::wakes;
use crate::tensor::Tensor;
use crate::trace::Trace;

/// A call of a [`Function`]. It starts when it is first polled, on any executor. Set its options
/// before that.
///
/// Dropping it cancels the run: a queued one never starts, and a running one stops at its next op
/// or loop iteration, on every device. Writes to variables that it has already made stay made.
///
/// ```
/// use std::time::Duration;
/// use tensorcast::Code;
///
/// # futures::executor::block_on(async {
/// # let runtime = tensorcast::Runtime::builder().start().await?;
/// let classify = runtime.load("examples/digits/model").await?.default_signature()?;
/// let inputs = classify.made_up_inputs(1)?;
/// let late = classify.call(inputs.clone()).timeout(Duration::ZERO).await;
/// assert_eq!(late.unwrap_err().code(), Code::DeadlineExceeded);
///
/// let (sender, receiver) = std::sync::mpsc::channel();
/// classify.call(inputs).on_done(move |result| sender.send(result.is_ok()).unwrap());
/// assert!(receiver.recv().unwrap());
/// # Ok::<(), tensorcast::Error>(())
/// # }).unwrap();
/// ```
#[must_use = "a call does nothing until it is awaited or given a callback"]
pub struct Call<T = Tensor> {
    function: Function,
    options: CallOptions,
    unwrap: Unwrap<T>,
    stage: CallStage<T>,
}

enum CallStage<T> {
    Ready(Vec<Argument>),
    /// The inputs do not fit the function.
    Refused(Error),
    Running {
        answer: oneshot::Receiver<Result<Outputs<T>>>,
        /// Dropping this handle cancels the run.
        call: CallHandle,
    },
}

impl<T> CallStage<T> {
    fn new(arguments: Result<Vec<Argument>>) -> Self {
        arguments.map_or_else(Self::Refused, Self::Ready)
    }

    fn take_arguments(&mut self) -> Result<Vec<Argument>> {
        match self {
            Self::Ready(arguments) => Ok(std::mem::take(arguments)),
            Self::Refused(error) => Err(error.clone()),
            Self::Running { .. } => Err(error!(FailedPrecondition, "the call has started already")),
        }
    }
}

impl Call {
    pub(super) fn new(function: Function, arguments: Result<Vec<Argument>>) -> Self {
        let unwrap =
            |result| if let Argument::Tensor(tensor) = result { Some(tensor) } else { None };
        Self { function, options: CallOptions::default(), unwrap, stage: CallStage::new(arguments) }
    }

    /// Leaves the results on the devices that make them, and returns handles to them.
    pub fn keep_on_device(mut self) -> Call<TensorHandle> {
        Call {
            function: self.function,
            options: CallOptions { keeps_results: true, ..self.options },
            unwrap: |result| {
                if let Argument::Handle(handle) = result { Some(handle) } else { None }
            },
            stage: CallStage::new(self.stage.take_arguments()),
        }
    }
}

impl<T: Send + 'static> Call<T> {
    /// Fails the call with [`Code::DeadlineExceeded`](crate::Code::DeadlineExceeded) if it has not
    /// finished this long from now.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.options.deadline = self.function.now().checked_add(timeout);
        self
    }

    /// Like [`timeout`](Self::timeout), with a moment that several calls can share. tokio's
    /// `Instant` will do too, and unlike the standard one it follows a simulation's clock.
    pub fn deadline(mut self, deadline: impl Into<Instant>) -> Self {
        self.options.deadline = Some(deadline.into());
        self
    }

    /// Fails the call with [`Code::Cancelled`](crate::Code::Cancelled) if the token is cancelled.
    /// The call only listens: however it ends, it cancels no other that shares the token.
    pub fn cancel_with(mut self, token: &CancellationToken) -> Self {
        self.options.token = Some(token.clone());
        self
    }

    /// Fails the call with [`Code::ResourceExhausted`](crate::Code::ResourceExhausted) rather than
    /// queue it for a device that is full.
    pub fn no_wait(mut self) -> Self {
        self.options.refuses_to_wait = true;
        self
    }

    /// Records the call's turns, ops and transfers in a trace. Tracing adds a fraction of a
    /// microsecond to each event.
    pub fn trace(mut self, trace: &Trace) -> Self {
        self.options.trace = Some(trace.clone());
        self
    }

    /// Starts the call now, and has it call `done` exactly once, whatever happens.
    ///
    /// `done` runs on one of the runtime's threads, so it must not block. If the call is refused,
    /// as for a wrong input, `done` runs at once on this thread.
    pub fn on_done(mut self, done: impl FnOnce(Result<Outputs<T>>) + Send + 'static) {
        match self.stage.take_arguments() {
            Ok(arguments) => drop(self.start(arguments, |result| {
                // A user's callback may take long, whatever it should do.
                wakes::flush();
                done(result)
            })),
            Err(error) => call_back(|| done(Err(error))),
        }
    }

    /// Starts the call for its future, unless it has started or been refused. Returns whether it
    /// started now.
    pub(super) fn begin(&mut self) -> bool {
        let CallStage::Ready(arguments) = &mut self.stage else { return false };
        let (arguments, (sender, answer)) = (std::mem::take(arguments), oneshot::channel());
        let call = self.start(arguments, |result| drop(sender.send(result)));
        self.stage = CallStage::Running { answer, call: call.cancel_on_drop() };
        true
    }

    fn start(
        &mut self,
        arguments: Vec<Argument>,
        done: impl FnOnce(Result<Outputs<T>>) + Send + 'static,
    ) -> CallHandle {
        let (options, unwrap) = (std::mem::take(&mut self.options), self.unwrap);
        self.function.start(arguments, options, move |interface, answer| {
            done(Outputs::new(interface, answer, unwrap))
        })
    }
}

impl<T: Send + 'static> Future for Call<T> {
    type Output = Result<Outputs<T>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let is_new = self.begin();
        let (answer, call) = match &mut self.stage {
            CallStage::Running { answer, call } => (answer, call),
            CallStage::Refused(error) => return Poll::Ready(Err(error.clone())),
            CallStage::Ready(_) => unreachable!("it has just begun"),
        };
        if is_new {
            spin_until(|| !call.is_imminent());
        }
        // Taking from tokio's budget lets other tasks run between a loop's quick calls.
        let budget = std::task::ready!(tokio::task::coop::poll_proceed(context));
        let mut result = answer.try_recv();
        if matches!(result, Err(TryRecvError::Empty)) {
            call.on_answer(context.waker());
            result = answer.try_recv();
        }
        if matches!(result, Err(TryRecvError::Empty)) {
            return Poll::Pending;
        }
        budget.made_progress();
        call.keep_on_drop();
        Poll::Ready(result.unwrap_or_else(|_| Err(error!(Internal, "the call was never answered"))))
    }
}

impl<T> fmt::Debug for Call<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Call").field("function", &self.function).finish_non_exhaustive()
    }
}
