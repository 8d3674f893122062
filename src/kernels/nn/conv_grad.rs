//! The gradients of convolutions. Each tap is one matrix multiplication, so no window is ever laid
//! out whole.

use super::conv_3d::groups;
use super::volume::{Volume, Windows};
use crate::error::{Result, ensure};
use crate::graph::{RowRule, SizeInputs};
use crate::kernels::array::{stack, strided, zeros};
use crate::kernels::base::{
    Args, Context, Number, Registry, dims, kernel, same_dtype, sizes, with_wide,
};
use crate::kernels::linalg::{Epilogue, MatMul};
use crate::kernels::math::{MUL, Reduction};
use crate::tensor::{Tensor, element_count};

type Gradient = fn(&Context, &Volume, bool, &Args) -> Result<Tensor>;

const MATMUL: MatMul = MatMul { batched: false, transpose_left: false, transpose_right: false };

pub fn register(ops: &mut Registry) {
    let table: [(_, _, _, Gradient); 5] = [
        ("Conv2DBackpropFilter", 4, false, of_filter),
        ("Conv3DBackpropFilterV2", 5, false, of_filter),
        ("Conv3DBackpropInputV2", 5, false, of_input),
        ("DepthwiseConv2dNativeBackpropFilter", 4, true, of_filter),
        ("DepthwiseConv2dNativeBackpropInput", 4, true, of_input),
    ];
    for (name, rank, depthwise, gradient) in table {
        let op = ops
            .add(name, 3, move |setup| {
                let volume = Volume::parse(setup, rank)?;
                kernel(move |args, cx| gradient(cx, &volume, depthwise, args))
            })
            .hints(&["use_cudnn_on_gpu"])
            .heavy();
        if name.contains("Input") {
            op.keeps_rows_apart(RowRule::TransposedConvolution).takes_sizes(SizeInputs::At(0));
        }
    }
}

/// Checks that the input, the filter and the output's gradient belong to one convolution.
fn fit(
    volume: &Volume,
    depthwise: bool,
    input: [usize; 5],
    filter: &[usize],
    dy: &Tensor,
) -> Result<Windows> {
    element_count(filter)?;
    let (taps, inputs, outputs) = volume.filter(filter)?;
    let windows = volume.windows(input, taps)?;
    ensure!(
        !depthwise || inputs == windows.channels,
        "the filter and the input differ in channels"
    );
    ensure!(groups(inputs, windows.channels)? == 1, Unimplemented, "groups are not supported here");
    windows.check_output(dy, if depthwise { inputs * outputs } else { outputs })?;
    Ok(windows)
}

fn of_filter(cx: &Context, volume: &Volume, depthwise: bool, args: &Args) -> Result<Tensor> {
    same_dtype(&args[0], &args[2])?;
    let (x, shape, dy) =
        (volume.enter(cx, &args[0])?, sizes(&args[1])?, volume.enter(cx, &args[2])?);
    let windows = fit(volume, depthwise, dims(&x)?, &shape, &dy)?;
    if x.is_empty() || dy.is_empty() {
        return zeros(cx, args[0].dtype(), &shape);
    }
    // The sizes are only numbers so far, and the parts below are many and small.
    let held = element_count(&shape)?.saturating_mul(8);
    let taps: usize = windows.axes.iter().map(|axis| axis.taps).product();
    cx.spend(taps.saturating_mul(256))?;
    let _parts = cx.reserve(held.saturating_add(taps.saturating_mul(size_of::<Tensor>())))?;

    let ([n, d, h, w, depth], channels) = (dims(&dy)?, windows.channels);
    let (padded, pixels, mut parts) = (windows.pad(cx, &x)?, n * d * h * w, Vec::new());
    let (image, [deep, down, across]) = (padded.per_image, padded.per_output);
    if depthwise {
        let dy = dy.reshape([pixels, channels, depth / channels])?;
        for start in windows.taps().map(|tap| padded.offset(tap)) {
            let steps = [image, deep, down, across, 1];
            let read = strided(cx, &padded.data, start, &windows.output(channels), &steps)?;
            let products = MUL.apply(cx, &read.reshape([pixels, channels, 1])?, &dy)?;
            parts.push(Reduction::Sum.apply(cx, &products, &[true, false, false])?);
            cx.release(products);
        }
    } else {
        let (dy, columns) = (dy.reshape([pixels, depth])?, windows.axes[2].taps);
        let packed = MATMUL.pack(cx, &dy)?;
        // A whole row of taps at once keeps the left matrix tall when there are few channels.
        for start in windows.taps().step_by(columns).map(|tap| padded.offset(tap)) {
            let steps = [padded.per_tap[2], 1, image, deep, down, across];
            let read = strided(cx, &padded.data, start, &[columns, channels, n, d, h, w], &steps)?
                .reshape([columns * channels, pixels])?;
            parts.push(MATMUL.apply_packed(cx, &read, dy.shape(), &packed, Epilogue::default())?);
            cx.release(read);
        }
    }
    cx.cast(stack(cx, &Vec::from_iter(&parts), 0)?.reshape(shape)?, args[0].dtype())
}

fn of_input(cx: &Context, volume: &Volume, depthwise: bool, args: &Args) -> Result<Tensor> {
    same_dtype(&args[1], &args[2])?;
    let (filter, dy) = (cx.widen(&args[1])?, volume.enter(cx, &args[2])?);
    let shape = volume.channels_last(&sizes(&args[0])?)?;
    let windows = fit(volume, depthwise, shape, filter.shape(), &dy)?;
    let mut dx = cx.allocate(dy.dtype(), &shape)?;
    with_wide!(dx.dtype(), T => dx.words_mut::<T>().fill(T::ZERO));
    if !dx.is_empty() && !dy.is_empty() {
        let (_, inputs, outputs) = volume.filter(filter.shape())?;
        let pixels = dy.len() / dy.shape()[4];
        for (index, tap) in windows.taps().enumerate() {
            let weights = filter.view(index * inputs * outputs, &[inputs, outputs])?;
            let part = if depthwise {
                let products =
                    MUL.apply(cx, &dy.clone().reshape([pixels, inputs, outputs])?, &weights)?;
                Reduction::Sum.apply(cx, &products, &[false, false, true])?
            } else {
                let matmul = MatMul { transpose_right: true, ..MATMUL };
                matmul.apply(cx, &dy.clone().reshape([pixels, outputs])?, &weights)?
            };
            with_wide!(dx.dtype(), T => add_tap::<T>(cx, &windows, tap, part.words(), dx.words_mut())?);
            cx.release(part);
        }
    }
    volume.leave(cx, dx, args[1].dtype())
}

/// Adds each output pixel of `part` to the input pixel that one of its taps reads.
fn add_tap<T: Number>(
    cx: &Context,
    windows: &Windows,
    tap: [usize; 3],
    part: &[T],
    dx: &mut [T],
) -> Result<()> {
    let ([deep, down, across], channels) = (windows.axes, windows.channels);
    let len = across.input * channels;
    cx.fill(dx, len, 1, &|start, dx| {
        for (sums, line) in dx.chunks_mut(len).zip(start / len..) {
            let (plane, y) = (line / down.input, down.reader(line % down.input, tap[1]));
            let (Some(z), Some(y)) = (deep.reader(plane % deep.input, tap[0]), y) else { continue };
            let first = ((plane / deep.input * deep.output + z) * down.output + y) * across.output;
            for x in (0..across.output).filter(|&x| across.taps_inside(x).contains(&tap[2])) {
                let sums = &mut sums[across.position(x, tap[2]) * channels..][..channels];
                for (sum, &value) in sums.iter_mut().zip(&part[(first + x) * channels..]) {
                    *sum = sum.plus(value);
                }
            }
        }
    })
}
