//! After a crash: a new incarnation from the factory, with back-off, until the budget is used up.

use actix::{Addr, AsyncContext, Context, Handler};
use futures::future::OptionFuture;

use super::{NewDevice, PendingRestart, Supervisor};
use crate::actors::events::DeviceChange;
use crate::actors::host::{Hosting, one_way};
use crate::actors::simulator::FaultPoint;
use crate::device::Device;
use crate::error::{Error, Result};

/// An incarnation has ended, and its runs have been answered.
pub struct Crashed {
    pub device: Device,
    pub reason: Error,
}

/// The supervisor sends this to itself when the factory has made a successor, or failed to.
struct Rebuilt {
    predecessor: Device,
    successor: Result<NewDevice>,
}

one_way!(Crashed, Rebuilt);

impl Supervisor {
    fn recover(&mut self, device: Device, reason: Error, supervisor: Addr<Self>) {
        let Some(entry) =
            self.supervised.get_mut(device.name()).filter(|entry| entry.device == device)
        else {
            return;
        };
        let (policy, now) = (&self.config.policy, self.config.host.now());
        entry.recent_restarts.retain(|&restart| now - restart < policy.restart_window);
        let recent = entry.recent_restarts.len();
        entry.recent_restarts.push_back(now);
        let backoff = (recent < policy.max_restarts as usize).then(|| policy.backoff_after(recent));
        let (actor, backend_spec) = (entry.actor.take(), entry.backend_spec.clone());

        let retirement = actor.map(|actor| self.retire(actor, &reason));
        self.publish(DeviceChange::Crashed(reason), [&device]);
        let Some(backoff) = backoff else {
            self.supervised.remove(device.name());
            self.devices = self.devices.without(std::slice::from_ref(&device));
            return self.publish(DeviceChange::GivenUp, [&device]);
        };
        let (host, has_threads) =
            (self.config.host.clone(), matches!(self.config.hosting, Hosting::Threads));
        let (name, freed) = (device.name().clone(), OptionFuture::from(retirement.clone()));
        let restart = self.config.host.spawn_guarded(async move {
            // The old backend goes first, since hardware may allow only one at a time.
            freed.await;
            host.sleep(backoff).await;
            let successor = device.successor(host.new_id());
            let allowed = host.check_fault(&successor, FaultPoint::Restart);
            host.spawn_blocking(move || {
                let successor =
                    allowed.and_then(|()| NewDevice::create(successor, backend_spec, has_threads));
                supervisor.do_send(Rebuilt { predecessor: device, successor });
            });
        });
        self.supervised.entry(name).and_modify(|entry| {
            entry.restart = Some(PendingRestart { _task: restart, retirement })
        });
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
            && self
                .supervised
                .get(predecessor.name())
                .is_some_and(|entry| entry.device == predecessor);
        let new = match successor {
            Ok(new) if is_wanted => new,
            Ok(unwanted) => return self.discard(unwanted),
            Err(reason) => return self.recover(predecessor, reason, context.address()),
        };
        let device = new.device.clone();
        let actor = self.start_actor(new, context.address());
        if let Some(entry) = self.supervised.get_mut(device.name()) {
            actor.handle.shared.set_draining(entry.removal.is_some());
            (entry.device, entry.actor, entry.restart) = (device.clone(), Some(actor), None);
        }
        self.devices = self.devices.replacing(&device);
        self.publish(DeviceChange::Restarted, [&device]);
    }
}
