//! `EditDistance`: Levenshtein's, between the last axes of two sparse tensors.

use std::collections::BTreeMap;

use super::entries::{SORT_WORK, Sparse};
use crate::error::{Result, ensure, error};
use crate::kernels::array::{flat_index, zeros};
use crate::kernels::base::{Context, Progress, Registry, kernel, same_dtype};
use crate::tensor::{DType, Element, Shape, Tensor, with_word};

pub fn register(ops: &mut Registry) {
    ops.add("EditDistance", 6, |setup| {
        let normalizes = setup.get_or("normalize", true)?;
        kernel(move |args, cx| {
            same_dtype(&args[1], &args[4])?;
            let side = |first| -> Result<Sparse> {
                let side = Sparse::at(cx, args, first)?;
                // Floats are compared as complex numbers, and every other dtype by its bits.
                let dtype = side.values.dtype();
                let compared = if dtype.real().is_float() { DType::Complex128 } else { dtype };
                Ok(Sparse { values: cx.cast(side.values, compared)?, ..side })
            };
            let sides = [side(0)?, side(3)?];
            with_word!(sides[0].values.dtype(), T => distances::<T>(cx, &sides, normalizes))
        })
    })
    .data_dependent_shape();
}

fn distances<T: Element>(cx: &Context, sides: &[Sparse; 2], normalizes: bool) -> Result<Tensor> {
    let [guess, truth] = sides.each_ref().map(|side| &side.shape);
    ensure!(guess.len() == truth.len() && truth.len() > 1, "expected one rank, of two or more");
    let last = truth.len() - 1;
    let shape: Shape = (0..last).map(|axis| guess[axis].max(truth[axis])).collect();
    let (mut out, entries) = (zeros(cx, DType::F32, &shape)?, sides[0].len() + sides[1].len());
    cx.spend(entries * SORT_WORK)?;
    let _scratch = cx.reserve(entries * 96)?;

    let mut pairs = BTreeMap::<i64, [&[T]; 2]>::new();
    for (which, side) in sides.iter().enumerate() {
        let row = |entry| &side.index(entry)[..last];
        ensure!((0..side.len()).map(row).is_sorted(), "the indices must be in order");
        let mut start = 0;
        for end in (1..=side.len()).filter(|&end| end == side.len() || row(end) != row(end - 1)) {
            let place = flat_index(row(start), &shape).ok_or_else(|| {
                error!(InvalidArgument, "index {:?} is not inside shape {shape:?}", row(start))
            })?;
            pairs.entry(place).or_default()[which] = &side.values.words()[start..end];
            start = end;
        }
    }
    for (place, [guess, truth]) in pairs {
        cx.spend(guess.len().saturating_mul(3 * truth.len()))?;
        let scale = if normalizes { truth.len() } else { 1 };
        out.words_mut::<f32>()[place as usize] =
            distance(guess, truth, &cx.progress())? as f32 / scale as f32;
    }
    Ok(out)
}

fn distance<T: PartialEq>(from: &[T], to: &[T], progress: &Progress) -> Result<usize> {
    // These are the distances from what has been read of `from` to each prefix of `to`.
    let mut costs = Vec::from_iter(0..=to.len());
    for letter in from {
        progress.advance(3 * to.len())?;
        let mut diagonal = costs[0];
        costs[0] += 1;
        for (at, other) in to.iter().enumerate() {
            let replaced = diagonal + usize::from(letter != other);
            diagonal = costs[at + 1];
            costs[at + 1] = replaced.min(diagonal.min(costs[at]) + 1);
        }
    }
    Ok(costs[to.len()])
}
