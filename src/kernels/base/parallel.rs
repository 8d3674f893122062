//! A kernel's outermost loop, split across the compute threads.
#![allow(unsafe_code)]

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::cancellation::WORK_BETWEEN_POLLS;
use super::split::{Order, Task, Tasks, share};
use super::{Context, DryRun, Tuner};
use crate::error::Result;
use crate::pool::Group;

/// Less work than this does not repay handing it to another core.
pub(super) const MIN_CHUNK_WORK: usize = 12_000;
/// More chunks than threads, so that a helper that starts late still takes a fair share.
const CHUNKS_PER_THREAD: usize = 4;
/// A loop this long has chunks even if every thread is busy, since one may come free meanwhile.
const LONG_LOOP_WORK: usize = 1 << 22;
/// A longer loop always gains by help.
const MAX_TUNED_WORK: usize = 1 << 17;

impl Context<'_> {
    pub fn threads(&self) -> usize {
        self.pool.threads()
    }

    /// Returns forwards and backwards by turns, so that a loop starts on the data that the previous
    /// loop left in the cache.
    pub fn alternate(&self) -> Order {
        let was_forwards = self.order.get() == Order::Forwards;
        self.order.replace(if was_forwards { Order::Backwards } else { Order::Forwards })
    }

    /// Into how many chunks this much work is best split now. No result may depend on the number.
    #[inline]
    pub fn chunks_for(&self, work: usize) -> usize {
        match self.pool.threads() {
            1 => 1,
            _ if work < 2 * MIN_CHUNK_WORK => 1,
            _ if work < LONG_LOOP_WORK && !self.is_dry_run() && self.pool.is_saturated() => 1,
            threads => (work / MIN_CHUNK_WORK).min(threads * CHUNKS_PER_THREAD),
        }
    }

    /// Calls `task` with every index below `count`, side by side where threads are idle. Each task
    /// runs kernels in a context of its own, which must be in the group that the task is given.
    pub fn fork(&self, count: u32, task: &(dyn Fn(usize, Group) + Sync)) {
        let group = self.group.unwrap_or(Group(std::ptr::from_ref(self).addr()));
        share(self.pool, Tasks::Branches(group), count, &|index| task(index, group));
    }

    /// Calls `task` with every index below `count`. `work` is that of all the calls together.
    /// A cancellation leaves out the calls that have not begun, and fails the loop.
    pub fn for_each(&self, count: usize, work: usize, task: &Task) -> Result<()> {
        self.for_each_in(Order::Forwards, count, work, task)
    }

    /// Like [`Self::for_each`], with the order in which each thread goes through its share, for a loop
    /// that is run many times over. It stays on this thread if the tuner finds that quicker.
    pub fn for_each_tuned(
        &self,
        tuner: &Tuner,
        order: Order,
        count: usize,
        work: usize,
        task: &Task,
    ) -> Result<()> {
        if work > MAX_TUNED_WORK || self.is_dry_run() || self.chunks_for(work) == 1 {
            return self.for_each_in(order, count, work, task);
        }
        tuner.run(|is_alone| {
            if !is_alone {
                return self.for_each_in(order, count, work, task);
            }
            self.spend(work)?;
            match order {
                Order::Forwards => (0..count).for_each(task),
                Order::Backwards => (0..count).rev().for_each(task),
            }
            self.cancellation.check()
        })
    }

    fn for_each_in(&self, order: Order, count: usize, work: usize, task: &Task) -> Result<()> {
        if let Some(dry_run) = self.dry_run {
            return self.dry_run(dry_run, work, usize::MAX, &mut || (0..count).for_each(task));
        }
        self.spend(work)?;
        if work <= WORK_BETWEEN_POLLS {
            self.run_tasks(order, count, work, task);
        } else {
            let (cancellation, interval) =
                (&self.cancellation, (count / (work / WORK_BETWEEN_POLLS)).max(1));
            self.run_tasks(order, count, work, &|index| {
                let is_due = index.is_multiple_of(interval);
                if !(cancellation.is_known() || is_due && cancellation.poll().is_err()) {
                    task(index);
                }
            });
        }
        self.cancellation.check()
    }

    fn run_tasks(&self, order: Order, count: usize, work: usize, task: &Task) {
        let (chunks, threads) = (self.chunks_for(work), self.threads());
        if chunks == threads * CHUNKS_PER_THREAD && count >= threads {
            self.wide_work.set(self.wide_work.get().saturating_add(work));
        }
        let mut left = 0..count;
        while !left.is_empty() {
            if let Ok(count @ 2..) = u32::try_from(left.len())
                && chunks > 1
                && !self.pool.is_saturated()
            {
                let (tasks, first) = (Tasks::Chunks(order, self.group), left.start);
                return match first {
                    0 => share(self.pool, tasks, count, task),
                    _ => share(self.pool, tasks, count, &|index| task(first + index)),
                };
            }
            let next = if order == Order::Forwards { left.next() } else { left.next_back() };
            next.into_iter().for_each(task);
        }
    }

    /// Calls `fill` on parts of `out` that are whole multiples of `unit` elements, with the index
    /// at which each starts. `work` is that of one element. A cancellation is heard between units.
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
            _ if let Some(dry_run) = self.dry_run => {
                self.dry_run(dry_run, work, out.len() / unit.max(1), &mut || fill(0, out))
            }
            chunks if work > WORK_BETWEEN_POLLS => {
                self.fill_in_pieces(out, unit, work, chunks, fill)
            }
            1 => {
                self.spend(work)?;
                fill(0, out);
                self.cancellation.check()
            }
            chunks => {
                let len = out.len().div_ceil(chunks).next_multiple_of(unit);
                let parts: SmallVec<[_; 16]> = out.chunks_mut(len).map(Mutex::new).collect();
                self.for_each(parts.len(), work, &|index| {
                    fill(index * len, &mut parts[index].lock())
                })
            }
        }
    }

    /// Like [`Self::fill`], with the work of all of `out`. Each chunk polls between its pieces.
    #[inline(never)]
    fn fill_in_pieces<T: Send>(
        &self,
        out: &mut [T],
        unit: usize,
        work: usize,
        chunks: usize,
        fill: &(dyn Fn(usize, &mut [T]) + Sync),
    ) -> Result<()> {
        let counts = [chunks, work / WORK_BETWEEN_POLLS];
        let [len, piece] = counts.map(|count| out.len().div_ceil(count).next_multiple_of(unit));
        let parts: SmallVec<[_; 16]> = out.chunks_mut(len).map(Mutex::new).collect();
        let cancellation = &self.cancellation;
        self.for_each(parts.len(), work, &|index| {
            for (number, out) in parts[index].lock().chunks_mut(piece).enumerate() {
                if number > 0 && cancellation.poll().is_err() {
                    return;
                }
                fill(index * len + number * piece, out);
            }
        })
    }

    #[cold]
    fn dry_run(
        &self,
        dry_run: &DryRun,
        work: usize,
        parts: usize,
        run: &mut dyn FnMut(),
    ) -> Result<()> {
        self.spend(dry_run.note_loop(work, parts))?;
        if dry_run.runs(work) {
            run();
        }
        Ok(())
    }
}

/// Floats of which each thread writes its own part.
pub struct Shared(*mut f32);

// SAFETY: it only hands out pointers, and whoever writes through one vouches for that.
unsafe impl Sync for Shared {}

impl Shared {
    pub fn new(floats: &mut [f32]) -> Self {
        Self(floats.as_mut_ptr())
    }

    #[inline]
    pub fn at(&self, index: usize) -> *mut f32 {
        self.0.wrapping_add(index)
    }
}

#[cfg(test)]
mod tests {
    use std::panic::{AssertUnwindSafe, catch_unwind};
    use std::sync::Barrier;
    use std::thread;

    use super::super::for_each_context;
    use super::*;
    use crate::kernels::simd::Simd;
    use crate::pool::{ComputePool, Pool};
    use crate::tensor::Arena;

    /// Runs a kernel as a job of the pool.
    fn in_job<T: Send + 'static>(pool: &Pool, kernel: fn(&Context) -> T) -> T {
        let ((sender, outcome), own) = (crossbeam_channel::bounded(1), pool.clone());
        pool.spawn(Box::new(move || {
            let (simd, arena) = (Simd::from_environment().unwrap(), &mut Arena::default());
            sender.send(kernel(&Context::new(simd, &own, arena))).unwrap();
        }));
        outcome.recv().unwrap()
    }

    #[test]
    fn a_parked_pool_puts_every_thread_into_one_kernel() {
        fn meet<const THREADS: usize>() {
            let threads = ComputePool::new(THREADS).unwrap();
            for _ in 0..3 {
                while threads.pool().sleeping() < THREADS {
                    thread::yield_now();
                }
                in_job(threads.pool(), |cx| {
                    let all = Barrier::new(THREADS);
                    cx.for_each(THREADS, usize::MAX, &|_| _ = all.wait()).unwrap();
                });
            }
        }
        meet::<32>();
        meet::<48>();
    }

    #[test]
    fn a_kernel_is_not_split_while_there_is_a_job_for_every_thread() {
        let (threads, work) = (ComputePool::new(2).unwrap(), LONG_LOOP_WORK - 1);
        let (release, held) = crossbeam_channel::bounded::<()>(0);
        let (simd, arena) = (Simd::from_environment().unwrap(), &mut Arena::default());
        assert_eq!(Context::new(simd, threads.pool(), arena).chunks_for(work), 8);
        threads.pool().spawn(Box::new(move || held.recv().unwrap_or_default()));
        assert_eq!(in_job(threads.pool(), |cx| cx.chunks_for(LONG_LOOP_WORK - 1)), 1);
        drop(release);
    }

    #[test]
    fn a_long_kernel_takes_on_a_thread_that_comes_free() {
        let threads = ComputePool::new(2).unwrap();
        in_job(threads.pool(), |cx| {
            let (release, held) = crossbeam_channel::bounded(1);
            let (pool, both) = (cx.pool, Barrier::new(2));
            pool.spawn(Box::new(move || held.recv().unwrap()));
            let task = |index| match index {
                0 => {
                    release.send(()).unwrap();
                    while pool.is_saturated() {
                        thread::yield_now();
                    }
                }
                _ => _ = both.wait(),
            };
            cx.for_each(3, usize::MAX, &task).unwrap();
        });
    }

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
