//! What a compute thread does next: a queued job, a seat in another thread's work, or nothing.

use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender};

use super::idle::IdleThreads;
use super::offers::{Group, Offers, Shareable};
use super::wakes;
use crate::error::catch_panic;
use crate::sync::Backoff;
use crate::sync::atomic::{AtomicUsize, Ordering::SeqCst};

/// How long an idle thread stays awake while another runs a job, whose next kernel may want help.
const SPIN_WITHIN_JOB: Duration = Duration::from_micros(500);
/// How long an idle thread stays awake with no job anywhere: enough for a caller to send its next
/// call.
const SPIN_BETWEEN_JOBS: Duration = Duration::from_micros(100);
/// How long a thread leaves a seat to those of lower index. The same few threads then help with each
/// small kernel, and the others fall asleep.
const DEFERENCE: Duration = Duration::from_micros(3);

pub type Job = Box<dyn FnOnce() + Send>;

enum Work {
    /// A job that never blocks, and ends within about a millisecond.
    Brief(Job),
    Long(Job),
    Seat(Arc<dyn Shareable>),
    Stop,
}

pub struct Scheduler {
    threads: usize,
    sender: Sender<Work>,
    receiver: Receiver<Work>,
    jobs: JobCounts,
    board: Board,
}

/// The jobs that are queued or running.
#[derive(Default)]
#[repr(align(64))]
struct JobCounts {
    all: AtomicUsize,
    long: AtomicUsize,
}

/// All that a split kernel touches begins on one cache line, since each line that passes between
/// cores can take as long as a small op.
#[repr(C, align(64))]
struct Board {
    offers: Offers,
    idle: IdleThreads,
}

impl Scheduler {
    /// Each of the threads must call [`serve`](Self::serve).
    pub fn new(threads: usize) -> Self {
        let (sender, receiver) = crossbeam_channel::unbounded();
        let board = Board { offers: Offers::default(), idle: IdleThreads::new(threads) };
        Self { threads, sender, receiver, jobs: JobCounts::default(), board }
    }

    pub fn threads(&self) -> usize {
        self.threads.max(1)
    }

    #[cfg(test)]
    pub fn sleeping(&self) -> usize {
        self.board.idle.sleeping()
    }

    /// Queues a job. Jobs start in the order they were queued.
    pub fn spawn(&self, job: Job) {
        self.jobs.all.fetch_add(1, SeqCst);
        self.jobs.long.fetch_add(1, SeqCst);
        self.queue(Work::Long(job));
    }

    /// Queues a job that never blocks, and that ends within about a millisecond.
    pub fn spawn_brief(&self, job: Job) {
        self.jobs.all.fetch_add(1, SeqCst);
        self.queue(Work::Brief(job));
    }

    /// Ends one thread, after the jobs that are queued.
    pub fn stop_one(&self) {
        self.queue(Work::Stop);
    }

    /// Stops counting on threads that could not be started.
    pub fn forget_threads(&self, count: usize) {
        self.board.idle.add_demand(count);
    }

    /// Drops the jobs that were queued too late to run.
    pub fn clear(&self) {
        self.receiver.try_iter().for_each(drop);
    }

    fn queue(&self, work: Work) {
        // This cannot fail: `self` holds a receiver.
        let _ = self.sender.send(work);
        self.board.idle.add_demand(1);
    }

    /// Whether some job is waiting for a thread, with none on its way.
    pub fn has_backlog(&self) -> bool {
        self.board.idle.spare() < 0 && !self.receiver.is_empty()
    }

    /// Whether there is a job for every thread, so that none would come to help.
    pub fn is_saturated(&self) -> bool {
        self.jobs.all.load(SeqCst) >= self.threads
    }

    /// Whether a new job would wait for nothing but brief ones.
    pub fn is_responsive(&self) -> bool {
        let long = self.jobs.long.load(SeqCst);
        (long < self.threads && long < self.jobs.all.load(SeqCst)) || self.board.idle.spare() > 0
    }

    /// Does `work` on this thread and on up to `helpers` idle ones. Those may still be in their last
    /// chunks when this returns.
    pub fn share(&self, work: &Arc<dyn Shareable>, helpers: usize) {
        if helpers > 0 {
            self.board.offers.add(work.clone(), helpers);
            self.board.idle.add_demand(helpers);
        }
        self.help(work);
    }

    fn help(&self, work: &Arc<dyn Shareable>) {
        work.help();
        // No chunk is left, so a thread that came for one would come for nothing.
        match self.board.offers.close(work) {
            0 => {}
            seats => self.board.idle.withdraw_demand(seats),
        }
    }

    /// Helps with some work of the group, from a thread that waits for that group. Returns whether
    /// there was any.
    pub fn help_within(&self, group: Group) -> bool {
        let Board { offers, idle } = &self.board;
        let is_ours = |work: &dyn Shareable| work.group() == Some(group);
        let work = (offers.offered() > 0).then(|| offers.take_seat(is_ours)).flatten();
        work.inspect(|work| {
            idle.withdraw_demand(1);
            self.help(work);
        })
        .is_some()
    }

    /// Runs one thread until it is stopped.
    pub fn serve(&self, index: usize) {
        loop {
            let work = self.receiver.try_recv().unwrap_or_else(|_| {
                wakes::flush();
                self.search(index)
            });
            self.board.idle.wake_for_demand();
            if !matches!(work, Work::Brief(_)) {
                wakes::flush();
            }
            // A job drops its callback while unwinding, which reports the failure.
            match work {
                Work::Brief(job) => {
                    let _ = wakes::hold(|| catch_panic(job));
                    let left = self.jobs.all.fetch_sub(1, SeqCst);
                    // The callers must be back with more calls before the queue runs dry.
                    wakes::flush_if_due(left.saturating_sub(self.threads) / (2 * self.threads));
                }
                Work::Long(job) => {
                    let _ = catch_panic(job);
                    self.jobs.long.fetch_sub(1, SeqCst);
                    self.jobs.all.fetch_sub(1, SeqCst);
                }
                Work::Seat(work) => self.help(&work),
                Work::Stop => return,
            }
            self.board.idle.begin_search();
        }
    }

    /// Spins until there is work, and sleeps if none comes for a while.
    fn search(&self, index: usize) -> Work {
        let Board { offers, idle } = &self.board;
        let (mut backoff, mut waited, mut deferring_since) = Default::default();
        loop {
            if let Ok(work) = self.receiver.try_recv() {
                return work;
            }
            let (offered, jobs) = (offers.offered(), self.jobs.all.load(SeqCst));
            if offered == 0 {
                deferring_since = None;
            } else if (index <= offered + jobs
                || waited >= *deferring_since.get_or_insert(waited) + DEFERENCE)
                && let Some(work) = offers.take_seat(|_| true)
            {
                return Work::Seat(work);
            }
            waited = Backoff::wait(&mut backoff);
            if waited > if jobs > 0 { SPIN_WITHIN_JOB } else { SPIN_BETWEEN_JOBS } {
                idle.sleep(index);
                (backoff, waited, deferring_since) = Default::default();
            }
        }
    }
}
