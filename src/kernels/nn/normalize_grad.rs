//! The gradients of bias and of batch normalisation.

use super::normalize::{DEFAULT_EPSILON, along_channels, channel_axis};
use crate::error::{Result, ensure};
use crate::kernels::base::{
    Context, Kernel, Registry, Setup, kernel, kernel_with_outputs, resolve_axis, same_dtype,
};
use crate::kernels::math::{MUL, Reduction, SUB};
use crate::tensor::Tensor;

pub fn register(ops: &mut Registry) {
    ops.add("BiasAddGrad", 1, |setup| {
        let axis = channel_axis(setup)?;
        kernel(move |args, cx| {
            ensure!(args[0].rank() >= 2, "the gradient must have at least two dimensions");
            sum_by_channel(cx, &args[0], axis)
        })
    });
    for (name, inputs, spare) in [
        ("FusedBatchNormGrad", 5, ["reserve_space_3", "reserve_space_4"]),
        ("FusedBatchNormGradV2", 5, ["reserve_space_3", "reserve_space_4"]),
        ("FusedBatchNormGradV3", 6, ["reserve_space_4", "reserve_space_5"]),
    ] {
        let outputs = ["x_backprop", "scale_backprop", "offset_backprop", spare[0], spare[1]];
        ops.add(name, inputs, batch_norm_gradient).outputs(&outputs);
    }
}

fn sum_by_channel(cx: &Context, x: &Tensor, axis: i64) -> Result<Tensor> {
    let channel = resolve_axis(axis, x.rank())?;
    let reduced: Vec<bool> = (0..x.rank()).map(|axis| axis != channel).collect();
    Reduction::Sum.apply(cx, x, &reduced)?.reshape([x.shape()[channel]])
}

fn batch_norm_gradient(setup: &Setup) -> Result<Kernel> {
    let axis = channel_axis(setup)?;
    let (epsilon, training) =
        (setup.get_or("epsilon", DEFAULT_EPSILON)?, setup.get_or("is_training", true)?);
    kernel_with_outputs(move |args, cx| {
        same_dtype(&args[0], &args[1])?;
        let (dy, x) = (&*cx.widen(&args[0])?, &*cx.widen(&args[1])?);
        ensure!(matches!(x.rank(), 4 | 5), "the input must have four or five dimensions");
        ensure!(x.shape() == dy.shape(), "the input and the gradient differ in shape");
        let spread = |vector: &Tensor| along_channels(vector, x, axis);
        let (scale, variance) = (spread(&args[2])?, spread(&args[4])?);
        let inverses =
            variance.as_slice::<f32>()?.iter().map(|value| (value + epsilon).sqrt().recip());
        let inverse_deviation = cx.collect(variance.shape(), inverses)?;
        let normal = MUL.apply(cx, &SUB.apply(cx, x, &spread(&args[3])?)?, &inverse_deviation)?;
        let of_scale = sum_by_channel(cx, &MUL.apply(cx, dy, &normal)?, axis)?;
        let of_offset = sum_by_channel(cx, dy, axis)?;
        let mut dx = dy.clone();
        if training {
            // Each input also moved the mean and the variance.
            let share = Tensor::scalar(scale.len() as f32 / x.len() as f32);
            let mean = |sum: &Tensor| spread(&MUL.apply(cx, sum, &share)?);
            dx = SUB.apply(cx, &dx, &mean(&of_offset)?)?;
            dx = SUB.apply(cx, &dx, &MUL.apply(cx, &normal, &mean(&of_scale)?)?)?;
        }
        let dx = MUL.apply(cx, &dx, &MUL.apply(cx, &scale, &inverse_deviation)?)?;
        let gradients = [cx.cast(dx, args[0].dtype())?, of_scale, of_offset];
        Ok(gradients.into_iter().chain([Tensor::default(), Tensor::default()]).collect())
    })
}
