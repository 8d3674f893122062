//! From a number's digits to an element.

use std::cmp::Ordering;

use super::raw::RawJson;
use super::spelling::NonFinite;
use crate::error::Result;
use crate::tensor::{DType, Misfit, Narrow};

/// Whether the value is a number with neither a fraction nor an exponent.
pub fn is_integer(value: RawJson<'_>) -> bool {
    value.is_number() && !value.0.contains(['.', 'e', 'E'])
}

/// Reads the element at `index` of a tensor or a feature.
#[inline]
pub fn read<T: Narrow>(index: usize, value: RawJson<'_>) -> Result<T> {
    let read =
        if T::DTYPE.is_float() { float(value) } else { integer(value).ok_or(Misfit::Invalid) };
    read.map_err(|misfit| misfit.at(index, value, T::DTYPE))
}

fn integer<T: Narrow>(value: RawJson<'_>) -> Option<T> {
    if let Ok(exact) = value.0.parse() {
        return T::from_integer(exact).ok();
    }
    // `3.0` is an integer too, while a double can still tell it from its neighbours.
    let near = float::<f64>(value).ok().filter(|near| near.abs() < 2f64.powi(53))?;
    let whole_digits = (near.abs() as u64).checked_ilog10().map_or(0, |log| log as usize + 1);
    T::from_float(near).ok().filter(|_| significant_digits(value.0).count() <= whole_digits)
}

#[inline]
fn float<T: Narrow>(value: RawJson<'_>) -> Result<T, Misfit> {
    let quoted = || NonFinite::named(&value.string().ok()??);
    if let Some(word) =
        if value.is_string() { quoted() } else { NonFinite::of_placeholder(value.0) }
    {
        return T::from_float(word.value);
    }
    match value.0.parse::<f64>().map_err(|_| Misfit::Invalid)? {
        near if near.is_infinite() => Err(Misfit::TooLarge),
        near if is_tie::<T>(near) => T::from_float(break_tie(near, value.0)),
        near => T::from_float(near),
    }
}

/// Whether a double lies halfway between two values of `T`. Only then can rounding the digits to a
/// double, and the double to `T`, differ from rounding them once.
#[inline]
fn is_tie<T: Narrow>(value: f64) -> bool {
    const SPARE_BITS: u32 = f64::MANTISSA_DIGITS - f32::MANTISSA_DIGITS - 1;
    T::DTYPE != DType::F64
        && value.to_bits().trailing_zeros() >= SPARE_BITS
        && T::from_float(value.next_down()) != T::from_float(value.next_up())
}

/// Moves a tie one step towards the number that was written.
#[cold]
fn break_tie(tie: f64, written: &str) -> f64 {
    // No tie has more digits than this. No tie is a power of ten either, so the two numbers' digits
    // begin at the same place.
    let exact = format!("{tie:.120e}");
    match significant_digits(written).cmp(significant_digits(&exact)) {
        Ordering::Less => tie.abs().next_down().copysign(tie),
        Ordering::Equal => tie,
        Ordering::Greater => tie.abs().next_up().copysign(tie),
    }
}

fn significant_digits(number: &str) -> impl Iterator<Item = u8> {
    let mantissa = number.split_once(['e', 'E']).map_or(number, |(mantissa, _)| mantissa);
    mantissa.trim_matches(['-', '0', '.']).bytes().filter(u8::is_ascii_digit)
}
