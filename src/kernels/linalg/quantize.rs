//! Rounds weights to `i8`, with a scale for each output channel.

use std::ops::Range;

use super::encode::{ROUNDER, Spread};
use crate::error::Result;
use crate::kernels::base::Context;
use crate::tensor::{DType, Shape, Tensor};

pub struct Quantized {
    pub values: Tensor,
    /// It has the weights' rank, and broadcasts against them.
    pub scales: Tensor,
    /// The mean step over the mean magnitude. That is about 0.035 for a normal distribution, and more
    /// where outliers set the scales. It is not a number unless the weights are finite.
    pub coarseness: f32,
}

/// `axes` number the channels, and are the first or the last of the `f32` weights.
pub fn quantize(cx: &Context, weights: &Tensor, axes: Range<usize>) -> Result<Quantized> {
    let (shape, from, simd) = (weights.shape(), weights.words::<f32>(), cx.simd);
    let size = |axis: usize| if axes.contains(&axis) { shape[axis] } else { 1 };
    let scale_shape = Shape::from_iter((0..shape.len()).map(size));
    let channels: usize = scale_shape.iter().product();
    let (depth, is_last) = (from.len() / channels, axes.end == shape.len());

    // Each channel's largest magnitude, and the sum of its magnitudes.
    let mut figures = vec![[0f32; 2]; channels];
    cx.fill(&mut figures, 64, depth, &|first, figures| {
        if !is_last {
            for (figures, row) in figures.iter_mut().zip(from[first * depth..].chunks(depth)) {
                *figures = Spread::of(simd, row).magnitudes();
            }
            return;
        }
        for row in from.chunks(channels) {
            for ([peak, total], x) in figures.iter_mut().zip(&row[first..]) {
                (*peak, *total) = (if x.abs() > *peak { x.abs() } else { *peak }, *total + x.abs());
            }
        }
    })?;
    let scales = cx.collect(&scale_shape, figures.iter().map(|[peak, _]| peak / 127.0))?;
    let inverse = |&scale: &f32| if scale >= f32::MIN_POSITIVE { scale.recip() } else { 0.0 };
    let factors = Vec::from_iter(scales.words::<f32>().iter().map(inverse));

    let (mut values, len) =
        (cx.allocate(DType::I8, shape)?, if is_last { channels } else { depth });
    cx.fill(values.words_mut::<i8>(), len, 1, &|start, to| {
        let round = |x: f32| (x + ROUNDER).to_bits() as i8;
        for ((to, from), row) in
            to.chunks_mut(len).zip(from[start..].chunks(len)).zip(start / len..)
        {
            let pairs = to.iter_mut().zip(from);
            match is_last {
                true => pairs.zip(&factors).for_each(|((to, x), factor)| *to = round(x * factor)),
                false => pairs.for_each(|(to, x)| *to = round(x * factors[row])),
            }
        }
    })?;
    let [peaks, total] = [0, 1].map(|at| figures.iter().map(|it| f64::from(it[at])).sum::<f64>());
    let coarseness = peaks / 127.0 * depth as f64 / (total + f64::MIN_POSITIVE);
    Ok(Quantized { values, scales, coarseness: coarseness as f32 })
}
