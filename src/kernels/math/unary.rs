//! Elementwise functions of one tensor.

use rten_vecmath as vector;

use super::Activation;
use super::complex::{self, Double};
use super::special::{Erf, Erfc, Sigmoid, Tanh, VectorFunction};
use crate::error::{Result, bail};
use crate::graph::Monotonic;
use crate::kernels::base::{COMPLEX, Context, Loop, Registry, flushed, kernel};
use crate::kernels::simd::Simd;
use crate::tensor::{DType, Element, Tensor};

/// A function, in the forms that each kind of dtype needs.
#[derive(Clone, Copy)]
pub struct Unary {
    pub single: fn(Simd, &mut [f32]),
    double: fn(f64) -> f64,
    integer: Option<fn(i128) -> i128>,
    complex: Option<fn(Double) -> Double>,
    monotonic: Option<Monotonic>,
    work: usize,
}

/// One expression for both widths, which the compiler vectorizes if it can.
macro_rules! plain {
    (|$x:ident| $body:expr) => {
        Unary {
            single: |simd, values| {
                simd.vectorize::<f32>(
                    #[inline(always)]
                    || {
                        for value in values {
                            let $x = *value;
                            *value = $body;
                        }
                    },
                )
            },
            double: |$x| $body,
            integer: None,
            complex: None,
            monotonic: None,
            work: 1,
        }
    };
}

const SCALAR_WORK: usize = 16;

/// A function that is left to the standard library.
macro_rules! scalar {
    ($method:ident) => {
        Unary {
            single: |_, values| values.iter_mut().for_each(|x| *x = x.$method()),
            double: f64::$method,
            integer: None,
            complex: None,
            monotonic: None,
            work: SCALAR_WORK,
        }
    };
}

macro_rules! vector {
    ($function:expr, $double:expr) => {
        vectorized(|simd, values| simd.map($function, values), $double)
    };
}

const fn vectorized(single: fn(Simd, &mut [f32]), double: fn(f64) -> f64) -> Unary {
    Unary { single, double, integer: None, complex: None, monotonic: None, work: 4 }
}

pub const SELU_SCALE: f64 = 1.050_700_987_355_480_5;
pub const SELU_ALPHA: f64 = 1.673_263_242_354_377_3;

const RISING: Monotonic = Monotonic::RISING;
const FALLING: Monotonic = Monotonic::FALLING;
const RECIPROCAL: Unary = plain!(|x| x.recip()).on_complex(|z| complex::divide(Double::ONE, z));

const FUNCTIONS: &[(&str, Unary)] = &[
    ("Abs", plain!(|x| x.abs()).on_integers(i128::abs)),
    ("Neg", plain!(|x| -x).on_integers(|x| -x).on_complex(|z| -z).monotonic(FALLING.strict())),
    (
        "Sign",
        plain!(|x| if x == 0.0 { 0.0 } else { x.signum() })
            .on_integers(i128::signum)
            .on_complex(complex::sign)
            .monotonic(RISING),
    ),
    ("Square", plain!(|x| x * x).on_integers(|x| x.wrapping_mul(x)).on_complex(|z| z * z)),
    ("Sqrt", plain!(|x| x.sqrt()).on_complex(complex::sqrt).monotonic(RISING.partial().strict())),
    ("Rsqrt", plain!(|x| x.sqrt().recip()).monotonic(FALLING.partial().strict())),
    ("Reciprocal", RECIPROCAL),
    ("Inv", RECIPROCAL),
    ("Floor", plain!(|x| flushed(x).floor()).monotonic(RISING)),
    ("Ceil", plain!(|x| flushed(x).ceil()).monotonic(RISING)),
    ("Rint", plain!(|x| x.round_ties_even()).monotonic(RISING)),
    ("Round", plain!(|x| x.round_ties_even()).on_integers(|x| x)),
    ("Relu", plain!(|x| if x < 0.0 { 0.0 } else { x }).on_integers(|x| x.max(0)).monotonic(RISING)),
    ("Relu6", plain!(|x| x.clamp(0.0, 6.0)).on_integers(|x| x.clamp(0, 6)).monotonic(RISING)),
    ("Softsign", plain!(|x| x / (1.0 + x.abs())).monotonic(RISING)),
    ("Exp", vector!(vector::Exp {}, f64::exp).on_complex(Double::exp).monotonic(RISING)),
    (
        "Log",
        vector!(vector::Ln::default(), f64::ln)
            .on_complex(Double::ln)
            .monotonic(RISING.partial().strict()),
    ),
    (
        "Log1p",
        vector!(vector::Ln1p::default(), f64::ln_1p)
            .on_complex(complex::ln_1p)
            .monotonic(RISING.partial().strict()),
    ),
    ("Tanh", vectorized(Tanh::apply, f64::tanh).monotonic(RISING)),
    ("Sigmoid", vectorized(Sigmoid::apply, |x| 1.0 / (1.0 + (-x).exp())).monotonic(RISING)),
    (
        "Softplus",
        vector!(vector::Softplus {}, |x| if x > 36.0 { x } else { x.exp().ln_1p() })
            .monotonic(RISING),
    ),
    ("Erf", vectorized(Erf::apply, libm::erf).monotonic(RISING)),
    ("Erfc", vectorized(Erfc::apply, libm::erfc).monotonic(FALLING)),
    (
        "Elu",
        vector!(vector::Elu { alpha: 1.0 }, |x| if x < 0.0 { x.exp_m1() } else { x })
            .monotonic(RISING),
    ),
    (
        "Selu",
        Unary {
            single: |simd, values| {
                simd.map(vector::Elu { alpha: SELU_ALPHA as f32 }, values);
                values.iter_mut().for_each(|x| *x *= SELU_SCALE as f32);
            },
            double: |x| SELU_SCALE * if x < 0.0 { SELU_ALPHA * x.exp_m1() } else { x },
            integer: None,
            complex: None,
            monotonic: None,
            work: 4,
        }
        .monotonic(RISING),
    ),
    ("Expm1", scalar!(exp_m1).on_complex(complex::exp_m1).monotonic(RISING)),
    ("Sin", scalar!(sin).on_complex(Double::sin)),
    ("Cos", scalar!(cos).on_complex(Double::cos)),
    ("Tan", scalar!(tan)),
    ("Asin", scalar!(asin).monotonic(RISING.partial().strict())),
    ("Acos", scalar!(acos).monotonic(FALLING.partial())),
    ("Atan", scalar!(atan).monotonic(RISING)),
    ("Sinh", scalar!(sinh).monotonic(RISING)),
    ("Cosh", scalar!(cosh)),
    ("Asinh", scalar!(asinh).monotonic(RISING.strict())),
    ("Acosh", scalar!(acosh).monotonic(RISING.partial().strict())),
    // The standard library's formula loses precision near -1.
    (
        "Atanh",
        Unary { work: 16, ..plain!(|x| x.abs().atanh().copysign(x)) }.monotonic(RISING.partial()),
    ),
];

pub fn register(ops: &mut Registry) {
    for (name, function) in FUNCTIONS {
        let op =
            ops.add(name, 1, move |_| kernel(move |args, cx| function.apply(cx, args.take(0))));
        op.elementwise().traits.monotonic = function.monotonic;
        if function.complex.is_none() {
            ops.lack_dtypes(COMPLEX, &[name]);
        }
    }
    ops.add("Cast", 1, |setup| {
        if let Some(kernel) = super::float8::cast(setup)? {
            return Ok(kernel);
        }
        let (from, to): (DType, DType) = (setup.get("SrcT")?, setup.get("DstT")?);
        if setup.get_or("Truncate", false)?
            && from.real().is_float()
            && to.real().is_float()
            && from.real().size() > to.real().size()
        {
            bail!(Unimplemented, "Truncate=true is not supported");
        }
        if let Some(rounding) = Activation::of(setup.node) {
            return kernel(move |args, cx| rounding.apply_to(cx, args.take(0)));
        }
        if from != to && (from.size().is_none() || to.size().is_none()) {
            bail!(Unimplemented, "a cast from {from} to {to} is not supported");
        }
        if from.is_complex() && !to.is_complex() {
            return kernel(move |args, cx| cx.cast(complex::real(cx, &args[0])?, to));
        }
        kernel(move |args, cx| cx.cast(args.take(0), to))
    })
    .elementwise();
}

impl Unary {
    pub fn named(op: &str) -> Option<Self> {
        FUNCTIONS.iter().find(|(name, _)| *name == op).map(|(_, function)| *function)
    }

    const fn on_integers(self, integer: fn(i128) -> i128) -> Self {
        Self { integer: Some(integer), ..self }
    }

    const fn on_complex(self, complex: fn(Double) -> Double) -> Self {
        Self { complex: Some(complex), ..self }
    }

    const fn monotonic(self, monotonic: Monotonic) -> Self {
        Self { monotonic: Some(monotonic), ..self }
    }

    fn apply(&self, cx: &Context, x: Tensor) -> Result<Tensor> {
        if let (true, Some(f)) = (x.dtype().is_complex(), self.complex) {
            let each = |values: &mut [Double]| values.iter_mut().for_each(|z| *z = f(*z));
            return cx.cast(map(cx, complex::doubles(cx, &x)?, 32, &each)?, x.dtype());
        }
        let (dtype, simd, x) = (x.dtype(), cx.simd, cx.widen_owned(x)?);
        macro_rules! each {
            ($type:ty, $f:expr) => {{
                announce_calls(cx, &x, self.work);
                map::<$type>(cx, x, 4 * self.work, &|values| {
                    values.iter_mut().for_each(|x| *x = $f((*x).into()) as $type)
                })
            }};
        }
        if x.dtype() == DType::F32 && self.work == SCALAR_WORK {
            announce_calls(cx, &x, self.work);
        }
        let y = match (x.dtype(), self.integer) {
            (DType::F32, _) => map(cx, x, self.work, &|values| (self.single)(simd, values)),
            (DType::F64, _) => each!(f64, |x| (self.double)(flushed(x))),
            (DType::I32, Some(f)) => each!(i32, f),
            (DType::I64, Some(f)) => each!(i64, f),
            (DType::U64, Some(f)) => each!(u64, f),
            _ => bail!(Unimplemented, "dtype {dtype} is not supported by this op"),
        };
        cx.cast(y?, dtype)
    }
}

/// A call for each element takes far longer than the vector loops that plans are calibrated on.
fn announce_calls(cx: &Context, x: &Tensor, work: usize) {
    let per_element = if work == 1 { 40 } else { 240 };
    cx.announce(|| (Loop::Elements, (per_element * x.len()) as f64, 0.0));
}

pub fn map<T: Element + Copy>(
    cx: &Context,
    x: Tensor,
    work: usize,
    f: &(dyn Fn(&mut [T]) + Sync),
) -> Result<Tensor> {
    map_rows(cx, x, 16, work, f)
}

/// Transforms whole rows of `x`: in place if nothing shares it, and otherwise in a copy that is
/// made a cache-sized block at a time.
pub fn map_rows<T: Element + Copy>(
    cx: &Context,
    mut x: Tensor,
    row: usize,
    work: usize,
    f: &(dyn Fn(&mut [T]) + Sync),
) -> Result<Tensor> {
    if x.is_unique() {
        cx.fill(x.words_mut(), row, work, &|_, values| f(values))?;
        return Ok(x);
    }
    let mut y = cx.allocate(x.dtype(), x.shape())?;
    cx.fill(y.words_mut::<T>(), row, work, &|start, values| {
        let block = 2048usize.next_multiple_of(row);
        for (to, from) in values.chunks_mut(block).zip(x.words()[start..].chunks(block)) {
            to.copy_from_slice(&from[..to.len()]);
            f(to);
        }
    })?;
    Ok(y)
}
