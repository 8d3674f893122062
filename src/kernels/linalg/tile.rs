//! The inner loops of a matrix multiplication: a tile of results held in registers.
#![allow(unsafe_code)]
// Constant indices are what lets the compiler keep the arrays of sums in registers.
#![allow(clippy::needless_range_loop)]

use std::hint::black_box;

use rten_simd::ops::{BitOps, NumOps, ToFloat};
use rten_simd::{Isa, Simd as _};

use super::ChannelTerms;
use crate::kernels::simd::{
    Dot, DotOp, Method, Simd, Sums, Vector, clamp, load_first, store_first, widest_tile,
};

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

/// A quantized row stands for `scale * (integers - zero)`.
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct RowScale {
    pub scale: f32,
    pub zero: i32,
}

/// What turns a strip's sums of integers into its results.
#[derive(Clone, Copy)]
pub struct Scales<'a> {
    pub rows: &'a [RowScale],
    /// For each column of the panels, the sum of its integers.
    pub totals: *const i32,
    /// The same for its scale. Without scales, the results are integers.
    pub columns: Option<*const f32>,
}

/// Some left rows times one panel of the right operand, over a part of the depth. All distances are in
/// [words](crate::kernels::simd::Dot), but a run's length is in rows of the panel.
#[derive(Clone, Copy)]
pub struct Strip<'a> {
    pub method: Method,
    /// Only the integer methods have these. They never `resume`.
    pub scales: Option<Scales<'a>>,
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

impl<'a> Strip<'a> {
    /// A plain product of `f32`, which overwrites `columns` in each row of `out`.
    pub fn plain(
        (left, rows, runs): (*const f32, &'a [usize], &'a [ElementRun]),
        (panel, width): (*const f32, usize),
        (out, stride, columns): (*mut f32, usize, usize),
    ) -> Self {
        Self {
            method: Method::F32,
            scales: None,
            left,
            rows,
            runs,
            panel,
            width,
            per_panel: 0,
            out,
            stride,
            columns,
            resume: false,
            terms: ChannelTerms::default(),
            residual: None,
            clamp: None,
            ahead: &[],
        }
    }

    /// How many panels of `width` a strip of so many rows may span, if they are whole. Few rows are
    /// bound by reading the panels, and several streams arrive faster than one.
    pub fn span(rows: usize, width: usize, lanes: usize) -> usize {
        if rows <= 2 && width == widest_tile(lanes) * lanes { 4 / rows } else { 1 }
    }

    /// # Safety
    /// Every pointer must be valid over the extent that its field describes, and no other thread may
    /// touch this part of `out`. `width` must be that of the widest tile, or one or two vectors if the
    /// method has narrow tiles. `columns` must be at most that, or else a whole [span](Self::span).
    pub unsafe fn compute(&self, simd: Simd) {
        let (method, lanes) = (self.method, simd.lanes());
        if self.columns > self.width {
            return match (self.rows.len(), self.width == 2 * lanes) {
                (1, true) => method.run(simd, Tiles::<1, 8, 2>(self, 0)),
                (1, false) => method.run(simd, Tiles::<1, 16, 4>(self, 0)),
                (_, true) => method.run(simd, Tiles::<2, 4, 2>(self, 0)),
                (_, false) => method.run(simd, Tiles::<2, 8, 4>(self, 0)),
            };
        }
        let whole = self.rows.len() / ROWS * ROWS;
        let columns = if method.has_narrow_tiles(lanes) { self.columns } else { self.width };
        for rows in [0..whole, whole..self.rows.len()] {
            macro_rules! by_rows {
                ($vectors:literal) => {
                    match rows.len() {
                        0 => {}
                        1 => method.run(simd, Tiles::<1, $vectors, $vectors>(self, rows.start)),
                        2 => method.run(simd, Tiles::<2, $vectors, $vectors>(self, rows.start)),
                        3 => method.run(simd, Tiles::<3, $vectors, $vectors>(self, rows.start)),
                        4 => method.run(simd, Tiles::<4, $vectors, $vectors>(self, rows.start)),
                        5 => method.run(simd, Tiles::<5, $vectors, $vectors>(self, rows.start)),
                        _ => method.run(simd, Tiles::<ROWS, $vectors, $vectors>(self, rows.start)),
                    }
                };
            }
            match columns {
                _ if columns <= lanes => by_rows!(1),
                _ if self.width == 2 * lanes => by_rows!(2),
                _ if columns <= 2 * lanes && widest_tile(lanes) > 2 => by_rows!(2),
                _ => by_rows!(4),
            }
        }
    }
}

const fn lanes_of<D: Dot>() -> usize {
    size_of::<Vector<D>>() / size_of::<f32>()
}

/// The whole tiles from some row on, of `R` rows by `V` vectors, of which each panel has `P`. Made
/// only by [`Strip::compute`], whose caller vouches for the pointers.
struct Tiles<'a, const R: usize, const V: usize, const P: usize>(&'a Strip<'a>, usize);

impl<const R: usize, const V: usize, const P: usize> DotOp for Tiles<'_, R, V, P> {
    #[inline(always)]
    fn eval<D: Dot>(self, dot: D) {
        // The tiles that are never chosen are not compiled. Tests check the widest on every machine.
        if const {
            let widest = widest_tile(lanes_of::<D>());
            P == widest || (V == P && D::HAS_NARROW_TILES && (P < widest || cfg!(test)))
        } {
            self.each(dot)
        } else {
            unreachable!("the method has no such tile")
        }
    }
}

impl<const R: usize, const V: usize, const P: usize> Tiles<'_, R, V, P> {
    #[inline(always)]
    fn each<D: Dot>(self, dot: D) {
        let (Self(strip, first), ops) = (self, dot.isa().f32());
        let tiles = strip.rows[first..].as_chunks::<R>().0;
        // The prefetches are spread over the tiles, so that no load has to wait behind them.
        let mut ahead = (strip.ahead.as_ptr(), 0);
        if first == 0 && !strip.ahead.is_empty() {
            let steps = strip.runs.iter().map(|run| run.len * D::PARTS / 4).sum::<usize>();
            let pace = (strip.ahead.len() as u32 / ((steps * tiles.len()) as u32).max(1)) as usize;
            ahead.1 = pace.min(lines::<D, V>() * LINE);
        }
        for (index, rows) in tiles.iter().enumerate() {
            let row = first + index * R;
            // The output and the residual arrive in the cache while the sums are made.
            for start in [Some(strip.out.cast_const()), strip.residual].into_iter().flatten() {
                for row in row..row + R {
                    for line in 0..lines::<D, V>() {
                        ops.prefetch(start.wrapping_add(row * strip.stride + line * LINE));
                    }
                }
            }
            // The next tile's rows may be in another core's cache.
            let below = strip.rows.get(row + R).map_or(0, |next| next.wrapping_sub(rows[0]));
            // SAFETY: see `Strip::compute`. It chose `V` vectors that lie within the panel's width.
            unsafe {
                finish(
                    dot,
                    strip,
                    row,
                    accumulate::<D, R, V, P>(dot, strip, rows, below, &mut ahead),
                )
            }
        }
    }
}

/// The cache lines across a tile. As many are fetched ahead for every four multiply-adds of a sum.
const fn lines<D: Dot, const V: usize>() -> usize {
    (V * lanes_of::<D>()).div_ceil(LINE)
}

#[inline(always)]
unsafe fn accumulate<D: Dot, const R: usize, const V: usize, const P: usize>(
    dot: D,
    strip: &Strip,
    rows: &[usize; R],
    below: usize,
    (ahead, pace): &mut (*const f32, usize),
) -> [[Vector<D>; V]; R] {
    let ops = dot.isa().f32();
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
    let width =
        if const { P == widest_tile(lanes_of::<D>()) } { P * ops.len() } else { strip.width };
    for run in strip.runs {
        let mut left = [strip.left; R];
        for row in 0..R {
            left[row] = strip.left.wrapping_add(rows[row] + run.offset);
        }
        macro_rules! step {
            ($way:expr, $k:expr, $part:expr) => {
                // SAFETY: `$k` is within the run, and the panel has a row for each step.
                unsafe {
                    // Without this barrier, the compiler widens words early or keeps them for their
                    // next part, in registers that the sums need.
                    if const { D::PARTS > 1 && R > 2 } {
                        black_box(());
                    }
                    let mut right = [ops.zero(); V];
                    for vector in 0..V {
                        let at = panel.add(vector / P * strip.per_panel + vector % P * ops.len());
                        right[vector] = dot.right(ops.load_ptr(at), $part);
                    }
                    for row in 0..R {
                        let value = dot.left(left[row].add($k * D::LEFT_WORDS), $part);
                        for vector in 0..V {
                            sums[$way][row][vector] =
                                dot.mul_add(value, right[vector], sums[$way][row][vector]);
                        }
                    }
                    if $part + 1 == D::PARTS {
                        panel = panel.add(width);
                    }
                }
            };
        }
        let unrolled = 4 / D::PARTS;
        for _ in 0..run.len / unrolled {
            for line in 0..if V == P { lines::<D, V>() } else { 0 } {
                ops.prefetch(ahead.wrapping_add(line * LINE));
            }
            *ahead = ahead.wrapping_add(*pace);
            for row in 0..if R == ROWS && V == 4 { R } else { 0 } {
                ops.prefetch(left[row].wrapping_add(below));
            }
            step!(0, 0, 0);
            step!(1 % ways, 1 / D::PARTS, 1 % D::PARTS);
            step!(2 % ways, 2 / D::PARTS, 2 % D::PARTS);
            step!(3 % ways, 3 / D::PARTS, 3 % D::PARTS);
            for row in 0..R {
                left[row] = left[row].wrapping_add(unrolled * D::LEFT_WORDS);
            }
        }
        for k in 0..run.len % unrolled {
            for part in 0..D::PARTS {
                step!(0, k, part);
            }
        }
    }
    for way in 1..ways {
        for row in 0..R {
            for vector in 0..V {
                sums[0][row][vector] = dot.add(sums[0][row][vector], sums[way][row][vector]);
            }
        }
    }
    sums[0]
}

#[inline(always)]
unsafe fn finish<D: Dot, const R: usize, const V: usize>(
    dot: D,
    strip: &Strip,
    row: usize,
    mut sums: [[Vector<D>; V]; R],
) {
    let (full, offset) = (V * lanes_of::<D>(), row * strip.stride);
    // SAFETY: the caller's promise, for the same number of columns either way.
    unsafe {
        if const { matches!(D::SUMS, Sums::Integers) }
            && let Some(scales) = &strip.scales
        {
            dequantize(dot.isa(), scales, row, &mut sums);
        }
        // A full tile gets its own copy, in which every count is a constant and no mask is needed.
        if const { V > 4 } || strip.columns == full {
            store::<D, R, V, true>(dot, strip, offset, sums);
        } else {
            // These sums are a copy, since masked loops may leave them in memory.
            store::<D, R, V, false>(dot, strip, offset, black_box(sums));
        }
    }
}

/// # Safety
/// The scales must cover `V` vectors of columns.
#[inline(always)]
unsafe fn dequantize<I: Isa, const R: usize, const V: usize>(
    isa: I,
    scales: &Scales,
    first: usize,
    sums: &mut [[I::F32; V]; R],
) {
    let (floats, integers, rows) = (isa.f32(), isa.i32(), &scales.rows[first..][..R]);
    for vector in 0..V {
        let at = vector * floats.len();
        // SAFETY: the caller's promise.
        let totals = unsafe { integers.load_ptr(scales.totals.add(at)) };
        for row in 0..R {
            let excess = integers.mul(totals, integers.splat(rows[row].zero));
            let exact = integers.sub(sums[row][vector].reinterpret_cast(), excess);
            sums[row][vector] = exact.reinterpret_cast();
        }
        let Some(columns) = scales.columns else { continue };
        // SAFETY: the caller's promise.
        let columns = unsafe { floats.load_ptr(columns.add(at)) };
        for row in 0..R {
            let sum = integers.to_float(sums[row][vector].reinterpret_cast());
            sums[row][vector] = floats.mul(floats.mul(sum, columns), floats.splat(rows[row].scale));
        }
    }
}

#[inline(always)]
unsafe fn store<D: Dot, const R: usize, const V: usize, const IS_FULL: bool>(
    dot: D,
    strip: &Strip,
    offset: usize,
    mut sums: [[Vector<D>; V]; R],
) {
    let columns = if IS_FULL { V * lanes_of::<D>() } else { strip.columns };
    let (isa, out) = (dot.isa(), strip.out.wrapping_add(offset));
    let (ops, lanes) = (isa.f32(), lanes_of::<D>());
    let place = |row: usize, vector: usize| {
        (row * strip.stride + vector * lanes, columns.saturating_sub(vector * lanes))
    };
    macro_rules! add {
        ($by:ident, $term:expr) => {
            if let Some(term) = $term {
                for row in 0..R {
                    for vector in 0..V {
                        let (at, count) = place(row, vector);
                        // SAFETY: only the lanes that lie within the strip's columns are read.
                        let value = unsafe { load_first(isa, term.wrapping_add(at), count) };
                        sums[row][vector] = $by.add(sums[row][vector], value);
                    }
                }
            }
        };
    }
    if const { !matches!(D::SUMS, Sums::Integers) } {
        add!(dot, strip.resume.then_some(out.cast_const()));
    }
    if const { !matches!(D::SUMS, Sums::Doubles) } {
        // SAFETY: the terms are those of the strip's columns.
        unsafe { strip.terms.apply_to_tile(isa, &mut sums, columns) };
        add!(ops, strip.residual.map(|residual| residual.wrapping_add(offset)));
        if let Some(bounds) = strip.clamp {
            for sum in sums.as_flattened_mut() {
                *sum = clamp(isa, *sum, bounds);
            }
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
