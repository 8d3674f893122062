//! Several vectors treated as one, with arithmetic operators.
//!
//! A long computation on one vector waits for each step. On several vectors, the steps overlap.
#![allow(clippy::needless_range_loop)]

use std::ops::{Add, Div, Mul, Neg, Sub};

use rten_simd::ops::{BitOps, FloatOps, IntOps, NumOps};
use rten_simd::{Isa, Simd as _};

use super::{clamp, load_first, store_first};

#[derive(Clone, Copy)]
pub struct Wide<I: Isa, const N: usize = 1> {
    isa: I,
    pub parts: [I::F32; N],
}

/// A value like `$x`, whose part `$at` is `$part`.
macro_rules! each {
    ($x:ident, |$ops:ident, $at:ident| $part:expr) => {{
        let ($ops, mut result) = ($x.isa.f32(), $x);
        for $at in 0..N {
            result.parts[$at] = $part;
        }
        result
    }};
}

impl<I: Isa, const N: usize> Wide<I, N> {
    #[inline(always)]
    pub fn splat(isa: I, value: f32) -> Self {
        Self { isa, parts: [isa.f32().splat(value); N] }
    }

    /// The first `count` lanes of each part, from places `stride` apart. The others are zero.
    ///
    /// # Safety
    /// Each place must be readable, as for [`load_first`].
    #[inline(always)]
    pub unsafe fn load(isa: I, from: *const f32, stride: usize, count: usize) -> Self {
        let zero = Self::splat(isa, 0.0);
        // SAFETY: the caller's promise.
        each!(zero, |_ops, at| unsafe { load_first(isa, from.add(at * stride), count) })
    }

    /// # Safety
    /// Each place must be writable, as for [`store_first`].
    #[inline(always)]
    pub unsafe fn store(self, to: *mut f32, stride: usize, count: usize) {
        for at in 0..N {
            // SAFETY: the caller's promise.
            unsafe { store_first(self.isa, self.parts[at], to.add(at * stride), count) };
        }
    }

    #[inline(always)]
    pub fn part(self, at: usize) -> Wide<I> {
        Wide { isa: self.isa, parts: [self.parts[at]] }
    }

    #[inline(always)]
    pub fn all(self, value: f32) -> Self {
        Self::splat(self.isa, value)
    }

    #[inline(always)]
    pub fn mul_add(self, factor: Self, term: Self) -> Self {
        each!(self, |ops, at| ops.mul_add(self.parts[at], factor.parts[at], term.parts[at]))
    }

    /// `self + other * factor`.
    #[inline(always)]
    pub fn plus(self, other: Self, factor: f32) -> Self {
        other.mul_add(self.all(factor), self)
    }

    /// `sum of coefficients[i] * self^i`.
    #[inline(always)]
    pub fn polynomial<const TERMS: usize>(self, coefficients: [f32; TERMS]) -> Self {
        let mut sum = self.all(coefficients[TERMS - 1]);
        for term in (0..TERMS - 1).rev() {
            sum = sum.mul_add(self, self.all(coefficients[term]));
        }
        sum
    }

    #[inline(always)]
    pub fn abs(self) -> Self {
        each!(self, |ops, at| ops.abs(self.parts[at]))
    }

    /// Returns the larger of each lane, or either operand if one is NaN.
    #[inline(always)]
    pub fn max(self, other: Self) -> Self {
        each!(self, |ops, at| ops.max(self.parts[at], other.parts[at]))
    }

    #[inline(always)]
    pub fn clamp(self, bounds: (f32, f32)) -> Self {
        each!(self, |_ops, at| clamp(self.isa, self.parts[at], bounds))
    }

    #[inline(always)]
    pub fn if_below(self, limit: f32, then: Self, otherwise: Self) -> Self {
        each!(self, |ops, at| {
            let is_below = ops.lt(self.parts[at], ops.splat(limit));
            ops.select(then.parts[at], otherwise.parts[at], is_below)
        })
    }

    /// Replaces the lanes of each part from `count` on.
    #[inline(always)]
    pub fn padded(self, count: usize, value: f32) -> Self {
        each!(self, |ops, at| ops.select(self.parts[at], ops.splat(value), ops.first_n_mask(count)))
    }

    /// Each part's sum, in all its lanes.
    #[inline(always)]
    pub fn totals(self) -> Self {
        each!(self, |ops, at| ops.splat(ops.sum(self.parts[at])))
    }

    /// Each part's largest number, in all its lanes.
    #[inline(always)]
    pub fn peaks(self) -> Self {
        each!(self, |ops, at| {
            ops.fold_splat(self.parts[at], f32::MIN, |peak, x| if x > peak { x } else { peak })
        })
    }

    /// The floats whose exponent fields are the lowest bits of these.
    #[inline(always)]
    pub fn low_bits_as_exponent(self) -> Self {
        each!(self, |_ops, at| {
            self.isa.i32().shift_left::<23>(self.parts[at].reinterpret_cast()).reinterpret_cast()
        })
    }
}

macro_rules! operators {
    ($($name:ident $method:ident),+) => {$(
        impl<I: Isa, const N: usize> $name for Wide<I, N> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                each!(self, |ops, at| ops.$method(self.parts[at], other.parts[at]))
            }
        }

        impl<I: Isa, const N: usize> $name<f32> for Wide<I, N> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: f32) -> Self {
                self.$method(self.all(other))
            }
        }
    )+};
}

operators!(Add add, Sub sub, Mul mul, Div div);

impl<I: Isa, const N: usize> Neg for Wide<I, N> {
    type Output = Self;

    #[inline(always)]
    fn neg(self) -> Self {
        each!(self, |ops, at| ops.neg(self.parts[at]))
    }
}
