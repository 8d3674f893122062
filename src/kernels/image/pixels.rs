//! What the decoders share: limits on size, and changing the number of channels.

use std::fmt::Display;

use crate::error::{Error, Result, ensure, error};
use crate::kernels::base::Context;
use crate::tensor::{DType, Reservation, Tensor, element_count};

/// TensorFlow's decoders stop near this size too. The limit holds even on a device with no memory
/// limit.
const MAX_SAMPLES: usize = 1 << 30;

pub fn damaged(format: &str, problem: impl Display) -> Error {
    error!(InvalidArgument, "cannot decode the {format} image: {problem}")
}

/// Accounts for decoding an image of the size that a header claims, before any of it is done.
pub fn afford(cx: &Context, shape: &[usize], bytes_per_sample: usize) -> Result<Reservation> {
    let samples = element_count(shape)?;
    ensure!(samples < MAX_SAMPLES, "an image of shape {shape:?} is too large");
    cx.spend(samples * 16)?;
    cx.reserve(samples * bytes_per_sample)
}

/// Makes a `uint8` or `uint16` image from each pixel's red, green, blue and alpha. With fewer than
/// three channels, red stands for grey.
pub fn assemble(
    cx: &Context,
    dtype: DType,
    shape @ [_, _, channels]: [usize; 3],
    pixel: &(dyn Fn(usize) -> [u16; 4] + Sync),
) -> Result<Tensor> {
    let mut out = cx.allocate(DType::U16, &shape)?;
    cx.fill(out.words_mut::<u16>(), channels, 4, &|start, out| {
        for (out, index) in out.chunks_mut(channels).zip(start / channels..) {
            let [red, green, blue, alpha] = pixel(index);
            let samples = [red, if channels == 2 { alpha } else { green }, blue, alpha];
            out.iter_mut().zip(samples).for_each(|(out, sample)| *out = sample);
        }
    })?;
    cx.cast(out, dtype)
}
