//! Which worker has which task's name.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};

use super::simulated::SimulatedWorkers;
use crate::actors::SystemHandle;
use crate::device::{Device, DeviceManager, DeviceName};
use crate::error::{Result, bail, choices, ensure, error};
use crate::remote::{Address, ClusterState, wire};

/// A request to disconnect, which is the channel for its outcome.
pub type DisconnectRequest = oneshot::Sender<Result<()>>;

/// A runtime's workers, by task.
#[derive(Default)]
pub struct Connections {
    cluster: Arc<ClusterState>,
    tasks: Mutex<BTreeMap<DeviceName, Connection>>,
    /// What stands in for the network in a simulation.
    pub simulated: OnceLock<Box<dyn SimulatedWorkers>>,
}

struct Connection {
    address: Address,
    /// Reaches the worker's monitor.
    disconnect: mpsc::UnboundedSender<DisconnectRequest>,
}

impl Connections {
    /// Whether a task that the pattern names is reserved, and has no device now.
    pub fn awaits(&self, system: &SystemHandle, pattern: &DeviceName) -> bool {
        let is_wanted = |task: &&DeviceName| pattern.is_compatible_with(task);
        self.tasks.lock().keys().filter(is_wanted).any(|task| listed(system, task).is_empty())
    }

    pub async fn disconnect(&self, address: &str) -> Result<()> {
        let (address, (reply, outcome)): (Address, _) = (address.parse()?, oneshot::channel());
        {
            let tasks = self.tasks.lock();
            let Some(Connection { disconnect, .. }) =
                tasks.values().find(|known| known.address == address)
            else {
                let known = choices(tasks.values().map(|known| known.address.to_string()));
                bail!(NotFound, "no worker is connected at {address}; the workers are {known}")
            };
            drop(disconnect.send(reply));
        }
        outcome
            .await
            .map_err(|_| error!(NotFound, "the worker at {address} is no longer connected"))?
    }
}

/// Holds a task's name until it is dropped.
pub struct TaskReservation {
    connections: Arc<Connections>,
    pub task: DeviceName,
}

impl TaskReservation {
    pub fn take(
        connections: Arc<Connections>,
        system: &SystemHandle,
        wanted: Option<(String, u32)>,
        address: &Address,
        disconnect: mpsc::UnboundedSender<DisconnectRequest>,
    ) -> Result<Self> {
        let mut tasks = connections.tasks.lock();
        if let Some((task, _)) = tasks.iter().find(|(_, known)| known.address == *address) {
            bail!(AlreadyExists, "it is connected already, as {task}");
        }
        let is_free =
            |task: &DeviceName| !tasks.contains_key(task) && listed(system, task).is_empty();
        let task = match wanted {
            Some((job, index)) => wire::task_of(&job, index.into())?,
            None => (0..)
                .flat_map(|index| wire::task_of("worker", index))
                .find(is_free)
                .expect("they never end"),
        };
        ensure!(is_free(&task), AlreadyExists, "the task {task} is taken");
        tasks.insert(task.clone(), Connection { address: address.clone(), disconnect });
        drop(tasks);
        Ok(Self { connections, task })
    }

    pub fn cluster(&self) -> Arc<ClusterState> {
        self.connections.cluster.clone()
    }
}

impl Drop for TaskReservation {
    fn drop(&mut self) {
        self.connections.cluster.forget(&self.task);
        self.connections.tasks.lock().remove(&self.task);
    }
}

pub fn listed(system: &SystemHandle, task: &DeviceName) -> Vec<Device> {
    Vec::from_iter(
        system.snapshot().list().into_iter().filter(|device| task.matches(device.name())),
    )
}
