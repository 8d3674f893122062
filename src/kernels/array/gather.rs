//! Ops that pick elements by index, and `Where`, which finds indices.

use super::rows::check_indices;
use crate::error::{Result, bail, ensure};
use crate::graph::{BufferUse, RaggedRule, RowRule, SizeInputs};
use crate::kernels::base::{Args, COMPLEX, Context, Registry, kernel, resolve_axis, strides_of};
use crate::kernels::simd::prefetch;
use crate::tensor::{DType, Element, Shape, Tensor, with_word};

pub fn register(ops: &mut Registry) {
    ops.add_plain("Gather", 2, |args, cx| gather(cx, &args[0], &args[1], 0, 0))
        .hints(&["validate_indices"])
        .keeps_rows_apart(RowRule::Gather)
        .uses_buffer(BufferUse::Gathers);
    ops.add("GatherV2", 3, |setup| {
        let batch_dims = setup.get_or("batch_dims", 0)?;
        kernel(move |args, cx| gather(cx, &args[0], &args[1], args[2].integer()?, batch_dims))
    })
    .keeps_rows_apart(RowRule::Gather)
    .uses_buffer(BufferUse::Gathers)
    .takes_sizes(SizeInputs::Last);
    ops.add("GatherNd", 2, |setup| {
        setup.choice("bad_indices_policy", &[("", ()), ("DEFAULT", ()), ("ERROR", ())])?;
        kernel(gather_nd)
    })
    .keeps_rows_apart(RowRule::GatherNd)
    .uses_buffer(BufferUse::Gathers);
    ops.add_plain("Where", 1, true_indices)
        .keeps_ragged_rows_apart(RaggedRule::Where)
        .data_dependent_shape();
    ops.lack_dtypes(COMPLEX, &["Where"]);
}

pub fn wide_indices(cx: &Context, indices: &Tensor) -> Result<Tensor> {
    ensure!(indices.dtype().is_integer(), "indices must be integers, got {}", indices.dtype());
    cx.cast(indices.clone(), DType::I64)
}

pub fn gather(
    cx: &Context,
    params: &Tensor,
    indices: &Tensor,
    axis: i64,
    batch_dims: i64,
) -> Result<Tensor> {
    let (from, axis) = (params.shape(), resolve_axis(axis, params.rank())?);
    let batch_dims =
        if batch_dims < 0 { batch_dims + indices.rank() as i64 } else { batch_dims } as usize;
    let fits = batch_dims <= axis.min(indices.rank())
        && from[..batch_dims] == indices.shape()[..batch_dims];
    ensure!(fits, "the batch dimensions must match and come before axis {axis}");
    let picked = &indices.shape()[batch_dims..];
    let shape: Shape =
        from[..axis].iter().chain(picked).chain(&from[axis + 1..]).copied().collect();
    let mut out = cx.allocate(params.dtype(), &shape)?;
    if out.is_empty() {
        return Ok(out);
    }

    let wide = wide_indices(cx, indices)?;
    let (indices, len) = (wide.words::<i64>(), from[axis]);
    check_indices(cx, indices, len)?;
    let (per_batch, outer): (usize, usize) =
        (picked.iter().product(), from[batch_dims..axis].iter().product());
    let group = |group: usize| (group * len, &indices[group / outer * per_batch..][..per_batch]);
    copy_rows(cx, params, from[axis + 1..].iter().product(), per_batch, &group, &mut out)?;
    cx.release(wide);
    Ok(out)
}

/// Maps a group of output rows to its first input row, and each row's distance from that one.
type Group<'a> = dyn Fn(usize) -> (usize, &'a [i64]) + Sync + 'a;

fn copy_rows(
    cx: &Context,
    from: &Tensor,
    width: usize,
    per_group: usize,
    group: &Group,
    out: &mut Tensor,
) -> Result<()> {
    fn typed<T: Element>(
        cx: &Context,
        from: &[T],
        width: usize,
        per_group: usize,
        group: &Group,
        out: &mut [T],
    ) -> Result<()> {
        cx.fill(out, width, 2, &|start, mut out| {
            let (mut index, mut skip) = (start / width / per_group, start / width % per_group);
            while !out.is_empty() {
                let (first, picks) = group(index);
                let (from, picks) = (&from[first * width..], &picks[skip..]);
                let rows;
                (rows, out) = out.split_at_mut(out.len().min(picks.len() * width));
                if width == 1 {
                    let pairs = rows.iter_mut().zip(picks);
                    pairs.for_each(|(to, &pick)| to.clone_from(&from[pick as usize]));
                } else {
                    // Rows of a large table are seldom cached, and their waits can overlap.
                    for &pick in picks.iter().take((rows.len() / width).min(256)) {
                        let row = from.as_ptr().wrapping_add(pick as usize * width);
                        [row, row.wrapping_add(width - 1)].into_iter().for_each(prefetch);
                    }
                    for (to, &pick) in rows.chunks_exact_mut(width).zip(picks) {
                        to.clone_from_slice(&from[pick as usize * width..][..width]);
                    }
                }
                (index, skip) = (index + 1, 0);
            }
        })
    }
    if from.dtype() == DType::String {
        let strings = from.words::<Vec<u8>>();
        let groups = (0..out.len() / width / per_group).map(group);
        let rows =
            groups.flat_map(|(first, picks)| picks.iter().map(move |&at| first + at as usize));
        let picked = rows.flat_map(|row| &strings[row * width..][..width]);
        cx.afford(picked.fold(0, |bytes, string| string.len().saturating_add(bytes)))?;
    }
    with_word!(from.dtype(), T => {
        typed::<T>(cx, from.words(), width, per_group, group, out.words_mut())
    })
}

fn gather_nd(args: &mut Args, cx: &Context) -> Result<Tensor> {
    let (params, indices) = (&args[0], wide_indices(cx, &args[1])?);
    let Some((&depth, leading)) =
        indices.shape().split_last().filter(|(depth, _)| **depth <= params.rank())
    else {
        bail!(
            InvalidArgument,
            "the last dimension of the indices must be at most {}",
            params.rank()
        )
    };
    let (indexed, slice) = params.shape().split_at(depth);
    let mut out = cx.allocate(params.dtype(), &[leading, slice].concat())?;
    if out.is_empty() {
        return Ok(out);
    }
    let (strides, mut rows) = (strides_of(indexed), cx.allocate(DType::I64, leading)?);
    for (at, row) in rows.words_mut::<i64>().iter_mut().enumerate() {
        let index = &indices.words::<i64>()[at * depth..][..depth];
        let inside = index.iter().zip(indexed).all(|(&index, &size)| (index as u64) < size as u64);
        ensure!(inside, "index {index:?} is not inside shape {:?}", params.shape());
        *row = index.iter().zip(&strides).map(|(&index, &stride)| index * stride as i64).sum();
    }
    copy_rows(cx, params, slice.iter().product(), rows.len(), &|_| (0, rows.words()), &mut out)?;
    Ok(out)
}

fn true_indices(args: &mut Args, cx: &Context) -> Result<Tensor> {
    cx.spend(args[0].len())?;
    let mask = cx.cast(args[0].clone(), DType::Bool)?;
    let strides = strides_of(mask.shape());
    let set = mask.words::<bool>().iter().enumerate().filter(|(_, set)| **set).map(|(at, _)| at);
    let coordinates = |at: usize| {
        strides
            .iter()
            .zip(mask.shape())
            .map(move |(&stride, size)| (at / stride as usize % size) as i64)
    };
    cx.collect(&[set.clone().count(), mask.rank()], set.flat_map(coordinates))
}
