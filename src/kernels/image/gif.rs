//! GIF. As in TensorFlow, each frame is drawn over the last, whatever its disposal method.

use gif::{DecodeOptions, Decoder, DecodingError};

use super::pixels::{afford, damaged};
use crate::error::{Error, Result, ensure};
use crate::kernels::base::Context;
use crate::tensor::{DType, Tensor};

fn invalid(problem: DecodingError) -> Error {
    damaged("GIF", problem)
}

fn open(file: &[u8], headers_only: bool) -> Result<Decoder<&[u8]>> {
    let mut options = DecodeOptions::new();
    options.skip_frame_decoding(headers_only);
    options.read_info(file).map_err(invalid)
}

/// Gives `uint8` of shape `[frames, height, width, 3]`, at the size of the largest frame.
pub fn decode(cx: &Context, file: &[u8], channels: usize, most_frames: usize) -> Result<Tensor> {
    ensure!(matches!(channels, 0 | 3), "a GIF image cannot have {channels} channels");
    let (mut headers, mut frames, mut height, mut width) = (open(file, true)?, 0, 0, 0);
    while let Some(frame) = headers.next_frame_info().map_err(invalid)? {
        (height, width) = (height.max(frame.height.into()), width.max(frame.width.into()));
        frames += 1;
    }
    let shape = [frames.min(most_frames), height, width, 3];
    ensure!(!shape.contains(&0), "the GIF image is empty");
    drop(afford(cx, &shape, 1)?);
    let (mut out, area) = (cx.allocate(DType::U8, &shape)?, height * width);
    let (mut indices, mut decoder) = (cx.allocate(DType::U8, &[area])?, open(file, false)?);
    let pixels = out.words_mut::<u8>().as_chunks_mut::<3>().0;
    for start in (0..pixels.len()).step_by(area) {
        match start {
            0 => pixels[..area].fill([0; 3]),
            _ => pixels.copy_within(start - area..start, start),
        }
        let frame = decoder.next_frame_info().map_err(invalid)?;
        let frame = frame.ok_or_else(|| damaged("GIF", "a frame is missing"))?;
        let [top, left, rows, columns] =
            [frame.top, frame.left, frame.height, frame.width].map(usize::from);
        let (transparent, indices) =
            (frame.transparent, &mut indices.words_mut()[..rows * columns]);
        decoder.read_into_buffer(indices).map_err(invalid)?;
        let palette = decoder.palette().map_err(invalid)?.as_chunks().0;
        for (line, y) in indices.chunks(columns.max(1)).zip(top..height) {
            for (&index, x) in line.iter().zip(left..width) {
                if Some(index) != transparent {
                    let colour = palette.get(usize::from(index));
                    pixels[start + y * width + x] =
                        *colour.ok_or_else(|| damaged("GIF", "a colour is not in the palette"))?;
                }
            }
        }
    }
    Ok(out)
}
