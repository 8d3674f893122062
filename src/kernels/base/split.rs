//! Lends a loop's chunks to idle threads.
//!
//! Each thread begins with the same share of every loop, so from one kernel to the next it tends to
//! get what is already in its cache. A thread that has done its share takes from the far end of the
//! other shares.
#![allow(unsafe_code)]

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use parking_lot::Mutex;
use smallvec::SmallVec;

use crate::kernels::simd::Denormals;
use crate::pool::{Group, Pool, Shareable, thread_index};
use crate::sync::Backoff;

pub type Task<'a> = dyn Fn(usize) + Sync + 'a;

#[derive(Clone, Copy, PartialEq)]
pub enum Order {
    Forwards,
    Backwards,
}

/// What a loop's tasks are.
#[derive(Clone, Copy)]
pub enum Tasks {
    /// Chunks of one kernel, which may be in a run that has forked.
    Chunks(Order, Option<Group>),
    /// Sequences of kernels. The loop's owner helps with those kernels once no task is left to claim.
    Branches(Group),
}

pub fn share(pool: &Pool, tasks: Tasks, count: u32, task: &Task) {
    // SAFETY: this only extends a lifetime. `Split` calls the task for an index that it has
    // claimed and not yet counted as finished, and this function neither returns nor unwinds
    // until every index is finished.
    let task = unsafe { std::mem::transmute::<*const Task<'_>, *const Task<'static>>(task) };
    let shares = pool.threads().min(count as usize) as u64;
    let bound = |share: u64| share * u64::from(count) / shares;
    let unclaimed = |share| Unclaimed(AtomicU64::new(bound(share) << 32 | bound(share + 1)));
    let split = Arc::new(Split {
        task,
        tasks,
        denormals: Denormals::current(),
        shares: (0..shares).map(unclaimed).collect(),
        unfinished: AtomicU32::new(count),
        panic: Mutex::new(None),
    });
    let others = pool.threads() - usize::from(thread_index().is_some());
    pool.share(&(split.clone() as _), others.min(count as usize - 1));
    // What is left is already running on other threads.
    let mut backoff = Backoff::default();
    while split.unfinished.load(Ordering::Acquire) > 0 {
        if matches!(tasks, Tasks::Branches(group) if pool.help_within(group)) {
            backoff = Backoff::default();
        }
        backoff.wait();
    }
    if let Some(payload) = split.panic.lock().take() {
        resume_unwind(payload);
    }
}

/// A range of indices, on a cache line of its own: its start in the high half and its end in the low.
#[repr(align(64))]
struct Unclaimed(AtomicU64);

impl Unclaimed {
    fn claim(&self, from_front: bool) -> Option<u32> {
        let bounds = |range: u64| ((range >> 32) as u32, range as u32);
        let shrink = |range| {
            let (start, stop) = bounds(range);
            (start < stop).then(|| if from_front { range + (1 << 32) } else { range - 1 })
        };
        let (start, stop) =
            bounds(self.0.fetch_update(Ordering::Relaxed, Ordering::Relaxed, shrink).ok()?);
        Some(if from_front { start } else { stop - 1 })
    }
}

struct Split {
    task: *const Task<'static>,
    tasks: Tasks,
    /// The denormal mode of the loop's owner, which the helpers take on.
    denormals: Denormals,
    shares: SmallVec<[Unclaimed; 4]>,
    unfinished: AtomicU32,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

// SAFETY: the pointer is to a `Sync` closure, and is followed only as `share` describes.
unsafe impl Send for Split {}
// SAFETY: as for `Send`.
unsafe impl Sync for Split {}

impl Shareable for Split {
    fn help(&self) {
        let _mode = self.denormals.enter();
        let (before, after) = self.shares.split_at(thread_index().unwrap_or(0) % self.shares.len());
        let is_forwards = !matches!(self.tasks, Tasks::Chunks(Order::Backwards, _));
        for (place, share) in after.iter().chain(before).enumerate() {
            let mut finished = 0;
            while let Some(index) = share.claim((place == 0) == is_forwards) {
                // SAFETY: `index` is claimed and unfinished, so `share` still borrows the task.
                let call = || unsafe { (*self.task)(index as usize) };
                if let Err(payload) = catch_unwind(AssertUnwindSafe(call)) {
                    self.panic.lock().get_or_insert(payload);
                }
                finished += 1;
            }
            if finished > 0 {
                self.unfinished.fetch_sub(finished, Ordering::Release);
            }
        }
    }

    fn group(&self) -> Option<Group> {
        match self.tasks {
            Tasks::Chunks(_, group) => group,
            Tasks::Branches(group) => Some(group),
        }
    }
}
