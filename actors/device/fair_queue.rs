//! Shares a device's turns on the compute threads between models, by the time that each has had.
//!
//! The threads' own queue is first come, first served. So that queue holds only tokens, and a token
//! that comes up runs a job of the model that has had the least time.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use uuid::Uuid;

use crate::error::catch_panic;
use crate::pool::{Job, Pool};

#[derive(Default)]
pub struct FairQueue(Mutex<Vec<ModelJobs>>);

struct ModelJobs {
    model: Uuid,
    jobs: VecDeque<Job>,
    running: usize,
    served: Duration,
}

/// Stands for one job in the threads' queue. If the threads stop and drop a token, one job is
/// dropped too.
struct JobToken(Option<Arc<FairQueue>>);

impl FairQueue {
    pub fn spawn(self: &Arc<Self>, pool: &Pool, model: Uuid, job: Job) {
        let mut models = self.0.lock();
        match models.iter_mut().find(|entry| entry.model == model) {
            Some(entry) => entry.jobs.push_back(job),
            None => {
                // A newcomer goes first, but gets no credit for the time that it was away.
                let served = models.iter().map(|entry| entry.served).min().unwrap_or_default();
                models.insert(0, ModelJobs { model, jobs: [job].into(), running: 0, served });
            }
        }
        drop(models);
        let token = JobToken(Some(self.clone()));
        pool.spawn(Box::new(move || token.redeem()));
    }

    fn with_next(&self, handle: impl FnOnce(Job)) {
        let mut models = self.0.lock();
        let waiting = models.iter_mut().filter(|entry| !entry.jobs.is_empty());
        let Some(entry) = waiting.min_by_key(|entry| entry.served) else { return };
        let (model, job, start) = (entry.model, entry.jobs.pop_front(), Instant::now());
        entry.running += 1;
        drop(models);
        // A job drops its callback while unwinding, which reports the failure.
        let _ = catch_panic(|| job.map(handle));
        self.0.lock().retain_mut(|entry| {
            if entry.model == model {
                (entry.running, entry.served) = (entry.running - 1, entry.served + start.elapsed());
            }
            entry.running > 0 || !entry.jobs.is_empty()
        });
    }
}

impl JobToken {
    fn redeem(mut self) {
        self.0.take().inspect(|queue| queue.with_next(|job| job()));
    }
}

impl Drop for JobToken {
    fn drop(&mut self) {
        self.0.take().inspect(|queue| queue.with_next(drop));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pool::ComputePool;

    #[test]
    fn a_newcomer_overtakes_another_models_backlog() {
        let (threads, queue) = (ComputePool::new(1).unwrap(), Arc::new(FairQueue::default()));
        let (release, held) = crossbeam_channel::bounded::<()>(0);
        threads.pool().spawn(Box::new(move || held.recv().unwrap_or_default()));
        let (sender, order) = crossbeam_channel::unbounded();
        for (model, job) in [(1, 1), (1, 2), (1, 3), (2, 4)] {
            let sender = sender.clone();
            let job = Box::new(move || sender.send(job).unwrap());
            queue.spawn(threads.pool(), Uuid::from_u128(model), job);
        }
        drop((release, sender));
        assert_eq!(Vec::from_iter(order), [4, 1, 2, 3]);
    }
}
