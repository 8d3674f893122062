//! Ops that choose at random among what they are given: shuffles and draws of classes.

use super::philox::double_fractions;
use super::source::{BLOCKS_PER_RESULT, Form, Stream};
use super::xla;
use crate::error::{Result, ensure};
use crate::kernels::base::{Context, Registry, dims, kernel, size};
use crate::tensor::{DType, Tensor, with_word};

pub fn register(ops: &mut Registry) {
    for (name, form) in [("RandomShuffle", Form::Stateful), ("StatelessShuffle", Form::Keyed)] {
        form.add(ops, name, 1, |_, source| {
            kernel(move |args, cx| shuffle(cx, source.open(args, 1)?, &args[0]))
        });
    }
    for (name, form) in [("Multinomial", Form::Stateful), ("StatelessMultinomial", Form::Seeded)] {
        form.add(ops, name, 2, |setup, source| {
            let dtype = setup.get_or("output_dtype", DType::I64)?;
            ensure!(matches!(dtype, DType::I32 | DType::I64), "classes cannot be {dtype}");
            kernel(move |args, cx| {
                let (stream, logits, draws) = (source.open(args, 2)?, &args[0], size(&args[1])?);
                let [_, classes] = dims(logits)?;
                ensure!(logits.dtype().is_float(), "logits must be floats, got {}", logits.dtype());
                ensure!(classes > 0, "there must be at least one class");
                match source.is_under_xla() {
                    true => cx.cast(xla::multinomial(cx, stream.claim(0), logits, draws)?, dtype),
                    false => multinomial(cx, stream, logits, draws, dtype),
                }
            })
        });
    }
}

fn shuffle(cx: &Context, stream: Stream, input: &Tensor) -> Result<Tensor> {
    if input.len() <= 1 {
        return Ok(input.clone());
    }
    let (rows, mut out) = (input.shape()[0], cx.allocate(input.dtype(), input.shape())?);
    let width = input.len() / rows;
    cx.spend(rows * 16 + input.footprint() / 2)?;
    let words = stream.claim((rows - 1).div_ceil(4)).blocks().flatten();
    with_word!(input.dtype(), T => {
            let out = out.words_mut::<T>();
            out.clone_from_slice(input.words());
            let progress = cx.progress();
    for (row, word) in (0..rows - 1).zip(words) { progress.advance(16 + width)?;
                let other = row + word as usize % (rows - row);
                (0..width).for_each(|column| out.swap(row * width + column, other * width + column));
            }
        });
    Ok(out)
}

fn multinomial(
    cx: &Context,
    stream: Stream,
    logits: &Tensor,
    draws: usize,
    dtype: DType,
) -> Result<Tensor> {
    let [rows, classes] = dims(logits)?;
    let mut out = cx.allocate(dtype, &[rows, draws])?;
    if out.is_empty() {
        return Ok(out);
    }
    let wide = cx.cast(logits.clone(), DType::F64)?;
    let mut totals = cx.allocate(DType::F64, &[classes])?;
    let totals = totals.words_mut::<f64>();
    cx.spend((wide.len() + out.len()).saturating_mul(32))?;

    // Each draw takes two words.
    let results = rows * draws.next_multiple_of(4) * 2;
    let start = stream.claim(results.saturating_mul(BLOCKS_PER_RESULT));
    let mut fractions = start.blocks().flat_map(double_fractions);
    let progress = cx.progress();
    for (row, logits) in wide.words::<f64>().chunks(classes).enumerate() {
        progress.advance(32 * classes)?;
        let top = logits.iter().copied().filter(|logit| logit.is_finite()).fold(f64::MIN, f64::max);
        let mut sum = 0.0;
        for (total, logit) in totals.iter_mut().zip(logits) {
            sum += if logit.is_finite() { (logit - top).exp() } else { 0.0 };
            *total = sum;
        }
        for (at, fraction) in (row * draws..(row + 1) * draws).zip(&mut fractions) {
            progress.advance(32)?;
            let class = totals.partition_point(|&total| total <= fraction * sum);
            match dtype {
                DType::I32 => out.words_mut()[at] = class as i32,
                _ => out.words_mut()[at] = class as i64,
            }
        }
    }
    Ok(out)
}
