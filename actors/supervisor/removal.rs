//! Removing devices: drain them, then let all of them go or none.

use std::sync::Arc;
use std::time::Duration;

use actix::{ActorContext, AsyncContext, Context, Handler};
use futures::FutureExt;
use futures::future::join_all;
use tokio::sync::oneshot;

use super::{MembershipWatch, Retirement, SupervisedDevice, Supervisor};
use crate::actors::admission::Gate;
use crate::actors::events::DeviceChange;
use crate::actors::host::{Host, one_way, shut_down};
use crate::device::{Device, DeviceManager, DeviceSelector, StaticDeviceManager};
use crate::error::{Error, Result, ensure, error};

/// Remove all of these devices, or none. The removal goes on even if the sender stops waiting.
pub struct Remove {
    pub selectors: Vec<DeviceSelector>,
    /// The time that the devices have left, if they will go in any case. Such a removal cannot
    /// fail.
    pub notice: Option<Duration>,
    pub reply: oneshot::Sender<Result<()>>,
}

/// The supervisor sends this to itself when a removal's drain has finished or run out of time.
struct Drained {
    removal: u64,
    outcome: Result<()>,
    reply: oneshot::Sender<Result<()>>,
}

one_way!(Remove, Drained, Drain, Close);

/// How often a spill to the host is attempted, since a connection may break meanwhile.
const SPILL_ATTEMPTS: usize = 3;

/// Moves the variables and tensors off drained devices. What has moved stays moved.
fn evacuate(devices: &[Device], others: &StaticDeviceManager) -> Result<()> {
    for device in devices {
        let moved = device
            .migratables()
            .into_iter()
            .try_for_each(|migratable| migratable.migrate(device, others));
        moved.map_err(|cause| {
            error!(
                FailedPrecondition,
                "{} serves on, because its state has nowhere to go: {}",
                device.name(),
                cause.message()
            )
        })?;
    }
    Ok(())
}

/// Like [`evacuate`], but the host keeps what no device can take.
fn evacuate_or_spill(devices: &[Device], others: &StaticDeviceManager) {
    for device in devices {
        for migratable in device.migratables() {
            let mut outcome = migratable.clone().migrate(device, others);
            for _ in 0..SPILL_ATTEMPTS {
                outcome = outcome.or_else(|_| migratable.spill_to_host(device));
            }
            if let Err(error) = outcome {
                tracing::error!(%error, device = %device.name(), "state goes with its device");
            }
        }
    }
}

/// Empties devices that will go when the `notice` ends. Their state matters more than their runs,
/// so a quarter of the time is kept for moving the state.
async fn drain_within_notice(
    devices: Vec<Device>,
    gates: Vec<Arc<Gate>>,
    notice: Duration,
    host: &Host,
    membership: Arc<MembershipWatch>,
) -> Result<()> {
    let has_state = devices.iter().any(|device| !device.migratables().is_empty());
    let limit = if has_state { notice / 4 * 3 } else { notice };
    if host.timeout(limit, drained(gates.clone())).await.is_none() {
        let task = devices[0].name().address_space();
        let reason = Error::interruption(format!("{task} shut down before the call had ended"));
        gates.iter().for_each(|gate| gate.end(&reason));
    }
    let evacuated = move || {
        evacuate_or_spill(&devices, &membership.latest().devices);
        Ok(())
    };
    host.blocking(evacuated).await
}

fn drain_timeout_error(devices: &[Device], limit: Duration) -> Error {
    let busiest = devices.iter().map(|device| (device.status().in_flight, device.name())).max();
    let (runs, name) = busiest.expect("a removal has a device");
    error!(DeadlineExceeded, "{name} still has {runs} runs after {limit:?}, so it serves on")
}

async fn drained(gates: Vec<Arc<Gate>>) {
    join_all(gates.iter().map(|gate| gate.drained())).await;
}

impl SupervisedDevice {
    fn set_draining(&self, draining: bool) -> Option<Arc<Gate>> {
        let shared = &self.actor.as_ref()?.handle.shared;
        shared.set_draining(draining);
        Some(shared.gate.clone())
    }
}

impl Supervisor {
    fn check_removal(&self, selectors: &[DeviceSelector]) -> Result<Vec<Device>> {
        if self.closing {
            return Err(shut_down());
        }
        let devices = self.devices.removable(selectors)?;
        for device in &devices {
            ensure!(
                self.supervised[device.name()].removal.is_none(),
                FailedPrecondition,
                "{} is being removed already",
                device.name()
            );
        }
        Ok(devices)
    }

    fn remove_devices(
        &mut self,
        devices: &[Device],
        reason: impl Fn(&Device) -> Error,
    ) -> Vec<Retirement> {
        self.devices = self.devices.without(devices);
        let mut retire = |device: &Device| {
            let SupervisedDevice { actor, restart, .. } = self.supervised.remove(device.name())?;
            actor.map(|actor| self.retire(actor, &reason(device))).or_else(|| restart?.retirement)
        };
        let retirements = devices.iter().filter_map(&mut retire).collect();
        self.publish(DeviceChange::Removed, devices);
        retirements
    }
}

impl Handler<Remove> for Supervisor {
    type Result = ();

    fn handle(&mut self, request: Remove, context: &mut Context<Self>) {
        let Remove { selectors, notice, reply } = request;
        let devices = match self.check_removal(&selectors) {
            Ok(devices) if !devices.is_empty() => devices,
            nothing_to_do => return drop(reply.send(nothing_to_do.map(drop))),
        };
        let (removal, mut gates) = (self.devices.epoch(), Vec::new());
        for entry in self.supervised.values_mut().filter(|entry| devices.contains(&entry.device)) {
            entry.removal = Some(removal);
            gates.extend(entry.set_draining(true));
        }
        self.publish(DeviceChange::Draining, &devices);
        let (limit, supervisor) = (self.config.policy.drain_timeout, context.address());
        let (membership, host) = (self.membership.0.clone(), self.config.host.clone());
        self.config.host.spawn(async move {
            if let Some(notice) = notice {
                let outcome = drain_within_notice(devices, gates, notice, &host, membership).await;
                return supervisor.do_send(Drained { removal, outcome, reply });
            }
            let outcome = match host.timeout(limit, drained(gates)).await {
                None => Err(drain_timeout_error(&devices, limit)),
                Some(()) if devices.iter().all(|device| device.migratables().is_empty()) => Ok(()),
                Some(()) => {
                    host.blocking(move || evacuate(&devices, &membership.latest().devices)).await
                }
            };
            supervisor.do_send(Drained { removal, outcome, reply });
        });
    }
}

impl Handler<Drained> for Supervisor {
    type Result = ();

    fn handle(&mut self, Drained { removal, outcome, reply }: Drained, _: &mut Context<Self>) {
        // The devices are found by the removal, not by incarnation: one may have crashed and
        // restarted meanwhile.
        let supervised = self.supervised.values().filter(|entry| entry.removal == Some(removal));
        let devices: Vec<_> = supervised.map(|entry| entry.device.clone()).collect();
        if outcome.is_ok() {
            let retirements = self.remove_devices(&devices, |device| {
                error!(Unavailable, "{} has been removed", device.name())
            });
            self.config.host.spawn(join_all(retirements).map(|_| drop(reply.send(outcome))));
            return;
        }
        for entry in self.supervised.values_mut().filter(|entry| entry.removal == Some(removal)) {
            entry.removal = None;
            entry.set_draining(self.closing);
        }
        self.publish(DeviceChange::Resumed, &devices);
        drop(reply.send(outcome));
    }
}

/// The first step of shutting down: close every gate. The sender is dropped when all the gates are
/// empty.
pub struct Drain(pub oneshot::Sender<()>);

impl Handler<Drain> for Supervisor {
    type Result = ();

    fn handle(&mut self, Drain(reply): Drain, _: &mut Context<Self>) {
        self.closing = true;
        let gates = self.supervised.values().filter_map(|entry| entry.set_draining(true)).collect();
        self.config.host.spawn(drained(gates).map(|()| drop(reply)));
    }
}

/// The second step of shutting down: end every device. The sender is dropped when all that the
/// devices held has been freed.
pub struct Close(pub oneshot::Sender<()>);

impl Handler<Close> for Supervisor {
    type Result = ();

    fn handle(&mut self, Close(reply): Close, context: &mut Context<Self>) {
        self.remove_devices(&self.devices.list(), |_| shut_down());
        self.config.host.spawn(join_all(std::mem::take(&mut self.retiring)).map(|_| drop(reply)));
        context.stop();
    }
}
