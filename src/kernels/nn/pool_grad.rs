//! The gradients of pooling, and where each maximum lies.

use super::floats::doubles;
use super::resample::Resampling;
use super::volume::{Volume, Windows};
use crate::error::{Result, ensure};
use crate::graph::RowRule;
use crate::kernels::array::gather;
use crate::kernels::base::{
    Args, Context, Kernel, Number, Registry, Setup, dims, kernel, kernel_with_outputs, same_dtype,
    sizes, with_wide,
};
use crate::tensor::{DType, Tensor};

/// In three dimensions, every value this near the maximum gets the whole gradient.
const TIE: f64 = 1e-5;

type MaxGradient = fn(&Context, &Volume, [usize; 3], &Args) -> Result<Tensor>;

pub fn register(ops: &mut Registry) {
    ops.add("AvgPoolGrad", 2, |setup| mean_gradient(setup, 4));
    ops.add("AvgPool3DGrad", 2, |setup| mean_gradient(setup, 5));
    let table: [(_, _, MaxGradient); 4] = [
        ("MaxPoolGrad", 4, max_gradient),
        ("MaxPool3DGrad", 5, max_gradient),
        ("MaxPoolGradGrad", 4, second_gradient),
        ("MaxPool3DGradGrad", 5, second_gradient),
    ];
    for (name, rank, gradient) in table {
        ops.add(name, 3, move |setup| {
            let (volume, taps) = parse(setup, rank)?;
            kernel(move |args, cx| gradient(cx, &volume, taps, args))
        })
        .keeps_rows_apart(RowRule::batch_of(3));
    }
    let table: [(_, MaxGradient); 2] =
        [("MaxPoolGradV2", max_gradient), ("MaxPoolGradGradV2", second_gradient)];
    for (name, gradient) in table {
        ops.add(name, 5, move |setup| {
            let volume = Volume::parse(setup, 4)?;
            kernel(move |args, cx| {
                let mut volume = volume;
                volume.strides = volume.spatial("strides", &sizes(&args[4])?)?;
                gradient(cx, &volume, volume.spatial("ksize", &sizes(&args[3])?)?, args)
            })
        })
        .keeps_rows_apart(RowRule::batch_of(3));
    }
    ops.add("MaxPoolWithArgmax", 1, max_with_places)
        .outputs(&["output", "argmax"])
        .keeps_rows_apart(RowRule::MaxPoolWithArgmax);
}

fn parse(setup: &Setup, rank: usize) -> Result<(Volume, [usize; 3])> {
    let volume = Volume::parse(setup, rank)?;
    let taps = volume.attribute(setup, "ksize")?;
    volume.padding.check_pool([taps[1], taps[2]])?;
    Ok((volume, taps))
}

fn mean_gradient(setup: &Setup, rank: usize) -> Result<Kernel> {
    let (volume, taps) = parse(setup, rank)?;
    kernel(move |args, cx| {
        let windows = volume.windows(volume.channels_last(&sizes(&args[0])?)?, taps)?;
        let mut dy = volume.enter(cx, &args[1])?;
        windows.check_output(&dy, windows.channels)?;
        for (index, axis) in windows.axes.iter().enumerate().skip(5 - rank) {
            let span = axis.taps.min(axis.input);
            let mean = Resampling::new(cx, (axis.input, axis.output), span, &|output, terms| {
                let taps = axis.taps_inside(output);
                let share = 1.0 / taps.len() as f64;
                terms.extend(taps.map(|tap| (axis.position(output, tap), share)));
            })?;
            dy = mean.transposed(cx)?.apply(cx, dy, index + 1)?;
        }
        volume.leave(cx, dy, args[1].dtype())
    })
}

/// The flat index in `x` of the first maximum of each window.
fn places_of_maxima(cx: &Context, windows: &Windows, x: &Tensor) -> Result<Tensor> {
    fn find<T: Number>(cx: &Context, windows: &Windows, x: &[T], places: &mut [i64]) -> Result<()> {
        cx.fill(places, windows.channels, 2 * windows.span(), &|start, places| {
            places.fill(-1);
            for (places, pixel) in
                places.chunks_mut(windows.channels).zip(start / windows.channels..)
            {
                windows.visit(pixel, |_, first| {
                    for (best, at) in places.iter_mut().zip(first..) {
                        if *best < 0 || x[*best as usize] < x[at] {
                            *best = at as i64;
                        }
                    }
                });
            }
        })
    }
    let mut places = cx.allocate(DType::I64, &windows.output(windows.channels))?;
    ensure!(places.is_empty() || !x.is_empty(), "an empty image has no maximum");
    with_wide!(x.dtype(), T => find::<T>(cx, windows, x.words(), places.words_mut())?);
    Ok(places)
}

fn max_with_places(setup: &Setup) -> Result<Kernel> {
    let (volume, taps) = parse(setup, 4)?;
    let (with_batch, index_dtype) =
        (setup.get_or("include_batch_in_index", false)?, setup.get_or("Targmax", DType::I64)?);
    kernel_with_outputs(move |args, cx| {
        let x = volume.enter(cx, &args[0])?;
        let windows = volume.windows(dims(&x)?, taps)?;
        let (mut places, len) = (places_of_maxima(cx, &windows, &x)?, x.len());
        let y = gather(cx, &x.reshape([len])?, &places, 0, 0)?;
        if !with_batch {
            places.words_mut::<i64>().iter_mut().for_each(|at| *at %= (len / windows.batch) as i64);
        }
        let outputs =
            [volume.leave(cx, y, args[0].dtype())?, volume.leave(cx, places, index_dtype)?];
        Ok(outputs.into_iter().collect())
    })
}

fn max_gradient(cx: &Context, volume: &Volume, taps: [usize; 3], args: &Args) -> Result<Tensor> {
    same_dtype(&args[0], &args[1])?;
    ensure!(args[1].shape() == args[2].shape(), "the output and its gradient differ in shape");
    let (x, dy) = (volume.enter(cx, &args[0])?, volume.enter(cx, &args[2])?);
    let windows = volume.windows(dims(&x)?, taps)?;
    windows.check_output(&dy, windows.channels)?;
    if volume.rank == 5 {
        let (x, y, dy) =
            (doubles(cx, &x)?, doubles(cx, &volume.enter(cx, &args[1])?)?, doubles(cx, &dy)?);
        let mut dx = cx.allocate(DType::F64, x.shape())?;
        share_among_ties(cx, &windows, [x.words(), y.words(), dy.words()], dx.words_mut())?;
        return volume.leave(cx, dx, args[2].dtype());
    }
    let (places, mut dx) =
        (places_of_maxima(cx, &windows, &x)?, cx.allocate(dy.dtype(), x.shape())?);
    with_wide!(dx.dtype(), T => {
        let sums = dx.words_mut::<T>();
        sums.fill(T::ZERO);
        for (&at, &value) in places.words::<i64>().iter().zip(dy.words()) {
            sums[at as usize] = sums[at as usize].plus(value);
        }
    });
    volume.leave(cx, dx, args[2].dtype())
}

/// The gradient of the gradient: its third input, at the first maximum of each window.
fn second_gradient(cx: &Context, volume: &Volume, taps: [usize; 3], args: &Args) -> Result<Tensor> {
    ensure!(args[0].shape() == args[2].shape(), "the input and the gradient differ in shape");
    let (x, slopes) = (volume.enter(cx, &args[0])?, volume.enter(cx, &args[2])?);
    let windows = volume.windows(dims(&x)?, taps)?;
    windows.check_output(&volume.enter(cx, &args[1])?, windows.channels)?;
    let picked =
        gather(cx, &slopes.reshape([x.len()])?, &places_of_maxima(cx, &windows, &x)?, 0, 0)?;
    volume.leave(cx, picked, args[2].dtype())
}

fn share_among_ties(
    cx: &Context,
    windows: &Windows,
    [x, y, dy]: [&[f64]; 3],
    dx: &mut [f64],
) -> Result<()> {
    cx.spend(y.len().saturating_mul(2 * windows.span()))?;
    dx.fill(0.0);
    let (channels, progress) = (windows.channels.max(1), cx.progress());
    for (pixel, (maxima, dy)) in y.chunks(channels).zip(dy.chunks(channels)).enumerate() {
        progress.advance(2 * windows.span() * channels)?;
        windows.visit(pixel, |_, first| {
            for ((maximum, gradient), at) in maxima.iter().zip(dy).zip(first..) {
                if (x[at] - maximum).abs() < TIE {
                    dx[at] += gradient;
                }
            }
        });
    }
    Ok(())
}
