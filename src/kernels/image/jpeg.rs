//! JPEG.

use jpeg_decoder::{ColorTransform, Decoder, PixelFormat};

use super::pixels::{afford, assemble, damaged};
use crate::error::{Result, bail, ensure};
use crate::kernels::base::Context;
use crate::tensor::{DType, Tensor};

/// Coefficients, planes and interleaved pixels may all be held at once, in whole blocks.
const BYTES_PER_SAMPLE: usize = 6;
const LARGEST_BLOCK: usize = 32;
/// Each scan is a pass over the image that can cost the file only a few bytes.
const MAX_SCANS: usize = 500;

fn open(file: &[u8]) -> Result<(Decoder<&[u8]>, [usize; 3])> {
    let mut decoder = Decoder::new(file);
    decoder.read_info().map_err(|problem| damaged("JPEG", problem))?;
    let info = decoder.info().ok_or_else(|| damaged("JPEG", "it has no frame"))?;
    let channels = match info.pixel_format {
        PixelFormat::L8 => 1,
        PixelFormat::RGB24 => 3,
        PixelFormat::CMYK32 | PixelFormat::L16 => {
            bail!(Unimplemented, "JPEG in CMYK or of more than 8 bits is not supported")
        }
    };
    Ok((decoder, [info.height.into(), info.width.into(), channels]))
}

pub fn shape(file: &[u8]) -> Result<[usize; 3]> {
    open(file).map(|(_, shape)| shape)
}

/// The marker and contents of each segment before the first scan, and the rest of the file.
fn split(file: &[u8]) -> (impl Iterator<Item = (u8, &[u8])> + Clone, &[u8]) {
    fn next<'a>(rest: &mut &'a [u8]) -> Option<(u8, &'a [u8])> {
        let &[0xff, marker @ (..=0xd9 | 0xdb..=0xfe), high, low, ..] = *rest else { return None };
        let (segment, after) =
            rest.split_at_checked(2 + usize::from(u16::from_be_bytes([high, low])))?;
        *rest = after;
        Some((marker, segment.get(4..)?))
    }
    let (mut headers, mut scans) = (&file[2..], &file[2..]);
    while next(&mut scans).is_some() {}
    (std::iter::from_fn(move || next(&mut headers)), scans)
}

/// Whether a segment says that the components are red, green and blue rather than YCbCr.
fn declares_rgb((marker, contents): (u8, &[u8])) -> bool {
    match (marker, contents) {
        (0xee, [b'A', b'd', b'o', b'b', b'e', .., transform]) => *transform == 0,
        (0xc0..=0xc3, [.., b'R', _, _, b'G', _, _, b'B', _, _]) => true,
        _ => false,
    }
}

/// Gives `uint8`. With `channels` of 0, the file decides.
pub fn decode(cx: &Context, file: &[u8], channels: usize) -> Result<Tensor> {
    let (mut decoder, [height, width, stored]) = open(file)?;
    let channels = if channels == 0 { stored } else { channels };
    ensure!(matches!(channels, 1 | 3), "a JPEG image cannot have {channels} channels");
    let (mut headers, rest) = split(file);
    let scans =
        rest.windows(2).filter(|marker| *marker == [0xff, 0xda]).take(MAX_SCANS + 1).count();
    ensure!(scans <= MAX_SCANS, "the JPEG image has more than {MAX_SCANS} scans");
    let [rows, columns] = [height, width].map(|size| size.next_multiple_of(LARGEST_BLOCK));
    let _scratch = afford(cx, &[rows, columns, stored], BYTES_PER_SAMPLE)?;
    cx.spend(rows * columns * scans)?;
    let is_rgb = headers.any(declares_rgb);
    if channels < stored {
        // This leaves the components as they are stored, and grey is the first of YCbCr.
        decoder.set_color_transform(ColorTransform::RGB);
    }
    let bytes = decoder.decode().map_err(|problem| damaged("JPEG", problem))?;
    ensure!(
        bytes.len() == height * width * stored,
        Unimplemented,
        "this kind of JPEG is not supported"
    );
    if channels == stored {
        return cx.collect(&[height, width, channels], bytes);
    }
    assemble(cx, DType::U8, [height, width, channels], &|index| {
        let sample = |channel| f32::from(bytes[index * stored + channel]);
        if is_rgb && stored == 3 {
            return [(0.299 * sample(0) + 0.587 * sample(1) + 0.114 * sample(2)).round() as u16; 4];
        }
        [bytes[index * stored].into(); 4]
    })
}
