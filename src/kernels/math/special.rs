//! The transcendental functions that networks spend their time in, on several vectors at once.
#![allow(unsafe_code)]

use rten_simd::ops::BitOps;
use rten_simd::{Isa, SimdOp};

use crate::kernels::simd::{Simd, Wide};

/// How many vectors go through a function together.
const TOGETHER: usize = 4;

pub trait VectorFunction: Sized + Default {
    fn at<I: Isa, const N: usize>(x: Wide<I, N>) -> Wide<I, N>;

    fn apply(simd: Simd, values: &mut [f32]) {
        simd.run(InPlace(Self::default(), values));
    }
}

struct InPlace<'a, C>(C, &'a mut [f32]);

impl<C: VectorFunction> SimdOp for InPlace<'_, C> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        let lanes = isa.f32().len();
        let mut groups = self.1.chunks_exact_mut(TOGETHER * lanes);
        for group in &mut groups {
            let at = group.as_mut_ptr();
            // SAFETY: the group is that many whole vectors.
            unsafe {
                C::at(Wide::<I, TOGETHER>::load(isa, at, lanes, lanes)).store(at, lanes, lanes)
            }
        }
        for vector in groups.into_remainder().chunks_mut(lanes) {
            let (at, count) = (vector.as_mut_ptr(), vector.len());
            // SAFETY: only the slice's own lanes are touched.
            unsafe { C::at(Wide::<I>::load(isa, at, 0, count)).store(at, 0, count) }
        }
    }
}

/// `exp(x)` where `x` is not positive, with zero for a denormal result.
#[inline(always)]
fn decay<I: Isa, const N: usize>(x: Wide<I, N>) -> Wide<I, N> {
    // Adding this rounds to a whole number, and leaves that with its bias in the lowest bits.
    const SHIFT: f32 = (3 << 22) as f32 + 127.0;
    const LN_2: [f32; 2] = [355.0 / 512.0, (std::f64::consts::LN_2 - 355.0 / 512.0) as f32];
    // A least-squares fit, for up to half of ln 2 either way.
    const SERIES: [f32; 7] =
        [1.0, 1.0, 0.499_999_88, 0.166_665_18, 0.041_669_533, 0.008_368_921_5, 0.001_375_140_9];
    let shifted = x.all(SHIFT).plus(x, std::f32::consts::LOG2_E);
    let doublings = shifted - SHIFT;
    let rest = x.plus(doublings, -LN_2[0]).plus(doublings, -LN_2[1]);
    x.if_below(-87.336, x.all(0.0), rest.polynomial(SERIES) * shifted.low_bits_as_exponent())
}

/// An odd function that is `x P(x²) / Q(x²)` up to `limit`, and beyond that rounds to 1. The fits
/// have the least greatest relative error, which is below 4e-7 with rounding.
#[inline(always)]
fn saturating<I: Isa, const N: usize, const TERMS: usize>(
    x: Wide<I, N>,
    limit: f32,
    [p, q]: [[f32; TERMS]; 2],
) -> Wide<I, N> {
    let square = x * x;
    let ratio = x * square.polynomial(p) / square.polynomial(q);
    square.if_below(limit * limit, ratio, x).clamp((-1.0, 1.0))
}

#[derive(Default)]
pub struct Tanh;

impl VectorFunction for Tanh {
    #[inline(always)]
    fn at<I: Isa, const N: usize>(x: Wide<I, N>) -> Wide<I, N> {
        let p = [1.0, 0.134_004_67, 0.003_518_743_7, 2.099_382_8e-5, 1.389_763e-8];
        let q = [1.0, 0.467_337_88, 0.025_964_892, 3.323_647_5e-4, 7.996_526e-7];
        saturating(x, 8.7, [p, q])
    }
}

#[derive(Default)]
pub struct Erf;

impl VectorFunction for Erf {
    #[inline(always)]
    fn at<I: Isa, const N: usize>(x: Wide<I, N>) -> Wide<I, N> {
        let slope = std::f32::consts::FRAC_2_SQRT_PI;
        let p = [slope, 0.187_560_77, 0.052_444_678, 3.661_816_7e-3, 2.858_263e-4, 2.116_738_6e-6];
        let q = [1.0, 0.499_554_28, 0.112_998_31, 0.014_760_632, 1.143_327_8e-3, 3.882_661_6e-5];
        saturating(x, 3.84, [p, q])
    }
}

#[derive(Default)]
pub struct Sigmoid;

impl VectorFunction for Sigmoid {
    #[inline(always)]
    fn at<I: Isa, const N: usize>(x: Wide<I, N>) -> Wide<I, N> {
        let small = decay(-x.abs());
        x.if_below(0.0, small, x.all(1.0)) / (small + 1.0)
    }
}

#[derive(Default)]
pub struct Erfc;

impl VectorFunction for Erfc {
    #[inline(always)]
    fn at<I: Isa, const N: usize>(x: Wide<I, N>) -> Wide<I, N> {
        // With t = 2 / (2 + x), erfc(x) = t P(t) exp(-x²). P is a least-squares fit whose relative
        // error is 6e-8 for x up to 10.2, beyond which the result underflows.
        const P: [f32; 9] = [
            0.282_082_14,
            0.282_458,
            0.242_447_57,
            0.205_491_74,
            -0.033_721_5,
            0.288_999_6,
            -0.497_266_08,
            0.289_662_66,
            -0.060_154_162,
        ];
        let t = x.all(2.0) / (x.abs() + 2.0);
        let tail = t * t.polynomial(P) * decay(-(x * x));
        x.if_below(0.0, x.all(2.0) - tail, tail)
    }
}

/// Replaces each row of `len` values by its softmax.
pub fn softmax_rows(simd: Simd, values: &mut [f32], len: usize) {
    let (groups, rest) = values.split_at_mut(values.len() - values.len() % (TOGETHER * len));
    simd.run(Softmax::<TOGETHER>(groups, len));
    simd.run(Softmax::<1>(rest, len));
}

/// The softmax of `N` rows at a time.
struct Softmax<'a, const N: usize>(&'a mut [f32], usize);

impl<const N: usize> SimdOp for Softmax<'_, N> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        let (Self(values, len), lanes) = (self, isa.f32().len());
        let (whole, tail) = (len - len % lanes, len % lanes);
        for rows in values.chunks_exact_mut(N * len) {
            let rows = rows.as_mut_ptr();
            // Visits the rows' vectors. The lanes past their end are minus infinity.
            macro_rules! sweep {
                (|$x:ident, $at:ident, $count:ident| $body:expr) => {
                    // SAFETY: `$count` lanes from `$at` lie within each of the rows.
                    unsafe {
                        for column in (0..whole).step_by(lanes) {
                            let ($at, $count) = (rows.add(column), lanes);
                            let $x = Wide::<I, N>::load(isa, $at, len, $count);
                            $body
                        }
                        if tail > 0 {
                            let ($at, $count) = (rows.add(whole), tail);
                            let $x = Wide::<I, N>::load(isa, $at, len, $count);
                            let $x = $x.padded(tail, f32::NEG_INFINITY);
                            $body
                        }
                    }
                };
            }
            let mut peak = Wide::splat(isa, f32::MIN);
            sweep!(|x, at, count| peak = peak.max(x));
            let (peak, mut sum) = (peak.peaks(), peak.all(0.0));
            sweep!(|x, at, count| {
                let power = decay(x - peak);
                sum = sum + power;
                power.store(at, len, count)
            });
            let scale = sum.all(1.0) / sum.totals();
            sweep!(|x, at, count| (x * scale).store(at, len, count));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernels::simd::Denormals;

    #[test]
    fn every_instruction_set_matches_the_definitions() {
        type Case = (fn(Simd, &mut [f32]), fn(f64) -> f64, f64);
        // The error of erfc is that of rounding x² before it is an exponent.
        let cases: [Case; 4] = [
            (Tanh::apply, f64::tanh, 5e-7),
            (Erf::apply, libm::erf, 5e-7),
            (Sigmoid::apply, |x| 1.0 / (1.0 + (-x).exp()), 5e-7),
            (Erfc::apply, libm::erfc, 1e-5),
        ];
        let extremes = [0.0, 1e-30, 1e-6, 50.0, 87.0, 88.0, 1e9, 1e30, f32::INFINITY, f32::NAN];
        let sizes = (1..1200).map(|step| step as f32 / 97.0).chain(extremes);
        let inputs = Vec::from_iter(sizes.flat_map(|x| [x, -x]));
        let _mode = Denormals::FLUSHED.enter();
        for simd in Simd::available() {
            for (case, (function, exact, tolerance)) in cases.into_iter().enumerate() {
                let mut outputs = inputs.clone();
                function(simd, &mut outputs);
                for (&x, &y) in inputs.iter().zip(&outputs) {
                    let (got, want) = (f64::from(y), exact(x.into()));
                    let allowed = tolerance * want.abs() + f64::from(f32::MIN_POSITIVE);
                    let is_right = (got - want).abs() <= allowed || (x.is_nan() && y.is_nan());
                    assert!(is_right && !y.is_subnormal(), "{} {case}: {x}, {y}", simd.name());
                }
            }
        }
    }
}
