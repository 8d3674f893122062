//! Removing devices: drain them, then let all of them go or none.

use std::sync::Arc;
use std::time::Duration;

use actix::{ActorContext, AsyncContext, Context, Handler};
use futures::FutureExt;
use futures::future::join_all;
use tokio::sync::oneshot;

use super::{Bulletin, Retirement, Slot, Supervisor};
use crate::actors::admission::Gate;
use crate::actors::events::DeviceChange;
use crate::actors::host::{Host, one_way, shut_down};
use crate::device::{Device, DeviceManager, DeviceSelector, StaticDeviceManager};
use crate::error::{Error, Result, ensure, error};

/// Remove all of these devices, or none. It goes on even if the asker stops waiting.
pub struct Remove {
    pub selectors: Vec<DeviceSelector>,
    /// For devices that go whatever we do: how long they have left. Their removal cannot fail.
    pub notice: Option<Duration>,
    pub reply: oneshot::Sender<Result<()>>,
}

/// From the supervisor to itself, when a removal's drain has finished or run out of time.
struct Drained {
    removal: u64,
    verdict: Result<()>,
    reply: oneshot::Sender<Result<()>>,
}

one_way!(Remove, Drained, Drain, Close);

/// The attempts to take state off a device that is going, since a connection may break meanwhile.
const WITHDRAWALS: usize = 3;

/// Moves the variables and tensors off drained devices. What has moved stays moved.
fn evacuate(devices: &[Device], others: &StaticDeviceManager) -> Result<()> {
    for device in devices {
        let moved =
            device.tenants().into_iter().try_for_each(|tenant| tenant.move_out(device, others));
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
fn salvage(devices: &[Device], others: &StaticDeviceManager) {
    for device in devices {
        for tenant in device.tenants() {
            let mut outcome = tenant.clone().move_out(device, others);
            for _ in 0..WITHDRAWALS {
                outcome = outcome.or_else(|_| tenant.withdraw(device));
            }
            if let Err(error) = outcome {
                tracing::error!(%error, device = %device.name(), "state goes with its device");
            }
        }
    }
}

/// Empties devices that have only this long left. The state matters more than the runs, so a quarter of
/// the time is kept for it.
async fn vacate(
    devices: Vec<Device>,
    gates: Vec<Arc<Gate>>,
    notice: Duration,
    (host, bulletin): (&Host, Arc<Bulletin>),
) -> Result<()> {
    let has_state = devices.iter().any(|device| !device.tenants().is_empty());
    let limit = if has_state { notice / 4 * 3 } else { notice };
    if host.timeout(limit, drained(gates.clone())).await.is_none() {
        let task = devices[0].name().address_space();
        let reason = Error::interruption(format!("{task} shut down before the call had ended"));
        gates.iter().for_each(|gate| gate.end(&reason));
    }
    let salvaged = move || {
        salvage(&devices, &bulletin.latest().devices);
        Ok(())
    };
    host.blocking(salvaged).await
}

fn outlasted(devices: &[Device], limit: Duration) -> Error {
    let busiest = devices.iter().map(|device| (device.status().in_flight, device.name())).max();
    let (runs, name) = busiest.expect("a removal has a device");
    error!(DeadlineExceeded, "{name} still has {runs} runs after {limit:?}, so it serves on")
}

async fn drained(gates: Vec<Arc<Gate>>) {
    join_all(gates.iter().map(|gate| gate.drained())).await;
}

impl Slot {
    fn set_draining(&self, draining: bool) -> Option<Arc<Gate>> {
        let site = &self.actor.as_ref()?.handle.site;
        site.set_draining(draining);
        Some(site.gate.clone())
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
                self.slots[device.name()].removal.is_none(),
                FailedPrecondition,
                "{} is being removed already",
                device.name()
            );
        }
        Ok(devices)
    }

    fn let_go(&mut self, devices: &[Device], reason: impl Fn(&Device) -> Error) -> Vec<Retirement> {
        self.devices = self.devices.without(devices);
        let mut retire = |device: &Device| {
            let Slot { actor, restart, .. } = self.slots.remove(device.name())?;
            actor.map(|actor| self.retire(actor, &reason(device))).or_else(|| restart?.1)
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
        for slot in self.slots.values_mut().filter(|slot| devices.contains(&slot.device)) {
            slot.removal = Some(removal);
            gates.extend(slot.set_draining(true));
        }
        self.publish(DeviceChange::Draining, &devices);
        let (limit, supervisor) = (self.settings.policy.drain_timeout, context.address());
        let (bulletin, host) = (self.membership.0.clone(), self.settings.host.clone());
        self.settings.host.spawn(async move {
            if let Some(notice) = notice {
                let verdict = vacate(devices, gates, notice, (&host, bulletin)).await;
                return supervisor.do_send(Drained { removal, verdict, reply });
            }
            let verdict = match host.timeout(limit, drained(gates)).await {
                None => Err(outlasted(&devices, limit)),
                Some(()) if devices.iter().all(|device| device.tenants().is_empty()) => Ok(()),
                Some(()) => {
                    host.blocking(move || evacuate(&devices, &bulletin.latest().devices)).await
                }
            };
            supervisor.do_send(Drained { removal, verdict, reply });
        });
    }
}

impl Handler<Drained> for Supervisor {
    type Result = ();

    fn handle(&mut self, Drained { removal, verdict, reply }: Drained, _: &mut Context<Self>) {
        // By slot rather than by incarnation: a device may have crashed and come back meanwhile.
        let slots = self.slots.values().filter(|slot| slot.removal == Some(removal));
        let devices: Vec<_> = slots.map(|slot| slot.device.clone()).collect();
        if verdict.is_ok() {
            let retirements = self.let_go(&devices, |device| {
                error!(Unavailable, "{} has been removed", device.name())
            });
            self.settings.host.spawn(join_all(retirements).map(|_| drop(reply.send(verdict))));
            return;
        }
        for slot in self.slots.values_mut().filter(|slot| slot.removal == Some(removal)) {
            slot.removal = None;
            slot.set_draining(self.closing);
        }
        self.publish(DeviceChange::Resumed, &devices);
        drop(reply.send(verdict));
    }
}

/// The first step of shutting down: close every gate. The sender is dropped when all are empty.
pub struct Drain(pub oneshot::Sender<()>);

impl Handler<Drain> for Supervisor {
    type Result = ();

    fn handle(&mut self, Drain(reply): Drain, _: &mut Context<Self>) {
        self.closing = true;
        let gates = self.slots.values().filter_map(|slot| slot.set_draining(true)).collect();
        self.settings.host.spawn(drained(gates).map(|()| drop(reply)));
    }
}

/// The second step: end every device. The sender is dropped when all that they held is freed.
pub struct Close(pub oneshot::Sender<()>);

impl Handler<Close> for Supervisor {
    type Result = ();

    fn handle(&mut self, Close(reply): Close, context: &mut Context<Self>) {
        self.let_go(&self.devices.list(), |_| shut_down());
        self.settings.host.spawn(join_all(std::mem::take(&mut self.retiring)).map(|_| drop(reply)));
        context.stop();
    }
}
