//! Drawing an animation's frames over one another, with the rounding of libwebp.

use std::ops::Range;

use super::container::Frame;
use super::decompress;
use crate::error::Result;
use crate::kernels::base::Context;
use crate::tensor::DType;

type Rgba = [u8; 4];

/// Fills `out` with the canvas as it is after each frame. The canvas starts out transparent.
pub fn draw(cx: &Context, frames: &[Frame], size: [usize; 2], out: &mut [Rgba]) -> Result<()> {
    let (width, area) = (size[1], size[0] * size[1]);
    let (mut cleared, mut is_blank) = ([0..0, 0..0], true);
    for (frame, start) in frames.iter().zip((0..out.len()).step_by(area)) {
        let is_whole = frame.bitstream.size == size;
        let is_key = is_blank || is_whole && !(frame.blends && frame.bitstream.has_alpha);
        match is_key {
            true => out[start..][..area].fill([0; 4]),
            false => out.copy_within(start - area..start, start),
        }
        let canvas = &mut out[start..][..area];
        for y in cleared[0].clone() {
            canvas[y * width..][cleared[1].clone()].fill([0; 4]);
        }
        let [rows, columns] = extent(frame);
        let mut pixels = cx.allocate(DType::U8, &[rows.len(), columns.len(), 4])?;
        decompress(cx, &frame.bitstream, 4, pixels.words_mut())?;
        for (line, y) in pixels.words::<u8>().as_chunks().0.chunks(columns.len()).zip(rows) {
            for (&pixel, x) in line.iter().zip(columns.clone()) {
                // Blending with nothing is left out, since it would round.
                let is_bare = is_key || cleared[0].contains(&y) && cleared[1].contains(&x);
                let below = &mut canvas[y * width + x];
                *below = if frame.blends && !is_bare { blend(pixel, *below) } else { pixel };
            }
        }
        cx.release(pixels);
        cleared = if frame.is_disposed { extent(frame) } else { [0..0, 0..0] };
        is_blank = frame.is_disposed && (is_whole || is_key);
    }
    Ok(())
}

fn extent(frame: &Frame) -> [Range<usize>; 2] {
    [0, 1].map(|axis| frame.origin[axis]..frame.origin[axis] + frame.bitstream.size[axis])
}

fn blend(above: Rgba, below: Rgba) -> Rgba {
    let share = match above[3] {
        0 => return below,
        u8::MAX => return above,
        alpha => u32::from(alpha),
    };
    let other_share = (u32::from(below[3]) * (256 - share)) >> 8;
    let scale = (1 << 24) / (share + other_share);
    let mix = |at: usize| {
        (((u32::from(above[at]) * share + u32::from(below[at]) * other_share) * scale) >> 24) as u8
    };
    [mix(0), mix(1), mix(2), (share + other_share) as u8]
}
