//! Other ops on neighbourhoods: patches, grey-scale dilation and local response normalisation.

use super::floats::doubles;
use super::volume::{Volume, Windows};
use crate::error::{Result, ensure};
use crate::graph::RowRule;
use crate::kernels::array::strided;
use crate::kernels::base::{
    Context, Kernel, Number, Registry, Setup, dims, kernel, same_dtype, with_wide,
};
use crate::tensor::{DType, element_count};

pub fn register(ops: &mut Registry) {
    ops.add("ExtractImagePatches", 1, patches).keeps_rows_apart(RowRule::BATCH);
    ops.add("Dilation2D", 2, dilation).keeps_rows_apart(RowRule::BATCH);
    ops.add("LRN", 1, response_norm).keeps_rows_apart(RowRule::BATCH);
    // Narrow integers would have to wrap before they are compared.
    ops.lack_dtypes(&[DType::I8, DType::I16, DType::U8, DType::U16, DType::U32], &["Dilation2D"]);
}

fn parse_with_rates(setup: &Setup) -> Result<Volume> {
    let mut volume = Volume::parse(setup, 4)?;
    volume.dilations = volume.attribute(setup, "rates")?;
    Ok(volume)
}

fn patches(setup: &Setup) -> Result<Kernel> {
    let volume = parse_with_rates(setup)?;
    let taps @ [_, rows, columns] = volume.attribute(setup, "ksizes")?;
    kernel(move |args, cx| {
        let windows = volume.windows(volume.channels_last(args[0].shape())?, taps)?;
        let [n, _, h, w, c] = windows.output(windows.channels);
        let shape = [n, h, w, rows, columns, c];
        let patches = if element_count(&shape)? == 0 {
            cx.allocate(args[0].dtype(), &shape)?
        } else {
            let padded = windows.pad(cx, &args[0].clone().reshape(windows.input())?)?;
            let ([_, down, across], [_, row, column]) = (padded.per_output, padded.per_tap);
            strided(cx, &padded.data, 0, &shape, &[padded.per_image, down, across, row, column, 1])?
        };
        patches.reshape([n, h, w, rows * columns * c])
    })
}

fn dilation(setup: &Setup) -> Result<Kernel> {
    fn dilate<T: Number>(
        cx: &Context,
        windows: &Windows,
        x: &[T],
        filter: &[T],
        out: &mut [T],
    ) -> Result<()> {
        let channels = windows.channels;
        cx.fill(out, channels, 2 * windows.span(), &|start, out| {
            out.fill(T::MIN);
            for (out, pixel) in out.chunks_mut(channels).zip(start / channels..) {
                windows.visit(pixel, |[_, row, column], first| {
                    let heights = &filter[(row * windows.axes[2].taps + column) * channels..];
                    for ((best, value), &height) in out.iter_mut().zip(&x[first..]).zip(heights) {
                        if value.plus(height) > *best {
                            *best = value.plus(height);
                        }
                    }
                });
            }
        })
    }
    let volume = parse_with_rates(setup)?;
    kernel(move |args, cx| {
        same_dtype(&args[0], &args[1])?;
        let (x, filter) = (volume.enter(cx, &args[0])?, cx.widen(&args[1])?);
        let dtype = args[0].dtype();
        let [rows, columns, channels] = dims(&filter)?;
        let windows = volume.windows(dims(&x)?, [1, rows, columns])?;
        ensure!(channels == windows.channels, "the filter and the input differ in channels");
        let mut out = cx.allocate(x.dtype(), &windows.output(channels))?;
        with_wide!(x.dtype(), T => dilate::<T>(cx, &windows, x.words(), filter.words(), out.words_mut())?);
        volume.leave(cx, out, dtype)
    })
}

fn response_norm(setup: &Setup) -> Result<Kernel> {
    let radius = setup.get_or("depth_radius", 5usize)?;
    let number = |name, default: f32| setup.get_or(name, default).map(f64::from);
    let (bias, alpha, beta) = (number("bias", 1.0)?, number("alpha", 1.0)?, number("beta", 0.5)?);
    kernel(move |args, cx| {
        let (x, [_, _, _, channels]) = (doubles(cx, &args[0])?, dims(&args[0])?);
        let (mut out, radius) = (cx.allocate(DType::F64, x.shape())?, radius.min(channels));
        cx.fill(out.words_mut::<f64>(), 1, 32 + 2 * radius, &|start, out| {
            let pixels = x.words::<f64>()[start - start % channels..].chunks(channels);
            let places = pixels.flat_map(|pixel| (0..channels).map(move |at| (pixel, at)));
            for (out, (pixel, at)) in out.iter_mut().zip(places.skip(start % channels)) {
                let near = &pixel[at.saturating_sub(radius)..channels.min(at + radius + 1)];
                let energy: f64 = near.iter().map(|value| value * value).sum();
                *out = pixel[at] * (bias + alpha * energy).powf(-beta);
            }
        })?;
        cx.cast(out, args[0].dtype())
    })
}
