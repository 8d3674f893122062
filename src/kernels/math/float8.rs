//! Casts to and from the floats of 8 bits.

use crate::error::{Result, bail, ensure};
use crate::graph::CodedType;
use crate::kernels::base::{Context, Kernel, Setup, kernel};
use crate::tensor::{DType, Element, Tensor};

const SIGN: u8 = 0x80;

#[derive(Clone, Copy, PartialEq)]
struct Format {
    fraction_bits: u32,
    bias: u32,
    /// The code after that of the largest number: infinity, or NaN in a format that has no infinity.
    overflow: u8,
    nan: u8,
}

/// The kernel of a `Cast`, if either of its types has 8 bits.
pub fn cast(setup: &Setup) -> Result<Option<Kernel>> {
    let (from, to) = (Format::of(setup, "SrcT"), Format::of(setup, "DstT"));
    if (from, to) == (None, None) {
        return Ok(None);
    }
    let truncates = setup.get_or("Truncate", false)?;
    ensure!(!truncates || to.is_none(), Unimplemented, "Truncate=true is not supported");
    let source = if from.is_some() { DType::U8 } else { setup.get("SrcT")? };
    let target = if to.is_some() { DType::F32 } else { setup.get("DstT")? };
    if !(from.is_some() || source.is_float()) || target.size().is_none() {
        let other = if from.is_some() { target } else { source };
        bail!(Unimplemented, "a cast between {other} and float8 is not supported");
    }
    let values = from.map(|from| Vec::from_iter((0..=u8::MAX).map(|code| from.decode(code))));
    let run = kernel(move |args, cx| {
        let mut x = args[0].clone();
        ensure!(x.dtype() == source, "it cannot take {}", x.summary());
        if let Some(values) = values.as_deref() {
            x = convert(cx, &x, 1, |code: u8| values[usize::from(code)])?;
        }
        match to {
            None => cx.cast(x, target),
            Some(_) if from == to => Ok(args[0].clone()),
            Some(to) if x.dtype() == DType::F64 => convert(cx, &x, 4, |x: f64| to.encode(x)),
            Some(to) => convert(cx, &*cx.widen(&x)?, 4, |x: f32| to.encode(x.into())),
        }
    });
    run.map(Some)
}

fn convert<A: Element + Copy, B: Element>(
    cx: &Context,
    x: &Tensor,
    work: usize,
    f: impl Fn(A) -> B + Sync,
) -> Result<Tensor> {
    let mut y = cx.allocate(B::DTYPE, x.shape())?;
    cx.fill(y.words_mut(), 1, work, &|start, out| {
        out.iter_mut().zip(&x.words()[start..]).for_each(|(to, &from)| *to = f(from));
    })?;
    Ok(y)
}

impl Format {
    fn of(setup: &Setup, attr: &'static str) -> Option<Self> {
        match setup.coded_type(attr)? {
            CodedType::E5M2 => Some(Self { fraction_bits: 2, bias: 15, overflow: 0x7c, nan: 0x7e }),
            CodedType::E4M3 => Some(Self { fraction_bits: 3, bias: 7, overflow: 0x7f, nan: 0x7f }),
            CodedType::Quantized(_) => None,
        }
    }

    /// How many of the smallest denormal make 1.
    fn per_unit(self) -> f64 {
        f64::from(1 << (self.bias - 1 + self.fraction_bits))
    }

    /// Rounds to the nearest, and to the even code on a tie.
    #[inline]
    fn encode(self, x: f64) -> u8 {
        /// Adding this leaves a small number rounded to an integer in the lowest bits.
        const SHIFTER: f64 = (1u64 << 52) as f64;
        let (steps, dropped) = (x.abs() * self.per_unit(), 52 - self.fraction_bits);
        let code = if steps < f64::from(1 << self.fraction_bits) {
            (steps + SHIFTER).to_bits() & 0xff
        } else {
            let bits = x.abs().to_bits();
            let rounded = (bits + (1 << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
            rounded - (u64::from(1023 - self.bias) << self.fraction_bits)
        };
        let code = if x.is_nan() { self.nan } else { code.min(self.overflow.into()) as u8 };
        if x.is_sign_negative() { code | SIGN } else { code }
    }

    fn decode(self, code: u8) -> f32 {
        let (magnitude, one) = (code & !SIGN, 1 << self.fraction_bits);
        let (exponent, fraction) = (magnitude / one, magnitude % one);
        let steps = match exponent {
            _ if magnitude == self.nan || magnitude > self.overflow => f64::NAN,
            _ if magnitude == self.overflow => f64::INFINITY,
            0 => f64::from(fraction),
            _ => f64::from(one + fraction) * f64::from(1u32 << (exponent - 1)),
        };
        ((steps / self.per_unit()) as f32).copysign(if code & SIGN == 0 { 1.0 } else { -1.0 })
    }
}
