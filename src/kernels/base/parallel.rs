//! A kernel's outermost loop, split across the compute threads.
#![allow(unsafe_code)]

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::{Context, Rehearsal};
use crate::error::Result;
use crate::pool::Shareable;

/// Less work than this does not repay handing it to another core.
pub(super) const MIN_CHUNK_WORK: usize = 12_000;
/// More chunks than threads, so that a helper that starts late still takes a fair share.
const CHUNKS_PER_THREAD: usize = 4;

type Task<'a> = dyn Fn(usize) + Sync + 'a;

impl Context<'_> {
    /// Into how many chunks this much work is best split.
    #[inline]
    pub fn chunks_for(&self, work: usize) -> usize {
        match self.pool.threads() {
            1 => 1,
            threads => (work / MIN_CHUNK_WORK).clamp(1, threads * CHUNKS_PER_THREAD),
        }
    }

    /// Calls `task` with every index below `count`. `work` is that of all the calls together.
    pub fn for_each(&self, count: usize, work: usize, task: &Task) -> Result<()> {
        if let Some(rehearsal) = self.rehearsal {
            return self.rehearse(rehearsal, work, usize::MAX, &mut || (0..count).for_each(task));
        }
        self.spend(work)?;
        match u32::try_from(count) {
            Ok(count @ 2..) if self.chunks_for(work) > 1 => self.share(count, task),
            _ => (0..count).for_each(task),
        }
        Ok(())
    }

    /// Calls `fill` on parts of `out` that are whole multiples of `unit` elements, with the index
    /// at which each starts. `work` is that of one element.
    #[inline]
    pub fn fill<T: Send>(
        &self,
        out: &mut [T],
        unit: usize,
        work: usize,
        fill: &(dyn Fn(usize, &mut [T]) + Sync),
    ) -> Result<()> {
        let work = out.len().saturating_mul(work);
        match self.chunks_for(work) {
            _ if out.is_empty() => Ok(()),
            _ if let Some(rehearsal) = self.rehearsal => {
                self.rehearse(rehearsal, work, out.len() / unit.max(1), &mut || fill(0, out))
            }
            1 => self.spend(work).map(|()| fill(0, out)),
            chunks => {
                let len = out.len().div_ceil(chunks).next_multiple_of(unit);
                let parts: SmallVec<[_; 16]> = out.chunks_mut(len).map(Mutex::new).collect();
                self.for_each(parts.len(), work, &|index| {
                    fill(index * len, &mut parts[index].lock())
                })
            }
        }
    }

    #[cold]
    fn rehearse(
        &self,
        rehearsal: &Rehearsal,
        work: usize,
        parts: usize,
        run: &mut dyn FnMut(),
    ) -> Result<()> {
        self.spend(rehearsal.note_loop(work, parts))?;
        if rehearsal.runs(work) {
            run();
        }
        Ok(())
    }

    fn share(&self, count: u32, task: &Task) {
        // SAFETY: this only extends a lifetime. `Split` calls the task for an index that it has
        // claimed and not yet counted as finished, and this function neither returns nor unwinds
        // until every index is finished.
        let task = unsafe { std::mem::transmute::<*const Task<'_>, *const Task<'static>>(task) };
        let split = Arc::new(Split {
            task,
            unclaimed: AtomicU64::new(u64::from(count)),
            unfinished: AtomicU32::new(count),
            panic: Mutex::new(None),
        });
        self.pool.share(split.clone(), count as usize - 1, || {
            split.work(End::Front);
            // What is left is already running on other threads.
            for spins in 0u64.. {
                match split.unfinished.load(Ordering::Acquire) {
                    0 => break,
                    _ if spins < 200 => std::hint::spin_loop(),
                    _ => std::thread::yield_now(),
                }
            }
        });
        if let Some(payload) = split.panic.lock().take() {
            resume_unwind(payload);
        }
    }
}

/// The owner works from the front and helpers from the back, so that from one kernel to the next
/// a core tends to get the rows that are already in its cache.
#[derive(Clone, Copy)]
enum End {
    Front,
    Back,
}

struct Split {
    task: *const Task<'static>,
    /// A range of indices: its start in the high half and its end in the low half.
    unclaimed: AtomicU64,
    unfinished: AtomicU32,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

// SAFETY: the pointer is to a `Sync` closure, and is followed only as `Context::share` describes.
unsafe impl Send for Split {}
// SAFETY: as for `Send`.
unsafe impl Sync for Split {}

impl Split {
    fn claim(&self, end: End) -> Option<u32> {
        let bounds = |range: u64| ((range >> 32) as u32, range as u32);
        let shrink = |range| {
            let (start, stop) = bounds(range);
            (start < stop).then(|| match end {
                End::Front => range + (1 << 32),
                End::Back => range - 1,
            })
        };
        let (start, stop) =
            bounds(self.unclaimed.fetch_update(Ordering::Relaxed, Ordering::Relaxed, shrink).ok()?);
        Some(match end {
            End::Front => start,
            End::Back => stop - 1,
        })
    }

    fn work(&self, end: End) {
        while let Some(index) = self.claim(end) {
            // SAFETY: `index` is claimed and unfinished, so `Context::share` still borrows the
            // task.
            let call = || unsafe { (*self.task)(index as usize) };
            if let Err(payload) = catch_unwind(AssertUnwindSafe(call)) {
                self.panic.lock().get_or_insert(payload);
            }
            self.unfinished.fetch_sub(1, Ordering::Release);
        }
    }
}

impl Shareable for Split {
    fn help(&self) {
        self.work(End::Back);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::super::for_each_context;
    use super::*;

    #[test]
    fn every_element_is_filled_once() {
        for_each_context(|cx| {
            let mut out = vec![0usize; 7 * 10_001];
            let add_index = |start: usize, part: &mut [usize]| {
                assert!(start.is_multiple_of(7));
                part.iter_mut().zip(start..).for_each(|(value, index)| *value += index);
            };
            cx.fill(&mut out, 7, 10, &add_index).unwrap();
            assert!(out.into_iter().eq(0..7 * 10_001));
        });
    }

    #[test]
    fn a_panic_on_a_helper_reaches_the_owner() {
        for_each_context(|cx| {
            // The owner takes index 0 and waits in it, so index 1 runs on a helper.
            let both = Barrier::new(2);
            let task = |index| {
                both.wait();
                assert_eq!(index, 0, "the helper fails");
            };
            assert!(catch_unwind(AssertUnwindSafe(|| cx.for_each(2, usize::MAX, &task))).is_err());
        });
    }
}
