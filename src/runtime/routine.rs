//! Sends each call of a graph to one of its replicas, and keeps those in step with the devices.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use arc_swap::ArcSwap;
use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::replicas::{Compiler, Replica, Replicas};
use crate::actors::{Bell, Destination, Fleet, Forecast, Plan, Request, Router, shut_down};
use crate::error::Result;
use crate::graph::Graph;
use crate::place::Placement;

/// How often a call that waits for a replica to be compiled looks whether a stalled one answers again.
const STALL_POLL: Duration = Duration::from_millis(2);

/// A review of the replicas, for any number of waiters.
type SharedReview = Shared<BoxFuture<'static, Result<()>>>;

pub struct Routine {
    compiler: Arc<Compiler>,
    replicas: ArcSwap<Replicas>,
    /// The replica that took the last call, and the next to be compared with it.
    favourite: AtomicUsize,
    rival: AtomicUsize,
    /// It grows to this many replicas even if they are idle.
    least: AtomicUsize,
    /// All the calls that need a review share one, and it outlives their deadlines, or calls with
    /// short ones would never see it finish.
    review: Mutex<Option<SharedReview>>,
    is_reviewing: AtomicBool,
    forecast: Arc<Forecast>,
}

impl Routine {
    /// `graph` is the one that the compiler was made for.
    pub async fn new(compiler: Compiler, graph: Graph) -> Result<Arc<Self>> {
        let compiler = Arc::new(compiler);
        let (replicas, outcome) = compiler.review(&Replicas::default(), false, Some(graph)).await;
        outcome?;
        let (favourite, rival, least, review, is_reviewing, forecast) = Default::default();
        let replicas = ArcSwap::from_pointee(replicas);
        Ok(Arc::new(Self {
            compiler,
            replicas,
            favourite,
            rival,
            least,
            review,
            is_reviewing,
            forecast,
        }))
    }

    pub fn compiler(&self) -> &Arc<Compiler> {
        &self.compiler
    }

    pub fn fleet(&self) -> &Fleet {
        self.compiler.fleet()
    }

    /// The first replica's, once every change of devices so far has been taken into account.
    pub async fn placement(self: &Arc<Self>) -> Result<Placement> {
        let epoch = self.fleet().epoch();
        loop {
            let replicas = self.replicas.load_full();
            let first = replicas.usable().next();
            match first.filter(|_| replicas.epoch >= epoch) {
                Some(replica) => return Ok(replica.plan.placement.clone()),
                None => self.reviewed().await?,
            }
        }
    }

    /// Compiles it for more devices, if it is spread, until it has this many replicas.
    pub async fn grow_to(self: &Arc<Self>, count: usize) {
        for _ in self.replicas()..count {
            if !self.replicas.load().can_grow || self.review(true).0.await.is_err() {
                return;
            }
        }
    }

    /// Grows to this many replicas now, and back to it whenever a call finds fewer.
    pub async fn keep_replicas(self: &Arc<Self>, count: usize) {
        self.least.store(count, Relaxed);
        self.grow_to(count).await;
    }

    pub fn has_usable_replica(&self) -> bool {
        self.replicas.load().usable().next().is_some()
    }

    /// Also true if there is no replica, since only a call finds one or learns why it cannot.
    fn any_plan(&self, test: impl Fn(&Plan) -> bool) -> bool {
        let replicas = self.replicas.load();
        let mut usable = replicas.usable().map(|replica| &*replica.plan).peekable();
        let any_answers = replicas.usable().any(|replica| !replica.plan.is_stalled());
        usable.peek().is_none()
            || usable.any(|plan| !(any_answers && plan.is_stalled()) && test(plan))
    }

    /// The less busy of two replicas, or else the one that has been late less, with its load. That
    /// costs the same however many there are. One that is stalled is the last resort.
    fn choose<'a>(
        &self,
        replicas: &'a [Replica],
        request: &Request,
    ) -> Option<(&'a Replica, usize)> {
        let loaded = |index: usize| Some((index, replicas.get(index)?.plan.load()?));
        let answering = |index: usize| loaded(index).filter(|_| !replicas[index].plan.is_stalled());
        let (index, load) = if replicas.len() > 1 {
            let held_on =
                request.arguments.iter().find_map(|argument| Some(argument.handle()?.device()));
            let nearest = held_on
                .and_then(|device| replicas.iter().position(|replica| replica.target == device));
            let first = nearest.unwrap_or_else(|| self.favourite.load(Relaxed));
            let step = 1 + self.rival.fetch_add(1, Relaxed) % (replicas.len() - 1);
            let pair = [first, (first + step) % replicas.len()];
            // To leave a handle's device would cost a copy, for as long as that device stayed idle.
            let misses =
                |index: usize| nearest.map_or_else(|| replicas[index].plan.misses(), |_| 0);
            let burden = |&(index, load): &(usize, usize)| (load, misses(index));
            let better = pair.into_iter().filter_map(answering).min_by_key(burden);
            let chosen = better
                .or_else(|| (0..replicas.len()).filter_map(answering).min_by_key(burden))
                .or_else(|| (0..replicas.len()).filter_map(loaded).min_by_key(burden))?;
            self.favourite.store(chosen.0, Relaxed);
            chosen
        } else {
            loaded(0)?
        };
        Some((&replicas[index], load))
    }

    /// Whether every replica is stalled, and a review may find another.
    fn needs_relief(&self, replicas: &Replicas) -> bool {
        let mut usable = replicas.usable().peekable();
        (replicas.can_grow || replicas.epoch < self.fleet().epoch())
            && usable.peek().is_some()
            && usable.all(|replica| replica.plan.is_stalled())
    }

    /// Hands the request back if no replica can take it, or if it had better wait for a new one.
    fn submit(self: &Arc<Self>, request: Request) -> Option<Request> {
        let replicas = self.replicas.load();
        let Some((replica, load)) = self.choose(&replicas.list, &request) else {
            return Some(request);
        };
        if replica.plan.is_stalled() && self.needs_relief(&replicas) {
            return Some(request);
        }
        // Calls go on as they were while a better placement, or one more, is compiled.
        let is_short =
            load > 0 || replica.plan.misses() > 0 || replicas.list.len() < self.least.load(Relaxed);
        let is_due = (is_short && replicas.can_grow) || replicas.epoch < self.fleet().epoch();
        if is_due && !self.is_reviewing.load(Relaxed) {
            drop(self.review(is_short));
        }
        replica.plan.submit(request);
        None
    }

    async fn submit_when_ready(self: Arc<Self>, mut request: Request) {
        loop {
            let outcome = match self.needs_relief(&self.replicas.load()) {
                true => {
                    self.relieved().await;
                    Ok(())
                }
                false if self.has_usable_replica() => Ok(()),
                false => self.reviewed().await,
            };
            let Some(refused) = self.submit(request) else { return };
            match outcome {
                Ok(()) => request = refused,
                Err(error) => return refused.fail(error),
            }
        }
    }

    /// Waits until another replica has been looked for, or a stalled one answers again.
    async fn relieved(self: &Arc<Self>) {
        let (review, _) = self.review(true);
        loop {
            self.fleet().host.sleep(STALL_POLL).await;
            if review.clone().now_or_never().is_some() || !self.needs_relief(&self.replicas.load())
            {
                return;
            }
        }
    }

    async fn reviewed(self: &Arc<Self>) -> Result<()> {
        let (review, is_new) = self.review(false);
        match review.await {
            // One that began earlier may have missed a device that has joined since.
            Err(_) if !is_new => self.review(false).0.await,
            outcome => outcome,
        }
    }

    /// The review in progress, or else a new one.
    fn review(self: &Arc<Self>, is_busy: bool) -> (SharedReview, bool) {
        let mut latest = self.review.lock();
        if let Some(review) = latest.clone().filter(|_| self.is_reviewing.load(Relaxed)) {
            return (review, false);
        }
        self.is_reviewing.store(true, Relaxed);
        let routine = self.clone();
        let (sender, outcome) = oneshot::channel();
        self.fleet().host.spawn(async move {
            let current = routine.replicas.load_full();
            let (replicas, outcome) = routine.compiler.review(&current, is_busy, None).await;
            routine.replicas.store(Arc::new(replicas));
            routine.is_reviewing.store(false, Relaxed);
            drop(sender.send(outcome));
        });
        let review = outcome.map(|outcome| outcome.map_err(|_| shut_down())?).boxed().shared();
        (latest.insert(review).clone(), true)
    }
}

impl Router for Routine {
    fn route(self: Arc<Self>, request: Request) {
        if let Some(request) = self.submit(request) {
            self.fleet().defer(request, |request| self.clone().submit_when_ready(request));
        }
    }

    fn forecast(&self) -> &Arc<Forecast> {
        &self.forecast
    }

    fn has_room(&self, bell: &Bell) -> bool {
        self.any_plan(|plan| plan.has_room(bell))
    }

    fn avoids_a_plan(&self) -> bool {
        let replicas = self.replicas.load();
        replicas.usable().any(|replica| replica.plan.is_stalled())
            && (replicas.can_grow || replicas.usable().any(|replica| !replica.plan.is_stalled()))
    }
}

impl Destination for Routine {
    fn is_idle(&self, bell: &Bell) -> bool {
        self.any_plan(|plan| plan.is_idle(bell))
    }

    fn replicas(&self) -> usize {
        self.replicas.load().list.len()
    }
}
