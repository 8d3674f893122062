//! All that one client has on the worker. No other client can name any of it.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::admission::AdmissionControl;
use super::buffer_pool::{BufferPool, LARGE_BYTES};
use super::functions::Functions;
use super::instances::Instances;
use super::peers::{Peer, Peers};
use super::rendezvous::Rendezvous;
use crate::device::{Device, DeviceManager, DeviceName};
use crate::error::{Result, ensure, error};
use crate::graph::{Node, decode_dtype};
use crate::kernels::list_footprint;
use crate::proto::TensorProto;
use crate::proto::eager::{
    CreateContextRequest, RemoteTensorHandle, ServerDef, UpdateContextRequest,
};
use crate::remote::wire;
use crate::runtime::Devices;
use crate::tensor::{DType, Reservation, Tensor, Variable};

/// The bytes that are charged for each thing that a client makes, besides its contents.
const ENTRY_BYTES: usize = 256;
/// How many spellings of devices' names a context remembers.
const MAX_CACHED_DEVICES: usize = 256;

/// The state that all contexts share.
pub struct WorkerEnv {
    pub devices: Devices,
    pub peers: Peers,
    pub rendezvous: Rendezvous,
    pub bytes_received: AtomicU64,
    pub admission: AdmissionControl,
    pub buffer_pool: Arc<BufferPool>,
}

impl WorkerEnv {
    pub fn new(devices: Devices, peers: Peers) -> Arc<Self> {
        let buffer_pool = BufferPool::new(devices.budget());
        Arc::new(Self {
            admission: AdmissionControl::new(
                devices.budget(),
                &served(&devices),
                buffer_pool.clone(),
            ),
            devices,
            peers,
            rendezvous: Rendezvous::default(),
            bytes_received: AtomicU64::new(0),
            buffer_pool,
        })
    }

    pub fn served(&self) -> Vec<Device> {
        served(&self.devices)
    }
}

fn served(devices: &Devices) -> Vec<Device> {
    let mut devices = devices.list();
    devices.retain(|device| DeviceName::localhost().matches(device.name()));
    devices
}

/// Counts something that a client holds against a device's memory.
pub fn charge(device: &Device, bytes: usize) -> Result<Reservation> {
    device.memory().reserve(bytes.saturating_add(ENTRY_BYTES) as u64)
}

/// Returns a tensor's size, including a list's items, although other lists may share the items.
pub fn held_bytes(tensor: &Tensor) -> usize {
    tensor.footprint() + list_footprint(tensor).unwrap_or(0)
}

/// The variables and tables that have names.
type NamedResources = HashMap<String, (Arc<Variable>, Reservation)>;

pub struct ClientContext {
    pub id: u64,
    /// The client's name for this worker.
    pub task: DeviceName,
    pub is_tensorcast: bool,
    pub env: Arc<WorkerEnv>,
    pub functions: Mutex<Functions>,
    pub instances: Instances,
    pub backlog: watch::Sender<Backlog>,
    pub closed: CancellationToken,
    lifetime: Duration,
    last_used: Mutex<Instant>,
    view: Mutex<ClusterView>,
    handles: Mutex<HashMap<(i64, i32), (Tensor, Reservation)>>,
    named: Arc<Mutex<NamedResources>>,
    device_cache: Mutex<HashMap<String, Device>>,
}

/// What the client has told this worker of the other tasks.
struct ClusterView {
    id: u64,
    peers: HashMap<DeviceName, Arc<Peer>>,
}

/// How far the client's streams have got.
#[derive(Default)]
pub struct Backlog {
    pub received: u64,
    pub finished: u64,
    /// The number of operations that are waiting for a tensor from another task.
    pub blocked: usize,
}

fn peers_of(server: &ServerDef) -> Result<HashMap<DeviceName, Arc<Peer>>> {
    let jobs = server.cluster.iter().flat_map(|cluster| &cluster.job);
    let tasks = jobs.flat_map(|job| job.tasks.iter().map(move |task| (&job.name, task)));
    tasks
        .map(|(job, (&index, address))| Ok((wire::task_of(job, index.into())?, Peer::new(address))))
        .collect()
}

impl ClientContext {
    pub fn new(
        env: Arc<WorkerEnv>,
        request: CreateContextRequest,
        lifetime: Duration,
    ) -> Result<Self> {
        let server =
            request.server_def.ok_or_else(|| error!(InvalidArgument, "server_def is missing"))?;
        let (functions, instances, backlog, closed, handles, named, device_cache) =
            Default::default();
        Ok(Self {
            id: request.context_id,
            task: wire::task_of(&server.job_name, server.task_index.into())?,
            is_tensorcast: request.is_tensorcast,
            view: Mutex::new(ClusterView {
                id: request.context_view_id,
                peers: peers_of(&server)?,
            }),
            last_used: Mutex::new(Instant::now()),
            env,
            lifetime,
            functions,
            instances,
            backlog,
            closed,
            handles,
            named,
            device_cache,
        })
    }

    pub fn touch(&self) {
        *self.last_used.lock() = Instant::now();
    }

    pub fn has_expired(&self) -> bool {
        self.silence() > self.lifetime
    }

    pub fn silence(&self) -> Duration {
        self.last_used.lock().elapsed()
    }

    /// Ends the context. Its memory is freed when its last request has seen the cancellation.
    pub fn close(&self) {
        self.closed.cancel();
        self.env.rendezvous.forget(self.id, None);
        self.env.rendezvous.abort(self.id as i64, &error!(Aborted, "the context has ended"));
    }

    pub fn view(&self) -> u64 {
        self.view.lock().id
    }

    /// Moves to the next view of the cluster. A request without devices changes only the view's id.
    pub fn update(&self, request: UpdateContextRequest) -> Result<()> {
        let (mut view, given) = (self.view.lock(), request.context_view_id);
        ensure!(
            view.id.checked_add(1) == Some(given),
            "view {given} cannot follow view {}",
            view.id
        );
        if let Some(server) =
            request.server_def.filter(|_| !request.cluster_device_attributes.is_empty())
        {
            view.peers = peers_of(&server)?;
        }
        view.id = given;
        Ok(())
    }

    pub fn peer(&self, device: &DeviceName) -> Result<Arc<Peer>> {
        let peer = self.view.lock().peers.get(&device.address_space()).cloned();
        peer.ok_or_else(|| error!(InvalidArgument, "the client's cluster has no task for {device}"))
    }

    /// Finds one of the worker's devices by the client's name for it. An empty name means the CPU.
    pub fn device(&self, name: &str) -> Result<Device> {
        if let Some(known) = self.device_cache.lock().get(name).filter(|known| known.is_serving()) {
            return Ok(known.clone());
        }
        let pattern = DeviceName::parse_full(name)?;
        let fits = |device: &Device| pattern.matches(&self.task.or(device.name()));
        let device = self.env.devices.host_cpu().into_iter().chain(self.env.served()).find(fits);
        let device = device
            .ok_or_else(|| error!(InvalidArgument, "{} has no device {name:?}", self.task))?;
        let mut device_cache = self.device_cache.lock();
        if device_cache.len() < MAX_CACHED_DEVICES && name.len() <= ENTRY_BYTES {
            device_cache.insert(name.to_owned(), device.clone());
        }
        Ok(device)
    }

    /// Decodes a tensor, whose memory is counted before the tensor is made.
    pub fn decode(&self, proto: &TensorProto, device: &Device) -> Result<(Tensor, Reservation)> {
        let (dtype, bytes) = (decode_dtype(proto.dtype)?, wire::declared_bytes(proto));
        let reservation = charge(device, bytes)?;
        let is_raw = dtype != DType::Bool
            && dtype.size().is_some()
            && proto.string_val.is_empty()
            && bytes == proto.tensor_content.len();
        let tensor = if is_raw && bytes >= LARGE_BYTES {
            let shape = wire::known_shape(proto.tensor_shape.as_ref())?;
            let mut tensor = self.env.buffer_pool.allocate(dtype, &shape)?;
            tensor.raw_mut()?.copy_from_slice(&proto.tensor_content);
            tensor
        } else {
            wire::decode(proto)?
        };
        self.env.bytes_received.fetch_add(tensor.footprint() as u64, Relaxed);
        Ok((tensor, reservation))
    }

    pub fn handle_count(&self) -> usize {
        self.handles.lock().len()
    }

    pub fn tensor(&self, handle: &RemoteTensorHandle) -> Result<Tensor> {
        let RemoteTensorHandle { op_id, output_num, device, op_device, .. } = handle;
        if let Some((tensor, _)) = self.handles.lock().get(&(*op_id, *output_num)) {
            return Ok(tensor.clone());
        }
        let is_here = |name: &&String| {
            DeviceName::parse_full(name).is_ok_and(|name| self.task.is_compatible_with(&name))
        };
        ensure!(
            [device, op_device].iter().any(is_here),
            Unimplemented,
            "an argument is on {device}, and a tensorcast worker does not split functions across tasks; \
             copy it to {} first, or call the function outside the worker's device scope",
            self.task
        );
        Err(error!(
            InvalidArgument,
            "there is no handle {op_id}:{output_num}: it was released, or its op failed"
        ))
    }

    /// Keeps all of an operation's outputs, or none.
    pub fn keep(
        &self,
        op: i64,
        outputs: impl Iterator<Item = (i32, Tensor)>,
        device: &Device,
    ) -> Result<()> {
        let held = |(output, tensor): (i32, Tensor)| {
            let reservation = charge(device, held_bytes(&tensor))?;
            Ok(((op, output), (tensor, reservation)))
        };
        let held = outputs.map(held).collect::<Result<Vec<_>>>()?;
        self.handles.lock().extend(held);
        Ok(())
    }

    /// Clients release the outputs of ops that failed too, so an unknown handle is no error.
    pub fn release(&self, handle: &RemoteTensorHandle) {
        let mut handles = self.handles.lock();
        if let Some((tensor, reservation)) = handles.remove(&(handle.op_id, handle.output_num)) {
            reservation.give_back();
            self.env.buffer_pool.release(tensor, reservation.memory());
        }
        if handles.capacity() > 32 + 8 * handles.len() {
            handles.shrink_to_fit();
        }
    }

    /// Returns a function that makes the handles that nodes declare. A handle without a shared name
    /// is a resource of its own.
    pub fn resources(&self, device: &Device) -> impl Fn(&Node) -> Result<Tensor> + use<> {
        let (devices, named, device) =
            (self.env.devices.clone(), self.named.clone(), device.clone());
        move |node| {
            devices.make_handle(node, &|_, name| {
                if !node.is_shared() {
                    return Ok(Variable::unassigned(name));
                }
                let (mut named, reservation) = (named.lock(), charge(&device, name.len())?);
                Ok(named
                    .entry(name.to_owned())
                    .or_insert_with(|| (Variable::unassigned(name), reservation))
                    .0
                    .clone())
            })
        }
    }
}
