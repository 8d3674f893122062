//! Which device a model lives on, and its move to another when that one goes.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tokio::sync::Mutex;
use uuid::Uuid;

use super::Devices;
use super::analysis::Source;
use crate::actors::{DeviceHandle, Fleet, Instance};
use crate::backend::Partition;
use crate::device::{DeviceName, DeviceState, StaticDeviceManager};
use crate::error::{Error, Result, error};
use crate::graph::Graph;
use crate::tensor::Tensor;

/// A model on one incarnation of a device.
pub struct Home {
    actor: DeviceHandle,
    id: Uuid,
    /// Set before any call that writes the model's variables can start here.
    written: Arc<AtomicBool>,
    /// Why the written variables are gone, if they are.
    pub lost: Option<Error>,
    /// The restore and init programs, which keep the variables on the device.
    setup: Vec<Instance>,
}

impl Home {
    /// Whether a step of loading that failed here should be tried on another device. After a crash
    /// it is not: the step may have been the cause, and would take down every device in turn.
    pub fn was_withdrawn(&self) -> bool {
        matches!(self.actor.device().state(), DeviceState::Draining | DeviceState::Removed)
    }

    pub fn note_write(&self) {
        self.written.store(true, Ordering::SeqCst);
    }

    /// What the next home must report, now that this one has gone.
    fn loss(&self) -> Option<Error> {
        let cause =
            self.actor.device().check().err().filter(|_| self.written.load(Ordering::SeqCst));
        let loss = |cause: Error| {
            error!(
                DataLoss,
                "the model's written variables are gone, because {}; load the model again",
                cause.message()
            )
        };
        self.lost.clone().or(cause.map(loss))
    }
}

/// Finds a model a home, and then another whenever it needs one.
pub struct Resident {
    pub source: Arc<Source>,
    devices: Devices,
    /// The devices that the model may live on.
    pattern: DeviceName,
    init: Option<(Graph, Vec<Tensor>)>,
    home: Mutex<Option<Arc<Home>>>,
}

impl Resident {
    pub fn new(
        source: Source,
        devices: Devices,
        pattern: DeviceName,
        init: Option<(Graph, Vec<Tensor>)>,
    ) -> Arc<Self> {
        Arc::new(Self { source: Arc::new(source), devices, pattern, init, home: Mutex::new(None) })
    }

    pub fn fleet(&self) -> &Fleet {
        &self.devices.fleet
    }

    /// A home that was serving a moment ago.
    pub async fn home(&self) -> Result<Arc<Home>> {
        let mut current = self.home.lock().await;
        loop {
            if let Some(home) = &*current {
                let state = || home.actor.device().state();
                match state() {
                    DeviceState::Serving => return Ok(home.clone()),
                    // Variables must live in one place, and a drain may yet fail.
                    DeviceState::Draining if self.source.has_state() => {
                        self.fleet()
                            .wait_for(|_| (state() != DeviceState::Draining).then_some(()))
                            .await?;
                        continue;
                    }
                    _ => {}
                }
            }
            let actor = self.fleet().wait_for(|devices| self.choose(devices)).await??;
            let lost = current.as_ref().and_then(|home| home.loss());
            let mut home = Home {
                written: actor.device().track_writes(),
                actor,
                id: Uuid::new_v4(),
                lost,
                setup: Vec::new(),
            };
            match self.set_up(&mut home).await {
                Ok(()) => *current = Some(Arc::new(home)),
                Err(_) if home.was_withdrawn() => {}
                Err(error) => return Err(error),
            }
        }
    }

    /// The best matching device that is serving. `None` means that one is on its way back.
    fn choose(&self, snapshot: &StaticDeviceManager) -> Option<Result<DeviceHandle>> {
        let set = self.devices.set_of(snapshot);
        let mut is_restarting = false;
        for device in set
            .prioritized_devices()
            .into_iter()
            .filter(|device| self.pattern.matches(device.name()))
        {
            match (self.fleet().actor_of(device), device.state()) {
                (Some(actor), DeviceState::Serving) => return Some(Ok(actor)),
                (_, state) => is_restarting |= state == DeviceState::Crashed,
            }
        }
        let none = || {
            error!(
                Unavailable,
                "no device that matches {:?} is serving; the devices are {}",
                self.pattern,
                snapshot.names()
            )
        };
        (!is_restarting).then(|| Err(none()))
    }

    /// Gives the written variables their saved values, and runs the init op.
    async fn set_up(&self, home: &mut Home) -> Result<()> {
        if home.lost.is_some() {
            return Ok(());
        }
        let source = self.source.clone();
        let restore = if source.has_state() {
            Some(self.fleet().blocking(move || source.restore()).await?)
        } else {
            None
        };
        for (name, step) in [("the restore op", restore), ("the init op", self.init.clone())] {
            let Some((graph, arguments)) = step.filter(|(graph, _)| graph.has_effects()) else {
                continue;
            };
            let run = async {
                let instance = self.compile(home, name, graph).await?;
                instance.run_once(name, arguments).await.map(|()| instance)
            };
            let instance = run.await.map_err(|error| error.within(name))?;
            home.setup.push(instance);
        }
        Ok(())
    }

    /// Reads the weights that a drafted graph needs, and compiles it on the home's device.
    pub async fn compile(&self, home: &Home, name: &str, graph: Graph) -> Result<Instance> {
        let source = self.source.clone();
        let graph = self.fleet().blocking(move || source.freeze(graph)).await?;
        home.actor.compile(name, Partition { graph, model: home.id }).await
    }
}
