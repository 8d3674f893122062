//! A runtime's threads as one value: started together, and drained and joined in order.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::JoinHandle;
use std::time::Duration;

use futures::FutureExt;
use futures::future::select;
use parking_lot::Mutex;
use tokio::sync::{broadcast, oneshot};
use tokio_util::sync::CancellationToken;

use super::admission::{Capacity, Gate};
use super::call_counter::CallCounter;
use super::events::BACKLOG;
use super::host::{Arbiter, DeviceThreads, Hosting, shut_down};
use super::meters::watch_devices;
use super::supervision::Supervision;
use super::supervisor::{
    Close, Drain, MembershipPublisher, MembershipWatch, Supervisor, SupervisorConfig,
};
use super::system_handle::SystemHandle;
use crate::error::{Result, error};
use crate::pool::{ComputePool, is_runtime_thread};

/// How long a drop lets the calls in flight hold up its last work.
const DROP_GRACE: Duration = Duration::from_secs(5);

pub struct ActorSystem {
    handle: SystemHandle,
    /// The threads are taken when the shutdown begins.
    threads: Mutex<Option<Threads>>,
    /// The thread that is shutting the others down.
    closer: Mutex<Option<JoinHandle<()>>>,
    /// Cancelling this tells the closer not to wait for calls.
    dropped: CancellationToken,
    /// The closer cancels this when it has finished.
    finished: CancellationToken,
}

/// Closes the system when a shutdown ends or is abandoned.
struct CloseOnDrop<'a>(&'a ActorSystem);

impl Drop for CloseOnDrop<'_> {
    fn drop(&mut self) {
        self.0.close();
    }
}

/// The fields are dropped, and so their threads joined, in this order.
struct Threads {
    _supervisor: Option<Arbiter>,
    _devices: StopOnDrop,
    _compute_pool: ComputePool,
}

/// Handles to the system share the device threads, and must not keep them running.
struct StopOnDrop(Arc<DeviceThreads>);

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        self.0.stop();
    }
}

impl ActorSystem {
    /// Starts a supervisor with no devices.
    pub fn start(
        compute_pool: ComputePool,
        hosting: Hosting,
        policy: Supervision,
        capacity: Capacity,
    ) -> Result<Self> {
        let control = hosting.start_supervisor_thread()?;
        let device_threads =
            Arc::new(hosting.start_device_threads(&control.spawner, compute_pool.pool())?);
        let (host, has_device_threads) =
            (control.spawner.host.clone(), matches!(hosting, Hosting::Threads));
        let (calls, pool) =
            (CallCounter::new(policy.retries, host.clone()), compute_pool.pool().clone());
        let threads = pool.threads();
        let config = SupervisorConfig {
            host: host.clone(),
            device_threads: device_threads.clone(),
            hosting,
            pool,
            policy,
            capacity,
        };
        let (membership, event_sender) =
            (Arc::<MembershipWatch>::default(), broadcast::Sender::new(BACKLOG));
        let events = event_sender.downgrade();
        let supervisor = control.spawner.start(
            Supervisor::new(config, MembershipPublisher(membership.clone()), event_sender),
            host.supervisor_panic_handler(),
        );
        let pending_calls = Gate::for_pending_calls(capacity, host.clone());
        watch_devices(&host, membership.clone());
        Ok(Self {
            handle: SystemHandle {
                supervisor,
                membership,
                events,
                pending_calls,
                calls,
                host,
                has_device_threads,
                device_threads: device_threads.clone(),
                capacity,
                threads,
            },
            threads: Some(Threads {
                _supervisor: control.arbiter,
                _devices: StopOnDrop(device_threads),
                _compute_pool: compute_pool,
            })
            .into(),
            closer: Mutex::default(),
            dropped: CancellationToken::new(),
            finished: CancellationToken::new(),
        })
    }

    pub fn handle(&self) -> &SystemHandle {
        &self.handle
    }

    /// Lets the admitted runs finish, does the `last_work` that needs the devices, and then joins
    /// every thread.
    pub async fn shutdown(&self, last_work: impl Future<Output = ()>) {
        let _close = CloseOnDrop(self);
        self.handle.calls.close();
        let finish = async {
            self.handle.calls.ended().await;
            last_work.await;
        };
        self.dropped.run_until_cancelled(finish).await;
        self.begin_shutdown();
        self.finished.cancelled().await;
    }

    /// Does the `last_work` that needs the devices, for a runtime that is being dropped. This blocks, but
    /// gives up on calls that do not end. In a simulation, a drop plays the death of the process.
    pub fn finish_blocking(&self, last_work: impl Future<Output = ()> + Send + 'static) {
        let SystemHandle { host, calls, .. } = self.handle.clone();
        if host.is_simulated() || is_runtime_thread() || self.handle.is_dropped() {
            return;
        }
        calls.close();
        let (system, timer) = (self.handle.clone(), host.clone());
        let give_up = async move {
            let _ = system.attached(async move { timer.sleep(DROP_GRACE).map(Ok).await }).await;
            if calls.ended().now_or_never().is_some() {
                std::future::pending::<()>().await;
            }
            tracing::error!(
                "the runtime was dropped during a long call, before its state was saved"
            );
        };
        let work = async { _ = select(pin!(last_work), pin!(give_up)).await };
        // The work logs its own failures.
        let _ = host.spawn_thread("tc-save", work).map(JoinHandle::join);
    }

    /// Draining and joining block, and may be asked for by one of the threads to be joined, so
    /// they get a thread of their own.
    fn begin_shutdown(&self) {
        let mut closer = self.closer.lock();
        if let Some(threads) = self.threads.lock().take() {
            let finished = self.finished.clone().drop_guard();
            let SystemHandle { supervisor, pending_calls, calls, .. } = self.handle.clone();
            let dropped = self.dropped.clone();
            calls.close();
            let close = async move {
                select(pin!(calls.ended()), pin!(dropped.cancelled())).await;
                pending_calls.end(&shut_down());
                // Each sender is dropped, never used.
                let ((drain, drained), (close, closed)) = (oneshot::channel(), oneshot::channel());
                supervisor.do_send(Drain(drain));
                let _ = drained.await;
                supervisor.do_send(Close(close));
                let _ = closed.await;
                drop((threads, finished));
            };
            *closer = self.handle.host.spawn_thread("tc-shutdown", close);
        }
    }

    /// Cancels the calls that are left, and joins every thread.
    fn close(&self) {
        let reason =
            error!(Cancelled, "the runtime was dropped; use Runtime::shutdown to let calls finish");
        self.handle.calls.is_dropped.store(true, Relaxed);
        let membership = self.handle.membership.latest();
        self.handle.pending_calls.end(&reason);
        membership.actors.values().for_each(|actor| actor.shared.gate.end(&reason));
        self.dropped.cancel();
        self.begin_shutdown();
        let closer = self.closer.lock().take();
        if let Some(closer) = closer.filter(|_| !is_runtime_thread()) {
            // The closer has nothing to report: the arbiters log their own failures.
            let _ = closer.join();
        }
    }
}

impl Drop for ActorSystem {
    fn drop(&mut self) {
        self.close();
    }
}
