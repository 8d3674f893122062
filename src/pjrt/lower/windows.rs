//! Rules for convolutions and pooling, in two and three dimensions.

use super::array::Array;
use super::contractions::{Exactness, accumulator};
use super::module::{integers, list};
use super::rules::{Op, Rules};
use crate::error::{Result, ensure};
use crate::pjrt::ffi::Type;
use crate::tensor::{DType, Tensor};

pub const RULES: Rules = &[
    (&["Conv2D", "Conv3D", "DepthwiseConv2dNative"], convolve),
    (&["Conv2DBackpropInput", "Conv3DBackpropInputV2"], convolve_transposed),
    (&["MaxPool", "MaxPool3D", "AvgPool", "AvgPool3D"], pool),
];

/// How a window moves along one axis.
#[derive(Clone, Copy)]
pub struct WindowAxis {
    pub taps: usize,
    stride: usize,
    dilation: usize,
    /// The padding before and after. A negative margin cuts the input short.
    pub margins: [i64; 2],
}

impl WindowAxis {
    pub const NONE: Self = Self { taps: 1, stride: 1, dilation: 1, margins: [0, 0] };

    fn span(&self) -> i64 {
        ((self.taps - 1) * self.dilation + 1) as i64
    }
}

fn padding(window_axes: &[WindowAxis]) -> String {
    let pairs = list(window_axes.iter().map(|window_axis| format!("{:?}", window_axis.margins)));
    format!("padding = dense<[{pairs}]> : tensor<{}x2xi64>", window_axes.len())
}

/// Combines the elements of each window. `window_axes` has an entry for every axis.
pub fn reduce_window<'m>(
    x: Array<'m>,
    combine: &str,
    start: Array<'m>,
    window_axes: &[WindowAxis],
    shape: &[usize],
) -> Array<'m> {
    let attributes = format!(
        "window_dimensions = {}, window_strides = {}, {}",
        integers(window_axes.iter().map(|window_axis| window_axis.taps)),
        integers(window_axes.iter().map(|window_axis| window_axis.stride)),
        padding(window_axes)
    );
    let (combiner, result) = (x.module.combiner(combine, x.dtype()), Type::new(x.dtype(), shape));
    x.module.emit("reduce_window", &[x, start], &[combiner], &attributes, &[result])[0]
}

/// Returns the channel axis and the spatial axes.
fn axes(op: &Op) -> Result<(usize, Vec<usize>)> {
    let rank = op.shape().len();
    let channels = if op.is_channels_first()? { 1 } else { rank - 1 };
    Ok((channels, (1..rank).filter(|&axis| axis != channels).collect()))
}

/// Returns, for each spatial axis, how a window of `taps` leads from one shape to the other.
fn window_axes(op: &Op, taps: &[usize], from: &[usize], to: &[usize]) -> Result<Vec<WindowAxis>> {
    let each = |name| op.attr(name, vec![1usize; from.len()]);
    let (strides, dilations) = (each("strides")?, each("dilations")?);
    let (padding, explicit) =
        (op.attr("padding", "")?, op.attr("explicit_paddings", Vec::<i64>::new())?);
    let window_axis = |(axis, &taps): (usize, &usize)| {
        let plain =
            WindowAxis { taps, stride: strides[axis], dilation: dilations[axis], margins: [0, 0] };
        let needed = ((to[axis] - 1) * plain.stride) as i64 + plain.span() - from[axis] as i64;
        let before = match padding {
            "SAME" => needed.max(0) / 2,
            "EXPLICIT" => explicit[2 * axis],
            _ => 0,
        };
        WindowAxis { margins: [before, (needed - before).max(0)], ..plain }
    };
    Ok(axes(op)?.1.into_iter().zip(taps).map(window_axis).collect())
}

/// `filter_ends` names the filter's last two axes, and the images are spread `spacing` apart first.
fn convolution<'m>(
    op: &Op<'_, 'm>,
    [images, filter]: [Array<'m>; 2],
    filter_ends: &str,
    window_axes: &[WindowAxis],
    spacing: &[usize],
    groups: usize,
) -> Result<Vec<Array<'m>>> {
    ensure!(images.dtype().is_float(), Unimplemented, "a GPU has no convolution of integers");
    let (spatial, exactness) = (list(0..window_axes.len()), Exactness::of(op)?);
    let [images, filter] = [images, filter].map(|operand| operand.convert(exactness.dtype));
    let layout = if op.is_channels_first()? {
        format!("[b, f, {spatial}]")
    } else {
        format!("[b, {spatial}, f]")
    };
    let attributes = format!(
        "dimension_numbers = #stablehlo.conv<{layout}x[{spatial}, {filter_ends}]->{layout}>, \
         window_strides = {}, {}, lhs_dilation = {}, rhs_dilation = {}, \
         feature_group_count = {groups} : i64, batch_group_count = 1 : i64, {}",
        integers(window_axes.iter().map(|window_axis| window_axis.stride)),
        padding(window_axes),
        integers(spacing),
        integers(window_axes.iter().map(|window_axis| window_axis.dilation)),
        exactness.attribute(),
    );
    let result = Type::new(accumulator(images.dtype()), op.shape());
    Ok(vec![images.module.op("convolution", &[images, filter], &attributes, result)])
}

fn convolve<'m>(op: &Op<'_, 'm>) -> Result<Vec<Array<'m>>> {
    let (images, filter, (channels, spatial)) = (op.input(0)?, op.input(1)?, axes(op)?);
    let (mut shape, inputs) = (filter.shape(), spatial.len());
    if op.kind() == "DepthwiseConv2dNative" {
        (shape[inputs], shape[inputs + 1]) = (1, op.shape()[channels]);
    }
    let (window_axes, groups) = (
        window_axes(op, &shape, &images.shape(), op.shape())?,
        images.shape()[channels] / shape[inputs],
    );
    convolution(
        op,
        [images, filter.reshape(&shape)],
        "i, o",
        &window_axes,
        &vec![1; inputs],
        groups,
    )
}

/// Lowers a transposed convolution as a plain one, by the mirrored filter, of images with zeros
/// between their pixels.
fn convolve_transposed<'m>(op: &Op<'_, 'm>) -> Result<Vec<Array<'m>>> {
    let (filter, images) = (op.input(1)?, op.input(2)?);
    let mut window_axes = window_axes(op, &filter.shape(), op.shape(), &images.shape())?;
    let spacing = Vec::from_iter(window_axes.iter().map(|window_axis| window_axis.stride));
    for (window_axis, axis) in window_axes.iter_mut().zip(axes(op)?.1) {
        let spread = ((images.shape()[axis] - 1) * window_axis.stride + 1) as i64;
        let before = window_axis.span() - 1 - window_axis.margins[0];
        let after = op.shape()[axis] as i64 + window_axis.span() - 1 - spread - before;
        (window_axis.stride, window_axis.margins) = (1, [before, after]);
    }
    let mirrored = filter.reverse(&Vec::from_iter(0..window_axes.len()));
    convolution(op, [images, mirrored], "o, i", &window_axes, &spacing, 1)
}

fn pool<'m>(op: &Op<'_, 'm>) -> Result<Vec<Array<'m>>> {
    let (x, spatial, to) = (op.wide(0)?, axes(op)?.1, op.shape());
    let (from, window) = (x.shape(), op.attr("ksize", vec![1usize; to.len()])?);
    let taps = Vec::from_iter(spatial.iter().map(|&axis| window[axis]));
    let is_spatial = taps.iter().product::<usize>() == window.iter().product::<usize>();
    ensure!(is_spatial, Unimplemented, "it pools across channels");
    let mut all = vec![WindowAxis::NONE; x.rank()];
    spatial
        .iter()
        .zip(window_axes(op, &taps, &from, to)?)
        .for_each(|(&axis, window_axis)| all[axis] = window_axis);
    if op.kind().starts_with("Max") {
        // As in TensorFlow, NaN is skipped, and the lowest finite value is the least result.
        let lowest = x.like(if x.dtype() == DType::F32 { f32::MIN.into() } else { f64::MIN });
        let clean = x.compare("GT", lowest).select(x, lowest);
        return Ok(vec![reduce_window(clean, "maximum", x.neutral("maximum"), &all, to)]);
    }
    // Padding does not count towards an average.
    let mut counts = x.like(1.0);
    for axis in spatial {
        let WindowAxis { taps, stride, margins: [before, _], .. } = all[axis];
        let inside = (0..to[axis]).map(|output| {
            let first = (output * stride) as i64 - before;
            (first + taps as i64).min(from[axis] as i64) - first.max(0)
        });
        let inside = Tensor::from(Vec::from_iter(inside)).cast(x.dtype())?;
        counts = counts * x.module.constant(&inside)?.spread(to, [axis]);
    }
    Ok(vec![reduce_window(x, "add", x.like(0.0), &all, to) / counts])
}
