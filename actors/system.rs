//! A runtime's threads as one value: started together, and drained and joined in order.

use std::sync::Arc;
use std::thread::{self, JoinHandle, ThreadId};

use actix::Addr;
use tokio::sync::{oneshot, watch};

use super::arbiter::Arbiter;
use super::gate::shut_down;
use super::supervisor::{Add, Drain, Membership, NewDevice, Supervisor};
use crate::error::{Error, Result};
use crate::pool::Workers;

pub struct System {
    supervisor: Addr<Supervisor>,
    membership: watch::Receiver<Arc<Membership>>,
    blocking: Blocking,
    /// Taken when shutdown begins.
    threads: Option<Threads>,
    own_threads: Vec<ThreadId>,
    /// The thread that is shutting the others down.
    closer: Option<JoinHandle<()>>,
}

/// In the order in which they are joined.
struct Threads {
    _supervisor: Arbiter,
    _devices: Arbiter,
    _workers: Workers,
}

/// Runs work that blocks, such as reading a model, on threads of the runtime's own.
#[derive(Clone)]
pub struct Blocking(tokio::runtime::Handle);

impl Blocking {
    pub async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let span = tracing::Span::current();
        let outcome = self.0.spawn_blocking(move || span.in_scope(work)).await;
        outcome.map_err(|failure| {
            failure
                .try_into_panic()
                .map_or_else(|_| shut_down(), |payload| Error::from_panic(&*payload))
        })?
    }
}

impl System {
    pub fn start(workers: Workers) -> Result<Self> {
        let (control, devices) = (Arbiter::start("tc-supervisor")?, Arbiter::start("tc-devices")?);
        let (publisher, membership) = watch::channel(Arc::default());
        let supervisor = Supervisor {
            arbiter: devices.spawner().clone(),
            pool: workers.pool().clone(),
            membership: publisher,
        };
        Ok(Self {
            supervisor: control.spawner().start(|| supervisor),
            membership,
            blocking: Blocking(control.spawner().tokio.clone()),
            own_threads: workers
                .thread_ids()
                .chain(control.thread_id())
                .chain(devices.thread_id())
                .collect(),
            threads: Some(Threads { _supervisor: control, _devices: devices, _workers: workers }),
            closer: None,
        })
    }

    pub async fn add(&self, devices: Vec<NewDevice>) -> Result<()> {
        self.supervisor.send(Add(devices)).await.map_err(|_| shut_down())
    }

    pub fn membership(&self) -> Arc<Membership> {
        self.membership.borrow().clone()
    }

    pub fn blocking(&self) -> &Blocking {
        &self.blocking
    }

    /// Lets the admitted runs finish, then joins every thread.
    pub async fn shutdown(mut self) {
        // The sender is dropped, never used, when the work is done.
        let _ = self.begin_shutdown().await;
    }

    /// Draining and joining block, and may be asked for by one of the threads to be joined, so
    /// they get a thread of their own.
    fn begin_shutdown(&mut self) -> oneshot::Receiver<()> {
        let (finished, on_finish) = oneshot::channel();
        if let Some(threads) = self.threads.take() {
            let drain = self.supervisor.send(Drain);
            let close = move || {
                // An error means that the supervisor is gone, and with it anything to wait for.
                let _ = futures::executor::block_on(drain);
                drop((threads, finished));
            };
            let closer = thread::Builder::new().name("tc-shutdown".to_owned()).spawn(close);
            self.closer = closer
                .inspect_err(|cause| tracing::warn!(%cause, "shut down without draining"))
                .ok();
        }
        on_finish
    }
}

impl Drop for System {
    fn drop(&mut self) {
        self.membership().devices.iter().for_each(|device| device.gate.abandon());
        self.begin_shutdown();
        if let Some(closer) =
            self.closer.take().filter(|_| !self.own_threads.contains(&thread::current().id()))
        {
            // It has nothing to report: the arbiters log their own failures.
            let _ = closer.join();
        }
    }
}
