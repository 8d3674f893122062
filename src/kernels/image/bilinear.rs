//! Bilinear resizing. Like TensorFlow's it blends across and then down, and so rounds alike.

use super::resize::{ResizeGrid, blend};
use crate::error::Result;
use crate::kernels::base::{Context, dims};
use crate::tensor::{DType, Element, Tensor};

/// Channels are blended this many at a time. Whatever lands beyond a pixel's own channels is
/// overwritten later.
const STEP: usize = 4;

/// Where an output column's two input pixels start, and how far it lies towards the second.
type Taps = ([usize; 2], f32);

/// `axes` has the input and output size of the height, then of the width.
pub fn bilinear(
    cx: &Context,
    x: &Tensor,
    grid: ResizeGrid,
    axes: [(usize, usize); 2],
) -> Result<Tensor> {
    // Blending a pixel with itself would turn infinity into NaN.
    if axes.iter().all(|(from, to)| from == to) {
        return cx.cast(x.clone(), DType::F32);
    }
    match x.dtype() {
        DType::U8 => resize::<u8>(cx, x, grid, axes),
        _ => resize::<f32>(cx, &cx.cast(x.clone(), DType::F32)?, grid, axes),
    }
}

fn resize<T: Element + Copy + Default + Into<f32>>(
    cx: &Context,
    x: &Tensor,
    grid: ResizeGrid,
    [(height, rows), (width, columns)]: [(usize, usize); 2],
) -> Result<Tensor> {
    let [batch, _, _, channels] = dims(x)?;
    let mut out = cx.allocate(DType::F32, &[batch, rows, columns, channels])?;
    let (x, len, simd) = (x.words::<T>(), columns * channels, cx.simd);
    cx.fill(out.words_mut::<f32>(), len, 3, &|start, out| {
        let taps = Vec::from_iter((0..columns).map(|column| {
            let (pixels, fraction) = grid.neighbours(width, columns, column);
            (pixels.map(|pixel| pixel * channels), fraction)
        }));
        // Two input lines that have been blended across, which the next rows may need again.
        let mut lines = [(); 2].map(|()| (None, vec![0.0; len + STEP]));
        simd.vectorize::<f32>(
            #[inline(always)]
            || {
                for (out, row) in out.chunks_mut(len).zip(start / len..) {
                    let (wanted, down) = grid.neighbours(height, rows, row % rows);
                    let wanted = wanted.map(|y| row / rows * height + y);
                    if lines[0].0 != Some(wanted[0]) {
                        lines.swap(0, 1);
                    }
                    for ((held, line), y) in lines.iter_mut().zip(wanted) {
                        if held.replace(y) != Some(y) {
                            across(&x[y * width * channels..], &taps, channels, line);
                        }
                    }
                    for ((out, &upper), &lower) in out.iter_mut().zip(&lines[0].1).zip(&lines[1].1)
                    {
                        *out = blend(upper, lower, down);
                    }
                }
            },
        );
    })?;
    Ok(out)
}

#[inline(always)]
fn across<T: Copy + Default + Into<f32>>(
    x: &[T],
    taps: &[Taps],
    channels: usize,
    line: &mut [f32],
) {
    let mut blend_at = |to: usize, [left, right]: [usize; 2], fraction: f32| {
        let (left, right) = (load(x, left), load(x, right));
        let blended: [_; STEP] = std::array::from_fn(|at| blend(left[at], right[at], fraction));
        line[to..to + STEP].copy_from_slice(&blended);
    };
    let pixels = taps.iter().enumerate().map(|(column, &taps)| (column * channels, taps));
    if channels <= STEP {
        return pixels.for_each(|(to, (from, fraction))| blend_at(to, from, fraction));
    }
    for (to, ([left, right], fraction)) in pixels {
        for at in (0..channels).step_by(STEP) {
            blend_at(to + at, [left + at, right + at], fraction);
        }
    }
}

#[inline(always)]
fn load<T: Copy + Default + Into<f32>>(x: &[T], start: usize) -> [f32; STEP] {
    let values = x.get(start..start + STEP).and_then(<[T]>::first_chunk).copied();
    let values = values.unwrap_or_else(|| {
        std::hint::cold_path();
        std::array::from_fn(|at| x.get(start + at).copied().unwrap_or_default())
    });
    values.map(Into::into)
}
