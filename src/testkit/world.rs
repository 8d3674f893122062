//! All that a simulation knows, as the actors see it.

use std::collections::BTreeMap;
use std::fmt;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fastrand::Rng;
use futures::FutureExt;
use futures::future::{BoxFuture, Either, select};
use parking_lot::Mutex;
use tokio::sync::Notify;
use uuid::Uuid;

use super::clock::{Clock, Sleep};
use super::executor::TaskQueue;
use super::faults::SimDeviceState;
use super::flow::{Event, Kind};
use super::network::{self, Network};
use crate::actors::DeviceChange;
use crate::actors::simulator::{
    CallLabel, CallOrigin, FaultPoint, LinkMessage, LocalTask, ModelEvent, ModelLabel, RunEvent,
    Simulator,
};
use crate::device::{Device, DeviceName};
use crate::error::{Result, ensure};

/// Later than any simulation runs, and soon enough to be an `Instant`.
const NEVER: Duration = Duration::from_secs(1 << 32);

pub struct World {
    pub task_queue: Arc<TaskQueue>,
    pub clock: Arc<Clock>,
    pub network: Mutex<Network>,
    pub device_states: Mutex<BTreeMap<DeviceName, SimDeviceState>>,
    /// The workers that have been started, by address.
    #[cfg(feature = "remote")]
    pub workers: Mutex<BTreeMap<String, super::workers::SimWorker>>,
    /// The flow, or `None` if nothing is recorded.
    pub events: Option<Mutex<Vec<Event>>>,
    /// This is notified when the network changes.
    pub changed: Notify,
    pub recorded: Notify,
    rng: Mutex<Rng>,
    compile_time: Duration,
}

impl World {
    pub fn new(
        task_queue: Arc<TaskQueue>,
        rng: Rng,
        records: bool,
        compile_time: Duration,
    ) -> Arc<Self> {
        let (network, device_states, changed, recorded) = Default::default();
        let (clock, events, rng) = (Clock::new(), records.then(Mutex::default), Mutex::new(rng));
        Arc::new(Self {
            task_queue,
            clock,
            network,
            device_states,
            #[cfg(feature = "remote")]
            workers: Mutex::default(),
            events,
            changed,
            recorded,
            rng,
            compile_time,
        })
    }

    pub fn spawn_task(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.task_queue.spawn(None, Box::new(|| task.boxed_local()));
    }

    pub fn sleep_until_elapsed(&self, elapsed: Duration) -> Sleep {
        self.clock.sleep_until(self.clock.at(elapsed.min(NEVER)))
    }

    pub fn sleep(&self, time: Duration) -> Sleep {
        self.sleep_until_elapsed(self.clock.elapsed().saturating_add(time))
    }

    pub async fn timeout<T>(&self, limit: Duration, work: impl Future<Output = T>) -> Option<T> {
        match select(pin!(work), self.sleep(limit)).await {
            Either::Left((outcome, _)) => Some(outcome),
            Either::Right(_) => None,
        }
    }

    /// Waits for a state of the network.
    pub async fn until(&self, holds: impl Fn() -> bool) {
        while !holds() {
            self.changed.notified().await;
        }
    }

    pub fn with_device_state<T>(
        &self,
        device: &DeviceName,
        access: impl FnOnce(&mut SimDeviceState) -> T,
    ) -> T {
        let mut device_states = self.device_states.lock();
        match device_states.get_mut(device) {
            Some(device_state) => access(device_state),
            None => access(device_states.entry(device.clone()).or_default()),
        }
    }

    fn record(&self, kind: Kind, fill: impl FnOnce(&mut Event)) {
        if let Some(events) = &self.events {
            let mut event = Event::new(self.clock.elapsed(), kind);
            fill(&mut event);
            events.lock().push(event);
            self.recorded.notify_waiters();
        }
    }

    pub fn record_fault(&self, device: &DeviceName, what: fmt::Arguments) {
        self.record(Kind::Fault, |event| {
            (event.device, event.note) = (Some(device.clone()), what.to_string())
        });
        self.changed.notify_waiters();
    }
}

impl Simulator for World {
    fn now(&self) -> Instant {
        self.clock.now()
    }

    fn new_id(&self) -> Uuid {
        uuid::Builder::from_random_bytes(self.rng.lock().u128(..).to_le_bytes()).into_uuid()
    }

    fn sleep_until(&self, moment: Instant) -> BoxFuture<'static, ()> {
        self.clock.sleep_until(moment).boxed()
    }

    fn spawn(&self, owner: Option<&Device>, task: LocalTask) {
        self.task_queue.spawn(owner.map(|device| device.info().incarnation()), task);
    }

    fn blocking_time(&self) -> Duration {
        self.compile_time.min(NEVER) / 1000 * self.rng.lock().u32(..=1000)
    }

    fn occupy(&self, device: &Device, work: usize) -> Instant {
        let now = self.clock.elapsed();
        self.clock.at(self
            .with_device_state(device.name(), |device_state| device_state.occupy(device, work, now))
            .min(NEVER))
    }

    fn transmit(self: Arc<Self>, message: LinkMessage, arrive: Box<dyn FnOnce(Result<()>) + Send>) {
        network::transmit(self, message, arrive);
    }

    fn check_fault(&self, device: &Device, point: FaultPoint) -> Result<()> {
        if let FaultPoint::Restart = point {
            let is_cut = self.network.lock().is_cut(&[network::host(), device.name().clone()]);
            ensure!(!is_cut, Unavailable, "its link is cut");
        }
        self.with_device_state(device.name(), |device_state| device_state.faults.check_fault(point))
    }

    fn record_run(&self, call: &CallLabel, run_event: RunEvent) {
        let (kind, device, error) = match run_event {
            RunEvent::Called => match call.origin {
                CallOrigin::User => (Kind::Called, None, None),
                CallOrigin::Batch => (Kind::BatchStarted, None, None),
                CallOrigin::Replay => (Kind::Replayed, None, None),
            },
            RunEvent::Done(_) if call.origin != CallOrigin::User => return,
            RunEvent::Batched(_) => (Kind::Batched, None, None),
            RunEvent::Queued(device) => (Kind::Queued, Some(device), None),
            RunEvent::Admitted => (Kind::Admitted, None, None),
            RunEvent::PartitionStarted(device) => (Kind::PartitionStarted, Some(device), None),
            RunEvent::TensorSent { from, .. } => (Kind::TensorSent, Some(from), None),
            RunEvent::PartitionEnded { device, error } => {
                (Kind::PartitionEnded, Some(device), error)
            }
            RunEvent::Retried(error) => (Kind::Retried, None, Some(error)),
            RunEvent::Done(error) => (Kind::Done, None, error),
        };
        self.record(kind, |event| {
            (event.run, event.function) = (Some(call.id.as_u128()), Some(call.function.clone()));
            (event.model, event.version) = (Some(call.model.name.clone()), call.model.version);
            (event.device, event.error) =
                (device.map(|device| device.name().clone()), error.cloned());
            match run_event {
                RunEvent::TensorSent { to, tensor, .. } => {
                    (event.to, event.bytes) = (Some(to.name().clone()), Some(tensor.footprint()))
                }
                RunEvent::Batched(batch) => event.batch = batch,
                _ => {}
            }
        });
    }

    fn record_model(&self, model: &ModelLabel, model_event: ModelEvent) {
        let (kind, error) = match model_event {
            ModelEvent::Swapped => (Kind::Swapped, None),
            ModelEvent::Snapshot => (Kind::Snapshot, None),
            ModelEvent::Compacted => (Kind::Compacted, None),
            ModelEvent::Recovering => (Kind::Recovering, None),
            ModelEvent::Recovered(error) => (Kind::Recovered, error),
            ModelEvent::Saved(error) => (Kind::Saved, error),
        };
        self.record(kind, |event| {
            (event.model, event.version) = (Some(model.name.clone()), model.version);
            event.error = error.cloned();
        });
    }

    fn record_change(&self, device: &Device, change: &DeviceChange) {
        let (kind, error) = match change {
            DeviceChange::Joined => (Kind::Joined, None),
            DeviceChange::Draining => (Kind::Draining, None),
            DeviceChange::Resumed => (Kind::Resumed, None),
            DeviceChange::Removed => (Kind::Removed, None),
            DeviceChange::Crashed(cause) => (Kind::Crashed, Some(cause)),
            DeviceChange::Restarted => (Kind::Restarted, None),
            DeviceChange::GivenUp => (Kind::GivenUp, None),
        };
        self.record(kind, |event| {
            (event.device, event.error) = (Some(device.name().clone()), error.cloned());
            event.note = format!("incarnation {:016x}", device.info().incarnation());
        });
    }
}
