//! One life of a device: starting its actor, watching its health, and freeing it.

use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use tokio::sync::oneshot;

use crate::actors::device::{CheckHealth, DeviceActor, DeviceHandle, Site, Stop};
use crate::actors::host::{Arbiter, Host, TaskGuard};
use crate::actors::simulator::Message;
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

/// Lives exactly as long as the actor. An actor that ends before its device has crashed.
struct Lifeline {
    site: Arc<Site>,
    _dropped: oneshot::Sender<()>,
}

impl Lifeline {
    fn cut(&self, cause: Error) {
        self.site.crash(&cause);
    }
}

impl Drop for Lifeline {
    fn drop(&mut self) {
        self.cut(error!(
            Unavailable,
            "its actor stopped, as when the LocalSet that hosts it is dropped"
        ));
    }
}

impl Incarnation {
    pub fn start(
        site: Site,
        backend: Arc<dyn Backend>,
        own_thread: Option<Arbiter>,
        health: Option<Supervision>,
        host: &Host,
    ) -> Self {
        let (site, (_dropped, actor_dropped)) = (Arc::new(site), oneshot::channel());
        let lifeline = Lifeline { site: site.clone(), _dropped };
        let address = site
            .spawner
            .start(DeviceActor::new(site.clone(), backend), move |panic| lifeline.cut(panic));
        let handle = DeviceHandle { site, address };
        let health_checks = health
            .map(|policy| host.spawn_guarded(watch_health(handle.clone(), policy, host.clone())));
        Self { handle, own_thread, health_checks, actor_dropped }
    }

    /// Ends the device if it has not crashed. The future says when its memory has been freed, or
    /// gives up on an actor that is stuck after `patience`.
    pub fn retire(
        self,
        reason: &Error,
        patience: Duration,
        host: Host,
    ) -> impl Future<Output = ()> + use<> {
        let DeviceHandle { site, address } = self.handle;
        drop(self.health_checks);
        site.device.end(DeviceState::Removed, reason);
        let reason = site.device.check().err().unwrap_or_else(|| reason.clone());
        site.gate.end(&reason);
        let (resources, (freed, on_freed)) =
            (site.device.resources().close(reason), oneshot::channel::<()>());
        // Any of these steps may be stuck in users' code, so they get a thread that can be left
        // behind.
        let device = site.device.clone();
        let free = async move {
            device.tenants().iter().for_each(|tenant| tenant.evict(&device));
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
            match host.timeout(patience, on_freed).await {
                Some(_) => drop(thread.map(JoinHandle::join)),
                _ if patience.is_zero() => {}
                _ => tracing::warn!(device = %site.device.name(), "stuck, and left behind"),
            }
        }
    }
}

async fn watch_health(
    DeviceHandle { site, address }: DeviceHandle,
    policy: Supervision,
    host: Host,
) {
    loop {
        host.sleep(policy.health_interval).await;
        let (answer, mut answered) = oneshot::channel();
        let address = address.clone();
        let ask = move |_| address.do_send(CheckHealth(answer));
        match host.simulator().cloned() {
            Some(simulator) => {
                simulator.carry(Message::HealthCheck { to: site.device.clone() }, Box::new(ask))
            }
            None => ask(Ok(())),
        }
        // A mailbox has no priorities, so the question may be behind many runs. Those show life
        // too.
        let mut finished = site.gate.finished();
        while host.timeout(policy.health_timeout, &mut answered).await.is_none() {
            let before = std::mem::replace(&mut finished, site.gate.finished());
            if finished == before {
                return site.crash(&error!(
                    Unavailable,
                    "it has not responded for {:?}", policy.health_timeout
                ));
            }
        }
    }
}
