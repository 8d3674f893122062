//! How the rest of the crate talks to a device actor.

use std::sync::Arc;
use std::time::Instant;

use actix::Addr;
use tokio::sync::oneshot;
use uuid::Uuid;

use super::device::DeviceActor;
use super::done::{Callback, Done, Ticket};
use super::gate::{Gate, shut_down};
use super::messages::{Compile, Execute, Release};
use super::run::{Run, Site};
use super::spin::Vigil;
use crate::device::DeviceInfo;
use crate::error::Result;
use crate::graph::Graph;
use crate::tensor::Tensor;

#[derive(Clone)]
pub struct DeviceHandle {
    pub info: DeviceInfo,
    pub(super) address: Addr<DeviceActor>,
    pub(super) gate: Arc<Gate>,
    pub(super) vigil: Arc<Vigil>,
}

impl DeviceHandle {
    /// Compiles a graph on the device. Graphs of one `model` share their variables.
    pub async fn compile(&self, name: &str, graph: Graph, model: Uuid) -> Result<Partition> {
        let permit = self.gate.admit()?;
        let registration = Arc::new(Registration { device: self.clone(), id: Uuid::new_v4() });
        let (reply, replied) = oneshot::channel();
        self.address.do_send(Compile {
            partition: registration.id,
            model,
            graph,
            reply: (reply, permit),
        });
        replied.await.map_err(|_| shut_down())??;
        Ok(Partition::new(registration, name))
    }
}

/// Frees the partition on its device when dropped.
struct Registration {
    device: DeviceHandle,
    id: Uuid,
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.device.address.do_send(Release(self.id));
    }
}

/// A compiled graph on a device.
pub struct Partition {
    registration: Arc<Registration>,
    name: String,
    site: Arc<Site>,
}

impl Partition {
    fn new(registration: Arc<Registration>, name: &str) -> Self {
        let DeviceHandle { info, gate, .. } = &registration.device;
        let site =
            Arc::new(Site { about: format!("{name:?} on {}", info.name()), gate: gate.clone() });
        Self { registration, name: name.to_owned(), site }
    }

    /// The same compiled graph under another name in errors and spans.
    pub fn alias(&self, name: &str) -> Self {
        Self::new(self.registration.clone(), name)
    }

    /// Sends one run to the device. If it is refused, `callback` is called before this returns.
    pub fn run(
        &self,
        arguments: Vec<Tensor>,
        deadline: Option<Instant>,
        callback: Callback,
    ) -> Ticket {
        let (Registration { device, id }, done) = (&*self.registration, Done::new(callback));
        let mut ticket = done.ticket();
        match device.gate.admit() {
            Err(error) => done.finish(Err(error.within(&self.site.about))),
            Ok(permit) => {
                ticket.expect_soon = device.gate.in_flight() == 1 && device.vigil.is_awake();
                let span = tracing::info_span!("run", id = %Uuid::new_v4(), function = self.name);
                let run = Run { site: self.site.clone(), deadline, span, permit, done };
                device.address.do_send(Execute { partition: *id, arguments, run });
            }
        }
        ticket
    }
}
