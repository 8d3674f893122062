//! Conversion between dtypes that refuses a value which does not fit.

use std::cmp::Ordering;
use std::fmt::{Debug, Display};

use half::{bf16, f16};
use num_complex::Complex;

use super::{DType, Element, Tensor, with_number};
use crate::error::{Error, Result, bail, error};

impl Tensor {
    /// Converts real numbers to another real dtype, or complex ones to the other complex dtype.
    ///
    /// A float rounds to the nearest float. Any other change of a value, and a finite value that
    /// would become infinite, is [`InvalidArgument`](crate::Code::InvalidArgument).
    ///
    /// ```
    /// use tensorcast::{DType, Tensor};
    ///
    /// let wide = Tensor::from(vec![7i64, 300]);
    /// assert_eq!(wide.checked_cast(DType::I16)?, Tensor::from(vec![7i16, 300]));
    /// assert!(wide.checked_cast(DType::U8).is_err());
    /// # Ok::<(), tensorcast::Error>(())
    /// ```
    pub fn checked_cast(&self, dtype: DType) -> Result<Self> {
        let refuse = || bail!(InvalidArgument, "cannot convert {} to {dtype}", self.dtype);
        match (self.dtype, dtype) {
            (from, to) if from == to => Ok(self.clone()),
            (DType::Complex64, DType::Complex128) => self.cast(dtype),
            (DType::Complex128, DType::Complex64) => self.try_map(|z: Complex<f64>| {
                Ok(Complex::new(f32::from_float(z.re)?, f32::from_float(z.im)?))
            }),
            (from, _) => with_number!(dtype, T => match from {
                DType::U64 => self.try_map(|x: u64| T::from_integer(x.into())),
                _ if from.is_integer() => self.try_map(|x: i64| T::from_integer(x.into())),
                _ if from.is_float() => self.try_map(T::from_float),
                _ => refuse(),
            }, _ => refuse()),
        }
    }

    /// `S` must hold every value of this tensor's dtype.
    fn try_map<S, T>(&self, convert: impl Fn(S) -> Result<T, Misfit>) -> Result<Self>
    where
        S: Element + Copy + Debug,
        T: Element,
    {
        let (wide, mut converted) = (self.cast(S::DTYPE)?, Self::zeros(T::DTYPE, self.shape())?);
        for (index, (to, &from)) in converted.words_mut().iter_mut().zip(wide.words()).enumerate() {
            *to = convert(from).map_err(|it| it.at(index, format_args!("{from:?}"), T::DTYPE))?;
        }
        Ok(converted)
    }
}

/// Why a dtype cannot hold a value.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Misfit {
    TooLarge,
    Invalid,
}

impl Misfit {
    pub fn at(self, index: usize, value: impl Display, dtype: DType) -> Error {
        let fault = match self {
            Self::TooLarge => format!("is too large for {dtype}: {value}"),
            Self::Invalid => format!("is {value}, which is not a value of dtype {dtype}"),
        };
        error!(InvalidArgument, "element {index} {fault}")
    }
}

/// A real element, made from a wider number unless that does not fit.
pub(crate) trait Narrow: Element + Copy {
    /// Converts an integer exactly.
    fn from_integer(value: i128) -> Result<Self, Misfit>;
    /// Converts a float to the nearest float, or exactly to an integer.
    fn from_float(value: f64) -> Result<Self, Misfit>;
}

macro_rules! integers {
    ($($type:ty),+) => {$(
        impl Narrow for $type {
            fn from_integer(value: i128) -> Result<Self, Misfit> {
                let misfit = if value > 0 { Misfit::TooLarge } else { Misfit::Invalid };
                value.try_into().map_err(|_| misfit)
            }

            fn from_float(value: f64) -> Result<Self, Misfit> {
                let is_whole = value.fract() == 0.0;
                if is_whole { Self::from_integer(value as i128) } else { Err(Misfit::Invalid) }
            }
        }
    )+};
}

macro_rules! floats {
    ($($type:ty: $round:expr),+) => {$(
        impl Narrow for $type {
            fn from_integer(value: i128) -> Result<Self, Misfit> {
                let near = Self::from_float(value as f64)?;
                if f64::from(near) as i128 == value { Ok(near) } else { Err(Misfit::Invalid) }
            }

            #[inline]
            fn from_float(value: f64) -> Result<Self, Misfit> {
                let near: Self = $round(value);
                if near.is_finite() || !value.is_finite() { Ok(near) } else { Err(Misfit::TooLarge) }
            }
        }
    )+};
}

integers!(i8, i16, i32, i64, u8, u16, u32, u64);
floats!(
    f64: |value| value,
    f32: |value| value as f32,
    f16: |value| f16::from_f32(round_to_odd(value)),
    bf16: |value| bf16::from_f32(round_to_odd(value))
);

/// Rounds to `f32`, and sets the last bit of an inexact result so that a second rounding does not
/// take it for a tie. `half`'s own `from_f64` makes that mistake.
fn round_to_odd(value: f64) -> f32 {
    let near = value as f32;
    match value.partial_cmp(&near.into()) {
        _ if near.to_bits() % 2 == 1 => near,
        Some(Ordering::Less) => near.next_down(),
        Some(Ordering::Greater) => near.next_up(),
        _ => near,
    }
}
