//! The types that arithmetic is done in.

use std::ops::{Add, Div, Mul};

use num_traits::Float;

use crate::tensor::Element;

/// One of the five wide types. Kernels widen the narrower dtypes to these and cast the result
/// back, which keeps the code small. Integer arithmetic wraps, as it does in TensorFlow.
pub trait Number: Element + Copy + PartialOrd {
    const ZERO: Self;
    const ONE: Self;
    const LOWEST: Self;
    const HIGHEST: Self;
    /// The lowest finite value.
    const MIN: Self;

    fn plus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    /// Divides by a count. For a count of zero, floats give NaN and integers give zero.
    fn per(self, count: usize) -> Self;

    #[inline(always)]
    fn is_nan(self) -> bool {
        self.partial_cmp(&self).is_none()
    }

    /// The maximum, which is NaN if either is.
    #[inline(always)]
    fn larger(self, other: Self) -> Self {
        if self > other || self.is_nan() { self } else { other }
    }

    /// The minimum, which is NaN if either is.
    #[inline(always)]
    fn smaller(self, other: Self) -> Self {
        if self < other || self.is_nan() { self } else { other }
    }
}

macro_rules! number {
    ($($type:ty),+: $lowest:expr, $highest:expr, $plus:expr, $times:expr, $per:expr) => {$(
        impl Number for $type {
            const ZERO: Self = 0 as Self;
            const ONE: Self = 1 as Self;
            const LOWEST: Self = $lowest;
            const HIGHEST: Self = $highest;
            const MIN: Self = <$type>::MIN;

            #[inline(always)]
            fn plus(self, other: Self) -> Self {
                $plus(self, other)
            }

            #[inline(always)]
            fn times(self, other: Self) -> Self {
                $times(self, other)
            }

            #[inline(always)]
            fn per(self, count: usize) -> Self {
                $per(self, count as Self)
            }
        }
    )+};
}

number!(f32, f64: Self::NEG_INFINITY, Self::INFINITY, Add::add, Mul::mul, Div::div);
number!(i32, i64, u64: Self::MIN, Self::MAX, Self::wrapping_add, Self::wrapping_mul,
    |sum: Self, count| sum.checked_div(count).unwrap_or(0));

/// Zero for a denormal. Library functions that read a float's bits do not see the thread's mode.
#[inline(always)]
pub fn flushed<T: Float>(x: T) -> T {
    if x.abs() < T::min_positive_value() { T::zero().copysign(x) } else { x }
}

/// Evaluates `$body` with `$T` as the [`Number`] of a widened dtype, or refuses the dtype.
macro_rules! with_wide {
    ($dtype:expr, $T:ident => $body:expr) => {{
        let dtype = $dtype;
        $crate::tensor::with_types!(dtype, $T => $body, _ => {
            $crate::error::bail!(Unimplemented, "dtype {dtype} is not supported by this op")
        }, [F32: f32, F64: f64, I32: i32, I64: i64, U64: u64])
    }};
}

pub(crate) use with_wide;
