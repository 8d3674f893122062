//! After a crash: a new incarnation from the factory, with back-off, until the budget is used up.

use actix::{Addr, AsyncContext, Context, Handler};
use futures::future::OptionFuture;

use super::{NewDevice, Supervisor};
use crate::actors::events::DeviceChange;
use crate::actors::host::{Hosting, one_way};
use crate::actors::simulator::Occasion;
use crate::device::Device;
use crate::error::{Error, Result};

/// An incarnation has ended, and its runs have been answered.
pub struct Crashed {
    pub device: Device,
    pub reason: Error,
}

/// From the supervisor to itself, when the factory has been asked for a successor.
struct Rebuilt {
    predecessor: Device,
    successor: Result<NewDevice>,
}

one_way!(Crashed, Rebuilt);

impl Supervisor {
    fn recover(&mut self, device: Device, reason: Error, supervisor: Addr<Self>) {
        let Some(slot) = self.slots.get_mut(device.name()).filter(|slot| slot.device == device)
        else {
            return;
        };
        let (policy, now) = (&self.settings.policy, self.settings.host.now());
        slot.recent_restarts.retain(|&restart| now - restart < policy.restart_window);
        let recent = slot.recent_restarts.len();
        slot.recent_restarts.push_back(now);
        let backoff = (recent < policy.max_restarts as usize).then(|| policy.backoff_after(recent));
        let (actor, blueprint) = (slot.actor.take(), slot.blueprint.clone());

        let retirement = actor.map(|actor| self.retire(actor, &reason));
        self.publish(DeviceChange::Crashed(reason), [&device]);
        let Some(backoff) = backoff else {
            self.slots.remove(device.name());
            self.devices = self.devices.without(std::slice::from_ref(&device));
            return self.publish(DeviceChange::GivenUp, [&device]);
        };
        let (host, has_threads) =
            (self.settings.host.clone(), matches!(self.settings.hosting, Hosting::Threads));
        let (name, freed) = (device.name().clone(), OptionFuture::from(retirement.clone()));
        let restart = self.settings.host.spawn_guarded(async move {
            // The old backend goes first, since hardware may allow only one at a time.
            freed.await;
            host.sleep(backoff).await;
            let successor = device.successor(host.new_id());
            let allowed = host
                .simulator()
                .map_or(Ok(()), |simulator| simulator.allow(&successor, Occasion::Restart));
            host.spawn_blocking(move || {
                let successor =
                    allowed.and_then(|()| NewDevice::create(successor, blueprint, has_threads));
                supervisor.do_send(Rebuilt { predecessor: device, successor });
            });
        });
        self.slots.entry(name).and_modify(|slot| slot.restart = Some((restart, retirement)));
    }
}

impl Handler<Crashed> for Supervisor {
    type Result = ();

    fn handle(&mut self, Crashed { device, reason }: Crashed, context: &mut Context<Self>) {
        self.recover(device, reason, context.address());
    }
}

impl Handler<Rebuilt> for Supervisor {
    type Result = ();

    fn handle(&mut self, Rebuilt { predecessor, successor }: Rebuilt, context: &mut Context<Self>) {
        let is_wanted = !self.closing
            && self.slots.get(predecessor.name()).is_some_and(|slot| slot.device == predecessor);
        let new = match successor {
            Ok(new) if is_wanted => new,
            Ok(unwanted) => return self.discard(unwanted),
            Err(reason) => return self.recover(predecessor, reason, context.address()),
        };
        let device = new.device.clone();
        let actor = self.start_actor(new, context.address());
        if let Some(slot) = self.slots.get_mut(device.name()) {
            actor.handle.site.set_draining(slot.removal.is_some());
            (slot.device, slot.actor, slot.restart) = (device.clone(), Some(actor), None);
        }
        self.devices = self.devices.replacing(&device);
        self.publish(DeviceChange::Restarted, [&device]);
    }
}
