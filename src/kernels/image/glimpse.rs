//! `ExtractGlimpse`: a window of each image, with noise where it lies outside.

use crate::error::{Result, bail, ensure};
use crate::kernels::array::zeros;
use crate::kernels::base::{Context, Kernel, Registry, Setup, dims, kernel, sizes};
use crate::kernels::random::{Distribution, unseeded};
use crate::tensor::{DType, Tensor};

pub fn register(ops: &mut Registry) {
    ops.add("ExtractGlimpse", 3, |setup| glimpses(setup, true)).draws_random_numbers();
    ops.add("ExtractGlimpseV2", 3, |setup| glimpses(setup, false)).draws_random_numbers();
}

fn noise(setup: &Setup) -> Result<Option<Distribution>> {
    Ok(match (setup.get_or("noise", "uniform")?, setup.get_or("uniform_noise", true)?) {
        ("uniform", _) | ("", true) => Some(Distribution::Uniform),
        ("gaussian" | "", false) => Some(Distribution::Normal),
        ("zero", false) => None,
        (noise, uniform) => bail!(InvalidArgument, "noise={noise:?} with uniform_noise={uniform}"),
    })
}

fn glimpses(setup: &Setup, is_first_version: bool) -> Result<Kernel> {
    let (centered, normalized) =
        (setup.get_or("centered", true)?, setup.get_or("normalized", true)?);
    let noise = noise(setup)?;
    let start = move |offset: f32, image: usize, window: usize| {
        let (image, window) = (image as f32, window as f32);
        let offset = if normalized { offset * image } else { offset };
        (match (centered, is_first_version) {
            (true, _) if is_first_version || normalized => {
                offset / 2.0 + image / 2.0 - window / 2.0
            }
            (true, _) => offset + image / 2.0,
            (false, true) => offset - window / 2.0,
            (false, false) => offset,
        }) as isize
    };
    kernel(move |args, cx| {
        let ([batch, height, width, channels], x) = (dims(&args[0])?, args[0].as_slice::<f32>()?);
        let [rows, columns] = sizes(&args[1])?[..] else {
            bail!(InvalidArgument, "the size must be a height and a width")
        };
        ensure!(args[2].shape() == [batch, 2], "expected two offsets for each of {batch} images");
        let (offsets, shape) = (args[2].as_slice::<f32>()?, [batch, rows, columns, channels]);
        let mut out = match noise {
            Some(kind) if !x.is_empty() => background(cx, kind, &args[0], shape)?,
            _ => zeros(cx, DType::F32, &shape)?,
        };
        cx.fill(out.words_mut::<f32>(), channels, 8, &|first, out| {
            for (out, pixel) in out.chunks_mut(channels).zip(first / channels..) {
                let image = pixel / columns / rows;
                let source = |at: usize, axis: usize, size, window| {
                    let start = start(offsets[2 * image + axis], size, window);
                    at.checked_add_signed(start).filter(|&at| at < size)
                };
                let row = source(pixel / columns % rows, 0, height, rows);
                if let Some((row, column)) = row.zip(source(pixel % columns, 1, width, columns)) {
                    let from = ((image * height + row) * width + column) * channels;
                    out.copy_from_slice(&x[from..][..channels]);
                }
            }
        })?;
        Ok(out)
    })
}

/// Uniform noise spans the values of an image. Normal noise is like each of its channels, and
/// stays within its values.
fn background(cx: &Context, kind: Distribution, x: &Tensor, shape: [usize; 4]) -> Result<Tensor> {
    let (mut out, [batch, .., channels]) = (unseeded(cx, kind, &shape)?, shape);
    if out.is_empty() {
        return Ok(out);
    }
    cx.spend(4 * (x.len() + out.len()))?;
    let (step, len) = (if kind == Distribution::Normal { channels } else { 1 }, out.len() / batch);
    for (out, image) in
        out.words_mut::<f32>().chunks_mut(len).zip(x.words().chunks(x.len() / batch))
    {
        for first in 0..step {
            let values = image[first..].iter().step_by(step).copied();
            let count = values.len() as f32;
            let low = values.clone().fold(f32::INFINITY, f32::min);
            let high = values.clone().fold(low, f32::max);
            let (mut shift, mut scale) = (low, high - low);
            if kind == Distribution::Normal {
                shift = values.clone().sum::<f32>() / count;
                scale = (values.map(|value| (value - shift).powi(2)).sum::<f32>() / count).sqrt();
            }
            for draw in out[first..].iter_mut().step_by(step) {
                *draw = (shift + scale * *draw).min(high).max(low);
            }
        }
    }
    Ok(out)
}
