//! Ops that move the entries of sparse tensors without arithmetic on their values.

use super::entries::{OUTPUT_NAMES, Sparse, shape_tensor};
use crate::error::{Result, bail, ensure, error};
use crate::graph::RaggedRule;
use crate::kernels::array::{
    Merge, check_indices, concat, filled, indices_where, offsets, tally, zeros,
};
use crate::kernels::base::{
    ANY, Args, Context, Kernel, Outputs, Registry, Setup, dims, kernel, kernel_with_outputs,
    resolve_axis, sizes,
};
use crate::tensor::{DType, Shape, Tensor};

pub fn register(ops: &mut Registry) {
    ops.add("SparseToDense", 4, to_dense)
        .keeps_ragged_rows_apart(RaggedRule::SparseToDense)
        .fixed_shape();
    ops.add("SparseFillEmptyRows", 4, |_| {
        kernel_with_outputs(|args, cx| fill_empty_rows(cx, Sparse::at(cx, args, 0)?, &args[3]))
    })
    .outputs(&["output_indices", "output_values", "empty_row_indicator", "reverse_index_map"])
    .keeps_ragged_rows_apart(RaggedRule::SparseFillEmptyRows)
    .data_dependent_shape();
    ops.add("RaggedFillEmptyRows", 4, |_| kernel_with_outputs(fill_empty_ragged_rows))
        .outputs(&[
            "output_value_rowids",
            "output_values",
            "empty_row_indicator",
            "reverse_index_map",
        ])
        .keeps_ragged_rows_apart(RaggedRule::RaggedFillEmptyRows)
        .data_dependent_shape();
    ops.add("SparseReshape", 3, |_| kernel_with_outputs(reshape))
        .outputs(&["output_indices", "output_shape"])
        .keeps_ragged_rows_apart(RaggedRule::SparseReshape);
    ops.add("SparseReorder", 3, |_| {
        kernel_with_outputs(|args, cx| {
            let sorted = Sparse::at(cx, args, 0)?.sorted(cx)?;
            Ok(Outputs::from_iter([sorted.indices, sorted.values]))
        })
    })
    .outputs(&OUTPUT_NAMES[..2])
    .keeps_ragged_rows_apart(RaggedRule::SparseReorder);
    ops.add("SparseConcat", 3..=ANY, join).outputs(&OUTPUT_NAMES);
    ops.add("SparseSlice", 5, |_| {
        kernel_with_outputs(|args, cx| {
            let x = Sparse::at(cx, args, 0)?;
            slice(cx, x, &sizes(&args[3])?, &sizes(&args[4])?)?.into_outputs(cx)
        })
    })
    .outputs(&OUTPUT_NAMES)
    .keeps_ragged_rows_apart(RaggedRule::SparseSlice)
    .data_dependent_shape();
    ops.add("SparseSplit", 4, split)
        .output_lists(&[
            ("output_indices", "num_split"),
            ("output_values", "num_split"),
            ("output_shape", "num_split"),
        ])
        .data_dependent_shape();
}

fn to_dense(setup: &Setup) -> Result<Kernel> {
    let validate = setup.get_or("validate_indices", true)?;
    kernel(move |args, cx| {
        ensure!(args[0].rank() <= 2, "the indices must have at most two dimensions");
        let [len, rank] = [0, 1].map(|axis| args[0].shape().get(axis).map_or(1, |&size| size));
        let values =
            if args[2].rank() == 0 { filled(cx, &[len], &args[2])? } else { args[2].clone() };
        let x = Sparse::new(cx, &args[0].clone().reshape([len, rank])?, &values, &args[1])?;
        let places = x.places(cx)?;
        ensure!(
            !validate || places.words::<i64>().is_sorted_by(|a, b| a < b),
            "the indices must be in row-major order, without repeats"
        );
        Merge::Replace.rows(cx, filled(cx, &x.shape, &args[3])?, places.words(), &values)
    })
}

/// Row ids are the indices of a sparse tensor of rank 1.
fn fill_empty_ragged_rows(args: &mut Args, cx: &Context) -> Result<Outputs> {
    let ([len], []) = (dims(&args[0])?, dims(&args[2])?);
    let (indices, shape) = (args[0].clone().reshape([len, 1])?, args[2].clone().reshape([1])?);
    let mut outputs = fill_empty_rows(cx, Sparse::new(cx, &indices, &args[1], &shape)?, &args[3])?;
    outputs[0] = std::mem::take(&mut outputs[0]).reshape([outputs[1].len()])?;
    Ok(outputs)
}

fn fill_empty_rows(cx: &Context, x: Sparse, default: &Tensor) -> Result<Outputs> {
    let (Some(&rows), rank) = (x.shape.first(), x.shape.len()) else {
        bail!(InvalidArgument, "a scalar has no rows")
    };
    let ids = cx.collect(&[x.len()], x.each_index().map(|index| index[0]))?;
    check_indices(cx, ids.words(), rows)?;
    let counts = tally(cx, ids.words(), rows)?;
    let counts = counts.words::<i64>();
    let mut cursors = offsets(cx, rows, counts.iter().map(|&count| count.max(1)))?;
    let next = cursors.words_mut::<i64>();
    let len = next[rows] as usize;
    let mut indices = zeros(cx, DType::I64, &[len, rank])?;
    let coordinates = indices.words_mut::<i64>();
    for (row, &start) in next[..rows].iter().enumerate() {
        coordinates[start as usize * rank] = row as i64;
    }
    let places = ids.words::<i64>().iter().map(|&row| {
        next[row as usize] += 1;
        next[row as usize] - 1
    });
    let places = cx.collect(&[x.len()], places)?;
    Ok(Outputs::from_iter([
        Merge::Replace.rows(cx, indices, places.words(), &x.indices)?,
        Merge::Replace.rows(cx, filled(cx, &[len], default)?, places.words(), &x.values)?,
        cx.collect(&[rows], counts.iter().map(|&count| count == 0))?,
        places,
    ]))
}

fn reshape(args: &mut Args, cx: &Context) -> Result<Outputs> {
    let ([len, rank], [_], [_]) = (dims(&args[0])?, dims(&args[1])?, dims(&args[2])?);
    let (indices, from, wanted) =
        (args[0].as_slice::<i64>()?, sizes(&args[1])?, args[2].integers()?);
    ensure!(rank == from.len(), "indices of rank {rank} do not fit shape {from:?}");
    let count = |shape: &[usize]| {
        let product =
            shape.iter().try_fold(1i64, |product, &size| product.checked_mul(size as i64));
        product.ok_or_else(|| error!(InvalidArgument, "shape {shape:?} has too many elements"))
    };
    let (total, open) = (count(&from)?, wanted.iter().position(|&size| size == -1));
    let valid = wanted.iter().enumerate().all(|(axis, &size)| size >= 0 || Some(axis) == open);
    ensure!(valid, "{wanted:?} is not a shape: one size at most may be -1");
    let mut shape: Shape = wanted.iter().map(|size| size.unsigned_abs() as usize).collect();
    if let Some(axis) = open {
        let known = count(&shape)?;
        ensure!(known > 0, "the open size in {wanted:?} could be anything");
        shape[axis] = (total / known) as usize;
    }
    ensure!(count(&shape)? == total, "{total} elements cannot take shape {wanted:?}");
    ensure!(len == 0 || total > 0, "shape {from:?} has no room for entries");
    let mut out = cx.allocate(DType::I64, &[len, shape.len()])?;
    cx.fill(out.words_mut::<i64>(), shape.len(), 8 + rank, &|start, out| {
        for (to, entry) in out.chunks_mut(shape.len()).zip(start / shape.len()..) {
            let index = indices[entry * rank..][..rank].iter().zip(&from);
            let mut flat = index
                .fold(0i64, |flat, (&at, &size)| flat.wrapping_mul(size as i64).wrapping_add(at));
            for (to, &size) in to.iter_mut().zip(&shape).skip(1).rev() {
                (flat, *to) = (flat / size as i64, flat % size as i64);
            }
            to[0] = flat;
        }
    })?;
    Ok(Outputs::from_iter([out, shape_tensor(cx, &shape)?]))
}

fn join(setup: &Setup) -> Result<Kernel> {
    let axis: i64 = setup.get("concat_dim")?;
    kernel_with_outputs(move |args, cx| {
        ensure!(args.len().is_multiple_of(3), "each input needs indices, values and a shape");
        let (count, mut shape) = (args.len() / 3, sizes(&args[args.len() - 1])?);
        let (rank, axis) = (shape.len(), resolve_axis(axis, shape.len())?);
        shape[axis] = 0;
        let mut moved = Vec::new();
        for part in 0..count {
            let x = Sparse::new(cx, &args[part], &args[count + part], &args[2 * count + part])?;
            let fits =
                x.shape.len() == rank && (0..rank).all(|at| at == axis || x.shape[at] == shape[at]);
            ensure!(fits, "the shapes differ off axis {axis}");
            let offset = shape[axis] as i64;
            shape[axis] += x.shape[axis];
            ensure!(i64::try_from(shape[axis]).is_ok(), "axis {axis} becomes too long");
            let shift = |(at, &index): (usize, &i64)| {
                index.wrapping_add(if at % rank == axis { offset } else { 0 })
            };
            moved.push(
                cx.collect(x.indices.shape(), x.indices.words().iter().enumerate().map(shift))?,
            );
        }
        let indices = concat(cx, &Vec::from_iter(&moved), 0)?;
        let values = concat(cx, &Vec::from_iter(args.iter().skip(count).take(count)), 0)?;
        Sparse { indices, values, shape }.sorted(cx)?.into_outputs(cx)
    })
}

/// The first parts are one longer if the axis does not divide evenly.
fn split(setup: &Setup) -> Result<Kernel> {
    let count: usize = setup.get("num_split")?;
    kernel_with_outputs(move |args, cx| {
        let x = Sparse::at(cx, args, 1)?;
        let axis = resolve_axis(args[0].integer()?, x.shape.len())?;
        let len = x.shape[axis];
        ensure!((1..=len).contains(&count), "an axis of {len} does not make {count} parts");
        x.check_bounds()?;
        let (mut start, mut size) = (Shape::from_elem(0, x.shape.len()), x.shape.clone());
        let mut parts = Vec::new();
        for part in 0..count {
            cx.spend(200)?;
            size[axis] = len / count + usize::from(part < len % count);
            parts.push(slice(cx, x.clone(), &start, &size)?.into_outputs(cx)?);
            start[axis] += size[axis];
        }
        Ok((0..3).flat_map(|kind| parts.iter().map(move |part| part[kind].clone())).collect())
    })
}

fn slice(cx: &Context, x: Sparse, start: &[usize], size: &[usize]) -> Result<Sparse> {
    let rank = x.shape.len();
    ensure!(start.len() == rank && size.len() == rank, "expected {rank} starts and sizes");
    let inside = |entry: usize| {
        let mut axes = x.index(entry).iter().zip(start).zip(size);
        axes.all(|((&at, &start), &size)| at >= start as i64 && at as usize - start < size)
    };
    let kept = indices_where(cx, x.len(), &inside)?;
    let shape = (0..rank).map(|at| x.shape[at].saturating_sub(start[at]).min(size[at])).collect();
    let x = x.select(cx, &kept)?;
    let shifted = x.indices.words::<i64>().iter().zip(start.iter().cycle());
    let indices = cx.collect(x.indices.shape(), shifted.map(|(at, &start)| at - start as i64))?;
    Ok(Sparse { indices, values: x.values, shape })
}
