//! Products with weights of 16 or 8 bits, whose left operand is converted as it is used.

use bytemuck::{cast_slice, cast_slice_mut};
use parking_lot::Mutex;
use smallvec::SmallVec;

use super::blocks::{Division, Form, Gemm, Left};
use super::encode::{Encoder, Spread};
use super::rows::{Batch, Grid, Rows, merged, row_count, row_start, row_starts};
use super::tile::RowScale;
use super::{ElementRun, Epilogue, Packed};
use crate::error::Result;
use crate::kernels::base::Context;
use crate::tensor::{DType, Tensor};

/// How many elements of an image are measured or converted at a time.
const PIECE: usize = 4096;
/// How many rows are encoded in one call, and how many coarse ones are multiplied together.
const GROUP: usize = 120;

/// The right operand is one matrix. A left row of several runs must be of whole words.
pub fn multiply(
    cx: &Context,
    left: &Rows,
    right: &Packed,
    out: &mut [f32],
    epilogue: Epilogue,
) -> Result<()> {
    let encoder = Encoder { simd: cx.simd, method: right.method, depth: right.depth };
    let product = Product { cx, left, right, encoder, epilogue };
    match left.runs {
        [ElementRun { offset: 0, .. }] => product.by_rows(merged(left.grid), out),
        _ => product.by_images(out),
    }
}

struct Product<'a, 'run> {
    cx: &'a Context<'run>,
    left: &'a Rows<'a>,
    right: &'a Packed,
    encoder: Encoder,
    epilogue: Epilogue<'a>,
}

impl Product<'_, '_> {
    fn run(&self, left: Left, out: &mut [f32], epilogue: Epilogue) -> Result<()> {
        let division = Division::of(self.cx, 1, row_count(left.grid), self.right);
        Gemm::run(self.cx, (left, self.right, Batch::SINGLE), division, out, epilogue)
    }

    fn run_encoded(&self, encoded: Tensor, out: &mut [f32], epilogue: Epilogue) -> Result<()> {
        let grid = [(1, 0), (1, 0), (encoded.shape()[0], self.encoder.stride())];
        let runs = &[ElementRun { offset: 0, len: self.right.steps() }];
        self.run(Left { words: encoded.words(), grid, runs, form: Form::Encoded }, out, epilogue)?;
        self.cx.release(encoded);
        Ok(())
    }

    /// Each row is encoded by itself, so its result does not depend on the others.
    fn by_rows(&self, grid: Grid, out: &mut [f32]) -> Result<()> {
        let (&Self { cx, encoder, right, epilogue, .. }, data) = (self, self.left.data);
        let (rows, stride, coarse) = (row_count(grid), encoder.stride(), Mutex::new(Vec::new()));
        let division = Division::of(cx, 1, rows, right);
        if data.dtype() == DType::F32
            && (encoder.is_needless() || division.suits_raw_rows(rows, encoder))
        {
            let form = if encoder.is_needless() { Form::Plain } else { Form::Raw(&coarse) };
            let runs = &[ElementRun { offset: 0, len: right.steps() }];
            let left = Left { words: data.words(), grid, runs, form };
            Gemm::run(cx, (left, right, Batch::SINGLE), division, out, epilogue)?;
        } else {
            let mut encoded = cx.allocate(DType::F32, &[rows, stride])?;
            cx.fill(encoded.words_mut::<f32>(), stride, 3, &|start, to| {
                for (to, first) in
                    to.chunks_mut(GROUP * stride).zip((start / stride..).step_by(GROUP))
                {
                    let starts = &mut [0; GROUP][..to.len() / stride];
                    row_starts(grid, first..first + starts.len(), starts);
                    if data.dtype() == DType::F32 {
                        encoder.rows(data.words(), starts, to, &mut |row| {
                            coarse.lock().push(first + row)
                        });
                        continue;
                    }
                    for (to, &start) in to.chunks_mut(stride).zip(&*starts) {
                        encoder.integers(&data.words()[start..][..encoder.depth], to);
                    }
                }
            })?;
            if coarse.lock().len() < rows {
                self.run_encoded(encoded, out, epilogue)?;
            }
        }
        coarse.into_inner().chunks(GROUP).try_for_each(|rows| self.refine(grid, rows, out))
    }

    /// Computes coarse rows again, each as a quantized row plus its quantized remainder.
    fn refine(&self, grid: Grid, rows: &[usize], out: &mut [f32]) -> Result<()> {
        let (&Self { cx, encoder, epilogue, .. }, from) = (self, self.left.data.words::<f32>());
        let (stride, columns) = (encoder.stride(), self.right.columns);
        let mut encoded = cx.allocate(DType::F32, &[2 * rows.len(), stride])?;
        cx.fill(encoded.words_mut::<f32>(), 2 * stride, 6, &|start, to| {
            for (to, &row) in to.chunks_mut(2 * stride).zip(&rows[start / (2 * stride)..]) {
                let mut values = from[row_start(grid, row)..][..encoder.depth].to_vec();
                let (first, second) = to.split_at_mut(stride);
                encoder.row(&values, first);
                encoder.leave_remainder(&mut values, encoder.scale_of(first));
                encoder.row(&values, second);
            }
        })?;
        let mut sums = cx.allocate(DType::F32, &[2 * rows.len(), columns])?;
        self.run_encoded(encoded, sums.words_mut(), Epilogue::default())?;
        for (row, sums) in rows.iter().zip(sums.words::<f32>().chunks(2 * columns)) {
            let (results, (first, second)) =
                (&mut out[row * columns..][..columns], sums.split_at(columns));
            results.iter_mut().zip(first.iter().zip(second)).for_each(|(sum, (a, b))| *sum = a + b);
            epilogue.apply(cx.simd, row * columns, results);
        }
        cx.release(sums);
        Ok(())
    }

    /// Windows overlap, so each image is converted whole, and with one scale.
    fn by_images(&self, out: &mut [f32]) -> Result<()> {
        let (&Self { cx, encoder, left, .. }, method) = (self, self.right.method);
        let in_words = |elements: usize| {
            assert!(elements.is_multiple_of(method.rows_per_word()));
            encoder.words_for(elements)
        };
        let grid = left.grid.map(|(size, stride)| (size, in_words(stride)));
        let in_steps = |run: &ElementRun| ElementRun {
            offset: in_words(run.offset),
            len: in_words(run.len) / method.left_words(),
        };
        let runs = &SmallVec::<[ElementRun; 9]>::from_iter(left.runs.iter().map(in_steps));
        let from = left.data.words::<f32>();
        if encoder.is_needless() {
            return self.run(
                Left { words: from, grid, runs, form: Form::Plain },
                out,
                self.epilogue,
            );
        }
        let images = if method.is_integer() { left.grid[0].0 } else { 1 };
        let mut encoded = cx.allocate(DType::F32, &[in_words(from.len())])?;
        let (mut scales, per_image) = (Vec::new(), encoded.len() / images);
        let pairs =
            from.chunks(from.len() / images).zip(encoded.words_mut::<f32>().chunks_mut(per_image));
        for (from, to) in pairs {
            let scale =
                if method.is_integer() { self.scale_of(from)? } else { RowScale::default() };
            let (unit, elements) = (in_words(PIECE), |words| words * PIECE / in_words(PIECE));
            cx.fill(to, unit, 2, &|start, to| {
                encoder.values(&from[elements(start)..][..elements(to.len())], scale, to)
            })?;
            scales.push(scale);
        }
        let left = Left { words: encoded.words(), grid, runs, form: Form::ScaledImages(&scales) };
        self.run(left, out, self.epilogue)?;
        cx.release(encoded);
        Ok(())
    }

    fn scale_of(&self, image: &[f32]) -> Result<RowScale> {
        let (simd, mut figures) = (self.cx.simd, vec![0f32; 3 * image.len().div_ceil(PIECE)]);
        self.cx.fill(&mut figures, 3, PIECE / 6, &|start, figures| {
            let pieces = image[start / 3 * PIECE..].chunks(PIECE);
            let spreads = cast_slice_mut::<_, Spread>(figures).iter_mut().zip(pieces);
            spreads.for_each(|(spread, piece)| *spread = Spread::of(simd, piece));
        })?;
        let spreads = cast_slice::<_, Spread>(&figures).iter().copied();
        Ok(spreads.fold(Spread::default(), Spread::merge).scale(self.right.method))
    }
}
