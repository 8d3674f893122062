//! Chooses the threads on which a runtime's actors run.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;

use super::spin::Spinner;
use super::{Arbiter, Host, Spawner};
use crate::actors::simulator::Simulator;
use crate::device::Device;
use crate::error::Result;
use crate::pool::Pool;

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

/// The threads that the CPU devices and the batchers are spread over. Each is started when it is
/// first needed.
pub struct DeviceThreads {
    first: Spawner,
    pool: Pool,
    /// This is empty once the threads have been stopped, or if the actors have none of their own.
    arbiters: Mutex<BTreeMap<usize, Arbiter>>,
    batchers: AtomicUsize,
}

impl DeviceThreads {
    fn start_one(index: usize, pool: &Pool) -> Result<Arbiter> {
        Arbiter::start_with(&format!("tc-devices-{index}"), Spinner::new(Some(pool.clone())))
    }

    /// Actors on two threads exchange tensors quickly only if each, and their caller, has a core.
    fn count(&self) -> usize {
        (self.pool.threads() / 2).max(1)
    }

    pub fn for_device(&self, device: &Device) -> Spawner {
        self.spawner(device.name().id().unwrap_or(0) as usize % self.count())
    }

    /// Batchers begin from the last thread, which is the least likely to have a device.
    pub fn for_batcher(&self) -> Spawner {
        self.spawner(self.count() - 1 - self.batchers.fetch_add(1, Relaxed) % self.count())
    }

    fn spawner(&self, index: usize) -> Spawner {
        let mut arbiters = self.arbiters.lock();
        if !arbiters.is_empty() && !arbiters.contains_key(&index) {
            match Self::start_one(index, &self.pool) {
                Ok(arbiter) => drop(arbiters.insert(index, arbiter)),
                Err(error) => tracing::warn!(%error, "an actor shares the first thread instead"),
            }
        }
        arbiters.get(&index).map_or(&self.first, Arbiter::spawner).clone()
    }

    /// Drops the actors, and joins the threads.
    pub fn stop(&self) {
        let _joined_unlocked = std::mem::take(&mut *self.arbiters.lock());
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

    /// Starts the first of the threads that the CPU devices and the batchers share.
    pub(in crate::actors) fn start_device_threads(
        &self,
        supervisor: &Spawner,
        pool: &Pool,
    ) -> Result<DeviceThreads> {
        let (first, arbiters) = match self {
            Self::Threads => {
                let arbiter = DeviceThreads::start_one(0, pool)?;
                (arbiter.spawner().clone(), BTreeMap::from([(0, arbiter)]))
            }
            Self::CurrentLocalSet => {
                (Spawner::on_current_local_set(supervisor.host.clone())?, BTreeMap::new())
            }
            Self::Simulated(_) => (supervisor.clone(), BTreeMap::new()),
        };
        let (pool, arbiters) = (pool.clone(), Mutex::new(arbiters));
        Ok(DeviceThreads { first, pool, arbiters, batchers: AtomicUsize::new(0) })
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
