//! Rules for reductions, and for what is made of them.

use super::array::Array;
use super::elementwise::along_channels;
use super::indexing::take;
use super::rules::{Op, Rules};
use super::windows::{WindowAxis, reduce_window};
use crate::error::{Result, ensure};
use crate::kernels::DEFAULT_EPSILON;
use crate::pjrt::ffi::Type;
use crate::tensor::DType;

pub const RULES: Rules = &[
    (&["Sum"], |op| over_axes(op, "add")),
    (&["Prod"], |op| over_axes(op, "multiply")),
    (&["Max"], |op| over_axes(op, "maximum")),
    (&["Min"], |op| over_axes(op, "minimum")),
    (&["All"], |op| over_axes(op, "and")),
    (&["Any"], |op| over_axes(op, "or")),
    (&["Mean"], |op| {
        let x = op.wide(0)?;
        let is_narrow = x.dtype().is_integer() && x.dtype() != DType::U64;
        Ok(vec![mean(if is_narrow { x.convert(DType::I64) } else { x }, &op.axes(1, x)?)])
    }),
    (&["L2Loss"], |op| {
        let x = op.wide(0)?;
        Ok(vec![(x * x).reduce("add", &Vec::from_iter(0..x.rank())) / 2.0])
    }),
    (&["ArgMax"], |op| arg_extreme(op, "maximum")),
    (&["ArgMin"], |op| arg_extreme(op, "minimum")),
    (&["Cumsum"], |op| cumulative(op, "add")),
    (&["Cumprod"], |op| cumulative(op, "multiply")),
    (&["TopKV2"], top_k),
    (&["Softmax", "LogSoftmax"], softmax),
    (&["FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"], batch_norm),
];

fn over_axes<'m>(op: &Op<'_, 'm>, combine: &str) -> Result<Vec<Array<'m>>> {
    let x = op.wide(0)?;
    Ok(vec![x.reduce(combine, &op.axes(1, x)?)])
}

fn mean<'m>(x: Array<'m>, axes: &[usize]) -> Array<'m> {
    let sum = x.reduce("add", axes);
    sum / (x.count() / sum.count()) as f64
}

/// The first of equal elements wins, and NaN never wins.
fn arg_extreme<'m>(op: &Op<'_, 'm>, combine: &str) -> Result<Vec<Array<'m>>> {
    let x = op.wide(0)?;
    let (x, axis) = (x.is_nan().select(x.neutral(combine), x), op.axes(1, x)?);
    let positions = x.module.iota(DType::I64, &x.shape(), axis[0]);
    let is_best = x.compare("EQ", x.reduce(combine, &axis));
    Ok(vec![is_best.select(positions, f64::INFINITY).reduce("minimum", &axis)])
}

/// Lowers a scan as a `reduce_window`. Compilers recognize the pattern, and do not take quadratic
/// time over it.
fn cumulative<'m>(op: &Op<'_, 'm>, combine: &str) -> Result<Vec<Array<'m>>> {
    let x = op.wide(0)?;
    let (axis, side) = (op.axes(1, x)?[0], usize::from(op.attr("reverse", false)?));
    let (len, mut window_axes) = (x.shape()[axis], vec![WindowAxis::NONE; x.rank()]);
    (window_axes[axis].taps, window_axes[axis].margins[side]) = (len, len as i64 - 1);
    let totals = reduce_window(x, combine, x.neutral(combine), &window_axes, op.shape());
    if !op.attr("exclusive", false)? {
        return Ok(vec![totals]);
    }
    let mut margins = vec![[0, 0]; x.rank()];
    margins[axis][side] = 1;
    Ok(vec![totals.pad(&margins, x.neutral(combine)).slice(axis, side, len)])
}

/// Ties go to the lower index, and NaN counts as the largest unless only one element is wanted.
fn top_k<'m>(op: &Op<'_, 'm>) -> Result<Vec<Array<'m>>> {
    let x = op.wide(0)?;
    let (module, [len, k]) = (x.module, [&x.shape()[..], op.shape()].map(|it| it[it.len() - 1]));
    ensure!(i32::try_from(len).is_ok(), Unimplemented, "its rows are too long");
    let (rows, mut keys) = (x.count() / len, x.reshape(&[x.count() / len, len]));
    // `top_k` goes by the bits, which tell the zeros apart and put a negative NaN lowest.
    if x.dtype().is_float() {
        let nan = keys.like(f64::NAN.copysign(if k == 1 { -1.0 } else { 1.0 }));
        keys = keys.is_nan().select(nan, keys.compare("EQ", 0.0).select(keys.like(0.0), keys));
    }
    let results = [x.dtype(), DType::I32].map(|dtype| Type::new(dtype, &[rows, k]));
    let indices = module.emit("chlo.top_k", &[keys], &[], &format!("k = {k} : i64"), &results)[1];
    let starts = module.iota(DType::I64, &[rows, k], 0) * len as f64;
    Ok(vec![take(x.reshape(&[x.count()]), 0, starts + indices.convert(DType::I64)), indices])
}

fn softmax<'m>(op: &Op<'_, 'm>) -> Result<Vec<Array<'m>>> {
    let x = op.wide(0)?;
    let last = [x.rank() - 1];
    let shifted = x - x.reduce("maximum", &last);
    let powers = shifted.unary("exponential");
    let sum = powers.reduce("add", &last);
    Ok(vec![if op.kind() == "Softmax" { powers / sum } else { shifted - sum.unary("log") }])
}

fn batch_norm<'m>(op: &Op<'_, 'm>) -> Result<Vec<Array<'m>>> {
    let (x, scale, offset) = (op.wide(0)?, op.input(1)?, op.input(2)?);
    let (used, running) = if op.attr("is_training", true)? {
        let channel = if op.is_channels_first()? { 1 } else { x.rank() - 1 };
        let others = Vec::from_iter((0..x.rank()).filter(|&axis| axis != channel));
        let centre = mean(x, &others);
        let variance = mean((x - centre) * (x - centre), &others);
        let [centre, variance] = [centre, variance].map(|it| it.reshape(&scale.shape()));
        let count = (x.count() / scale.count()) as f64;
        let factor = f64::from(op.attr("exponential_avg_factor", 1.0f32)?);
        let blend = |index: usize, new: Array<'m>| match factor {
            1.0 => Ok(new),
            _ => op.input(index).map(|old| old * (1.0 - factor) + new * factor),
        };
        (
            [centre, variance],
            [blend(3, centre)?, blend(4, variance * (count / (count - 1.0).max(1.0)))?],
        )
    } else {
        let given = [op.input(3)?, op.input(4)?];
        (given, given)
    };
    let epsilon = f64::from(op.attr("epsilon", DEFAULT_EPSILON)?);
    let scale = scale / (used[1] + epsilon).unary("sqrt");
    let y = (x - along_channels(op, used[0])?) * along_channels(op, scale)?
        + along_channels(op, offset)?;
    Ok([y].into_iter().chain(running).chain(used).chain([scale.like(0.0)]).collect())
}
