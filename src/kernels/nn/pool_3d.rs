//! Pooling over volumes.

use super::channelwise::{Combine, slide};
use super::volume::Volume;
use super::window::Axis;
use crate::error::Result;
use crate::graph::RowRule;
use crate::kernels::base::{Context, Registry, dims, kernel};
use crate::kernels::linalg::Epilogue;
use crate::tensor::Tensor;

pub fn register(ops: &mut Registry) {
    for (name, combine) in [("MaxPool3D", Combine::Max), ("AvgPool3D", Combine::Mean)] {
        ops.add(name, 1, move |setup| {
            let volume = Volume::parse(setup, 5)?;
            let taps = volume.attribute(setup, "ksize")?;
            kernel(move |args, cx| pool(cx, &volume, taps, combine, &args[0]))
        })
        .keeps_rows_apart(RowRule::BATCH);
    }
}

/// Pools each plane, and then across the planes.
fn pool(
    cx: &Context,
    volume: &Volume,
    taps: [usize; 3],
    combine: Combine,
    x: &Tensor,
) -> Result<Tensor> {
    let (dtype, x) = (x.dtype(), volume.enter(cx, x)?);
    let windows = volume.windows(dims(&x)?, taps)?;
    let ([n, d, h, w, c], [deep, down, across]) = (windows.input(), windows.axes);
    let pass = |x: Tensor, axes: [Axis; 2]| {
        let shape = [x.shape()[0], axes[0].output, axes[1].output, c];
        Epilogue::default()
            .produce(cx, x.dtype(), &shape, |out, none| slide(cx, &x, axes, combine, out, none))
    };
    let mut y = pass(x.reshape([n * d, h, w, c])?, [down, across])?;
    if deep.taps > 1 || deep.stride > 1 {
        let pixels = down.output * across.output;
        let each =
            Axis { input: pixels, output: pixels, taps: 1, stride: 1, dilation: 1, before: 0 };
        y = pass(y.reshape([n, d, pixels, c])?, [deep, each])?;
    }
    volume.leave(cx, y.reshape(windows.output(c))?, dtype)
}
