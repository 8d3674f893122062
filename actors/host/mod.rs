//! Where the actors get their threads, clock, tasks and identifiers: from the machine, or from a
//! simulation.

mod arbiter;
mod hosting;
mod simulation;
mod spin;

use std::future::pending;
use std::pin::pin;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use futures::FutureExt;
use futures::future::{AbortHandle, Either, abortable, select};
use tokio::runtime::Handle;
use tokio::sync::{Notify, oneshot};
use uuid::Uuid;

use super::simulator::Simulator;
use crate::device::Device;
use crate::error::{Error, Result, catch_panic, error};
use crate::pool::mark_runtime_thread;

pub(super) use arbiter::one_way;
pub use arbiter::{Arbiter, Spawner};
pub use hosting::{DeviceThreads, Hosting};
pub use simulation::CallHost;
pub use spin::spin_until;

/// The environment of an actor. Actors call the same methods on a real and on a simulated host.
#[derive(Clone)]
pub enum Host {
    /// One of the runtime's actor threads, with its timers and its threads for blocking work.
    Real(Handle),
    Simulated {
        simulator: Arc<dyn Simulator>,
        /// The device that owns the tasks, which do not run while that device is frozen.
        owner: Option<Device>,
    },
}

/// Stops a task when it is dropped.
pub struct TaskGuard(AbortHandle);

impl Drop for TaskGuard {
    fn drop(&mut self) {
        self.0.abort();
    }
}

pub fn shut_down() -> Error {
    error!(
        Unavailable,
        "the runtime has shut down; keep the Runtime alive for as long as its functions are called"
    )
}

impl Host {
    pub fn is_simulated(&self) -> bool {
        self.simulator().is_some()
    }

    fn simulator(&self) -> Option<&Arc<dyn Simulator>> {
        if let Self::Simulated { simulator, .. } = self { Some(simulator) } else { None }
    }

    pub fn now(&self) -> Instant {
        self.simulator().map_or_else(Instant::now, |simulator| simulator.now())
    }

    pub fn new_id(&self) -> Uuid {
        self.simulator().map_or_else(Uuid::new_v4, |simulator| simulator.new_id())
    }

    /// Only this host's own tasks may sleep.
    pub async fn sleep_until(&self, moment: Instant) {
        match self.simulator() {
            Some(simulator) => simulator.sleep_until(moment).await,
            None => tokio::time::sleep_until(moment.into()).await,
        }
    }

    pub async fn sleep(&self, time: Duration) {
        match self.now().checked_add(time) {
            Some(moment) => self.sleep_until(moment).await,
            None => pending().await,
        }
    }

    /// Returns `None` if the time runs out before the work ends.
    pub async fn timeout<T>(&self, limit: Duration, work: impl Future<Output = T>) -> Option<T> {
        match select(pin!(work), pin!(self.sleep(limit))).await {
            Either::Left((outcome, _)) => Some(outcome),
            Either::Right(_) => None,
        }
    }

    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        match self {
            // Boxing compiles tokio's task machinery once, and not for each type of future.
            Self::Real(tokio) => drop(tokio.spawn(task.boxed())),
            Self::Simulated { simulator, owner } => {
                simulator.spawn(owner.as_ref(), Box::new(|| task.boxed_local()))
            }
        }
    }

    pub fn spawn_guarded(&self, task: impl Future<Output = ()> + Send + 'static) -> TaskGuard {
        let (task, handle) = abortable(task);
        self.spawn(task.map(drop));
        TaskGuard(handle)
    }

    /// Starts work that blocks, such as reading a model. The work goes on if the future is dropped.
    pub fn blocking<T: Send + 'static, W: FnOnce() -> Result<T> + Send + 'static>(
        &self,
        work: W,
    ) -> impl Future<Output = Result<T>> + use<T, W> {
        let ((sender, outcome), span) = (oneshot::channel(), tracing::Span::current());
        let work = move || drop(sender.send(span.in_scope(|| catch_panic(work)).flatten()));
        match self {
            Self::Real(tokio) => drop(tokio.spawn_blocking(work)),
            Self::Simulated { simulator, .. } => {
                let done = simulator.sleep_until(simulator.now() + simulator.blocking_time());
                self.spawn(done.map(|()| work()));
            }
        }
        outcome.map(|outcome| outcome.map_err(|_| shut_down())?)
    }

    /// Starts work that blocks, and whose end nobody waits for.
    pub fn spawn_blocking(&self, work: impl FnOnce() + Send + 'static) {
        drop(self.blocking(|| {
            work();
            Ok(())
        }));
    }

    /// Runs a task that may block for good, or that joins the runtime's threads, on a thread of
    /// its own that can be left behind.
    pub fn spawn_thread(
        &self,
        name: &str,
        task: impl Future<Output = ()> + Send + 'static,
    ) -> Option<JoinHandle<()>> {
        if self.is_simulated() {
            self.spawn(task);
            return None;
        }
        let thread = thread::Builder::new().name(name.to_owned()).spawn(|| {
            mark_runtime_thread();
            futures::executor::block_on(task);
        });
        thread.inspect_err(|cause| tracing::warn!(%cause, name, "cannot start a thread")).ok()
    }
}

/// Waits until a condition holds. Whoever may have made it hold calls `notify_waiters`.
pub async fn wait_until(changed: &Notify, holds: impl Fn() -> bool) {
    loop {
        let mut change = pin!(changed.notified());
        change.as_mut().enable();
        if holds() {
            return;
        }
        change.await;
    }
}
