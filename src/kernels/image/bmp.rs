//! BMP, of the uncompressed kinds that TensorFlow reads. As in TensorFlow, a palette is ignored.

use super::pixels::{assemble, damaged};
use crate::error::{Result, ensure};
use crate::kernels::base::Context;
use crate::tensor::{DType, Tensor, element_count};

/// Gives `uint8`. With `channels` of 0, the file decides.
pub fn decode(cx: &Context, file: &[u8], channels: usize) -> Result<Tensor> {
    let header: &[u8; 34] = file.first_chunk().ok_or_else(|| damaged("BMP", "it is cut short"))?;
    let field = |at: usize| i32::from_le_bytes(std::array::from_fn(|byte| header[at + byte]));
    let (start, width, height, bits) = (field(10), field(18), field(22), field(28) & 0xffff);
    ensure!(start >= 0 && width > 0 && height != 0, "the BMP header is not valid");
    ensure!(matches!(bits, 8 | 24 | 32), "a BMP image must have 8, 24 or 32 bits for each pixel");
    // Compression method 3 compresses nothing. It only names the bits of each channel.
    ensure!(matches!(field(30), 0 | 3), Unimplemented, "compressed BMP is not supported");
    let (rows, columns, stored) =
        (height.unsigned_abs() as usize, width as usize, bits as usize / 8);
    let channels = if channels == 0 { stored } else { channels };
    ensure!(
        channels > 1 || stored == 1,
        Unimplemented,
        "making grey of a BMP image is not supported"
    );
    let line = (columns * stored).next_multiple_of(4);
    let pixels =
        element_count(&[rows, line]).ok().and_then(|len| file.get(start as usize..)?.get(..len));
    let pixels = pixels.ok_or_else(|| damaged("BMP", "it is cut short"))?;
    assemble(cx, DType::U8, [rows, columns, channels], &|index| {
        let row = if height < 0 { index / columns } else { rows - 1 - index / columns };
        let pixel = &pixels[row * line + index % columns * stored..][..stored];
        let alpha = pixel.get(3).copied().unwrap_or(u8::MAX);
        match *pixel {
            [blue, green, red, ..] => [red, green, blue, alpha],
            _ => [pixel[0], pixel[0], pixel[0], alpha],
        }
        .map(u16::from)
    })
}
