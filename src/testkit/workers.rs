//! The workers that [`Runtime::connect`](crate::Runtime::connect) reaches in a simulation.

use std::sync::Arc;

use futures::FutureExt;

use super::hardware::SimDevice;
use super::network::host;
use super::sim::Sim;
use super::world::World;
use crate::device::{Device, DeviceManager, DeviceName, Pending};
use crate::error::{Result, ensure, error};
use crate::remote::Address;
use crate::runtime::{Devices, SimulatedWorkers};

pub struct SimWorker {
    devices: Vec<SimDevice>,
    /// The name that the runtime gave the worker when it last dialled it.
    task: Option<DeviceName>,
}

fn key(address: &str) -> Result<String> {
    Ok(address.parse::<Address>()?.to_string())
}

impl Sim {
    /// Starts a worker with these devices, such as `["CPU:0", "GPU:0"]`, that
    /// [`connect`](crate::Runtime::connect) finds at `HOST:PORT`. No socket is opened. Once it is
    /// connected, each fault takes the address for all of its devices.
    #[track_caller]
    pub fn start_worker<D: Into<SimDevice>>(
        &self,
        address: &str,
        devices: impl IntoIterator<Item = D>,
    ) {
        let key = key(address).unwrap_or_else(|error| panic!("{}", error.message()));
        let devices = Vec::from_iter(devices.into_iter().map(Into::into));
        assert!(!devices.is_empty(), "the worker at {address} must have a device");
        let earlier = self.world.workers.lock().insert(key, SimWorker { devices, task: None });
        assert!(earlier.is_none(), "a worker has been started at {address} already");
    }
}

impl World {
    /// The task of the worker at this address, if the text is such an address.
    #[track_caller]
    pub fn task_at(&self, address: &str) -> Option<DeviceName> {
        let task = self.workers.lock().get(&key(address).ok()?)?.task.clone();
        Some(task.unwrap_or_else(|| panic!("the worker at {address} has not been connected")))
    }

    /// The worker's devices under the task's name, if the worker can be reached.
    fn dial(&self, address: &str, task: &DeviceName) -> Result<Vec<(DeviceName, SimDevice)>> {
        let mut workers = self.workers.lock();
        let worker = workers
            .get_mut(address)
            .ok_or_else(|| error!(Unavailable, "no worker has been started there"))?;
        worker.task = Some(task.clone());
        let reach = |device: &SimDevice| {
            let name = task.or(&device.name.parse()?);
            let is_unplugged = self.with_device_state(&name, |state| state.faults.is_unplugged);
            ensure!(!is_unplugged, Unavailable, "it is unplugged");
            ensure!(
                !self.network.lock().is_cut(&[host(), name.clone()]),
                Unavailable,
                "its link is cut"
            );
            Ok((name.clone(), SimDevice { name: name.to_string(), ..device.clone() }))
        };
        worker.devices.iter().map(reach).collect()
    }
}

pub struct Dialler {
    pub world: Arc<World>,
    pub seed: u64,
}

impl SimulatedWorkers for Dialler {
    fn join(&self, devices: Devices, address: &Address, task: &DeviceName) -> Pending<Vec<Device>> {
        let reached = self.world.dial(&address.to_string(), task);
        let (snapshot, sim) =
            (devices.snapshot(), Sim { world: self.world.clone(), devices, seed: self.seed });
        async move {
            let missing = reached?.into_iter().filter(|(name, _)| snapshot.named(name).is_none());
            sim.add_all(missing.map(|(_, device)| device).collect()).await
        }
        .boxed()
    }
}
