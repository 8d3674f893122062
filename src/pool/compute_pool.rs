//! The compute threads, as users hold them.

use std::fmt;
use std::sync::Arc;

use super::{ComputeThreads, Pool};
use crate::error::{Result, ensure};

/// Threads that run kernels. Give clones of one to several runtimes with
/// [`RuntimeBuilder::compute_pool`](crate::RuntimeBuilder::compute_pool), and they share the cores
/// instead of competing for them. The threads end when the last clone and runtime have gone.
#[derive(Clone)]
pub struct ComputePool(Arc<ComputeThreads>);

impl ComputePool {
    pub(crate) const MAX_THREADS: usize = 1024;

    /// Starts from 1 to 1,024 threads.
    pub fn new(threads: usize) -> Result<Self> {
        Self::with_setup(threads, |_| {})
    }

    /// Starts threads that each first call `setup` with their index, as to pin them to cores.
    pub fn with_setup(
        threads: usize,
        setup: impl Fn(usize) + Send + Sync + 'static,
    ) -> Result<Self> {
        let most = Self::MAX_THREADS;
        ensure!((1..=most).contains(&threads), "threads must be from 1 to {most}, not {threads}");
        Ok(Self(Arc::new(ComputeThreads::start(threads, Arc::new(setup))?)))
    }

    /// A pool for a simulation, which runs every job itself.
    #[cfg(feature = "testkit")]
    pub(crate) fn without_threads() -> Result<Self> {
        Ok(Self(Arc::new(ComputeThreads::start(0, Arc::new(|_| {}))?)))
    }

    /// The number of threads.
    pub fn threads(&self) -> usize {
        self.pool().threads()
    }

    pub(crate) fn pool(&self) -> &Pool {
        self.0.pool()
    }
}

impl fmt::Debug for ComputePool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ComputePool").field("threads", &self.threads()).finish()
    }
}
