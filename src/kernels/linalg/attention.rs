//! Attention: a product, elementwise ops and a softmax on its scores, and a second product.
//!
//! A thread takes a few rows of one head through all of that, so the scores are never held whole and
//! memory is linear in the length.
#![allow(unsafe_code)]

use std::ops::Range;

use smallvec::SmallVec;

use super::small::{BLOCK_ROWS, BatchedProduct, Layout, Right, Shapes};
use crate::error::Result;
use crate::kernels::base::{Args, Context, Loop, Shared};
use crate::kernels::math::{Activation, FloatLoop, softmax_rows};
use crate::kernels::simd::Simd;
use crate::tensor::{DType, Shape, Tensor};

/// An op on the scores. Its other operands are inputs of the kernel, which these fields number.
#[derive(Clone, Copy)]
pub enum ScoreStep {
    Unary(Activation),
    Binary {
        op: FloatLoop,
        other: usize,
        is_other_first: bool,
    },
    /// Takes `other` in place of a score wherever the condition is `replaces_if`.
    Select {
        condition: usize,
        other: usize,
        replaces_if: bool,
    },
    Softmax,
}

/// The kernel's first three inputs are the queries, the keys and the values.
pub struct Attention {
    /// Its result and the second product's left operand are in their natural order.
    pub scores: BatchedProduct,
    pub steps: Vec<ScoreStep>,
    pub mix: BatchedProduct,
}

/// What the threads of one call share.
struct Call<'a> {
    simd: Simd,
    steps: &'a [ScoreStep],
    args: &'a Args<'a>,
    scores: Shapes,
    mix: Shapes,
    /// For each input after the values.
    operands: SmallVec<[Layout; 3]>,
    result: Layout,
}

impl Attention {
    /// Returns `None` if the ops have to run one by one, as they do to report an error.
    pub fn apply(&self, cx: &Context, args: &Args) -> Option<Result<Tensor>> {
        let is_condition = |input: usize| {
            let has = |step: &ScoreStep| matches!(*step, ScoreStep::Select { condition, .. } if condition == input);
            self.steps.iter().any(has)
        };
        let dtype_of = |input| if is_condition(input) { DType::Bool } else { DType::F32 };
        if (0..args.len()).any(|input| args[input].dtype() != dtype_of(input)) {
            return None;
        }
        let scores = self.scores.shapes(args[0].shape(), args[1].shape())?;
        let (all_scores, _) = self.scores.result(&scores)?;
        let mix = self.mix.shapes(&all_scores, args[2].shape())?;
        let (shape, result) = self.mix.result(&mix)?;
        let size = mix.left.size;
        let operand = |x: &Tensor| {
            Layout::of_broadcast(x.shape()).filter(|it| {
                it.fits(&scores.batch)
                    && (0..2).all(|axis| [1, size[axis]].contains(&it.size[axis]))
            })
        };
        let operands = args.iter().skip(3).map(operand).collect::<Option<_>>()?;
        let call = Call { simd: cx.simd, steps: &self.steps, args, scores, mix, operands, result };
        (call.mix.batch == call.scores.batch).then(|| call.run(cx, &shape))
    }
}

impl Call<'_> {
    fn run(&self, cx: &Context, shape: &Shape) -> Result<Tensor> {
        let (Self { scores, mix, .. }, simd) = (self, self.simd);
        let (heads, [rows, len]) = (scores.batch.iter().product::<usize>(), mix.left.size);
        let depths = scores.left.size[1] + mix.right.size[1];
        let per_row =
            len.next_multiple_of(simd.lanes()) * (depths + 8 * self.steps.len() + 64) / 16;
        let work = (heads * (rows + 4)).saturating_mul(per_row);
        let blocks = rows.div_ceil(BLOCK_ROWS);
        let parts = cx.chunks_for(work).div_ceil(heads).min(blocks);

        let mut out = cx.allocate(DType::F32, shape)?;
        let (results, cancellation) = (Shared::new(out.words_mut()), &cx.cancellation);
        let [keys, values] = [scores, mix].map(|it| Right::room(simd, &it.right, rows));
        let block = (BLOCK_ROWS.min(rows) * len).next_multiple_of(16);
        cx.with_scratch(heads * parts, keys + values + 2 * block, |scratch| {
            let operations = 2.0 * (heads * rows) as f64 * (len * depths) as f64;
            cx.announce(|| (Loop::Gemm, 32.0 * work as f64, operations));
            cx.for_each(heads * parts, work, &|task| {
                let (head, part, mut scratch) = (task / parts, task % parts, scratch.take());
                let (keys, rest) = scratch.split_at_mut(keys);
                let (values, rest) = rest.split_at_mut(values);
                let matrix = |input: usize, layout: &Layout| {
                    &self.args[input].words::<f32>()[layout.start(&scores.batch, head)..]
                };
                let keys = Right::new(simd, matrix(1, &scores.right), &scores.right, rows, keys);
                let values = Right::new(simd, matrix(2, &mix.right), &mix.right, rows, values);
                let (queries, first) =
                    (matrix(0, &scores.left), self.result.start(&mix.batch, head));
                let ([step, _], [stride, _]) = (scores.left.strides, self.result.strides);
                let progress = cancellation.progress();
                for top in
                    (part * blocks / parts..(part + 1) * blocks / parts).map(|at| at * BLOCK_ROWS)
                {
                    let count = BLOCK_ROWS.min(rows - top);
                    if progress.advance(count * per_row).is_err() {
                        return;
                    }
                    let (own, spare) = rest.split_at_mut(block);
                    let (own, spare) = (&mut own[..count * len], &mut spare[..count * len]);
                    // SAFETY: the block has that many rows of scores.
                    unsafe {
                        keys.multiply(
                            (&queries[top * step..], step),
                            count,
                            (own.as_mut_ptr(), len),
                        )
                    };
                    let weights = self.weigh(head, top..top + count, own, spare);
                    // SAFETY: these rows of this head are in the result, and are this task's alone.
                    unsafe {
                        values.multiply(
                            (weights, len),
                            count,
                            (results.at(first + top * stride), stride),
                        )
                    };
                }
            })
        })?;
        Ok(out)
    }

    /// Takes some rows of scores through the steps, and returns whichever buffer they end up in.
    fn weigh<'s>(
        &self,
        head: usize,
        rows: Range<usize>,
        mut scores: &'s mut [f32],
        mut spare: &'s mut [f32],
    ) -> &'s [f32] {
        let (simd, len) = (self.simd, self.mix.left.size[1]);
        // Where an operand has a row, which may be of one element, and the distance to the next.
        let first_row = |input: usize| {
            let layout = &self.operands[input - 3];
            let start = layout.start(&self.scores.batch, head) + rows.start * layout.strides[0];
            (start, layout.size[1], layout.strides[0])
        };
        for step in self.steps {
            match *step {
                ScoreStep::Unary(activation) => activation.apply(simd, scores),
                ScoreStep::Softmax => softmax_rows(simd, scores, len),
                ScoreStep::Binary { op, other, is_other_first } => {
                    let ((start, width, stride), other) =
                        (first_row(other), self.args[other].words());
                    let run = if (width, stride) == (1, 0) { scores.len() } else { len };
                    for (row, (own, out)) in
                        scores.chunks(run).zip(spare.chunks_mut(run)).enumerate()
                    {
                        let other = &other[start + row * stride..][..width];
                        let (a, b) = if is_other_first { (other, own) } else { (own, other) };
                        (op.run)(simd, a, b, out);
                    }
                    std::mem::swap(&mut scores, &mut spare);
                }
                ScoreStep::Select { condition, other, replaces_if } => {
                    let (flags, others) = (self.args[condition].words(), self.args[other].words());
                    let places = [condition, other].map(first_row);
                    for (row, own) in scores.chunks_mut(len).enumerate() {
                        let [at, from] = places.map(|(start, width, stride)| {
                            start + row * stride..start + row * stride + width
                        });
                        replace(simd, own, &flags[at], replaces_if, &others[from]);
                    }
                }
            }
        }
        scores
    }
}

/// Each of `flags` and `others` is as long as the row, or is one element.
fn replace(simd: Simd, row: &mut [f32], flags: &[bool], replaces_if: bool, others: &[f32]) {
    simd.vectorize::<f32>(
        #[inline(always)]
        || match (flags, others) {
            (&[flag], _) if flag != replaces_if => {}
            ([_], &[other]) => row.fill(other),
            ([_], _) => row.copy_from_slice(others),
            (_, &[other]) => {
                for (score, &flag) in row.iter_mut().zip(flags) {
                    *score = if flag == replaces_if { other } else { *score };
                }
            }
            _ => {
                for ((score, &flag), &other) in row.iter_mut().zip(flags).zip(others) {
                    *score = if flag == replaces_if { other } else { *score };
                }
            }
        },
    )
}
