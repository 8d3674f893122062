//! The Fourier transform of each row of a `complex128` tensor.
//!
//! `rustfft` cannot be stopped within a row, so a long row is made into many short ones.

use std::f64::consts::TAU;

use rustfft::FftDirection::{self, Forward, Inverse};
use rustfft::FftPlannerScalar;

use crate::error::Result;
use crate::kernels::array::transpose;
use crate::kernels::base::Context;
use crate::kernels::math::complex::Double;
use crate::kernels::math::map_rows;
use crate::tensor::{DType, Shape, Tensor};

/// A plan's tables and one thread's scratch, in rows, for the worst lengths: large primes.
const ROWS_OF_SCRATCH: usize = 16;
/// The longest row that is transformed in one step. A prime takes about a tenth of a second.
const LONGEST_WHOLE: usize = 1 << 18;

pub fn transform_rows(cx: &Context, z: Tensor, direction: FftDirection) -> Result<Tensor> {
    Transform { cx, longest_whole: LONGEST_WHOLE }.rows(z, direction)
}

struct Transform<'a, 'c> {
    cx: &'a Context<'c>,
    longest_whole: usize,
}

impl Transform<'_, '_> {
    fn rows(&self, z: Tensor, direction: FftDirection) -> Result<Tensor> {
        if z.is_empty() {
            return Ok(z);
        }
        let len = z.shape()[z.rank() - 1];
        if len <= self.longest_whole {
            return self.whole(z, len, direction);
        }
        let shape = Shape::from_slice(z.shape());
        match (2..=len.isqrt()).rev().find(|&factor| len.is_multiple_of(factor)) {
            Some(factor) => self.by_factors(z, [factor, len / factor], direction),
            None => self.by_convolution(z, len, direction),
        }?
        .reshape(shape)
    }

    fn whole(&self, z: Tensor, len: usize, direction: FftDirection) -> Result<Tensor> {
        let (cx, work) = (self.cx, 2 * (len.ilog2() as usize + 1));
        let threads = cx.chunks_for(z.len().saturating_mul(work)).min(z.len() / len);
        let _scratch =
            cx.reserve(len.saturating_mul(threads * ROWS_OF_SCRATCH * size_of::<Double>()))?;
        cx.spend(32 * len)?;
        let plan = FftPlannerScalar::new().plan_fft(len, direction);
        map_rows(cx, z, len, work, &|rows: &mut [Double]| {
            plan.process(rows);
            if direction == Inverse {
                rows.iter_mut().for_each(|z| *z /= len as f64);
            }
        })
    }

    /// Cooley and Tukey's method: each row is a matrix, which is transformed down and then across.
    fn by_factors(
        &self,
        z: Tensor,
        [height, width]: [usize; 2],
        direction: FftDirection,
    ) -> Result<Tensor> {
        let (cx, len) = (self.cx, height * width);
        let (count, roots) = (z.len() / len, Roots::new(cx, len, direction)?);
        let transposed = |z: Tensor| transpose(cx, &z, &[0, 2, 1]);
        let mut z =
            cx.writable(self.rows(transposed(z.reshape([count, height, width])?)?, direction)?)?;
        cx.fill(z.words_mut::<Double>(), height, 8, &|start, z| {
            for (column, index) in z.chunks_mut(height).zip(start / height..) {
                let powers = (0..).map(|row| roots.power(index % width * row));
                column.iter_mut().zip(powers).for_each(|(z, root)| *z *= root);
            }
        })?;
        transposed(self.rows(transposed(z)?, direction)?)
    }

    /// Bluestein's method for a prime length: a convolution with a chirp, of an easier length.
    fn by_convolution(&self, z: Tensor, len: usize, direction: FftDirection) -> Result<Tensor> {
        let (cx, count, padded) = (self.cx, z.len() / len, (2 * len - 1).next_power_of_two());
        let roots = Roots::new(cx, 2 * len, direction)?;
        let chirp = |at: usize| roots.power(((at as u128).pow(2) % (2 * len as u128)) as usize);
        let filter = self.tabulate([1, padded], &|_, at| match at.min(padded - at) {
            distance if distance < len => chirp(distance).conj(),
            _ => Double::ZERO,
        })?;
        let filter = self.rows(filter, Forward)?;
        let signal = self.tabulate([count, padded], &|row, at| match at < len {
            true => z.words::<Double>()[row * len + at] * chirp(at),
            false => Double::ZERO,
        })?;
        drop(z);
        let mut spectrum = cx.writable(self.rows(signal, Forward)?)?;
        cx.fill(spectrum.words_mut::<Double>(), 1, 8, &|start, spectrum| {
            for (z, at) in spectrum.iter_mut().zip(start..) {
                *z *= filter.words::<Double>()[at % padded];
            }
        })?;
        drop(filter);
        let sums = self.rows(spectrum, Inverse)?;
        let divisor = if direction == Inverse { len as f64 } else { 1.0 };
        self.tabulate([count, len], &|row, at| {
            sums.words::<Double>()[row * padded + at] * chirp(at) / divisor
        })
    }

    /// A matrix of what `value` gives for each row and column.
    fn tabulate(
        &self,
        shape: [usize; 2],
        value: &(dyn Fn(usize, usize) -> Double + Sync),
    ) -> Result<Tensor> {
        let mut out = self.cx.allocate(DType::Complex128, &shape)?;
        self.cx.fill(out.words_mut::<Double>(), 1, 32, &|start, out| {
            for (out, at) in out.iter_mut().zip(start..) {
                *out = value(at / shape[1], at % shape[1]);
            }
        })?;
        Ok(out)
    }
}

/// The powers of a root of unity, each as the product of entries in two short tables.
struct Roots {
    fine: Vec<Double>,
    coarse: Vec<Double>,
    /// How many of an exponent's bits are for the fine table.
    bits: u32,
}

impl Roots {
    fn new(cx: &Context, order: usize, direction: FftDirection) -> Result<Self> {
        let bits = order.ilog2() / 2 + 1;
        cx.spend(64 << bits)?;
        let circle = if direction == Forward { -TAU } else { TAU };
        let power = |exponent: usize| Double::cis(circle * (exponent as f64 / order as f64));
        let coarse = (0..order).step_by(1 << bits).map(power).collect();
        Ok(Self { fine: (0..1 << bits).map(power).collect(), coarse, bits })
    }

    /// The exponent is less than the order.
    fn power(&self, exponent: usize) -> Double {
        self.coarse[exponent >> self.bits] * self.fine[exponent & ((1 << self.bits) - 1)]
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernels::base::for_each_context;

    #[test]
    fn a_row_that_is_divided_gets_the_sums_of_the_definition() {
        for_each_context(|cx| {
            let mut rng = fastrand::Rng::with_seed(1);
            for (len, direction) in (9..70).flat_map(|len| [(len, Forward), (len, Inverse)]) {
                let x = Vec::from_iter((0..2 * len).map(|_| Double::new(rng.f64(), rng.f64())));
                let z = Tensor::from_vec([2, len], x.clone()).unwrap();
                let z = Transform { cx, longest_whole: 8 }.rows(z, direction).unwrap();
                assert_eq!(z.shape(), [2, len]);
                let (circle, divisor) = if direction == Forward { (-TAU, 1) } else { (TAU, len) };
                for (at, found) in z.words::<Double>().iter().enumerate() {
                    let term = |n: usize| {
                        let angle = circle * (n * at % len) as f64 / len as f64;
                        x[at / len * len + n] * Double::cis(angle)
                    };
                    let expected = (0..len).map(term).sum::<Double>() / divisor as f64;
                    assert!((found - expected).norm() < 1e-12, "{at} of {len}, {direction}");
                }
            }
        });
    }
}
