//! One life of a device: starting its actor, watching its health, and freeing it.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::task::{AbortHandle, spawn_local};
use tokio::time::{sleep, timeout};

use super::arbiter::Arbiter;
use super::device::DeviceActor;
use super::handle::DeviceHandle;
use super::messages::{CheckHealth, Stop};
use super::policy::Supervision;
use super::site::Site;
use crate::backend::Backend;
use crate::device::DeviceState;
use crate::error::{Error, catch_panic, error};
use crate::pool::mark_runtime_thread;

/// What the supervisor holds of a device actor. Its methods run on the supervisor's thread.
pub struct Incarnation {
    pub handle: DeviceHandle,
    /// A backend that might block has a thread to itself.
    own_thread: Option<Arbiter>,
    health_checks: Option<AbortHandle>,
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
    ) -> Self {
        let (site, (_dropped, actor_dropped)) = (Arc::new(site), oneshot::channel());
        let lifeline = Lifeline { site: site.clone(), _dropped };
        let address = site
            .host
            .start(DeviceActor::new(site.clone(), backend), move |panic| lifeline.cut(panic));
        let handle = DeviceHandle { site, address };
        let health_checks =
            health.map(|policy| spawn_local(watch_health(handle.clone(), policy)).abort_handle());
        Self { handle, own_thread, health_checks, actor_dropped }
    }

    /// Ends the device if it has not crashed. The future says when its memory has been freed, or
    /// gives up on an actor that is stuck after `patience`.
    pub fn retire(self, reason: &Error, patience: Duration) -> impl Future<Output = ()> + use<> {
        let DeviceHandle { site, address } = self.handle;
        self.health_checks.inspect(AbortHandle::abort);
        site.device.end(DeviceState::Removed, reason);
        let reason = site.device.check().err().unwrap_or_else(|| reason.clone());
        site.gate.end(&reason);
        let (resources, (freed, on_freed)) =
            (site.device.resources().close(reason), oneshot::channel::<()>());
        // Any of these steps may be stuck in users' code, so they get a thread that can be left
        // behind.
        let device = site.device.clone();
        let free = move || {
            mark_runtime_thread();
            device.tenants().iter().for_each(|tenant| tenant.evict(&device));
            // Resources go first, because dropping one may need the backend.
            if let Err(error) = catch_panic(|| drop(resources)) {
                tracing::error!(%error, "a resource failed as it was dropped");
            }
            address.do_send(Stop);
            // The sender is dropped with the actor, never used.
            let _ = self.actor_dropped.blocking_recv();
            drop((self.own_thread, freed));
        };
        let thread = thread::Builder::new().name("tc-retire".to_owned()).spawn(free);
        async move {
            match (timeout(patience, on_freed).await, thread) {
                (Ok(_), Ok(thread)) => drop(thread.join()),
                _ if patience.is_zero() => {}
                _ => tracing::warn!(device = %site.device.name(), "stuck, and left behind"),
            }
        }
    }
}

async fn watch_health(DeviceHandle { site, address }: DeviceHandle, policy: Supervision) {
    loop {
        sleep(policy.health_interval).await;
        let (answer, mut answered) = oneshot::channel();
        address.do_send(CheckHealth(answer));
        // A mailbox has no priorities, so the question may be behind many runs. Those show life
        // too.
        let mut finished = site.gate.finished();
        while timeout(policy.health_timeout, &mut answered).await.is_err() {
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
