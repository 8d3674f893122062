//! Sends each call of a graph to one of its replicas, and keeps those in step with the devices.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use arc_swap::ArcSwap;
use futures::FutureExt;
use futures::future::{BoxFuture, OptionFuture, Shared, join_all};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::ahead::{BatchSizes, MakeUp};
use super::reconcile::reconcile;
use super::{PreparedFunction, Replica, Replicas};
use crate::actors::simulator::ModelLabel;
use crate::actors::{
    BatchTarget, CallRequest, CapacityWaker, Claim, Executable, LatencyEstimator, Router,
    SystemHandle, shut_down,
};
use crate::device::{Argument, DeviceName};
use crate::error::{Code, Result};
use crate::graph::Graph;
use crate::place::Placement;

/// How often a call that waits for a new replica checks whether a stalled replica answers again.
const STALL_POLL: Duration = Duration::from_millis(2);
/// How long a write that a crash has cut short waits for a worker that is being dialled, if it has no other
/// device.
const WORKER_WAIT: Duration = Duration::from_secs(30);

type SharedOutcome = Shared<BoxFuture<'static, Result<()>>>;

/// A background task that is reconciling the replicas. Any number of callers can wait for it.
struct Reconciliation {
    outcome: SharedOutcome,
    /// Whether this caller started the task.
    is_new: bool,
}

/// Routes the calls of one function to its replicas.
pub struct ReplicaSet {
    prepared: Arc<PreparedFunction>,
    replicas: ArcSwap<Replicas>,
    /// The replica that took the last call. `next_candidate` rotates through the others to compare
    /// it with.
    last_chosen: AtomicUsize,
    next_candidate: AtomicUsize,
    /// The set grows to this many replicas even if they are idle.
    min_replicas: AtomicUsize,
    /// The latest reconciliation. All the calls that need one share it, and it outlives their
    /// deadlines, or calls with short deadlines would never see it finish.
    reconciliation: Mutex<Option<SharedOutcome>>,
    is_reconciling: AtomicBool,
    latency_estimator: Arc<LatencyEstimator>,
    batch_sizes: BatchSizes,
}

impl ReplicaSet {
    /// Compiles the first replica. A caller that has the `graph` with its weights passes it.
    pub async fn compile(prepared: PreparedFunction, graph: Option<Graph>) -> Result<Arc<Self>> {
        let prepared = Arc::new(prepared);
        let (replicas, outcome) = reconcile(&prepared, &Replicas::default(), false, graph).await;
        match outcome {
            // The function gets its first replica when the worker has come.
            Err(error)
                if error.code() == Code::InvalidArgument
                    && prepared.awaits_worker()
                    && prepared.policy.pattern != DeviceName::default() => {}
            outcome => outcome?,
        }
        Ok(Arc::new(Self {
            prepared,
            replicas: ArcSwap::from_pointee(replicas),
            last_chosen: Default::default(),
            next_candidate: Default::default(),
            min_replicas: Default::default(),
            reconciliation: Default::default(),
            is_reconciling: Default::default(),
            latency_estimator: Default::default(),
            batch_sizes: Default::default(),
        }))
    }

    pub fn prepared(&self) -> &Arc<PreparedFunction> {
        &self.prepared
    }

    pub fn system(&self) -> &SystemHandle {
        self.prepared.system()
    }

    /// The placement of the first replica, once every change of devices so far has been taken into
    /// account.
    pub async fn placement(self: &Arc<Self>) -> Result<Placement> {
        let epoch = self.system().epoch();
        loop {
            let replicas = self.replicas.load_full();
            let first = replicas.usable().next();
            match first.filter(|_| replicas.epoch >= epoch) {
                Some(replica) => return Ok(replica.executable.placement.clone()),
                None => self.reconciled().await?,
            }
        }
    }

    /// Compiles replicas for more devices until there are `count`, if the function can have
    /// several.
    pub async fn grow_to(self: &Arc<Self>, count: usize) {
        for _ in self.replicas()..count {
            if !self.replicas.load().can_grow || self.start_reconcile(true).outcome.await.is_err() {
                return;
            }
        }
    }

    /// Grows to this many replicas now, and back to it whenever a call finds fewer.
    pub async fn keep_replicas(self: &Arc<Self>, count: usize) {
        self.min_replicas.store(count, Relaxed);
        self.grow_to(count).await;
    }

    /// Has every replica, now and later, compile these numbers of rows if it needs to.
    pub async fn compile_ahead(&self, sizes: Vec<usize>, inputs: Arc<MakeUp>) {
        self.batch_sizes.add(sizes.into_iter(), &inputs);
        self.compile_sizes(&self.replicas.load_full().list).await;
    }

    async fn compile_sizes(&self, replicas: &[Replica]) {
        let label = (self.model(), &self.prepared.name[..]);
        join_all(replicas.iter().map(|it| self.batch_sizes.compile(self.system(), label, it)))
            .await;
    }

    pub fn has_usable_replica(&self) -> bool {
        self.replicas.load().usable().next().is_some()
    }

    /// Whether some replica's devices all answer. If none's do, another is compiled if it can be.
    pub fn is_ready(self: &Arc<Self>) -> bool {
        if self.system().check().is_err() {
            return false;
        }
        let replicas = self.replicas.load();
        let is_ready = replicas.usable().any(|replica| !replica.executable.is_stalled());
        if !is_ready && (!self.has_usable_replica() || self.needs_responsive_replica(&replicas)) {
            drop(self.start_reconcile(true));
        }
        is_ready
    }

    /// Whether a replica that calls would go to passes the test. This is also true if there is no
    /// replica, since only a call gets one compiled or learns why none can be.
    fn any_executable(&self, test: impl Fn(&Executable) -> bool) -> bool {
        let replicas = self.replicas.load();
        let mut usable = replicas.usable().map(|replica| &*replica.executable).peekable();
        let any_answers = replicas.usable().any(|replica| !replica.executable.is_stalled());
        usable.peek().is_none()
            || usable
                .any(|executable| !(any_answers && executable.is_stalled()) && test(executable))
    }

    /// Compares two replicas, and returns the less busy one, or else the one that has been late
    /// less, with its load. The cost does not grow with the number of replicas. A stalled replica
    /// is the last resort.
    fn choose<'a>(
        &self,
        replicas: &'a [Replica],
        request: &CallRequest,
    ) -> Option<(&'a Replica, usize)> {
        let loaded = |index: usize| Some((index, replicas.get(index)?.executable.load()?));
        let answering =
            |index: usize| loaded(index).filter(|_| !replicas[index].executable.is_stalled());
        let (index, load) = if replicas.len() > 1 {
            let held_on =
                request.arguments.iter().find_map(|argument| Some(argument.handle()?.device()));
            let nearest = held_on
                .and_then(|device| replicas.iter().position(|replica| replica.target == device));
            let first = nearest.unwrap_or_else(|| self.last_chosen.load(Relaxed));
            let step = 1 + self.next_candidate.fetch_add(1, Relaxed) % (replicas.len() - 1);
            let pair = [first, (first + step) % replicas.len()];
            // Misses are ignored for a call with a handle: leaving the handle's device would cost a
            // copy, for as long as that device stayed idle.
            let misses =
                |index: usize| nearest.map_or_else(|| replicas[index].executable.misses(), |_| 0);
            let cost = |&(index, load): &(usize, usize)| (load, misses(index));
            let better = pair.into_iter().filter_map(answering).min_by_key(cost);
            let chosen = better
                .or_else(|| (0..replicas.len()).filter_map(answering).min_by_key(cost))
                .or_else(|| (0..replicas.len()).filter_map(loaded).min_by_key(cost))?;
            self.last_chosen.store(chosen.0, Relaxed);
            chosen
        } else {
            loaded(0)?
        };
        Some((&replicas[index], load))
    }

    /// Whether every replica is stalled, and reconciling may find another.
    fn needs_responsive_replica(&self, replicas: &Replicas) -> bool {
        let mut usable = replicas.usable().peekable();
        (replicas.can_grow || replicas.epoch < self.system().epoch())
            && usable.peek().is_some()
            && usable.all(|replica| replica.executable.is_stalled())
    }

    /// Submits the request to a replica. Hands the request back if no replica can take it, or if it
    /// had better wait for a new one.
    fn submit(self: &Arc<Self>, request: CallRequest) -> Option<CallRequest> {
        let replicas = self.replicas.load();
        let Some((replica, load)) = self.choose(&replicas.list, &request) else {
            return Some(request);
        };
        if replica.executable.is_stalled() && self.needs_responsive_replica(&replicas) {
            return Some(request);
        }
        // Calls keep using the current replicas while a better or a further one is compiled.
        let wants_more = load > 0
            || replica.executable.misses() > 0
            || replicas.list.len() < self.min_replicas.load(Relaxed);
        let is_due = (wants_more && replicas.can_grow) || replicas.epoch < self.system().epoch();
        if is_due && !self.is_reconciling.load(Relaxed) {
            drop(self.start_reconcile(wants_more));
        }
        if let Some(request) = self.prepared.protect(request, &replica.executable) {
            replica.executable.submit(request);
        }
        None
    }

    async fn submit_when_ready(self: Arc<Self>, mut request: CallRequest) {
        let (system, host) = (self.system(), &self.system().host);
        let give_up = host.now() + WORKER_WAIT;
        loop {
            let epoch = system.epoch();
            let outcome = match self.needs_responsive_replica(&self.replicas.load()) {
                true => {
                    self.wait_for_responsive_replica().await;
                    Ok(())
                }
                false if self.has_usable_replica() => Ok(()),
                false => self.reconciled().await,
            };
            let Some(refused) = self.submit(request) else { return };
            match outcome {
                Ok(()) => request = refused,
                Err(error) => {
                    let has_changed = system.epoch() > epoch;
                    let may_wait = error.code() == Code::Unavailable
                        && refused.is_interrupted_write()
                        && (has_changed || self.prepared.awaits_worker());
                    let left = give_up.checked_duration_since(host.now()).filter(|_| may_wait);
                    let changed = left.map(|left| host.timeout(left, system.change_after(epoch)));
                    match OptionFuture::from(changed).await {
                        Some(Some(Ok(()))) => request = refused,
                        _ => return refused.fail(error),
                    }
                }
            }
        }
    }

    /// Waits until a reconciliation has ended, or a stalled replica answers again.
    async fn wait_for_responsive_replica(self: &Arc<Self>) {
        let outcome = self.start_reconcile(true).outcome;
        loop {
            self.system().host.sleep(STALL_POLL).await;
            if outcome.clone().now_or_never().is_some()
                || !self.needs_responsive_replica(&self.replicas.load())
            {
                return;
            }
        }
    }

    async fn reconciled(self: &Arc<Self>) -> Result<()> {
        let Reconciliation { outcome, is_new } = self.start_reconcile(false);
        match outcome.await {
            // A reconciliation that began earlier may have missed a device that has joined since.
            Err(_) if !is_new => self.start_reconcile(false).outcome.await,
            outcome => outcome,
        }
    }

    /// Starts a reconciliation in the background, or joins the one in progress.
    fn start_reconcile(self: &Arc<Self>, wants_more: bool) -> Reconciliation {
        let mut latest = self.reconciliation.lock();
        if let Some(outcome) = latest.clone().filter(|_| self.is_reconciling.load(Relaxed)) {
            return Reconciliation { outcome, is_new: false };
        }
        self.is_reconciling.store(true, Relaxed);
        let replica_set = self.clone();
        let (sender, outcome) = oneshot::channel();
        self.system().host.spawn(async move {
            let current = replica_set.replicas.load_full();
            let (replicas, outcome) =
                reconcile(&replica_set.prepared, &current, wants_more, None).await;
            let is_new = |it: &&Replica| {
                current.list.iter().all(|old| !Arc::ptr_eq(&old.executable, &it.executable))
            };
            let mut new = Vec::from_iter(replicas.list.iter().filter(is_new).cloned());
            new.retain(Replica::compiles_shapes);
            // While an old replica takes the calls, none has to wait for a new one's programs.
            if current.usable().any(|replica| !replica.executable.is_stalled()) {
                replica_set.compile_sizes(&std::mem::take(&mut new)).await;
            }
            replica_set.replicas.store(Arc::new(replicas));
            replica_set.is_reconciling.store(false, Relaxed);
            drop(sender.send(outcome));
            drop(current);
            replica_set.compile_sizes(&new).await;
        });
        let outcome = outcome.map(|outcome| outcome.map_err(|_| shut_down())?).boxed().shared();
        Reconciliation { outcome: latest.insert(outcome).clone(), is_new: true }
    }
}

async fn restore_handles(request: CallRequest) {
    let lost = request.arguments.iter().filter_map(Argument::handle_to_restore);
    for lineage in Vec::from_iter(lost.filter_map(|handle| handle.lineage().cloned())) {
        if let Err(error) = lineage.restore().await {
            return request.fail(error);
        }
    }
    request.reroute();
}

impl Router for ReplicaSet {
    fn route(self: Arc<Self>, request: CallRequest) {
        if request.has_handle_to_restore() {
            self.system().defer(request, restore_handles);
        } else if let Some(request) = self.submit(request) {
            self.system().defer(request, |request| self.clone().submit_when_ready(request));
        }
    }

    fn model(&self) -> &ModelLabel {
        &self.prepared.variable_store.label
    }

    fn latency_estimator(&self) -> &Arc<LatencyEstimator> {
        &self.latency_estimator
    }

    fn has_room(&self, waker: &CapacityWaker) -> bool {
        let journal =
            self.prepared.variable_store.journal.as_ref().filter(|_| self.prepared.writes());
        // Only an ordered claim waits for others like it, and the gates count those that do not wait.
        let claim = || Claim { footprint: self.prepared.footprint.clone(), is_ordered: true };
        journal.is_none_or(|it| self.system().has_room_at(&it.locks, &claim(), waker))
            && self.any_executable(|executable| executable.has_room(waker))
    }

    fn avoids_a_replica(&self) -> bool {
        let replicas = self.replicas.load();
        replicas.usable().any(|replica| replica.executable.is_stalled())
            && (replicas.can_grow
                || replicas.usable().any(|replica| !replica.executable.is_stalled()))
    }
}

impl BatchTarget for ReplicaSet {
    fn is_idle(&self, waker: &CapacityWaker) -> bool {
        self.any_executable(|executable| executable.is_idle(waker))
    }

    fn replicas(&self) -> usize {
        self.replicas.load().list.len()
    }

    fn compiles_shapes(&self) -> bool {
        self.replicas.load().list.iter().any(Replica::compiles_shapes)
    }
}
