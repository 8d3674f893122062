//! The supervisor actor. It alone changes which devices exist, and publishes each change.

use std::sync::Arc;

use actix::{Actor, Context, Handler, Message, ResponseFuture};
use tokio::sync::watch;

use super::arbiter::Spawner;
use super::device::DeviceActor;
use super::gate::Gate;
use super::handle::DeviceHandle;
use crate::backend::Backend;
use crate::device::DeviceInfo;
use crate::pool::Pool;

/// The devices at one moment. Each change makes a new one, with the next epoch.
#[derive(Default)]
pub struct Membership {
    pub epoch: u64,
    pub devices: Vec<DeviceHandle>,
}

pub struct Supervisor {
    /// Where device actors run.
    pub arbiter: Spawner,
    pub pool: Pool,
    pub membership: watch::Sender<Arc<Membership>>,
}

impl Actor for Supervisor {
    type Context = Context<Self>;
}

pub struct NewDevice {
    pub info: DeviceInfo,
    pub backend: Arc<dyn Backend>,
    pub max_in_flight: u32,
}

/// Start an actor for each device.
pub struct Add(pub Vec<NewDevice>);

impl Message for Add {
    type Result = ();
}

impl Handler<Add> for Supervisor {
    type Result = ();

    fn handle(&mut self, Add(new): Add, _: &mut Context<Self>) {
        let current = self.membership.borrow().clone();
        let (epoch, mut devices) = (current.epoch + 1, current.devices.clone());
        let _change = tracing::info_span!("membership", epoch).entered();
        for NewDevice { info, backend, max_in_flight } in new {
            tracing::info!(
                device = info.name(),
                incarnation = info.incarnation(),
                "a device joined"
            );
            let actor = DeviceActor::new(info.clone(), backend, self.pool.clone());
            let (address, vigil) = (self.arbiter.start(|| actor), self.arbiter.vigil.clone());
            devices.push(DeviceHandle {
                info,
                address,
                gate: Arc::new(Gate::new(max_in_flight)),
                vigil,
            });
        }
        self.membership.send_replace(Arc::new(Membership { epoch, devices }));
    }
}

/// Refuse new runs everywhere, and reply when the last has ended.
pub struct Drain;

impl Message for Drain {
    type Result = ();
}

impl Handler<Drain> for Supervisor {
    type Result = ResponseFuture<()>;

    fn handle(&mut self, _: Drain, _: &mut Context<Self>) -> Self::Result {
        let membership = self.membership.borrow().clone();
        Box::pin(async move {
            futures::future::join_all(membership.devices.iter().map(|device| device.gate.drain()))
                .await;
        })
    }
}
