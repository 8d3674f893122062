//! One life of a device: starting its actor, watching its health, and freeing it.

use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use tokio::sync::oneshot;

use crate::actors::device::{CheckHealth, DeviceActor, DeviceHandle, DeviceShared, Stop};
use crate::actors::host::{Arbiter, Host, TaskGuard};
use crate::actors::simulator::LinkMessage;
use crate::actors::supervision::Supervision;
use crate::backend::Backend;
use crate::device::DeviceState;
use crate::error::{Error, catch_panic, error};

/// What the supervisor holds of a device actor. Its methods run on the supervisor's thread.
pub struct Incarnation {
    pub handle: DeviceHandle,
    /// A backend that might block has a thread to itself.
    own_thread: Option<Arbiter>,
    health_checks: Option<TaskGuard>,
    actor_dropped: oneshot::Receiver<()>,
}

/// Lives exactly as long as the actor. If the actor ends while its device has not, the guard
/// reports a crash.
struct ActorGuard {
    shared: Arc<DeviceShared>,
    _dropped: oneshot::Sender<()>,
}

impl ActorGuard {
    fn crash(&self, cause: Error) {
        self.shared.crash(&cause);
    }
}

impl Drop for ActorGuard {
    fn drop(&mut self) {
        self.crash(error!(
            Unavailable,
            "its actor stopped, as when the LocalSet that hosts it is dropped"
        ));
    }
}

impl Incarnation {
    pub fn start(
        shared: DeviceShared,
        backend: Arc<dyn Backend>,
        own_thread: Option<Arbiter>,
        health: Option<Supervision>,
        host: &Host,
    ) -> Self {
        let (shared, (_dropped, actor_dropped)) = (Arc::new(shared), oneshot::channel());
        let weak = Arc::downgrade(&shared);
        shared.device.on_crash(Box::new(move |cause| {
            weak.upgrade().inspect(|shared| shared.crash(cause));
        }));
        let guard = ActorGuard { shared: shared.clone(), _dropped };
        let address = shared
            .spawner
            .start(DeviceActor::new(shared.clone(), backend), move |panic| guard.crash(panic));
        let handle = DeviceHandle { shared, address };
        let health_checks = health
            .map(|policy| host.spawn_guarded(watch_health(handle.clone(), policy, host.clone())));
        Self { handle, own_thread, health_checks, actor_dropped }
    }

    /// Ends the device if it has not crashed. The future ends when the device's memory has been
    /// freed, or after `timeout` if the actor is stuck.
    pub fn retire(
        self,
        reason: &Error,
        timeout: Duration,
        host: Host,
    ) -> impl Future<Output = ()> + use<> {
        let DeviceHandle { shared, address } = self.handle;
        drop(self.health_checks);
        shared.device.end(DeviceState::Removed, reason);
        let reason = shared.device.check().err().unwrap_or_else(|| reason.clone());
        shared.gate.end(&reason);
        let (resources, (freed, on_freed)) =
            (shared.device.resources().close(reason), oneshot::channel::<()>());
        // Any of these steps may be stuck in users' code, so they get a thread that can be left
        // behind.
        let device = shared.device.clone();
        let free = async move {
            device.migratables().into_iter().for_each(|migratable| migratable.release(&device));
            // Resources go first, because dropping one may need the backend.
            if let Err(error) = catch_panic(|| drop(resources)) {
                tracing::error!(%error, "a resource failed as it was dropped");
            }
            address.do_send(Stop);
            // The sender is dropped with the actor, never used.
            let _ = self.actor_dropped.await;
            drop((self.own_thread, freed));
        };
        let thread = host.spawn_thread("tc-retire", free);
        async move {
            match host.timeout(timeout, on_freed).await {
                Some(_) => drop(thread.map(JoinHandle::join)),
                _ if timeout.is_zero() => {}
                _ => tracing::warn!(device = %shared.device.name(), "stuck, and left behind"),
            }
        }
    }
}

async fn watch_health(
    DeviceHandle { shared, address }: DeviceHandle,
    policy: Supervision,
    host: Host,
) {
    loop {
        host.sleep(policy.health_interval).await;
        let (answer, mut answered) = oneshot::channel();
        let address = address.clone();
        host.transmit(
            CheckHealth(answer),
            |_| LinkMessage::HealthCheck { to: shared.device.clone() },
            move |check, _| address.do_send(check),
        );
        // A mailbox has no priorities, so the check may be behind many runs. A run that finishes
        // also shows that the device is alive.
        let mut finished = shared.gate.finished();
        while host.timeout(policy.health_timeout, &mut answered).await.is_none() {
            let before = std::mem::replace(&mut finished, shared.gate.finished());
            if finished == before {
                return shared.crash(&error!(
                    Unavailable,
                    "it has not responded for {:?}", policy.health_timeout
                ));
            }
        }
    }
}
