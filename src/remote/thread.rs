//! A thread for sockets, so that remote devices work from any executor.

use std::pin::pin;
use std::thread::{self, JoinHandle};

use futures::FutureExt;
use futures::future::{Either, select};
use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;

use crate::device::Pending;
use crate::error::{Error, Result, error};
use crate::pool::mark_runtime_thread;

/// Dropping this handle drops the thread's tasks and joins the thread.
pub struct NetworkThread {
    pub tasks: Tasks,
    stop: Option<oneshot::Sender<()>>,
    thread: Option<JoinHandle<()>>,
}

/// Spawns work on a network thread, without keeping the thread alive.
#[derive(Clone)]
pub struct Tasks(Handle);

impl NetworkThread {
    /// Starts the thread, which runs `on_stop` last.
    pub fn start(name: &str, on_stop: impl Future<Output = ()> + Send + 'static) -> Result<Self> {
        let failed = |cause| error!(ResourceExhausted, "cannot start the thread {name}: {cause}");
        let runtime = Builder::new_current_thread().enable_all().build().map_err(failed)?;
        let (tasks, (stop, stopped)) = (Tasks(runtime.handle().clone()), oneshot::channel());
        let serve = move || {
            mark_runtime_thread();
            runtime.block_on(stopped.then(|_| on_stop));
            // A DNS look-up cannot be interrupted, so the runtime does not wait for one.
            runtime.shutdown_background();
        };
        let thread = thread::Builder::new().name(name.to_owned()).spawn(serve).map_err(failed)?;
        Ok(Self { tasks, stop: Some(stop), thread: Some(thread) })
    }
}

impl Drop for NetworkThread {
    fn drop(&mut self) {
        self.stop.take();
        let other = self.thread.take().filter(|own| own.thread().id() != thread::current().id());
        if let Some(Err(payload)) = other.map(JoinHandle::join) {
            tracing::error!(error = %Error::from_panic(&*payload), "a network thread failed");
        }
    }
}

impl Tasks {
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        // Boxing compiles tokio's task machinery once, and not for each type of future.
        self.0.spawn(task.boxed());
    }

    /// Like [`run`](Self::run), but the work finishes even if the returned future is dropped.
    pub fn run_to_end<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Pending<T> {
        let (sender, outcome) = oneshot::channel();
        self.spawn(work.map(|outcome| drop(sender.send(outcome))));
        received(outcome)
    }

    /// Starts the work at once, and stops it if the returned future is dropped.
    pub fn run<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Pending<T> {
        let (mut sender, outcome) = oneshot::channel();
        self.spawn(async move {
            let outcome = match select(pin!(work), pin!(sender.closed())).await {
                Either::Left((outcome, _)) => outcome,
                Either::Right(_) => return,
            };
            drop(sender.send(outcome));
        });
        received(outcome)
    }
}

fn received<T: Send + 'static>(outcome: oneshot::Receiver<Result<T>>) -> Pending<T> {
    outcome.map(|outcome| outcome.unwrap_or_else(|_| Err(disconnected()))).boxed()
}

pub fn disconnected() -> Error {
    Error::interruption("the worker has been disconnected".to_owned())
}
