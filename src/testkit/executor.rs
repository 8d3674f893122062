//! Runs every task of a simulation on one thread, in an order that the seed decides.
//!
//! The executor is itself the main future of a tokio runtime with a paused clock, so that the code
//! under test can use tokio's tasks and timers. Time moves only when neither has anything to run.

use std::collections::{BTreeMap, BTreeSet};
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use fastrand::Rng;
use futures::future::LocalBoxFuture;
use parking_lot::Mutex;

use super::clock::Clock;
use crate::actors::simulator::LocalTask;

/// The most polls before tokio's own tasks get to run.
const POLLS_PER_YIELD: usize = 32;
/// With this many polls at one moment, some task is spinning and time would never move.
const MAX_POLLS_AT_ONCE: u64 = 50_000_000;

/// The side of the executor that tasks and wakers reach.
#[derive(Default)]
pub struct TaskQueue(Mutex<TaskQueueState>);

#[derive(Default)]
struct TaskQueueState {
    /// The new tasks, each with the incarnation that owns it.
    spawned: Vec<(Option<u64>, LocalTask)>,
    woken: Vec<u64>,
    frozen: BTreeSet<u64>,
    /// Tasks that were woken while their owner was frozen.
    stalled: Vec<u64>,
    live: usize,
    executor: Option<Waker>,
    tokio_idle: TokioIdle,
    is_over: bool,
}

/// Whether tokio has run out of tasks.
#[derive(Default, PartialEq)]
enum TokioIdle {
    #[default]
    Unknown,
    Asked,
    Yes,
}

impl TaskQueue {
    fn change(&self, change: impl FnOnce(&mut TaskQueueState)) {
        let mut state = self.0.lock();
        change(&mut state);
        state.executor.take().into_iter().for_each(Waker::wake);
    }

    pub fn spawn(&self, owner: Option<u64>, task: LocalTask) {
        if !self.0.lock().is_over {
            self.change(|state| {
                state.live += 1;
                state.spawned.push((owner, task));
            });
        }
    }

    pub fn freeze(&self, incarnation: u64) {
        self.0.lock().frozen.insert(incarnation);
    }

    pub fn thaw(&self, should_thaw: impl Fn(u64) -> bool) {
        self.change(|state| {
            state.frozen.retain(|&incarnation| !should_thaw(incarnation));
            state.woken.append(&mut state.stalled);
        });
    }

    /// The tasks that have not ended.
    pub fn live(&self) -> usize {
        self.0.lock().live
    }

    /// tokio calls this when it has nothing to run.
    pub fn on_tokio_idle(&self) {
        if self.0.lock().tokio_idle == TokioIdle::Asked {
            self.change(|state| state.tokio_idle = TokioIdle::Yes);
        }
    }
}

struct TaskWaker {
    queue: Arc<TaskQueue>,
    task: u64,
}

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        self.queue.change(|state| state.woken.push(self.task));
    }
}

struct TaskEntry<'a> {
    future: LocalBoxFuture<'a, ()>,
    waker: Waker,
    owner: Option<u64>,
    is_ready: bool,
}

pub struct Executor<'a> {
    task_queue: Arc<TaskQueue>,
    clock: Arc<Clock>,
    rng: Rng,
    tasks: BTreeMap<u64, TaskEntry<'a>>,
    ready: Vec<u64>,
    made: u64,
    /// The polls since the last check that time moves.
    polls_since_check: u64,
    last_check: Duration,
}

impl<'a> Executor<'a> {
    pub fn new(task_queue: Arc<TaskQueue>, clock: Arc<Clock>, rng: Rng) -> Self {
        let (tasks, ready, made, polls_since_check, last_check) = Default::default();
        Self { task_queue, clock, rng, tasks, ready, made, polls_since_check, last_check }
    }

    /// Adds a task that may borrow.
    pub fn spawn(&mut self, future: LocalBoxFuture<'a, ()>) {
        self.task_queue.0.lock().live += 1;
        self.insert(None, future);
    }

    fn insert(&mut self, owner: Option<u64>, future: LocalBoxFuture<'a, ()>) {
        self.made += 1;
        let waker =
            Waker::from(Arc::new(TaskWaker { queue: self.task_queue.clone(), task: self.made }));
        self.tasks.insert(self.made, TaskEntry { future, waker, owner, is_ready: true });
        self.ready.push(self.made);
    }

    /// Runs until `is_done`, which is asked after each poll. Returns `false` if nothing is left to
    /// run before `limit`.
    pub async fn run(&mut self, limit: Duration, is_done: impl Fn() -> bool) -> bool {
        let mut coarse_wait = pin!(tokio::time::sleep(Duration::ZERO));
        poll_fn(|context| {
            for _ in 0..POLLS_PER_YIELD {
                if is_done() {
                    return Poll::Ready(true);
                }
                if !self.poll_one() {
                    return self.pass_time(context, coarse_wait.as_mut(), limit);
                }
            }
            context.waker().wake_by_ref();
            Poll::Pending
        })
        .await
    }

    /// Returns whether any task was ready.
    fn poll_one(&mut self) -> bool {
        let (spawned, mut woken) = {
            let mut state = self.task_queue.0.lock();
            (std::mem::take(&mut state.spawned), std::mem::take(&mut state.woken))
        };
        spawned.into_iter().for_each(|(owner, task)| self.insert(owner, task()));
        // The order in which a channel wakes its waiters must not matter.
        woken.sort_unstable();
        for id in woken {
            let was_ready = self
                .tasks
                .get_mut(&id)
                .is_none_or(|task| std::mem::replace(&mut task.is_ready, true));
            self.ready.extend((!was_ready).then_some(id));
        }
        if self.ready.is_empty() {
            return false;
        }
        let id = self.ready.swap_remove(self.rng.u64(..self.ready.len() as u64) as usize);
        let task = self.tasks.get_mut(&id).expect("a task is ready at most once");
        task.is_ready = false;
        let mut state = self.task_queue.0.lock();
        state.tokio_idle = TokioIdle::Unknown;
        if task.owner.is_some_and(|owner| state.frozen.contains(&owner)) {
            state.stalled.push(id);
            return true;
        }
        drop(state);
        if task.future.as_mut().poll(&mut Context::from_waker(&task.waker)).is_ready() {
            self.tasks.remove(&id);
            self.task_queue.0.lock().live -= 1;
        }
        self.watch_for_spinning();
        true
    }

    fn watch_for_spinning(&mut self) {
        self.polls_since_check += 1;
        if self.polls_since_check == MAX_POLLS_AT_ONCE {
            let now = self.clock.elapsed();
            assert!(
                now > self.last_check,
                "a task is spinning at {now:?}, so time cannot move; have it sleep or wait"
            );
            (self.polls_since_check, self.last_check) = (0, now);
        }
    }

    fn pass_time(
        &mut self,
        context: &mut Context,
        mut coarse_wait: Pin<&mut tokio::time::Sleep>,
        limit: Duration,
    ) -> Poll<bool> {
        self.task_queue.0.lock().executor = Some(context.waker().clone());
        let next = self.clock.next(context.waker()).filter(|&next| next <= limit);
        // tokio's own timers up to the millisecond of ours come first.
        let millisecond =
            self.clock.at(Duration::from_millis(next.unwrap_or(limit).as_millis() as u64)).into();
        if tokio::time::Instant::now() < millisecond {
            self.task_queue.0.lock().tokio_idle = TokioIdle::Unknown;
            coarse_wait.as_mut().reset(millisecond);
            if coarse_wait.poll(context).is_pending() {
                return Poll::Pending;
            }
        }
        if std::mem::replace(&mut self.task_queue.0.lock().tokio_idle, TokioIdle::Asked)
            != TokioIdle::Yes
        {
            return Poll::Pending;
        }
        let Some(next) = next else { return Poll::Ready(false) };
        self.clock.advance(next);
        context.waker().wake_by_ref();
        Poll::Pending
    }
}

impl Drop for Executor<'_> {
    /// Tasks refer to the queue, so the queue must not keep any.
    fn drop(&mut self) {
        let mut state = self.task_queue.0.lock();
        state.is_over = true;
        let _unstarted = std::mem::take(&mut state.spawned);
        drop(state);
    }
}
