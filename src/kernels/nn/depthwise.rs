//! Depthwise convolutions of the usual widths, in which neighbouring outputs share their loads.
#![allow(unsafe_code)]
// Constant indices are what lets the compiler keep the arrays in registers.
#![allow(clippy::needless_range_loop)]

use rten_simd::ops::BitOps;
use rten_simd::{Isa, SimdOp};

use super::window::Axis;
use crate::error::Result;
use crate::kernels::base::{Context, Loop};
use crate::kernels::linalg::{ChannelTerms, Epilogue};
use crate::kernels::simd::{Simd, Wide};
use crate::tensor::Tensor;

/// Outputs in a tile, which is one vector deep.
const PIXELS: usize = 7;
const MAX_TAPS: usize = 7;
/// The most inputs that a tile reads from one row.
const MAX_SPAN: usize = 2 * PIXELS + 3;

pub struct Depthwise<'a> {
    image: &'a [f32],
    weights: &'a [f32],
    axes: [Axis; 2],
    channels: usize,
    line: fn(Simd, Line),
}

impl<'a> Depthwise<'a> {
    /// Returns `None` unless there is a kernel for this window, and the channels fill a vector.
    pub fn new(simd: Simd, x: &'a Tensor, axes: [Axis; 2], weights: &'a Tensor) -> Option<Self> {
        let ([down, across], channels) = (axes, x.shape()[3]);
        let line: fn(Simd, Line) = match (across.taps, across.stride, across.dilation) {
            (3, 1, 1) => |simd, line| simd.run(Tiles::<3, 1>(line)),
            (3, 2, 1) => |simd, line| simd.run(Tiles::<3, 2>(line)),
            (5, 1, 1) => |simd, line| simd.run(Tiles::<5, 1>(line)),
            (5, 2, 1) => |simd, line| simd.run(Tiles::<5, 2>(line)),
            (7, 1, 1) => |simd, line| simd.run(Tiles::<7, 1>(line)),
            _ => return None,
        };
        let (image, weights) = (x.as_slice().ok()?, weights.as_slice().ok()?);
        let fits = channels >= simd.lanes() && down.taps <= MAX_TAPS && across.output > PIXELS / 2;
        fits.then_some(Self { image, weights, axes, channels, line })
    }

    pub fn apply(&self, cx: &Context, out: &mut Tensor, epilogue: Epilogue) -> Result<()> {
        let ([down, across], simd) = (self.axes, cx.simd);
        let (taps, len) = (down.taps * across.taps, across.output * self.channels);
        // A residual comes between the terms and the activation, and is added afterwards.
        let bounds = epilogue.clamp().filter(|_| epilogue.residual.is_none());
        let activation = epilogue.activation.filter(|_| bounds.is_none());
        let zeros = &vec![0.0; self.channels][..];
        cx.announce(|| {
            (Loop::Window, (out.len() * (taps + 2)) as f64, (2 * out.len() * taps) as f64)
        });
        cx.fill(out.words_mut(), len, 1 + taps / 8, &|start, out| {
            for (out, row) in out.chunks_mut(len).zip(start / len..) {
                (self.line)(
                    simd,
                    Line { of: self, row, zeros, terms: epilogue.terms, bounds, out },
                );
                Epilogue { activation, ..epilogue.after_terms() }.apply(simd, row * len, out);
            }
        })
    }
}

/// One row of the output, counted through all the images.
struct Line<'a> {
    of: &'a Depthwise<'a>,
    row: usize,
    /// What a pixel of padding reads.
    zeros: &'a [f32],
    terms: ChannelTerms<'a>,
    bounds: Option<(f32, f32)>,
    out: &'a mut [f32],
}

struct Tiles<'a, const TAPS: usize, const STRIDE: usize>(Line<'a>);

impl<const TAPS: usize, const STRIDE: usize> SimdOp for Tiles<'_, TAPS, STRIDE> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        let Line { of, row, zeros, terms, bounds, out } = self.0;
        let ([down, across], channels, lanes) = (of.axes, of.channels, isa.f32().len());
        let (image, y, span) = (row / down.output, row % down.output, (PIXELS - 1) * STRIDE + TAPS);
        let (rows, per_row) = (down.taps_inside(y), across.input * channels);
        let weights = &of.weights[rows.start * TAPS * channels..rows.end * TAPS * channels];
        let zeros = zeros[..channels].as_ptr();
        let bounds = bounds.unwrap_or((f32::NEG_INFINITY, f32::INFINITY));
        let mut table = [[zeros; MAX_SPAN]; MAX_TAPS];
        let table = &mut table[..rows.len()];

        for (tile, out) in out.chunks_mut(PIXELS * channels).enumerate() {
            let left = (tile * PIXELS * STRIDE).wrapping_sub(across.before);
            for (pixels, tap) in table.iter_mut().zip(rows.clone()) {
                let line = (image * down.input + down.position(y, tap)) * per_row;
                let line = of.image[line..][..per_row].as_ptr();
                for at in 0..span {
                    let x = left.wrapping_add(at);
                    let pixel = line.wrapping_add(x.wrapping_mul(channels));
                    pixels[at] = if x < across.input { pixel } else { zeros };
                }
            }
            // No earlier output has read the next tile's lowest pixels, and another core may hold them.
            let lowest = table.last().map_or(zeros, |pixels| pixels[TAPS / 2]);
            let mut ahead = lowest.wrapping_add(PIXELS * STRIDE * channels);
            for channel in (0..channels).step_by(lanes) {
                for line in 0..(PIXELS * STRIDE * lanes).div_ceil(16) {
                    isa.f32().prefetch(ahead.wrapping_add(16 * line));
                }
                ahead = ahead.wrapping_add(PIXELS * STRIDE * lanes);
                // The last vector overlaps the one before, so that it needs no mask.
                let channel = channel.min(channels - lanes);
                // SAFETY: every pointer is to a whole pixel's channels, which this vector is among.
                unsafe {
                    let mut sums = [Wide::<I>::splat(isa, 0.0); PIXELS];
                    let mut weights = weights.as_ptr().wrapping_add(channel);
                    for pixels in &*table {
                        let taps = Wide::<I, TAPS>::load(isa, weights, channels, lanes);
                        weights = weights.wrapping_add(TAPS * channels);
                        // The loop goes tap by tap, so that each sum has time to complete before
                        // its next term.
                        for tap in 0..TAPS {
                            for at in 0..PIXELS {
                                let pixel = pixels[at * STRIDE + tap].add(channel);
                                let value = Wide::load(isa, pixel, 0, lanes);
                                sums[at] = value.mul_add(taps.part(tap), sums[at]);
                            }
                        }
                    }
                    terms.range(channel, lanes).apply_to_pixels(isa, &mut sums, lanes);
                    for at in 0..PIXELS {
                        if at * channels < out.len() {
                            let to = out.as_mut_ptr().add(at * channels + channel);
                            sums[at].clamp(bounds).store(to, 0, lanes);
                        }
                    }
                }
            }
        }
    }
}
