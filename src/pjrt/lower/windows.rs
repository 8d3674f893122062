//! Rules for convolutions and pooling, in two and three dimensions.

use super::array::Array;
use super::module::{integers, list};
use super::products::{FULL_PRECISION, accumulator};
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
pub struct Sweep {
    pub taps: usize,
    stride: usize,
    dilation: usize,
    /// A negative one cuts the input short.
    pub margins: [i64; 2],
}

impl Sweep {
    pub const NONE: Self = Self { taps: 1, stride: 1, dilation: 1, margins: [0, 0] };

    fn span(&self) -> i64 {
        ((self.taps - 1) * self.dilation + 1) as i64
    }
}

fn padding(sweeps: &[Sweep]) -> String {
    let pairs = list(sweeps.iter().map(|sweep| format!("{:?}", sweep.margins)));
    format!("padding = dense<[{pairs}]> : tensor<{}x2xi64>", sweeps.len())
}

/// Combines the elements of each window. There is a sweep for every axis.
pub fn slide<'m>(
    x: Array<'m>,
    combine: &str,
    start: Array<'m>,
    sweeps: &[Sweep],
    shape: &[usize],
) -> Array<'m> {
    let attributes = format!(
        "window_dimensions = {}, window_strides = {}, {}",
        integers(sweeps.iter().map(|sweep| sweep.taps)),
        integers(sweeps.iter().map(|sweep| sweep.stride)),
        padding(sweeps)
    );
    let (combiner, result) = (x.module.combiner(combine, x.dtype()), Type::new(x.dtype(), shape));
    x.module.emit("reduce_window", &[x, start], &[combiner], &attributes, &[result])[0]
}

/// The channels' axis, and the spatial ones.
fn axes(op: &Op) -> Result<(usize, Vec<usize>)> {
    let rank = op.shape().len();
    let channels = if op.is_channels_first()? { 1 } else { rank - 1 };
    Ok((channels, (1..rank).filter(|&axis| axis != channels).collect()))
}

/// For each spatial axis, how windows of `taps` lead from one shape to another.
fn sweeps(op: &Op, taps: &[usize], from: &[usize], to: &[usize]) -> Result<Vec<Sweep>> {
    let each = |name| op.attr(name, vec![1usize; from.len()]);
    let (strides, dilations) = (each("strides")?, each("dilations")?);
    let (padding, explicit) =
        (op.attr("padding", "")?, op.attr("explicit_paddings", Vec::<i64>::new())?);
    let sweep = |(axis, &taps): (usize, &usize)| {
        let plain =
            Sweep { taps, stride: strides[axis], dilation: dilations[axis], margins: [0, 0] };
        let needed = ((to[axis] - 1) * plain.stride) as i64 + plain.span() - from[axis] as i64;
        let before = match padding {
            "SAME" => needed.max(0) / 2,
            "EXPLICIT" => explicit[2 * axis],
            _ => 0,
        };
        Sweep { margins: [before, (needed - before).max(0)], ..plain }
    };
    Ok(axes(op)?.1.into_iter().zip(taps).map(sweep).collect())
}

/// `filter_ends` names the filter's last two axes, and the images are spread `spacing` apart first.
fn convolution<'m>(
    op: &Op<'_, 'm>,
    [images, filter]: [Array<'m>; 2],
    filter_ends: &str,
    sweeps: &[Sweep],
    spacing: &[usize],
    groups: usize,
) -> Result<Vec<Array<'m>>> {
    let spatial = list(0..sweeps.len());
    let layout = if op.is_channels_first()? {
        format!("[b, f, {spatial}]")
    } else {
        format!("[b, {spatial}, f]")
    };
    let attributes = format!(
        "dimension_numbers = #stablehlo.conv<{layout}x[{spatial}, {filter_ends}]->{layout}>, \
         window_strides = {}, {}, lhs_dilation = {}, rhs_dilation = {}, \
         feature_group_count = {groups} : i64, batch_group_count = 1 : i64, {FULL_PRECISION}",
        integers(sweeps.iter().map(|sweep| sweep.stride)),
        padding(sweeps),
        integers(spacing),
        integers(sweeps.iter().map(|sweep| sweep.dilation)),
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
    let (sweeps, groups) = (
        sweeps(op, &shape, &images.shape(), op.shape())?,
        images.shape()[channels] / shape[inputs],
    );
    convolution(op, [images, filter.reshape(&shape)], "i, o", &sweeps, &vec![1; inputs], groups)
}

/// A plain convolution, by the mirrored filter, of images with zeros between their pixels.
fn convolve_transposed<'m>(op: &Op<'_, 'm>) -> Result<Vec<Array<'m>>> {
    let (filter, images) = (op.input(1)?, op.input(2)?);
    let mut sweeps = sweeps(op, &filter.shape(), op.shape(), &images.shape())?;
    let spacing = Vec::from_iter(sweeps.iter().map(|sweep| sweep.stride));
    for (sweep, axis) in sweeps.iter_mut().zip(axes(op)?.1) {
        let spread = ((images.shape()[axis] - 1) * sweep.stride + 1) as i64;
        let before = sweep.span() - 1 - sweep.margins[0];
        let after = op.shape()[axis] as i64 + sweep.span() - 1 - spread - before;
        (sweep.stride, sweep.margins) = (1, [before, after]);
    }
    let mirrored = filter.reverse(&Vec::from_iter(0..sweeps.len()));
    convolution(op, [images, mirrored], "o, i", &sweeps, &spacing, 1)
}

fn pool<'m>(op: &Op<'_, 'm>) -> Result<Vec<Array<'m>>> {
    let (x, spatial, to) = (op.wide(0)?, axes(op)?.1, op.shape());
    let (from, window) = (x.shape(), op.attr("ksize", vec![1usize; to.len()])?);
    let taps = Vec::from_iter(spatial.iter().map(|&axis| window[axis]));
    let is_spatial = taps.iter().product::<usize>() == window.iter().product::<usize>();
    ensure!(is_spatial, Unimplemented, "it pools across channels");
    let mut all = vec![Sweep::NONE; x.rank()];
    spatial.iter().zip(sweeps(op, &taps, &from, to)?).for_each(|(&axis, sweep)| all[axis] = sweep);
    if op.kind().starts_with("Max") {
        // As in TensorFlow, NaN is skipped, and the lowest finite value is the least result.
        let lowest = x.like(if x.dtype() == DType::F32 { f32::MIN.into() } else { f64::MIN });
        let clean = x.compare("GT", lowest).select(x, lowest);
        return Ok(vec![slide(clean, "maximum", x.neutral("maximum"), &all, to)]);
    }
    // Padding does not count towards an average.
    let mut counts = x.like(1.0);
    for axis in spatial {
        let Sweep { taps, stride, margins: [before, _], .. } = all[axis];
        let inside = (0..to[axis]).map(|output| {
            let first = (output * stride) as i64 - before;
            (first + taps as i64).min(from[axis] as i64) - first.max(0)
        });
        let inside = Tensor::from(Vec::from_iter(inside)).cast(x.dtype())?;
        counts = counts * x.module.constant(&inside)?.spread(to, [axis]);
    }
    Ok(vec![slide(x, "add", x.like(0.0), &all, to) / counts])
}
