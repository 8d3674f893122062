//! Shares a device's turns on the compute threads between models, by the time that each has had.
//!
//! The threads' own queue is first come, first served. So it holds only tokens, and a token that
//! comes up runs whichever job is most deserving then.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use uuid::Uuid;

use crate::error::catch_panic;
use crate::pool::Pool;

type Job = Box<dyn FnOnce() + Send>;

#[derive(Default)]
pub struct FairQueue(Mutex<Vec<Lane>>);

struct Lane {
    model: Uuid,
    jobs: VecDeque<Job>,
    running: usize,
    served: Duration,
}

/// If it is dropped unused, as the threads stop, so is one job.
struct Token(Option<Arc<FairQueue>>);

impl FairQueue {
    pub fn spawn(self: &Arc<Self>, pool: &Pool, model: Uuid, job: Job) {
        let mut lanes = self.0.lock();
        match lanes.iter_mut().find(|lane| lane.model == model) {
            Some(lane) => lane.jobs.push_back(job),
            None => {
                // A newcomer goes first, but gets no credit for the time that it was away.
                let served = lanes.iter().map(|lane| lane.served).min().unwrap_or_default();
                lanes.insert(0, Lane { model, jobs: [job].into(), running: 0, served });
            }
        }
        drop(lanes);
        let token = Token(Some(self.clone()));
        pool.spawn(move || token.redeem());
    }

    fn with_next(&self, handle: impl FnOnce(Job)) {
        let mut lanes = self.0.lock();
        let waiting = lanes.iter_mut().filter(|lane| !lane.jobs.is_empty());
        let Some(lane) = waiting.min_by_key(|lane| lane.served) else { return };
        let (model, job, start) = (lane.model, lane.jobs.pop_front(), Instant::now());
        lane.running += 1;
        drop(lanes);
        // A job drops its callback while unwinding, which reports the failure.
        let _ = catch_panic(|| job.map(handle));
        self.0.lock().retain_mut(|lane| {
            if lane.model == model {
                (lane.running, lane.served) = (lane.running - 1, lane.served + start.elapsed());
            }
            lane.running > 0 || !lane.jobs.is_empty()
        });
    }
}

impl Token {
    fn redeem(mut self) {
        self.0.take().inspect(|queue| queue.with_next(|job| job()));
    }
}

impl Drop for Token {
    fn drop(&mut self) {
        self.0.take().inspect(|queue| queue.with_next(drop));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pool::ComputePool;

    #[test]
    fn a_newcomer_countedes_another_models_backlog() {
        let (threads, queue) = (ComputePool::new(1).unwrap(), Arc::new(FairQueue::default()));
        let (release, held) = crossbeam_channel::bounded::<()>(0);
        threads.pool().spawn(move || held.recv().unwrap_or_default());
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
