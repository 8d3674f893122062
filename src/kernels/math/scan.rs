//! Ops that go along one axis in order: running totals, arg-extrema and top-k.

use std::cmp::Ordering;

use crate::error::{Result, ensure};
use crate::kernels::base::{
    Context, Kernel, Number, Registry, Setup, around_axis, kernel, kernel_with_outputs,
    resolve_axis, size, with_wide,
};
use crate::tensor::{DType, Shape, Tensor};

pub fn register(ops: &mut Registry) {
    ops.add("Cumsum", 2, |setup| cumulative(setup, false));
    ops.add("Cumprod", 2, |setup| cumulative(setup, true));
    ops.add("ArgMax", 2, |setup| arg_extreme(setup, Ordering::Greater));
    ops.add("ArgMin", 2, |setup| arg_extreme(setup, Ordering::Less));
    // Sorted results are right for `sorted=false` too, which leaves the order open.
    ops.add("TopKV2", 2, top_k).outputs(&["values", "indices"]).hints(&["sorted"]);
}

fn cumulative(setup: &Setup, multiply: bool) -> Result<Kernel> {
    let (exclusive, reverse) = (setup.get_or("exclusive", false)?, setup.get_or("reverse", false)?);
    fn typed<T: Number>(
        x: &[T],
        y: &mut [T],
        len: usize,
        inner: usize,
        [multiply, exclusive, reverse]: [bool; 3],
    ) {
        for (x, y) in x.chunks(len * inner).zip(y.chunks_mut(len * inner)) {
            for column in 0..inner {
                let mut total = if multiply { T::ONE } else { T::ZERO };
                for step in 0..len {
                    let at = if reverse { len - 1 - step } else { step } * inner + column;
                    let next = if multiply { total.times(x[at]) } else { total.plus(x[at]) };
                    (y[at], total) = (if exclusive { total } else { next }, next);
                }
            }
        }
    }
    kernel(move |args, cx| {
        let x = cx.widen(&args[0])?;
        let (_, len, inner) = around_axis(x.shape(), resolve_axis(args[1].integer()?, x.rank())?);
        let mut y = cx.allocate(x.dtype(), x.shape())?;
        if !x.is_empty() {
            with_wide!(x.dtype(), T => {
                typed::<T>(x.words(), y.words_mut(), len, inner, [multiply, exclusive, reverse])
            });
        }
        cx.cast(y, args[0].dtype())
    })
}

fn arg_extreme(setup: &Setup, better: Ordering) -> Result<Kernel> {
    fn typed<T: Number>(
        cx: &Context,
        x: &[T],
        y: &mut [i64],
        len: usize,
        inner: usize,
        better: Ordering,
    ) -> Result<()> {
        let worst = if better == Ordering::Greater { T::LOWEST } else { T::HIGHEST };
        cx.fill(y, 1, len, &|start, y| {
            for (y, at) in y.iter_mut().zip(start..) {
                let values =
                    x[at / inner * len * inner + at % inner..].iter().step_by(inner).take(len);
                let keep_best = |best: (T, i64), (&value, index): (&T, i64)| {
                    if value.partial_cmp(&best.0) == Some(better) { (value, index) } else { best }
                };
                *y = values.zip(0..).fold((worst, 0), keep_best).1;
            }
        })
    }
    let dtype = setup.get_or("output_type", DType::I64)?;
    kernel(move |args, cx| {
        let x = if args[0].dtype() == DType::Bool {
            cx.cast(args[0].clone(), DType::I32)?
        } else {
            cx.widen_owned(args[0].clone())?
        };
        let axis = resolve_axis(args[1].integer()?, x.rank())?;
        let (_, len, inner) = around_axis(x.shape(), axis);
        ensure!(len > 0, "axis {axis} is empty");
        let mut shape = Shape::from_slice(x.shape());
        shape.remove(axis);
        let mut y = cx.allocate(DType::I64, &shape)?;
        with_wide!(x.dtype(), T => typed::<T>(cx, x.words(), y.words_mut(), len, inner, better))?;
        cx.cast(y, dtype)
    })
}

fn top_k(setup: &Setup) -> Result<Kernel> {
    fn typed<T: Number>(
        cx: &Context,
        x: &Tensor,
        indices: &mut Tensor,
        len: usize,
        k: usize,
    ) -> Result<Tensor> {
        let x = x.words::<T>();
        cx.fill(indices.words_mut::<i64>(), k, 8 * len / k.max(1), &|start, out| {
            let mut order = Vec::with_capacity(len);
            for (out, row) in out.chunks_mut(k).zip(x[start / k * len..].chunks(len)) {
                // NaN counts as the largest, and ties go to the lower index.
                let rank = |a: &i64, b: &i64| {
                    let (left, right) = (row[*a as usize], row[*b as usize]);
                    right
                        .partial_cmp(&left)
                        .unwrap_or_else(|| right.is_nan().cmp(&left.is_nan()))
                        .then(a.cmp(b))
                };
                order.clear();
                order.extend(0..len as i64);
                order.select_nth_unstable_by(k - 1, rank);
                order[..k].sort_unstable_by(rank);
                out.copy_from_slice(&order[..k]);
            }
        })?;
        let chosen = indices.words::<i64>().iter().enumerate();
        cx.collect(indices.shape(), chosen.map(|(at, &index)| x[at / k * len + index as usize]))
    }
    let index_type = setup.get_or("index_type", DType::I32)?;
    kernel_with_outputs(move |args, cx| {
        let (x, k) = (cx.widen(&args[0])?, size(&*cx.widen(&args[1])?)?);
        let last = resolve_axis(-1, x.rank())?;
        let mut shape = Shape::from_slice(x.shape());
        let len = std::mem::replace(&mut shape[last], k);
        ensure!(k <= len, "k is {k}, but the last axis has only {len} elements");
        let mut indices = cx.allocate(DType::I64, &shape)?;
        let values = with_wide!(x.dtype(), T => typed::<T>(cx, &x, &mut indices, len, k))?;
        Ok([cx.cast(values, args[0].dtype())?, cx.cast(indices, index_type)?].into_iter().collect())
    })
}
