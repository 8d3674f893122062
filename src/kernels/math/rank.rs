//! Ops that rank the elements of the last axis.

use std::cmp::Ordering;

use super::MUL;
use crate::error::{Result, ensure};
use crate::graph::{RowRule, SizeInputs};
use crate::kernels::array::transpose;
use crate::kernels::base::{
    Context, Kernel, Number, Registry, Setup, dims, kernel, kernel_with_outputs, resolve_axis,
    size, sort_by, with_wide,
};
use crate::tensor::{DType, Shape, Tensor};

pub fn register(ops: &mut Registry) {
    // Sorted results are right for `sorted=false` too, which leaves the order open.
    ops.add("TopK", 1, |setup| top_k(setup, Some(setup.get("k")?)))
        .outputs(&["values", "indices"])
        .hints(&["sorted"])
        .keeps_rows_apart(RowRule::LAST_AXIS);
    ops.add("TopKV2", 2, |setup| top_k(setup, None))
        .outputs(&["values", "indices"])
        .hints(&["sorted"])
        .keeps_rows_apart(RowRule::LAST_AXIS)
        .takes_sizes(SizeInputs::At(1));
    ops.add("ApproxTopK", 1, approximate_top_k)
        .outputs(&["values", "indices"])
        .hints(&["recall_target", "reduction_input_size_override"])
        .keeps_rows_apart(RowRule::ApproxTopK);
    ops.add("InTopK", 2, |setup| {
        let k = setup.get("k")?;
        kernel(move |args, cx| in_top_k(cx, &args[0], &args[1], k))
    })
    .keeps_rows_apart(RowRule::batch_of(2));
    ops.add_plain("InTopKV2", 3, |args, cx| in_top_k(cx, &args[0], &args[1], args[2].integer()?))
        .keeps_rows_apart(RowRule::batch_of(2));
    ops.add("NthElement", 2, nth_element).keeps_rows_apart(RowRule::LAST_AXIS);
}

/// NaN counts as the largest.
fn ascending<T: Number>(left: &T, right: &T) -> Ordering {
    left.partial_cmp(right).unwrap_or_else(|| left.is_nan().cmp(&right.is_nan()))
}

fn top_k(setup: &Setup, fixed_k: Option<usize>) -> Result<Kernel> {
    fn typed<T: Number>(
        cx: &Context,
        x: &Tensor,
        indices: &mut Tensor,
        len: usize,
        k: usize,
    ) -> Result<Tensor> {
        let (x, cancellation) = (x.words::<T>(), &cx.cancellation);
        cx.fill(indices.words_mut::<i64>(), k, 8 * len / k.max(1), &|start, out| {
            let (mut order, progress) = (Vec::new(), cancellation.progress());
            for (out, row) in out.chunks_mut(k).zip(x[start / k * len..].chunks(len)) {
                // Only when it looks for the one largest does TensorFlow pass over NaN.
                if let [largest] = out {
                    let numbers = row.iter().zip(0..).filter(|(value, _)| !value.is_nan());
                    let best =
                        numbers.reduce(|best, next| if next.0 > best.0 { next } else { best });
                    *largest = best.map_or(0, |(_, index)| index);
                    continue;
                }
                // Ties go to the lower index.
                let rank = |a: &i64, b: &i64| {
                    ascending(&row[*b as usize], &row[*a as usize]).then(a.cmp(b))
                };
                order.clear();
                order.extend(0..len as i64);
                order.select_nth_unstable_by(k - 1, rank);
                if sort_by(&progress, &mut order[..k], &rank).is_err() {
                    return;
                }
                out.copy_from_slice(&order[..k]);
            }
        })?;
        let chosen = indices.words::<i64>().iter().enumerate();
        cx.collect(indices.shape(), chosen.map(|(at, &index)| x[at / k * len + index as usize]))
    }
    let index_type = setup.get_or("index_type", DType::I32)?;
    kernel_with_outputs(move |args, cx| {
        let x = cx.widen(&args[0])?;
        let k = fixed_k.map_or_else(|| size(&*cx.widen(&args[1])?), Ok)?;
        let last = resolve_axis(-1, x.rank())?;
        let mut shape = Shape::from_slice(x.shape());
        let len = std::mem::replace(&mut shape[last], k);
        ensure!(k <= len, "k is {k}, but the last axis has only {len} elements");
        let mut indices = cx.allocate(DType::I64, &shape)?;
        let values = with_wide!(x.dtype(), T => typed::<T>(cx, &x, &mut indices, len, k))?;
        Ok([cx.cast(values, args[0].dtype())?, cx.cast(indices, index_type)?].into_iter().collect())
    })
}

/// The result is exact, as it is on TensorFlow's CPU.
fn approximate_top_k(setup: &Setup) -> Result<Kernel> {
    let (largest, axis) =
        (top_k(setup, Some(setup.get("k")?))?, setup.get_or("reduction_dimension", -1)?);
    let wants_largest = setup.get_or("is_max_k", true)?;
    // TensorFlow would give more candidates with `jit_compile` than without.
    let aggregates = setup.get_or("aggregate_to_topk", true)?;
    ensure!(aggregates, Unimplemented, "aggregate_to_topk=false is not supported");
    kernel_with_outputs(move |args, cx| {
        let (x, rank) = (&args[0], args[0].rank());
        ensure!(x.dtype().is_float(), "expected floats, got {}", x.summary());
        let mut order = Shape::from_iter(0..rank);
        order.swap(resolve_axis(axis, rank)?, rank.saturating_sub(1));
        let signed = |x: Tensor| match wants_largest {
            true => Ok(x),
            false => MUL.apply(cx, &x, &cx.cast(Tensor::scalar(-1), x.dtype())?),
        };
        let mut outputs = cx.call(&largest, vec![signed(transpose(cx, x, &order)?)?])?;
        outputs[0] = signed(std::mem::take(&mut outputs[0]))?;
        outputs.iter().map(|output| transpose(cx, output, &order)).collect()
    })
}

/// A tie counts in the target's favour. A row that is not all finite has no top.
fn in_top_k(cx: &Context, predictions: &Tensor, targets: &Tensor, k: i64) -> Result<Tensor> {
    let ([rows, classes], [count]) = (dims(predictions)?, dims(targets)?);
    ensure!(rows == count, "there are {rows} rows of predictions, but {count} targets");
    cx.spend(predictions.len())?;
    let scores = predictions.as_slice::<f32>()?;
    let is_in_top = |(row, target): (usize, i64)| {
        let row = &scores[row * classes..][..classes];
        let own = usize::try_from(target).ok().and_then(|target| row.get(target));
        own.is_some_and(|own| {
            row.iter().all(|score| score.is_finite())
                && (row.iter().filter(|score| *score > own).count() as i64) < k
        })
    };
    cx.collect(&[rows], targets.integers()?.into_iter().enumerate().map(is_in_top))
}

fn nth_element(setup: &Setup) -> Result<Kernel> {
    fn typed<T: Number>(cx: &Context, x: &Tensor, n: usize) -> Result<Tensor> {
        let (shape, len) = (&x.shape()[..x.rank() - 1], x.shape()[x.rank() - 1]);
        cx.spend(8 * x.len())?;
        let mut rows = cx.collect(x.shape(), x.words::<T>().iter().copied())?;
        let rows = rows.words_mut::<T>().chunks_mut(len);
        cx.collect(shape, rows.map(|row| *row.select_nth_unstable_by(n, ascending).1))
    }
    let reverse = setup.get_or("reverse", false)?;
    kernel(move |args, cx| {
        let (x, n) = (cx.widen(&args[0])?, size(&args[1])?);
        let len = x.shape()[resolve_axis(-1, x.rank())?];
        ensure!(n < len, "n is {n}, but the last axis has only {len} elements");
        let n = if reverse { len - 1 - n } else { n };
        cx.cast(with_wide!(x.dtype(), T => typed::<T>(cx, &x, n))?, args[0].dtype())
    })
}
