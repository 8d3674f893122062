//! Reading numbers from strings.

use std::str::FromStr;

use super::strings::{excerpt, generate, read, trim};
use crate::error::{Result, bail, error};
use crate::kernels::base::{Context, Registry, kernel};
use crate::tensor::{DType, Tensor, with_types};

pub fn register(ops: &mut Registry) {
    ops.add("StringToNumber", 1, |setup| {
        let dtype = setup.get_or("out_type", DType::F32)?;
        kernel(move |args, cx| {
            let strings = read(cx, &args[0], 4)?;
            parse_all(cx, dtype, args[0].shape(), &|at| &strings[at])
        })
    })
    .elementwise();
}

/// A tensor of the numbers that `text` spells for each index.
pub fn parse_all<'t>(
    cx: &Context,
    dtype: DType,
    shape: &[usize],
    text: &dyn Fn(usize) -> &'t [u8],
) -> Result<Tensor> {
    let invalid = |at| error!(InvalidArgument, "{} is not a valid {dtype}", excerpt(text(at)));
    with_types!(dtype, T => {
        generate(cx, shape, |at| parse::<T>(text(at), dtype.is_float()).ok_or_else(|| invalid(at)))
    }, _ => {
        bail!(Unimplemented, "dtype {dtype} is not supported by this op")
    }, [F32: f32, F64: f64, I32: i32, I64: i64, U32: u32, U64: u64])
}

fn parse<T: FromStr>(text: &[u8], is_float: bool) -> Option<T> {
    let text = str::from_utf8(trim(text)).ok()?;
    text.parse().ok().or_else(|| hexadecimal(text).filter(|_| is_float)?.to_string().parse().ok())
}

/// A float as C writes it with `%a`, such as `-0x1.8p3`.
fn hexadecimal(text: &str) -> Option<f64> {
    let lower = text.strip_prefix(['+', '-']).unwrap_or(text).to_ascii_lowercase();
    let body = lower.strip_prefix("0x")?;
    let (digits, exponent) = body.split_once('p').unwrap_or((body, "0"));
    let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
    let digits = Some([whole, fraction].concat()).filter(|digits| !digits.starts_with('+'))?;
    let mantissa = u128::from_str_radix(&digits, 16).ok()? as f64;
    let exponent = exponent
        .parse::<i32>()
        .ok()?
        .checked_sub(4 * i32::from(u8::try_from(fraction.len()).ok()?))?;
    Some(libm::scalbn(if text.starts_with('-') { -mantissa } else { mantissa }, exponent))
}
