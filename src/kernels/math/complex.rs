//! Making complex numbers and taking them apart. Their arithmetic is done in `complex128`.

use num_complex::Complex;

use super::broadcast::{broadcast, zip};
use super::unary::map;
use crate::error::{Result, bail};
use crate::graph::RowRule;
use crate::kernels::array::transpose;
use crate::kernels::base::{Context, Registry, resolve_axis, same_dtype};
use crate::tensor::{DType, Shape, Tensor, with_complex, with_types};

pub type Double = Complex<f64>;

pub fn register(ops: &mut Registry) {
    ops.add_plain("Complex", 2, |args, cx| join(cx, &args[0], &args[1]))
        .output_types(&[(0, "Tout")])
        .elementwise();
    ops.add_plain("Real", 1, |args, cx| real(cx, &args[0]))
        .output_types(&[(0, "Tout")])
        .elementwise();
    ops.add_plain("Imag", 1, |args, cx| measure(cx, &args[0], 1, |z| z.im))
        .output_types(&[(0, "Tout")])
        .elementwise();
    ops.add_plain("Angle", 1, |args, cx| measure(cx, &args[0], 20, Double::arg))
        .output_types(&[(0, "Tout")])
        .elementwise();
    ops.add_plain("ComplexAbs", 1, |args, cx| measure(cx, &args[0], 8, Double::norm))
        .output_types(&[(0, "Tout")])
        .elementwise();
    ops.add_plain("Conj", 1, |args, cx| conjugate(cx, &args[0])).elementwise();
    ops.add_plain("ConjugateTranspose", 2, |args, cx| {
        let axes = args[1].integers()?.into_iter().map(|axis| resolve_axis(axis, args[0].rank()));
        conjugate(cx, &transpose(cx, &args[0], &axes.collect::<Result<Shape>>()?)?)
    })
    .keeps_rows_apart(RowRule::Transpose);
}

pub fn doubles(cx: &Context, z: &Tensor) -> Result<Tensor> {
    cx.cast(z.clone(), DType::Complex128)
}

pub fn join(cx: &Context, real: &Tensor, imaginary: &Tensor) -> Result<Tensor> {
    same_dtype(real, imaginary)?;
    with_types!(real.dtype(), T => {
        broadcast::<T, Complex<T>>(cx, real, imaginary, 1, |simd, re, im, out| {
            zip(simd, re, im, out, |&re, &im| Complex { re, im })
        })
    }, _ => bail!(InvalidArgument, "expected float32 or float64"), [F32: f32, F64: f64])
}

/// The real and imaginary parts.
pub fn split(cx: &Context, z: &Tensor) -> Result<[Tensor; 2]> {
    Ok([real(cx, z)?, measure(cx, z, 1, |z| z.im)?])
}

/// A tensor that is not complex is its own real part.
pub fn real(cx: &Context, z: &Tensor) -> Result<Tensor> {
    if z.dtype().is_complex() { measure(cx, z, 1, |z| z.re) } else { Ok(z.clone()) }
}

/// A tensor that is not complex is its own conjugate.
pub fn conjugate(cx: &Context, z: &Tensor) -> Result<Tensor> {
    with_complex!(z.dtype(), T => {
        map::<Complex<T>>(cx, z.clone(), 1, &|values| values.iter_mut().for_each(|z| z.im = -z.im))
    }, _ => Ok(z.clone()))
}

/// A real function of each element.
fn measure(cx: &Context, z: &Tensor, work: usize, f: fn(Double) -> f64) -> Result<Tensor> {
    with_complex!(z.dtype(), T => {
        let mut out = cx.allocate(z.dtype().real(), z.shape())?;
        cx.fill(out.words_mut::<T>(), 1, work, &|start, out| {
            for (out, z) in out.iter_mut().zip(&z.words::<Complex<T>>()[start..]) {
                *out = f(Double::new(z.re as _, z.im as _)) as T;
            }
        })?;
        Ok(out)
    }, _ => bail!(InvalidArgument, "expected complex numbers, got {}", z.summary()))
}

/// Zeros and infinities give what they do in C.
pub fn divide(a: Double, b: Double) -> Double {
    // The divisor is scaled first, since its square may be out of range.
    let scale = b.re.abs().max(b.im.abs());
    let quotient = (a / b.unscale(scale)).unscale(scale);
    if !(quotient.re.is_nan() && quotient.im.is_nan()) {
        return quotient;
    }
    let direction = |z: Double| {
        let [re, im] = [z.re, z.im].map(|part| f64::from(part.is_infinite()).copysign(part));
        Double::new(re, im)
    };
    let is_infinite = |z: Double| z.re.is_infinite() || z.im.is_infinite();
    match () {
        () if b == Double::ZERO => a.unscale(b.re),
        () if is_infinite(a) && b.is_finite() => direction(a) * b.conj() * f64::INFINITY,
        () if is_infinite(b) && a.is_finite() => a * direction(b).conj() * 0.0,
        () => quotient,
    }
}

pub fn ln_1p(z: Double) -> Double {
    if z.norm() < 0.5 {
        Double::new((2.0 * z.re + z.norm_sqr()).ln_1p() / 2.0, z.im.atan2(1.0 + z.re))
    } else {
        (z + 1.0).ln()
    }
}

pub fn exp_m1(z: Double) -> Double {
    let versine = 2.0 * (z.im / 2.0).sin().powi(2);
    Double::new(z.re.exp_m1() * z.im.cos() - versine, z.re.exp() * z.im.sin())
}

pub fn divide_or_zero(a: Double, b: Double) -> Double {
    if b == Double::ZERO { Double::ZERO } else { divide(a, b) }
}

pub fn sign(z: Double) -> Double {
    divide_or_zero(z, z.norm().into())
}

/// The principal root, with each part accurate even where it is far smaller than the other.
pub fn sqrt(z: Double) -> Double {
    let larger = (z.norm() / 2.0 + z.re.abs() / 2.0).sqrt();
    let smaller = if larger == 0.0 { 0.0 } else { z.im.abs() / (2.0 * larger) };
    let (re, im) = match z {
        _ if z.im.is_infinite() => (f64::INFINITY, z.im),
        _ if z.re < 0.0 => (smaller, larger),
        _ => (larger, smaller),
    };
    Double::new(re, im.copysign(z.im))
}
