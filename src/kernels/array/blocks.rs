//! Ops that move spatial blocks into the batch or the channels, and back.

use super::pad::{margins, pad_with_zeros};
use super::slice::crop;
use super::strided::transpose;
use crate::error::{Result, bail, ensure};
use crate::graph::{RowRule, SizeInputs};
use crate::kernels::base::{Context, Kernel, Registry, Setup, dims, kernel, sizes};
use crate::tensor::{Shape, Tensor, element_count};

pub fn register(ops: &mut Registry) {
    ops.add_plain("SpaceToBatchND", 3, |args, cx| {
        space_to_batch(cx, &args[0], &sizes(&args[1])?, &args[2])
    })
    .keeps_rows_apart(RowRule::SpaceToBatch)
    .takes_sizes(SizeInputs::From(1));
    ops.add_plain("BatchToSpaceND", 3, |args, cx| {
        batch_to_space(cx, &args[0], &sizes(&args[1])?, &args[2])
    })
    .keeps_rows_apart(RowRule::BatchToSpace)
    .takes_sizes(SizeInputs::From(1));
    ops.add("SpaceToBatch", 2, |setup| square_blocks(setup, space_to_batch))
        .keeps_rows_apart(RowRule::SpaceToBatch)
        .takes_sizes(SizeInputs::From(1));
    ops.add("BatchToSpace", 2, |setup| square_blocks(setup, batch_to_space))
        .keeps_rows_apart(RowRule::BatchToSpace)
        .takes_sizes(SizeInputs::From(1));
    ops.add("SpaceToDepth", 1, |setup| depth_blocks(setup, true)).keeps_rows_apart(RowRule::BATCH);
    ops.add("DepthToSpace", 1, |setup| depth_blocks(setup, false)).keeps_rows_apart(RowRule::BATCH);
}

fn square_blocks(
    setup: &Setup,
    run: fn(&Context, &Tensor, &[usize], &Tensor) -> Result<Tensor>,
) -> Result<Kernel> {
    let side: usize = setup.get("block_size")?;
    kernel(move |args, cx| {
        dims::<4>(&args[0])?;
        run(cx, &args[0], &[side; 2], &args[1])
    })
}

/// The paddings or crops, widened to every axis of the input.
fn all_margins(x: &Tensor, block: &[usize], given: &Tensor) -> Result<Vec<[usize; 2]>> {
    ensure!(
        element_count(block)? > 0 && block.len() < x.rank(),
        "block shape {block:?} does not fit the input"
    );
    let mut all = vec![[0, 0]; x.rank()];
    all[1..=block.len()].copy_from_slice(&margins(given, block.len())?);
    Ok(all)
}

fn space_to_batch(cx: &Context, x: &Tensor, block: &[usize], paddings: &Tensor) -> Result<Tensor> {
    let x = pad_with_zeros(cx, x, &all_margins(x, block, paddings)?)?;
    let (spatial, mut shape) = (block.len(), Shape::from_slice(x.shape()));
    let mut divided = vec![shape[0]];
    for (size, &block) in shape[1..].iter_mut().zip(block) {
        ensure!(
            size.is_multiple_of(block),
            "the padded size {size} is not a multiple of the block size {block}"
        );
        *size /= block;
        divided.extend([*size, block]);
    }
    divided.push(shape[spatial + 1..].iter().product());
    shape[0] = element_count(&[block, &shape[..1]].concat())?;
    let within = (1..=spatial).map(|axis| 2 * axis);
    let order: Shape = within
        .clone()
        .chain([0])
        .chain(within.map(|axis| axis - 1))
        .chain([2 * spatial + 1])
        .collect();
    transpose(cx, &x.reshape(divided)?, &order)?.reshape(shape)
}

fn batch_to_space(cx: &Context, x: &Tensor, block: &[usize], crops: &Tensor) -> Result<Tensor> {
    let crops = all_margins(x, block, crops)?;
    let (spatial, cells, mut shape) =
        (block.len(), block.iter().product(), Shape::from_slice(x.shape()));
    ensure!(
        shape[0].is_multiple_of(cells),
        "the batch of {} is not a multiple of the block {block:?}",
        shape[0]
    );
    shape[0] /= cells;
    let divided = [block, &shape[..=spatial], &[shape[spatial + 1..].iter().product()]].concat();
    let pairs = (0..spatial).flat_map(|axis| [spatial + 1 + axis, axis]);
    let order: Shape = [spatial].into_iter().chain(pairs).chain([2 * spatial + 1]).collect();
    let moved = transpose(cx, &x.clone().reshape(divided)?, &order)?;
    shape[1..].iter_mut().zip(block).for_each(|(size, block)| *size *= block);
    let kept = shape
        .iter()
        .zip(&crops)
        .map(|(size, [before, after])| size.checked_sub(*before)?.checked_sub(*after));
    let Some(kept) = kept.collect::<Option<Shape>>() else {
        bail!(InvalidArgument, "the crops are larger than shape {shape:?}")
    };
    crop(cx, &moved.reshape(&shape)?, &crops.iter().map(|crop| crop[0]).collect::<Shape>(), &kept)
}

fn depth_blocks(setup: &Setup, into_depth: bool) -> Result<Kernel> {
    // TensorFlow's CPU kernels take no other layout either.
    setup.choice("data_format", &[("NHWC", ())])?;
    let side: usize = setup.get("block_size")?;
    ensure!((2..1 << 16).contains(&side), "block_size {side} is out of range");
    kernel(move |args, cx| {
        let [batch, height, width, depth] = dims(&args[0])?;
        let (divided, shape) = if into_depth {
            ensure!(
                height.is_multiple_of(side) && width.is_multiple_of(side),
                "the image is not a multiple of {side} each way"
            );
            let (height, width) = (height / side, width / side);
            (
                [batch, height, side, width, side, depth],
                [batch, height, width, depth.saturating_mul(side * side)],
            )
        } else {
            ensure!(
                depth.is_multiple_of(side * side),
                "the depth is not a multiple of {}",
                side * side
            );
            let depth = depth / (side * side);
            (
                [batch, height, width, side, side, depth],
                [batch, height.saturating_mul(side), width.saturating_mul(side), depth],
            )
        };
        transpose(cx, &args[0].clone().reshape(divided)?, &[0, 1, 3, 2, 4, 5])?.reshape(shape)
    })
}
