//! Windows that keep channels apart: depthwise convolution and pooling.
#![allow(unsafe_code)]

use rten_simd::ops::{BitOps, FloatOps, NumOps};
use rten_simd::{Isa, SimdOp};

use super::window::Axis;
use crate::error::Result;
use crate::kernels::base::{Context, Loop, Number, with_wide};
use crate::kernels::linalg::{ChannelTerms, Epilogue};
use crate::kernels::simd::{Simd, clamp, load_first, store_first};
use crate::tensor::{DType, Tensor};

/// What becomes of the values under a window. Padding takes no part.
#[derive(Clone, Copy)]
pub enum Combine<'a> {
    /// A weighted sum, with weights laid out as `[height, width, channels]`.
    Weighted(&'a Tensor),
    /// As in TensorFlow, the maximum ignores NaN and is never below the lowest finite value.
    Max,
    Mean,
}

/// Where one tap reads the image and the weights.
#[derive(Clone, Copy)]
struct Tap {
    image: usize,
    weight: usize,
}

/// Consecutive output pixels whose windows have the same taps.
#[derive(Clone, Copy)]
struct PixelRun<'a> {
    /// The first pixel's taps.
    taps: &'a [Tap],
    /// How far the taps move through the image from one pixel to the next.
    step: usize,
    channels: usize,
}

/// Fills the NHWC tensor `out` from the NHWC tensor `x`, which has as many channels.
pub fn slide(
    cx: &Context,
    x: &Tensor,
    axes: [Axis; 2],
    combine: Combine,
    out: &mut Tensor,
    epilogue: Epilogue,
) -> Result<()> {
    let (simd, channels) = (cx.simd, x.shape()[3]);
    if x.dtype() == DType::F32 {
        return for_each_pixel_run(
            cx,
            axes,
            channels,
            out.words_mut(),
            &|pixel_run, start, out| {
                vectorized(simd, x.words(), pixel_run, combine, start, out, epilogue);
            },
        );
    }
    with_wide!(x.dtype(), T => {
        let visit: &Visit<T> = &|pixel_run, _, out| plain(x.words(), pixel_run, combine, out);
        for_each_pixel_run(cx, axes, channels, out.words_mut(), visit)
    })
}

type Visit<'a, T> = dyn Fn(&PixelRun, usize, &mut [T]) + Sync + 'a;

fn for_each_pixel_run<T: Send>(
    cx: &Context,
    [down, across]: [Axis; 2],
    channels: usize,
    out: &mut [T],
    visit: &Visit<T>,
) -> Result<()> {
    let taps = down.taps.min(down.input) * across.taps.min(across.input);
    cx.announce(|| {
        let vectors = (out.len() / channels * channels.next_multiple_of(cx.simd.lanes())) as f64;
        (Loop::Window, vectors * (taps + 2) as f64, 2.0 * out.len() as f64 * taps as f64)
    });
    cx.fill(out, channels, 1 + taps / 4, &|mut start, mut out| {
        let mut taps = Vec::new();
        while !out.is_empty() {
            let (line, x) = (start / channels / across.output, start / channels % across.output);
            let (image, y) = (line / down.output, line % down.output);
            let columns = across.taps_inside(x);
            let last = across.output.min(x + out.len() / channels);
            let pixels = (x..last).take_while(|&next| across.taps_inside(next) == columns).count();
            taps.clear();
            for row in down.taps_inside(y) {
                let first = (image * down.input + down.position(y, row)) * across.input;
                taps.extend(columns.clone().map(|column| Tap {
                    image: (first + across.position(x, column)) * channels,
                    weight: (row * across.taps + column) * channels,
                }));
            }
            let (part, rest) = out.split_at_mut(pixels * channels);
            visit(&PixelRun { taps: &taps, step: across.stride * channels, channels }, start, part);
            (start, out) = (start + pixels * channels, rest);
        }
    })
}

fn plain<T: Number>(image: &[T], pixel_run: &PixelRun, combine: Combine, out: &mut [T]) {
    for (at, out) in out.iter_mut().enumerate() {
        let (pixel, channel) = (at / pixel_run.channels, at % pixel_run.channels);
        let values = pixel_run
            .taps
            .iter()
            .map(|tap| (image[tap.image + pixel * pixel_run.step + channel], tap.weight + channel));
        *out = match combine {
            Combine::Weighted(weights) => {
                values.fold(T::ZERO, |sum, (value, at)| sum.plus(value.times(weights.words()[at])))
            }
            Combine::Max => {
                values.fold(T::MIN, |max, (value, _)| if value > max { value } else { max })
            }
            Combine::Mean => {
                values.fold(T::ZERO, |sum, (value, _)| sum.plus(value)).per(pixel_run.taps.len())
            }
        };
    }
}

const WEIGHTED: u8 = 0;
const MAX: u8 = 1;
const MEAN: u8 = 2;

fn vectorized(
    simd: Simd,
    image: &[f32],
    pixel_run: &PixelRun,
    combine: Combine,
    start: usize,
    out: &mut [f32],
    epilogue: Epilogue,
) {
    // A residual comes between the terms and the activation, and is added afterwards.
    let (terms, bounds) =
        (epilogue.terms, epilogue.clamp().filter(|_| epilogue.residual.is_none()));
    match combine {
        Combine::Weighted(weights) => simd.run(WindowLoop::<WEIGHTED> {
            image,
            weights: weights.words(),
            pixel_run,
            terms,
            bounds,
            out,
        }),
        Combine::Max => {
            simd.run(WindowLoop::<MAX> { image, weights: &[], pixel_run, terms, bounds, out })
        }
        Combine::Mean => {
            simd.run(WindowLoop::<MEAN> { image, weights: &[], pixel_run, terms, bounds, out })
        }
    }
    Epilogue {
        activation: epilogue.activation.filter(|_| bounds.is_none()),
        ..epilogue.after_terms()
    }
    .apply(simd, start, out);
}

struct WindowLoop<'a, const COMBINE: u8> {
    image: &'a [f32],
    weights: &'a [f32],
    pixel_run: &'a PixelRun<'a>,
    terms: ChannelTerms<'a>,
    bounds: Option<(f32, f32)>,
    out: &'a mut [f32],
}

impl<const COMBINE: u8> SimdOp for WindowLoop<'_, COMBINE> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(mut self, isa: I) {
        let PixelRun { taps, step, channels } = *self.pixel_run;
        let pixels = self.out.len() / channels;
        for tap in taps {
            assert!(tap.image + (pixels - 1) * step + channels <= self.image.len());
            assert!(COMBINE != WEIGHTED || tap.weight + channels <= self.weights.len());
        }

        // Several pixels share each load of the weights, and give the sums time to complete.
        let mut pixel = 0;
        while pixel + 4 <= pixels {
            // SAFETY: the pixels exist, and the assertions above cover all of them.
            unsafe { self.all_channels::<I, 4, 2>(isa, pixel) };
            pixel += 4;
        }
        while pixel < pixels {
            // SAFETY: the pixel exists, and the assertions above cover it.
            unsafe { self.all_channels::<I, 1, 4>(isa, pixel) };
            pixel += 1;
        }
    }
}

impl<const COMBINE: u8> WindowLoop<'_, COMBINE> {
    /// # Safety
    /// The `P` pixels from `pixel` on must be in `out`, and their taps in the image and weights.
    #[inline(always)]
    unsafe fn all_channels<I: Isa, const P: usize, const V: usize>(
        &mut self,
        isa: I,
        pixel: usize,
    ) {
        let (lanes, channels) = (isa.f32().len(), self.pixel_run.channels);
        let mut channel = 0;
        // SAFETY: each tile keeps within the channels, and the caller vouches for the pixels.
        unsafe {
            while channel + V * lanes <= channels {
                self.tile::<I, P, V>(isa, pixel, channel, lanes);
                channel += V * lanes;
            }
            while channel < channels {
                self.tile::<I, P, 1>(isa, pixel, channel, channels - channel);
                channel += lanes;
            }
        }
    }

    /// `P` pixels by `V` vectors, of which `count` lanes are used.
    ///
    /// # Safety
    /// As for [`Self::all_channels`], and those lanes must be within the channels.
    #[inline(always)]
    unsafe fn tile<I: Isa, const P: usize, const V: usize>(
        &mut self,
        isa: I,
        pixel: usize,
        channel: usize,
        count: usize,
    ) {
        let (ops, PixelRun { taps, step, channels }) = (isa.f32(), *self.pixel_run);
        let mut sums = [[ops.splat(if COMBINE == MAX { f32::MIN } else { 0.0 }); P]; V];
        for tap in taps {
            for (vector, sums) in sums.iter_mut().enumerate() {
                let lane = channel + vector * ops.len();
                let weight = if COMBINE == WEIGHTED {
                    // SAFETY: the caller's promise.
                    unsafe { load_first(isa, self.weights.as_ptr().add(tap.weight + lane), count) }
                } else {
                    ops.one()
                };
                for (index, sum) in sums.iter_mut().enumerate() {
                    // SAFETY: the caller's promise.
                    let value = unsafe {
                        load_first(
                            isa,
                            self.image.as_ptr().add(tap.image + (pixel + index) * step + lane),
                            count,
                        )
                    };
                    *sum = if COMBINE == MAX {
                        ops.select(value, *sum, ops.gt(value, *sum))
                    } else {
                        ops.mul_add(value, weight, *sum)
                    };
                }
            }
        }
        for (vector, sums) in sums.into_iter().enumerate() {
            let lane = channel + vector * ops.len();
            let (mut sums, count) = (sums.map(|sum| [sum]), count.min(ops.len()));
            if COMBINE == WEIGHTED {
                // SAFETY: the terms are those of these lanes.
                unsafe { self.terms.range(lane, count).apply_to_tile(isa, &mut sums, count) };
            }
            for (index, [mut sum]) in sums.into_iter().enumerate() {
                if COMBINE == MEAN {
                    sum = ops.div(sum, ops.splat(taps.len() as f32));
                }
                if let Some(bounds) = self.bounds {
                    sum = clamp(isa, sum, bounds);
                }
                // SAFETY: the caller's promise.
                unsafe {
                    store_first(
                        isa,
                        sum,
                        self.out.as_mut_ptr().add((pixel + index) * channels + lane),
                        count,
                    )
                };
            }
        }
    }
}
