//! Multiplies rows by a packed matrix, by the method that the matrix was packed for.

use smallvec::SmallVec;

use super::blocks::{Division, Form, Gemm, Left};
use super::matrix::dot;
use super::pack::{Packed, Packing};
use super::rows::{Batch, Rows, merged, row_count, row_start};
use super::{ElementRun, Epilogue, narrow};
use crate::error::Result;
use crate::kernels::base::{Context, Loop, Number, with_wide};
use crate::kernels::simd::Method;
use crate::tensor::{DType, Tensor};

/// Writes all of `out`, which is not empty and has the [dtype of the results](Packed::result_dtype).
pub fn multiply(
    cx: &Context,
    left: &Rows,
    right: &Packed,
    batch: Batch,
    out: &mut Tensor,
    epilogue: Epilogue,
) -> Result<()> {
    let count = if let Batch::Stacked(pairs) = batch { pairs.len() } else { right.count };
    let (rows, simd) = (row_count(left.grid), cx.simd);
    assert_eq!(out.len(), count * rows * right.columns);
    assert_eq!(right.depth, left.runs.iter().map(|run| run.len).sum::<usize>());
    let in_blocks = |words, size: usize, out: &mut [f32]| {
        let grid = merged(left.grid.map(|(len, stride)| (len, stride * size)));
        let runs = left.runs.iter().map(|run| ElementRun { offset: run.offset * size, ..*run });
        let runs = &SmallVec::<[ElementRun; 9]>::from_iter(runs);
        let operands = (Left { words, grid, runs, form: Form::Plain }, right, batch);
        Gemm::run(cx, operands, Division::of(cx, count, rows, right), out, epilogue)
    };
    match (right.method, right.packing) {
        (Method::F32, Packing::Columns) if right.dtype != DType::F32 => {
            with_wide!(right.dtype, T => plainly::<T>(cx, left, right, batch, out.words_mut()))
        }
        (Method::F32, _) if right.depth == 0 => {
            cx.fill(out.words_mut(), right.columns, 1, &|start, out| {
                out.fill(0.0);
                epilogue.apply(simd, start, out);
            })
        }
        (Method::F32, _) => in_blocks(left.data.words(), 1, out.words_mut()),
        (Method::F64, _) => {
            let words = bytemuck::cast_slice(left.data.words::<f64>());
            in_blocks(words, 2, bytemuck::cast_slice_mut(out.words_mut::<f64>()))
        }
        _ => narrow::multiply(cx, left, right, out.words_mut(), epilogue),
    }
}

/// Computes one dot product after another, for integers and for very few columns of doubles.
fn plainly<T: Number>(
    cx: &Context,
    left: &Rows,
    right: &Packed,
    batch: Batch,
    out: &mut [T],
) -> Result<()> {
    let (rows, depth, columns) = (row_count(left.grid), right.depth, right.columns);
    let (elements, weights) = (left.data.words::<T>(), right.data.words::<T>());
    // A tile of `f32` gets through about 12 terms in the time that one of 32 bits takes here.
    let operations = 2.0 * out.len() as f64 * depth as f64;
    let slowness = 3.0 * size_of::<T>() as f64;
    cx.announce(|| (Loop::Gemm, slowness * (operations + 200.0 * out.len() as f64), operations));
    cx.fill(out, 1, depth + 40, &|start, out| {
        for (out, at) in out.iter_mut().zip(start..) {
            let (line, column) = (at / columns, at % columns);
            let ((offset, matrix), row) = match batch {
                Batch::Stacked(pairs) => (pairs[line / rows], line % rows),
                Batch::Groups { step } => {
                    ((line % right.count * step, line % right.count), line / right.count)
                }
            };
            let (start, mut done) = (offset + row_start(left.grid, row), 0);
            let weights = &weights[(matrix * columns + column) * depth..];
            *out = left.runs.iter().filter(|run| run.len > 0).fold(T::ZERO, |sum, run| {
                done += run.len;
                let run = &elements[start + run.offset..][..run.len];
                sum.plus(dot(run, &weights[done - run.len()..done]))
            });
        }
    })
}
