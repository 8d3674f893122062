//! Rules for ops that pick elements by their positions.

use super::array::Array;
use super::module::{integers, list};
use super::rules::{Op, Rules, check_indices};
use crate::error::{Result, ensure};
use crate::kernels::{ResizeGrid, Setup, python_slice, resolve_axis};
use crate::tensor::{DType, Shape, Tensor};

pub const RULES: Rules = &[
    (&["Slice"], slice),
    (&["StridedSlice"], strided_slice),
    (&["XlaDynamicSlice", "XlaDynamicUpdateSlice"], dynamic_slice),
    (&["Gather", "GatherV2"], gather),
    (&["GatherNd"], gather_nd),
    (&["OneHot"], one_hot),
    (&["ResizeNearestNeighbor", "ResizeBilinear"], resize),
];

/// Returns one element of a vector, as a scalar.
fn element(vector: Array, index: usize) -> Array {
    vector.reshape(&[vector.count()]).slice(0, index, 1).reshape(&[]).convert(DType::I64)
}

fn slice<'m>(op: &Op<'_, 'm>) -> Result<Vec<Array<'m>>> {
    let (mut x, wanted) = (op.input(0)?, op.integers(2)?);
    if op.is_known(1) {
        let begin = op.sizes(1)?;
        return Ok(vec![
            (0..x.rank()).fold(x, |x, axis| x.slice(axis, begin[axis], op.shape()[axis])),
        ]);
    }
    for (axis, &len) in op.shape().iter().enumerate() {
        let first = element(op.input(1)?, axis);
        // The rest of an axis has the size that the dry run found only if the slice begins at zero.
        if wanted[axis] < 0 {
            ensure!(op.integers(1)?[axis] == 0, Unimplemented, "a shape depends on data");
        }
        check_indices(op.tracer, op.node, first, x.shape()[axis] - len + 1);
        x = x.slice_at(axis, first, len);
    }
    Ok(vec![x])
}

/// StableHLO clamps the starts just as these ops do.
fn dynamic_slice<'m>(op: &Op<'_, 'm>) -> Result<Vec<Array<'m>>> {
    let (x, is_update) = (op.input(0)?, op.kind() == "XlaDynamicUpdateSlice");
    let starts = op.input(if is_update { 2 } else { 1 })?;
    let mut operands = Vec::from_iter((0..x.rank()).map(|axis| element(starts, axis)));
    Ok(vec![if is_update {
        operands.insert(0, op.input(1)?);
        x.derive("dynamic_update_slice", &operands, "", &x.shape())
    } else {
        let sizes = format!("slice_sizes = {}", integers(op.shape()));
        x.derive("dynamic_slice", &operands, &sizes, op.shape())
    }])
}

/// The begin and end must be known, unless each term is one index or a whole axis.
fn strided_slice<'m>(op: &Op<'_, 'm>) -> Result<Vec<Array<'m>>> {
    let (mut x, steps, mut axis) = (op.input(0)?, op.integers(3)?, 0);
    let has = |mask: &str, term: usize| op.attr(mask, 0i64).is_ok_and(|mask| mask >> term & 1 == 1);
    let is_indexed = |term: &usize| !has("ellipsis_mask", *term) && !has("new_axis_mask", *term);
    for (term, &step) in steps.iter().enumerate() {
        if has("ellipsis_mask", term) {
            axis += x.rank() - (0..steps.len()).filter(is_indexed).count();
        }
        if !is_indexed(&term) {
            continue;
        }
        let size = x.shape()[axis];
        x = if !has("shrink_axis_mask", term) {
            let bound = |mask, input| (!has(mask, term)).then(|| op.integers(input)).transpose();
            let bounds = [bound("begin_mask", 1)?, bound("end_mask", 2)?];
            let (first, count) =
                python_slice(size, bounds.map(|all| all.map(|all| all[term])), step);
            match step {
                0.. => x.stride(axis, first, count, step as usize),
                _ => x.reverse(&[axis]).stride(
                    axis,
                    size - 1 - first,
                    count,
                    step.unsigned_abs() as usize,
                ),
            }
        } else if op.is_known(1) {
            x.slice(axis, resolve_axis(op.integers(1)?[term], size)?, 1)
        } else {
            let index = element(op.input(1)?, term);
            let index = index.compare("LT", 0.0).select(index + size as f64, index);
            check_indices(op.tracer, op.node, index, size);
            x.slice_at(axis, index, 1)
        };
        axis += 1;
    }
    Ok(vec![x])
}

/// Gathers the positions along an axis that `indices` lists.
pub fn take<'m>(x: Array<'m>, axis: usize, indices: Array<'m>) -> Array<'m> {
    let (mut shape, mut sizes) = (x.shape(), x.shape());
    (shape[axis], sizes[axis]) = (indices.count(), 1);
    let others = list((0..x.rank()).filter(|&other| other != axis));
    let attributes = format!(
        "dimension_numbers = #stablehlo.gather<offset_dims = [{others}], collapsed_slice_dims = [{axis}], \
         start_index_map = [{axis}], index_vector_dim = 1>, slice_sizes = {}",
        integers(&sizes)
    );
    x.derive("gather", &[indices.reshape(&[indices.count(), 1])], &attributes, &shape)
}

fn gather<'m>(op: &Op<'_, 'm>) -> Result<Vec<Array<'m>>> {
    let (x, indices) = (op.input(0)?, op.input(1)?.convert(DType::I64));
    let (from, axis) = (x.shape(), if op.kind() == "Gather" { 0 } else { op.axes(2, x)?[0] });
    check_indices(op.tracer, op.node, indices, from[axis]);
    let batch_dims = match op.attr("batch_dims", 0i64)? {
        count @ 0.. => count as usize,
        from_end => resolve_axis(from_end, indices.rank())?,
    };
    if batch_dims == 0 {
        return Ok(vec![take(x, axis, indices)]);
    }
    // Each run of leading axes gets its own range of rows.
    let count = |sizes: &[usize]| sizes.iter().product::<usize>();
    let (batch, outer) = (count(&from[..batch_dims]), count(&from[batch_dims..axis]));
    let (picks, rows) = (indices.count() / batch, batch * outer * from[axis]);
    let first = x.module.iota(DType::I64, &[batch * outer], 0) * from[axis] as f64;
    let indices = first.reshape(&[batch, outer, 1]) + indices.reshape(&[batch, 1, picks]);
    Ok(vec![take(x.reshape(&[rows, x.count() / rows]), 0, indices)])
}

fn gather_nd<'m>(op: &Op<'_, 'm>) -> Result<Vec<Array<'m>>> {
    let (x, indices) = (op.input(0)?, op.input(1)?.convert(DType::I64));
    let (last, mut flat, mut rows) = (indices.rank() - 1, indices.like(0.0), 1);
    for (axis, &size) in x.shape()[..indices.shape()[last]].iter().enumerate() {
        let index = indices.slice(last, axis, 1);
        check_indices(op.tracer, op.node, index, size);
        (flat, rows) = (flat * size as f64 + index, rows * size);
    }
    Ok(vec![take(x.reshape(&[rows, x.count() / rows]), 0, flat)])
}

fn one_hot<'m>(op: &Op<'_, 'm>) -> Result<Vec<Array<'m>>> {
    let (indices, shape) = (op.input(0)?.convert(DType::I64), op.shape());
    let axis = resolve_axis(op.attr("axis", -1)?, shape.len())?;
    let indices = indices.spread(shape, (0..shape.len()).filter(|&other| other != axis));
    let is_hot = indices.compare("EQ", indices.module.iota(DType::I64, shape, axis));
    Ok(vec![is_hot.select(op.input(2)?.reshape(&[]), op.input(3)?.reshape(&[]))])
}

fn resize<'m>(op: &Op<'_, 'm>) -> Result<Vec<Array<'m>>> {
    let (mut x, grid) =
        (op.input(0)?.convert(op.outputs[0].dtype), ResizeGrid::parse(&Setup::new(op.node))?);
    // Blending a pixel with itself would turn infinity into NaN.
    if *x.shape() == *op.shape() {
        return Ok(vec![x]);
    }
    for axis in [2, 1] {
        let (from, to, module) = (x.shape()[axis], op.shape()[axis], x.module);
        let pick = |position: &dyn Fn(usize) -> usize| {
            let indices = Vec::from_iter((0..to).map(|index| position(index) as i64));
            module.constant(&indices.into()).map(|indices| take(x, axis, indices))
        };
        x = if op.kind() == "ResizeBilinear" {
            let around = |index| grid.neighbours(from, to, index);
            let (low, high) =
                (pick(&|index| around(index).0[0])?, pick(&|index| around(index).0[1])?);
            let along: Shape = (axis..4).map(|other| if other == axis { to } else { 1 }).collect();
            let fractions =
                Tensor::from_vec(along, (0..to).map(|index| around(index).1).collect())?;
            low + (high - low) * module.constant(&fractions)?
        } else {
            pick(&|index| grid.nearest(from, to, index))?
        };
    }
    Ok(vec![x])
}
