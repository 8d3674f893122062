//! Ops that send rows to the places that their indices name.

use super::gather::wide_indices;
use super::rows::{Merge, check_indices, flat_index, offsets, row_shape, tally, zeros};
use crate::error::{Result, bail, ensure};
use crate::graph::BufferUse;
use crate::kernels::base::{
    ANY, Args, COMPLEX, Context, Kernel, Registry, Setup, dims, kernel, kernel_with_outputs, sizes,
};
use crate::tensor::{DType, Tensor};

pub fn register(ops: &mut Registry) {
    for (name, merge) in [
        ("TensorScatterUpdate", Merge::Replace),
        ("TensorScatterAdd", Merge::Add),
        ("TensorScatterSub", Merge::Subtract),
        ("TensorScatterMin", Merge::Lower),
        ("TensorScatterMax", Merge::Raise),
    ] {
        ops.add(name, 3, move |setup| {
            let lenient = ignores_bad_indices(setup)?;
            kernel(move |args, cx| {
                let (indices, updates) = (args[1].clone(), args[2].clone());
                scatter(cx, merge, args.take(0), &indices, &updates, lenient)
            })
        })
        .uses_buffer(BufferUse::Updates)
        .fixed_shape();
    }
    ops.add("ScatterNd", 3, |setup| {
        let lenient = ignores_bad_indices(setup)?;
        kernel(move |args, cx| {
            dims::<1>(&args[2])?;
            let base = zeros(cx, args[1].dtype(), &sizes(&args[2])?)?;
            scatter(cx, Merge::Add, base, &args[0], &args[1], lenient)
        })
    })
    .fixed_shape();
    ops.add("DynamicPartition", 2, partition)
        .outputs_counted_by("num_partitions")
        .data_dependent_shape();
    ops.add_plain("DynamicStitch", 2..=ANY, stitch).fixed_shape();
    ops.add_plain("ParallelDynamicStitch", 2..=ANY, stitch).fixed_shape();
    ops.add_plain("InvertPermutation", 1, |args, cx| {
        let ([len], places) = (dims(&args[0])?, wide_indices(cx, &args[0])?);
        check_indices(cx, places.words(), len)?;
        let counts = tally(cx, places.words(), len)?;
        ensure!(!counts.words::<i64>().contains(&0), "an index is given twice");
        let inverse = Merge::Replace.rows(cx, counts, places.words(), &cx.collect(&[len], 0i64..)?);
        cx.cast(inverse?, args[0].dtype())
    });
    ops.lack_dtypes(COMPLEX, &["TensorScatterAdd", "TensorScatterSub"]);
    ops.lack_dtypes(&[DType::Complex64, DType::Complex128, DType::String], &["ScatterNd"]);
}

pub fn ignores_bad_indices(setup: &Setup) -> Result<bool> {
    let policies = [("", false), ("DEFAULT", false), ("ERROR", false), ("IGNORE", true)];
    setup.choice("bad_indices_policy", &policies)
}

fn scatter(
    cx: &Context,
    merge: Merge,
    base: Tensor,
    indices: &Tensor,
    updates: &Tensor,
    lenient: bool,
) -> Result<Tensor> {
    let places = nd_places(cx, &base, indices, updates, lenient)?;
    merge.rows(cx, base, places.words(), updates)
}

/// The row of `base` that each vector of indices names, or -1 for one that is ignored.
pub fn nd_places(
    cx: &Context,
    base: &Tensor,
    indices: &Tensor,
    updates: &Tensor,
    lenient: bool,
) -> Result<Tensor> {
    let (leading, depth) = match indices.shape() {
        [] => bail!(InvalidArgument, "the indices must have at least one dimension"),
        vector @ [_] => (vector, 1),
        [leading @ .., depth] => (leading, *depth),
    };
    ensure!(base.rank() >= depth.max(1), "the indices are too deep for shape {:?}", base.shape());
    let (indexed, row) = base.shape().split_at(depth);
    let expected = [leading, row].concat();
    ensure!(
        updates.shape() == expected,
        "expected updates of shape {expected:?}, got {:?}",
        updates.shape()
    );
    let (indices, mut places) = (wide_indices(cx, indices)?, cx.allocate(DType::I64, leading)?);
    cx.spend(2 * indices.len())?;
    for (at, place) in places.words_mut::<i64>().iter_mut().enumerate() {
        let index = &indices.words::<i64>()[at * depth..][..depth];
        *place = flat_index(index, indexed).unwrap_or(-1);
        ensure!(lenient || *place >= 0, "index {index:?} is not inside shape {:?}", base.shape());
    }
    Ok(places)
}

fn partition(setup: &Setup) -> Result<Kernel> {
    let parts: usize = setup.get("num_partitions")?;
    kernel_with_outputs(move |args, cx| {
        let (data, ids) = (&args[0], wide_indices(cx, &args[1])?);
        let (row, ids) = (row_shape(data, &ids)?, ids.words::<i64>());
        check_indices(cx, ids, parts)?;
        cx.spend(50 * parts)?;
        let counts = tally(cx, ids, parts)?;
        let mut cursors = offsets(cx, parts, counts.words().iter().copied())?;
        let next = cursors.words_mut::<i64>();
        let places = ids.iter().map(|&id| {
            next[id as usize] += 1;
            next[id as usize] - 1
        });
        let places = cx.collect(&[ids.len()], places)?;
        let room = cx.allocate(data.dtype(), data.shape())?;
        let grouped = Merge::Replace.rows(cx, room, places.words(), data)?;
        let width: usize = row.iter().product();
        let part = |(&count, &end): (&i64, &i64)| {
            grouped.view((end - count) as usize * width, &[&[count as usize], row].concat())
        };
        counts.words().iter().zip(cursors.words()).map(part).collect()
    })
}

/// A later row replaces an earlier one, and a row that no index names is zero.
fn stitch(args: &mut Args, cx: &Context) -> Result<Tensor> {
    ensure!(args.len().is_multiple_of(2), "each tensor of indices needs a tensor of data");
    let parts = args.len() / 2;
    let indices = args.iter().take(parts).map(|indices| wide_indices(cx, indices));
    let indices = indices.collect::<Result<Vec<_>>>()?;
    let highest = indices.iter().flat_map(|indices| indices.words::<i64>()).max();
    let len = highest.map_or(0, |&highest| highest.max(0) as usize + 1);
    let row = row_shape(&args[parts], &args[0])?;
    let mut out = zeros(cx, args[parts].dtype(), &[&[len], row].concat())?;
    for (indices, data) in indices.iter().zip(args.iter().skip(parts)) {
        ensure!(row_shape(data, indices)? == row, "all rows must have shape {row:?}");
        check_indices(cx, indices.words(), len)?;
        out = Merge::Replace.rows(cx, out, indices.words(), data)?;
    }
    Ok(out)
}
