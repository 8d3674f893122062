//! The three transforms of a Winograd convolution, across channels.
//!
//! Along each axis, pixels and taps are a polynomial's coefficients, and the points are 0, ±A, ±B
//! and infinity. Only [`super::winograd`] makes these operations, and it vouches for their pointers.
#![allow(unsafe_code)]
// Constant indices are what lets the compiler keep the arrays in registers.
#![allow(clippy::needless_range_loop)]

use rten_simd::ops::{BitOps, NumOps};
use rten_simd::{Isa, SimdOp};

use crate::kernels::linalg::ChannelTerms;
use crate::kernels::simd::Wide;

/// The outputs and the inputs along a tile's side.
pub const OUTPUTS: usize = 4;
pub const SIDE: usize = OUTPUTS + 2;
pub const POINTS: usize = SIDE * SIDE;

/// Nearly reciprocal points round several times less than the usual 1 and 2. Their powers are exact.
const A: f32 = 0.625;
const B: f32 = 1.5;
const AA: f32 = A * A;
const BB: f32 = B * B;

/// A pointer to the floats at the first point, and the distance from one point's floats to the
/// next.
#[derive(Clone, Copy)]
pub struct PointPtr {
    pub start: *mut f32,
    pub stride: usize,
}

impl PointPtr {
    #[inline(always)]
    pub fn at(self, point: usize) -> *mut f32 {
        self.start.wrapping_add(point * self.stride)
    }
}

#[inline(always)]
fn of_taps<I: Isa>([a, b, c]: [Wide<I>; 3]) -> [Wide<I>; SIDE] {
    let (near, far) = (a.plus(c, AA), a.plus(c, BB));
    [a, near.plus(b, A), near.plus(b, -A), far.plus(b, B), far.plus(b, -B), c]
}

/// Each row has the coefficients of the polynomial whose roots are the other finite points.
#[inline(always)]
fn of_pixels<I: Isa>(d: [Wide<I>; SIDE]) -> [Wide<I>; SIDE] {
    let (near_even, near_odd) = (d[4].plus(d[2], -BB), d[3].plus(d[1], -BB));
    let (far_even, far_odd) = (d[4].plus(d[2], -AA), d[3].plus(d[1], -AA));
    [
        near_even.plus(d[2].plus(d[0], -BB), -AA),
        near_even.plus(near_odd, A),
        near_even.plus(near_odd, -A),
        far_even.plus(far_odd, B),
        far_even.plus(far_odd, -B),
        d[5].plus(d[3], -BB).plus(near_odd, -AA),
    ]
}

/// Transforms the sums back to outputs, and divides by the value of each polynomial of
/// [`of_pixels`] at its own point.
#[inline(always)]
fn to_outputs<I: Isa>(m: [Wide<I>; SIDE]) -> [Wide<I>; OUTPUTS] {
    const NEAR: f32 = 0.5 / (AA * (AA - BB));
    const FAR: f32 = 0.5 / (BB * (BB - AA));
    let (near_even, near_odd, far_even, far_odd) =
        (m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]);
    [
        (m[0] * (1.0 / (AA * BB))).plus(near_even, NEAR).plus(far_even, FAR),
        (near_odd * (NEAR * A)).plus(far_odd, FAR * B),
        (near_even * (NEAR * AA)).plus(far_even, FAR * BB),
        m[5].plus(near_odd, NEAR * (AA * A)).plus(far_odd, FAR * (BB * B)),
    ]
}

/// An array of `$len` items, made without a closure, which might not be inlined.
macro_rules! array {
    ($len:expr, $blank:expr, |$index:ident| $item:expr) => {{
        let mut items = [$blank; $len];
        for $index in 0..$len {
            items[$index] = $item;
        }
        items
    }};
}

/// Transforms `len` weights of each tap, which are whole vectors.
pub struct TransformFilter<'a> {
    pub from: &'a [f32],
    pub per_tap: usize,
    pub len: usize,
    pub to: PointPtr,
}

impl SimdOp for TransformFilter<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        let (Self { from, per_tap, len, to }, lanes) = (self, isa.f32().len());
        let (from, zero) = (from[..8 * per_tap + len].as_ptr(), Wide::<I>::splat(isa, 0.0));
        for at in (0..len).step_by(lanes) {
            // SAFETY: the slicing bounds the reads, and `to` has `len` floats at each point.
            unsafe {
                let columns = array!(3, [zero; SIDE], |x| of_taps(array!(3, zero, |y| {
                    Wide::load(isa, from.add((3 * y + x) * per_tap + at), 0, lanes)
                })));
                let mut to = PointPtr { start: to.start.add(at), ..to };
                for y in 0..SIDE {
                    for value in of_taps([columns[0][y], columns[1][y], columns[2][y]]) {
                        value.store(to.start, 0, lanes);
                        to.start = to.at(1);
                    }
                }
            }
        }
    }
}

/// Transforms one tile of the input. Each part of `depth` channels goes to the next 36 places of
/// `to`.
pub struct TransformTile<'a> {
    pub pixels: &'a [*const f32; POINTS],
    pub channels: usize,
    pub depth: usize,
    pub to: PointPtr,
}

impl SimdOp for TransformTile<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        let (Self { pixels, channels, depth, to }, lanes) = (self, isa.f32().len());
        let zero = Wide::<I>::splat(isa, 0.0);
        for (part, first) in (0..channels).step_by(depth).enumerate() {
            for at in (first..channels.min(first + depth)).step_by(lanes) {
                // SAFETY: each pixel has that many channels, and `depth` is whole vectors.
                unsafe {
                    let columns = array!(SIDE, [zero; SIDE], |x| {
                        of_pixels(array!(SIDE, zero, |y| {
                            Wide::load(isa, pixels[SIDE * y + x].add(at), 0, channels - at)
                        }))
                    });
                    let mut to = PointPtr { start: to.at(part * POINTS).add(at - first), ..to };
                    for y in 0..SIDE {
                        for value in of_pixels(array!(SIDE, zero, |x| columns[x][y])) {
                            value.store(to.start, 0, lanes);
                            to.start = to.at(1);
                        }
                    }
                }
            }
        }
    }
}

/// Finishes the rows and columns of one tile that exist. Gives whether all its sums were finite.
pub struct FromPoints<'a> {
    pub sums: PointPtr,
    pub channels: usize,
    pub size: [usize; 2],
    /// The distances from one row and one column to the next, in `out` and `residual`.
    pub strides: [usize; 2],
    pub out: *mut f32,
    pub terms: ChannelTerms<'a>,
    /// The index in `terms` of the first channel.
    pub first: usize,
    pub residual: Option<*const f32>,
    pub clamp: Option<(f32, f32)>,
}

impl SimdOp for FromPoints<'_> {
    type Output = bool;

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) -> bool {
        let (lanes, zero) = (isa.f32().len(), Wide::<I>::splat(isa, 0.0));
        let bounds = self.clamp.unwrap_or((f32::NEG_INFINITY, f32::INFINITY));
        let mut nothing = zero;
        for at in (0..self.channels).step_by(lanes) {
            let count = self.channels - at;
            // SAFETY: the sums are whole vectors, and of the rest only what exists is touched.
            unsafe {
                let columns = array!(SIDE, [zero; OUTPUTS], |x| {
                    to_outputs(array!(SIDE, zero, |y| {
                        Wide::load(isa, self.sums.at(SIDE * y + x).add(at), 0, lanes)
                    }))
                });
                let terms = self.terms.range(self.first + at, count);
                for y in 0..self.size[0].min(OUTPUTS) {
                    let mut row = to_outputs(array!(SIDE, zero, |x| columns[x][y]));
                    nothing = nothing.plus((row[0] + row[1]) + (row[2] + row[3]), 0.0);
                    terms.apply_to_pixels(isa, &mut row, count);
                    for x in 0..OUTPUTS {
                        if x < self.size[1] {
                            let place = y * self.strides[0] + x * self.strides[1] + at;
                            let mut value = row[x];
                            if let Some(residual) = self.residual {
                                value = value + Wide::load(isa, residual.add(place), 0, count);
                            }
                            value.clamp(bounds).store(self.out.add(place), 0, count);
                        }
                    }
                }
            }
        }
        isa.f32().sum(nothing.parts[0]) == 0.0
    }
}

/// The three transforms along one axis, for a filter of any length, as matrices.
pub struct TransformMatrices {
    pub filter: [[f32; SIDE]; SIDE],
    pub pixels: [[f32; SIDE]; SIDE],
    pub outputs: [[f32; SIDE]; SIDE],
}

impl TransformMatrices {
    pub fn new(taps: usize) -> Self {
        let (finite, infinity) = ([0.0, A, -A, B, -B], SIDE - 1);
        let [mut filter, mut pixels, mut outputs] = [[[0.0; SIDE]; SIDE]; 3];
        for point in 0..SIDE {
            pixels[point][0] = 1.0;
            let others = (0..infinity).filter(|&other| other != point).map(|other| finite[other]);
            for root in others.clone() {
                let old = pixels[point];
                let lower = |power: usize| power.checked_sub(1).map_or(0.0, |power| old[power]);
                pixels[point] = std::array::from_fn(|power| lower(power) - root * old[power]);
            }
            let Some(&x) = finite.get(point) else { break };
            let value: f32 = others.map(|root| x - root).product();
            for power in 0..SIDE {
                filter[point][power] = x.powi(power as i32);
                outputs[power][point] = x.powi(power as i32) / value;
            }
        }
        (filter[infinity][taps - 1], outputs[SIDE - taps][infinity]) = (1.0, 1.0);
        Self { filter, pixels, outputs }
    }
}

/// Fills `out` with the sum of the rows, each times its factor. Returns whether every sum was
/// finite.
pub struct LinearCombination<'a> {
    pub rows: [&'a [f32]; SIDE],
    pub factors: [f32; SIDE],
    pub out: &'a mut [f32],
}

impl SimdOp for LinearCombination<'_> {
    type Output = bool;

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) -> bool {
        let (Self { rows, factors, out }, lanes) = (self, isa.f32().len());
        assert!(rows.iter().all(|row| row.len() >= out.len()));
        let mut nothing = Wide::<I>::splat(isa, 0.0);
        for at in (0..out.len()).step_by(lanes) {
            let count = out.len() - at;
            // SAFETY: all the slices have these lanes.
            unsafe {
                let mut sum = Wide::<I>::splat(isa, 0.0);
                for row in 0..SIDE {
                    sum = sum
                        .plus(Wide::load(isa, rows[row].as_ptr().add(at), 0, count), factors[row]);
                }
                nothing = nothing.plus(sum, 0.0);
                sum.store(out.as_mut_ptr().add(at), 0, count);
            }
        }
        isa.f32().sum(nothing.parts[0]) == 0.0
    }
}
