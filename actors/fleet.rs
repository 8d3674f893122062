//! A handle to a runtime's supervisor and to what it publishes.

use std::pin::pin;
use std::sync::Arc;

use actix::Addr;
use futures::FutureExt;
use futures::future::{BoxFuture, Shared, select};
use tokio::runtime::Handle;
use tokio::sync::{broadcast, oneshot, watch};
use tokio::task::JoinError;

use super::events::{DeviceEvent, DeviceEvents};
use super::gate::{Gate, Refusal, shut_down};
use super::handle::DeviceHandle;
use super::run::Request;
use super::supervisor::{Add, Membership, NewDevice, Remove, Supervisor};
use crate::backend::Blueprint;
use crate::device::{Device, DeviceManager, DeviceSelector, StaticDeviceManager};
use crate::error::{Error, Result};

/// The outcome of a task, for any number of waiters.
pub type Job = Shared<BoxFuture<'static, Result<()>>>;

#[derive(Clone)]
pub struct Fleet {
    pub(super) supervisor: Addr<Supervisor>,
    pub(super) membership: watch::Receiver<Arc<Membership>>,
    /// Weak, so that the streams end with the supervisor.
    pub(super) events: broadcast::WeakSender<DeviceEvent>,
    /// Admits the calls that are waiting for a device.
    pub(super) lobby: Arc<Gate>,
    /// The supervisor's thread.
    pub(super) tokio: Handle,
    pub(super) host_is_local: bool,
}

impl Fleet {
    pub fn snapshot(&self) -> StaticDeviceManager {
        self.membership.borrow().devices.snapshot()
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

    /// `None` if that incarnation has ended.
    pub fn actor_of(&self, device: &Device) -> Option<DeviceHandle> {
        self.membership.borrow().actors.get(&device.info().incarnation()).cloned()
    }

    /// Runs a task to its end on the supervisor's thread, whether or not anyone waits for it.
    pub fn spawn(&self, task: impl Future<Output = Result<()>> + Send + 'static) -> Job {
        self.tokio.spawn(task).map(|outcome| outcome.map_err(task_failed)?).boxed().shared()
    }

    /// Holds a request that has no device while `deliver` finds it one, or until its caller gives
    /// up.
    pub fn defer<F: Future<Output = ()> + Send + 'static>(
        &self,
        mut request: Request,
        deliver: impl FnOnce(Request) -> F,
    ) {
        let permit = match self.lobby.admit(&request.done, true) {
            Ok(permit) => permit,
            Err(Refusal::Closed) => return request.finish(Err(shut_down())),
            Err(Refusal::Full(error)) => return request.finish(Err(error)),
        };
        request.set_alarm(&self.tokio);
        let (ticket, delivery) = (request.ticket(), deliver(request));
        self.tokio.spawn(async move {
            select(pin!(delivery), pin!(ticket.cancelled())).await;
            drop(permit);
        });
    }
}

fn task_failed(failure: JoinError) -> Error {
    failure.try_into_panic().map_or_else(|_| shut_down(), |payload| Error::from_panic(&*payload))
}
