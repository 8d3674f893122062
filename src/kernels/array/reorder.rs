//! Ops that rotate or reverse elements along axes.

use super::gather::wide_indices;
use super::join::concat;
use super::rows::{check_indices, indices_where, pick};
use super::slice::split;
use super::strided::reverse;
use crate::error::{Result, ensure};
use crate::graph::RowRule;
use crate::kernels::base::{
    Args, Context, Kernel, Registry, Setup, dims, kernel, resolve_axis, strides_of,
};
use crate::tensor::Tensor;

pub fn register(ops: &mut Registry) {
    ops.add_plain("Roll", 3, roll).keeps_rows_apart(RowRule::AlongAxes { input: 2 });
    ops.add_plain("Reverse", 2, |args, cx| {
        let (x, marks) = (&args[0], args[1].as_slice::<bool>()?);
        ensure!(dims(&args[1])? == [x.rank()], "expected a flag for each of {} axes", x.rank());
        reverse(cx, x, indices_where(cx, x.rank(), &|axis| marks[axis])?.words())
    });
    ops.add("ReverseSequence", 2, reverse_sequence).keeps_rows_apart(RowRule::ReverseSequence);
}

fn roll(args: &mut Args, cx: &Context) -> Result<Tensor> {
    let mut x = args[0].clone();
    ensure!(
        x.rank() > 0 && args[1].rank() <= 1 && args[1].shape() == args[2].shape(),
        "expected a tensor with axes, and one shift for each axis that is given"
    );
    cx.spend(20 * args[1].len())?;
    let mut totals = vec![0; x.rank()];
    for (shift, axis) in args[1].integers()?.into_iter().zip(args[2].integers()?) {
        let axis = resolve_axis(axis, x.rank())?;
        let len = x.shape()[axis].max(1);
        totals[axis] = (totals[axis] + shift.rem_euclid(len as i64) as usize) % len;
    }
    for (axis, shift) in totals.into_iter().enumerate().filter(|(_, shift)| *shift > 0) {
        let parts = split(cx, &x, axis, [x.shape()[axis] - shift, shift].into_iter())?;
        x = concat(cx, &[&parts[1], &parts[0]], axis as i64)?;
    }
    Ok(x)
}

fn reverse_sequence(setup: &Setup) -> Result<Kernel> {
    let (time, batch): (usize, usize) = (setup.get("seq_dim")?, setup.get_or("batch_dim", 0)?);
    kernel(move |args, cx| {
        let (x, lengths) = (&args[0], wide_indices(cx, &args[1])?);
        ensure!(
            time != batch && time.max(batch) < x.rank(),
            "seq_dim and batch_dim must be two different axes of the input"
        );
        let (shape, strides) = (x.shape(), strides_of(x.shape()));
        ensure!(dims(&lengths)? == [shape[batch]], "expected {} lengths", shape[batch]);
        let lengths = lengths.words::<i64>();
        check_indices(cx, lengths, shape[time] + 1)?;
        pick(cx, x.clone(), x, &|at| {
            let along = |axis: usize| at / strides[axis] as usize % shape[axis];
            let (step, len) = (along(time) as isize, lengths[along(batch)] as isize);
            (step < len).then(|| at.wrapping_add_signed((len - 1 - 2 * step) * strides[time]))
        })
    })
}
