//! The inner loops of a product: a tile of results held in registers.
#![allow(unsafe_code)]
// Constant indices are what lets the compiler keep the arrays of sums in registers.
#![allow(clippy::needless_range_loop)]

use rten_simd::ops::{BitOps, NumOps};
use rten_simd::{Isa, SimdOp};

use crate::kernels::simd::{Simd, clamp, load_first, store_first};

/// Rows in a full tile.
pub const ROWS: usize = 6;

/// Consecutive elements of a left row, at `offset` from the row's start. A matrix row is one run.
/// A convolution's row is a run for each row of the filter, so it needs no copy of its input.
#[derive(Clone, Copy)]
pub struct Run {
    pub offset: usize,
    pub len: usize,
}

/// Some left rows times one panel of the right operand, over a part of the depth.
#[derive(Clone, Copy)]
pub struct Strip<'a> {
    pub left: *const f32,
    /// Where each row starts in `left`.
    pub rows: &'a [usize],
    pub runs: &'a [Run],
    /// One row of `width` for each element of the runs.
    pub panel: *const f32,
    pub width: usize,
    pub out: *mut f32,
    /// From one row to the next in `out` and `residual`.
    pub stride: usize,
    /// How many columns of the panel exist in `out`.
    pub columns: usize,
    /// Whether `out` holds the sums of an earlier part of the depth.
    pub resume: bool,
    pub bias: Option<*const f32>,
    pub residual: Option<*const f32>,
    pub clamp: Option<(f32, f32)>,
}

impl Strip<'_> {
    /// # Safety
    /// Every pointer must be valid over the extent that its field describes, `width` must be one,
    /// two or four vectors and at least `columns`, and no other thread may touch this part of
    /// `out`.
    pub unsafe fn compute(self, simd: Simd, lanes: usize) {
        let (whole, rest) = self.rows.split_at(self.rows.len() / ROWS * ROWS);
        let skip = whole.len() * self.stride;
        let (out, residual) = (
            self.out.wrapping_add(skip),
            self.residual.map(|residual| residual.wrapping_add(skip)),
        );
        for strip in [Self { rows: whole, ..self }, Self { rows: rest, out, residual, ..self }] {
            macro_rules! by_rows {
                ($vectors:literal) => {
                    match strip.rows.len() {
                        0 => {}
                        1 => simd.run(Tiles::<1, $vectors>(strip)),
                        2 => simd.run(Tiles::<2, $vectors>(strip)),
                        3 => simd.run(Tiles::<3, $vectors>(strip)),
                        4 => simd.run(Tiles::<4, $vectors>(strip)),
                        5 => simd.run(Tiles::<5, $vectors>(strip)),
                        _ => simd.run(Tiles::<ROWS, $vectors>(strip)),
                    }
                };
            }
            match self.columns {
                columns if columns <= lanes => by_rows!(1),
                columns if columns <= 2 * lanes => by_rows!(2),
                _ => by_rows!(4),
            }
        }
    }
}

/// Made only by [`Strip::compute`], whose caller vouches for the pointers.
struct Tiles<'a, const R: usize, const V: usize>(Strip<'a>);

impl<const R: usize, const V: usize> SimdOp for Tiles<'_, R, V> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        let strip = self.0;
        for (index, rows) in strip.rows.as_chunks::<R>().0.iter().enumerate() {
            // SAFETY: see `Strip::compute`. It chose `V` vectors that lie within the panel's width.
            unsafe {
                finish(
                    isa,
                    &strip,
                    index * R * strip.stride,
                    accumulate::<I, R, V>(isa, &strip, rows),
                )
            }
        }
    }
}

#[inline(always)]
unsafe fn accumulate<I: Isa, const R: usize, const V: usize>(
    isa: I,
    strip: &Strip,
    rows: &[usize; R],
) -> [[I::F32; V]; R] {
    let ops = isa.f32();
    // A small tile keeps several sets of sums, or each addition would wait for the one before.
    let ways = const {
        if R * V <= 2 {
            4
        } else if R * V <= 4 {
            2
        } else {
            1
        }
    };
    let mut sums = [[[ops.zero(); V]; R]; 4];
    let mut panel = strip.panel;
    for run in strip.runs {
        let mut left = [strip.left; R];
        for row in 0..R {
            left[row] = strip.left.wrapping_add(rows[row] + run.offset);
        }
        macro_rules! step {
            ($way:expr, $k:expr) => {
                // SAFETY: `$k` is within the run, and the panel has a row for each step.
                unsafe {
                    let mut right = [ops.zero(); V];
                    for vector in 0..V {
                        right[vector] = ops.load_ptr(panel.add(vector * ops.len()));
                    }
                    for row in 0..R {
                        let value = ops.splat(*left[row].add($k));
                        for vector in 0..V {
                            sums[$way][row][vector] =
                                ops.mul_add(value, right[vector], sums[$way][row][vector]);
                        }
                    }
                    panel = panel.add(strip.width);
                }
            };
        }
        let mut k = 0;
        while k + 4 <= run.len {
            step!(0, k);
            step!(1 % ways, k + 1);
            step!(2 % ways, k + 2);
            step!(3 % ways, k + 3);
            k += 4;
        }
        while k < run.len {
            step!(0, k);
            k += 1;
        }
    }
    for way in 1..ways {
        for row in 0..R {
            for vector in 0..V {
                sums[0][row][vector] = ops.add(sums[0][row][vector], sums[way][row][vector]);
            }
        }
    }
    sums[0]
}

#[inline(always)]
unsafe fn finish<I: Isa, const R: usize, const V: usize>(
    isa: I,
    strip: &Strip,
    offset: usize,
    sums: [[I::F32; V]; R],
) {
    // A full tile gets its own copy, in which every count is a constant and no mask is needed.
    let full = V * isa.f32().len();
    // SAFETY: the caller's promise, for the same number of columns either way.
    unsafe {
        if strip.columns == full {
            store(isa, strip, offset, sums, full);
        } else {
            store(isa, strip, offset, sums, strip.columns);
        }
    }
}

#[inline(always)]
unsafe fn store<I: Isa, const R: usize, const V: usize>(
    isa: I,
    strip: &Strip,
    offset: usize,
    mut sums: [[I::F32; V]; R],
    columns: usize,
) {
    let (ops, out) = (isa.f32(), strip.out.wrapping_add(offset));
    let place = |row: usize, stride: usize, vector: usize| {
        (row * stride + vector * ops.len(), columns.saturating_sub(vector * ops.len()))
    };
    macro_rules! add {
        ($term:expr, $stride:expr) => {
            if let Some(term) = $term {
                for row in 0..R {
                    for vector in 0..V {
                        let (at, count) = place(row, $stride, vector);
                        // SAFETY: only the lanes that lie within the strip's columns are read.
                        let value = unsafe { load_first(isa, term.wrapping_add(at), count) };
                        sums[row][vector] = ops.add(sums[row][vector], value);
                    }
                }
            }
        };
    }
    add!(strip.resume.then_some(out.cast_const()), strip.stride);
    add!(strip.bias, 0);
    add!(strip.residual.map(|residual| residual.wrapping_add(offset)), strip.stride);
    if let Some(bounds) = strip.clamp {
        for sum in sums.as_flattened_mut() {
            *sum = clamp(isa, *sum, bounds);
        }
    }
    for row in 0..R {
        for vector in 0..V {
            let (at, count) = place(row, strip.stride, vector);
            // SAFETY: only the lanes that lie within the strip's columns are written.
            unsafe { store_first(isa, sums[row][vector], out.wrapping_add(at), count) };
        }
    }
}

/// Dot products of four left rows with `C` packed columns, vectorized along the depth.
pub struct Dots<'a, const C: usize> {
    pub rows: [&'a [f32]; 4],
    pub runs: &'a [Run],
    pub columns: [&'a [f32]; C],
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
