//! Constants that are added to and multiplied into each channel of a result.
#![allow(unsafe_code)]
// Constant indices are what lets the compiler keep the arrays of sums in registers.
#![allow(clippy::needless_range_loop)]

use rten_simd::Isa;
use rten_simd::ops::{BitOps, NumOps};

use crate::error::Result;
use crate::kernels::base::Context;
use crate::kernels::simd::{Wide, load_first};
use crate::tensor::Tensor;

/// `((x + rows[0]) * rows[1] + rows[2]) * rows[3] + rows[4]` and so on, for no rows or an odd number.
///
/// Every step rounds by itself, so the result has the bits that separate ops would give.
#[derive(Clone, Copy, Default)]
pub struct ChannelTerms<'a> {
    /// The rows, from the first channel that is wanted.
    values: &'a [f32],
    channels: usize,
}

impl<'a> ChannelTerms<'a> {
    /// Reads the terms from a matrix with a column for each channel.
    pub fn new(rows: &'a Tensor) -> Self {
        Self { values: rows.words(), channels: rows.shape()[1] }
    }

    pub fn fits(&self, channels: usize) -> bool {
        self.values.is_empty() || self.channels == channels
    }

    /// The terms of `count` channels from `first` on. It panics unless those channels exist.
    #[inline(always)]
    pub fn range(self, first: usize, count: usize) -> Self {
        if self.values.is_empty() {
            return self;
        }
        assert!(first + count <= self.channels);
        Self { values: &self.values[first..], ..self }
    }

    /// The matrix for a result whose last axis holds the channels of `pixels` pixels.
    pub fn repeat(&self, cx: &Context, pixels: usize) -> Result<Tensor> {
        let (rows, len) = (self.values.chunks(self.channels.max(1)), pixels * self.channels);
        cx.collect(&[rows.len(), len], rows.flat_map(|row| row.iter().cycle().take(len).copied()))
    }

    /// Applies the terms to a run of results, of which the first has the flat index `start`.
    #[inline(always)]
    pub fn apply(&self, start: usize, mut values: &mut [f32]) {
        let Some(mut column) = start.checked_rem(self.channels).filter(|_| !self.values.is_empty())
        else {
            return;
        };
        while let Some(part @ [_, ..]) =
            values.split_off_mut(..values.len().min(self.channels - column))
        {
            for (index, row) in self.values.chunks(self.channels).enumerate() {
                let pairs = part.iter_mut().zip(&row[column..]);
                if index % 2 == 0 {
                    pairs.for_each(|(value, term)| *value += term);
                } else {
                    pairs.for_each(|(value, factor)| *value *= factor);
                }
            }
            column = 0;
        }
    }

    /// Applies the terms to `R` pixels of `V` vectors, of which `count` lanes in all are channels.
    ///
    /// # Safety
    /// The terms must be the [range](Self::range) of those channels.
    #[inline(always)]
    pub unsafe fn apply_to_tile<I: Isa, const R: usize, const V: usize>(
        &self,
        isa: I,
        sums: &mut [[I::F32; V]; R],
        count: usize,
    ) {
        let (ops, mut at) = (isa.f32(), 0);
        macro_rules! next_row {
            ($method:ident) => {
                for vector in 0..V {
                    let from = self.values.as_ptr().wrapping_add(at + vector * ops.len());
                    let lanes = count.saturating_sub(vector * ops.len());
                    // SAFETY: the row exists, and only the lanes of the caller's channels are read.
                    let term = unsafe { load_first(isa, from, lanes) };
                    for row in 0..R {
                        sums[row][vector] = ops.$method(sums[row][vector], term);
                    }
                }
                at += self.channels;
            };
        }
        if !self.values.is_empty() {
            next_row!(add);
        }
        while at + self.channels < self.values.len() {
            next_row!(mul);
            next_row!(add);
        }
    }

    /// Applies the terms to `R` pixels of one vector.
    ///
    /// # Safety
    /// As for [`Self::apply_to_tile`].
    #[inline(always)]
    pub unsafe fn apply_to_pixels<I: Isa, const R: usize>(
        &self,
        isa: I,
        pixels: &mut [Wide<I>; R],
        count: usize,
    ) {
        let mut tile = [pixels[0].parts; R];
        for row in 0..R {
            tile[row] = pixels[row].parts;
        }
        // SAFETY: the caller's promise.
        unsafe { self.apply_to_tile(isa, &mut tile, count) };
        for row in 0..R {
            pixels[row].parts = tile[row];
        }
    }
}
