//! The part of an image that is decoded, and at what scale.

use std::ops::Range;

use super::{Method, Options};
use crate::error::{Result, ensure};
use crate::kernels::image::jpeg::MAX_SAMPLES;
use crate::kernels::image::jpeg::frame::Frame;

pub struct View {
    pub method: Method,
    /// The side of a block of the image, which is 8 unless the image is scaled down.
    pub side: usize,
    pub rows: Range<usize>,
    /// The columns start at the edge of an MCU. Interpolation treats their ends as the image's
    /// edges.
    pub columns: Range<usize>,
    /// How many of the columns lie to the left of the requested window.
    pub margin: usize,
    pub has_last_row: bool,
    pub is_fancy: bool,
    /// Whether a crop has left some component a single sample wide.
    pub is_sliver: bool,
}

impl View {
    pub fn new(frame: &Frame, options: Options) -> Result<Self> {
        let [height, width] = frame.size.map(|side| side.div_ceil(options.ratio));
        let (stored, side) = (frame.components.len(), 8 / options.ratio);
        ensure!(
            height * width < MAX_SAMPLES.div_ceil(stored),
            "a {height}x{width} image is too large"
        );
        let window @ [top, left, rows, columns] = options.window.unwrap_or([0, 0, height, width]);
        let (bottom, right) = (top + rows, left + columns);
        ensure!(
            rows > 0 && columns > 0 && bottom <= height && right <= width,
            "the window {window:?} is not inside a {height}x{width} image"
        );
        let most = frame.max_sampling()[1];
        let margin = left % if stored == 1 { side } else { side * most };
        let is_sliver = frame.components.iter().enumerate().any(|(index, component)| {
            (margin + columns) * component.sampling[1] <= most && frame.samples(index, side)[1] > 1
        });
        Ok(Self {
            method: options.method,
            side,
            rows: top..bottom,
            columns: left - margin..right,
            margin,
            has_last_row: bottom == height,
            is_fancy: options.fancy_upscaling && side > 1,
            is_sliver,
        })
    }
}
