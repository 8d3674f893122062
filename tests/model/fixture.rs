//! A pool with its threads, and work for it. This is compiled for the real pool and for a faulty one.

use std::sync::Arc;

use shuttle::sync::{Barrier, mpsc};
use shuttle::thread;

use super::offers::{Group, Shareable};
use super::scheduler::Scheduler;
use crate::sync::atomic::{AtomicUsize, Ordering::SeqCst};

/// Runs `test` beside a pool's threads, and then stops those.
pub fn with_pool(threads: usize, test: impl FnOnce(&Arc<Scheduler>)) {
    let pool = Arc::new(Scheduler::new(threads));
    let serve = |index| {
        let pool = pool.clone();
        thread::spawn(move || pool.serve(index))
    };
    let handles = Vec::from_iter((0..threads).map(serve));
    test(&pool);
    handles.iter().for_each(|_| pool.stop_one());
    handles.into_iter().for_each(|handle| handle.join().unwrap());
}

pub fn until_all_sleep(pool: &Scheduler) {
    while pool.sleeping() < pool.threads() {
        thread::yield_now();
    }
}

/// A kernel each of whose chunks waits for the others, or else waits for nothing.
struct Chunks {
    left: AtomicUsize,
    all: Option<Barrier>,
    group: Option<Group>,
}

pub fn chunks(count: usize, meet: bool, group: Option<Group>) -> Arc<dyn Shareable> {
    Arc::new(Chunks {
        left: AtomicUsize::new(count),
        all: meet.then(|| Barrier::new(count)),
        group,
    })
}

impl Shareable for Chunks {
    fn help(&self) {
        while self.left.fetch_update(SeqCst, SeqCst, |left| left.checked_sub(1)).is_ok() {
            self.all.iter().for_each(|all| _ = all.wait());
        }
    }

    fn group(&self) -> Option<Group> {
        self.group
    }
}

/// Runs a job, and waits for its end.
pub fn in_job(pool: &Arc<Scheduler>, job: impl FnOnce(&Scheduler) + Send + 'static) {
    let ((ended, end), own) = (mpsc::channel(), pool.clone());
    pool.spawn(Box::new(move || {
        job(&own);
        ended.send(()).unwrap();
    }));
    end.recv().unwrap();
}

pub fn split_on_a_parked_pool() {
    with_pool(5, |pool| {
        until_all_sleep(pool);
        in_job(pool, |pool| pool.share(&chunks(5, true, None), 4));
    })
}
