//! Splits a matrix multiplication into blocks that suit the caches and the threads.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::ops::Range;

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::dots::dot_products;
use super::encode::Encoder;
use super::epilogue::Epilogue;
use super::pack::{Packed, Packing};
use super::rows::{Batch, Grid, row_count, row_starts};
use super::tile::{ElementRun, ROWS, RowScale, Strip, within};
use crate::error::Result;
use crate::kernels::base::{Cancellation, Context, Loop, Order, Shared};
use crate::kernels::simd::{Method, Simd, prefetch};

/// The rows and columns of a block. Its left rows and its results stay in L2.
const BLOCK_ROWS: usize = 40 * ROWS;
const BLOCK_COLUMNS: usize = 128;
/// About how many words L2 holds.
const CACHED_WORDS: usize = 1 << 18;
/// The number of multiply-adds of words in one unit of work.
const PER_WORK: usize = 16;
/// The most words that a block encodes for itself.
const MAX_ENCODED: usize = 1 << 17;
/// Encoding this many elements a second time takes as long as a loop of its own would add.
const MAX_REPEATED: usize = 1 << 17;

thread_local! {
    /// A block's encoded rows. They are bounded, and like the stack count against no device.
    static ENCODED: RefCell<Vec<f32>> = const { RefCell::new(Vec::new()) };
}

/// The left operand. Its distances are in words, and the lengths of its runs in rows of a panel.
#[derive(Clone, Copy)]
pub struct Left<'a> {
    pub words: &'a [f32],
    pub grid: Grid,
    pub runs: &'a [ElementRun],
    pub form: Form<'a>,
}

#[derive(Clone, Copy)]
pub enum Form<'a> {
    /// The tiles read the words as they are, and need no scales.
    Plain,
    /// The rows are as an [`Encoder`] writes them.
    Encoded,
    /// The rows of each image share a scale.
    ScaledImages(&'a [RowScale]),
    /// The rows are of `f32`. Each block encodes its own, and the coarse ones are listed here.
    Raw(&'a Mutex<Vec<usize>>),
}

/// How many blocks a product has each way.
#[derive(Clone, Copy)]
pub struct Division {
    down: usize,
    across: usize,
    /// Whether neighbouring blocks, which go to one thread, have the same rows.
    is_by_rows: bool,
    /// The columns of a strip.
    width: usize,
    work: usize,
}

impl Division {
    pub fn of(cx: &Context, count: usize, rows: usize, right: &Packed) -> Self {
        let (depth, columns) = (right.multiply_adds(), right.column_words());
        let width = match right.packing {
            Packing::Panels { width } => width * Strip::span(rows, width, cx.simd.lanes()),
            Packing::Columns => columns,
        };
        // With few rows, the time goes into reading the right operand.
        let work =
            (count * rows.max(4) * columns.max(8)).saturating_mul(depth + PER_WORK) / PER_WORK;
        let wanted = cx.chunks_for(work).div_ceil(if rows <= 2 { 2 * count } else { count });

        // A thread that keeps to its rows finds them in its cache, and leaves them there for the next
        // op. The price is that each thread reads all of the right operand.
        let (weights, values) = (right.steps() * columns, rows * (right.depth + columns));
        let is_cheap = weights <= values || weights <= CACHED_WORDS.min(4 * values);
        let is_by_rows = columns <= rows || (is_cheap && rows >= 4 * ROWS * cx.threads());
        let (tiles, panels) = (rows.div_ceil(ROWS), columns.div_ceil(width));
        let mut down = rows.div_ceil(BLOCK_ROWS);
        if is_by_rows && wanted > 1 {
            down = down.next_multiple_of(cx.threads().min(wanted)).min(tiles);
        }
        let least = if rows <= 2 {
            weights.div_ceil(CACHED_WORDS / 4)
        } else {
            columns.div_ceil(BLOCK_COLUMNS)
        };
        let across = least.max(wanted.div_ceil(down)).min(panels);
        Self { down: down.max(wanted.div_ceil(across)).min(tiles), across, is_by_rows, width, work }
    }

    /// Whether it is best for each block to encode its rows, though its neighbours have them too.
    pub fn suits_raw_rows(self, rows: usize, encoder: Encoder) -> bool {
        rows > ROWS
            && (self.across - 1).saturating_mul(rows * encoder.depth) <= MAX_REPEATED
            && (rows / self.down + 2 * ROWS) * encoder.stride() <= MAX_ENCODED
    }
}

pub struct Gemm<'a> {
    simd: Simd,
    cancellation: &'a Cancellation<'a>,
    left: Left<'a>,
    right: &'a Packed,
    batch: Batch<'a>,
    epilogue: Epilogue<'a>,
    /// The distance from one row of the output to the next.
    stride: usize,
    /// The tensors' elements, looked up once so that no other thread has to.
    weights: &'a [f32],
    residual: Option<&'a [f32]>,
    out: Shared,
    passes: SmallVec<[ElementRuns; 2]>,
}

impl<'a> Gemm<'a> {
    /// Writes all of `out`. A stacked batch's offsets are in elements, and the depth is not 0.
    pub fn run(
        cx: &'a Context,
        (left, right, batch): (Left<'a>, &'a Packed, Batch<'a>),
        division: Division,
        out: &mut [f32],
        epilogue: Epilogue<'a>,
    ) -> Result<()> {
        let (rows, depth, columns) = (row_count(left.grid), right.steps(), right.column_words());
        let (count, stride) = match batch {
            Batch::Stacked(pairs) => (pairs.len(), columns),
            Batch::Groups { .. } => (right.count, right.count * columns),
        };
        assert_eq!(out.len(), count * rows * columns);
        assert_eq!(depth, left.runs.iter().map(|run| run.len).sum::<usize>());
        // A part of a panel stays in the cache while the rows stream past it.
        let most = if cx.simd.lanes() == 16 { 512 } else { 256 };
        let is_whole = rows <= ROWS || right.method.is_integer();
        let per_pass = if is_whole { depth } else { depth.div_ceil(depth.div_ceil(most)) };
        let gemm = Self {
            simd: cx.simd,
            cancellation: &cx.cancellation,
            left,
            right,
            batch,
            epilogue,
            stride,
            weights: right.data.words(),
            residual: epilogue.residual.map(|residual| residual.words()),
            out: Shared::new(out),
            passes: passes(left.runs, per_pass, right.method.left_words()),
        };
        cx.announce(|| gemm.describe(count));

        let Division { down, across, is_by_rows, width, work } = division;
        let (tiles, panels) = (rows.div_ceil(ROWS), columns.div_ceil(width));
        let share = |index: usize, parts: usize, units: usize, unit: usize, end: usize| {
            index * units / parts * unit..((index + 1) * units / parts * unit).min(end)
        };
        let task = move |task: usize| {
            let (item, block) = (task / (down * across), task % (down * across));
            let (row, column) = if is_by_rows {
                (block / across, block % across)
            } else {
                (block % down, block / down)
            };
            let (rows, columns) = (
                share(row, down, tiles, ROWS, rows),
                share(column, across, panels, width, columns),
            );
            // SAFETY: the blocks are disjoint, and together they are `out`, as checked above.
            unsafe { gemm.block(item, rows, columns) }
        };
        if rows > ROWS {
            return cx.for_each(count * down * across, work, &task);
        }
        // A recurrent step reads the same weights as the last, whose end is what is still cached.
        let order: Order = cx.alternate();
        cx.for_each_tuned(&right.tuner, order, count * down * across, work, &task)
    }

    /// Describes the work for [`Context::announce`].
    fn describe(&self, count: usize) -> (Loop, f64, f64) {
        let (depth, columns, lanes) =
            (self.right.multiply_adds(), self.right.column_words(), self.simd.lanes());
        // Starting a run and finishing a result each take as long as some more depth would.
        let runs = self.left.runs.len();
        let (kind, padded) = match self.right.packing {
            Packing::Columns => (Loop::Dots, columns * (depth + 2 * lanes * (runs + 1))),
            Packing::Panels { width } => (
                if width == lanes { Loop::NarrowGemm } else { Loop::Gemm },
                columns.next_multiple_of(lanes) * (depth + 2 * runs + PER_WORK),
            ),
        };
        let rows = 2.0 * (count * row_count(self.left.grid)) as f64;
        (kind, rows * padded as f64, rows * (self.right.columns * self.right.depth) as f64)
    }

    /// # Safety
    /// This block of the output must be valid, and no other thread may touch it.
    unsafe fn block(&self, item: usize, rows: Range<usize>, columns: Range<usize>) {
        let (method, height) = (self.right.method, row_count(self.left.grid));
        let (offset, matrix, first) = match self.batch {
            Batch::Stacked(pairs) => (pairs[item].0, pairs[item].1, item * height * self.stride),
            Batch::Groups { step } => (item * step, item, item * self.right.column_words()),
        };
        let left = &self.left.words[offset * if method == Method::F64 { 2 } else { 1 }..];
        let mut starts = SmallVec::<[usize; BLOCK_ROWS]>::new();
        starts.resize(rows.len(), 0);
        row_starts(self.left.grid, rows.clone(), &mut starts);

        let encoder = Encoder { simd: self.simd, method, depth: self.right.depth };
        let multiply = |left: &[f32], starts: &[usize]| {
            let mut scales = SmallVec::<[RowScale; BLOCK_ROWS]>::new();
            match self.left.form {
                _ if !method.is_integer() => {}
                Form::ScaledImages(all) => {
                    scales.extend(rows.clone().map(|row| all[row / (height / all.len())]))
                }
                _ => scales.extend(starts.iter().map(|&start| encoder.scale_of(&left[start..]))),
            }
            let first = first + rows.start * self.stride;
            // SAFETY: the caller's promise.
            unsafe { self.multiply((left, starts, &scales), matrix, first, columns.clone()) }
        };
        let Form::Raw(coarse) = self.left.form else { return multiply(left, &starts) };
        ENCODED.with_borrow_mut(|encoded| {
            let stride = encoder.stride();
            if encoded.len() < rows.len() * stride {
                encoded.resize(rows.len() * stride, 0.0);
            }
            encoder.rows(left, &starts, encoded, &mut |row| {
                if columns.start == 0 {
                    coarse.lock().push(rows.start + row);
                }
            });
            starts.iter_mut().enumerate().for_each(|(row, start)| *start = row * stride);
            multiply(encoded, &starts)
        })
    }

    /// # Safety
    /// As for [`Self::block`], whose first row begins at `first` in the output.
    unsafe fn multiply(
        &self,
        (left, starts, scales): (&[f32], &[usize], &[RowScale]),
        matrix: usize,
        first: usize,
        columns: Range<usize>,
    ) {
        let (Self { out, right: Packed { method, .. }, .. }, rows) = (self, starts.len());
        let per_matrix = self.weights.len() / self.right.count;
        let (right, depth) =
            (&self.weights[matrix * per_matrix..][..per_matrix], self.right.steps());
        let (progress, mut remaining) = (self.cancellation.progress(), self.epilogue);

        if let Packing::Panels { width } = self.right.packing {
            let ends = self.left.runs.iter().map(|run| run.offset + run.len * method.left_words());
            let last = starts.iter().max().zip(ends.max());
            assert!(last.is_some_and(|(start, reach)| start + reach <= left.len()));
            if let [start] = starts[..] {
                // The row may be in another core's cache, and nothing else would hide the wait.
                left[start..].iter().take(depth.min(512)).step_by(16).for_each(|at| prefetch(at));
            }
            // The span depends on all the rows and not on the block's, so that no sum depends on
            // how threads divide the rows.
            let span = width * Strip::span(row_count(self.left.grid), width, self.simd.lanes());
            let mut done = 0;
            for runs in &self.passes {
                let len: usize = runs.iter().map(|run| run.len).sum();
                if progress.advance(rows * columns.len() * len / PER_WORK).is_err() {
                    return;
                }
                let finish = if done + len == depth { self.epilogue } else { Epilogue::default() };
                let mut column = columns.start;
                while column < columns.end {
                    let rest = columns.end - column;
                    let (at, used) =
                        (first + column, if rest < span { rest.min(width) } else { span });
                    let spanned = used.next_multiple_of(width);
                    let next = match (column + width < columns.end, done + len < depth) {
                        (true, _) => (column + width) * depth + done * width,
                        (false, true) => columns.start * depth + (done + len) * width,
                        (false, false) => (column + width) * depth,
                    };
                    let panel = &right[column * depth + done * width..];
                    let strip = Strip {
                        method: *method,
                        scales: self.right.scales(scales, column..column + spanned),
                        left: left.as_ptr(),
                        rows: starts,
                        runs,
                        panel: panel[..(spanned - width) * depth + len * width].as_ptr(),
                        width,
                        per_panel: width * depth,
                        out: out.at(at),
                        stride: self.stride,
                        columns: used,
                        resume: done > 0,
                        terms: finish.terms.range(at % self.stride, used),
                        residual: finish.residual.and(self.residual).map(|residual| {
                            residual[at..][..(rows - 1) * self.stride + used].as_ptr()
                        }),
                        clamp: finish.clamp(),
                        ahead: within(right, next, if rows > ROWS { len * width } else { 0 }),
                    };
                    // SAFETY: the slicing and the assertion above bound every read, and the caller
                    // the writes.
                    unsafe { strip.compute(self.simd) };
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
            let (runs, stride) = (self.left.runs, self.stride);
            for (starts, top) in starts.chunks(4 * ROWS).zip((0..).step_by(4 * ROWS)) {
                if progress.advance(ROWS * columns.len() * (depth + PER_WORK * runs.len())).is_err()
                {
                    return;
                }
                let right = (right, depth, columns.clone());
                dot_products(self.simd, (left, starts, runs), right, |row, column, value| {
                    // SAFETY: `dot_products` keeps to the rows and columns that it is given.
                    unsafe { *out.at(first + (top + row) * stride + column) = value }
                });
            }
        }

        // Whole rows are consecutive, and so are finished in one call.
        let (count, len) = if columns.len() == self.stride {
            (1, rows * self.stride)
        } else {
            (rows, columns.len())
        };
        for at in (first + columns.start..).step_by(self.stride).take(count) {
            // SAFETY: these elements are in the caller's block.
            remaining
                .apply(self.simd, at, unsafe { std::slice::from_raw_parts_mut(out.at(at), len) });
        }
    }
}

type ElementRuns = SmallVec<[ElementRun; 4]>;

/// Divides the runs into passes of `depth` steps each. A step takes so many words.
fn passes(runs: &[ElementRun], depth: usize, words: usize) -> SmallVec<[ElementRuns; 2]> {
    let (mut passes, mut room) = (SmallVec::<[ElementRuns; 2]>::new(), 0);
    for &ElementRun { mut offset, mut len } in runs {
        while len > 0 {
            if room == 0 {
                passes.push(ElementRuns::new());
                room = depth;
            }
            let (taken, last) = (len.min(room), passes.len() - 1);
            passes[last].push(ElementRun { offset, len: taken });
            (offset, len, room) = (offset + taken * words, len - taken, room - taken);
        }
    }
    passes
}
