//! Converts the rows of a left operand to the words that a narrow method multiplies.
#![allow(unsafe_code)]

use bytemuck::{cast_slice, cast_slice_mut};
use rten_simd::ops::{BitOps, FloatOps, NumOps};
use rten_simd::{Isa, SimdOp};

use super::tile::RowScale;
use crate::kernels::simd::{Method, Simd, load_first};

/// A row is coarse if its step is more than this share of its mean magnitude. A few outliers have then
/// left the other values hardly any levels. The share is about 0.03 for a normal distribution.
const COARSE: f32 = 0.4;
/// Adding this rounds a float to a whole number, which the lowest bits then hold.
pub const ROUNDER: f32 = (3 << 22) as f32;

/// The least and the greatest of some values and of zero, and the sum of their magnitudes.
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Spread {
    low: f32,
    high: f32,
    total: f32,
}

impl Spread {
    pub fn of(simd: Simd, values: &[f32]) -> Self {
        simd.run(Measure(values))
    }

    pub fn merge(self, other: Self) -> Self {
        let (low, high) = (self.low.min(other.low), self.high.max(other.high));
        Self { low, high, total: self.total + other.total }
    }

    /// The largest magnitude, and the sum of them all.
    pub fn magnitudes(self) -> [f32; 2] {
        [self.high.max(-self.low), self.total]
    }

    /// One level is left over, since the zero and the values are rounded separately.
    pub fn scale(self, method: Method) -> RowScale {
        let scale = self.high * (1.0 / 254.0) - self.low * (1.0 / 254.0);
        match scale {
            _ if self.total.is_nan() || scale.is_infinite() => {
                RowScale { scale: f32::NAN, zero: 0 }
            }
            ..f32::MIN_POSITIVE => RowScale::default(),
            _ => {
                let below = (-self.low * scale.recip() + ROUNDER) - ROUNDER;
                RowScale { scale, zero: method.levels().start + below as i32 }
            }
        }
    }
}

struct Measure<'a>(&'a [f32]);

impl SimdOp for Measure<'_> {
    type Output = Spread;

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) -> Spread {
        let (ops, lanes) = (isa.f32(), isa.f32().len());
        let mut ways = [[ops.zero(); 3]; 2];
        macro_rules! take {
            ($way:expr, $x:expr) => {{
                let (x, [low, high, total]) = ($x, ways[$way]);
                ways[$way] = [ops.min(low, x), ops.max(high, x), ops.add(total, ops.abs(x))];
            }};
        }
        let mut pairs = self.0.chunks_exact(2 * lanes);
        for pair in &mut pairs {
            take!(0, ops.load(pair));
            take!(1, ops.load(&pair[lanes..]));
        }
        for rest in pairs.remainder().chunks(lanes) {
            // SAFETY: only the slice's own lanes are read.
            take!(0, unsafe { load_first(isa, rest.as_ptr(), rest.len()) });
        }
        let [a, b] = ways;
        // These have no NaN to keep, and as integers they are reduced in a few instructions.
        let peak = |x: I::F32| {
            let bits = rten_simd::Simd::to_array(x).into_iter().map(|x| x.to_bits() & !(1 << 31));
            f32::from_bits(bits.fold(0, u32::max))
        };
        Spread {
            low: -peak(ops.min(a[0], b[0])),
            high: peak(ops.max(a[1], b[1])),
            total: ops.sum(ops.add(a[2], b[2])),
        }
    }
}

/// Encodes rows of one depth. An integer method's row is followed by its [`RowScale`].
#[derive(Clone, Copy)]
pub struct Encoder {
    pub simd: Simd,
    pub method: Method,
    pub depth: usize,
}

impl Encoder {
    /// The words that so many elements take.
    pub fn words_for(self, elements: usize) -> usize {
        self.method.steps(elements) * self.method.left_words()
    }

    /// The distance from one encoded row to the next.
    pub fn stride(self) -> usize {
        self.words_for(self.depth) + if self.method.is_integer() { 2 } else { 0 }
    }

    /// Whether the tiles can read rows of `f32` as they are.
    pub fn is_needless(self) -> bool {
        matches!(self.method, Method::WidenedF16 | Method::WidenedBf16)
            && self.depth.is_multiple_of(2)
    }

    pub fn scale_of(self, encoded: &[f32]) -> RowScale {
        cast_slice(&encoded[self.words_for(self.depth)..][..2])[0]
    }

    /// Encodes the rows that begin at `starts`, and tells `is_coarse` the index of each coarse one.
    pub fn rows(
        self,
        from: &[f32],
        starts: &[usize],
        to: &mut [f32],
        is_coarse: &mut dyn FnMut(usize),
    ) {
        let (Self { depth, .. }, len) = (self, starts.len() * self.depth);
        let is_one_run = depth.is_multiple_of(2) && starts.is_sorted_by(|a, b| a + depth == *b);
        if self.method == Method::Bf16 && is_one_run {
            return self.values(&from[starts[0]..][..len], RowScale::default(), &mut to[..len / 2]);
        }
        for (row, (&start, to)) in starts.iter().zip(to.chunks_exact_mut(self.stride())).enumerate()
        {
            if self.row(&from[start..][..depth], to) {
                is_coarse(row);
            }
        }
    }

    /// Returns whether the row is coarse.
    pub fn row(self, from: &[f32], to: &mut [f32]) -> bool {
        let (words, tail) = to.split_at_mut(self.words_for(self.depth));
        // The padding meets weights of zero, but must not be NaN.
        words[words.len() - 1] = 0.0;
        if !self.method.is_integer() {
            self.values(from, RowScale::default(), words);
            return false;
        }
        let spread = Spread::of(self.simd, from);
        let scale = spread.scale(self.method);
        self.values(from, scale, words);
        cast_slice_mut(tail)[0] = scale;
        scale.scale * from.len() as f32 > COARSE * spread.total
    }

    /// Converts consecutive values. Only an integer method uses the scale.
    pub fn values(self, from: &[f32], RowScale { scale, zero }: RowScale, to: &mut [f32]) {
        let (factor, rounder) =
            (if scale > 0.0 { scale.recip() } else { 0.0 }, ROUNDER + zero as f32);
        macro_rules! quantize {
            ($type:ty) => {
                self.simd.vectorize::<f32>(
                    #[inline(always)]
                    move || {
                        for (to, &from) in cast_slice_mut::<_, $type>(to).iter_mut().zip(from) {
                            *to = (from * factor + rounder).to_bits() as $type;
                        }
                    },
                )
            };
        }
        match self.method {
            Method::Vnni | Method::Sdot => quantize!(u8),
            Method::WidenedI8 => quantize!(u16),
            Method::Bf16 => self.simd.to_flushed_bf16(from, &mut cast_slice_mut(to)[..from.len()]),
            _ => to[..from.len()].copy_from_slice(from),
        }
    }

    /// Subtracts from a row what its quantized form stands for.
    pub fn leave_remainder(self, row: &mut [f32], RowScale { scale, zero }: RowScale) {
        let (factor, rounder) = (scale.recip(), ROUNDER + zero as f32);
        row.iter_mut().for_each(|x| *x -= ((*x * factor + rounder) - rounder) * scale);
    }

    /// Encodes a row that is of integers already.
    pub fn integers(self, from: &[i8], to: &mut [f32]) {
        let (words, tail) = to.split_at_mut(self.words_for(self.depth));
        let zero = self.method.levels().start + 128;
        if self.method == Method::WidenedI8 {
            cast_slice_mut::<_, i16>(words)
                .iter_mut()
                .zip(from)
                .for_each(|(to, &x)| *to = x.into());
        } else {
            let pairs = cast_slice_mut::<_, i8>(words).iter_mut().zip(from);
            pairs.for_each(|(to, &x)| *to = x ^ zero as i8);
        }
        cast_slice_mut(tail)[0] = RowScale { scale: 1.0, zero };
    }
}
