//! Ops on the bits of numbers.

use super::binary::{Binary, MAXIMUM, MINIMUM, floats, integers, run};
use crate::error::{Result, ensure};
use crate::kernels::base::{Args, Context, Registry};
use crate::tensor::{DType, Tensor};

pub fn register(ops: &mut Registry) {
    ops.add_plain("Invert", 1, |args, cx| {
        bytes_per_integer(&args[0])?;
        let mut y = cx.allocate(args[0].dtype(), args[0].shape())?;
        y.raw_mut()?.iter_mut().zip(args[0].raw()?).for_each(|(y, x)| *y = !x);
        Ok(y)
    })
    .elementwise();
    ops.add_plain("PopulationCount", 1, |args, cx| {
        let integers = args[0].raw()?.chunks(bytes_per_integer(&args[0])?);
        let ones = |bytes: &[u8]| bytes.iter().map(|byte| byte.count_ones() as u8).sum::<u8>();
        cx.collect(args[0].shape(), integers.map(ones))
    })
    .elementwise();
    ops.add_plain("LeftShift", 2, |args, cx| shift(args, cx, integers!(|a, b| a << b)))
        .elementwise();
    ops.add_plain("RightShift", 2, |args, cx| shift(args, cx, integers!(|a, b| a >> b)))
        .elementwise();
    ops.add_plain("NextAfter", 2, |args, cx| {
        let dtype = args[0].dtype();
        ensure!(matches!(dtype, DType::F32 | DType::F64), "expected float32 or float64");
        let next = floats!(|a, b| match a.partial_cmp(&b) {
            Some(std::cmp::Ordering::Less) => a.next_up(),
            Some(std::cmp::Ordering::Greater) => a.next_down(),
            Some(std::cmp::Ordering::Equal) => b,
            None => a + b,
        });
        next.apply(cx, &args[0], &args[1])
    })
    .elementwise();
}

fn bytes_per_integer(x: &Tensor) -> Result<usize> {
    ensure!(x.dtype().is_integer(), "expected integers, got {}", x.summary());
    Ok(x.dtype().footprint())
}

/// A distance that is negative or too far is the nearest one that is possible.
fn shift(args: &Args, cx: &Context, op: Binary) -> Result<Tensor> {
    let bound = |bits: usize| cx.cast(Tensor::scalar(bits as u8), args[1].dtype());
    let furthest = bound(8 * bytes_per_integer(&args[1])? - 1)?;
    let distance = MAXIMUM.apply(cx, &MINIMUM.apply(cx, &args[1], &furthest)?, &bound(0)?)?;
    op.apply(cx, &args[0], &distance)
}
