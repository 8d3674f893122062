//! A handle to a runtime's supervisor and to what it publishes.

use std::sync::Arc;
use std::task::{Wake, Waker};

use actix::Addr;

use futures::FutureExt;
use futures::future::{AbortHandle, abortable};
use parking_lot::Mutex;

use tokio::sync::{broadcast, oneshot};
use uuid::Uuid;

use super::arbiter::Spawner;
use super::done::{Callback, Ticket};
use super::events::{DeviceEvent, DeviceEvents};
use super::gate::{Capacity, Gate, Patience, Permit, Refusal};
use super::handle::DeviceHandle;
use super::host::{Host, shut_down};
use super::membership::Bulletin;
use super::meters::{Meters, Reading};
use super::request::{Calls, Request, Router, Terms};
use super::simulator::News;
use super::supervisor::{Add, NewDevice, Remove, Supervisor};
use crate::backend::Blueprint;
use crate::device::{Argument, Device, DeviceManager, DeviceSelector, StaticDeviceManager};
use crate::error::{Error, Result, error};

#[derive(Clone)]
pub struct Fleet {
    pub(super) supervisor: Addr<Supervisor>,
    pub(super) bulletin: Arc<Bulletin>,
    /// Weak, so that the streams end with the supervisor.
    pub(super) events: broadcast::WeakSender<DeviceEvent>,
    /// Admits the calls that are waiting for a device.
    pub(super) lobby: Arc<Gate>,
    pub(super) calls: Arc<Calls>,
    /// The supervisor's.
    pub host: Host,
    pub(super) has_device_threads: bool,
    /// That of the CPU devices, and of batchers.
    pub(super) spawner: Spawner,
    pub(super) capacity: Capacity,
    pub(super) threads: usize,
}

impl Fleet {
    pub fn snapshot(&self) -> StaticDeviceManager {
        self.bulletin.latest().devices.snapshot()
    }

    pub fn epoch(&self) -> u64 {
        self.bulletin.epoch()
    }

    pub fn events(&self) -> DeviceEvents {
        DeviceEvents::new(self.events.upgrade().map(|events| events.subscribe()))
    }

    /// Runs work that blocks, such as reading a model, on a thread of the runtime's own.
    pub async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.host.blocking(work).await
    }

    /// Makes the backends of the devices that `describe` returns, then adds all of them or none.
    pub async fn add(
        &self,
        describe: impl FnOnce() -> Result<Vec<(Device, Blueprint)>> + Send + 'static,
    ) -> Result<Vec<Device>> {
        let (current, has_device_threads) = (self.snapshot(), self.has_device_threads);
        let create = move || {
            let batch = describe()?;
            // The supervisor has the last word, but most conflicts show before a backend is made.
            current.with(&batch.iter().map(|(device, _)| device.clone()).collect::<Vec<_>>())?;
            batch
                .into_iter()
                .map(|(device, blueprint)| NewDevice::create(device, blueprint, has_device_threads))
                .collect()
        };
        self.supervisor.send(Add(self.blocking(create).await?)).await.map_err(|_| shut_down())?
    }

    pub async fn remove(&self, selectors: Vec<DeviceSelector>) -> Result<()> {
        let (reply, replied) = oneshot::channel();
        self.supervisor.do_send(Remove { selectors, reply });
        replied.await.map_err(|_| shut_down())?
    }

    pub async fn change_after(&self, epoch: u64) -> Result<()> {
        self.bulletin.change_after(epoch).await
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
        self.bulletin.latest().actors.get(&device.info().incarnation()).cloned()
    }

    /// Begins a call, and returns the means to stop it.
    pub fn call(
        &self,
        function: &str,
        arguments: Vec<Argument>,
        terms: Terms,
        mut callback: Callback,
        router: Arc<dyn Router>,
        meters: Option<Arc<Meters>>,
    ) -> Ticket {
        let (pass, may_start) = self.calls.begin();
        let mut refusal = (!may_start).then(shut_down);
        if let Some(deadline) = terms.deadline.filter(|_| may_start) {
            match router.forecast().book(&self.host, deadline) {
                Ok(booking) => callback = booking.around(callback),
                Err(error) => refusal = Some(error),
            }
        }
        let reading = meters.map(|meters| Reading::of_call(meters, &self.host));
        let request =
            Request::new(function, arguments, terms, callback, router.clone(), pass, reading);
        let ticket = request.ticket();
        ticket.note(News::Called);
        match refusal {
            None => router.route(request),
            Some(error) => request.fail(error),
        }
        ticket
    }

    /// A request on behalf of calls that have been accepted, so nothing refuses it.
    pub(super) fn batch(
        &self,
        function: &str,
        arguments: Vec<Argument>,
        callback: Callback,
        router: Arc<dyn Router>,
        reading: Option<Arc<Reading>>,
    ) -> Request {
        let (terms, (pass, _)) = (Terms::default(), self.calls.begin());
        let mut request = Request::new(function, arguments, terms, callback, router, pass, reading);
        (request.patience, request.is_batch) = (Patience::Assured, true);
        request.ticket().note(News::Called);
        request
    }

    /// Fails once the runtime takes no new calls.
    pub fn check(&self) -> Result<()> {
        if self.calls.is_closed() { Err(shut_down()) } else { Ok(()) }
    }

    /// Holds a request that has no device while `deliver` finds it one, or until its caller gives
    /// up.
    pub fn defer<F: Future<Output = ()> + Send + 'static>(
        &self,
        mut request: Request,
        deliver: impl FnOnce(Request) -> F,
    ) {
        let is_new = request.patience != Patience::Assured;
        let permit = match self.lobby.enter(Arc::new(request.ticket()), 0, is_new.then(Uuid::nil)) {
            Ok(permit) => permit,
            Err(Refusal::Closed(reason)) => return request.fail(reason.unwrap_or_else(shut_down)),
            Err(Refusal::Full) => {
                return request.fail(error!(
                    ResourceExhausted,
                    "too many calls are waiting for a device; retry later, or raise max_queued"
                ));
            }
        };
        request.set_alarm(&self.host);
        let (ticket, (delivery, abort)) = (request.ticket(), abortable(deliver(request)));
        let seat = Arc::new(LobbySeat(Mutex::new(Some(permit)), abort));
        ticket.on_cancel(&Waker::from(seat.clone()));
        if ticket.is_cancelled() {
            seat.wake_by_ref();
        }
        self.host.spawn(delivery.map(|_| seat.wake()));
    }
}

/// Is given up the moment that its call is cancelled, so that the next call finds room.
struct LobbySeat(Mutex<Option<Permit>>, AbortHandle);

impl Wake for LobbySeat {
    fn wake(self: Arc<Self>) {
        let _permit = self.0.lock().take();
        self.1.abort();
    }
}
