//! The inner loops of a matrix multiplication that has too few rows or columns for a tile.
#![allow(unsafe_code)]

use std::ops::Range;

use rten_simd::ops::{BitOps, NumOps};
use rten_simd::{Isa, SimdOp};

use super::ElementRun;
use crate::kernels::simd::{Simd, load_first, store_first};

/// Passes `store` the row, the column and the value of each dot product. The rows begin at `starts`, and
/// the columns are `stride` apart in `right`.
pub fn dot_products(
    simd: Simd,
    (left, starts, runs): (&[f32], &[usize], &[ElementRun]),
    (right, stride, columns): (&[f32], usize, Range<usize>),
    mut store: impl FnMut(usize, usize, f32),
) {
    let column_at = |column: usize| &right[column * stride..];
    for (starts, first) in starts.chunks(4).zip((0..).step_by(4)) {
        // A short last group repeats its final row, and drops those results.
        let rows = std::array::from_fn(|row| &left[starts[row.min(starts.len() - 1)]..]);
        let mut keep = |column: usize, sums: &[f32], width: usize| {
            for (row, sums) in sums.chunks(width).take(starts.len()).enumerate() {
                sums.iter().zip(column..).for_each(|(&sum, at)| store(first + row, at, sum));
            }
        };
        for column in columns.clone().step_by(2) {
            if column + 1 < columns.end {
                let columns = [column_at(column), column_at(column + 1)];
                keep(column, simd.run(Dots { rows, runs, columns }).as_flattened(), 2);
            } else {
                let columns = [column_at(column)];
                keep(column, simd.run(Dots { rows, runs, columns }).as_flattened(), 1);
            }
        }
    }
}

/// One left row times a matrix whose rows are read where they lie, `stride` apart.
pub struct WeightedRows<'a> {
    pub weights: &'a [f32],
    pub rows: &'a [f32],
    pub stride: usize,
    pub out: &'a mut [f32],
}

impl SimdOp for WeightedRows<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        let (Self { weights, rows, stride, out }, ops) = (self, isa.f32());
        assert!((weights.len() - 1) * stride + out.len() <= rows.len());
        for (out, first) in out.chunks_mut(4 * ops.len()).zip((0..).step_by(4 * ops.len())) {
            macro_rules! sum {
                ($len:expr) => {{
                    let (mut sums, len) = ([ops.zero(); 4], $len);
                    let place = |at: usize| (at * ops.len(), len.saturating_sub(at * ops.len()));
                    for (row, &weight) in weights.iter().enumerate() {
                        for (vector, sum) in sums.iter_mut().enumerate() {
                            let (at, count) = place(vector);
                            let from = rows.as_ptr().wrapping_add(row * stride + first + at);
                            // SAFETY: the assertion above covers these lanes of every row.
                            let value = unsafe { load_first(isa, from, count) };
                            *sum = ops.mul_add(ops.splat(weight), value, *sum);
                        }
                    }
                    for (vector, sum) in sums.into_iter().enumerate() {
                        let (at, count) = place(vector);
                        // SAFETY: only the slice's own lanes are written.
                        unsafe { store_first(isa, sum, out.as_mut_ptr().wrapping_add(at), count) };
                    }
                }};
            }
            if out.len() == 4 * ops.len() { sum!(4 * ops.len()) } else { sum!(out.len()) }
        }
    }
}

/// Dot products of four left rows with `C` packed columns, vectorized along the depth.
struct Dots<'a, const C: usize> {
    rows: [&'a [f32]; 4],
    runs: &'a [ElementRun],
    columns: [&'a [f32]; C],
}

impl<const C: usize> SimdOp for Dots<'_, C> {
    type Output = [[f32; C]; 4];

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) -> Self::Output {
        let ops = isa.f32();
        let mut sums = [[ops.zero(); C]; 4];
        let mut depth = 0;
        for run in self.runs {
            let (mut rows, mut columns) = (self.rows, self.columns);
            for row in &mut rows {
                *row = &row[run.offset..][..run.len];
            }
            for column in &mut columns {
                *column = &column[depth..][..run.len];
            }
            macro_rules! step {
                ($k:expr, $count:expr) => {
                    for (sums, row) in sums.iter_mut().zip(rows) {
                        for (sum, column) in sums.iter_mut().zip(columns) {
                            // SAFETY: both slices are as long as the run, and `$k + $count` is
                            // within it.
                            unsafe {
                                let a = load_first(isa, row.as_ptr().add($k), $count);
                                let b = load_first(isa, column.as_ptr().add($k), $count);
                                *sum = ops.mul_add(a, b, *sum);
                            }
                        }
                    }
                };
            }
            let mut k = 0;
            while k + ops.len() <= run.len {
                step!(k, ops.len());
                k += ops.len();
            }
            if k < run.len {
                step!(k, run.len - k);
            }
            depth += run.len;
        }
        let mut totals = [[0.0; C]; 4];
        for (total, sum) in totals.as_flattened_mut().iter_mut().zip(sums.as_flattened()) {
            *total = ops.sum(*sum);
        }
        totals
    }
}
