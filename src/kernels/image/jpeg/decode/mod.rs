//! The JPEG decoder.

mod arithmetic;
mod bits;
mod codebook;
mod colour;
mod huffman;
mod idct;
mod plane;
mod qm;
mod reconstruct;
mod scan;
mod segments;
mod smooth;
mod source;
mod view;

use colour::Conversion;
pub use idct::Method;
use plane::Plane;
use reconstruct::Reconstruction;
use segments::Parser;
use source::Fault;
use view::View;

use super::vectorized;
use crate::error::{Result, ensure};
use crate::kernels::base::Context;
use crate::kernels::image::pixels::afford;
use crate::tensor::{DType, Tensor};

#[derive(Clone, Copy)]
pub struct Options {
    pub method: Method,
    /// By how much to scale the image down: 1, 2, 4 or 8.
    pub ratio: usize,
    /// Whether to interpolate components that have fewer samples than the image.
    pub fancy_upscaling: bool,
    /// Whether to make a whole image of a file that is cut short.
    pub recovers: bool,
    /// Without `recovers`, a file that is cut short must have this share of its rows. The other
    /// rows are black.
    pub acceptable_fraction: f32,
    /// The top, left, height and width of the part that is wanted, after scaling.
    pub window: Option<[usize; 4]>,
}

/// The height, the width and the number of components.
pub fn shape(file: &[u8]) -> Result<[usize; 3]> {
    let (mut parser, mut frame) = Parser::open(file, false).map_err(Fault::into_error)?;
    // TensorFlow reads the first scan's header here, but does not look at its band.
    frame.is_progressive = false;
    parser.first_scan(&frame).map_err(Fault::into_error)?;
    Ok([frame.size[0], frame.size[1], frame.components.len()])
}

/// Gives `uint8`. With `channels` of 0, the file decides.
pub fn decode(cx: &Context, file: &[u8], channels: usize, options: Options) -> Result<Tensor> {
    ensure!(matches!(channels, 0 | 1 | 3), "a JPEG image cannot have {channels} channels");
    let (mut parser, frame) = Parser::open(file, options.recovers).map_err(Fault::into_error)?;
    let scan = parser.first_scan(&frame).map_err(Fault::into_error)?;
    let stored = frame.components.len();
    let channels = if channels == 0 { stored.min(3) } else { channels };
    let conversion = Conversion::new(&frame, &parser.defined, channels)?;
    let view = View::new(&frame, options)?;
    drop(afford(cx, &[frame.size[0], frame.size[1], stored], 0)?);
    // A scan's data is copied, without its stuffed bytes, to a buffer that grows by doubling.
    let _data = cx.reserve(2 * file.len())?;
    let planes = (0..conversion.inputs()).map(|component| Plane::new(cx, &frame, component, &view));
    let mut planes = planes.collect::<Result<Vec<_>>>()?;
    let (height, width) = (view.rows.len(), view.columns.len() - view.margin);
    let mut image = cx.allocate(DType::U8, &[height, width, channels])?;

    let present = Reconstruction::new(cx, parser, &frame, &view, &mut planes).run(scan)?;
    if (present as f32 / height as f32) < options.acceptable_fraction.min(1.0) {
        return Err(Fault::Unfinished.into_error());
    }
    let (decoded, missing) = image.words_mut().split_at_mut(present * width * channels);
    missing.fill(0);
    paint(cx, &view, &planes, conversion, decoded, width * channels)?;
    planes.into_iter().for_each(|plane| cx.release(plane.samples));
    Ok(image)
}

/// Fills `out` with the first rows of the view, each `len` bytes long.
fn paint(
    cx: &Context,
    view: &View,
    planes: &[Plane],
    conversion: Conversion,
    out: &mut [u8],
    len: usize,
) -> Result<()> {
    let simd = cx.simd;
    cx.fill(out, len, 1, &|start, out| {
        let mut scratch = Vec::from_iter(planes.iter().map(Plane::scratch));
        vectorized(
            simd,
            #[inline(always)]
            || {
                for (out, y) in out.chunks_mut(len).zip(view.rows.start + start / len..) {
                    let mut lines = [&[][..]; 4];
                    for ((line, plane), scratch) in lines.iter_mut().zip(planes).zip(&mut scratch) {
                        *line = &plane.line(y, scratch)[view.margin..];
                    }
                    conversion.apply(lines, out);
                }
            },
        );
    })
}
