//! Reuse of buffers, so that a steady run neither allocates nor touches fresh pages.

use std::sync::Arc;

use super::storage::{Buffer, Storage};
use super::{DType, Tensor};
use crate::error::Result;

/// Bounds the search in [`Arena::allocate`].
const MAX_SPARES: usize = 64;
/// A result keeps its whole buffer alive, so a buffer serves only requests near its own size.
const MAX_SLACK: usize = 4;

/// Buffers that their tensors no longer need.
#[derive(Default)]
pub(crate) struct Arena {
    /// Most recently released last: that one is the likeliest to be in cache.
    spares: Vec<Arc<Buffer>>,
    /// How many spares, from the front, have lain unused since the last [`Arena::trim`].
    stale: usize,
}

impl Arena {
    /// A tensor whose elements are left over from earlier use. The caller writes all of them.
    #[inline]
    pub fn allocate(&mut self, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        Tensor::allocate(dtype, shape, |len| {
            let fits = |spare: &Arc<Buffer>| {
                (len.max(1)..=len * MAX_SLACK + 64).contains(&spare.room_for(dtype))
            };
            let Some(index) = self.spares.iter().rposition(fits) else {
                return Buffer::zeroed(dtype, len).map(Arc::new);
            };
            self.stale -= usize::from(index < self.stale);
            Ok(self.spares.remove(index))
        })
    }

    /// Keeps the tensor's buffer if nothing else refers to it.
    #[inline]
    pub fn release(&mut self, tensor: Tensor) {
        if let Storage::Heap { buffer, .. } = tensor.storage
            && tensor.dtype != DType::String
            && Arc::strong_count(&buffer) == 1
        {
            if self.spares.len() == MAX_SPARES {
                self.spares.remove(0);
                self.stale = self.stale.saturating_sub(1);
            }
            self.spares.push(buffer);
        }
    }

    /// Frees what has not been used since the last call, so that one large run is soon forgotten.
    pub fn trim(&mut self) {
        self.spares.drain(..self.stale);
        self.stale = self.spares.len();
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
    fn frees_buffers_that_a_whole_run_left_unused() {
        let mut arena = Arena::default();
        for len in [100_000, 100, 100] {
            let tensor = arena.allocate(DType::F32, &[len]).unwrap();
            arena.release(tensor);
            arena.trim();
        }
        assert_eq!(arena.spares.len(), 1);
        assert!(arena.spares[0].room_for(DType::F32) < 200);
    }
}
