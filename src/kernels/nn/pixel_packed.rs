//! Convolutions with too few output channels to fill a tile, computed for several neighbouring
//! pixels at once.
//!
//! Those pixels' channels are the columns of one wider filter, which holds the real one at each
//! pixel's offset, and zeros elsewhere.

use super::window::Axis;
use crate::error::Result;
use crate::kernels::base::Context;
use crate::kernels::linalg::{ChannelTerms, Epilogue, Matrices, Packed};
use crate::kernels::simd::Simd;
use crate::tensor::{DType, Tensor};

/// The shares of a full tile's rate that dot products and tiles of one vector reach.
const DOTS_RATE: f32 = 0.3;
const NARROW_RATE: f32 = 0.8;
/// With fewer windows, making the wider filter takes too much of the time.
const MIN_WINDOWS: usize = 256;

pub struct PixelPacked<'a> {
    x: &'a Tensor,
    axes: [Axis; 2],
    filter: &'a Packed,
    outputs: usize,
    pixels: usize,
    /// How the wider filter moves across the image.
    wide: Axis,
}

impl<'a> PixelPacked<'a> {
    /// Returns `None` unless the method applies.
    pub fn new(simd: Simd, x: &'a Tensor, axes: [Axis; 2], filter: &'a Packed) -> Option<Self> {
        let (across, outputs) = (axes[1], filter.columns_of_one()?);
        let pixels = 2 * simd.lanes() / outputs;
        let wide = Axis {
            output: across.output.div_ceil(pixels.max(1)),
            taps: across.taps + pixels.saturating_sub(1) * across.stride,
            stride: pixels * across.stride,
            ..across
        };
        let fits = pixels > 1 && across.dilation == 1 && x.dtype() == DType::F32;
        fits.then_some(Self { x, axes, filter, outputs, pixels, wide })
    }

    pub fn is_worthwhile(&self, simd: Simd) -> bool {
        let ([down, across], lanes) = (self.axes, simd.lanes() as f32);
        let usual = match self.filter.panel_width() {
            Some(_) => NARROW_RATE * self.outputs as f32 / lanes,
            None => DOTS_RATE,
        };
        let useful = across.taps as f32 * (across.output * self.outputs) as f32;
        let done = self.wide.taps as f32 * self.wide.output as f32 * 2.0 * lanes;
        useful / done > 1.15 * usual
            && self.x.shape()[0] * down.output * self.wide.output >= MIN_WINDOWS
    }

    /// Fills `out` by having `convolve` apply the wider filter, and returns what that returns. It
    /// gives `None` if an input is not finite, which the zeros would spread.
    pub fn apply<T>(
        &self,
        cx: &Context,
        out: &mut Tensor,
        epilogue: Epilogue,
        convolve: impl FnOnce([Axis; 2], &Packed, &mut Tensor, Epilogue) -> Result<T>,
    ) -> Result<Option<T>> {
        let Self { x, axes: [down, across], outputs, pixels, wide, .. } = *self;
        let (simd, inputs, columns) = (cx.simd, x.shape()[3], pixels * outputs);
        cx.spend(x.len() / 4)?;
        if !cx.is_dry_run() && x.words::<f32>().iter().fold(false, |any, x| any | !x.is_finite()) {
            return Ok(None);
        }
        let (narrow, per_row) = (self.filter.unpack(cx)?, across.taps * inputs * outputs);
        let depth = down.taps * wide.taps * inputs;
        let mut weights = cx.collect(&[depth, columns], std::iter::repeat(0f32))?;
        let rows = weights.words_mut::<f32>().chunks_mut(wide.taps * inputs * columns);
        for (to, from) in rows.zip(narrow.words::<f32>().chunks(per_row)) {
            for pixel in 0..pixels {
                let to = &mut to[pixel * (across.stride * inputs * columns + outputs)..];
                for (at, &weight) in to
                    .chunks_mut(columns)
                    .zip(from.chunks(outputs))
                    .flat_map(|(to, from)| to.iter_mut().zip(from))
                {
                    *at = weight;
                }
            }
        }
        let filter = Packed::new(cx, &weights, Matrices::stacked(1, depth, columns, false), depth)?;
        let terms = epilogue.terms.repeat(cx, pixels)?;
        let (line, padded) = (across.output * outputs, wide.output * columns);
        let apply = |out: &mut Tensor, epilogue: Epilogue| {
            let epilogue = Epilogue { terms: ChannelTerms::new(&terms), ..epilogue };
            convolve([down, wide], &filter, out, epilogue)
        };
        if line == padded {
            return apply(out, epilogue).map(Some);
        }
        let mut lines = cx.allocate(DType::F32, &[out.len() / line, padded])?;
        let outcome = apply(&mut lines, Epilogue::default())?;
        cx.fill(out.words_mut(), line, 1, &|start, out: &mut [f32]| {
            let from = lines.words::<f32>()[start / line * padded..].chunks(padded);
            out.chunks_mut(line).zip(from).for_each(|(to, from)| to.copy_from_slice(&from[..line]));
            epilogue.after_terms().apply(simd, start, out);
        })?;
        cx.release(lines);
        Ok(Some(outcome))
    }
}
