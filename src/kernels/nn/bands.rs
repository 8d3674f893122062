//! Winograd's method down the rows alone, for wide filters of up to five rows.
//!
//! Six rows of the image become six rows at the points. Each is convolved with one row of a filter,
//! and together they give a band of outputs: four rows for a filter of three, or two for one of five.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::error_check::COST_PER_PIXEL;
use super::points::{LinearCombination, SIDE, TransformMatrices};
use super::window::Axis;
use super::winograd::MIN_MULTIPLY_ADDS;
use crate::error::Result;
use crate::kernels::base::Context;
use crate::kernels::linalg::{Batch, ChannelTerms, Epilogue, Packed, Rows, multiply};
use crate::kernels::simd::Simd;
use crate::tensor::{DType, Tensor};

/// How many floats are held at the points at a time. The order of the sums depends on this number,
/// so it must not depend on the threads.
const GROUP: usize = 1 << 19;
/// What it costs to make a float at the points or to read it back, in multiply-adds of vectors.
const TRANSFORM_COST: usize = 2;

pub struct Bands<'a> {
    simd: Simd,
    image: &'a [f32],
    axes: [Axis; 2],
    filter: &'a Packed,
    inputs: usize,
    outputs: usize,
    /// The output rows in a band, and the bands in an image and in all.
    height: usize,
    per_image: usize,
    count: usize,
}

impl<'a> Bands<'a> {
    /// Returns `None` unless the method applies.
    pub fn new(simd: Simd, x: &'a Tensor, axes: [Axis; 2], filter: &'a Packed) -> Option<Self> {
        let Axis { taps: taps @ 2..SIDE, stride: 1, dilation: 1, output, .. } = axes[0] else {
            return None;
        };
        let (image, inputs, outputs) = (x.as_slice().ok()?, x.shape()[3], filter.columns_of_one()?);
        let height = SIDE + 1 - taps;
        let (per_image, count) = (output.div_ceil(height), x.shape()[0] * output.div_ceil(height));
        Some(Self { simd, image, axes, filter, inputs, outputs, height, per_image, count })
    }

    /// Whether this method beats the direct method by enough, for an output of that many elements.
    pub fn is_worthwhile(&self, len: usize) -> bool {
        let ([down, across], [read, made]) = (self.axes, self.row_lengths());
        let (depth, mix) = (across.taps * self.inputs, TRANSFORM_COST * self.simd.lanes());
        let per_row = made.saturating_mul(depth).saturating_add(mix * (read + made));
        let filter = 2 * mix * self.filter.data.len() / down.taps;
        let cost = per_row.saturating_mul(self.count).saturating_add(filter).saturating_mul(SIDE);
        let checked = COST_PER_PIXEL * self.simd.lanes() * (self.image.len() / self.inputs.max(1));
        let direct = len.saturating_mul(down.taps * depth);
        direct >= MIN_MULTIPLY_ADDS && cost.saturating_add(checked) < direct / 5 * 4
    }

    /// Returns the length of a row of the padded input and of the output.
    fn row_lengths(&self) -> [usize; 2] {
        let (across, [before, after]) = (self.axes[1], self.axes[1].margins());
        [(before + across.input + after) * self.inputs, across.output * self.outputs]
    }

    /// As [`Winograd::TILE`](super::winograd::Winograd::TILE).
    pub fn tile(&self) -> [usize; 2] {
        [self.height, 1]
    }

    /// As [`Winograd::apply`](super::winograd::Winograd::apply).
    pub fn apply(&self, cx: &Context, out: &mut Tensor, epilogue: Epilogue) -> Result<bool> {
        let ([down, across], [read, made], simd) = (self.axes, self.row_lengths(), cx.simd);
        let zeros =
            cx.collect(&[read.max(made).max(self.filter.data.len())], std::iter::repeat(0f32))?;
        let (zeros, transforms) = (zeros.words::<f32>(), TransformMatrices::new(down.taps));
        let filter = self.filter.combine_rows(cx, down.taps, SIDE, &|point, rows, out| {
            let rows = std::array::from_fn(|tap| rows.get(tap).copied().unwrap_or(zeros));
            simd.run(LinearCombination { rows, factors: transforms.filter[point], out });
        })?;
        let terms = epilogue.terms.repeat(cx, across.output)?;
        let epilogue = Epilogue { terms: ChannelTerms::new(&terms), ..epilogue };
        let (runs, is_spoilt) = (across.runs(0, self.inputs, self.inputs), AtomicBool::new(false));
        let (runs, mut out) = (Vec::from_iter(runs), out.words_mut::<f32>());

        let most = (GROUP / (SIDE * (read + made))).max(1);
        let group = self.count.div_ceil(self.count.div_ceil(most));
        for first in (0..self.count).step_by(group) {
            let count = group.min(self.count - first);
            let mut points = cx.allocate(DType::F32, &[count, SIDE, read])?;
            cx.fill(points.words_mut(), SIDE * read, 1, &|start, out| {
                for (out, row) in out.chunks_mut(read).zip(start / read..) {
                    let rows = self.rows_of(first + row / SIDE, zeros);
                    let (margin, out) = out.split_at_mut(across.before * self.inputs);
                    let (out, rest) = out.split_at_mut(across.input * self.inputs);
                    [margin, rest].into_iter().for_each(|padding| padding.fill(0.0));
                    simd.run(LinearCombination {
                        rows,
                        factors: transforms.pixels[row % SIDE],
                        out,
                    });
                }
            })?;

            let mut sums = cx.allocate(DType::F32, &[SIDE, count, made])?;
            let grid = [(1, 0), (count, SIDE * read), (across.output, across.stride * self.inputs)];
            let pairs: [_; SIDE] = std::array::from_fn(|point| (point * read, point));
            let left = Rows { data: &points, grid, runs: &runs };
            multiply(cx, &left, &filter, Batch::Stacked(&pairs), &mut sums, Epilogue::default())?;

            let [top, bottom] = [first, first + count].map(|band| {
                band / self.per_image * down.output + band % self.per_image * self.height
            });
            let part =
                out.split_off_mut(..(bottom - top) * made).expect("the bands cover the rows");
            cx.fill(part, made, 2, &|start, out| {
                for (out, row) in out.chunks_mut(made).zip(top + start / made..) {
                    let (image, y) = (row / down.output, row % down.output);
                    let band = image * self.per_image + y / self.height - first;
                    let rows =
                        std::array::from_fn(|at| &sums.words()[(at * count + band) * made..]);
                    let factors = transforms.outputs[y % self.height];
                    if !simd.run(LinearCombination { rows, factors, out }) {
                        is_spoilt.store(true, Relaxed);
                    }
                    epilogue.apply(simd, row * made, out);
                }
            })?;
            [points, sums].into_iter().for_each(|tensor| cx.release(tensor));
        }
        cx.release(filter.data);
        Ok(!is_spoilt.into_inner())
    }

    /// The rows of the image under a band.
    fn rows_of<'s>(&'s self, band: usize, zeros: &'s [f32]) -> [&'s [f32]; SIDE] {
        let ([down, across], image) = (self.axes, band / self.per_image);
        std::array::from_fn(|row| {
            match (band % self.per_image * self.height + row).wrapping_sub(down.before) {
                y if y < down.input => {
                    &self.image[(image * down.input + y) * across.input * self.inputs..]
                }
                _ => zeros,
            }
        })
    }
}
