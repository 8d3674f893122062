//! The XLA ops that text generators use for their caches, and those that only guide XLA's compiler.

use smallvec::SmallVec;

use super::slice::{SliceUpdate, crop};
use crate::error::{Result, ensure};
use crate::graph::{BufferUse, RowRule, SizeInputs};
use crate::kernels::base::{ANY, Registry, kernel, kernel_with_outputs, same_dtype, sizes};
use crate::tensor::{Shape, Tensor};

pub fn register(ops: &mut Registry) {
    ops.add_plain("XlaDynamicSlice", 3, |args, cx| {
        let shape = sizes(&args[2])?;
        crop(cx, &args[0], &clamped_corner(args[0].shape(), &args[1], &shape)?, &shape)
    })
    .takes_sizes(SizeInputs::Last)
    .uses_buffer(BufferUse::Slices);
    ops.add_plain("XlaDynamicUpdateSlice", 3, |args, cx| {
        same_dtype(&args[0], &args[1])?;
        let corner = clamped_corner(args[0].shape(), &args[2], args[1].shape())?;
        let update = SliceUpdate::of_box(args[0].shape(), &corner, args[1].clone());
        let mut base = args.take(0);
        update.apply(cx, &mut base).map(|()| base)
    })
    .keeps_rows_apart(RowRule::UpdateSlice)
    .uses_buffer(BufferUse::Updates);
    ops.add("XlaSharding", 1, |_| kernel(|args, _| Ok(args.take(0))))
        .hints(&["sharding", "unspecified_dims"])
        .forwards_inputs();
    ops.add("XlaOptimizationBarrier", 0..=ANY, |_| {
        kernel_with_outputs(|args, _| Ok(SmallVec::from_iter(args.iter().cloned())))
    })
    .output_per_input()
    .forwards_inputs();
}

/// The corner nearest to `starts` at which a box of shape `part` lies inside `whole`.
fn clamped_corner(whole: &[usize], starts: &Tensor, part: &[usize]) -> Result<Shape> {
    let rank = whole.len();
    ensure!(starts.shape() == [rank], "expected {rank} start indices, got {}", starts.summary());
    let fits = part.len() == rank && part.iter().zip(whole).all(|(part, whole)| part <= whole);
    ensure!(fits, "a part of shape {part:?} does not fit inside shape {whole:?}");
    let room = whole.iter().zip(part).map(|(whole, part)| whole - part);
    let starts = starts.integers()?.into_iter().map(|start| start.max(0) as usize);
    Ok(starts.zip(room).map(|(start, room)| start.min(room)).collect())
}
