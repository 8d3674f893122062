//! Divides strings among threads, and counts the memory and work of each thread.

use std::ops::Range;

use parking_lot::Mutex;

use crate::error::{Result, ensure, error};
use crate::kernels::base::{Context, Progress};
use crate::tensor::Reservation;

pub struct Budget<'a> {
    charge: &'a Reservation,
    pub progress: Progress<'a>,
}

impl Budget<'_> {
    /// Makes room for more elements. Positions in any such vector fit in 31 bits.
    #[inline]
    pub fn reserve<T>(&self, vector: &mut Vec<T>, more: usize) -> Result<()> {
        if vector.capacity() - vector.len() >= more { Ok(()) } else { self.grow(vector, more) }
    }

    #[cold]
    fn grow<T>(&self, vector: &mut Vec<T>, more: usize) -> Result<()> {
        const LIMIT: usize = i32::MAX as usize;
        let needed = vector.len().saturating_add(more);
        ensure!(needed <= LIMIT, "the text gives more than the limit of 2^31 bytes or pieces");
        let capacity = needed.max(2 * vector.capacity()).clamp(64, LIMIT);
        self.charge((capacity - vector.capacity()) * size_of::<T>())?;
        let grown = vector.try_reserve_exact(capacity - vector.len());
        grown.map_err(|_| error!(ResourceExhausted, "cannot allocate {capacity} elements"))
    }

    #[inline]
    pub fn push<T>(&self, vector: &mut Vec<T>, element: T) -> Result<()> {
        self.reserve(vector, 1).map(|()| vector.push(element))
    }

    #[inline]
    pub fn append(&self, text: &mut Vec<u8>, bytes: &[u8]) -> Result<()> {
        self.reserve(text, bytes.len()).map(|()| text.extend_from_slice(bytes))
    }

    /// Makes the vector `len` copies of a value.
    pub fn reset<T: Clone>(&self, vector: &mut Vec<T>, len: usize, value: T) -> Result<()> {
        vector.clear();
        self.reserve(vector, len).map(|()| vector.resize(len, value))
    }

    pub fn charge(&self, bytes: usize) -> Result<()> {
        self.charge.grow(bytes as u64)
    }
}

/// Calls `task` on consecutive ranges of the rows, and gives the results in order with a reservation
/// that covers them. `work` is that of all the rows.
pub fn in_chunks<T: Send + Default>(
    cx: &Context,
    rows: usize,
    work: usize,
    task: &(dyn Fn(Range<usize>, &Budget) -> Result<T> + Sync),
) -> Result<(Vec<T>, Reservation)> {
    let (count, charge) = (cx.chunks_for(work).min(rows).max(1), cx.reserve(0)?);
    let cancellation = &cx.cancellation;
    let run = |chunk: usize| {
        let budget = Budget { charge: &charge, progress: cancellation.progress() };
        task(chunk * rows / count..(chunk + 1) * rows / count, &budget)
    };
    // The results' shapes depend on the loop, so a dry run must not leave it out.
    let results = if count == 1 || cx.is_dry_run() {
        cx.spend(work)?;
        (0..count).map(run).collect::<Result<_>>()
    } else {
        let results = Vec::from_iter((0..count).map(|_| Mutex::new(Ok(T::default()))));
        cx.for_each(count, work, &|chunk| *results[chunk].lock() = run(chunk))?;
        results.into_iter().map(Mutex::into_inner).collect()
    };
    Ok((results?, charge))
}
