//! The state that all of a runtime's workers share: one context id, and the list of tasks.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use parking_lot::Mutex;
use uuid::Uuid;

use super::Address;
use crate::device::DeviceName;
use crate::error::{Result, bail};
use crate::proto::eager::{ClusterDef, ConfigProto, DeviceAttributes, JobDef, ServerDef};

pub struct ClusterState {
    pub context: u64,
    last_id: AtomicI64,
    members: Mutex<BTreeMap<DeviceName, TaskInfo>>,
}

struct TaskInfo {
    address: Address,
    /// The devices that the worker had when it was last reached.
    devices: Vec<DeviceAttributes>,
}

impl Default for ClusterState {
    fn default() -> Self {
        let (high, low) = Uuid::new_v4().as_u64_pair();
        Self { context: high ^ low, last_id: AtomicI64::new(0), members: Mutex::default() }
    }
}

impl ClusterState {
    /// Returns an id for an operation, a function or a view. No id is used twice, so nothing that
    /// was sent to an earlier context can be mistaken for something of a later one.
    pub fn new_id(&self) -> i64 {
        self.last_id.fetch_add(1, Relaxed) + 1
    }

    /// Returns a step id. Workers do not keep steps apart by context, so step ids begin at a random
    /// number.
    pub fn new_step(&self) -> i64 {
        (self.context as i64).wrapping_add(self.new_id())
    }

    /// Records a worker's devices. Fails if the same worker serves another task too, since the new
    /// context would replace that task's.
    pub fn register(
        &self,
        task: &DeviceName,
        address: &Address,
        devices: &[DeviceAttributes],
    ) -> Result<()> {
        let mut members = self.members.lock();
        let is_same = |member: &TaskInfo| {
            let mut known = member.devices.iter().map(|device| device.incarnation);
            known.any(|known| devices.iter().any(|device| device.incarnation == known))
        };
        match members.iter().find(|(_, member)| is_same(member)) {
            Some((other, _)) if other != task => {
                bail!(AlreadyExists, "it is connected already, as {other}")
            }
            Some(_) => tracing::info!(%task, %address, "the same worker answers again"),
            None if members.contains_key(task) => {
                tracing::info!(%task, %address, "the worker has restarted")
            }
            None => {}
        }
        members
            .insert(task.clone(), TaskInfo { address: address.clone(), devices: devices.to_vec() });
        Ok(())
    }

    pub fn forget(&self, task: &DeviceName) {
        self.members.lock().remove(task);
    }

    /// Returns the `ServerDef` to send to the task `own`, and all the cluster's devices.
    pub fn describe(&self, own: &DeviceName) -> (ServerDef, Vec<DeviceAttributes>) {
        let place = |task: &DeviceName| {
            (task.job().unwrap_or_default().to_owned(), task.task().unwrap_or_default() as i32)
        };
        let (members, mut jobs) = (self.members.lock(), BTreeMap::<_, BTreeMap<_, _>>::new());
        for (task, member) in &*members {
            let (job, index) = place(task);
            jobs.entry(job).or_default().insert(index, member.address.to_string());
        }
        let job = jobs.into_iter().map(|(name, tasks)| JobDef { name, tasks }).collect();
        let (job_name, task_index) = place(own);
        let server = ServerDef {
            cluster: Some(ClusterDef { job }),
            job_name,
            task_index,
            // Only the worker knows which ops have kernels for its accelerators.
            default_session_config: Some(ConfigProto { allow_soft_placement: true }),
            protocol: "grpc".to_owned(),
        };
        (server, members.values().flat_map(|member| member.devices.clone()).collect())
    }
}
