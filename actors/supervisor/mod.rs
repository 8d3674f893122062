//! The supervisor actor, which is the dynamic device manager. It alone changes which devices
//! exist, and publishes each change as a snapshot with the next epoch.

mod incarnation;
mod membership;
mod removal;
mod restart;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use actix::{Actor, Addr, AsyncContext, Context, Handler};
use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use tokio::sync::{broadcast, oneshot};

use super::admission::{Capacity, Gate};
use super::device::DeviceShared;
use super::events::{DeviceChange, DeviceEvent};
use super::host::{Arbiter, DeviceThreads, Host, Hosting, TaskGuard, one_way, shut_down};
use super::meters::count_restart;
use super::supervision::Supervision;
use crate::backend::{Backend, BackendSpec};
use crate::device::{Device, DeviceName, DeviceState, StaticDeviceManager};
use crate::error::{Error, Result, catch_panic, error};
use crate::pool::Pool;
use incarnation::Incarnation;
use membership::Membership;
use restart::Crashed;

pub use membership::{MembershipPublisher, MembershipWatch};
pub use removal::{Close, Drain, Remove};

/// How the supervisor runs its devices.
pub struct SupervisorConfig {
    /// The host of the supervisor's own thread.
    pub host: Host,
    /// Where device actors run, unless they have a thread of their own.
    pub device_threads: Arc<DeviceThreads>,
    pub hosting: Hosting,
    pub pool: Pool,
    pub policy: Supervision,
    pub capacity: Capacity,
}

pub struct Supervisor {
    config: SupervisorConfig,
    devices: StaticDeviceManager,
    supervised: BTreeMap<DeviceName, SupervisedDevice>,
    /// Incarnations whose memory and threads are still being given back.
    retiring: Vec<Retirement>,
    closing: bool,
    membership: MembershipPublisher,
    events: broadcast::Sender<DeviceEvent>,
}

type Retirement = Shared<BoxFuture<'static, ()>>;

/// A device through all its incarnations.
struct SupervisedDevice {
    device: Device,
    backend_spec: BackendSpec,
    /// This is `None` from a crash until the restart.
    actor: Option<Incarnation>,
    /// This is set from a crash until the restart.
    restart: Option<PendingRestart>,
    recent_restarts: VecDeque<Instant>,
    /// The epoch at which the removal in progress began.
    removal: Option<u64>,
}

struct PendingRestart {
    /// Dropping this cancels the restart.
    _task: TaskGuard,
    /// The retirement of the incarnation that crashed.
    retirement: Option<Retirement>,
}

impl Actor for Supervisor {
    type Context = Context<Self>;
}

/// A device whose backend has been made, ready to be started.
pub struct NewDevice {
    unstarted: Unstarted,
    device: Device,
    backend_spec: BackendSpec,
    backend: Arc<dyn Backend>,
    own_thread: Option<Arbiter>,
}

/// Frees the resources of a device that never starts. The resources may refer to the device, and
/// would then never be dropped.
struct Unstarted(Option<Device>);

impl Drop for Unstarted {
    fn drop(&mut self) {
        if let Some(device) = self.0.take() {
            let reason = error!(Unavailable, "{} never joined", device.name());
            device.end(DeviceState::Removed, &reason);
            drop(device.resources().close(reason));
        }
    }
}

impl NewDevice {
    /// Makes the backend and its thread. This is all that can block or fail, so the supervisor's
    /// handler does neither.
    pub fn create(
        device: Device,
        backend_spec: BackendSpec,
        has_device_threads: bool,
    ) -> Result<Self> {
        let unstarted = Unstarted(Some(device.clone()));
        let backend = catch_panic(|| (backend_spec.create)(&device)).flatten()?;
        let own_thread = (!backend_spec.is_builtin && has_device_threads)
            .then(|| Arbiter::start("tc-device"))
            .transpose()?;
        Ok(Self { unstarted, device, backend_spec, backend, own_thread })
    }
}

impl Supervisor {
    pub fn new(
        config: SupervisorConfig,
        membership: MembershipPublisher,
        events: broadcast::Sender<DeviceEvent>,
    ) -> Self {
        let (devices, supervised) = Default::default();
        Self {
            config,
            devices,
            supervised,
            retiring: Vec::new(),
            closing: false,
            membership,
            events,
        }
    }

    fn start_actor(&self, new: NewDevice, supervisor: Addr<Self>) -> Incarnation {
        let NewDevice { device, backend_spec, backend, own_thread, mut unstarted } = new;
        let SupervisorConfig { host, device_threads, hosting, pool, policy, capacity } =
            &self.config;
        unstarted.0 = None;
        let own = own_thread.as_ref().map(|thread| thread.spawner().clone());
        let thread = own.unwrap_or_else(|| device_threads.for_device(&device));
        let spawner = hosting.spawner_for(&device, &thread);
        let may_freeze = hosting.may_freeze(backend_spec.is_builtin);
        device.set_in_process(!may_freeze);
        let shared = DeviceShared {
            gate: Gate::new(*capacity, host.clone(), device.in_flight_counter()),
            device,
            pool: pool.clone(),
            long_turns: Arc::default(),
            outside_timers: may_freeze.then(|| host.clone()),
            spawner,
            report_crash: Box::new(move |device, reason| {
                supervisor.do_send(Crashed { device, reason })
            }),
        };
        // Silence from the caller's thread means only that it is not polling its `LocalSet`.
        let timeout =
            if self.is_on_callers_thread() { Duration::MAX } else { policy.health_timeout };
        let health = policy.clone().health_checks(policy.health_interval, timeout);
        Incarnation::start(shared, backend, own_thread, may_freeze.then_some(health), host)
    }

    fn is_on_callers_thread(&self) -> bool {
        matches!(self.config.hosting, Hosting::CurrentLocalSet)
    }

    fn retire(&mut self, actor: Incarnation, reason: &Error) -> Retirement {
        // The thread that drops a runtime may be the one that hosts its actors.
        let cannot_wait = self.closing && self.is_on_callers_thread();
        let timeout = if cannot_wait {
            Duration::ZERO
        } else {
            self.config.policy.health_timeout.max(Duration::from_secs(1))
        };
        let retirement = actor.retire(reason, timeout, self.config.host.clone()).boxed().shared();
        self.config.host.spawn(retirement.clone());
        self.retiring.retain(|earlier| earlier.peek().is_none());
        self.retiring.push(retirement.clone());
        retirement
    }

    /// Drops a device that will not be started. That runs users' code, so it happens off the
    /// supervisor's thread.
    fn discard(&self, unused: impl Send + 'static) {
        self.config.host.spawn_blocking(|| drop(unused));
    }

    /// Makes a change known, first as a snapshot and then as events.
    fn publish<'a>(&mut self, change: DeviceChange, changed: impl IntoIterator<Item = &'a Device>) {
        let mut changed = changed.into_iter().peekable();
        if changed.peek().is_none() {
            return;
        }
        let epoch = self.devices.epoch() + 1;
        let _span = tracing::info_span!("membership", epoch).entered();
        self.devices = self.devices.clone().at_epoch(epoch);
        let actors = self.supervised.values().filter_map(|entry| {
            Some((entry.device.info().incarnation(), entry.actor.as_ref()?.handle.clone()))
        });
        self.membership
            .publish(Membership { devices: self.devices.clone(), actors: actors.collect() });
        for device in changed {
            match change {
                DeviceChange::Crashed(_) | DeviceChange::GivenUp => {
                    tracing::warn!(?device, ?change)
                }
                _ => tracing::info!(?device, ?change),
            }
            if let DeviceChange::Restarted = change {
                count_restart(device);
            }
            self.config.host.record_change(device, &change);
            // An error means that nobody is listening.
            let _ = self.events.send(DeviceEvent {
                epoch,
                device: device.clone(),
                change: change.clone(),
                missed: 0,
            });
        }
    }
}

/// Add all of these devices, or none. None is added if the sender has stopped waiting.
pub struct Add {
    pub batch: Vec<NewDevice>,
    pub reply: oneshot::Sender<Result<Vec<Device>>>,
}

one_way!(Add);

impl Handler<Add> for Supervisor {
    type Result = ();

    fn handle(&mut self, Add { batch, reply }: Add, context: &mut Context<Self>) {
        if reply.is_closed() {
            return self.discard(batch);
        }
        drop(reply.send(self.add(batch, context)));
    }
}

impl Supervisor {
    fn add(&mut self, batch: Vec<NewDevice>, context: &Context<Self>) -> Result<Vec<Device>> {
        let added: Vec<_> = batch.iter().map(|new| new.device.clone()).collect();
        self.devices = match self.devices.with(&added) {
            Ok(devices) if !self.closing => devices,
            refused => {
                self.discard(batch);
                return Err(refused.err().unwrap_or_else(shut_down));
            }
        };
        for new in batch {
            let (device, backend_spec) = (new.device.clone(), new.backend_spec.clone());
            let actor = Some(self.start_actor(new, context.address()));
            self.supervised.insert(
                device.name().clone(),
                SupervisedDevice {
                    device,
                    backend_spec,
                    actor,
                    restart: None,
                    recent_restarts: VecDeque::new(),
                    removal: None,
                },
            );
        }
        self.publish(DeviceChange::Joined, &added);
        Ok(added)
    }
}
