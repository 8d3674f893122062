//! The large buffers that have just been released. Fresh pages cost more than the copy that fills them.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::error::Result;
use crate::tensor::{Arena, Cache, DType, Memory, Reservation, Tensor};

/// The least size of a buffer that is worth using again.
pub const LARGE_BYTES: usize = 1 << 20;

/// A buffer counts against the budget while it is kept here. Whoever takes it counts it from then on.
pub struct Spares {
    budget: Memory,
    kept: Mutex<(Arena, Option<Reservation>)>,
}

impl Spares {
    pub fn new(budget: &Memory) -> Arc<Self> {
        let spares = Arc::new(Self { budget: budget.clone(), kept: Mutex::default() });
        budget.register(Arc::downgrade(&spares) as _);
        spares
    }

    /// A tensor whose elements are left over from earlier use.
    pub fn allocate(&self, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        self.change(|arena| arena.allocate(dtype, shape))
    }

    /// Keeps a buffer that came from here, unless the memory that it counted against is nearly full.
    pub fn release(&self, tensor: Tensor, memory: &Memory) {
        if tensor.footprint() >= LARGE_BYTES && memory.is_roomy() {
            self.change(|arena| arena.release(tensor));
        }
    }

    /// Frees those that have not been used since the last call.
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

impl Cache for Spares {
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
        let spares = Spares::new(&budget);
        spares.release(spares.allocate(DType::U8, &[size]).unwrap(), &budget);
        assert_eq!(budget.used(), size as u64);
        let again = spares.allocate(DType::U8, &[size]).unwrap();
        assert_eq!(budget.used(), 0);
        spares.release(again, &budget);
        let _all = budget.reserve(10 << 20).unwrap();
        assert_eq!(spares.kept.lock().0.spare_bytes(), 0);
    }
}
