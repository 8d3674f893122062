//! Whatever needs a thread gets one while any is idle. Work that waits for other work turns a lost
//! wake-up into a deadlock.

use std::sync::Arc;
use std::task::{Wake, Waker};

use shuttle::sync::{Barrier, mpsc};
use shuttle::thread;

use crate::check;
use crate::pool::fixture::{chunks, in_job, split_on_a_parked_pool, until_all_sleep, with_pool};
use crate::pool::offers::Group;
use crate::pool::scheduler::Scheduler;
use crate::pool::wakes;

#[test]
fn a_parked_pool_puts_every_thread_into_a_kernel() {
    check(split_on_a_parked_pool);
}

#[test]
#[should_panic(expected = "deadlock")]
fn a_wake_up_that_can_be_stolen_is_found() {
    check(crate::faulty_pool::fixture::split_on_a_parked_pool);
}

#[test]
fn threads_that_are_falling_asleep_miss_no_kernel() {
    check(|| {
        with_pool(3, |pool| {
            in_job(pool, |pool| {
                for meet in [false, true, false, true] {
                    pool.share(&chunks(3, meet, None), 2);
                }
            });
            // No seat is left open, or some thread would never sleep.
            until_all_sleep(pool);
        })
    });
}

#[test]
fn jobs_from_several_threads_run_at_once_beside_a_kernel() {
    check(|| {
        with_pool(4, |pool| {
            let all = Arc::new(Barrier::new(4));
            for spawn in [Scheduler::spawn, Scheduler::spawn_brief, Scheduler::spawn] {
                let (pool, all) = (pool.clone(), all.clone());
                thread::spawn(move || spawn(&pool, Box::new(move || _ = all.wait())));
            }
            pool.share(&chunks(2, true, None), 1);
            all.wait();
            until_all_sleep(pool);
            assert!(pool.is_responsive() && !pool.has_backlog() && !pool.is_saturated());
        })
    });
}

#[test]
fn a_thread_that_waits_for_its_branches_helps_only_them() {
    check(|| {
        with_pool(1, |pool| {
            let ((ended, end), own) = (mpsc::channel(), pool.clone());
            pool.spawn(Box::new(move || {
                own.share(&chunks(2, true, Some(Group(1))), 1);
                ended.send(()).unwrap();
            }));
            while !pool.help_within(Group(1)) {
                assert!(!pool.help_within(Group(2)));
                thread::yield_now();
            }
            end.recv().unwrap();
            until_all_sleep(pool);
        })
    });
}

struct Signal(mpsc::Sender<()>);

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.0.send(()).unwrap();
    }
}

#[test]
fn no_caller_is_left_waiting_behind_a_long_job_or_a_sleeping_thread() {
    const CALLERS: usize = 8;
    check(|| {
        with_pool(1, |pool| {
            let ((woken, wake_ups), (release, held)) = (mpsc::channel(), mpsc::channel());
            let answer = || {
                let waker = Waker::from(Arc::new(Signal(woken.clone())));
                pool.spawn_brief(Box::new(|| wakes::wake(waker)));
            };
            (0..CALLERS).for_each(|_| answer());
            pool.spawn(Box::new(move || held.recv().unwrap()));
            (0..CALLERS).for_each(|_| answer());
            (0..CALLERS).for_each(|_| wake_ups.recv().unwrap());
            release.send(()).unwrap();
            (0..CALLERS).for_each(|_| wake_ups.recv().unwrap());
        })
    });
}
