//! Softmax cross entropy, which gives its gradient along with the loss.

use super::floats::doubles;
use crate::error::{Result, bail, ensure};
use crate::graph::RowRule;
use crate::kernels::array::filled;
use crate::kernels::base::{
    Args, Context, Outputs, Registry, broadcast_shape, dims, kernel_with_outputs, same_dtype,
};
use crate::kernels::math::{MUL, SUB, map_rows};
use crate::tensor::{DType, Tensor};

pub fn register(ops: &mut Registry) {
    ops.add("SoftmaxCrossEntropyWithLogits", 2, |_| kernel_with_outputs(dense))
        .outputs(&["loss", "backprop"])
        .keeps_rows_apart(RowRule::InnerAxes { inputs: 2, axes: 1 })
        .fixed_shape();
    ops.add("SparseSoftmaxCrossEntropyWithLogits", 2, |_| kernel_with_outputs(sparse))
        .outputs(&["loss", "backprop"])
        .keeps_rows_apart(RowRule::batch_of(2))
        .fixed_shape();
}

fn log_softmax(cx: &Context, logits: Tensor, classes: usize) -> Result<Tensor> {
    map_rows(cx, logits, classes, 16, &|rows: &mut [f64]| {
        for row in rows.chunks_mut(classes) {
            let max = row.iter().copied().fold(f64::NEG_INFINITY, f64::max);
            let log_sum = row.iter().map(|x| (x - max).exp()).sum::<f64>().ln();
            row.iter_mut().for_each(|x| *x = *x - max - log_sum);
        }
    })
}

fn exp(cx: &Context, x: Tensor) -> Result<Tensor> {
    map_rows(cx, x, 1, 16, &|values: &mut [f64]| values.iter_mut().for_each(|x| *x = x.exp()))
}

fn outputs(cx: &Context, both: [Tensor; 2], dtype: DType) -> Result<Outputs> {
    both.into_iter().map(|tensor| cx.cast(tensor, dtype)).collect()
}

fn dense(args: &mut Args, cx: &Context) -> Result<Outputs> {
    same_dtype(&args[0], &args[1])?;
    let shape @ &[batch, classes] = &broadcast_shape(args[0].shape(), args[1].shape())?[..] else {
        bail!(InvalidArgument, "the logits and labels must broadcast to a matrix");
    };
    let (mut logits, labels) = (doubles(cx, &args[0])?, doubles(cx, &args[1])?);
    if logits.shape() != shape {
        logits = MUL.apply(cx, &logits, &filled(cx, shape, &Tensor::scalar(1.0f64))?)?;
    }
    let logs = log_softmax(cx, logits, classes)?;
    let terms = MUL.apply(cx, &logs, &labels)?;
    let loss = |row: usize| -terms.words::<f64>()[row * classes..][..classes].iter().sum::<f64>();
    let losses = cx.collect(&[batch], (0..batch).map(loss))?;
    outputs(cx, [losses, SUB.apply(cx, &exp(cx, logs)?, &labels)?], args[0].dtype())
}

fn sparse(args: &mut Args, cx: &Context) -> Result<Outputs> {
    let ([batch, classes], labels) = (dims(&args[0])?, args[1].integers()?);
    ensure!(args[1].shape() == [batch], "expected {batch} labels, got {}", args[1].summary());
    ensure!(classes > 0, "there must be at least one class");
    if let Some(label) = labels.iter().find(|label| !(0..classes as i64).contains(label)) {
        bail!(InvalidArgument, "label {label} is not one of {classes} classes");
    }
    let places = labels.iter().enumerate().map(|(row, &label)| row * classes + label as usize);
    let logs = log_softmax(cx, doubles(cx, &args[0])?, classes)?;
    let losses = cx.collect(&[batch], places.clone().map(|at| -logs.words::<f64>()[at]))?;
    let mut gradient = exp(cx, logs)?;
    let values = gradient.words_mut::<f64>();
    places.for_each(|at| values[at] -= 1.0);
    outputs(cx, [losses, gradient], args[0].dtype())
}
