//! Batches of small `f32` products, whose operands are read through any order of their axes.
//!
//! A thread packs one right matrix at a time and uses it at once, so nothing is transposed or packed
//! whole.
#![allow(unsafe_code)]

use smallvec::SmallVec;

use super::dots::{WeightedRows, dot_products};
use super::pack::Part;
use super::{ElementRun, Strip};
use crate::error::Result;
use crate::kernels::base::{Context, Loop, Shared, broadcast_shape, strides_of};
use crate::kernels::simd::Simd;
use crate::tensor::{DType, Shape, Tensor, element_count};

/// The most rows that [`Right::multiply`] takes at once.
pub const BLOCK_ROWS: usize = 24;
/// With so few left rows, packing would take longer than the product.
const FEW_ROWS: usize = 2;
/// A larger matrix is better shared among threads.
const MAX_ELEMENTS: usize = 1 << 16;

/// Which axes of a tensor are the batch axes, the rows and the columns of its matrices.
#[derive(Clone)]
pub enum Axes {
    /// The tensor's own order, at any rank.
    Natural { is_transposed: bool },
    /// The tensor's axis for each of those. A batch axis that the tensor lacks is broadcast.
    Picked(SmallVec<[Option<usize>; 6]>),
}

impl Axes {
    /// The same axes in a tensor, given those in its transpose by `permutation`.
    pub fn before_transpose(&self, permutation: &[usize]) -> Option<Self> {
        let picked = self.picked(permutation.len())?.into_iter();
        Some(Self::Picked(picked.map(|axis| axis.map(|axis| permutation[axis])).collect()))
    }

    fn picked(&self, rank: usize) -> Option<SmallVec<[Option<usize>; 6]>> {
        match self {
            Self::Picked(axes) => (axes.iter().flatten().count() == rank).then(|| axes.clone()),
            &Self::Natural { is_transposed } => (rank >= 2).then(|| {
                let mut axes = SmallVec::from_iter((0..rank).map(Some));
                axes.swap(rank - 1, rank - 1 - usize::from(is_transposed));
                axes
            }),
        }
    }
}

/// The sizes and strides of a batch of matrices. An axis of size 1 has a stride of 0.
pub struct Layout {
    batch: SmallVec<[(usize, usize); 4]>,
    pub size: [usize; 2],
    pub strides: [usize; 2],
}

impl Layout {
    /// Returns `None` if the tensor is empty or has another rank.
    pub fn of(shape: &[usize], axes: &Axes) -> Option<Self> {
        let strides = strides_of(shape);
        let axis = |axis: Option<usize>| {
            axis.filter(|&axis| shape[axis] > 1)
                .map_or((1, 0), |at| (shape[at], strides[at] as usize))
        };
        let mut batch =
            SmallVec::<[_; 4]>::from_iter(axes.picked(shape.len())?.into_iter().map(axis));
        let (columns, rows) = (batch.pop()?, batch.pop()?);
        let (size, strides) = ([rows.0, columns.0], [rows.1, columns.1]);
        (!shape.contains(&0)).then_some(Self { batch, size, strides })
    }

    /// The layout of an operand that is broadcast against matrices, and may have any rank.
    pub fn of_broadcast(shape: &[usize]) -> Option<Self> {
        let padded = Shape::from_iter((shape.len()..2).map(|_| 1).chain(shape.iter().copied()));
        Self::of(&padded, &Axes::Natural { is_transposed: false })
    }

    pub fn batch_shape(&self) -> Shape {
        self.batch.iter().map(|axis| axis.0).collect()
    }

    /// Whether the batch axes broadcast to `batch`.
    pub fn fits(&self, batch: &[usize]) -> bool {
        let mut sizes = self.batch.iter().rev().zip(batch.iter().rev());
        self.batch.len() <= batch.len() && sizes.all(|(&(own, _), &size)| own == 1 || own == size)
    }

    /// Where the matrix begins that has this flat index in `batch`.
    pub fn start(&self, batch: &[usize], mut index: usize) -> usize {
        let mut start = 0;
        for (&(_, stride), &size) in self.batch.iter().rev().zip(batch.iter().rev()) {
            (start, index) = (start + index % size * stride, index / size);
        }
        start
    }

    pub fn has_consecutive_rows(&self) -> bool {
        self.strides[1] <= 1
    }

    pub fn has_consecutive_rows_or_columns(&self) -> bool {
        self.strides[0] <= 1 || self.strides[1] <= 1
    }
}

/// One product of a graph, with the transposes around it.
#[derive(Clone)]
pub struct BatchedProduct {
    pub left: Axes,
    pub right: Axes,
    pub result: Axes,
    /// Whether an axis of size 1 meets one of any size. That is an error in an `Einsum`.
    pub broadcasts: bool,
}

/// A [`BatchedProduct`] for some shapes.
pub struct Shapes {
    pub batch: Shape,
    pub left: Layout,
    pub right: Layout,
}

impl BatchedProduct {
    /// Returns `None` unless the shapes agree, and the tiles can read the operands.
    pub(super) fn shapes(&self, left: &[usize], right: &[usize]) -> Option<Shapes> {
        let (left, right) = (Layout::of(left, &self.left)?, Layout::of(right, &self.right)?);
        let batch = broadcast_shape(&left.batch_shape(), &right.batch_shape()).ok()?;
        let is_whole = |layout: &Layout, axes: &Axes| match axes {
            Axes::Picked(axes) => (0..layout.batch.len())
                .all(|at| axes[at].is_none() || layout.batch[at].0 == batch[at]),
            Axes::Natural { .. } => true,
        };
        let fits = left.size[1] == right.size[0]
            && (self.broadcasts || (is_whole(&left, &self.left) && is_whole(&right, &self.right)))
            && left.has_consecutive_rows()
            && right.has_consecutive_rows_or_columns();
        fits.then_some(Shapes { batch, left, right })
    }

    /// The shape and the layout of the result.
    pub(super) fn result(&self, Shapes { batch, left, right }: &Shapes) -> Option<(Shape, Layout)> {
        let sizes = batch.iter().copied().chain([left.size[0], right.size[1]]);
        let mut shape = Shape::from_elem(0, batch.len() + 2);
        for (axis, size) in self.result.picked(shape.len())?.into_iter().zip(sizes) {
            shape[axis?] = size;
        }
        element_count(&shape).ok()?;
        let layout = Layout::of(&shape, &self.result).filter(Layout::has_consecutive_rows)?;
        Some((shape, layout))
    }

    /// Returns `None` for operands that the general kernel should have, or refuse.
    pub fn apply(&self, cx: &Context, a: &Tensor, b: &Tensor) -> Option<Result<Tensor>> {
        let (a_values, b_values) = (a.as_slice::<f32>().ok()?, b.as_slice::<f32>().ok()?);
        let shapes = self.shapes(a.shape(), b.shape())?;
        let (shape, result) = self.result(&shapes)?;
        let Shapes { batch, left, right } = &shapes;
        let (count, [rows, depth], columns) = (batch.iter().product(), left.size, right.size[1]);
        let is_small = rows <= FEW_ROWS || rows.max(columns) * depth.max(columns) <= MAX_ELEMENTS;
        if b.len() == depth * columns || !is_small {
            return None;
        }
        let run = || {
            let (simd, mut out) = (cx.simd, cx.allocate(DType::F32, &shape)?);
            let operations = (count * rows * columns * depth) as f64;
            let padded = (rows + 4) * columns.next_multiple_of(simd.lanes()) * (depth + 16);
            let (work, results) = (padded.saturating_mul(count) / 16, Shared::new(out.words_mut()));
            let chunks = cx.chunks_for(work).min(count);
            cx.with_scratch(chunks, Right::room(simd, right, rows), |scratch| {
                cx.announce(|| (Loop::Gemm, 32.0 * work as f64, 2.0 * operations));
                let cancellation = &cx.cancellation;
                cx.for_each(chunks, work, &|chunk| {
                    let (mut scratch, progress) = (scratch.take(), cancellation.progress());
                    for item in chunk * count / chunks..(chunk + 1) * count / chunks {
                        if progress.advance(padded / 16).is_err() {
                            return;
                        }
                        let matrix = &b_values[right.start(batch, item)..];
                        let matrix = Right::new(simd, matrix, right, rows, &mut scratch);
                        let (from, to) = (left.start(batch, item), result.start(batch, item));
                        for top in (0..rows).step_by(BLOCK_ROWS) {
                            let block =
                                (&a_values[from + top * left.strides[0]..], left.strides[0]);
                            let out = (results.at(to + top * result.strides[0]), result.strides[0]);
                            // SAFETY: these rows of this item are in the result, and are this thread's.
                            unsafe { matrix.multiply(block, BLOCK_ROWS.min(rows - top), out) };
                        }
                    }
                })
            })?;
            Ok(out)
        };
        Some(run())
    }
}

/// One right matrix, ready for products.
pub struct Right<'a> {
    simd: Simd,
    elements: &'a [f32],
    layout: &'a Layout,
    /// The width of the panels that `elements` holds, if it is packed.
    width: Option<usize>,
}

impl<'a> Right<'a> {
    fn width(simd: Simd, layout: &Layout, rows: usize) -> Option<usize> {
        let vectors = layout.size[1].div_ceil(simd.lanes()).next_power_of_two();
        (rows > FEW_ROWS).then(|| vectors.min(simd.tile_vectors()) * simd.lanes())
    }

    /// The floats that [`Self::new`] needs, for a left operand of so many rows in all.
    pub fn room(simd: Simd, layout: &Layout, rows: usize) -> usize {
        let [depth, columns] = layout.size;
        Self::width(simd, layout, rows).map_or(0, |width| depth * columns.next_multiple_of(width))
    }

    pub fn new(
        simd: Simd,
        from: &'a [f32],
        layout: &'a Layout,
        rows: usize,
        room: &'a mut [f32],
    ) -> Self {
        let (width, [depth, columns]) = (Self::width(simd, layout, rows), layout.size);
        let Some(wide) = width else { return Self { simd, elements: from, layout, width } };
        let [per_row, per_column] = layout.strides;
        for (panel, first) in room.chunks_exact_mut(depth * wide).zip((0..columns).step_by(wide)) {
            let (strides, size) =
                ([per_row, per_column.max(1)], [depth, wide.min(columns - first)]);
            let part = Part { at: first * per_column, strides, size };
            part.copy(simd, bytemuck::cast_slice(from), bytemuck::cast_slice_mut(panel), wide);
        }
        Self { simd, elements: room, layout, width }
    }

    /// Multiplies up to [`BLOCK_ROWS`] rows. Each pair has the first row, and the distance to the next.
    ///
    /// # Safety
    /// Those rows of `out` must be valid, and no other thread may touch them.
    pub unsafe fn multiply(
        &self,
        (left, step): (&[f32], usize),
        rows: usize,
        (out, stride): (*mut f32, usize),
    ) {
        let (&Self { simd, elements, .. }, [depth, columns]) = (self, self.layout.size);
        let (left, runs) =
            (&left[..(rows - 1) * step + depth], &[ElementRun { offset: 0, len: depth }]);
        let starts = |step: usize| -> [usize; BLOCK_ROWS] { std::array::from_fn(|row| row * step) };
        if let Some(width) = self.width {
            let starts = &starts(step)[..rows];
            for first in (0..columns).step_by(width) {
                let strip = Strip::plain(
                    (left.as_ptr(), starts, runs),
                    (elements[first * depth..][..width * depth].as_ptr(), width),
                    (out.wrapping_add(first), stride, width.min(columns - first)),
                );
                // SAFETY: the slicing above bounds every read, and the caller the writes.
                unsafe { strip.compute(simd) };
            }
            return;
        }
        let [per_row, per_column] = self.layout.strides;
        for row in 0..rows {
            let weights = &left[row * step..][..depth];
            // SAFETY: the caller's promise.
            let out = unsafe { std::slice::from_raw_parts_mut(out.add(row * stride), columns) };
            if self.layout.has_consecutive_rows() {
                simd.run(WeightedRows { weights, rows: elements, stride: per_row, out });
                continue;
            }
            let starts = starts(per_column);
            for (out, first) in out.chunks_mut(BLOCK_ROWS).zip((0..).step_by(BLOCK_ROWS)) {
                let matrix = (&elements[first * per_column..], &starts[..out.len()], &runs[..]);
                dot_products(simd, matrix, (weights, 0, 0..1), |at, _, sum| out[at] = sum);
            }
        }
    }
}
