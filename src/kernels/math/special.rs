//! Vector functions that `rten-vecmath` lacks, or has with less accuracy than TensorFlow.

use rten_simd::ops::{BitOps, FloatOps, NumOps};
use rten_simd::{Isa, SimdUnaryOp};
use rten_vecmath::Exp;

/// Flushes the function's denormal results to zero as TensorFlow does. They would also slow the
/// next matrix product many times over on some processors. For results that are not negative.
pub struct Flushed<F>(pub F);

impl<F: SimdUnaryOp<f32>> SimdUnaryOp<f32> for Flushed<F> {
    #[inline(always)]
    fn eval<I: Isa>(&self, isa: I, x: I::F32) -> I::F32 {
        let (ops, y) = (isa.f32(), self.0.eval(isa, x));
        ops.select(ops.zero(), y, ops.lt(y, ops.splat(f32::MIN_POSITIVE)))
    }
}

/// `sum of coefficients[i] * x^i`.
#[inline(always)]
fn polynomial<I: Isa>(isa: I, x: I::F32, coefficients: &[f32]) -> I::F32 {
    let ops = isa.f32();
    let mut sum = ops.splat(coefficients[coefficients.len() - 1]);
    for &coefficient in coefficients.iter().rev().skip(1) {
        sum = ops.mul_add(sum, x, ops.splat(coefficient));
    }
    sum
}

pub struct Erfc;

impl SimdUnaryOp<f32> for Erfc {
    #[inline(always)]
    fn eval<I: Isa>(&self, isa: I, x: I::F32) -> I::F32 {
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
        let ops = isa.f32();
        let two = ops.splat(2.0);
        let t = ops.div(two, ops.add(two, ops.abs(x)));
        let gaussian = Exp {}.eval(isa, ops.neg(ops.mul(x, x)));
        let tail = ops.mul(ops.mul(t, polynomial(isa, t, &P)), gaussian);
        ops.select(ops.sub(two, tail), tail, ops.lt(x, ops.zero()))
    }
}

pub struct Erf;

impl SimdUnaryOp<f32> for Erf {
    #[inline(always)]
    fn eval<I: Isa>(&self, isa: I, x: I::F32) -> I::F32 {
        // The library's error is absolute, so near zero the Taylor series takes over.
        const SCALE: f32 = std::f32::consts::FRAC_2_SQRT_PI;
        const SERIES: [f32; 5] = [SCALE, -SCALE / 3.0, SCALE / 10.0, -SCALE / 42.0, SCALE / 216.0];
        let ops = isa.f32();
        let square = ops.mul(x, x);
        let near_zero = ops.mul(x, polynomial(isa, square, &SERIES));
        ops.select(near_zero, rten_vecmath::Erf {}.eval(isa, x), ops.lt(square, ops.splat(0.25)))
    }
}
