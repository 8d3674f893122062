//! A runtime's threads as one value: started together, and drained and joined in order.

use std::pin::pin;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use futures::future::select;
use tokio::sync::{broadcast, oneshot, watch};
use tokio_util::sync::CancellationToken;

use super::arbiter::{Arbiter, Spawner};
use super::events::BACKLOG;
use super::fleet::{Fleet, shut_down};
use super::gate::{Capacity, Gate};
use super::policy::Supervision;
use super::request::Calls;
use super::supervisor::{Close, Drain, Settings, Supervisor};
use crate::error::{Result, error};
use crate::pool::{ComputePool, is_runtime_thread, mark_runtime_thread};

/// Where device actors run.
#[derive(Clone, Copy, PartialEq)]
pub enum Hosting {
    Threads,
    CurrentLocalSet,
}

pub struct System {
    fleet: Fleet,
    /// Taken when shutdown begins.
    threads: Option<Threads>,
    /// The thread that is shutting the others down.
    closer: Option<JoinHandle<()>>,
    /// Tells it not to wait for calls.
    dropped: CancellationToken,
}

/// In the order in which they are joined.
struct Threads {
    _supervisor: Arbiter,
    _devices: Option<Arbiter>,
    _workers: ComputePool,
}

impl System {
    /// Starts a supervisor with no devices.
    pub fn start(
        workers: ComputePool,
        hosting: Hosting,
        policy: Supervision,
        capacity: Capacity,
    ) -> Result<Self> {
        let (control, host_is_local) =
            (Arbiter::start("tc-supervisor")?, hosting == Hosting::CurrentLocalSet);
        let tokio = control.spawner().tokio.clone();
        let devices = (!host_is_local).then(|| Arbiter::start("tc-devices")).transpose()?;
        let host = devices.as_ref().map_or_else(
            || Spawner::on_current_local_set(tokio.clone()),
            |devices| Ok(devices.spawner().clone()),
        )?;

        let ((publisher, membership), announcer) =
            (watch::channel(Arc::default()), broadcast::Sender::new(BACKLOG));
        let (calls, pool) = (Calls::new(policy.retries), workers.pool().clone());
        let settings =
            Settings { host, host_is_local, pool, policy, capacity, epoch: Arc::default() };
        let epoch = settings.epoch.clone();
        let lobby =
            Capacity { in_flight: capacity.in_flight.saturating_add(capacity.queued), queued: 0 };
        let events = announcer.downgrade();
        let supervisor = Supervisor::new(settings, publisher, announcer);
        let supervisor = control
            .spawner()
            .start(supervisor, |error| tracing::error!(%error, "the supervisor failed"));
        Ok(Self {
            fleet: Fleet {
                supervisor,
                membership,
                events,
                epoch,
                lobby: Gate::new(lobby, Arc::default()),
                calls,
                tokio,
                host_is_local,
            },
            threads: Some(Threads { _supervisor: control, _devices: devices, _workers: workers }),
            closer: None,
            dropped: CancellationToken::new(),
        })
    }

    pub fn fleet(&self) -> &Fleet {
        &self.fleet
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
            let Fleet { supervisor, lobby, calls, .. } = self.fleet.clone();
            let dropped = self.dropped.clone();
            calls.close();
            let close = move || {
                mark_runtime_thread();
                // An error means that the supervisor is gone, and with it anything to wait for.
                let _ = futures::executor::block_on(async {
                    select(pin!(calls.ended()), pin!(dropped.cancelled())).await;
                    lobby.end(&shut_down());
                    supervisor.send(Drain).await?;
                    supervisor.send(Close).await
                });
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
        let reason =
            error!(Cancelled, "the runtime was dropped; use Runtime::shutdown to let calls finish");
        let membership = self.fleet.membership.borrow().clone();
        self.fleet.lobby.end(&reason);
        membership.actors.values().for_each(|actor| actor.site.gate.end(&reason));
        self.dropped.cancel();
        self.begin_shutdown();
        if let Some(closer) = self.closer.take().filter(|_| !is_runtime_thread()) {
            // It has nothing to report: the arbiters log their own failures.
            let _ = closer.join();
        }
    }
}
