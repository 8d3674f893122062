//! The threads of a plugin's device. Our futures never continue on a plugin's own thread, where
//! calling back into the plugin could deadlock.

use std::panic::AssertUnwindSafe;
use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};

use futures::channel::mpsc::{UnboundedSender, unbounded};
use futures::executor::block_on;
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt};
use tokio::sync::oneshot;

use crate::device::Pending;
use crate::error::{Error, Result, ensure, error};
use crate::pool::mark_runtime_thread;

/// Spawns work on an [`ExecutorThread`], without keeping the thread alive.
#[derive(Clone)]
pub struct ThreadSpawner(UnboundedSender<BoxFuture<'static, ()>>);

/// A thread that polls futures. Dropping this handle lets the work that has begun finish, and joins
/// the thread.
pub struct ExecutorThread {
    pub spawner: ThreadSpawner,
    thread: Option<JoinHandle<()>>,
}

impl ExecutorThread {
    pub fn start(name: &str) -> Result<Self> {
        /// Compilers recurse deeply, and are used to the stack of a C program.
        const STACK_BYTES: usize = 8 << 20;
        let (sender, tasks) = unbounded();
        let serve = move || {
            mark_runtime_thread();
            block_on(tasks.for_each_concurrent(None, |task| task));
        };
        let thread =
            thread::Builder::new().name(name.to_owned()).stack_size(STACK_BYTES).spawn(serve);
        let failed = |cause| error!(ResourceExhausted, "cannot start the thread {name}: {cause}");
        Ok(Self { spawner: ThreadSpawner(sender), thread: Some(thread.map_err(failed)?) })
    }
}

impl Drop for ExecutorThread {
    fn drop(&mut self) {
        self.spawner.0.close_channel();
        let other = self.thread.take().filter(|own| own.thread().id() != thread::current().id());
        if let Some(Err(payload)) = other.map(JoinHandle::join) {
            tracing::error!(error = %Error::from_panic(&*payload), "a plugin device's thread failed");
        }
    }
}

impl ThreadSpawner {
    /// Starts the work at once. The work finishes even if the returned future is dropped, so that
    /// its memory counts until the end.
    pub fn run<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Pending<T> {
        let (sender, outcome) = oneshot::channel();
        let task = async move {
            let outcome = Box::pin(AssertUnwindSafe(work).catch_unwind()).await;
            drop(sender.send(outcome.unwrap_or_else(|panic| Err(Error::from_panic(&*panic)))));
        };
        // A task that is refused drops its sender, which tells the caller.
        drop(self.0.unbounded_send(task.boxed()));
        received(outcome)
    }
}

/// Tells work that cannot be dropped whether its caller still waits for the outcome.
#[derive(Clone)]
pub struct CallerWatch(Weak<()>);

impl CallerWatch {
    /// Calls `start` with a new watch. The caller has gone once the returned future is dropped.
    pub fn of<T: 'static>(start: impl FnOnce(Self) -> Pending<T>) -> Pending<T> {
        let interest = Arc::new(());
        start(Self(Arc::downgrade(&interest))).inspect(|_| drop(interest)).boxed()
    }

    pub fn check(&self) -> Result<()> {
        ensure!(self.0.strong_count() > 0, Cancelled, "nobody waits for the run");
        Ok(())
    }
}

pub fn received<T: Send + 'static>(outcome: oneshot::Receiver<Result<T>>) -> Pending<T> {
    let stopped = |_| Err(error!(Unavailable, "the device has stopped"));
    outcome.map(move |outcome| outcome.unwrap_or_else(stopped)).boxed()
}
