//! Discrete Fourier transforms over the last one, two or three axes, all done in `complex128`.

use rustfft::FftDirection::{self, Forward, Inverse};

use super::rows::transform_rows;
use crate::error::{Result, ensure};
use crate::graph::RowRule;
use crate::kernels::array::{filled, strided, transpose};
use crate::kernels::base::{Args, Context, Registry, kernel, sizes, strides_of};
use crate::kernels::math::complex::{self, Double};
use crate::tensor::{DType, Shape, Tensor};

pub fn register(ops: &mut Registry) {
    let names = [
        ["FFT", "IFFT", "RFFT", "IRFFT"],
        ["FFT2D", "IFFT2D", "RFFT2D", "IRFFT2D"],
        ["FFT3D", "IFFT3D", "RFFT3D", "IRFFT3D"],
    ];
    for ([forward, inverse, from_real, to_real], axes) in names.into_iter().zip(1..) {
        let rule = RowRule::InnerAxes { inputs: 1, axes: axes as u8 };
        for (name, direction) in [(forward, Forward), (inverse, Inverse)] {
            ops.add(name, 1, move |_| {
                kernel(move |args, cx| of_complex(cx, &args[0], axes, direction))
            })
            .keeps_rows_apart(rule);
        }
        ops.add(from_real, 2, move |setup| {
            let dtype = setup.get_or("Tcomplex", DType::Complex64)?;
            kernel(move |args, cx| cx.cast(of_real(cx, args, axes)?, dtype))
        })
        .keeps_rows_apart(rule);
        ops.add(to_real, 2, move |setup| {
            let dtype = setup.get_or("Treal", DType::F32)?;
            kernel(move |args, cx| cx.cast(back_to_real(cx, args, axes)?, dtype))
        })
        .keeps_rows_apart(rule);
    }
}

fn of_complex(cx: &Context, x: &Tensor, axes: usize, direction: FftDirection) -> Result<Tensor> {
    ensure!(x.dtype().is_complex(), "expected complex numbers, got {}", x.summary());
    batch_of(x, axes)?;
    let mut z = complex::doubles(cx, x)?;
    for _ in 0..axes {
        z = rotate(cx, &transform_rows(cx, z, direction)?, axes)?;
    }
    cx.cast(z, x.dtype())
}

fn of_real(cx: &Context, args: &Args, axes: usize) -> Result<Tensor> {
    ensure!(args[0].dtype().is_float(), "expected floats, got {}", args[0].summary());
    let [signal, spectrum] = shapes(args, axes)?;
    let Some(x) = input(cx, &args[0], &signal)? else {
        return filled(cx, &spectrum, &Tensor::scalar(Double::ZERO));
    };
    let mut z = rotate(cx, &crop(cx, &transform_rows(cx, x, Forward)?, &spectrum)?, axes)?;
    for _ in 1..axes {
        z = rotate(cx, &transform_rows(cx, z, Forward)?, axes)?;
    }
    Ok(z)
}

fn back_to_real(cx: &Context, args: &Args, axes: usize) -> Result<Tensor> {
    ensure!(args[0].dtype().is_complex(), "expected complex numbers, got {}", args[0].summary());
    let [signal, spectrum] = shapes(args, axes)?;
    let Some(mut z) = input(cx, &args[0], &spectrum)? else {
        return filled(cx, &signal, &Tensor::scalar(0.0));
    };
    for _ in 1..axes {
        z = transform_rows(cx, rotate(cx, &z, axes)?, Inverse)?;
    }
    let (z, len) = (rotate(cx, &z, axes)?, signal[signal.len() - 1]);
    let mirrored = z.words::<Double>().chunks(len / 2 + 1).flat_map(|half| {
        (0..len).map(move |at| half.get(at).copied().unwrap_or_else(|| half[len - at].conj()))
    });
    complex::real(cx, &transform_rows(cx, cx.collect(&signal, mirrored)?, Inverse)?)
}

fn batch_of(x: &Tensor, axes: usize) -> Result<&[usize]> {
    ensure!(x.rank() >= axes, "expected at least rank {axes}, got {}", x.summary());
    Ok(&x.shape()[..x.rank() - axes])
}

/// The shapes of a real signal and of its spectrum, whose mirrored half is left out.
fn shapes(args: &Args, axes: usize) -> Result<[Shape; 2]> {
    ensure!(args[1].shape() == [axes], "fft_length must have shape [{axes}]");
    let signal: Shape = batch_of(&args[0], axes)?.iter().copied().chain(sizes(&args[1])?).collect();
    let mut spectrum = signal.clone();
    if let Some(len @ 1..) = spectrum.last_mut() {
        *len = *len / 2 + 1;
    }
    Ok([signal, spectrum])
}

/// The part of `x` that a transform reads, if there is any.
fn input(cx: &Context, x: &Tensor, shape: &[usize]) -> Result<Option<Tensor>> {
    let suffices = x.shape().iter().zip(shape).all(|(&has, &needs)| has == 0 || has >= needs);
    ensure!(suffices, "fft_length needs an input of at least {shape:?}, got {}", x.summary());
    if x.is_empty() || shape.contains(&0) {
        return Ok(None);
    }
    cx.cast(crop(cx, x, shape)?, DType::Complex128).map(Some)
}

fn crop(cx: &Context, x: &Tensor, shape: &[usize]) -> Result<Tensor> {
    strided(cx, x, 0, shape, &strides_of(x.shape()))
}

/// Moves the last axis in front of the others of the last `axes`.
fn rotate(cx: &Context, z: &Tensor, axes: usize) -> Result<Tensor> {
    let mut order: Shape = (0..z.rank()).collect();
    order[z.rank() - axes..].rotate_right(1);
    transpose(cx, z, &order)
}
