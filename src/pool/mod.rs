//! The compute threads: a queue of jobs, and offers through which a running job asks idle threads for
//! help.

mod compute_pool;
mod idle;
mod offers;
mod scheduler;
pub mod wakes;

use std::cell::Cell;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

pub use compute_pool::ComputePool;
pub use offers::{Group, Shareable};
pub use scheduler::Job;
use scheduler::Scheduler;

use crate::error::{Result, catch_panic, error};

thread_local! {
    static IS_RUNTIME_THREAD: Cell<bool> = const { Cell::new(false) };
    static INDEX: Cell<Option<usize>> = const { Cell::new(None) };
}

/// This thread's index in its pool, if it is a compute thread.
pub fn thread_index() -> Option<usize> {
    INDEX.get()
}

pub fn mark_runtime_thread() {
    IS_RUNTIME_THREAD.set(true);
}

/// Whether some runtime owns this thread, which then must never wait for a runtime to stop.
pub fn is_runtime_thread() -> bool {
    IS_RUNTIME_THREAD.get()
}

/// A handle to the compute threads.
pub type Pool = Arc<Scheduler>;

/// Owns the threads. Dropping it runs the jobs already queued, then joins them.
pub struct ComputeThreads {
    pool: Pool,
    handles: Vec<JoinHandle<()>>,
}

impl ComputeThreads {
    /// Each thread first calls `setup` with its index. With no threads, no job ever runs, and no
    /// kernel is split.
    pub fn start(threads: usize, setup: Arc<dyn Fn(usize) + Send + Sync>) -> Result<Self> {
        let mut owner = Self { pool: Arc::new(Scheduler::new(threads)), handles: Vec::new() };
        for index in 0..threads {
            let (pool, setup) = (owner.pool.clone(), setup.clone());
            let builder = thread::Builder::new().name(format!("tc-compute-{index}"));
            let handle = builder.spawn(move || {
                if let Err(error) = catch_panic(|| setup(index)) {
                    tracing::error!(%error, "a compute thread's setup failed");
                }
                INDEX.set(Some(index));
                mark_runtime_thread();
                pool.serve(index);
            });
            let handle = handle.map_err(|cause| {
                owner.pool.forget_threads(threads - index);
                error!(ResourceExhausted, "cannot start a compute thread: {cause}")
            })?;
            owner.handles.push(handle);
        }
        Ok(owner)
    }

    pub fn pool(&self) -> &Pool {
        &self.pool
    }
}

impl Drop for ComputeThreads {
    fn drop(&mut self) {
        self.handles.iter().for_each(|_| self.pool.stop_one());
        // A callback may drop the pool on one of its own threads, which cannot join itself.
        if self.handles.iter().any(|handle| handle.thread().id() == thread::current().id()) {
            return;
        }
        for handle in self.handles.drain(..) {
            // Jobs run under `catch_panic`, so the threads do not panic.
            let _ = handle.join();
        }
        // A job that is still queued holds the pool, which would be a reference cycle.
        self.pool.clear();
    }
}
