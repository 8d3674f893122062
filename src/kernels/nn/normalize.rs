//! Bias, batch normalisation and softmax.

use rten_vecmath::LogSoftmax;

use crate::error::{Result, bail, ensure};
use crate::graph::RowRule;
use crate::kernels::base::{
    Args, Context, Kernel, Outputs, Registry, Setup, kernel, kernel_with_outputs, resolve_axis,
};
use crate::kernels::math::{ADD, MUL, Reduction, SQUARED_DIFFERENCE, SUB, map_rows, softmax_rows};
use crate::tensor::{DType, Shape, Tensor};

pub const DEFAULT_EPSILON: f32 = 0.0001;
const BATCH_NORM_OUTPUTS: &[&str] =
    &["y", "batch_mean", "batch_variance", "reserve_space_1", "reserve_space_2", "reserve_space_3"];

pub fn register(ops: &mut Registry) {
    for name in ["BiasAdd", "BiasAddV1"] {
        ops.add(name, 2, |setup| {
            let axis = channel_axis(setup)?;
            kernel(move |args, cx| {
                ensure!(args[0].rank() >= 2, "the input must have at least two dimensions");
                ADD.apply(cx, &args[0], &along_channels(&args[1], &args[0], axis)?)
            })
        })
        .keeps_rows_apart(RowRule::BiasAdd);
    }
    ops.add("FusedBatchNorm", 5, batch_norm)
        .outputs(&BATCH_NORM_OUTPUTS[..5])
        .keeps_rows_apart(RowRule::BatchNorm);
    ops.add("FusedBatchNormV2", 5, batch_norm)
        .outputs(&BATCH_NORM_OUTPUTS[..5])
        .keeps_rows_apart(RowRule::BatchNorm);
    ops.add("FusedBatchNormV3", 5, batch_norm)
        .outputs(BATCH_NORM_OUTPUTS)
        .keeps_rows_apart(RowRule::BatchNorm);
    ops.add("BatchNormWithGlobalNormalization", 5, global_norm).keeps_rows_apart(RowRule::BATCH);
    ops.add_plain("Softmax", 1, softmax::<false>).keeps_rows_apart(RowRule::LAST_AXIS);
    ops.add_plain("LogSoftmax", 1, softmax::<true>).keeps_rows_apart(RowRule::LAST_AXIS);
}

pub fn channel_axis(setup: &Setup) -> Result<i64> {
    setup.choice("data_format", &[("NHWC", -1), ("NDHWC", -1), ("NCHW", 1), ("NCDHW", 1)])
}

/// Shapes a vector so that it broadcasts along one axis of `x`.
pub fn along_channels(vector: &Tensor, x: &Tensor, axis: i64) -> Result<Tensor> {
    let axis = resolve_axis(axis, x.rank())?;
    ensure!(
        vector.shape() == [x.shape()[axis]],
        "expected a value for each of {} channels, got {}",
        x.shape()[axis],
        vector.summary()
    );
    let mut shape = Shape::from_elem(1, x.rank() - axis);
    shape[0] = vector.len();
    vector.clone().reshape(shape)
}

fn batch_norm(setup: &Setup) -> Result<Kernel> {
    let (axis, outputs) = (channel_axis(setup)?, setup.node.outputs);
    let (epsilon, training) =
        (setup.get_or("epsilon", DEFAULT_EPSILON)?, setup.get_or("is_training", true)?);
    let factor = setup.get_or("exponential_avg_factor", 1.0f32)?;
    kernel_with_outputs(move |args, cx| {
        let x = &*cx.widen(&args[0])?;
        ensure!(matches!(x.rank(), 4 | 5), "the input must have four or five dimensions");
        let (channel, spread) =
            (resolve_axis(axis, x.rank())?, |vector: &Tensor| along_channels(vector, x, axis));
        let flat = |tensor: Tensor| tensor.reshape([x.shape()[channel]]);
        let (mut mean, mut variance) = (args[3].clone(), args[4].clone());
        let mut running = [mean.clone(), variance.clone()];
        if training {
            let reduced: Vec<bool> = (0..x.rank()).map(|axis| axis != channel).collect();
            mean = flat(Reduction::Mean.apply(cx, x, &reduced)?)?;
            variance = flat(Reduction::Mean.apply(
                cx,
                &SQUARED_DIFFERENCE.apply(cx, x, &spread(&mean)?)?,
                &reduced,
            )?)?;
            let count = (x.len() / x.shape()[channel].max(1)) as f32;
            let times = |tensor: &Tensor, by: f32| MUL.apply(cx, tensor, &Tensor::scalar(by));
            let unbiased = times(&variance, count / (count - 1.0).max(1.0))?;
            for (old, new) in running.iter_mut().zip([mean.clone(), unbiased]) {
                *old = if factor == 1.0 {
                    new
                } else {
                    ADD.apply(cx, &times(old, 1.0 - factor)?, &times(&new, factor)?)?
                };
            }
        }
        let scales = spread(&args[1])?;
        let scales = scales
            .as_slice::<f32>()?
            .iter()
            .zip(spread(&variance)?.as_slice::<f32>()?)
            .map(|(scale, variance)| scale / (variance + epsilon).sqrt())
            .collect::<Vec<_>>();
        let centred = SUB.apply(cx, x, &spread(&mean)?)?;
        let scaled = MUL.apply(cx, &centred, &spread(&scales.into())?)?;
        cx.release(centred);
        let y = cx.cast(ADD.apply(cx, &scaled, &spread(&args[2])?)?, args[0].dtype())?;
        cx.release(scaled);
        let all = [y].into_iter().chain(running).chain([mean, variance, Tensor::scalar(0.0f32)]);
        Ok(all.take(outputs).collect::<Outputs>())
    })
}

/// The inputs are the images, the mean, the variance, the offset and the scale.
fn global_norm(setup: &Setup) -> Result<Kernel> {
    let epsilon = Tensor::scalar(setup.get::<f32>("variance_epsilon")?);
    let is_scaled: bool = setup.get("scale_after_normalization")?;
    kernel(move |args, cx| {
        let x = &args[0];
        ensure!(
            x.rank() == 4 && x.dtype().is_float(),
            "expected images of floats, got {}",
            x.summary()
        );
        let input = |index: usize| along_channels(&args[index], x, -1);
        let variance = ADD.apply(cx, &input(2)?, &cx.cast(epsilon.clone(), x.dtype())?)?;
        let invert = |all: &mut [f64]| all.iter_mut().for_each(|it| *it = it.sqrt().recip());
        let mut scale =
            cx.cast(map_rows(cx, cx.cast(variance, DType::F64)?, 1, 8, &invert)?, x.dtype())?;
        if is_scaled {
            scale = MUL.apply(cx, &scale, &input(4)?)?;
        }
        let scaled = MUL.apply(cx, &SUB.apply(cx, x, &input(1)?)?, &scale)?;
        ADD.apply(cx, &scaled, &input(3)?)
    })
}

fn softmax<const LOG: bool>(args: &mut Args, cx: &Context) -> Result<Tensor> {
    let (dtype, simd) = (args[0].dtype(), cx.simd);
    let len = args[0].shape()[resolve_axis(-1, args[0].rank())?];
    let x = cx.widen_owned(args.take(0))?;
    let y = match x.dtype() {
        DType::F32 => map_rows(cx, x, len, 4, &|rows: &mut [f32]| {
            if LOG {
                rows.chunks_mut(len).for_each(|row| _ = simd.run(LogSoftmax::new_mut(row)));
            } else {
                softmax_rows(simd, rows, len);
            }
        }),
        DType::F64 => map_rows(cx, x, len, 32, &|rows: &mut [f64]| {
            for row in rows.chunks_mut(len) {
                let max = row.iter().copied().fold(f64::NEG_INFINITY, f64::max);
                let sum: f64 = row.iter().map(|x| (x - max).exp()).sum();
                row.iter_mut().for_each(|x| {
                    *x = if LOG { *x - max - sum.ln() } else { (*x - max).exp() / sum }
                });
            }
        }),
        _ => bail!(InvalidArgument, "expected floats"),
    };
    cx.cast(y?, dtype)
}
