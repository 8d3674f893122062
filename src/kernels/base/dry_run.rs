//! Calling a kernel to learn its results' shapes and its work, without having it do that work.
//!
//! Kernels allocate and loop through their [`Context`](super::Context), so this needs nothing of an
//! op but its kernel.

use std::cell::{Cell, RefCell};

use super::parallel::MIN_CHUNK_WORK;
use crate::tensor::DType;

/// Even a dry run does this much work on integers, which a kernel may need as sizes or indices.
const MAX_INDEX_WORK: usize = 1 << 18;

/// The kinds of inner loop, which get through their work at different rates.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Loop {
    /// Tiles of a matrix multiplication. This kind and the next two are counted in floating-point
    /// operations, those on padding included.
    Gemm,
    /// Tiles that are one vector wide.
    NarrowGemm,
    Dots,
    /// Depthwise convolution and pooling, counted in taps.
    Window,
    /// Any other loop, in the units of [`Context::spend`](super::Context::spend).
    Elements,
}

impl Loop {
    pub const COUNT: usize = 5;
}

/// What a kernel would have done.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    /// For each [`Loop`], the work that stays on one thread, and the work that threads share.
    pub whole: [f64; Loop::COUNT],
    pub split: [f64; Loop::COUNT],
    /// How many loops the threads share.
    pub splits: f64,
    /// The arithmetic of the kernel's matrix multiplications or windows, or else all its work.
    pub operations: f64,
}

impl Tally {
    pub fn elements(&self) -> f64 {
        self.whole[Loop::Elements as usize] + self.split[Loop::Elements as usize]
    }

    /// Whether the kernel has a matrix multiplication or a window.
    pub fn is_heavy(&self) -> bool {
        (0..Loop::Elements as usize).any(|kind| self.whole[kind] + self.split[kind] > 0.0)
    }
}

pub struct DryRun {
    /// The kernel's loops are left out, so the results' elements mean nothing.
    skips_loops: bool,
    tally: RefCell<Tally>,
    /// The next loop's kind, work and operations.
    announced: Cell<Option<(Loop, f64, f64)>>,
    /// How much of what the context has spent is in the tally, or went on allocation.
    explained: Cell<usize>,
    allocated: Cell<usize>,
    /// Whether the latest tensor to be allocated is of integers or booleans.
    is_indexing: Cell<bool>,
}

impl DryRun {
    pub fn new(skips_loops: bool) -> Self {
        let (tally, announced, explained, allocated, is_indexing) = Default::default();
        Self { skips_loops, tally, announced, explained, allocated, is_indexing }
    }

    pub(super) fn announce(&self, kind: Loop, work: f64, operations: f64) {
        self.announced.set(Some((kind, work, operations)));
    }

    /// Whether a loop that fills the latest tensor is to be run.
    pub(super) fn runs(&self, work: usize) -> bool {
        !self.skips_loops || (self.is_indexing.get() && work <= MAX_INDEX_WORK)
    }

    /// Whether to fill in a tensor that a kernel converts or collects, and may go on to look at.
    pub(super) fn writes(&self, elements: usize) -> bool {
        !self.skips_loops || elements <= MAX_INDEX_WORK
    }

    /// Notes a loop of at most `parts` parts. Returns the work to spend on the loop.
    pub(super) fn note_loop(&self, work: usize, parts: usize) -> usize {
        let plain = (Loop::Elements, work as f64, 0.0);
        let (kind, amount, operations) = self.announced.take().unwrap_or(plain);
        let mut tally = self.tally.borrow_mut();
        tally.operations += operations;
        if parts > 1 && work >= 2 * MIN_CHUNK_WORK {
            tally.split[kind as usize] += amount;
            tally.splits += 1.0;
        } else {
            tally.whole[kind as usize] += amount;
        }
        self.explain(work)
    }

    /// Notes an allocation. Returns the work to spend on the allocation.
    pub(super) fn note_allocation(&self, elements: usize, dtype: DType) -> usize {
        let size = dtype.footprint();
        self.is_indexing.set(dtype.is_integer() || dtype == DType::Bool);
        self.allocated.set(self.allocated.get().saturating_add(elements.saturating_mul(size)));
        self.explain(elements)
    }

    fn explain(&self, work: usize) -> usize {
        let work = if self.skips_loops { 0 } else { work };
        self.explained.set(self.explained.get().saturating_add(work));
        work
    }

    /// The tally and the bytes allocated, given all that the context has spent.
    pub fn finish(&self, spent: usize) -> (Tally, usize) {
        let (mut tally, rest) = (*self.tally.borrow(), spent.saturating_sub(self.explained.get()));
        tally.whole[Loop::Elements as usize] += rest as f64;
        if !tally.is_heavy() {
            tally.operations = tally.elements();
        }
        (tally, self.allocated.get())
    }
}
