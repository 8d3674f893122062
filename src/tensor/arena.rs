//! Allocation for runs: charged to a device, and reusing buffers so that a steady run neither
//! allocates nor touches fresh pages.

use std::sync::Arc;

use parking_lot::Mutex;

use super::memory::Cache;
use super::storage::{Block, Buffer, Storage};
use super::{DType, Memory, Reservation, Tensor, with_word};
use crate::error::Result;

/// Bounds the search in [`Arena::allocate`].
const MAX_SPARES: usize = 64;
/// A result keeps its whole buffer alive, so a buffer serves only requests near its own size.
const MAX_SLACK: usize = 4;
/// Less than this is not worth a copy to free.
const MIN_WASTE_BYTES: usize = 4 << 10;

/// An allocator that reuses released buffers. The default arena has no limit, and is for work that
/// is bounded in some other way.
pub(crate) struct Arena {
    memory: Memory,
    new_buffer: fn(DType, usize) -> Result<Buffer>,
    /// The released buffers. The most recent is last, and is the likeliest to be in cache.
    spares: Vec<Arc<Block>>,
    /// How many spares, from the front, have lain unused since the last [`Arena::trim`].
    stale: usize,
}

impl Default for Arena {
    fn default() -> Self {
        Self::new(Memory::new("the host".to_owned(), None))
    }
}

impl Arena {
    pub fn new(memory: Memory) -> Self {
        Self { memory, new_buffer: Buffer::for_result, spares: Vec::new(), stale: 0 }
    }

    /// Returns an arena for tensors that last as long as a model does, and whose memory then goes
    /// back to the system.
    pub fn for_weights(memory: Memory) -> Self {
        Self { new_buffer: Buffer::mapped, ..Self::new(memory) }
    }

    /// Returns an arena for tensors that are made for their shapes, and may be as large as weights.
    pub fn for_dry_runs(memory: Memory) -> Self {
        Self { new_buffer: Buffer::untouched, ..Self::new(memory) }
    }

    /// Reserves memory, and gives up the spare buffers before failing.
    pub fn reserve(&mut self, bytes: usize) -> Result<Reservation> {
        self.memory.reserve(bytes as u64).or_else(|refusal| {
            if self.spares.is_empty() {
                return Err(refusal);
            }
            (self.spares, self.stale) = (Vec::new(), 0);
            self.memory.reserve(bytes as u64)
        })
    }

    pub fn memory(&self) -> &Memory {
        &self.memory
    }

    pub fn is_roomy(&self) -> bool {
        self.memory.is_roomy()
    }

    /// Returns a tensor whose elements are left over from earlier use. The caller writes all of
    /// them.
    #[inline]
    pub fn allocate(&mut self, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        Tensor::allocate(dtype, shape, |len| {
            // A buffer of the same size comes first, or small requests would take those of large ones.
            let latest = |most: usize| {
                let sizes = len.max(1)..=most + 64;
                self.spares.iter().rposition(|spare| sizes.contains(&spare.buffer.room_for(dtype)))
            };
            let Some(index) = latest(len + len / 8).or_else(|| latest(len * MAX_SLACK)) else {
                self.drop_outgrown(dtype, len);
                let charge = Some(self.reserve(len * dtype.footprint())?);
                return Ok(Arc::new(Block { buffer: (self.new_buffer)(dtype, len)?, charge }));
            };
            self.stale -= usize::from(index < self.stale);
            Ok(self.spares.remove(index))
        })
    }

    /// Copies a tensor into memory of its own.
    pub fn copy(&mut self, tensor: &Tensor) -> Result<Tensor> {
        if tensor.block().is_none() {
            return Ok(tensor.clone());
        }
        let mut copy = self.allocate(tensor.dtype(), tensor.shape())?;
        with_word!(tensor.dtype(), T => copy.words_mut::<T>().clone_from_slice(tensor.words()));
        copy.charge_strings().map(|()| copy)
    }

    /// A value that grows with each iteration of a loop would leave a trail of buffers that are
    /// each just too small. The larger buffer that is about to be made can serve in their place.
    fn drop_outgrown(&mut self, dtype: DType, len: usize) {
        let outgrown =
            |spare: &Arc<Block>| (len - len / 4..len).contains(&spare.buffer.room_for(dtype));
        self.stale -= self.spares[..self.stale].iter().filter(|spare| outgrown(spare)).count();
        self.spares.retain(|spare| !outgrown(spare));
    }

    /// Whether the tensor's elements are already counted here, or are too few to count.
    pub fn accounts_for(&self, tensor: &Tensor) -> bool {
        let is_ours = |charge: &Reservation| charge.is_from(&self.memory);
        tensor.block().is_none_or(|block| block.charge.as_ref().is_some_and(is_ours))
    }

    /// Keeps the tensor's buffer if nothing else refers to it. Near a limit nothing is kept, so
    /// that whether a run fits depends on what is really in use.
    #[inline]
    pub fn release(&mut self, tensor: Tensor) {
        let reusable = tensor.block().is_some()
            && tensor.dtype != DType::String
            && tensor.is_unique()
            && self.memory.is_roomy()
            && self.accounts_for(&tensor);
        if let (true, Storage::Heap { block, .. }) = (reusable, tensor.storage) {
            if self.spares.len() == MAX_SPARES {
                self.spares.remove(0);
                self.stale = self.stale.saturating_sub(1);
            }
            self.spares.push(block);
        }
    }

    #[cfg(feature = "remote")]
    pub fn spare_bytes(&self) -> u64 {
        self.spares.iter().flat_map(|spare| &spare.charge).map(Reservation::bytes).sum()
    }

    /// Frees what has not been used since the last call, so that one large run is soon forgotten.
    pub fn trim(&mut self) {
        self.spares.drain(..self.stale);
        self.stale = self.spares.len();
    }
}

/// The arenas of a program between its runs: one for each thread that has run it at the same moment.
pub(crate) struct IdleArenas {
    memory: Memory,
    arenas: Mutex<Vec<Arena>>,
}

impl IdleArenas {
    pub fn new(memory: &Memory) -> Arc<Self> {
        let idle = Arc::new(Self { memory: memory.clone(), arenas: Mutex::default() });
        memory.register(Arc::downgrade(&idle) as _);
        idle
    }

    #[inline]
    pub fn take(&self) -> Arena {
        self.arenas.lock().pop().unwrap_or_else(|| Arena::new(self.memory.clone()))
    }

    #[inline]
    pub fn put_back(&self, arena: Arena) {
        self.arenas.lock().push(arena);
    }
}

impl Cache for IdleArenas {
    fn clear(&self) {
        let _freed_unlocked = std::mem::take(&mut *self.arenas.lock());
    }
}

impl Tensor {
    /// Returns zeros that are counted before they are made, as [`Arena::for_weights`] makes them.
    pub(crate) fn zeroed_weights(dtype: DType, shape: &[usize], memory: &Memory) -> Result<Self> {
        Arena::for_weights(memory.clone()).allocate(dtype, shape)
    }

    /// Returns zeros that are not counted, as [`Arena::for_dry_runs`] makes them.
    pub(crate) fn stand_in(dtype: DType, shape: &[usize]) -> Result<Self> {
        Self::allocate(dtype, shape, |len| Buffer::untouched(dtype, len).map(Block::uncharged))
    }

    /// Counts what could not be counted ahead: the contents of strings, and a converted copy.
    pub(crate) fn counted_as_weights(mut self, memory: &Memory) -> Result<Self> {
        self.charge_to(memory)?;
        self.charge_strings().map(|()| self)
    }

    /// Whether the tensor is a small view that keeps a much larger buffer alive.
    #[inline]
    pub(crate) fn pins_larger_buffer(&self) -> bool {
        self.block().is_some_and(|block| {
            let waste = block.buffer.len(self.dtype).saturating_sub(self.len * MAX_SLACK);
            waste * self.dtype.footprint() > MIN_WASTE_BYTES
        })
    }

    /// The bytes that the elements take, the contents of strings included.
    pub(crate) fn footprint(&self) -> usize {
        let strings: &[Vec<u8>] = if self.dtype == DType::String { self.words() } else { &[] };
        self.len * self.dtype.footprint() + strings.iter().map(Vec::len).sum::<usize>()
    }

    #[inline]
    fn block(&self) -> Option<&Arc<Block>> {
        if let Storage::Heap { block, .. } = &self.storage { Some(block) } else { None }
    }

    /// Charges for the contents of a new string tensor, whose size is known only once it is filled.
    pub(crate) fn charge_strings(&self) -> Result<()> {
        let charge = self
            .block()
            .and_then(|block| block.charge.as_ref())
            .filter(|charge| charge.bytes() > 0 && self.is_unique());
        charge.map_or(Ok(()), |charge| {
            charge.grow((self.footprint() as u64).saturating_sub(charge.bytes()))
        })
    }

    /// Changes the charge of an unshared string tensor, before some of its contents are replaced.
    pub(crate) fn exchange_strings(&self, removed: usize, added: usize) -> Result<()> {
        let charge = self.block().and_then(|block| block.charge.as_ref());
        let Some(charge) = charge.filter(|charge| charge.bytes() > 0) else { return Ok(()) };
        let contents = charge.bytes().saturating_sub((self.len * self.dtype.footprint()) as u64);
        charge.grow(added.saturating_sub(removed) as u64)?;
        charge.shrink(contents.min(removed.saturating_sub(added) as u64));
        Ok(())
    }

    /// Counts the elements against a device instead of any other, unless they are shared. Shared
    /// elements stay charged to whoever made them.
    pub(crate) fn charge_to(&mut self, memory: &Memory) -> Result<()> {
        let is_ours =
            |block: &Arc<Block>| block.charge.as_ref().is_some_and(|charge| charge.is_from(memory));
        if self.block().is_none_or(is_ours) || !self.is_unique() {
            return Ok(());
        }
        let charge = memory.reserve(self.footprint() as u64)?;
        if let Storage::Heap { block, .. } = &mut self.storage
            && let Some(block) = Arc::get_mut(block)
        {
            block.charge = Some(charge);
        }
        Ok(())
    }

    /// Stops counting a run's results against its device, unless the device still refers to them.
    pub(crate) fn leave_device<'a>(results: impl Iterator<Item = &'a Self> + Clone) {
        let blocks = results.filter_map(Self::block);
        for block in blocks.clone() {
            let held_by_results =
                || blocks.clone().filter(|other| Arc::ptr_eq(other, block)).count();
            let holders = Arc::strong_count(block);
            if let Some(charge) =
                block.charge.as_ref().filter(|_| holders == 1 || holders == held_by_results())
            {
                charge.give_back();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reuses_a_buffer_only_when_it_is_unshared() {
        let mut arena = Arena::default();
        let first = arena.allocate(DType::F32, &[100]).unwrap();
        let address = first.words::<u32>().as_ptr();
        arena.release(first.clone());
        assert_ne!(arena.allocate(DType::F32, &[100]).unwrap().words::<u32>().as_ptr(), address);
        arena.release(first);
        assert_eq!(arena.allocate(DType::I32, &[9, 10]).unwrap().words::<u32>().as_ptr(), address);
    }

    #[test]
    fn a_budget_takes_spare_buffers_back_when_it_needs_the_room() {
        let budget = Memory::budget(1000);
        let [first, second] = ["a", "b"].map(|name| Memory::sharing(name.into(), budget.clone()));
        let with_spare = |mut arena: Arena| {
            let tensor = arena.allocate(DType::U8, &[400]).unwrap();
            arena.release(tensor);
            arena
        };
        let idle = IdleArenas::new(&first);
        idle.put_back(with_spare(idle.take()));
        let mut busy = with_spare(Arena::new(second.clone()));
        assert_eq!([&first, &second, &budget].map(Memory::used), [400, 400, 800]);
        let _large = busy.allocate(DType::F32, &[250]).unwrap();
        assert_eq!([&first, &second, &budget].map(Memory::used), [0, 1000, 1000]);
        assert!(first.reserve(1).is_err());
    }

    #[test]
    fn a_growing_value_leaves_no_trail() {
        let (mut arena, mut value) = (Arena::default(), Tensor::default());
        for len in (10_000..20_000).step_by(100) {
            let grown = arena.allocate(DType::F32, &[len]).unwrap();
            arena.release(std::mem::replace(&mut value, grown));
        }
        assert!(arena.memory.peak() <= 2 * 4 * 20_000);
    }

    #[test]
    fn frees_buffers_that_a_whole_run_left_unused() {
        let mut arena = Arena::default();
        for len in [100_000, 100, 100] {
            let tensor = arena.allocate(DType::F32, &[len]).unwrap();
            arena.release(tensor);
            arena.trim();
        }
        assert_eq!(arena.memory.used(), 400);
    }
}
