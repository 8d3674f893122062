//! The handle through which the runtime starts calls, changes the devices and runs blocking work.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use actix::Addr;
use futures::FutureExt;
use tokio::sync::{broadcast, oneshot};

use super::admission::{Access, Barrier, Capacity, Gate, QueuePolicy};
use super::call_counter::CallCounter;
use super::device::DeviceHandle;
use super::done::{CallHandle, Callback};
use super::events::{DeviceEvent, DeviceEvents};
use super::host::{DeviceThreads, Host, shut_down};
use super::meters::{CallMeter, Meters};
use super::request::{CallOptions, CallRequest, Router};
use super::simulator::{CallOrigin, RunEvent};
use super::supervisor::{Add, MembershipWatch, NewDevice, Remove, Supervisor};
use crate::backend::BackendSpec;
use crate::device::{
    Argument, Device, DeviceManager, DeviceSelector, Pending, StaticDeviceManager,
};
use crate::error::{Error, Result, error};

/// A handle to an [`ActorSystem`](super::ActorSystem). It does not keep the system's threads alive.
#[derive(Clone)]
pub struct SystemHandle {
    pub(super) supervisor: Addr<Supervisor>,
    pub(super) membership: Arc<MembershipWatch>,
    /// The sender is weak, so that the streams of events end with the supervisor.
    pub(super) events: broadcast::WeakSender<DeviceEvent>,
    /// Admits the calls that are waiting for a device.
    pub(super) pending_calls: Arc<Gate>,
    pub(super) calls: Arc<CallCounter>,
    /// The host of the supervisor's thread, for timers and background tasks.
    pub host: Host,
    pub(super) has_device_threads: bool,
    pub(super) device_threads: Arc<DeviceThreads>,
    pub(super) capacity: Capacity,
    /// The number of compute threads.
    pub(super) threads: usize,
}

impl SystemHandle {
    pub fn retries(&self) -> u32 {
        self.calls.retries
    }

    pub fn snapshot(&self) -> StaticDeviceManager {
        self.membership.latest().devices.snapshot()
    }

    pub fn epoch(&self) -> u64 {
        self.membership.epoch()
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

    /// Like [`blocking`](Self::blocking), at a moment between the runs that pass the barrier.
    /// Dropping the future before that moment gives up the wait.
    pub async fn between_runs<T: Send + 'static>(
        &self,
        barrier: Arc<Barrier>,
        access: Access,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let host = self.host.clone();
        // The wait is a task, so that no call is held back for a future that is not being polled.
        self.attached(async move {
            let pause = barrier.pause(access, &host).await;
            let work = move || {
                let _pause = pause;
                work()
            };
            host.blocking(work).await
        })
        .await
    }

    /// Runs a task of the host's, which may use its timers. Dropping the future stops the task.
    pub async fn attached<T: Send + 'static>(
        &self,
        task: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        let (sender, outcome) = oneshot::channel();
        let _task = self.host.spawn_guarded(task.map(|result| drop(sender.send(result))));
        outcome.await.map_err(|_| shut_down())?
    }

    /// Makes the backends of the devices that `describe` returns, then adds all of them or none.
    pub async fn add(
        &self,
        describe: impl FnOnce() -> Result<Vec<(Device, BackendSpec)>> + Send + 'static,
    ) -> Result<Vec<Device>> {
        let (current, has_device_threads) = (self.snapshot(), self.has_device_threads);
        let create = move || {
            let batch = describe()?;
            // The supervisor checks the names again, but most conflicts show here, before a backend
            // is made.
            current.with(&batch.iter().map(|(device, _)| device.clone()).collect::<Vec<_>>())?;
            batch
                .into_iter()
                .map(|(device, backend_spec)| {
                    NewDevice::create(device, backend_spec, has_device_threads)
                })
                .collect()
        };
        let (batch, (reply, replied)) = (self.blocking(create).await?, oneshot::channel());
        self.supervisor.do_send(Add { batch, reply });
        replied.await.map_err(|_| shut_down())?
    }

    pub async fn remove(&self, selectors: Vec<DeviceSelector>) -> Result<()> {
        self.remove_with_notice(selectors, None).await
    }

    /// With a notice, the devices go within that time even if their state has nowhere to go but the host.
    pub async fn remove_with_notice(
        &self,
        selectors: Vec<DeviceSelector>,
        notice: Option<Duration>,
    ) -> Result<()> {
        let (reply, replied) = oneshot::channel();
        self.supervisor.do_send(Remove { selectors, notice, reply });
        replied.await.map_err(|_| shut_down())?
    }

    pub async fn change_after(&self, epoch: u64) -> Result<()> {
        self.membership.change_after(epoch).await
    }

    /// Ends an incarnation as a fault in it would.
    pub fn crash(&self, device: &Device, cause: &Error) -> Result<()> {
        let actor = self.actor_of(device).filter(|_| device.check().is_ok());
        let actor = actor.ok_or_else(|| {
            error!(FailedPrecondition, "that incarnation of {} has ended already", device.name())
        })?;
        actor.shared.crash(cause);
        Ok(())
    }

    /// Returns `None` if the incarnation has ended.
    pub fn actor_of(&self, device: &Device) -> Option<DeviceHandle> {
        self.membership.latest().actors.get(&device.info().incarnation()).cloned()
    }

    /// Begins a call, and returns the means to stop it.
    pub fn call(
        &self,
        function: &str,
        arguments: Vec<Argument>,
        options: CallOptions,
        mut callback: Callback,
        router: Arc<dyn Router>,
        meters: Option<Arc<Meters>>,
    ) -> CallHandle {
        let (counted, others) = self.calls.begin();
        let may_start = others.is_some();
        let mut refusal = (!may_start).then(shut_down);
        if let Some(deadline) = options.deadline.filter(|_| may_start) {
            match router.latency_estimator().admit(&self.host, deadline) {
                Ok(tracked) => callback = tracked.wrap(callback, router.clone()),
                Err(error) => refusal = Some(error.into_overload()),
            }
        }
        let meter = meters.map(|meters| CallMeter::of_call(meters, &self.host));
        let mut request = CallRequest::new(
            (function, CallOrigin::User),
            arguments,
            options,
            callback,
            router.clone(),
            counted,
            meter,
        );
        // A caller's last call is counted until just after its answer.
        request.came_under_load = others > Some(1);
        let call = request.call_handle();
        call.record(RunEvent::Called);
        match refusal {
            None => router.route(request),
            Some(error) => request.fail(error),
        }
        call
    }

    /// Makes a request on behalf of calls that have been accepted already, so nothing refuses it.
    pub(super) fn internal_request(
        &self,
        name: (&str, CallOrigin),
        arguments: Vec<Argument>,
        callback: Callback,
        router: Arc<dyn Router>,
        meter: Option<Arc<CallMeter>>,
    ) -> CallRequest {
        let (options, (counted, _)) = (CallOptions::default(), self.calls.begin());
        let mut request =
            CallRequest::new(name, arguments, options, callback, router, counted, meter);
        request.queue_policy = QueuePolicy::Unbounded;
        request.call_handle().record(RunEvent::Called);
        request
    }

    /// Makes an earlier call again, to bring back what a crash has taken.
    pub async fn replay(
        &self,
        function: &str,
        arguments: Vec<Argument>,
        keeps_results: bool,
        router: Arc<dyn Router>,
    ) -> Result<Vec<Argument>> {
        let (sender, answer) = oneshot::channel();
        let callback = Box::new(|output| drop(sender.send(output)));
        let mut request = self.internal_request(
            (function, CallOrigin::Replay),
            arguments,
            callback,
            router,
            None,
        );
        request.keeps_results = keeps_results;
        let mut call = request.call_handle().cancel_on_drop();
        request.reroute();
        let output = answer.await.map_err(|_| shut_down())?;
        call.keep_on_drop();
        Ok(output?.results)
    }

    /// Starts a task that goes on if the returned future is dropped, so that callers with short
    /// deadlines cannot keep it from ever ending.
    pub fn detached<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
        &self,
        task: F,
    ) -> Pending<T> {
        let (sender, outcome) = oneshot::channel();
        self.host.spawn(task.map(|result| drop(sender.send(result))));
        outcome.map(|outcome| outcome.map_err(|_| shut_down())?).boxed()
    }

    /// Whether nobody waits any more for the calls in flight, or for work on their behalf.
    pub fn is_dropped(&self) -> bool {
        self.calls.is_dropped.load(Relaxed)
    }

    /// Fails once the runtime takes no new calls.
    pub fn check(&self) -> Result<()> {
        if self.calls.is_closed() { Err(shut_down()) } else { Ok(()) }
    }
}
