//! 3x3 convolutions by Winograd's F(4x4, 3x3), which needs a quarter of the multiplications.
//!
//! Each tile of 6x6 pixels and each filter become their values at 36 points. There a convolution is
//! 36 matrix multiplications, whose results give 4x4 outputs. The filter is transformed as it is
//! used, a part at a time, so the weights take no more memory or bandwidth than they otherwise
//! would.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;

use super::points::{FromPoints, OUTPUTS, POINTS, PointPtr, SIDE, TransformFilter, TransformTile};
use super::window::Axis;
use crate::error::Result;
use crate::kernels::base::{Context, Loop, Shared};
use crate::kernels::linalg::{ElementRun, Epilogue, Packed, Strip, TILE_ROWS, within};
use crate::kernels::simd::Simd;
use crate::tensor::{DType, Tensor};

/// The tiles that share one transform of the filter.
const BLOCK_TILES: usize = 9 * TILE_ROWS;
/// The floats of a transformed part of the filter at one point. All its points stay in L2.
const BLOCK_FILTER: usize = 1024;
/// The floats of transformed input for each thread at a time.
const BAND: usize = 1 << 18;
/// Keeps the points' matrices off each other's cache sets.
const GAP: usize = 16;
/// What transforming a vector of the filter and one of a tile cost, in multiply-adds of vectors.
const FILTER_COST: usize = 130;
const TILE_COST: usize = 300;
/// With fewer channels or multiply-adds, the gain does not repay the larger rounding errors.
const MIN_CHANNELS: usize = 32;
pub const MIN_MULTIPLY_ADDS: usize = 32 << 20;

pub struct Winograd<'a> {
    simd: Simd,
    image: &'a [f32],
    axes: [Axis; 2],
    filter: &'a [f32],
    /// The width of the filter's panels.
    width: usize,
    inputs: usize,
    outputs: usize,
    tiles: usize,
    /// The input channels in one part of the filter.
    depth: usize,
}

impl<'a> Winograd<'a> {
    /// Returns `None` unless the method applies.
    pub fn new(simd: Simd, x: &'a Tensor, axes: [Axis; 2], filter: &'a Packed) -> Option<Self> {
        let (width, outputs) = (filter.panel_width()?, filter.columns_of_one()?);
        let (image, inputs) = (x.as_slice().ok()?, x.shape()[3]);
        let fits = axes.iter().all(|axis| (axis.taps, axis.stride, axis.dilation) == (3, 1, 1));
        let tiles = axes.iter().fold(x.shape()[0], |all, axis| all * axis.output.div_ceil(OUTPUTS));
        // Few tiles leave more of the cache to the filter.
        let room = if 2 * tiles < BLOCK_TILES { 2 * BLOCK_FILTER } else { BLOCK_FILTER };
        let depth = (room / width).max(32).min(inputs.next_multiple_of(simd.lanes()));
        let filter = filter.data.words();
        fits.then_some(Self { simd, image, axes, filter, width, inputs, outputs, tiles, depth })
    }

    /// Whether this method beats the direct method by enough, for an output of that many elements.
    pub fn is_worthwhile(&self, len: usize) -> bool {
        let direct = len.saturating_mul(9 * self.inputs);
        self.inputs.min(self.outputs) >= MIN_CHANNELS
            && direct >= MIN_MULTIPLY_ADDS
            && self.cost(self.tiles) < direct / 5 * 4
    }

    /// Returns the cost of so many tiles, in multiply-adds.
    fn cost(&self, tiles: usize) -> usize {
        let per_weight = POINTS * tiles + FILTER_COST * tiles.div_ceil(BLOCK_TILES);
        let transforms = TILE_COST * tiles * (self.inputs + self.outputs);
        per_weight.saturating_mul(self.inputs * self.outputs).saturating_add(transforms)
    }

    /// The outputs down and across that are computed together, and so share their rounding.
    pub const TILE: [usize; 2] = [OUTPUTS; 2];

    /// Fills `out`, and returns whether every sum was finite. If not, a whole tile may be spoilt.
    pub fn apply(&self, cx: &Context, out: &mut Tensor, epilogue: Epilogue) -> Result<bool> {
        let (panels, parts) = (self.outputs.div_ceil(self.width), self.inputs.div_ceil(self.depth));
        let most = (cx.threads() * BAND / (POINTS * self.inputs)).max(BLOCK_TILES);
        // A register tile's sums depend on its height. With whole register tiles in every band and
        // block, the results are the same for any number of threads.
        let band = self.tiles.div_ceil(self.tiles.div_ceil(most)).next_multiple_of(TILE_ROWS);
        let per_point = band * self.depth + GAP;
        let mut points = cx.allocate(DType::F32, &[parts, POINTS, per_point])?;
        // The thread that splits a kernel need not be one of the pool's.
        let room = POINTS * ((self.depth + band.min(BLOCK_TILES)) * self.width + 2 * GAP);
        let mut scratch = cx.allocate(DType::F32, &[cx.threads() + 1, room])?;
        let spare = Mutex::new(Vec::from_iter(scratch.words_mut::<f32>().chunks_mut(room)));
        let (zeros, is_spoilt) = (vec![0.0; self.inputs], AtomicBool::new(false));
        let transformed = Shared::new(points.words_mut());
        let (len, results) = (out.len(), Shared::new(out.words_mut()));
        let clamp = epilogue.clamp();

        for first in (0..self.tiles).step_by(band) {
            let count = band.min(self.tiles - first);
            let units = count.div_ceil(TILE_ROWS);
            let bound = |index: usize, of: usize| count.min(index * units / of * TILE_ROWS);
            let share = |index: usize, of: usize| bound(index, of)..bound(index + 1, of);
            let work = count * self.inputs * POINTS / 2;
            let chunks = cx.chunks_for(work).min(units);
            cx.announce(|| (Loop::Gemm, 0.0, 0.0));
            cx.for_each(chunks, work, &|chunk| {
                for tile in share(chunk, chunks) {
                    let at = transformed.at(tile * self.depth);
                    // SAFETY: the matrices have a row for each tile of the band, and only this
                    // thread has this tile.
                    unsafe {
                        self.transform(
                            first + tile,
                            &zeros,
                            PointPtr { start: at, stride: per_point },
                        )
                    };
                }
            })?;

            let blocks = count.div_ceil(BLOCK_TILES).max(cx.threads().div_ceil(panels).min(units));
            let operations = 18.0 * (len * self.inputs) as f64 * count as f64 / self.tiles as f64;
            cx.announce(|| (Loop::Gemm, 2.0 * self.cost(count) as f64, operations));
            cx.for_each(blocks * panels, self.cost(count) / 16, &|task| {
                let (tiles, panel) = (share(task / panels, blocks), task % panels);
                let scratch = spare.lock().pop().expect("there is room for every thread");
                let left =
                    PointPtr { start: transformed.at(tiles.start * self.depth), stride: per_point };
                // SAFETY: the band is transformed, and only this thread has this room, and these
                // channels of these tiles.
                let is_finite = unsafe {
                    let sums = self.multiply(left, tiles.len(), panel, scratch);
                    let tiles = first + tiles.start..first + tiles.end;
                    self.finish(sums, tiles, panel, &results, epilogue)
                };
                spare.lock().push(scratch);
                if !is_finite {
                    is_spoilt.store(true, Relaxed);
                }
            })?;
        }
        drop(spare);
        [scratch, points].into_iter().for_each(|tensor| cx.release(tensor));
        if let (Some(activation), None) = (epilogue.activation, clamp) {
            let simd = self.simd;
            cx.fill(out.words_mut(), 64, 4, &|_, values| activation.apply(simd, values))?;
        }
        Ok(!is_spoilt.into_inner())
    }

    /// A tile's image, and its first output's row and column.
    fn locate(&self, tile: usize) -> [usize; 3] {
        let [down, across] = self.axes.map(|axis| axis.output.div_ceil(OUTPUTS));
        [tile / across / down, tile / across % down * OUTPUTS, tile % across * OUTPUTS]
    }

    /// # Safety
    /// `to` must have a row of `depth` to write at each point, for each part of the channels.
    unsafe fn transform(&self, tile: usize, zeros: &[f32], to: PointPtr) {
        let ([image, top, left], [down, across]) = (self.locate(tile), self.axes);
        let mut pixels = [zeros; POINTS];
        for (at, pixel) in pixels.iter_mut().enumerate() {
            let y = (top + at / SIDE).wrapping_sub(down.before);
            let x = (left + at % SIDE).wrapping_sub(across.before);
            if y < down.input && x < across.input {
                let start = ((image * down.input + y) * across.input + x) * self.inputs;
                *pixel = &self.image[start..][..self.inputs];
            }
        }
        let pixels = &pixels.map(<[f32]>::as_ptr);
        self.simd.run(TransformTile { pixels, channels: self.inputs, depth: self.depth, to });
    }

    /// Multiplies some transformed tiles by one panel of the filter. The sums lie in `scratch`.
    ///
    /// # Safety
    /// `left` must have that many tiles, and `scratch` room for their sums and a part of the filter.
    unsafe fn multiply(
        &self,
        left: PointPtr,
        tiles: usize,
        panel: usize,
        scratch: &mut [f32],
    ) -> PointPtr {
        let (width, per_tap) = (self.width, self.inputs * self.width);
        let (filter, sums) = scratch.split_at_mut(POINTS * (self.depth * width + GAP));
        let filter = PointPtr { start: filter.as_mut_ptr(), stride: self.depth * width + GAP };
        let sums = PointPtr {
            start: sums[..POINTS * (tiles * width + GAP)].as_mut_ptr(),
            stride: tiles * width + GAP,
        };
        let rows: [usize; BLOCK_TILES] = std::array::from_fn(|tile| tile * self.depth);
        let weights = &self.filter[panel * 9 * per_tap..][..9 * per_tap];
        let (lanes, used) = (self.simd.lanes(), width.min(self.outputs - panel * width));
        for (part, first) in (0..self.inputs).step_by(self.depth).enumerate() {
            let len = self.depth.min(self.inputs - first);
            let from = &weights[first * width..];
            self.simd.run(TransformFilter { from, per_tap, len: len * width, to: filter });
            let next =
                if first + len < self.inputs { len * width } else { 9 * per_tap - first * width };
            let quarter = self.depth * width / 4;
            for point in 0..POINTS {
                let ahead = next + point / 4 * per_tap + point % 4 * quarter;
                let runs = [ElementRun { offset: 0, len }];
                let strip = Strip {
                    resume: part > 0,
                    ahead: within(
                        self.filter,
                        panel * 9 * per_tap + first * width + ahead,
                        quarter,
                    ),
                    ..Strip::plain(
                        (left.at(part * POINTS + point), &rows[..tiles], &runs),
                        (filter.at(point), width),
                        (sums.at(point), width, used.next_multiple_of(lanes)),
                    )
                };
                // SAFETY: the caller's promise, and the slicing above.
                unsafe { strip.compute(self.simd) };
            }
        }
        sums
    }

    /// Writes the tiles' outputs, and returns whether all were finite.
    ///
    /// # Safety
    /// `sums` must have a row for each tile, and no other thread may touch these outputs.
    unsafe fn finish(
        &self,
        sums: PointPtr,
        tiles: Range<usize>,
        panel: usize,
        out: &Shared,
        epilogue: Epilogue,
    ) -> bool {
        let ([down, across], first) = (self.axes, panel * self.width);
        let (channels, mut is_finite) = (self.width.min(self.outputs - first), true);
        for (row, tile) in tiles.enumerate() {
            let [image, top, left] = self.locate(tile);
            let at = ((image * down.output + top) * across.output + left) * self.outputs + first;
            is_finite &= self.simd.run(FromPoints {
                sums: PointPtr { start: sums.start.wrapping_add(row * self.width), ..sums },
                channels,
                size: [OUTPUTS.min(down.output - top), OUTPUTS.min(across.output - left)],
                strides: [across.output * self.outputs, self.outputs],
                out: out.at(at),
                terms: epilogue.terms,
                first,
                residual: epilogue.residual.map(|residual| residual.words()[at..].as_ptr()),
                clamp: epilogue.clamp(),
            });
        }
        is_finite
    }
}
