//! PNG, converted between depths and colour types as libpng does it.

use std::io::Cursor;

use png::{BitDepth, ColorType, Decoder, Limits, Transformations};

use super::pixels::{afford, assemble, damaged};
use crate::error::{Result, ensure};
use crate::kernels::base::Context;
use crate::tensor::{DType, Tensor};

/// The shares of red, green and blue in grey, out of 2^15.
const LUMA: [u32; 3] = [9797, 19234, 3737];

/// Gives `uint8` or `uint16`. With `channels` of 0, the file decides.
pub fn decode(cx: &Context, file: &[u8], channels: usize, dtype: DType) -> Result<Tensor> {
    let damaged = |problem| damaged("PNG", problem);
    let mut decoder = Decoder::new_with_limits(Cursor::new(file), Limits::default());
    decoder.set_transformations(Transformations::EXPAND);
    decoder.set_ignore_text_chunk(true);
    decoder.set_ignore_iccp_chunk(true);
    let header = decoder.read_header_info().map_err(damaged)?;
    let (height, width) = (header.height as usize, header.width as usize);
    let (colours, depth) = (header.color_type, header.bit_depth);
    let size = if depth == BitDepth::Sixteen { 2 } else { 1 };
    let _scratch = afford(cx, &[height, width, 4], size)?;
    let mut reader = decoder.read_info().map_err(damaged)?;
    let stored = reader.output_color_type().0.samples();
    let channels = match channels {
        0 if colours == ColorType::Indexed => stored,
        0 => colours.samples(),
        asked => asked,
    };
    let to_grey = channels < 3 && stored >= 3;
    let gamma = reader.info().gamma().map(|gamma| f64::from(gamma.into_value()));
    let gamma = gamma.filter(|gamma| to_grey && *gamma > 0.0 && (gamma - 1.0).abs() > 0.05);
    ensure!(
        gamma.is_none() || size == 1,
        Unimplemented,
        "making grey of a 16-bit PNG that declares a gamma is not supported"
    );
    let curves = gamma.map(|gamma| [curve(gamma.recip()), curve(gamma)]);
    let mut bytes = cx.allocate(DType::U8, &[height, width, stored * size])?;
    reader.next_frame(bytes.words_mut()).map_err(damaged)?;

    // TensorFlow's added alpha is the highest value of the file's own depth, even below 8 bits.
    let (bytes, opaque) = (bytes.words::<u8>(), ((1u32 << depth as u32) - 1) as u16);
    assemble(cx, dtype, [height, width, channels], &|index| {
        let sample = |channel: usize| {
            let bytes = &bytes[(index * stored + channel) * size..][..size];
            bytes.iter().fold(0, |sample, &byte| sample << 8 | u16::from(byte))
        };
        let mut colour = if stored < 3 { [sample(0); 3] } else { [0, 1, 2].map(sample) };
        if to_grey && colour != [colour[0]; 3] {
            colour[0] = match &curves {
                Some([to_light, from_light]) => {
                    from_light[grey(colour.map(|value| to_light[value as usize]), true) as usize]
                }
                None => grey(colour, size == 2),
            };
        }
        let alpha = if stored.is_multiple_of(2) { sample(stored - 1) } else { opaque };
        [colour[0], colour[1], colour[2], alpha].map(|sample| match (size, dtype) {
            (2, DType::U8) => sample >> 8,
            (1, DType::U16) => sample * 257,
            _ => sample,
        })
    })
}

fn curve(power: f64) -> [u16; 256] {
    std::array::from_fn(|value| (255.0 * (value as f64 / 255.0).powf(power)).round() as u16)
}

fn grey(colour: [u16; 3], round: bool) -> u16 {
    let sum: u32 = colour.iter().zip(LUMA).map(|(&value, share)| u32::from(value) * share).sum();
    ((sum + (u32::from(round) << 14)) >> 15) as u16
}
