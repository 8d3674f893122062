//! Batching: an actor gathers the calls of one function, and runs them as one.
//!
//! The batcher stands in front of the function's router and is a router itself, so each call is an
//! ordinary request, with its own deadline and its one answer.

mod actor;
mod key;
mod options;
mod padding;
mod rows;
mod running;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use actix::Addr;
use parking_lot::Mutex;

use super::admission::{CapacityWaker, CapacityWakers, QueuePolicy};
use super::host::Host;
use super::latency_estimator::LatencyEstimator;
use super::request::{CallRequest, Router};
use super::simulator::ModelLabel;
use super::system_handle::SystemHandle;
use crate::device::Argument;
use crate::error::{Result, error};
use crate::rows::RowsPerOutput;
use crate::tensor::Tensor;
use actor::{BatchActor, Enqueue};
use key::BatchKey;

pub use options::Batching;
pub use padding::{PaddedInput, Padding};

/// Proves that calls with such arguments can be batched. Each argument comes with whether it has
/// rows. A prover may block.
pub type Prover = dyn Fn(&[(Tensor, bool)]) -> Result<RowsPerOutput> + Send + Sync;

/// How it is known that a function keeps rows apart.
pub enum RowIndependence {
    Assumed(Arc<RowsPerOutput>),
    Proof(Arc<Prover>),
}

/// The router that a batcher sends its batches to.
pub trait BatchTarget: Router {
    /// Whether some replica has nothing to do. If not, `waker` is woken when that may have changed.
    fn is_idle(&self, waker: &CapacityWaker) -> bool;

    fn replicas(&self) -> usize;

    /// Whether some replica needs a program for each set of shapes.
    fn compiles_shapes(&self) -> bool;
}

/// What a batcher needs to know about its function.
pub struct BatchedFunction {
    pub name: String,
    pub target: Arc<dyn BatchTarget>,
    /// For each input, whether its first axis may have any size.
    pub open_inputs: Vec<bool>,
    pub padding: Padding,
    pub independence: RowIndependence,
    /// Example arguments whose proof has been made already, with its outcome.
    pub proved: Option<(Vec<Tensor>, RowsPerOutput)>,
}

/// What the actor shares with its callers and its batches.
struct BatcherShared {
    name: String,
    target: Arc<dyn BatchTarget>,
    system: SystemHandle,
    /// The host of the batcher's own thread.
    host: Host,
    options: Batching,
    padding: Padding,
    latency_estimator: Arc<LatencyEstimator>,
    /// The calls that are waiting for their batch to be launched. `rows` counts their rows.
    calls: AtomicUsize,
    rows: AtomicUsize,
    /// The waiting calls that are still in the actor's mailbox.
    in_mailbox: AtomicUsize,
    wakers: Mutex<CapacityWakers>,
}

/// Counts one call and its rows as waiting, until it is dropped.
struct QueuedCall {
    shared: Arc<BatcherShared>,
    rows: usize,
}

impl Drop for QueuedCall {
    fn drop(&mut self) {
        let BatcherShared { calls, rows, options, wakers, .. } = &*self.shared;
        calls.fetch_sub(1, SeqCst);
        let before = rows.fetch_sub(self.rows, SeqCst);
        if before >= options.max_rows && before - self.rows < options.max_rows {
            let wakers = std::mem::take(&mut *wakers.lock());
            wakers.wake_all();
        }
    }
}

pub struct Batcher {
    shared: Arc<BatcherShared>,
    open_inputs: Vec<bool>,
    actor: Addr<BatchActor>,
}

impl Batcher {
    /// The actor stops when the batcher has been dropped and its calls have ended.
    pub fn start(system: &SystemHandle, options: Batching, function: BatchedFunction) -> Arc<Self> {
        let BatchedFunction { name, target, open_inputs, padding, independence, proved } = function;
        let (latency_estimator, calls, rows, in_mailbox, wakers) = Default::default();
        let spawner = system.device_threads.for_batcher();
        let shared = BatcherShared {
            host: spawner.host.clone(),
            name,
            target,
            system: system.clone(),
            options,
            padding,
            latency_estimator,
            calls,
            rows,
            in_mailbox,
            wakers,
        };
        let shared = Arc::new(shared);
        let proved = proved.and_then(|(tensors, layout)| {
            let arguments = Vec::from_iter(tensors.into_iter().map(Argument::Tensor));
            Some((BatchKey::of(&arguments, &open_inputs, &shared.padding)?.0, layout))
        });
        let actor = spawner.start(BatchActor::new(shared.clone(), independence, proved), |error| {
            tracing::error!(%error, "a batcher failed");
        });
        Arc::new(Self { shared, open_inputs, actor })
    }

    /// Whether a whole batch is waiting already.
    fn is_full(&self) -> bool {
        self.shared.rows.load(SeqCst) >= self.shared.options.max_rows
    }
}

impl Router for Batcher {
    fn route(self: Arc<Self>, mut request: CallRequest) {
        let shared = &self.shared;
        // From here on, a retry is of this call alone.
        request.router = shared.target.clone();
        let key = BatchKey::of(&request.arguments, &self.open_inputs, &shared.padding);
        let Some((key, rows)) = key.filter(|(_, rows)| {
            *rows <= shared.options.max_rows && !request.keeps_results && request.trace.is_none()
        }) else {
            return request.reroute();
        };
        if request.queue_policy == QueuePolicy::NoWait && self.is_full() {
            return request.fail(
                error!(
                    ResourceExhausted,
                    "a full batch is waiting already, and this call may not wait"
                )
                .into_overload(),
            );
        }
        // Calls that fit in the next batch do not count as queueing.
        let limit = shared.system.capacity.queued;
        if self.is_full() && shared.calls.load(SeqCst) >= limit {
            return request.fail(
                error!(
                    ResourceExhausted,
                    "{limit} calls are waiting already; retry later, or raise max_queued"
                )
                .into_overload(),
            );
        }
        shared.calls.fetch_add(1, SeqCst);
        shared.rows.fetch_add(rows, SeqCst);
        shared.in_mailbox.fetch_add(1, SeqCst);
        let queued = QueuedCall { shared: shared.clone(), rows };
        let key = key.into_group();
        self.actor.do_send(Enqueue { request, key, queued, _batcher: self.clone() });
    }

    fn model(&self) -> &ModelLabel {
        self.shared.target.model()
    }

    fn latency_estimator(&self) -> &Arc<LatencyEstimator> {
        &self.shared.latency_estimator
    }

    fn has_room(&self, waker: &CapacityWaker) -> bool {
        if self.is_full() {
            self.shared.wakers.lock().add(waker);
        }
        !self.is_full()
    }

    fn avoids_a_replica(&self) -> bool {
        self.shared.target.avoids_a_replica()
    }
}
