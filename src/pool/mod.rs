//! The compute threads: a queue of jobs, and a list of shared work through which a running job asks
//! idle threads for help.

mod compute_pool;

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

pub use compute_pool::ComputePool;
use crossbeam_channel::{Receiver, Sender};
use parking_lot::Mutex;
use smallvec::SmallVec;

use crate::error::{Result, catch_panic, error};

/// How long an idle thread stays awake while another runs a job, whose next kernel may want help.
const SPIN_WITHIN_JOB: Duration = Duration::from_micros(500);
/// How long an idle thread stays awake with no job anywhere: enough for a caller to send its next
/// call.
const SPIN_BETWEEN_JOBS: Duration = Duration::from_micros(100);
/// This is longer than the small ops between two kernels usually take.
const SPIN_WITHOUT_YIELDING: Duration = Duration::from_micros(15);

thread_local! {
    static IS_RUNTIME_THREAD: Cell<bool> = const { Cell::new(false) };
    static INDEX: Cell<usize> = const { Cell::new(0) };
}

/// This thread's index in its pool, or 0 if it is in none.
pub fn thread_index() -> usize {
    INDEX.get()
}

/// Spins while waiting for another thread. A yield takes longer than most such waits, so the spin
/// begins without yielding. It soon starts to yield, which keeps it harmless when threads outnumber
/// cores.
#[derive(Default)]
pub struct Backoff(Option<Instant>);

impl Backoff {
    /// Lets a moment pass, and returns how long the wait has lasted.
    pub fn wait(&mut self) -> Duration {
        let waited = self.0.get_or_insert_with(Instant::now).elapsed();
        if waited < SPIN_WITHOUT_YIELDING {
            std::hint::spin_loop();
        } else {
            thread::yield_now();
        }
        waited
    }
}

pub fn mark_runtime_thread() {
    IS_RUNTIME_THREAD.set(true);
}

/// Whether some runtime owns this thread, which then must never wait for a runtime to stop.
pub fn is_runtime_thread() -> bool {
    IS_RUNTIME_THREAD.get()
}

/// Work in chunks that any thread may take.
pub trait Shareable: Send + Sync {
    /// Takes chunks until none is left. Must not panic.
    fn help(&self);
}

enum PoolMessage {
    Job(Box<dyn FnOnce() + Send>),
    /// Wakes a thread to help with the shared work.
    Help,
    Stop,
}

/// A handle to the compute threads.
#[derive(Clone)]
pub struct Pool(Arc<PoolInner>);

struct PoolInner {
    threads: usize,
    sender: Sender<PoolMessage>,
    receiver: Receiver<PoolMessage>,
    shared_work: SharedWork,
    /// The number of threads that are blocked on the queue.
    sleeping: AtomicUsize,
    /// The number of [`PoolMessage::Help`]s in the queue.
    help_requests: AtomicUsize,
    queued: AtomicUsize,
    running: AtomicUsize,
}

/// The work that running jobs want help with. It has one cache line to itself, since each line that
/// passes between cores can take as long as a small op.
#[derive(Default)]
#[repr(align(64))]
struct SharedWork {
    items: Mutex<SharedItems>,
    /// Counts additions, so that a spinning thread need not take the lock to notice one.
    version: AtomicUsize,
}

type SharedItems = SmallVec<[Arc<dyn Shareable>; 2]>;

/// Owns the threads. Dropping it runs the jobs already queued, then joins them.
pub struct ComputeThreads {
    pool: Pool,
    handles: Vec<JoinHandle<()>>,
}

impl ComputeThreads {
    /// Each thread first calls `setup` with its index. With no threads, no job ever runs, and no
    /// kernel is split.
    pub fn start(threads: usize, setup: Arc<dyn Fn(usize) + Send + Sync>) -> Result<Self> {
        let (sender, receiver) = crossbeam_channel::unbounded();
        let pool = Pool(Arc::new(PoolInner {
            threads: threads.max(1),
            sender,
            receiver,
            shared_work: SharedWork::default(),
            sleeping: AtomicUsize::new(0),
            help_requests: AtomicUsize::new(0),
            queued: AtomicUsize::new(0),
            running: AtomicUsize::new(0),
        }));
        let mut owner = Self { pool, handles: Vec::new() };
        for index in 0..threads {
            let (shared, setup) = (owner.pool.0.clone(), setup.clone());
            let builder = thread::Builder::new().name(format!("tc-compute-{index}"));
            let handle = builder.spawn(move || {
                if let Err(error) = catch_panic(|| setup(index)) {
                    tracing::error!(%error, "a compute thread's setup failed");
                }
                INDEX.set(index);
                shared.serve();
            });
            owner.handles.push(handle.map_err(|cause| {
                error!(ResourceExhausted, "cannot start a compute thread: {cause}")
            })?);
        }
        Ok(owner)
    }

    pub fn pool(&self) -> &Pool {
        &self.pool
    }
}

impl Drop for ComputeThreads {
    fn drop(&mut self) {
        self.handles.iter().for_each(|_| self.pool.0.send(PoolMessage::Stop));
        // A callback may drop the pool on one of its own threads, which cannot join itself.
        if self.handles.iter().any(|handle| handle.thread().id() == thread::current().id()) {
            return;
        }
        for handle in self.handles.drain(..) {
            // Jobs run under `catch_panic`, so the threads do not panic.
            let _ = handle.join();
        }
        // A job that was queued behind the `Stop`s holds the pool, which would be a reference
        // cycle.
        self.pool.0.receiver.try_iter().for_each(drop);
    }
}

impl Pool {
    pub fn threads(&self) -> usize {
        self.0.threads
    }

    /// Queues a job. Jobs start in the order they were queued.
    pub fn spawn(&self, job: impl FnOnce() + Send + 'static) {
        self.0.queued.fetch_add(1, SeqCst);
        self.0.send(PoolMessage::Job(Box::new(job)));
    }

    /// Whether some job is waiting for a thread.
    pub fn has_backlog(&self) -> bool {
        self.0.queued.load(SeqCst) > 0
    }

    /// Lets up to `helpers` idle threads join in `work` while `own_part` runs on this one.
    pub fn share(&self, work: Arc<dyn Shareable>, helpers: usize, own_part: impl FnOnce()) {
        let shared = &*self.0;
        let copy = work.clone();
        shared.shared_work.items.lock().push(copy);
        shared.shared_work.version.fetch_add(1, SeqCst);
        let unwoken =
            shared.sleeping.load(SeqCst).saturating_sub(shared.help_requests.load(SeqCst));
        for _ in 0..helpers.min(unwoken) {
            shared.help_requests.fetch_add(1, SeqCst);
            shared.send(PoolMessage::Help);
        }
        own_part();
        shared.shared_work.items.lock().retain(|items| !Arc::ptr_eq(items, &work));
    }
}

impl PoolInner {
    fn send(&self, work: PoolMessage) {
        // This cannot fail: `self` holds a receiver.
        let _ = self.sender.send(work);
    }

    fn serve(&self) {
        mark_runtime_thread();
        let mut seen = 0;
        loop {
            match self.spin(&mut seen).unwrap_or_else(|| self.sleep()) {
                PoolMessage::Job(job) => {
                    self.queued.fetch_sub(1, SeqCst);
                    self.running.fetch_add(1, SeqCst);
                    // The job has dropped its callback while unwinding, which reports the failure.
                    let _ = catch_panic(job);
                    self.running.fetch_sub(1, SeqCst);
                }
                PoolMessage::Help => drop(self.help_requests.fetch_sub(1, SeqCst)),
                PoolMessage::Stop => return,
            }
        }
    }

    /// Helps with shared work until something is queued, or until nothing has come for a while.
    fn spin(&self, seen: &mut usize) -> Option<PoolMessage> {
        let mut backoff = Backoff::default();
        loop {
            if let Ok(work) = self.receiver.try_recv() {
                return Some(work);
            }
            let version = self.shared_work.version.load(SeqCst);
            if version != *seen {
                *seen = version;
                let items = SharedItems::clone(&self.shared_work.items.lock());
                items.iter().for_each(|work| work.help());
                backoff = Backoff::default();
                continue;
            }
            let busy = self.running.load(SeqCst) > 0;
            if backoff.wait() > if busy { SPIN_WITHIN_JOB } else { SPIN_BETWEEN_JOBS } {
                return None;
            }
        }
    }

    /// Work that is shared while a thread falls asleep misses one helper, which costs time but
    /// never progress.
    fn sleep(&self) -> PoolMessage {
        self.sleeping.fetch_add(1, SeqCst);
        let work = self.receiver.recv().unwrap_or(PoolMessage::Stop);
        self.sleeping.fetch_sub(1, SeqCst);
        work
    }
}
