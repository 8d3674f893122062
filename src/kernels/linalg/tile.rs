//! The inner loops of a matrix multiplication: a tile of results held in registers.
#![allow(unsafe_code)]
// Constant indices are what lets the compiler keep the arrays of sums in registers.
#![allow(clippy::needless_range_loop)]

use rten_simd::ops::{BitOps, NumOps};
use rten_simd::{Isa, SimdOp};

use super::ChannelTerms;
use crate::kernels::simd::{Simd, clamp, load_first, store_first};

/// Rows in a full tile.
pub const ROWS: usize = 6;
/// The floats in a cache line.
const LINE: usize = 16;

/// Consecutive elements of a left row, at `offset` from the row's start. A matrix row is one run.
/// A convolution's row is a run for each row of the filter, so it needs no copy of its input.
#[derive(Clone, Copy)]
pub struct ElementRun {
    pub offset: usize,
    pub len: usize,
}

/// Some left rows times one panel of the right operand, over a part of the depth.
#[derive(Clone, Copy)]
pub struct Strip<'a> {
    pub left: *const f32,
    /// Where each row starts in `left`.
    pub rows: &'a [usize],
    pub runs: &'a [ElementRun],
    /// One row of `width` for each element of the runs.
    pub panel: *const f32,
    pub width: usize,
    /// The distance from one panel to the next.
    pub per_panel: usize,
    pub out: *mut f32,
    /// The distance from one row to the next in `out` and `residual`.
    pub stride: usize,
    /// How many columns of the panel exist in `out`.
    pub columns: usize,
    /// Whether `out` holds the sums of an earlier part of the depth.
    pub resume: bool,
    /// The terms of the strip's own columns.
    pub terms: ChannelTerms<'a>,
    pub residual: Option<*const f32>,
    pub clamp: Option<(f32, f32)>,
    /// Floats that will be wanted next, to fetch from memory meanwhile.
    pub ahead: &'a [f32],
}

/// The part of a range that exists, or else an empty slice at the start. Even to fetch from a page
/// that is not there takes long.
pub fn within(floats: &[f32], start: usize, len: usize) -> &[f32] {
    floats
        .get(start..floats.len().min(start + len))
        .filter(|it| !it.is_empty())
        .unwrap_or(&floats[..0])
}

impl Strip<'_> {
    /// How many panels of `width` a strip of so many rows may span, if they are whole. Few rows are
    /// bound by reading the panels, and several streams arrive faster than one.
    pub fn span(rows: usize, width: usize, lanes: usize) -> usize {
        if rows <= 2 && spans_panel(width / lanes, lanes) { 4 / rows } else { 1 }
    }

    /// # Safety
    /// Every pointer must be valid over the extent that its field describes, `width` must be one,
    /// two or four vectors, `columns` must be at most that or else a whole [span](Self::span), and no
    /// other thread may touch this part of `out`.
    pub unsafe fn compute(&self, simd: Simd, lanes: usize) {
        if self.columns > self.width {
            return match (self.rows.len(), self.width == 2 * lanes) {
                (1, true) => simd.run(Tiles::<1, 8, 2>(self, 0)),
                (1, false) => simd.run(Tiles::<1, 16, 4>(self, 0)),
                (_, true) => simd.run(Tiles::<2, 4, 2>(self, 0)),
                (_, false) => simd.run(Tiles::<2, 8, 4>(self, 0)),
            };
        }
        let whole = self.rows.len() / ROWS * ROWS;
        for rows in [0..whole, whole..self.rows.len()] {
            macro_rules! by_rows {
                ($vectors:literal) => {
                    match rows.len() {
                        0 => {}
                        1 => simd.run(Tiles::<1, $vectors, $vectors>(self, rows.start)),
                        2 => simd.run(Tiles::<2, $vectors, $vectors>(self, rows.start)),
                        3 => simd.run(Tiles::<3, $vectors, $vectors>(self, rows.start)),
                        4 => simd.run(Tiles::<4, $vectors, $vectors>(self, rows.start)),
                        5 => simd.run(Tiles::<5, $vectors, $vectors>(self, rows.start)),
                        _ => simd.run(Tiles::<ROWS, $vectors, $vectors>(self, rows.start)),
                    }
                };
            }
            match self.columns {
                columns if columns <= lanes => by_rows!(1),
                _ if self.width == 2 * lanes => by_rows!(2),
                columns if columns <= 2 * lanes && !spans_panel(2, lanes) => by_rows!(2),
                _ => by_rows!(4),
            }
        }
    }
}

/// Whether tiles of so many vectors are used only on panels of their own width, which is then a
/// constant. They are the widest tiles of AVX2, and of the others.
#[inline(always)]
fn spans_panel(vectors: usize, lanes: usize) -> bool {
    vectors == 4 || (vectors, lanes) == (2, 8)
}

/// The whole tiles from some row on, of `R` rows by `V` vectors, of which each panel has `P`. Made
/// only by [`Strip::compute`], whose caller vouches for the pointers.
struct Tiles<'a, const R: usize, const V: usize, const P: usize>(&'a Strip<'a>, usize);

impl<const R: usize, const V: usize, const P: usize> SimdOp for Tiles<'_, R, V, P> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        let (Self(strip, first), ops) = (self, isa.f32());
        let tiles = strip.rows[first..].as_chunks::<R>().0;
        // The prefetches are spread over the tiles, so that no load has to wait behind them.
        let mut ahead = (strip.ahead.as_ptr(), 0);
        if first == 0 && !strip.ahead.is_empty() {
            let iterations = strip.runs.iter().map(|run| run.len / 4).sum::<usize>() * tiles.len();
            let pace = (strip.ahead.len() as u32 / (iterations as u32).max(1)) as usize;
            ahead.1 = pace.min(lines::<I, V>(isa) * LINE);
        }
        for (index, rows) in tiles.iter().enumerate() {
            let offset = (first + index * R) * strip.stride;
            // The output and the residual arrive in the cache while the sums are made.
            for start in [Some(strip.out.cast_const()), strip.residual].into_iter().flatten() {
                for row in 0..R {
                    for line in 0..lines::<I, V>(isa) {
                        ops.prefetch(start.wrapping_add(offset + row * strip.stride + line * LINE));
                    }
                }
            }
            // SAFETY: see `Strip::compute`. It chose `V` vectors that lie within the panel's width.
            unsafe {
                finish(isa, strip, offset, accumulate::<I, R, V, P>(isa, strip, rows, &mut ahead))
            }
        }
    }
}

/// The cache lines across a tile. As many are fetched ahead for every four steps of the depth.
#[inline(always)]
fn lines<I: Isa, const V: usize>(isa: I) -> usize {
    (V * isa.f32().len()).div_ceil(LINE)
}

#[inline(always)]
unsafe fn accumulate<I: Isa, const R: usize, const V: usize, const P: usize>(
    isa: I,
    strip: &Strip,
    rows: &[usize; R],
    (ahead, pace): &mut (*const f32, usize),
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
    let width = if spans_panel(P, ops.len()) { P * ops.len() } else { strip.width };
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
                        right[vector] = ops.load_ptr(
                            panel.add(vector / P * strip.per_panel + vector % P * ops.len()),
                        );
                    }
                    for row in 0..R {
                        let value = ops.splat(*left[row].add($k));
                        for vector in 0..V {
                            sums[$way][row][vector] =
                                ops.mul_add(value, right[vector], sums[$way][row][vector]);
                        }
                    }
                    panel = panel.add(width);
                }
            };
        }
        for _ in 0..run.len / 4 {
            for line in 0..if V == P { lines::<I, V>(isa) } else { 0 } {
                ops.prefetch(ahead.wrapping_add(line * LINE));
            }
            *ahead = ahead.wrapping_add(*pace);
            step!(0, 0);
            step!(1 % ways, 1);
            step!(2 % ways, 2);
            step!(3 % ways, 3);
            for row in 0..R {
                left[row] = left[row].wrapping_add(4);
            }
        }
        for k in 0..run.len % 4 {
            step!(0, k);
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
        if V > 4 || strip.columns == full {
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
    let place = |row: usize, vector: usize| {
        (row * strip.stride + vector * ops.len(), columns.saturating_sub(vector * ops.len()))
    };
    macro_rules! add {
        ($term:expr) => {
            if let Some(term) = $term {
                for row in 0..R {
                    for vector in 0..V {
                        let (at, count) = place(row, vector);
                        // SAFETY: only the lanes that lie within the strip's columns are read.
                        let value = unsafe { load_first(isa, term.wrapping_add(at), count) };
                        sums[row][vector] = ops.add(sums[row][vector], value);
                    }
                }
            }
        };
    }
    add!(strip.resume.then_some(out.cast_const()));
    // SAFETY: the terms are those of the strip's columns.
    unsafe { strip.terms.apply_to_tile(isa, &mut sums, columns) };
    add!(strip.residual.map(|residual| residual.wrapping_add(offset)));
    if let Some(bounds) = strip.clamp {
        for sum in sums.as_flattened_mut() {
            *sum = clamp(isa, *sum, bounds);
        }
    }
    for row in 0..R {
        for vector in 0..V {
            let (at, count) = place(row, vector);
            // SAFETY: only the lanes that lie within the strip's columns are written.
            unsafe { store_first(isa, sums[row][vector], out.wrapping_add(at), count) };
        }
    }
}

/// Dot products of four left rows with `C` packed columns, vectorized along the depth.
pub struct Dots<'a, const C: usize> {
    pub rows: [&'a [f32]; 4],
    pub runs: &'a [ElementRun],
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
