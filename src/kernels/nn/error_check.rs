//! Finds the outputs that Winograd's method may not compute.
//!
//! The method's rounding error is that of a whole tile's inputs times a whole filter. An output may
//! carry that error only if its own terms, `Σ |input × weight|`, are provably within a fixed factor.
//!
//! Scale each input channel by the size of its weights, and each filter of `n` weights to a root
//! mean square of 1. Let `u` be a window's magnitudes, and let `d` hold the share by which each
//! weight falls short of [`SMALL`]. By the Cauchy-Schwarz inequality the window's terms sum to at
//! least `SMALL × (‖u‖₁ - ‖d‖₂ ‖u‖₂)`, and the error is proportional to `√n` times the largest
//! `‖u‖₂` in the tile. So a window of zeros never passes, nor one beside an outlier, nor one whose
//! inputs might all meet tiny weights.
//!
//! A weight with few significant bits counts as zero. So no sum of small integers passes either.

use super::window::Axis;
use crate::error::Result;
use crate::kernels::base::{Context, Progress};
use crate::kernels::linalg::Packed;
use crate::tensor::{DType, Tensor};

const SMALL: f32 = 1.0 / 64.0;
/// The fixed factor that bounds the error. Trained ResNets on photographs need about a quarter of
/// it.
const MAX_RATIO: f32 = 1024.0;
/// These bits of the mantissa are zero in every integer up to 16,384, and in its halves and quarters.
const LOW_BITS: u32 = (1 << 10) - 1;
/// The same for weights that were `float16`, which have few bits anyway, and integers up to 32.
const LOW_BITS_OF_HALVES: u32 = (1 << 19) - 1;
/// The same for `bfloat16`, and integers up to 8.
const LOW_BITS_OF_BFLOAT16: u32 = (1 << 21) - 1;
/// Below this, a window's squares may have underflowed.
const MIN_SQUARES: f32 = 1e-30;
/// What the check costs for each pixel, in multiply-adds of vectors.
pub const COST_PER_PIXEL: usize = 32;

/// What the check needs to know of a filter.
pub struct ErrorCheck {
    /// The size of each input channel's weights.
    scales: Vec<f32>,
    /// The largest `‖d‖₂` of any output channel.
    shortfall: f32,
}

impl ErrorCheck {
    /// `filter` is one `f32` matrix, whose rows go through `inputs` channels for each tap.
    pub fn new(cx: &Context, filter: &Packed, inputs: usize, stored: DType) -> Result<Self> {
        let low_bits = match stored {
            DType::F16 => LOW_BITS_OF_HALVES,
            DType::BF16 => LOW_BITS_OF_BFLOAT16,
            _ => LOW_BITS,
        };
        cx.spend(filter.data.len())?;
        let (width, mut scales, mut worst) = (filter.width(), vec![0.0; inputs], 0.0f32);
        cx.simd.vectorize::<f32>(
            #[inline(always)]
            || {
                let mut peaks = Vec::new();
                for panel in filter.panels() {
                    peaks.push(add_channel_sizes(panel, width, &mut scales));
                }
                // With the largest at 1, the scaled inputs overflow no sooner than the inputs do.
                let largest = scales.iter().copied().fold(f32::MIN_POSITIVE, f32::max);
                scales.iter_mut().for_each(|scale| *scale /= largest);
                for (panel, peaks) in filter.panels().zip(&peaks) {
                    worst = worst.max(squared_shortfall(panel, peaks, &scales, low_bits));
                }
            },
        );
        Ok(Self { scales, shortfall: worst.sqrt() })
    }

    /// The output pixels that fail, counted through all the images. `tile` is how many outputs,
    /// down and across, share their rounding.
    pub fn failures(
        &self,
        cx: &Context,
        x: &Tensor,
        [down, across]: [Axis; 2],
        tile: [usize; 2],
    ) -> Result<Vec<usize>> {
        let (rows, width) = (self.row_sums(cx, x, across)?, across.output);
        cx.spend(x.shape()[0] * down.output * width * down.taps)?;
        let limit = ((down.taps * across.taps * self.scales.len()) as f32).sqrt() / MAX_RATIO;
        let (mut bounds, mut norms) = (vec![0.0; tile[0] * width], vec![0.0; width]);
        let (mut sums, mut failures) = (vec![0.0; 2 * width], Vec::new());
        let tops = (0..down.output).step_by(tile[0]);
        for (image, top) in (0..x.shape()[0]).flat_map(|it| tops.clone().map(move |top| (it, top)))
        {
            let bounds = &mut bounds[..tile[0].min(down.output - top) * width];
            norms.fill(0.0);
            for (bounds, y) in bounds.chunks_mut(width).zip(top..) {
                sums.fill(0.0);
                for line in down.taps_inside(y).map(|it| image * down.input + down.position(y, it))
                {
                    add(&mut sums, &rows.words()[line * 2 * width..]);
                }
                let windows = sums[..width].iter().zip(&sums[width..]);
                for ((bound, norm), (sum, &squares)) in
                    bounds.iter_mut().zip(&mut norms).zip(windows)
                {
                    let least = SMALL * (sum - self.shortfall * squares.sqrt());
                    *bound = if squares >= MIN_SQUARES { least } else { -1.0 };
                    *norm = squares.sqrt().max(*norm);
                }
            }
            for norms in norms.chunks_mut(tile[1]).filter(|_| tile[1] > 1) {
                let largest = norms.iter().copied().fold(0.0, f32::max);
                norms.fill(largest);
            }
            for (bounds, line) in bounds.chunks(width).zip(image * down.output + top..) {
                let passes = bounds.iter().zip(&norms).map(|(bound, norm)| *bound >= limit * norm);
                let pixels = (line * width..).zip(passes);
                failures.extend(pixels.filter(|(_, passes)| !passes).map(|(pixel, _)| pixel));
            }
        }
        cx.release(rows);
        Ok(failures)
    }

    /// For each row of the images and each window across it, `Σ u` and then `Σ u²`.
    fn row_sums(&self, cx: &Context, x: &Tensor, across: Axis) -> Result<Tensor> {
        let (channels, [before, after], simd) = (self.scales.len(), across.margins(), cx.simd);
        let (image, len) = (x.words::<f32>(), across.input * channels);
        let mut rows = cx.allocate(DType::F32, &[x.shape()[0] * x.shape()[1], 2, across.output])?;
        let work = 1 + (across.stride * channels + across.taps) / 8;
        let cancellation = &cx.cancellation;
        cx.fill(rows.words_mut::<f32>(), 2 * across.output, work, &|start, out| {
            let progress = cancellation.progress();
            let mut pixels = [(); 2].map(|()| vec![0.0; before + across.input + after]);
            for (out, line) in out.chunks_mut(2 * across.output).zip(start / (2 * across.output)..)
            {
                simd.vectorize::<f32>(
                    #[inline(always)]
                    || {
                        for (at, pixel) in image[line * len..][..len].chunks(channels).enumerate() {
                            [pixels[0][before + at], pixels[1][before + at]] =
                                sum_and_squares(pixel, &self.scales);
                        }
                        out.fill(0.0);
                        for (out, pixels) in out.chunks_mut(across.output).zip(&pixels) {
                            if add_windows(out, pixels, across, &progress).is_err() {
                                return;
                            }
                        }
                    },
                );
            }
        })?;
        Ok(rows)
    }
}

#[inline(always)]
fn add(sums: &mut [f32], terms: &[f32]) {
    sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
}

/// Sums each window by itself. A running sum would be quicker, but an outlier would spoil every
/// later sum.
#[inline(always)]
fn add_windows(sums: &mut [f32], padded: &[f32], across: Axis, progress: &Progress) -> Result<()> {
    for tap in 0..across.taps {
        progress.advance(sums.len() / 4 + 1)?;
        let terms = &padded[tap * across.dilation..];
        if across.stride == 1 {
            add(sums, terms);
        } else {
            let terms = terms.iter().step_by(across.stride);
            sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
        }
    }
    Ok(())
}

#[inline(always)]
fn sum_and_squares(pixel: &[f32], scales: &[f32]) -> [f32; 2] {
    const LANES: usize = 8;
    let ((vectors, rest), (factors, last)) =
        (pixel.as_chunks::<LANES>(), scales.as_chunks::<LANES>());
    let (mut sums, mut squares) = ([0.0; LANES], [0.0; LANES]);
    for (vector, factors) in vectors.iter().zip(factors) {
        for lane in 0..LANES {
            let size = vector[lane].abs() * factors[lane];
            (sums[lane], squares[lane]) = (sums[lane] + size, squares[lane] + size * size);
        }
    }
    let total = |[a, b, c, d, e, f, g, h]: [f32; LANES]| ((a + e) + (c + g)) + ((b + f) + (d + h));
    rest.iter().zip(last).fold([total(sums), total(squares)], |[sum, squares], (value, factor)| {
        let size = value.abs() * factor;
        [sum + size, squares + size * size]
    })
}

/// Adds up each input channel's weights, as shares of their column's largest. Returns the
/// reciprocals of those largest weights, with 0 for a column of zeros.
#[inline(always)]
fn add_channel_sizes(panel: &[f32], width: usize, sizes: &mut [f32]) -> Vec<f32> {
    let mut peaks = vec![0.0f32; width];
    for row in panel.chunks(width) {
        for (peak, weight) in peaks.iter_mut().zip(row) {
            *peak = if weight.abs() > *peak { weight.abs() } else { *peak };
        }
    }
    peaks.iter_mut().for_each(|peak| *peak = reciprocal(*peak));
    for (row, channel) in panel.chunks(width).zip((0..sizes.len()).cycle()) {
        sizes[channel] += sum_and_squares(row, &peaks)[0];
    }
    peaks
}

/// The largest `‖d‖₂²` of a panel's columns. Channels and columns of zeros add no error.
#[inline(always)]
fn squared_shortfall(panel: &[f32], peaks: &[f32], scales: &[f32], low_bits: u32) -> f32 {
    let rows = || panel.chunks(peaks.len()).zip(scales.iter().cycle()).filter(|(_, it)| **it > 0.0);
    let (mut factors, mut shortfalls) = (vec![0.0f32; peaks.len()], vec![0.0f32; peaks.len()]);
    for (row, scale) in rows() {
        let scale = scale.recip();
        for ((squares, weight), peak) in factors.iter_mut().zip(row).zip(peaks) {
            *squares += (weight * peak * scale).powi(2);
        }
    }
    let depth = (panel.len() / peaks.len()) as f32;
    factors.iter_mut().for_each(|squares| *squares = reciprocal(SMALL * (*squares / depth).sqrt()));
    for (row, scale) in rows() {
        let (scale, columns) = (scale.recip(), peaks.iter().zip(&factors));
        for ((sum, weight), (peak, factor)) in shortfalls.iter_mut().zip(row).zip(columns) {
            let size = weight.abs() * peak * scale * factor;
            let size = if weight.to_bits() & low_bits == 0 { 0.0 } else { size };
            *sum += if size < 1.0 { (1.0 - size).powi(2) } else { 0.0 };
        }
    }
    let used = shortfalls.into_iter().zip(peaks).filter(|(_, peak)| **peak > 0.0);
    used.fold(0.0, |worst, (sum, _)| sum.max(worst))
}

#[inline(always)]
fn reciprocal(value: f32) -> f32 {
    if value > 0.0 { value.recip() } else { 0.0 }
}
