//! The numbers that XLA makes of Philox's bits, which a function with `jit_compile` must give.

use std::f64::consts::{SQRT_2, TAU};

use super::Distribution;
use super::philox::{Philox, fraction, join};
use crate::error::Result;
use crate::kernels::base::{Context, around_axis};
use crate::kernels::math::inverse_erf;
use crate::tensor::{DType, Tensor};

/// The share of a normal distribution that lies within two standard deviations.
const WITHIN_TWO: f64 = 0.954_499_736_103_641_6;

/// `len` numbers in [0, 1), as `f64`, with as many random bits as XLA gives the dtype.
fn uniforms(cx: &Context, start: Philox, dtype: DType, len: usize) -> Result<Tensor> {
    let mut out = cx.allocate(DType::F64, &[len])?;
    let per_block = if dtype == DType::F64 { 2 } else { 4 };
    cx.fill(out.words_mut::<f64>(), per_block, 16, &|first, out| {
        for (block, out) in start.skip(first / per_block).blocks().zip(out.chunks_mut(per_block)) {
            for (at, out) in out.iter_mut().enumerate() {
                *out = match dtype {
                    DType::F64 => {
                        (join(block[2 * at], block[2 * at + 1]) >> 12) as f64 * f64::EPSILON
                    }
                    DType::F16 => fraction(block[at], 10).into(),
                    _ => fraction(block[at] >> 9, 23).into(),
                };
            }
        }
    })?;
    Ok(out)
}

pub fn floats(
    cx: &Context,
    start: Philox,
    kind: Distribution,
    dtype: DType,
    shape: &[usize],
) -> Result<Tensor> {
    let mut out = cx.allocate(DType::F64, shape)?;
    if out.is_empty() {
        return cx.cast(out, dtype);
    }
    // Each Box-Muller pair lies along the first axis of even size, or else along the longest.
    let shape = if shape.is_empty() { &[1] } else { shape };
    let longest = (0..shape.len()).rev().max_by_key(|&axis| shape[axis]);
    let axis = shape.iter().position(|size| size.is_multiple_of(2)).or(longest).unwrap_or(0);
    let (outer, size, inner) = around_axis(shape, axis);
    let padded = if kind == Distribution::Normal { size.next_multiple_of(2) } else { size };
    let uniforms = uniforms(cx, start, dtype, outer * padded * inner)?;
    let uniforms = uniforms.words::<f64>();
    let draw = |at: usize| match kind {
        Distribution::Uniform => uniforms[at],
        Distribution::Truncated => {
            let y = WITHIN_TWO * (2.0 * uniforms[at] - 1.0);
            SQRT_2 * inverse_erf(y, 1.0 - y.abs())
        }
        Distribution::Normal => {
            let (row, position) = (at / inner / size, at / inner % size);
            let pair = (row * padded + position / 2 * 2) * inner + at % inner;
            let radius = (-2.0 * uniforms[pair].max(1e-7).ln()).sqrt();
            let (sin, cos) = (TAU * uniforms[pair + inner]).sin_cos();
            radius * if position % 2 == 0 { sin } else { cos }
        }
    };
    let work = if kind == Distribution::Truncated { 400 } else { 40 };
    cx.fill(out.words_mut::<f64>(), 1, work, &|first, out| {
        for (at, out) in (first..).zip(out) {
            *out = match dtype {
                // XLA cuts the low bits off, so that a uniform number stays below 1.
                DType::BF16 => f32::from_bits((draw(at) as f32).to_bits() & !0xffff).into(),
                _ => draw(at),
            };
        }
    })?;
    cx.cast(out, dtype)
}

/// Draws classes by the Gumbel-max trick. There must be at least one class.
pub fn multinomial(cx: &Context, start: Philox, logits: &Tensor, draws: usize) -> Result<Tensor> {
    let (dtype, rows, classes) = (logits.dtype(), logits.shape()[0], logits.shape()[1]);
    let mut out = cx.allocate(DType::I64, &[rows, draws])?;
    let mut scores = uniforms(cx, start, dtype, out.len().saturating_mul(classes))?;
    let tiny = if dtype == DType::F64 { f64::MIN_POSITIVE } else { f32::MIN_POSITIVE.into() };
    cx.fill(scores.words_mut::<f64>(), 1, 30, &|_, uniforms| {
        uniforms.iter_mut().for_each(|it| *it = (-it.max(tiny).ln()).ln());
    })?;
    // The noise and the scores are rounded to the logits' dtype, which decides ties.
    let rounded = |tensor| cx.cast(cx.cast(tensor, dtype)?, DType::F64);
    let (mut scores, logits) = (rounded(scores)?, cx.cast(logits.clone(), DType::F64)?);
    for (draw, scores) in scores.words_mut::<f64>().chunks_mut(classes).enumerate() {
        let logits = &logits.words::<f64>()[draw / draws * classes..];
        scores.iter_mut().zip(logits).for_each(|(score, logit)| *score = logit - *score);
    }
    let scores = rounded(scores)?;
    for (out, scores) in
        out.words_mut::<i64>().iter_mut().zip(scores.words::<f64>().chunks(classes))
    {
        let better = |best: usize, class| if scores[class] > scores[best] { class } else { best };
        *out = (1..classes).fold(0, better) as i64;
    }
    Ok(out)
}
