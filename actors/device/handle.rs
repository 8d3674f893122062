//! How the rest of the crate talks to a device actor.

use std::sync::Arc;

use actix::Addr;
use parking_lot::Mutex;
use tokio::sync::oneshot;
use uuid::Uuid;

use super::actor::DeviceActor;
use super::messages::{Compile, Release};
use super::shared::DeviceShared;
use crate::actors::admission::PermitHolder;
use crate::actors::host::shut_down;
use crate::backend::Partition;
use crate::error::{Error, Result};
use crate::partition::Script;

/// The address of one incarnation's actor, and the state that the actor shares.
#[derive(Clone)]
pub struct DeviceHandle {
    pub(in crate::actors) shared: Arc<DeviceShared>,
    pub(in crate::actors) address: Addr<DeviceActor>,
}

/// The answer to a [`Compile`], from the device or from its crash, whichever is first.
pub struct CompileReply(Mutex<Option<oneshot::Sender<Result<()>>>>);

impl CompileReply {
    /// Returns whether anyone was still waiting.
    pub fn send(&self, outcome: Result<()>) -> bool {
        self.0.lock().take().is_some_and(|sender| sender.send(outcome).is_ok())
    }
}

impl PermitHolder for CompileReply {
    fn evict(self: Arc<Self>, _: usize, reason: &Error) {
        self.send(Err(reason.clone()));
    }
}

impl DeviceHandle {
    /// Compiles a script's segments. Returns `None` if the device takes no more work.
    pub async fn compile(
        &self,
        script: Script,
        segments: Vec<Partition>,
    ) -> Result<Option<CompiledPart>> {
        let compiled = CompiledPart { device: self.clone(), id: Uuid::new_v4(), script };
        let (sender, replied) = oneshot::channel();
        let reply = Arc::new(CompileReply(Mutex::new(Some(sender))));
        let Ok(permit) = self.shared.gate.enter(reply.clone(), 0, None) else {
            return Ok(None);
        };
        self.address.do_send(Compile { id: compiled.id, segments, reply, permit });
        replied.await.map_err(|_| shut_down())?.map(|()| Some(compiled))
    }
}

/// One device's part of a compiled function. Dropping it frees the programs.
pub struct CompiledPart {
    device: DeviceHandle,
    pub(in crate::actors) id: Uuid,
    pub(in crate::actors) script: Script,
}

impl CompiledPart {
    pub(in crate::actors) fn device_shared(&self) -> &DeviceShared {
        &self.device.shared
    }

    pub(in crate::actors) fn address(&self) -> &Addr<DeviceActor> {
        &self.device.address
    }
}

impl Drop for CompiledPart {
    fn drop(&mut self) {
        self.device.address.do_send(Release(self.id));
    }
}
