//! A pool of recently released large buffers. Fresh pages cost more than the copy that fills them.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::error::Result;
use crate::tensor::{Arena, Cache, DType, Memory, Reservation, Tensor};

/// The least size of a buffer that is worth using again.
pub const LARGE_BYTES: usize = 1 << 20;

/// A buffer counts against the budget while it is kept here. Whoever takes it counts it from then on.
pub struct BufferPool {
    budget: Memory,
    kept: Mutex<(Arena, Option<Reservation>)>,
}

impl BufferPool {
    pub fn new(budget: &Memory) -> Arc<Self> {
        let buffer_pool = Arc::new(Self { budget: budget.clone(), kept: Mutex::default() });
        budget.register(Arc::downgrade(&buffer_pool) as _);
        buffer_pool
    }

    /// Returns a tensor whose elements are left over from earlier use.
    pub fn allocate(&self, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        self.change(|arena| arena.allocate(dtype, shape))
    }

    /// Keeps a buffer that came from here, unless the memory that it counted against is nearly full.
    pub fn release(&self, tensor: Tensor, memory: &Memory) {
        if tensor.footprint() >= LARGE_BYTES && memory.is_roomy() {
            self.change(|arena| arena.release(tensor));
        }
    }

    /// Frees the buffers that have not been used since the last call.
    pub fn trim(&self) {
        self.change(Arena::trim);
    }

    fn change<T>(&self, change: impl FnOnce(&mut Arena) -> T) -> T {
        let (arena, charge) = &mut *self.kept.lock();
        let outcome = change(arena);
        *charge = None;
        match self.budget.reserve(arena.spare_bytes()) {
            Ok(new) => *charge = Some(new),
            Err(_) => *arena = Arena::default(),
        }
        outcome
    }
}

impl Cache for BufferPool {
    fn clear(&self) {
        if let Some(mut kept) = self.kept.try_lock() {
            *kept = Default::default();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_spare_counts_until_it_is_used_again_or_the_budget_needs_its_room() {
        let (budget, size) = (Memory::budget(10 << 20), 4 << 20);
        let buffer_pool = BufferPool::new(&budget);
        buffer_pool.release(buffer_pool.allocate(DType::U8, &[size]).unwrap(), &budget);
        assert_eq!(budget.used(), size as u64);
        let again = buffer_pool.allocate(DType::U8, &[size]).unwrap();
        assert_eq!(budget.used(), 0);
        buffer_pool.release(again, &budget);
        let _all = budget.reserve(10 << 20).unwrap();
        assert_eq!(buffer_pool.kept.lock().0.spare_bytes(), 0);
    }
}
