//! Ops that find which interval a value falls in.

use super::rows::tally;
use crate::error::{Result, bail, ensure};
use crate::graph::RowRule;
use crate::kernels::base::{
    Context, Kernel, Number, Registry, Setup, dims, kernel, same_dtype, size, with_wide,
};
use crate::tensor::{DType, Tensor};

pub fn register(ops: &mut Registry) {
    ops.add("Bucketize", 1, |setup| {
        let boundaries: Vec<f32> = setup.get("boundaries")?;
        ensure!(boundaries.is_sorted(), "the boundaries must be sorted");
        let boundaries = Tensor::from(boundaries);
        kernel(move |args, cx| {
            // Integers too are compared as float32, as in TensorFlow.
            let dtype = if args[0].dtype() == DType::F64 { DType::F64 } else { DType::F32 };
            let (sorted, x) =
                (cx.cast(boundaries.clone(), dtype)?, cx.cast(args[0].clone(), dtype)?);
            cx.cast(search(cx, &sorted, &x, 1, true)?, DType::I32)
        })
    })
    .elementwise();
    ops.add("LowerBound", 2, |setup| bound(setup, false)).keeps_rows_apart(RowRule::batch_of(2));
    ops.add("UpperBound", 2, |setup| bound(setup, true)).keeps_rows_apart(RowRule::batch_of(2));
    ops.add("HistogramFixedWidth", 3, histogram).fixed_shape();
}

fn bound(setup: &Setup, after_equals: bool) -> Result<Kernel> {
    let dtype = setup.get_or("out_type", DType::I32)?;
    kernel(move |args, cx| {
        same_dtype(&args[0], &args[1])?;
        let ([rows, _], [value_rows, _]) = (dims(&args[0])?, dims(&args[1])?);
        ensure!(rows == value_rows, "{rows} sorted rows do not match {value_rows} rows of values");
        cx.cast(
            search(cx, &*cx.widen(&args[0])?, &*cx.widen(&args[1])?, rows, after_equals)?,
            dtype,
        )
    })
}

/// Finds where each value would go in its own row of `sorted`.
fn search(
    cx: &Context,
    sorted: &Tensor,
    values: &Tensor,
    rows: usize,
    after_equals: bool,
) -> Result<Tensor> {
    fn place<T: Number>(sorted: &[T], value: T, after_equals: bool) -> i64 {
        sorted.partition_point(|&entry| match after_equals {
            true => !value.lt(&entry),
            false => entry < value,
        }) as i64
    }
    let mut out = cx.allocate(DType::I64, values.shape())?;
    let (len, per_row) = (sorted.len() / rows.max(1), values.len() / rows.max(1));
    let work = 4 * (len + 2).ilog2() as usize;
    with_wide!(values.dtype(), T => cx.fill(out.words_mut::<i64>(), 1, work, &|start, out| {
        let (sorted, values) = (sorted.words::<T>(), values.words::<T>());
        for (out, at) in out.iter_mut().zip(start..) {
            *out = place(&sorted[at / per_row * len..][..len], values[at], after_equals);
        }
    }))?;
    Ok(out)
}

fn histogram(setup: &Setup) -> Result<Kernel> {
    let dtype = setup.get_or("dtype", DType::I32)?;
    kernel(move |args, cx| {
        same_dtype(&args[0], &args[1])?;
        let (values, range) =
            (cx.cast(args[0].clone(), DType::F64)?, cx.cast(args[1].clone(), DType::F64)?);
        let (&[low, high], bins @ 1..) = (range.words::<f64>(), size(&args[2])?) else {
            bail!(InvalidArgument, "expected a range of two numbers and at least one bin")
        };
        ensure!(low.lt(&high), "the range from {low} to {high} is empty");
        let (values, step) = (values.words::<f64>(), high / bins as f64 - low / bins as f64);
        cx.spend(4 * values.len())?;
        ensure!(!values.iter().any(|value| value.is_nan()), "a histogram cannot count NaN");
        let bin = |value: &f64| (((value - low) / step) as i64).clamp(0, bins as i64 - 1);
        let ids = cx.collect(&[values.len()], values.iter().map(bin))?;
        cx.cast(tally(cx, ids.words(), bins)?, dtype)
    })
}
