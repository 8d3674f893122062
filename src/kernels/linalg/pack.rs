//! The right operand of a matrix multiplication, laid out in the order that the tiles read it.

use crate::error::Result;
use crate::kernels::array::strided;
use crate::kernels::base::Context;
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
    /// `[matrix][panel][depth][width]`, with zeros after the last column.
    Panels { width: usize },
    /// `[matrix][column][depth]`, for dot products: with too few columns to fill a vector, and
    /// for every dtype but `f32`.
    Columns,
}

type CombinePanels<'a> = dyn Fn(usize, &[&[f32]], &mut [f32]) + Sync + 'a;

pub struct Packed {
    pub data: Tensor,
    pub(super) packing: Packing,
    pub(super) count: usize,
    pub(super) depth: usize,
    pub(super) columns: usize,
}

impl Packed {
    /// `run` is how many elements along the depth are consecutive in the left operand.
    pub fn new(cx: &Context, source: &Tensor, matrices: Matrices, run: usize) -> Result<Self> {
        let lanes = cx.simd.lanes();
        let narrow = 2 * matrices.columns <= lanes && run >= lanes * matrices.columns.min(2);
        // Six rows of accumulators take three quarters of the registers.
        let vectors =
            matrices.columns.div_ceil(lanes).next_power_of_two().min(cx.simd.registers() / 8);
        let panels = source.dtype() == DType::F32 && !narrow;
        Self::with_packing(
            cx,
            source,
            matrices,
            if panels { Packing::Panels { width: vectors * lanes } } else { Packing::Columns },
        )
    }

    pub(super) fn with_packing(
        cx: &Context,
        source: &Tensor,
        matrices: Matrices,
        packing: Packing,
    ) -> Result<Self> {
        let Matrices { count, depth, columns, strides: [per_matrix, per_row, per_column] } =
            matrices;
        let Packing::Panels { width } = packing else {
            let strides = [per_matrix, per_column, per_row].map(|stride| stride as isize);
            let data = strided(cx, source, 0, &[count, columns, depth], &strides)?;
            return Ok(Self { data, packing, count, depth, columns });
        };
        let (simd, panels, source) = (cx.simd, columns.div_ceil(width), source.words::<u32>());
        let mut data = cx.allocate(DType::F32, &[count, panels, depth, width])?;
        cx.fill(data.words_mut::<u32>(), depth * width, 2, &|start, out| {
            for (panel, index) in out.chunks_mut(depth * width).zip(start / (depth * width)..) {
                let first = index % panels * width;
                let (from, used) = (
                    &source[index / panels * per_matrix + first * per_column..],
                    width.min(columns - first),
                );
                if used < width {
                    panel.fill(0);
                }
                if per_column == 1 {
                    for (row, to) in panel.chunks_exact_mut(width).enumerate() {
                        to[..used].copy_from_slice(&from[row * per_row..][..used]);
                    }
                } else {
                    simd.transpose(from, per_column, panel, width, [depth, used]);
                }
            }
        })?;
        Ok(Self { data, packing, count, depth, columns })
    }

    /// Packs panels that are `vectors` wide, or columns for dot products if `vectors` is 0.
    #[cfg(test)]
    pub fn with_vectors(cx: &Context, source: &Tensor, matrices: Matrices, vectors: usize) -> Self {
        let width = vectors * cx.simd.lanes();
        let packing = if width > 0 { Packing::Panels { width } } else { Packing::Columns };
        Self::with_packing(cx, source, matrices, packing).unwrap()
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
        Ok(Self { data, count, depth, ..*self })
    }

    /// Returns the first `f32` matrix in row-major order.
    pub fn unpack(&self, cx: &Context) -> Result<Tensor> {
        let (data, depth) = (self.data.words::<f32>(), self.depth);
        let at = move |row: usize, column: usize| match self.packing {
            Packing::Panels { width } => {
                data[(column / width * depth + row) * width + column % width]
            }
            Packing::Columns => data[column * depth + row],
        };
        cx.collect(
            &[depth, self.columns],
            (0..depth).flat_map(|row| (0..self.columns).map(move |column| at(row, column))),
        )
    }
}
