//! Padding, with a constant or by mirroring.

use super::create::filled;
use super::rows::{Merge, zeros};
use crate::error::{Result, bail, ensure};
use crate::graph::{RowRule, SizeInputs};
use crate::kernels::base::{COMPLEX, Context, Registry, kernel, same_dtype, sizes};
use crate::tensor::{Element, Shape, Tensor, with_word};

pub type Margins = smallvec::SmallVec<[[usize; 2]; 4]>;

#[derive(Clone, Copy)]
enum Border<'a> {
    Constant(&'a Tensor),
    /// The input is mirrored about its edge element if the field is 1, and about the edge itself if
    /// the field is 0.
    Mirror(usize),
}

pub fn register(ops: &mut Registry) {
    ops.add_plain("Pad", 2, |args, cx| {
        pad_with_zeros(cx, &args[0], &margins(&args[1], args[0].rank())?)
    })
    .keeps_rows_apart(RowRule::Pad)
    .takes_sizes(SizeInputs::At(1));
    ops.add_plain("PadV2", 3, |args, cx| {
        same_dtype(&args[0], &args[2])?;
        ensure!(args[2].len() == 1, "the value to pad with must be a scalar");
        pad(cx, &args[0], &margins(&args[1], args[0].rank())?, Border::Constant(&args[2]))
    })
    .keeps_rows_apart(RowRule::Pad)
    .takes_sizes(SizeInputs::At(1));
    ops.add("MirrorPad", 2, |setup| {
        let skip = setup.choice("mode", &[("REFLECT", 1), ("SYMMETRIC", 0)])?;
        kernel(move |args, cx| {
            let (x, margins) = (&args[0], margins(&args[1], args[0].rank())?);
            let fits = |(&[before, after], &size): (&[usize; 2], &usize)| {
                before.max(after) <= size.saturating_sub(skip)
            };
            ensure!(
                margins.iter().zip(x.shape()).all(fits),
                "paddings {margins:?} are wider than what they mirror"
            );
            pad(cx, x, &margins, Border::Mirror(skip))
        })
    })
    .keeps_rows_apart(RowRule::Pad)
    .takes_sizes(SizeInputs::At(1));
    ops.add("MirrorPadGrad", 2, |setup| {
        let skip = setup.choice("mode", &[("REFLECT", 1), ("SYMMETRIC", 0)])?;
        kernel(move |args, cx| {
            fold_margins(cx, &args[0], &margins(&args[1], args[0].rank())?, skip)
        })
    })
    .keeps_rows_apart(RowRule::Pad)
    .takes_sizes(SizeInputs::At(1));
    ops.lack_dtypes(COMPLEX, &["MirrorPadGrad"]);
}

/// Reads the sizes before and after each of `rank` axes.
pub fn margins(tensor: &Tensor, rank: usize) -> Result<Margins> {
    ensure!(
        tensor.shape() == [rank, 2],
        "expected margins of shape [{rank}, 2], got {:?}",
        tensor.shape()
    );
    Ok(sizes(tensor)?.as_chunks().0.into())
}

pub fn pad_with_zeros(cx: &Context, x: &Tensor, margins: &[[usize; 2]]) -> Result<Tensor> {
    pad(cx, x, margins, Border::Constant(&Tensor::zeros(x.dtype(), [])?))
}

/// Adds each element of the margins to the one that it mirrors.
fn fold_margins(cx: &Context, x: &Tensor, margins: &[[usize; 2]], skip: usize) -> Result<Tensor> {
    let inner = |(size, &[before, after]): (&usize, &[usize; 2])| {
        let inner = size.checked_sub(before)?.checked_sub(after)?;
        (before.max(after) <= inner.saturating_sub(skip)).then_some(inner)
    };
    let Some(shape) = x.shape().iter().zip(margins).map(inner).collect::<Option<Shape>>() else {
        bail!(InvalidArgument, "paddings {margins:?} are wider than what they mirror")
    };
    let places = pad(cx, &cx.collect(&shape, 0i64..)?, margins, Border::Mirror(skip))?;
    Merge::Add.rows(cx, zeros(cx, x.dtype(), &shape)?, places.words(), x)
}

fn pad(cx: &Context, x: &Tensor, margins: &[[usize; 2]], border: Border) -> Result<Tensor> {
    let Some(last) = margins.iter().rposition(|&margin| margin != [0, 0]) else {
        return Ok(x.clone());
    };
    let padded = |(size, [before, after]): (&usize, &[usize; 2])| {
        size.saturating_add(*before).saturating_add(*after)
    };
    let shape: Shape = x.shape().iter().zip(margins).map(padded).collect();
    if let (true, Border::Constant(value)) = (x.is_empty(), border) {
        return filled(cx, &shape, value);
    }
    let mut out = cx.allocate(x.dtype(), &shape)?;
    match border {
        Border::Constant(value) => cx.afford_repeats(value, out.len() - x.len()),
        Border::Mirror(_) => cx.afford_repeats(x, out.len()),
    }?;
    with_word!(x.dtype(), T => {
        pad_rows::<T>(cx, x, &shape, &margins[..=last], border, out.words_mut())
    })?;
    Ok(out)
}

/// Pads row by row, where a row is everything from the last padded axis on.
fn pad_rows<T: Element>(
    cx: &Context,
    x: &Tensor,
    shape: &[usize],
    margins: &[[usize; 2]],
    border: Border,
    out: &mut [T],
) -> Result<()> {
    let last = margins.len() - 1;
    let block: usize = shape[last + 1..].iter().product();
    let (width, len) = (shape[last] * block, x.shape()[last] * block);
    let source = |axis: usize, index: usize| {
        let (before, size) = (margins[axis][0], x.shape()[axis]);
        match (index.checked_sub(before), border) {
            (Some(inside), _) if inside < size => Some(inside),
            (_, Border::Constant(_)) => None,
            (None, Border::Mirror(skip)) => Some(before - index - 1 + skip),
            (Some(beyond), Border::Mirror(skip)) => Some(2 * size - beyond - 1 - skip),
        }
    };
    let source_row = |mut row: usize| {
        let (mut offset, mut stride) = (0, len);
        for axis in (0..last).rev() {
            offset += source(axis, row % shape[axis])? * stride;
            (row, stride) = (row / shape[axis], stride * x.shape()[axis]);
        }
        Some(&x.words::<T>()[offset..offset + len])
    };
    let value = match border {
        Border::Constant(value) => value.words::<T>()[0].clone(),
        Border::Mirror(_) => T::default(),
    };
    cx.fill(out, width, 1, &|start, out| {
        for (out, row) in out.chunks_mut(width).zip(start / width..) {
            let Some(from) = source_row(row) else {
                out.fill(value.clone());
                continue;
            };
            let before = margins[last][0];
            out[before * block..][..len].clone_from_slice(from);
            if let Border::Constant(_) = border {
                out[..before * block].fill(value.clone());
                out[before * block + len..].fill(value.clone());
                continue;
            }
            for index in (0..before).chain(before + x.shape()[last]..shape[last]) {
                let mirrored = source(last, index).expect("every place has a mirror image");
                out[index * block..][..block].clone_from_slice(&from[mirrored * block..][..block]);
            }
        }
    })
}
