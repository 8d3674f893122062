//! How the rest of the crate talks to a device actor.

use std::sync::Arc;

use actix::Addr;
use tokio::sync::oneshot;
use uuid::Uuid;

use super::device::DeviceActor;
use super::gate::{Refusal, shut_down};
use super::messages::{Compile, Execute, Release};
use super::run::{Request, Run};
use super::site::Site;
use crate::backend::Partition;
use crate::device::Device;
use crate::error::{Result, bail};
use crate::tensor::Tensor;

/// One incarnation's actor.
#[derive(Clone)]
pub struct DeviceHandle {
    pub(super) site: Arc<Site>,
    pub(super) address: Addr<DeviceActor>,
}

impl DeviceHandle {
    pub fn device(&self) -> &Device {
        &self.site.device
    }

    pub async fn compile(&self, name: &str, partition: Partition) -> Result<Instance> {
        let instance = Instance { device: self.clone(), id: Uuid::new_v4() };
        self.ask(name, Vec::new(), |run| {
            self.address.do_send(Compile { id: instance.id, partition, run })
        })
        .await?;
        Ok(instance)
    }

    /// Admits a step of loading, and waits for it. Dropping the future cancels it.
    async fn ask(&self, name: &str, arguments: Vec<Tensor>, send: impl FnOnce(Run)) -> Result<()> {
        let (reply, replied) = oneshot::channel();
        let request =
            Request::new(name, arguments, None, Box::new(|result| drop(reply.send(result))));
        let _cancel = request.ticket().cancel_on_drop();
        let Ok(permit) = self.site.gate.admit(&request.done, false) else {
            bail!(Unavailable, "{} takes no more runs", self.device().name())
        };
        send(Run { site: self.site.clone(), permit, request });
        replied.await.map_err(|_| shut_down())?.map(drop)
    }
}

/// A compiled partition on one incarnation of a device. Dropping it frees the program.
pub struct Instance {
    device: DeviceHandle,
    id: Uuid,
}

impl Instance {
    /// Sends a request to the device, or hands it back if the device takes no more runs.
    /// `on_admit` comes before the run can start.
    #[must_use]
    pub fn submit(&self, mut request: Request, on_admit: impl FnOnce()) -> Option<Request> {
        let DeviceHandle { site, address } = &self.device;
        match site.gate.admit(&request.done, true) {
            Err(Refusal::Closed) => return Some(request),
            Err(Refusal::Full(error)) => request.finish(Err(error.within(site.device.name()))),
            Ok(permit) => {
                on_admit();
                if let Some(timers) = &site.outside_timers {
                    request.set_alarm(timers);
                }
                if site.gate.in_flight() == 1 && site.host.vigil.is_awake() {
                    request.done.set_imminent(true);
                }
                address.do_send(Execute {
                    id: self.id,
                    run: Run { site: site.clone(), permit, request },
                });
            }
        }
        None
    }

    /// Runs the program as a step of loading.
    pub async fn run_once(&self, name: &str, arguments: Vec<Tensor>) -> Result<()> {
        self.device
            .ask(name, arguments, |run| self.device.address.do_send(Execute { id: self.id, run }))
            .await
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        self.device.address.do_send(Release(self.id));
    }
}
