//! The worker's contexts: making, finding and ending them.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::WorkerStatus;
use super::context::{ClientContext, WorkerEnv};
use super::peers::Peers;
use crate::device::{CPU, Device, DeviceName};
use crate::error::{Result, ensure, error};
use crate::proto::eager::*;
use crate::remote::wire;
use crate::runtime::Devices;

const MAX_CONNECTIONS: u32 = 4096;
/// A worker that is shutting down waits this long for someone to fetch the tensors that it has sent.
const FETCH_GRACE: Duration = Duration::from_secs(2);
/// Our client sends a keep-alive twice a second until it has moved its state away. After this much
/// silence it is taken for dead.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(8);
const TICK: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub message_bytes: usize,
    pub contexts: usize,
    pub idle: Duration,
    pub drain: Duration,
}

pub struct Service {
    pub limits: Limits,
    pub env: Arc<WorkerEnv>,
    contexts: Mutex<HashMap<u64, Arc<ClientContext>>>,
    /// When the worker began to shut down.
    draining_since: OnceLock<Instant>,
    in_flight: AtomicUsize,
    begun: AtomicU64,
    pub connections: Arc<Semaphore>,
    pub stopped: CancellationToken,
}

/// Counts as work in flight until it is dropped.
struct Busy<'a>(&'a AtomicUsize);

impl Drop for Busy<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

impl Service {
    pub fn new(devices: Devices, peers: Peers, limits: Limits) -> Self {
        let (contexts, draining_since, in_flight, begun, stopped) = Default::default();
        let (env, connections) =
            (WorkerEnv::new(devices, peers), Semaphore::new(MAX_CONNECTIONS as usize).into());
        Self { limits, env, contexts, draining_since, in_flight, begun, connections, stopped }
    }

    pub fn status(&self) -> WorkerStatus {
        let contexts = Vec::from_iter(self.contexts.lock().values().cloned());
        WorkerStatus {
            contexts: contexts.len(),
            handles: contexts.iter().map(|context| context.handle_count()).sum(),
            functions: contexts.iter().map(|context| context.functions.lock().len()).sum(),
            in_flight: self.in_flight.load(Relaxed),
            bytes_received: self.env.bytes_received.load(Relaxed),
        }
    }

    pub fn is_busy(&self) -> bool {
        self.in_flight.load(Relaxed) > 0
    }

    fn ensure_serving(&self) -> Result<()> {
        ensure!(self.draining_since.get().is_none(), Unavailable, "the worker is shutting down");
        Ok(())
    }

    /// Finds a context, and resets its idle time.
    pub fn context(&self, id: u64) -> Result<Arc<ClientContext>> {
        let context = self.contexts.lock().get(&id).cloned();
        context.inspect(|context| context.touch()).ok_or_else(|| {
            error!(Aborted, "there is no context {id}: the worker has restarted, or the context has ended; connect again")
        })
    }

    /// Does a client's work, unless its context ends first.
    pub async fn work<T>(
        &self,
        context: &ClientContext,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        // Our own clients may go on until they have moved their state away. Stock clients would
        // never stop.
        if !context.is_tensorcast {
            self.ensure_serving()?;
        }
        self.in_flight.fetch_add(1, Relaxed);
        self.begun.fetch_add(1, Relaxed);
        let _busy = Busy(&self.in_flight);
        let outcome = context.closed.run_until_cancelled(work).await;
        outcome.unwrap_or_else(|| Err(error!(Aborted, "the context has ended")))
    }

    pub fn list_devices(&self) -> Result<DeviceList> {
        self.ensure_serving()?;
        Ok(DeviceList {
            device_attributes: self.attributes(&wire::task_of("worker", 0)?),
            is_tensorcast: true,
        })
    }

    /// Describes the devices as they are named in `task`, with a CPU first.
    fn attributes(&self, task: &DeviceName) -> Vec<DeviceAttributes> {
        let mut devices = self.env.served();
        devices.sort_by_key(|device| device.info().device_type() != CPU);
        let describe = |device: Device| DeviceAttributes {
            name: task.or(device.name()).to_string(),
            device_type: device.info().device_type().to_owned(),
            memory_limit: device.info().memory_limit().map_or(i64::MAX, |limit| limit as i64),
            incarnation: device.info().incarnation(),
            physical_device_desc: device.info().description().to_owned(),
        };
        devices.into_iter().map(describe).collect()
    }

    /// `clear_existing_contexts` is never read: one client may not end another's.
    pub fn create_context(&self, request: CreateContextRequest) -> Result<CreateContextResponse> {
        self.ensure_serving()?;
        let (id, view, limit) = (request.context_id, request.context_view_id, self.limits.contexts);
        let asked = u64::try_from(request.keep_alive_secs).ok().filter(|&seconds| seconds > 0);
        let lifetime = asked.map_or(Duration::MAX, Duration::from_secs).min(self.limits.idle);
        let context = Arc::new(ClientContext::new(self.env.clone(), request, lifetime)?);
        let mut contexts = self.contexts.lock();
        match contexts.get(&id) {
            Some(old) => {
                ensure!(view >= old.view(), "context {id} exists already, with a later view")
            }
            None => ensure!(
                contexts.len() < limit,
                ResourceExhausted,
                "the worker has {limit} clients already, which is its limit (--max-contexts)"
            ),
        }
        let old = contexts.insert(id, context.clone());
        drop(contexts);
        old.inspect(|old| old.close());
        Ok(CreateContextResponse { device_attributes: self.attributes(&context.task) })
    }

    pub fn update_context(&self, request: UpdateContextRequest) -> Result<DeviceList> {
        let context = self.context(request.context_id)?;
        context.update(request)?;
        Ok(DeviceList { device_attributes: self.attributes(&context.task), is_tensorcast: true })
    }

    pub fn keep_alive(&self, request: KeepAliveRequest) -> Result<KeepAliveResponse> {
        let context = self.context(request.context_id)?;
        let left = self
            .draining_since
            .get()
            .map(|since| self.limits.drain.saturating_sub(since.elapsed()));
        let millis_left = left.map(|left| left.as_millis().try_into().unwrap_or(u32::MAX));
        Ok(KeepAliveResponse { context_view_id: context.view(), millis_left })
    }

    /// A stock client that has reconnected closes its old view of the live context.
    pub fn close_context(&self, request: CloseContextRequest) -> Empty {
        self.close_where(|context| {
            context.id == request.context_id && request.context_view_id >= context.view()
        });
        Empty {}
    }

    fn close_where(&self, is_over: impl Fn(&ClientContext) -> bool) {
        let ended: Vec<_> =
            self.contexts.lock().extract_if(|_, context| is_over(context)).collect();
        ended.iter().for_each(|(_, context)| context.close());
    }

    /// Closes idle contexts, since stock clients exit without closing theirs.
    pub async fn expire_contexts(self: Arc<Self>) {
        loop {
            sleep((self.limits.idle / 4).clamp(TICK, Duration::from_secs(1))).await;
            self.close_where(ClientContext::has_expired);
            self.env.buffer_pool.trim();
        }
    }

    pub async fn recv_tensor(&self, request: RecvTensorRequest) -> Result<RecvTensorResponse> {
        let rendezvous = &self.env.rendezvous;
        rendezvous.ensure_new(request.request_id)?;
        let taken = self
            .stopped
            .run_until_cancelled(rendezvous.receive(request.step_id, request.rendezvous_key));
        let tensor =
            taken.await.ok_or_else(|| error!(Unavailable, "the worker has shut down"))??;
        Ok(RecvTensorResponse {
            is_dead: tensor.is_none(),
            tensor: tensor.as_ref().map(wire::encode).transpose()?,
        })
    }

    pub async fn drain(&self) {
        self.draining_since.get_or_init(Instant::now);
        let finished = async {
            let (mut quiet, mut begun) = (Duration::ZERO, self.begun.load(Relaxed));
            loop {
                let is_moving = |context: &Arc<ClientContext>| {
                    context.is_tensorcast && context.silence() < CLIENT_TIMEOUT
                };
                if self.is_busy()
                    || self.contexts.lock().values().any(is_moving)
                    || std::mem::replace(&mut begun, self.begun.load(Relaxed)) != begun
                {
                    quiet = Duration::ZERO;
                } else if self.env.rendezvous.is_empty() || quiet >= FETCH_GRACE {
                    return;
                }
                sleep(TICK).await;
                quiet += TICK;
            }
        };
        if timeout(self.limits.drain, finished).await.is_err() {
            tracing::warn!("the worker stops with calls still running");
        }
        self.close_where(|_| true);
        self.stopped.cancel();
        // The last replies may still be on their way out.
        drop(timeout(Duration::from_secs(1), self.connections.acquire_many(MAX_CONNECTIONS)).await);
    }
}
