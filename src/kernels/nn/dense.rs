//! Picks the method for a dense convolution, and computes directly what a faster one may not.

use std::sync::OnceLock;

use smallvec::SmallVec;

use super::bands::Bands;
use super::error_check::ErrorCheck;
use super::pixel_packed::PixelPacked;
use super::window::Axis;
use super::winograd::Winograd;
use crate::error::Result;
use crate::kernels::array::pad_with_zeros;
use crate::kernels::base::{Context, dims};
use crate::kernels::linalg::{Batch, ElementRun, Epilogue, Packed, Rows, multiply};
use crate::tensor::{DType, Tensor};

/// If the error check fails more than one output in this many, the direct method is quicker for
/// all.
const MAX_FAILING: usize = 4;
/// The floats of the windows that are copied out at a time, to compute those outputs again.
const COPIED_FLOATS: usize = 1 << 18;

pub struct DenseFilter {
    /// One matrix for each group.
    pub packed: Packed,
    /// The dtype that the weights came in.
    pub stored: DType,
    /// The first call that is large enough for Winograd's method makes the error check.
    pub error_check: OnceLock<ErrorCheck>,
}

impl From<Packed> for DenseFilter {
    fn from(packed: Packed) -> Self {
        Self { packed, stored: DType::F32, error_check: OnceLock::new() }
    }
}

pub struct Dense<'a> {
    pub x: &'a Tensor,
    pub axes: [Axis; 2],
    /// The input channels of one group.
    pub inputs: usize,
    pub filter: &'a DenseFilter,
}

impl Dense<'_> {
    /// The direct method also takes over if another has no room or no answer.
    pub fn apply(&self, cx: &Context, out: &mut Tensor, epilogue: Epilogue) -> Result<()> {
        if self.filter.packed.is_f32() && self.apply_faster(cx, out, epilogue).unwrap_or(false) {
            return Ok(());
        }
        self.direct(cx, self.axes, &self.filter.packed, out, epilogue)
    }

    /// Returns whether it has filled `out`.
    pub(super) fn apply_faster(
        &self,
        cx: &Context,
        out: &mut Tensor,
        epilogue: Epilogue,
    ) -> Result<bool> {
        let (&Self { x, axes, .. }, filter, simd) = (self, &self.filter.packed, cx.simd);
        let tiles = Winograd::new(simd, x, axes, filter).filter(|it| it.is_worthwhile(out.len()));
        let pixel_packed =
            PixelPacked::new(simd, x, axes, filter).filter(|it| it.is_worthwhile(simd));
        let by_bands =
            |axes, filter: &Packed, out: &mut Tensor, epilogue: Epilogue| match Bands::new(
                simd, x, axes, filter,
            )
            .filter(|it| it.is_worthwhile(out.len()))
            {
                Some(bands) => {
                    self.apply_checked(cx, bands.tile(), || bands.apply(cx, out, epilogue))
                }
                None => Ok(None),
            };
        let failures = match (tiles, pixel_packed) {
            (Some(tiles), _) => {
                self.apply_checked(cx, Winograd::TILE, || tiles.apply(cx, out, epilogue))?
            }
            // The wider filter's zeros fill whole columns, so they add nothing for the error check
            // to see.
            (_, Some(pixel_packed)) => pixel_packed.apply(
                cx,
                out,
                epilogue,
                |axes, wide, out, epilogue| match by_bands(axes, wide, out, epilogue) {
                    Ok(Some(failures)) => Ok(failures),
                    _ => self.direct(cx, axes, wide, out, epilogue).map(|()| Vec::new()),
                },
            )?,
            _ => by_bands(axes, filter, out, epilogue)?,
        };
        failures.map_or(Ok(false), |it| self.recompute(cx, &it, out, epilogue).map(|()| true))
    }

    /// Runs a form of Winograd's method if that is worthwhile, and gives the pixels to recompute.
    fn apply_checked(
        &self,
        cx: &Context,
        tile: [usize; 2],
        method: impl FnOnce() -> Result<bool>,
    ) -> Result<Option<Vec<usize>>> {
        let pixels = self.x.shape()[0] * self.axes[0].output * self.axes[1].output;
        let _failures = cx.reserve(pixels.saturating_mul(size_of::<usize>()))?;
        let failures = match self.filter.error_check.get() {
            // A dry run has no values to check.
            _ if cx.is_dry_run() => Vec::new(),
            Some(error_check) => error_check.failures(cx, self.x, self.axes, tile)?,
            None => {
                let error_check =
                    ErrorCheck::new(cx, &self.filter.packed, self.inputs, self.filter.stored)?;
                self.filter
                    .error_check
                    .get_or_init(|| error_check)
                    .failures(cx, self.x, self.axes, tile)?
            }
        };
        Ok((failures.len() <= pixels / MAX_FAILING && method()?).then_some(failures))
    }

    /// Overwrites some pixels with results that are computed directly from their own windows.
    fn recompute(
        &self,
        cx: &Context,
        pixels: &[usize],
        out: &mut Tensor,
        epilogue: Epilogue,
    ) -> Result<()> {
        let ([down, across], inputs, image) = (self.axes, self.inputs, self.x.words::<f32>());
        let depth = down.taps * across.taps * inputs;
        let outputs = out.len() / (self.x.shape()[0] * down.output * across.output);
        for pixels in pixels.chunks(COPIED_FLOATS.div_ceil(depth)) {
            let mut windows = cx.allocate(DType::F32, &[pixels.len(), depth])?;
            cx.fill(windows.words_mut::<f32>(), depth, 1, &|start, windows| {
                windows.fill(0.0);
                for (window, pixel) in windows.chunks_mut(depth).zip(&pixels[start / depth..]) {
                    let (line, x) = (pixel / across.output, pixel % across.output);
                    let (top, y) = (line / down.output * down.input, line % down.output);
                    for row in down.taps_inside(y) {
                        let left = (top + down.position(y, row)) * across.input;
                        for column in across.taps_inside(x) {
                            let from = &image[(left + across.position(x, column)) * inputs..];
                            window[(row * across.taps + column) * inputs..][..inputs]
                                .copy_from_slice(&from[..inputs]);
                        }
                    }
                }
            })?;
            let mut sums = cx.allocate(DType::F32, &[pixels.len(), outputs])?;
            let run = [ElementRun { offset: 0, len: depth }];
            let (left, filter) = (Rows::matrix(&windows, pixels.len(), &run), &self.filter.packed);
            multiply(cx, &left, filter, Batch::SINGLE, &mut sums, Epilogue::default())?;
            for (pixel, sums) in pixels.iter().zip(sums.words::<f32>().chunks(outputs)) {
                let results = &mut out.words_mut()[pixel * outputs..][..outputs];
                results.copy_from_slice(sums);
                epilogue.apply(cx.simd, pixel * outputs, results);
            }
            [windows, sums].into_iter().for_each(|tensor| cx.release(tensor));
        }
        Ok(())
    }

    /// Convolves by one matrix multiplication, with each window read in place from the padded
    /// input.
    pub(super) fn direct(
        &self,
        cx: &Context,
        [down, across]: [Axis; 2],
        filter: &Packed,
        out: &mut Tensor,
        epilogue: Epilogue,
    ) -> Result<()> {
        let margins = [[0, 0], down.margins(), across.margins(), [0, 0]];
        let padded = pad_with_zeros(cx, self.x, &margins)?;
        let [batch, height, width, channels] = dims(&padded)?;
        let line = width * channels;
        let in_row = |row: usize| across.runs(row * down.dilation * line, channels, self.inputs);
        let runs: SmallVec<[ElementRun; 9]> = (0..down.taps).flat_map(in_row).collect();
        let grid = [
            (batch, height * line),
            (down.output, down.stride * line),
            (across.output, across.stride * channels),
        ];
        let left = Rows { data: &padded, grid, runs: &runs };
        multiply(cx, &left, filter, Batch::Groups { step: self.inputs }, out, epilogue)?;
        cx.release(padded);
        Ok(())
    }
}
