//! Chooses the threads on which a runtime's actors run.

use std::sync::Arc;

use super::{Arbiter, Host, Spawner};
use crate::actors::simulator::Simulator;
use crate::device::Device;
use crate::error::Result;

/// Where device actors run.
#[derive(Clone)]
pub enum Hosting {
    Threads,
    CurrentLocalSet,
    #[cfg_attr(not(feature = "testkit"), expect(dead_code))]
    Simulated(Arc<dyn Simulator>),
}

/// A place for actors to run.
pub struct ActorThread {
    pub spawner: Spawner,
    /// The thread, unless the actors run on the caller's or in a simulation.
    pub arbiter: Option<Arbiter>,
}

impl ActorThread {
    fn start(name: &str) -> Result<Self> {
        let arbiter = Arbiter::start(name)?;
        Ok(Self { spawner: arbiter.spawner().clone(), arbiter: Some(arbiter) })
    }
}

impl Hosting {
    pub(in crate::actors) fn start_supervisor_thread(&self) -> Result<ActorThread> {
        match self {
            Self::Threads | Self::CurrentLocalSet => ActorThread::start("tc-supervisor"),
            Self::Simulated(simulator) => {
                let host = Host::Simulated { simulator: simulator.clone(), owner: None };
                Ok(ActorThread { spawner: Spawner::simulated(host), arbiter: None })
            }
        }
    }

    /// Starts the thread that the CPU devices and the batchers share.
    pub(in crate::actors) fn start_device_thread(
        &self,
        supervisor: &Spawner,
    ) -> Result<ActorThread> {
        let spawner = match self {
            Self::Threads => return ActorThread::start("tc-devices"),
            Self::CurrentLocalSet => Spawner::on_current_local_set(supervisor.host.clone())?,
            Self::Simulated(_) => supervisor.clone(),
        };
        Ok(ActorThread { spawner, arbiter: None })
    }

    /// The spawner for a device's actor on `thread`. A simulation marks the tasks as the device's own.
    pub(in crate::actors) fn spawner_for(&self, device: &Device, thread: &Spawner) -> Spawner {
        match self {
            Self::Threads | Self::CurrentLocalSet => thread.clone(),
            Self::Simulated(simulator) => Spawner::simulated(Host::Simulated {
                simulator: simulator.clone(),
                owner: Some(device.clone()),
            }),
        }
    }

    /// Whether a device's actor may stop responding. The built-in backend never blocks, but a simulation
    /// can freeze any device.
    pub(in crate::actors) fn may_freeze(&self, is_builtin: bool) -> bool {
        !is_builtin || matches!(self, Self::Simulated(_))
    }
}
