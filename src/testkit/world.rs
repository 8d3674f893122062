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
use super::executor::Agenda;
use super::faults::Condition;
use super::flow::{Event, Kind};
use super::network::{self, Network};
use crate::actors::DeviceChange;
use crate::actors::simulator::{Message, News, Occasion, Simulator, Task};
use crate::device::{Device, DeviceName};
use crate::error::{Result, ensure};

/// Later than any simulation runs, and soon enough to be an `Instant`.
const NEVER: Duration = Duration::from_secs(1 << 32);

pub struct World {
    pub agenda: Arc<Agenda>,
    pub clock: Arc<Clock>,
    pub network: Mutex<Network>,
    pub conditions: Mutex<BTreeMap<DeviceName, Condition>>,
    /// `None` if nothing is recorded.
    pub events: Option<Mutex<Vec<Event>>>,
    /// Rung when the network changes.
    pub changed: Notify,
    pub recorded: Notify,
    rng: Mutex<Rng>,
    compile_time: Duration,
}

impl World {
    pub fn new(agenda: Arc<Agenda>, rng: Rng, records: bool, compile_time: Duration) -> Arc<Self> {
        let (network, conditions, changed, recorded) = Default::default();
        let (clock, events, rng) = (Clock::new(), records.then(Mutex::default), Mutex::new(rng));
        Arc::new(Self {
            agenda,
            clock,
            network,
            conditions,
            events,
            changed,
            recorded,
            rng,
            compile_time,
        })
    }

    pub fn spawn_task(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.agenda.spawn(None, Box::new(|| task.boxed_local()));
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

    pub fn with_condition<T>(
        &self,
        device: &DeviceName,
        access: impl FnOnce(&mut Condition) -> T,
    ) -> T {
        let mut conditions = self.conditions.lock();
        match conditions.get_mut(device) {
            Some(condition) => access(condition),
            None => access(conditions.entry(device.clone()).or_default()),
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

    pub fn note_fault(&self, device: &DeviceName, what: fmt::Arguments) {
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

    fn spawn(&self, owner: Option<&Device>, task: Task) {
        self.agenda.spawn(owner.map(|device| device.info().incarnation()), task);
    }

    fn blocking_time(&self) -> Duration {
        self.compile_time.min(NEVER) / 1000 * self.rng.lock().u32(..=1000)
    }

    fn occupy(&self, device: &Device, work: usize) -> Instant {
        let now = self.clock.elapsed();
        self.clock.at(self
            .with_condition(device.name(), |condition| condition.occupy(device, work, now))
            .min(NEVER))
    }

    fn carry(self: Arc<Self>, message: Message, arrive: Box<dyn FnOnce(Result<()>) + Send>) {
        network::carry(self, message, arrive);
    }

    fn allow(&self, device: &Device, occasion: Occasion) -> Result<()> {
        if let Occasion::Restart = occasion {
            let is_cut = self.network.lock().is_cut(&[network::host(), device.name().clone()]);
            ensure!(!is_cut, Unavailable, "its link is cut");
        }
        self.with_condition(device.name(), |condition| condition.faults.allow(occasion))
    }

    fn note_run(&self, run: Uuid, function: &Arc<str>, news: News) {
        let (kind, device, error) = match news {
            News::Called => (Kind::Called, None, None),
            News::Queued(device) => (Kind::Queued, Some(device), None),
            News::Admitted => (Kind::Admitted, None, None),
            News::PartitionStarted(device) => (Kind::PartitionStarted, Some(device), None),
            News::TensorSent { from, .. } => (Kind::TensorSent, Some(from), None),
            News::PartitionEnded(device, error) => (Kind::PartitionEnded, Some(device), error),
            News::Retried(error) => (Kind::Retried, None, Some(error)),
            News::Done(error) => (Kind::Done, None, error),
        };
        self.record(kind, |event| {
            (event.run, event.function) = (Some(run.as_u128()), Some(function.clone()));
            (event.device, event.error) =
                (device.map(|device| device.name().clone()), error.cloned());
            if let News::TensorSent { to, bytes, .. } = news {
                (event.to, event.bytes) = (Some(to.name().clone()), Some(bytes));
            }
        });
    }

    fn note_change(&self, device: &Device, change: &DeviceChange) {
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
