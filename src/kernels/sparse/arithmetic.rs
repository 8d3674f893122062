//! Addition, multiplication and reductions of sparse tensors.

use std::cmp::Ordering;

use super::entries::{OUTPUT_NAMES, Sparse};
use super::segment::reduce;
use crate::error::{Result, ensure};
use crate::graph::RaggedRule;
use crate::kernels::array::{Merge, gather, indices_where, transpose, zeros};
use crate::kernels::base::{
    Args, COMPLEX, Context, Kernel, Number, Outputs, Registry, Setup, broadcast_shape, dims,
    kernel, kernel_with_outputs, resolve_axis, same_dtype, with_wide,
};
use crate::kernels::math::{ADD, DIV, MUL};
use crate::kernels::nn::doubles;
use crate::tensor::{DType, Tensor};

pub fn register(ops: &mut Registry) {
    ops.add("SparseTensorDenseMatMul", 4, sparse_dense_matmul)
        .keeps_ragged_rows_apart(RaggedRule::SparseMatMul)
        .fixed_shape()
        .heavy();
    ops.add_plain("SparseTensorDenseAdd", 4, |args, cx| {
        let x = Sparse::at(cx, args, 0)?;
        ensure!(args[3].shape() == &x.shape[..], "the dense operand must have shape {:?}", x.shape);
        Merge::Add.rows(cx, args.take(3), x.places(cx)?.words(), &x.values)
    })
    .fixed_shape();
    ops.add("SparseAdd", 7, |_| kernel_with_outputs(add))
        .outputs(&["sum_indices", "sum_values", "sum_shape"])
        .data_dependent_shape();
    ops.add_plain("SparseSoftmax", 3, softmax);
    for (name, op) in
        [("SparseDenseCwiseAdd", ADD), ("SparseDenseCwiseMul", MUL), ("SparseDenseCwiseDiv", DIV)]
    {
        ops.add(name, 4, move |_| {
            kernel(move |args, cx| {
                let x = Sparse::at(cx, args, 0)?;
                op.apply(cx, &x.values, &at_entries(cx, &x, &args[3])?)
            })
        });
    }
    for (dense_name, sparse_name, merge) in [
        ("SparseReduceSum", "SparseReduceSumSparse", Merge::Add),
        ("SparseReduceMax", "SparseReduceMaxSparse", Merge::Max),
    ] {
        ops.add(dense_name, 4, move |setup| {
            let keep_dims = setup.get_or("keep_dims", false)?;
            kernel(move |args, cx| {
                let y = reduce_axes(args, cx, merge, keep_dims)?;
                let base = zeros(cx, y.values.dtype(), &y.shape)?;
                Merge::Replace.rows(cx, base, y.places(cx)?.words(), &y.values)
            })
        })
        .data_dependent_shape()
        .keeps_ragged_rows_apart(RaggedRule::SparseReduce);
        ops.add(sparse_name, 4, move |setup| {
            let keep_dims = setup.get_or("keep_dims", false)?;
            kernel_with_outputs(move |args, cx| {
                reduce_axes(args, cx, merge, keep_dims)?.into_outputs(cx)
            })
        })
        .outputs(&OUTPUT_NAMES)
        .data_dependent_shape();
    }
    ops.lack_dtypes(
        COMPLEX,
        &[
            "SparseAdd",
            "SparseReduceSum",
            "SparseReduceSumSparse",
            "SparseTensorDenseAdd",
            "SparseTensorDenseMatMul",
        ],
    );
}

fn sparse_dense_matmul(setup: &Setup) -> Result<Kernel> {
    fn typed<T: Number>(
        cx: &Context,
        a: &Sparse,
        scales: &[T],
        b: &[T],
        out: &mut [T],
        width: usize,
        flip: usize,
    ) -> Result<()> {
        let progress = cx.progress();
        for (index, &scale) in a.each_index().zip(scales) {
            progress.advance(width)?;
            let (row, inner) = (index[flip] as usize, index[1 - flip] as usize);
            for (to, &x) in out[row * width..][..width].iter_mut().zip(&b[inner * width..]) {
                *to = to.plus(scale.times(x));
            }
        }
        Ok(())
    }
    let (flip, flip_b) =
        (usize::from(setup.get_or("adjoint_a", false)?), setup.get_or("adjoint_b", false)?);
    kernel(move |args, cx| {
        let a = Sparse::at(cx, args, 0)?;
        same_dtype(&a.values, &args[3])?;
        ensure!(a.shape.len() == 2 && args[3].rank() == 2, "both operands must be matrices");
        let b = cx.widen_owned(transpose(cx, &args[3], if flip_b { &[1, 0] } else { &[0, 1] })?)?;
        let [depth, width] = dims(&b)?;
        ensure!(
            a.shape[1 - flip] == depth,
            "the inner sizes {} and {depth} differ",
            a.shape[1 - flip]
        );
        a.check_bounds()?;
        cx.spend(a.len().saturating_mul(width))?;
        let (scales, mut out) =
            (cx.widen(&a.values)?, zeros(cx, b.dtype(), &[a.shape[flip], width])?);
        with_wide!(b.dtype(), T => {
            typed::<T>(cx, &a, scales.words(), b.words(), out.words_mut(), width, flip)?
        });
        cx.cast(out, a.values.dtype())
    })
}

/// The elements of `dense`, broadcast to the shape of `x`, where `x` has entries.
fn at_entries(cx: &Context, x: &Sparse, dense: &Tensor) -> Result<Tensor> {
    ensure!(
        broadcast_shape(&x.shape, dense.shape())? == x.shape,
        "shape {:?} does not broadcast to {:?}",
        dense.shape(),
        x.shape
    );
    x.check_bounds()?;
    let place = |index: &[i64]| {
        let axes = index[index.len() - dense.rank()..].iter().zip(dense.shape());
        axes.fold(0, |flat, (&at, &size)| if size == 1 { flat } else { flat * size as i64 + at })
    };
    let places = cx.collect(&[x.len()], x.each_index().map(place))?;
    gather(cx, &dense.clone().reshape([dense.len()])?, &places, 0, 0)
}

/// Merges two ordered tensors. Only a sum of two entries can fall to the threshold.
fn add(args: &mut Args, cx: &Context) -> Result<Outputs> {
    let (a, b) = (Sparse::at(cx, args, 0)?, Sparse::at(cx, args, 3)?);
    ensure!(a.shape == b.shape, "shapes {:?} and {:?} differ", a.shape, b.shape);
    ensure!(args[6].rank() == 0, "the threshold must be a scalar");
    let mut places = [cx.allocate(DType::I64, &[a.len()])?, cx.allocate(DType::I64, &[b.len()])?];
    let mut met = cx.allocate(DType::Bool, &[a.len() + b.len()])?;
    let (mut next, mut len) = ([0, 0], 0);
    loop {
        let order = match (next[0] < a.len(), next[1] < b.len()) {
            (true, true) => a.index(next[0]).cmp(b.index(next[1])),
            (true, false) => Ordering::Less,
            (false, true) => Ordering::Greater,
            (false, false) => break,
        };
        for side in (0..2).filter(|&side| [order.is_le(), order.is_ge()][side]) {
            places[side].words_mut::<i64>()[next[side]] = len as i64;
            next[side] += 1;
        }
        met.words_mut()[len] = order.is_eq();
        len += 1;
    }
    let mut indices = cx.allocate(DType::I64, &[len, a.shape.len()])?;
    let mut values = zeros(cx, a.values.dtype(), &[len])?;
    for (x, places) in [&a, &b].into_iter().zip(&places) {
        indices = Merge::Replace.rows(cx, indices, places.words(), &x.indices)?;
        values = Merge::Add.rows(cx, values, places.words(), &x.values)?;
    }
    let threshold = cx.cast(args[6].clone(), DType::F64)?.words::<f64>()[0];
    let sums = cx.cast(values.clone(), DType::F64)?;
    let (met, sums) = (met.words::<bool>(), sums.words::<f64>());
    let kept = indices_where(cx, len, &|at| !met[at] || sums[at].abs() >= threshold)?;
    Sparse { indices, values, shape: a.shape }.select(cx, &kept)?.into_outputs(cx)
}

/// Computes the softmax of each row's entries. The results are in row-major order.
fn softmax(args: &mut Args, cx: &Context) -> Result<Tensor> {
    let x = Sparse::at(cx, args, 0)?.sorted(cx)?;
    ensure!(x.shape.len() >= 2, "the input must have two or more axes");
    let (values, row) = (doubles(cx, &x.values)?, |entry| &x.index(entry)[..x.shape.len() - 1]);
    cx.spend(32 * x.len())?;
    let (mut out, mut start) = (cx.copy(&values)?, 0);
    for end in (1..=x.len()).filter(|&end| end == x.len() || row(end) != row(end - 1)) {
        let logits = &mut out.words_mut::<f64>()[std::mem::replace(&mut start, end)..end];
        let top = logits.iter().copied().fold(f64::NEG_INFINITY, f64::max);
        let sum: f64 = logits.iter().map(|logit| (logit - top).exp()).sum();
        logits.iter_mut().for_each(|logit| *logit = (*logit - top).exp() / sum);
    }
    cx.cast(out, x.values.dtype())
}

/// Only the entries take part, not the zeros between them.
fn reduce_axes(args: &Args, cx: &Context, merge: Merge, keep_dims: bool) -> Result<Sparse> {
    let x = Sparse::at(cx, args, 0)?;
    x.check_bounds()?;
    let mut reduced = vec![false; x.shape.len()];
    for axis in args[3].integers()? {
        reduced[resolve_axis(axis, x.shape.len())?] = true;
    }
    let (reduced, axes) =
        (&reduced, Vec::from_iter((0..reduced.len()).filter(|&axis| keep_dims || !reduced[axis])));
    let projected = x.each_index().flat_map(|index| {
        axes.iter().map(move |&axis| if reduced[axis] { 0 } else { index[axis] })
    });
    let indices = cx.collect(&[x.len(), axes.len()], projected)?;
    let shape = axes.iter().map(|&axis| if reduced[axis] { 1 } else { x.shape[axis] }).collect();
    let y = Sparse { indices, values: x.values, shape }.sorted(cx)?;
    let is_first = |entry: usize| entry == 0 || y.index(entry - 1) != y.index(entry);
    let firsts = indices_where(cx, y.len(), &is_first)?;
    let ids = (0..y.len()).scan(-1, |id, entry| {
        *id += i64::from(is_first(entry));
        Some(*id)
    });
    let values = reduce(cx, merge, &y.values, cx.collect(&[y.len()], ids)?.words(), firsts.len())?;
    Ok(Sparse { indices: gather(cx, &y.indices, &firsts, 0, 0)?, values, shape: y.shape })
}
