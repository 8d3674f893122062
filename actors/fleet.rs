//! A handle to a runtime's supervisor and to what it publishes.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use actix::Addr;
use futures::FutureExt;
use futures::future::select;
use tokio::runtime::Handle;
use tokio::sync::{broadcast, oneshot, watch};
use tokio::task::JoinError;

use super::done::{Callback, Ticket};
use super::events::{DeviceEvent, DeviceEvents};
use super::gate::{Gate, Patience, Refusal};
use super::handle::DeviceHandle;
use super::request::{Calls, Request, Router, Terms};
use super::supervisor::{Add, Membership, NewDevice, Remove, Supervisor};
use crate::backend::Blueprint;
use crate::device::{Argument, Device, DeviceManager, DeviceSelector, StaticDeviceManager};
use crate::error::{Error, Result, error};

#[derive(Clone)]
pub struct Fleet {
    pub(super) supervisor: Addr<Supervisor>,
    pub(super) membership: watch::Receiver<Arc<Membership>>,
    /// That of the latest membership, for the path of a call.
    pub(super) epoch: Arc<AtomicU64>,
    /// Weak, so that the streams end with the supervisor.
    pub(super) events: broadcast::WeakSender<DeviceEvent>,
    /// Admits the calls that are waiting for a device.
    pub(super) lobby: Arc<Gate>,
    pub(super) calls: Arc<Calls>,
    /// The supervisor's thread.
    pub(super) tokio: Handle,
    pub(super) host_is_local: bool,
}

impl Fleet {
    pub fn snapshot(&self) -> StaticDeviceManager {
        self.membership.borrow().devices.snapshot()
    }

    pub fn epoch(&self) -> u64 {
        self.epoch.load(Ordering::Acquire)
    }

    pub fn events(&self) -> DeviceEvents {
        DeviceEvents::new(self.events.upgrade().map(|events| events.subscribe()))
    }

    /// Runs work that blocks, such as reading a model, on a thread of the runtime's own.
    pub async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let span = tracing::Span::current();
        let outcome = self.tokio.spawn_blocking(move || span.in_scope(work)).await;
        outcome.map_err(task_failed)?
    }

    /// Makes the backends of the devices that `describe` returns, then adds all of them or none.
    pub async fn add(
        &self,
        describe: impl FnOnce() -> Result<Vec<(Device, Blueprint)>> + Send + 'static,
    ) -> Result<Vec<Device>> {
        let (current, host_is_local) = (self.snapshot(), self.host_is_local);
        let create = move || {
            let batch = describe()?;
            // The supervisor has the last word, but most conflicts show before a backend is made.
            current.with(&batch.iter().map(|(device, _)| device.clone()).collect::<Vec<_>>())?;
            batch
                .into_iter()
                .map(|(device, blueprint)| NewDevice::create(device, blueprint, host_is_local))
                .collect()
        };
        self.supervisor.send(Add(self.blocking(create).await?)).await.map_err(|_| shut_down())?
    }

    pub async fn remove(&self, selectors: Vec<DeviceSelector>) -> Result<()> {
        let (reply, replied) = oneshot::channel();
        self.supervisor.do_send(Remove { selectors, reply });
        replied.await.map_err(|_| shut_down())?
    }

    /// Asks `decide` after each change of membership, until it has an answer.
    pub async fn wait_for<T>(
        &self,
        decide: impl Fn(&StaticDeviceManager) -> Option<T>,
    ) -> Result<T> {
        let mut membership = self.membership.clone();
        loop {
            let devices = membership.borrow_and_update().devices.snapshot();
            match decide(&devices) {
                Some(answer) => return Ok(answer),
                None => membership.changed().await.map_err(|_| shut_down())?,
            }
        }
    }

    /// Ends an incarnation as a fault in it would.
    pub fn crash(&self, device: &Device, cause: &Error) -> Result<()> {
        let actor = self.actor_of(device).filter(|_| device.check().is_ok());
        let actor = actor.ok_or_else(|| {
            error!(FailedPrecondition, "that incarnation of {} has ended already", device.name())
        })?;
        actor.site.crash(cause);
        Ok(())
    }

    /// `None` if that incarnation has ended.
    pub fn actor_of(&self, device: &Device) -> Option<DeviceHandle> {
        self.membership.borrow().actors.get(&device.info().incarnation()).cloned()
    }

    /// Runs a task to its end on the supervisor's thread, whether or not anyone waits for it.
    pub fn spawn<T: Send + 'static>(
        &self,
        task: impl Future<Output = T> + Send + 'static,
    ) -> impl Future<Output = Result<T>> + Send + 'static {
        self.tokio.spawn(task).map(|outcome| outcome.map_err(task_failed))
    }

    /// Begins a call, and returns the means to stop it.
    pub fn call(
        &self,
        function: &str,
        arguments: Vec<Argument>,
        terms: Terms,
        callback: Callback,
        router: Arc<dyn Router>,
    ) -> Ticket {
        let (pass, may_start) = self.calls.begin();
        let request = Request::new(function, arguments, terms, callback, router.clone(), pass);
        let ticket = request.ticket();
        if may_start {
            router.route(request)
        } else {
            request.fail(shut_down())
        }
        ticket
    }

    /// Holds a request that has no device while `deliver` finds it one, or until its caller gives
    /// up.
    pub fn defer<F: Future<Output = ()> + Send + 'static>(
        &self,
        mut request: Request,
        deliver: impl FnOnce(Request) -> F,
    ) {
        let is_new = request.patience != Patience::Assured;
        let permit = match self.lobby.enter(Arc::new(request.ticket()), 0, is_new) {
            Ok(permit) => permit,
            Err(Refusal::Closed(reason)) => return request.fail(reason.unwrap_or_else(shut_down)),
            Err(Refusal::Full) => {
                return request.fail(error!(
                    ResourceExhausted,
                    "too many calls are waiting for a device; retry later, or raise max_queued"
                ));
            }
        };
        request.set_alarm(&self.tokio);
        let (ticket, delivery) = (request.ticket(), deliver(request));
        self.tokio.spawn(async move {
            select(pin!(delivery), pin!(ticket.cancelled())).await;
            drop(permit);
        });
    }
}

pub fn shut_down() -> Error {
    error!(
        Unavailable,
        "the runtime has shut down; keep the Runtime alive for as long as its functions are called"
    )
}

pub fn task_failed(failure: JoinError) -> Error {
    failure.try_into_panic().map_or_else(|_| shut_down(), |payload| Error::from_panic(&*payload))
}
