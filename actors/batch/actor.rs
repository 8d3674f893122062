//! The batcher's actor, which decides when a batch is launched.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use actix::{Actor, Addr, AsyncContext, Context, Handler};

use super::key::BatchKey;
use super::running::{BatchMember, RunningBatch};
use super::{Batcher, BatcherShared, QueuedCall, RowIndependence};
use crate::actors::admission::CapacityWaker;
use crate::actors::host::{TaskGuard, one_way};
use crate::actors::request::CallRequest;
use crate::error::{Code, Result};
use crate::rows::RowsPerOutput;

/// The cache of proofs is cleared when it has this many.
const MAX_PROOFS: usize = 4096;
/// How late a timer may fire.
const TIMER_SLACK: Duration = Duration::from_millis(2);
const FOREVER: Duration = Duration::from_hours(24 * 365);

pub struct Enqueue {
    pub request: CallRequest,
    pub key: BatchKey,
    pub queued: QueuedCall,
    /// The batcher holds the actor's address. Once no address is left, actix stops the actor
    /// whatever is in its mailbox.
    pub _batcher: Arc<Batcher>,
}

#[derive(Clone, Copy)]
enum BatcherEvent {
    /// A device may have become idle.
    CapacityFreed,
    Timer,
    /// A call in this pending batch has been cancelled.
    CallCancelled {
        batch: u64,
    },
    BatchFinished,
}

struct ProofFinished {
    key: BatchKey,
    proof: Result<RowsPerOutput>,
}

one_way!(Enqueue, BatcherEvent, ProofFinished);

struct SendOnWake {
    actor: Addr<BatchActor>,
    event: BatcherEvent,
}

impl Wake for SendOnWake {
    fn wake(self: Arc<Self>) {
        self.actor.do_send(self.event);
    }
}

/// Counts a batch as in flight for as long as any of its runs is.
struct InFlightGuard(Addr<BatchActor>);

impl Drop for InFlightGuard {
    fn drop(&mut self) {
        self.0.do_send(BatcherEvent::BatchFinished);
    }
}

/// A batch that is still collecting calls, or waiting to be launched.
struct PendingBatch {
    key: BatchKey,
    members: Vec<(CallRequest, QueuedCall)>,
    rows: usize,
    /// When the batch stops waiting for calls, or `None` once it takes no more.
    due: Option<Instant>,
    on_cancel: Waker,
}

pub struct BatchActor {
    shared: Arc<BatcherShared>,
    independence: RowIndependence,
    /// The outcome of each key's proof. `None` means that calls with the key cannot be batched.
    proofs: HashMap<BatchKey, Option<Arc<RowsPerOutput>>>,
    is_proving: bool,
    has_warned: bool,
    /// The pending batches, oldest first.
    batches: BTreeMap<u64, PendingBatch>,
    /// The batch that takes the next call of each key.
    open: HashMap<BatchKey, u64>,
    batches_made: u64,
    in_flight: usize,
    timer: Option<(Instant, TaskGuard)>,
    waker: CapacityWaker,
}

impl Actor for BatchActor {
    type Context = Context<Self>;
}

impl BatchActor {
    pub(super) fn new(
        shared: Arc<BatcherShared>,
        independence: RowIndependence,
        proved: Option<(BatchKey, RowsPerOutput)>,
    ) -> Self {
        Self {
            shared,
            independence,
            proofs: proved.into_iter().map(|(key, it)| (key, Some(Arc::new(it)))).collect(),
            is_proving: false,
            has_warned: false,
            batches: BTreeMap::new(),
            open: HashMap::new(),
            batches_made: 0,
            in_flight: 0,
            timer: None,
            waker: CapacityWaker::default(),
        }
    }

    /// When a call that comes now stops waiting for others.
    fn due(&self, request: &CallRequest) -> Instant {
        let now = self.shared.system.host.now();
        let spare = request.call_handle().deadline().map_or(FOREVER, |deadline| {
            let left = deadline.saturating_duration_since(now);
            left.saturating_sub(self.shared.latency_estimator.time_alone() + TIMER_SLACK) / 2
        });
        now + self.shared.options.max_delay.min(spare)
    }

    /// Stops a batch from taking more calls.
    fn close(&mut self, id: u64) {
        if let Some(batch) = self.batches.get_mut(&id)
            && batch.due.take().is_some()
        {
            self.open.remove(&batch.key);
        }
    }

    /// Limits the batches in flight. Any more would only queue, and are better off growing here.
    fn may_launch(&self) -> bool {
        self.in_flight < self.shared.system.threads.max(2 * self.shared.target.replicas().max(1))
    }

    /// Launches the batches that are due, and arranges to be woken when another is.
    fn dispatch(&mut self, context: &Context<Self>) {
        let (shared, mut next) = (self.shared.clone(), None);
        while self.may_launch()
            && let Some(&oldest) = self.batches.keys().next()
        {
            let now = shared.system.host.now();
            let is_ready = |(_, batch): &(_, &PendingBatch)| batch.due.is_none_or(|due| due <= now);
            let ready = self.batches.iter().find(is_ready).map(|(&id, _)| id);
            let is_idle = || {
                self.waker.register(
                    &Arc::new(SendOnWake {
                        actor: context.address(),
                        event: BatcherEvent::CapacityFreed,
                    })
                    .into(),
                );
                shared.target.is_idle(&self.waker)
            };
            // A call in the mailbox can join with no wait, and its handler dispatches again.
            if ready.is_none() && shared.in_mailbox.load(SeqCst) > 0 {
                break;
            }
            let Some(id) = ready.or_else(|| is_idle().then_some(oldest)) else {
                next = self.batches.values().filter_map(|batch| batch.due).min();
                break;
            };
            self.launch(id, context);
        }
        if self.batches.is_empty() {
            // The timer and the waker hold the actor's address, which would keep the actor alive.
            (self.timer, _) = (None, self.waker.take());
        }
        if let Some(due) = next.filter(|due| self.timer.as_ref().is_none_or(|(set, _)| due < set)) {
            let (host, address) = (shared.host.clone(), context.address());
            let fire = async move {
                host.sleep_until(due).await;
                address.do_send(BatcherEvent::Timer);
            };
            self.timer = Some((due, shared.host.spawn_guarded(fire)));
        }
    }

    fn launch(&mut self, id: u64, context: &Context<Self>) {
        self.close(id);
        let Some(PendingBatch { mut key, members, .. }) = self.batches.remove(&id) else { return };
        let members =
            members.into_iter().map(|(request, queued)| BatchMember::new(request, queued.rows));
        let mut members = Vec::from_iter(members);
        // The longest call goes first. The batch has its shapes, so it is the example for a proof.
        if key.length.is_some() {
            let length = |member: &BatchMember| member.length(&self.shared);
            members.sort_by_key(|member| Reverse(length(member)));
            key.length = members.first().and_then(length);
        }
        let (shared, compiles_shapes) = (self.shared.clone(), self.shared.target.compiles_shapes());
        let layout = self.layout(&key, &members, compiles_shapes, context);
        self.in_flight += 1;
        let keep_alive = Arc::new(InFlightGuard(context.address()));
        RunningBatch { shared, key, layout, members, compiles_shapes, keep_alive }.launch();
    }

    /// Returns how a batch's results are split, or `None` if its calls must run one by one, as they
    /// do until their proof has finished. A call that can run as it is starts no proof.
    fn layout(
        &mut self,
        key: &BatchKey,
        members: &[BatchMember],
        compiles_shapes: bool,
        context: &Context<Self>,
    ) -> Option<Arc<RowsPerOutput>> {
        let (prover, example) = match (&self.independence, self.proofs.get(key), members) {
            (RowIndependence::Assumed(layout), ..) => return Some(layout.clone()),
            (_, Some(proof), _) => return proof.clone(),
            (RowIndependence::Proof(prover), _, [first, ..])
                if !self.is_proving && !self.shared.runs_as_it_is(members, compiles_shapes) =>
            {
                (prover.clone(), &first.request)
            }
            _ => return None,
        };
        let tensors = example.arguments.iter().filter_map(|argument| argument.tensor().cloned());
        let arguments = Vec::from_iter(tensors.zip(key.has_rows.clone()));
        let (host, address, key) = (&self.shared.system.host, context.address(), key.clone());
        let proof = host.blocking(move || prover(&arguments));
        host.spawn(async move { address.do_send(ProofFinished { key, proof: proof.await }) });
        self.is_proving = true;
        None
    }
}

impl Handler<Enqueue> for BatchActor {
    type Result = ();

    fn handle(
        &mut self,
        Enqueue { request, key, queued, .. }: Enqueue,
        context: &mut Context<Self>,
    ) {
        self.shared.in_mailbox.fetch_sub(1, SeqCst);
        if let Some(None) = self.proofs.get(&key) {
            request.reroute();
            return self.dispatch(context);
        }
        let (max_rows, due) = (self.shared.options.max_rows, self.due(&request));
        let mut open = self.open.get(&key).copied();
        if let Some(full) = open.take_if(|id| self.batches[id].rows + queued.rows > max_rows) {
            self.close(full);
        }
        let id = open.unwrap_or_else(|| {
            self.batches_made += 1;
            self.open.insert(key.clone(), self.batches_made);
            self.batches_made
        });
        let batch = self.batches.entry(id).or_insert_with(|| PendingBatch {
            key,
            members: Vec::new(),
            rows: 0,
            due: Some(due),
            on_cancel: Arc::new(SendOnWake {
                actor: context.address(),
                event: BatcherEvent::CallCancelled { batch: id },
            })
            .into(),
        });
        let call = request.call_handle();
        call.on_cancel(&batch.on_cancel);
        if call.is_cancelled() {
            batch.on_cancel.wake_by_ref();
        }
        (batch.rows, batch.due) = (batch.rows + queued.rows, batch.due.min(Some(due)));
        batch.members.push((request, queued));
        if batch.rows == max_rows {
            self.close(id);
        }
        self.dispatch(context);
        if let Some((request, _)) = self.batches.get_mut(&id).and_then(|it| it.members.last_mut()) {
            request.set_alarm(&self.shared.host);
        }
    }
}

impl Handler<BatcherEvent> for BatchActor {
    type Result = ();

    fn handle(&mut self, event: BatcherEvent, context: &mut Context<Self>) {
        match event {
            BatcherEvent::CapacityFreed => {}
            BatcherEvent::Timer => self.timer = None,
            BatcherEvent::BatchFinished => self.in_flight -= 1,
            BatcherEvent::CallCancelled { batch: id } => {
                let Some(batch) = self.batches.get_mut(&id) else { return };
                batch.members.retain(|(request, _)| !request.call_handle().is_cancelled());
                batch.rows = batch.members.iter().map(|(_, queued)| queued.rows).sum();
                if batch.members.is_empty() {
                    self.close(id);
                    self.batches.remove(&id);
                }
            }
        }
        self.dispatch(context);
    }
}

impl Handler<ProofFinished> for BatchActor {
    type Result = ();

    fn handle(&mut self, ProofFinished { key, proof }: ProofFinished, _: &mut Context<Self>) {
        // The proof is aborted if its example is invalid, which that call's own error says.
        if let Err(error) = &proof
            && error.code() != Code::Aborted
            && !std::mem::replace(&mut self.has_warned, true)
        {
            tracing::warn!(function = self.shared.name, %error, "some calls cannot be batched");
        }
        if self.proofs.len() == MAX_PROOFS {
            self.proofs.clear();
        }
        self.proofs.insert(key, proof.ok().map(Arc::new));
        self.is_proving = false;
    }
}
