//! Room for each thread of a loop to work in, which counts against the device.

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use smallvec::SmallVec;

use super::Context;
use crate::error::Result;
use crate::pool::thread_index;
use crate::tensor::DType;

/// The floats in a cache line.
const LINE: usize = 16;

#[repr(align(64))]
struct Slot<'a>(Mutex<&'a mut [f32]>);

pub struct Scratch<'a>(SmallVec<[Slot<'a>; 4]>);

impl Scratch<'_> {
    /// Takes floats of arbitrary value. A thread tends to get the same ones, which are in its cache.
    pub fn take(&self) -> MappedMutexGuard<'_, [f32]> {
        let slots = self.0.iter().cycle().skip(thread_index().unwrap_or(0) % self.0.len());
        let free = slots.filter_map(|slot| slot.0.try_lock()).next();
        MutexGuard::map(free.expect("the slots come round again"), |floats| &mut **floats)
    }
}

impl Context<'_> {
    /// Calls `run` with at least `len` floats for each of a loop's tasks that can run at one time.
    pub fn with_scratch(
        &self,
        tasks: usize,
        len: usize,
        run: impl FnOnce(&Scratch) -> Result<()>,
    ) -> Result<()> {
        // The thread that splits a kernel need not be one of the pool's.
        let threads = self.threads() + usize::from(thread_index().is_none());
        let len = len.max(1).next_multiple_of(LINE);
        let mut floats = self.allocate(DType::F32, &[threads.min(tasks), len])?;
        let slots = floats.words_mut::<f32>().chunks_mut(len).map(|slot| Slot(Mutex::new(slot)));
        run(&Scratch(slots.collect()))?;
        self.release(floats);
        Ok(())
    }
}
