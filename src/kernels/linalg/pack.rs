//! The right operand of a matrix multiplication, laid out in the order that the tiles read it.

use std::ops::Range;

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use super::tile::{RowScale, Scales};
use crate::error::{Result, ensure};
use crate::kernels::array::strided;
use crate::kernels::base::{Context, Tuner};
use crate::kernels::simd::{Method, Simd};
use crate::tensor::{DType, Tensor};

/// `count` matrices of `depth` rows and `columns` columns, somewhere in a tensor.
#[derive(Clone, Copy)]
pub struct Matrices {
    pub count: usize,
    pub depth: usize,
    pub columns: usize,
    /// The distances from one matrix, row and column to the next. One of the last two is 1.
    pub strides: [usize; 3],
}

impl Matrices {
    /// Whole matrices one after another, each stored by rows or, if `transposed`, by columns.
    pub fn stacked(count: usize, depth: usize, columns: usize, transposed: bool) -> Self {
        let strides =
            if transposed { [depth * columns, 1, depth] } else { [depth * columns, columns, 1] };
        Self { count, depth, columns, strides }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Packing {
    /// `[matrix][panel][step][width]` in words, with zeros after the last column and row.
    Panels { width: usize },
    /// `[matrix][column][depth]`, for dot products: with too few columns to fill a vector, and
    /// for wide integers.
    Columns,
}

type CombinePanels<'a> = dyn Fn(usize, &[&[f32]], &mut [f32]) + Sync + 'a;

pub struct Packed {
    /// Panels are typed as `f32`, whatever their words hold.
    pub data: Tensor,
    /// For an integer method, a row with the sum of each column, and perhaps one with its scale.
    pub column_figures: Tensor,
    /// The dtype of the left operand.
    pub(super) dtype: DType,
    pub(super) method: Method,
    pub(super) packing: Packing,
    pub(super) count: usize,
    pub(super) depth: usize,
    pub(super) columns: usize,
    pub(super) tuner: Tuner,
}

impl Packed {
    /// `run` is how many elements along the depth are consecutive in the left operand.
    ///
    /// A source of 16-bit floats is for a left operand of `f32`. That and a source of `i8` must be
    /// one matrix that is not empty.
    pub fn new(cx: &Context, source: &Tensor, matrices: Matrices, run: usize) -> Result<Self> {
        let (lanes, Matrices { depth, columns, .. }) = (cx.simd.lanes(), matrices);
        let method =
            Method::available(cx.simd, source.dtype()).next().filter(|method| match method {
                Method::F32 => 2 * columns > lanes || run < lanes * columns.min(2),
                Method::F64 => depth > 0 && columns > 2,
                _ => true,
            });
        let Some(method) = method else {
            return Self::with_packing(cx, source, matrices, Method::F32, Packing::Columns);
        };
        let mut vectors = cx.simd.tile_vectors();
        if method.has_narrow_tiles(lanes) {
            vectors = vectors.min(columns.div_ceil(lanes).next_power_of_two());
        }
        Self::with_packing(cx, source, matrices, method, Packing::Panels { width: vectors * lanes })
    }

    pub(super) fn with_packing(
        cx: &Context,
        source: &Tensor,
        matrices: Matrices,
        method: Method,
        packing: Packing,
    ) -> Result<Self> {
        let Matrices { count, depth, columns, strides: [per_matrix, per_row, per_column] } =
            matrices;
        let is_half = matches!(source.dtype(), DType::F16 | DType::BF16);
        let dtype = if is_half { DType::F32 } else { source.dtype() };
        let (data, column_figures, tuner) = Default::default();
        let packed =
            Self { data, column_figures, dtype, method, packing, count, depth, columns, tuner };
        let Packing::Panels { width } = packing else {
            let strides = [per_matrix, per_column, per_row].map(|stride| stride as isize);
            let data = strided(cx, source, 0, &[count, columns, depth], &strides)?;
            return Ok(Self { data, ..packed });
        };
        let (simd, panels, steps) =
            (cx.simd, packed.column_words().div_ceil(width), packed.steps());
        let per_panel = if method == Method::F64 { width / 2 } else { width };
        let mut data = cx.allocate(DType::F32, &[count, panels, steps, width])?;
        let work = 2 * method.rows_per_word();
        cx.fill(data.words_mut::<u32>(), steps * width, work, &|start, out| {
            for (panel, index) in out.chunks_mut(steps * width).zip(start / (steps * width)..) {
                let first = index % panels * per_panel;
                let (at, used) = (
                    index / panels * per_matrix + first * per_column,
                    per_panel.min(columns - first),
                );
                let part = Part { at, strides: [per_row, per_column], size: [depth, used] };
                match method {
                    Method::F32 => part.copy(simd, source.words(), panel, width),
                    Method::F64 => {
                        // A panel is aligned only as words are.
                        let from = cast_slice::<f64, [u32; 2]>(source.words());
                        part.scatter(from, panel, |row| row * per_panel, |column| column)
                    }
                    _ => {
                        let (rows, columns) = packed.places(simd.lanes());
                        match method.is_integer() {
                            true => part.scatter::<i8>(source.words(), panel, rows, columns),
                            false => part.scatter::<u16>(source.words(), panel, rows, columns),
                        }
                    }
                }
            }
        })?;
        let packed = Self { data, ..packed };
        if method.is_integer() { packed.with_totals(cx, width) } else { Ok(packed) }
    }

    /// What a row and a column of a narrow matrix each add to an element's place in its panel.
    fn places(&self, lanes: usize) -> (impl Fn(usize) -> usize, impl Fn(usize) -> usize) {
        let (method, per_word, width) = (self.method, self.method.rows_per_word(), self.width());
        let of_row = move |row: usize| {
            let within = match method {
                Method::WidenedF16 => row % 2 * lanes,
                Method::WidenedI8 => [0, 2, 1, 3][row % 4],
                _ => row % per_word,
            };
            row / per_word * per_word * width + within
        };
        // The number of lanes is a power of two.
        let kept = if method == Method::WidenedF16 { lanes - 1 } else { 0 };
        (of_row, move |column: usize| (column & !kept) * per_word + (column & kept))
    }

    fn with_totals(self, cx: &Context, width: usize) -> Result<Self> {
        let (words, steps) = (self.data.words::<i32>(), self.steps());
        let mut totals = cx.allocate(DType::I32, &[1, words.len() / steps])?;
        cx.fill(totals.words_mut::<i32>(), width, steps, &|start, totals| {
            totals.fill(0);
            let panels = words[start * steps..].chunks(steps * width);
            for (totals, panel) in totals.chunks_mut(width).zip(panels) {
                for row in panel.chunks(width) {
                    for (total, &word) in totals.iter_mut().zip(row) {
                        let bytes = (word << 24 >> 24) + (word << 16 >> 24) + (word << 8 >> 24);
                        *total = total.wrapping_add(bytes + (word >> 24));
                    }
                }
            }
        })?;
        Ok(Self { column_figures: totals, ..self })
    }

    /// Makes a matrix of `i8` stand for its columns times these scales. The left operand is then of
    /// `f32`, and is quantized as it is used.
    pub fn with_scales(self, cx: &Context, scales: &[f32]) -> Result<Self> {
        assert!(self.method.is_integer() && scales.len() == self.columns);
        let totals = self.column_figures.words::<i32>();
        let scales = cast_slice::<_, i32>(scales).iter().chain(std::iter::repeat(&0));
        let column_figures =
            cx.collect(&[2, totals.len()], totals.iter().chain(scales).copied())?;
        Ok(Self { column_figures, dtype: DType::F32, ..self })
    }

    /// Packs panels that are `vectors` wide, or columns for dot products if `vectors` is 0.
    #[cfg(test)]
    pub fn with_vectors(cx: &Context, source: &Tensor, matrices: Matrices, vectors: usize) -> Self {
        let width = vectors * cx.simd.lanes();
        let packing = if width > 0 { Packing::Panels { width } } else { Packing::Columns };
        Self::with_packing(cx, source, matrices, Method::F32, packing).unwrap()
    }

    /// Replaces the tensors by the copies that `adopt` gives for them.
    pub fn share(&mut self, adopt: &mut dyn FnMut(Tensor) -> Result<Tensor>) -> Result<()> {
        for tensor in [&mut self.data, &mut self.column_figures] {
            *tensor = adopt(std::mem::take(tensor))?;
        }
        Ok(())
    }

    /// The dtype of a product with this left operand.
    pub fn result_dtype(&self, left: &Tensor) -> Result<DType> {
        ensure!(left.dtype() == self.dtype, "dtypes {} and {} differ", left.dtype(), self.dtype);
        Ok(if self.dtype == DType::I8 { DType::I32 } else { self.dtype })
    }

    /// Whether the elements are `f32`, as the methods below need.
    pub fn is_f32(&self) -> bool {
        (self.method, self.dtype) == (Method::F32, DType::F32)
    }

    /// The rows of a panel.
    pub(super) fn steps(&self) -> usize {
        self.method.steps(self.depth)
    }

    /// The multiply-adds of words that each word of a result takes.
    pub(super) fn multiply_adds(&self) -> usize {
        self.steps() * if self.method == Method::F64 { 1 } else { self.method.left_words() }
    }

    pub(super) fn column_words(&self) -> usize {
        self.columns * if self.method == Method::F64 { 2 } else { 1 }
    }

    /// What an integer method needs to finish these rows, in these columns of whole panels.
    #[inline]
    pub(super) fn scales<'a>(
        &self,
        rows: &'a [RowScale],
        columns: Range<usize>,
    ) -> Option<Scales<'a>> {
        self.method.is_integer().then(|| {
            let figures = &self.column_figures;
            let (totals, scales) = figures.words::<i32>().split_at(figures.shape()[1]);
            let scales = (!scales.is_empty()).then(|| scales[columns.clone()].as_ptr().cast());
            Scales { rows, totals: totals[columns].as_ptr(), columns: scales }
        })
    }

    pub fn panel_width(&self) -> Option<usize> {
        if let Packing::Panels { width } = self.packing { Some(width) } else { None }
    }

    /// The columns that lie side by side in each of [`Self::panels`].
    pub fn width(&self) -> usize {
        self.panel_width().unwrap_or(1)
    }

    /// Returns the `f32` elements as row-major matrices of the whole depth.
    pub fn panels(&self) -> impl Iterator<Item = &[f32]> {
        self.data.words().chunks(self.depth * self.width())
    }

    /// Returns the number of columns, if there is exactly one matrix.
    pub fn columns_of_one(&self) -> Option<usize> {
        (self.count == 1).then_some(self.columns)
    }

    /// Cuts the depth of one `f32` matrix into `parts`, and makes `count` matrices of that depth.
    /// `combine` gets a new matrix's index, one panel of each part, and the same panel of the new
    /// matrix to fill.
    pub fn combine_rows(
        &self,
        cx: &Context,
        parts: usize,
        count: usize,
        combine: &CombinePanels,
    ) -> Result<Self> {
        let (depth, from) = (self.depth / parts, self.data.words::<f32>());
        let (len, per_matrix) = (depth * self.width(), from.len() / parts);
        let mut data = cx.allocate(DType::F32, &[count, per_matrix])?;
        cx.fill(data.words_mut(), len, 2, &|start, out| {
            for (out, at) in out.chunks_mut(len).zip((start..).step_by(len)) {
                let panels = from[at % per_matrix * parts..].chunks(len).take(parts);
                combine(at / per_matrix, &Vec::from_iter(panels), out);
            }
        })?;
        let (column_figures, tuner) = Default::default();
        Ok(Self { data, column_figures, count, depth, tuner, ..*self })
    }

    /// Returns the first matrix as `f32`, in row-major order.
    pub fn unpack(&self, cx: &Context) -> Result<Tensor> {
        let (data, depth, width) = (self.data.words::<f32>(), self.depth, self.width());
        let (of_row, of_column) = self.places(cx.simd.lanes());
        let scales = self.column_figures.words::<f32>().chunks(data.len() / self.steps()).nth(1);
        let at = |row: usize, column: usize| {
            let panel = &data[column / width * self.steps() * width..];
            let place = of_row(row) + of_column(column % width);
            match self.method {
                Method::F32 => panel[place],
                Method::WidenedF16 => cast_slice::<_, half::f16>(panel)[place].to_f32(),
                Method::WidenedBf16 | Method::Bf16 => {
                    cast_slice::<_, half::bf16>(panel)[place].to_f32()
                }
                _ => {
                    f32::from(cast_slice::<_, i8>(panel)[place])
                        * scales.map_or(1.0, |it| it[column])
                }
            }
        };
        let at = &at;
        cx.collect(
            &[depth, self.columns],
            (0..depth).flat_map(|row| (0..self.columns).map(move |column| at(row, column))),
        )
    }
}

/// The part of a matrix that becomes one panel.
#[derive(Clone, Copy)]
pub(super) struct Part {
    pub at: usize,
    /// The distances from one row and one column to the next, of which one is 1.
    pub strides: [usize; 2],
    pub size: [usize; 2],
}

impl Part {
    pub fn copy(self, simd: Simd, from: &[u32], panel: &mut [u32], width: usize) {
        let Self { at, strides: [per_row, per_column], size: [_, used] } = self;
        if per_column == 1 {
            for (row, to) in panel.chunks_exact_mut(width).enumerate() {
                to[..used].copy_from_slice(&from[at + row * per_row..][..used]);
                to[used..].fill(0);
            }
        } else {
            if used < width {
                panel.fill(0);
            }
            simd.transpose(&from[at..], per_column, panel, width, self.size);
        }
    }

    fn scatter<T: Pod>(
        self,
        from: &[T],
        panel: &mut [u32],
        of_row: impl Fn(usize) -> usize,
        of_column: impl Fn(usize) -> usize,
    ) {
        let Self { at, strides: [per_row, per_column], size: [rows, columns] } = self;
        panel.fill(0);
        for row in 0..rows {
            let (from, to) =
                (&from[at + row * per_row..], &mut cast_slice_mut(panel)[of_row(row)..]);
            (0..columns).for_each(|column| to[of_column(column)] = from[column * per_column]);
        }
    }
}
