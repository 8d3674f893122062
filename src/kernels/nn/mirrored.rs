//! Convolutions of a mirrored and perhaps resized image, which `optimize_for_inference` writes as one op.

use crate::error::{Result, ensure};
use crate::graph::{RowRule, SizeInputs};
use crate::kernels::array::gather;
use crate::kernels::base::{Args, Context, Kernel, Registry, Setup, dims, kernel};
use crate::kernels::image::{ResizeGrid, resized_axes};
use crate::kernels::math::{ADD, MUL, SUB};
use crate::tensor::Tensor;

pub fn register(ops: &mut Registry) {
    for (name, resizes) in [("FusedPadConv2D", false), ("FusedResizeAndPadConv2D", true)] {
        let parts = ["MirrorPad", "Conv2D"].map(|op| ops.builder(op));
        ops.add(name, 3 + usize::from(resizes), move |setup| {
            mirrored(setup, resizes, parts[0](setup)?, parts[1](setup)?)
        })
        .keeps_rows_apart(RowRule::BATCH)
        .takes_sizes(SizeInputs::At(1))
        .heavy();
    }
}

fn mirrored(setup: &Setup, resizes: bool, pad: Kernel, convolve: Kernel) -> Result<Kernel> {
    let grid = ResizeGrid::by_corners(setup.get_or("resize_align_corners", false)?);
    kernel(move |args, cx| {
        let (paddings, filter) = (&args[args.len() - 2], &args[args.len() - 1]);
        let ([.., channels], [_, _, depth, _]) = (dims::<4>(&args[0])?, dims(filter)?);
        ensure!(args[0].dtype().is_float(), "expected floats, got {}", args[0].summary());
        ensure!(channels == depth, "the filter does not fit {channels} channels");
        ensure!(
            matches!(paddings.integers()?[..], [0, 0, _, _, _, _, 0, 0]),
            "only the height and the width can be padded"
        );
        let x = if resizes { resize(cx, args, grid)? } else { args[0].clone() };
        let padded = cx.call(&pad, vec![x, paddings.clone()])?.remove(0);
        Ok(cx.call(&convolve, vec![padded, filter.clone()])?.remove(0))
    })
}

/// Unlike `ResizeBilinear`, this keeps the dtype.
fn resize(cx: &Context, args: &Args, grid: ResizeGrid) -> Result<Tensor> {
    let [(_, height), (_, width)] = resized_axes(args)?;
    [(2, width), (1, height)].into_iter().try_fold(args[0].clone(), |x, (axis, len)| {
        let samples = (0..len).map(|index| grid.neighbours(x.shape()[axis], len, index));
        let [first, second] = [0, 1].map(|side| {
            let pixels =
                cx.collect(&[len], samples.clone().map(|(pixels, _)| pixels[side] as i64))?;
            gather(cx, &x, &pixels, axis as i64, 0)
        });
        let fractions =
            cx.collect(&[len, 1, 1][..4 - axis], samples.map(|(_, fraction)| fraction))?;
        let (first, fractions) = (first?, cx.cast(fractions, x.dtype())?);
        ADD.apply(cx, &first, &MUL.apply(cx, &SUB.apply(cx, &second?, &first)?, &fractions)?)
    })
}
