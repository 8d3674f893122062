//! A kernel's outermost loop, split across the compute threads.
#![allow(unsafe_code)]

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::cancellation::WORK_BETWEEN_POLLS;
use super::split::{Order, Task, share};
use super::{Context, DryRun};
use crate::error::Result;

/// Less work than this does not repay handing it to another core.
pub(super) const MIN_CHUNK_WORK: usize = 12_000;
/// More chunks than threads, so that a helper that starts late still takes a fair share.
const CHUNKS_PER_THREAD: usize = 4;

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

    /// Into how many chunks this much work is best split.
    #[inline]
    pub fn chunks_for(&self, work: usize) -> usize {
        match self.pool.threads() {
            1 => 1,
            threads => (work / MIN_CHUNK_WORK).clamp(1, threads * CHUNKS_PER_THREAD),
        }
    }

    /// Calls `task` with every index below `count`. `work` is that of all the calls together.
    /// A cancellation leaves out the calls that have not begun, and fails the loop.
    pub fn for_each(&self, count: usize, work: usize, task: &Task) -> Result<()> {
        self.for_each_in(Order::Forwards, count, work, task)
    }

    /// Like [`Self::for_each`], with the order in which each thread goes through its share.
    pub fn for_each_in(&self, order: Order, count: usize, work: usize, task: &Task) -> Result<()> {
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
        match u32::try_from(count) {
            Ok(count @ 2..) if self.chunks_for(work) > 1 => share(self.pool, order, count, task),
            _ if order == Order::Backwards => (0..count).rev().for_each(task),
            _ => (0..count).for_each(task),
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

    use super::super::for_each_context;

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
