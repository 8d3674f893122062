//! WebP. The `image-webp` crate decompresses single images, but which files it accepts and how it
//! draws animations are not TensorFlow's, so the rest is done here.

mod animation;
mod container;

use std::fmt::Display;
use std::io::Cursor;

use container::{Bitstream, Container, Contents, LOSSLESS};
use image_webp::WebPDecoder;

use super::pixels::{afford, damaged};
use crate::error::{Error, Result, ensure};
use crate::kernels::base::Context;
use crate::tensor::{DType, Tensor};

fn invalid(problem: impl Display) -> Error {
    damaged("WebP", problem)
}

/// Gives `uint8` of shape `[frames, height, width, channels]`. The file decides the channels.
pub fn decode(cx: &Context, file: &[u8], channels: usize, most_frames: usize) -> Result<Tensor> {
    let Container { size: size @ [height, width], has_alpha, contents } = Container::parse(file)?;
    let stored = if has_alpha { 4 } else { 3 };
    ensure!(
        channels == 0 || channels == stored,
        "the WebP image has {stored} channels, not {channels}"
    );
    let allocate = |frames: usize, channels: usize| {
        let shape = [frames, height, width, channels];
        afford(cx, &shape, 0).and_then(|_| cx.allocate(DType::U8, &shape))
    };
    match contents {
        Contents::Still(bitstream) => {
            let mut out = allocate(1, stored)?;
            decompress(cx, &bitstream, stored, out.words_mut())?;
            Ok(out)
        }
        Contents::Animation(chunks) => {
            ensure!(channels != 3, "a WebP animation cannot have 3 channels");
            let frames = container::frames(chunks, size)?;
            let mut out = allocate(frames.len().min(most_frames), 4)?;
            animation::draw(cx, &frames, size, out.words_mut().as_chunks_mut().0)?;
            Ok(out)
        }
    }
}

/// Fills `out` with RGB or RGBA.
fn decompress(cx: &Context, bitstream: &Bitstream, channels: usize, out: &mut [u8]) -> Result<()> {
    let [height, width] = bitstream.size;
    // The decoder holds its own planes or pixels, those of the alpha, and transforms of both.
    let _scratch = afford(cx, &[height.next_multiple_of(16), width.next_multiple_of(16), 4], 3)?;
    let with_alpha = channels == 4 && (bitstream.has_alpha || bitstream.image.kind == LOSSLESS);
    let file = bitstream.to_file(with_alpha);
    let _copies = cx.reserve(2 * file.len())?;
    let mut decoder = WebPDecoder::new(Cursor::new(file)).map_err(invalid)?;
    if with_alpha || channels == 3 {
        return decoder.read_image(out).map_err(invalid);
    }
    let mut opaque = vec![0; height * width * 3];
    decoder.read_image(&mut opaque).map_err(invalid)?;
    for (out, &[red, green, blue]) in out.as_chunks_mut().0.iter_mut().zip(opaque.as_chunks().0) {
        *out = [red, green, blue, u8::MAX];
    }
    Ok(())
}
