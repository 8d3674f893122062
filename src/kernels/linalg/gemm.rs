//! Splits a matrix multiplication into blocks that suit the caches and the threads.
#![allow(unsafe_code)]

use std::ops::Range;

use smallvec::SmallVec;

use super::epilogue::Epilogue;
use super::pack::{Packed, Packing};
use super::tile::{Dots, ElementRun, ROWS, Strip, within};
use crate::error::Result;
use crate::kernels::base::{Cancellation, Context, Loop, Number, Order, Shared, with_wide};
use crate::kernels::simd::{Simd, prefetch};
use crate::tensor::{DType, Tensor};

/// The depth of a block. One panel of that depth stays in L1 while the rows stream past it.
const BLOCK_DEPTH: usize = 256;
/// The rows and columns of a block. Its left rows and its results stay in L2.
const BLOCK_ROWS: usize = 40 * ROWS;
const BLOCK_COLUMNS: usize = 128;
/// The number of multiply-adds in one unit of work.
const PER_WORK: usize = 16;

/// The left operand, whose rows are read where they lie.
pub struct Rows<'a> {
    pub data: &'a Tensor,
    /// The rows form a grid, outermost axis first. Each axis has a size and a stride.
    pub grid: [(usize, usize); 3],
    pub runs: &'a [ElementRun],
}

impl<'a> Rows<'a> {
    /// An ordinary matrix, whose every row is the one run.
    pub fn matrix(data: &'a Tensor, rows: usize, run: &'a [ElementRun; 1]) -> Self {
        Self { data, grid: [(1, 0), (1, 0), (rows, run[0].len)], runs: run }
    }

    fn count(&self) -> usize {
        self.grid.iter().map(|(size, _)| size).product()
    }

    fn starts(&self, rows: Range<usize>) -> impl Iterator<Item = usize> {
        let [(_, per_image), (height, per_line), (width, per_column)] = self.grid;
        let (mut image, mut line, mut column) =
            (rows.start / width / height, rows.start / width % height, rows.start % width);
        rows.map(move |_| {
            let start = image * per_image + line * per_line + column * per_column;
            column += 1;
            if column == width {
                (image, line, column) =
                    if line + 1 == height { (image + 1, 0, 0) } else { (image, line + 1, 0) };
            }
            start
        })
    }
}

/// How several matrix multiplications share one output.
#[derive(Clone, Copy)]
pub enum Batch<'a> {
    /// The results lie one below another. Each pair is an offset into the left operand and the
    /// index of a right matrix.
    Stacked(&'a [(usize, usize)]),
    /// The results lie side by side, one for each right matrix. The left operands are `step`
    /// elements apart.
    Groups { step: usize },
}

struct Gemm<'a> {
    simd: Simd,
    cancellation: &'a Cancellation<'a>,
    left: &'a Rows<'a>,
    right: &'a Packed,
    batch: Batch<'a>,
    epilogue: Epilogue<'a>,
    /// The distance from one row of the output to the next.
    stride: usize,
}

/// Writes all of `out`, which is not empty. The operands have its dtype.
pub fn multiply(
    cx: &Context,
    left: &Rows,
    right: &Packed,
    batch: Batch,
    out: &mut Tensor,
    epilogue: Epilogue,
) -> Result<()> {
    let (count, stride) = match batch {
        Batch::Stacked(pairs) => (pairs.len(), right.columns),
        Batch::Groups { .. } => (right.count, right.count * right.columns),
    };
    assert_eq!(out.len(), count * left.count() * right.columns);
    assert_eq!(right.depth, left.runs.iter().map(|run| run.len).sum::<usize>());
    let gemm = Gemm {
        simd: cx.simd,
        cancellation: &cx.cancellation,
        left,
        right,
        batch,
        epilogue,
        stride,
    };
    match out.dtype() {
        DType::F32 if right.depth > 0 => gemm.in_blocks(cx, count, out.words_mut()),
        DType::F32 => cx.fill(out.words_mut(), stride, 1, &|start, out| {
            out.fill(0.0);
            epilogue.apply(gemm.simd, start, out);
        }),
        dtype => with_wide!(dtype, T => gemm.plainly::<T>(cx, out.words_mut())),
    }
}

/// The operands' elements, looked up once so that no other thread has to.
struct Floats<'a> {
    left: &'a [f32],
    right: &'a [f32],
    residual: Option<&'a [f32]>,
    out: Shared,
}

impl Gemm<'_> {
    /// Returns the offset into the left operand, the right matrix, and the offset into the output,
    /// for one matrix multiplication of the batch.
    fn item(&self, index: usize) -> (usize, usize, usize) {
        match self.batch {
            Batch::Stacked(pairs) => {
                (pairs[index].0, pairs[index].1, index * self.left.count() * self.stride)
            }
            Batch::Groups { step } => (index * step, index, index * self.right.columns),
        }
    }

    fn plainly<T: Number>(&self, cx: &Context, out: &mut [T]) -> Result<()> {
        let (rows, depth, columns) = (self.left.count(), self.right.depth, self.right.columns);
        cx.fill(out, 1, depth.max(1), &|start, out| {
            for (out, at) in out.iter_mut().zip(start..) {
                let (row, column) = (at / self.stride, at % self.stride);
                let (offset, matrix, _) = self.item(row / rows + column / columns);
                let start = offset + self.left.starts(row % rows..row % rows + 1).sum::<usize>();
                let left = self.left.runs.iter().flat_map(|run| {
                    self.left.data.words::<T>().iter().skip(start + run.offset).take(run.len)
                });
                let right =
                    &self.right.data.words::<T>()[(matrix * columns + column % columns) * depth..];
                *out = left.zip(right).fold(T::ZERO, |sum, (a, b)| sum.plus(a.times(*b)));
            }
        })
    }

    /// Describes the work for [`Context::announce`].
    fn describe(&self, count: usize) -> (Loop, f64, f64) {
        let (depth, columns, lanes) = (self.right.depth, self.right.columns, self.simd.lanes());
        // Starting a run and finishing a result each take as long as some more depth would.
        let runs = self.left.runs.len();
        let (kind, padded) = match self.right.packing {
            Packing::Columns => (Loop::Dots, columns * (depth + 2 * lanes * (runs + 1))),
            Packing::Panels { width } => (
                if width == lanes { Loop::NarrowGemm } else { Loop::Gemm },
                columns.next_multiple_of(lanes) * (depth + 2 * runs + PER_WORK),
            ),
        };
        let rows = 2.0 * (count * self.left.count()) as f64;
        (kind, rows * padded as f64, rows * (columns * depth) as f64)
    }

    fn in_blocks(&self, cx: &Context, count: usize, out: &mut [f32]) -> Result<()> {
        let (rows, depth, columns) = (self.left.count(), self.right.depth, self.right.columns);
        let width = match self.right.packing {
            Packing::Panels { width } => width * Strip::span(rows, width, self.simd.lanes()),
            Packing::Columns => columns,
        };
        // With few rows, the time goes into reading the right operand.
        let work =
            (count * rows.max(4) * columns.max(8)).saturating_mul(depth + PER_WORK) / PER_WORK;
        let wanted = cx.chunks_for(work).div_ceil(if rows <= 2 { 2 * count } else { count });

        let (tiles, panels) = (rows.div_ceil(ROWS), columns.div_ceil(width));
        let mut down = rows.div_ceil(BLOCK_ROWS);
        let across = columns
            .div_ceil(if rows <= 2 { 2 * BLOCK_COLUMNS } else { BLOCK_COLUMNS })
            .max(wanted.div_ceil(down))
            .min(panels);
        down = down.max(wanted.div_ceil(across)).min(tiles);
        let share = |index: usize, parts: usize, units: usize, unit: usize, end: usize| {
            index * units / parts * unit..((index + 1) * units / parts * unit).min(end)
        };

        let passes = passes(
            self.left.runs,
            if rows > ROWS { depth.div_ceil(depth.div_ceil(BLOCK_DEPTH)) } else { depth },
        );
        let floats = Floats {
            left: self.left.data.words(),
            right: self.right.data.words(),
            residual: self.epilogue.residual.map(Tensor::words),
            out: Shared::new(out),
        };
        cx.announce(|| self.describe(count));
        // A recurrent step reads the same weights as the last, whose end is what is still cached.
        let order = if rows <= ROWS { cx.alternate() } else { Order::Forwards };
        cx.for_each_in(order, count * down * across, work, &|task| {
            let (item, block) = (task / (down * across), task % (down * across));
            // Neighbouring blocks go to one thread, so they share the larger operand's part.
            let (row, column) = if columns > rows {
                (block % down, block / down)
            } else {
                (block / across, block % across)
            };
            let (rows, columns) = (
                share(row, down, tiles, ROWS, rows),
                share(column, across, panels, width, columns),
            );
            // SAFETY: the blocks are disjoint, and `multiply` checked that together they are `out`.
            unsafe { self.block(&floats, item, rows, columns, &passes) }
        })
    }

    /// # Safety
    /// This block of `out` must be valid, and no other thread may touch it.
    unsafe fn block(
        &self,
        &Floats { left, right, residual, ref out }: &Floats,
        item: usize,
        rows: Range<usize>,
        columns: Range<usize>,
        passes: &[ElementRuns],
    ) {
        let (left_offset, matrix, out_offset) = self.item(item);
        let left = &left[left_offset..];
        let starts: SmallVec<[usize; BLOCK_ROWS]> = self.left.starts(rows.clone()).collect();
        let right =
            &right[matrix * (right.len() / self.right.count)..][..right.len() / self.right.count];
        let (depth, first) = (self.right.depth, out_offset + rows.start * self.stride);
        let mut remaining = self.epilogue;

        if let Packing::Panels { width } = self.right.packing {
            let reach = self.left.runs.iter().map(|run| run.offset + run.len).max();
            assert!(
                starts
                    .iter()
                    .max()
                    .zip(reach)
                    .is_some_and(|(start, reach)| start + reach <= left.len())
            );
            if let [start] = starts[..] {
                // The row may be in another core's cache, and nothing else would hide the wait.
                left[start..].iter().take(depth.min(512)).step_by(16).for_each(|at| prefetch(at));
            }
            let (lanes, mut done) = (self.simd.lanes(), 0);
            // The span depends on all the rows and not on the block's, so that no sum depends on
            // how threads divide the rows.
            let span = width * Strip::span(self.left.count(), width, lanes);
            let progress = self.cancellation.progress();
            for runs in passes {
                let len: usize = runs.iter().map(|run| run.len).sum();
                if progress.advance(rows.len() * columns.len() * len / PER_WORK).is_err() {
                    return;
                }
                let finish = if done + len == depth { self.epilogue } else { Epilogue::default() };
                let mut column = columns.start;
                while column < columns.end {
                    let rest = columns.end - column;
                    let (at, used) =
                        (first + column, if rest < span { rest.min(width) } else { span });
                    let skipped = (used.div_ceil(width) - 1) * width * depth;
                    let next = match (column + width < columns.end, done + len < depth) {
                        (true, _) => (column + width) * depth + done * width,
                        (false, true) => columns.start * depth + (done + len) * width,
                        (false, false) => (column + width) * depth,
                    };
                    let wanted = if rows.len() > ROWS { len * width } else { 0 };
                    let strip = Strip {
                        left: left.as_ptr(),
                        rows: &starts,
                        runs,
                        panel: right[column * depth + done * width..][..skipped + len * width]
                            .as_ptr(),
                        width,
                        per_panel: width * depth,
                        out: out.at(at),
                        stride: self.stride,
                        columns: used,
                        resume: done > 0,
                        terms: finish.terms.range(at % self.stride, used),
                        residual: finish.residual.and(residual).map(|residual| {
                            residual[at..][..(rows.len() - 1) * self.stride + used].as_ptr()
                        }),
                        clamp: finish.clamp(),
                        ahead: within(right, next, wanted),
                    };
                    // SAFETY: the slicing and the assertion above bound every read, and the caller
                    // the writes.
                    unsafe { strip.compute(self.simd, lanes) };
                    column += used;
                }
                done += len;
            }
            remaining = Epilogue {
                activation: remaining.activation.filter(|_| remaining.clamp().is_none()),
                ..Epilogue::default()
            };
            if remaining.activation.is_none() {
                return;
            }
        } else {
            let store = |row: usize, column: usize, value: f32| {
                // SAFETY: `dot_products` keeps to the rows and columns that it is given.
                unsafe { *out.at(first + row * self.stride + column) = value }
            };
            self.dot_products(left, &starts, right, columns.clone(), store);
        }

        // Whole rows are consecutive, and so are finished in one call.
        let (count, len) = if columns.len() == self.stride {
            (1, rows.len() * self.stride)
        } else {
            (rows.len(), columns.len())
        };
        for at in (first + columns.start..).step_by(self.stride).take(count) {
            // SAFETY: these elements are in the caller's block.
            remaining
                .apply(self.simd, at, unsafe { std::slice::from_raw_parts_mut(out.at(at), len) });
        }
    }

    fn dot_products(
        &self,
        left: &[f32],
        starts: &[usize],
        right: &[f32],
        columns: Range<usize>,
        store: impl Fn(usize, usize, f32),
    ) {
        let (runs, column_at) =
            (self.left.runs, |column: usize| &right[column * self.right.depth..]);
        let progress = self.cancellation.progress();
        for (starts, first) in starts.chunks(4).zip((0..).step_by(4)) {
            if progress.advance(columns.len() * (self.right.depth + PER_WORK * runs.len())).is_err()
            {
                return;
            }
            // A short last group repeats its final row, and drops those results.
            let rows = std::array::from_fn(|row| &left[starts[row.min(starts.len() - 1)]..]);
            let keep = |column: usize, sums: &[f32], width: usize| {
                for (row, sums) in sums.chunks(width).take(starts.len()).enumerate() {
                    sums.iter()
                        .zip(column..)
                        .for_each(|(&sum, column)| store(first + row, column, sum));
                }
            };
            for column in columns.clone().step_by(2) {
                if column + 1 < columns.end {
                    let dots =
                        Dots { rows, runs, columns: [column_at(column), column_at(column + 1)] };
                    keep(column, self.simd.run(dots).as_flattened(), 2);
                } else {
                    keep(
                        column,
                        self.simd
                            .run(Dots { rows, runs, columns: [column_at(column)] })
                            .as_flattened(),
                        1,
                    );
                }
            }
        }
    }
}

type ElementRuns = SmallVec<[ElementRun; 4]>;

/// Divides the runs into passes of `depth` elements each.
fn passes(runs: &[ElementRun], depth: usize) -> SmallVec<[ElementRuns; 2]> {
    let (mut passes, mut room) = (SmallVec::<[ElementRuns; 2]>::new(), 0);
    for &ElementRun { mut offset, mut len } in runs {
        while len > 0 {
            if room == 0 {
                passes.push(ElementRuns::new());
                room = depth;
            }
            let (taken, last) = (len.min(room), passes.len() - 1);
            passes[last].push(ElementRun { offset, len: taken });
            (offset, len, room) = (offset + taken, len - taken, room - taken);
        }
    }
    passes
}

#[cfg(test)]
mod tests {
    use super::super::{ChannelTerms, Matrices};
    use super::*;
    use crate::kernels::base::for_each_context;
    use crate::kernels::math::Activation;

    /// Small integers, whose sums are exact in any order.
    fn random(rng: &mut fastrand::Rng, len: usize) -> Vec<f32> {
        (0..len).map(|_| rng.i8(-4..=4).into()).collect()
    }

    /// Every packing runs on every instruction set, so the tile shapes of AVX-512 and NEON are
    /// checked on machines that have neither.
    #[test]
    fn every_instruction_set_and_packing_matches_the_definition() {
        for_each_context(|cx| {
            let mut rng = fastrand::Rng::with_seed(1);
            let packings =
                [1, 2, 4].map(|vectors| Packing::Panels { width: vectors * cx.simd.lanes() });
            for (case, packing) in
                packings.into_iter().chain([Packing::Columns]).cycle().take(240).enumerate()
            {
                let limit = |big| if case % 5 == big { 300 } else { 20 };
                let (m, k, n) = (
                    rng.usize(1..if case % 3 == 0 { 3 } else { limit(0) }),
                    rng.usize(..2 * limit(1)),
                    rng.usize(1..2 * limit(2)),
                );
                let (a, b, terms, residual) = (
                    random(&mut rng, m * k),
                    random(&mut rng, k * n),
                    random(&mut rng, 3 * n),
                    random(&mut rng, m * n),
                );
                let (transposed, fused, leaky) = (rng.bool(), rng.bool(), rng.bool());
                let expected = (0..m * n).map(|at| {
                    let (row, column) = (at / n, at % n);
                    let sum: f32 = (0..k)
                        .map(|i| {
                            a[row * k + i]
                                * b[if transposed { column * k + i } else { i * n + column }]
                        })
                        .sum();
                    let scaled = (sum + terms[column]) * terms[n + column];
                    let shifted = scaled + terms[2 * n + column] + residual[at];
                    match (fused, leaky) {
                        (false, _) => sum,
                        (true, false) => shifted.clamp(0.0, 6.0),
                        (true, true) => shifted.max(shifted / 2.0),
                    }
                });
                let expected = Tensor::from(expected.collect::<Vec<_>>());

                let right = Packed::with_packing(
                    cx,
                    &b.into(),
                    Matrices::stacked(1, k, n, transposed),
                    packing,
                )
                .unwrap();
                let runs = [
                    ElementRun { offset: 0, len: k / 3 },
                    ElementRun { offset: k / 3, len: k - k / 3 },
                ];
                let left = Rows { data: &a.into(), grid: [(1, 0), (1, 0), (m, k)], runs: &runs };
                let activation =
                    Some(if leaky { Activation::Leaky(0.5) } else { Activation::Clamp(0.0, 6.0) });
                let terms = Tensor::from_vec([3, n], terms).unwrap();
                let epilogue = Epilogue {
                    terms: ChannelTerms::new(&terms),
                    residual: Some(&residual.into()),
                    activation,
                };
                let mut out = Tensor::from(vec![f32::NAN; m * n]);
                multiply(
                    cx,
                    &left,
                    &right,
                    Batch::Stacked(&[(0, 0)]),
                    &mut out,
                    if fused { epilogue } else { Epilogue::default() },
                )
                .unwrap();
                assert_eq!(out, expected, "{} case {case}: {m}x{k}x{n}", cx.simd.name());
            }
        });
    }
}
