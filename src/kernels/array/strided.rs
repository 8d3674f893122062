//! The strided copy, and the ops that need nothing else.

use smallvec::SmallVec;

use crate::error::{Result, ensure, error};
use crate::graph::{RowRule, SizeInputs};
use crate::kernels::base::{
    Args, Context, Registry, Walk, broadcast_shape, resolve_axis, sizes, strides_of,
};
use crate::tensor::{Element, Shape, Tensor, element_count, with_word};

pub fn register(ops: &mut Registry) {
    ops.add_plain("Transpose", 2, |args, cx| {
        let axes = args[1].integers()?.into_iter().map(|axis| resolve_axis(axis, args[0].rank()));
        transpose(cx, &args[0], &axes.collect::<Result<Shape>>()?)
    })
    .keeps_rows_apart(RowRule::Transpose)
    .takes_sizes(SizeInputs::At(1));
    ops.add_plain("ReverseV2", 2, |args, cx| reverse(cx, &args[0], &args[1].integers()?))
        .keeps_rows_apart(RowRule::AlongAxes { input: 1 })
        .takes_sizes(SizeInputs::At(1));
    ops.add_plain("Tile", 2, tile).keeps_rows_apart(RowRule::Tile).takes_sizes(SizeInputs::At(1));
    ops.add_plain("BroadcastTo", 2, |args, cx| broadcast_to(cx, &args[0], &sizes(&args[1])?))
        .keeps_rows_apart(RowRule::BroadcastTo)
        .takes_sizes(SizeInputs::At(1));
}

pub fn broadcast_to(cx: &Context, x: &Tensor, shape: &[usize]) -> Result<Tensor> {
    ensure!(broadcast_shape(x.shape(), shape)?[..] == *shape, "cannot broadcast to {shape:?}");
    let own = x
        .shape()
        .iter()
        .zip(strides_of(x.shape()))
        .map(|(&size, stride)| if size == 1 { 0 } else { stride });
    let strides: Vec<_> = std::iter::repeat_n(0, shape.len() - x.rank()).chain(own).collect();
    strided(cx, x, 0, shape, &strides)
}

/// The tensor whose element `index` is element `start + index · strides` of `x`. It shares the
/// buffer of `x` if those elements are consecutive there.
pub fn strided(
    cx: &Context,
    x: &Tensor,
    start: usize,
    shape: &[usize],
    strides: &[isize],
) -> Result<Tensor> {
    if element_count(shape)? == 0 {
        return cx.allocate(x.dtype(), shape);
    }
    // A short vector, such as a shape, costs less to copy than a walk does to set up.
    if let (&[len @ ..=16], &[stride], Some(4)) = (shape, strides, x.dtype().size())
        && stride != 1
    {
        let (mut out, from) = (cx.allocate(x.dtype(), &[len])?, x.words::<u32>());
        for (out, step) in out.words_mut().iter_mut().zip(0..) {
            *out = from[start.wrapping_add_signed(step * stride)];
        }
        return Ok(out);
    }
    let walk = Walk::new(shape.iter().zip(strides).map(|(&size, &stride)| (size, [stride])));
    if walk.outer.is_empty() && walk.inner.1 == [1] {
        return x.view(start, shape);
    }
    cx.afford_repeats(x, element_count(shape)?)?;
    let mut out = cx.allocate(x.dtype(), shape)?;
    match (walk.outer.last(), walk.inner) {
        (Some((4.., [1])), (columns @ 4.., [stride]))
            if stride > 1 && x.dtype().size() == Some(4) =>
        {
            let (simd, from, rows) = (cx.simd, x.words::<u32>(), Walk::new(walk.outer));
            cx.fill(out.words_mut(), 16 * columns, 2, &|first, out| {
                rows.for_each_run(first / columns, out.len() / columns, |[offset], place| {
                    let (from, to) = (
                        &from[start.wrapping_add_signed(offset)..],
                        &mut out[place.start * columns..],
                    );
                    simd.transpose(from, stride as usize, to, columns, [place.len(), columns]);
                });
            })
        }
        _ => {
            with_word!(x.dtype(), T => copy_runs::<T>(cx, x.words(), start, &walk, out.words_mut()))
        }
    }?;
    Ok(out)
}

fn copy_runs<T: Element>(
    cx: &Context,
    from: &[T],
    start: usize,
    walk: &Walk<1>,
    out: &mut [T],
) -> Result<()> {
    let [stride] = walk.inner.1;
    cx.fill(out, 1, 1, &|first, out| {
        walk.for_each_run(first, out.len(), |[offset], place| {
            let (at, out) = (start.wrapping_add_signed(offset), &mut out[place]);
            match stride {
                0 => out.fill(from[at].clone()),
                1 => out.clone_from_slice(&from[at..at + out.len()]),
                _ => {
                    for (out, step) in out.iter_mut().zip(0..) {
                        out.clone_from(&from[at.wrapping_add_signed(step * stride)]);
                    }
                }
            }
        });
    })
}

pub fn transpose(cx: &Context, x: &Tensor, axes: &[usize]) -> Result<Tensor> {
    let complete = axes.len() == x.rank() && (0..x.rank()).all(|axis| axes.contains(&axis));
    ensure!(complete, "{axes:?} is not a permutation of {} axes", x.rank());
    let own = strides_of(x.shape());
    let (shape, strides): (Shape, SmallVec<[isize; 6]>) =
        axes.iter().map(|&axis| (x.shape()[axis], own[axis])).unzip();
    strided(cx, x, 0, &shape, &strides)
}

pub fn reverse(cx: &Context, x: &Tensor, axes: &[i64]) -> Result<Tensor> {
    let (mut start, mut strides) = (0, strides_of(x.shape()));
    for &axis in axes {
        let axis = resolve_axis(axis, x.rank())?;
        ensure!(strides[axis] >= 0, "axis {axis} is given twice");
        start += x.shape()[axis].saturating_sub(1) * strides[axis] as usize;
        strides[axis] = -strides[axis];
    }
    strided(cx, x, start, x.shape(), &strides)
}

fn tile(args: &mut Args, cx: &Context) -> Result<Tensor> {
    let (x, multiples) = (&args[0], sizes(&args[1])?);
    ensure!(multiples.len() == x.rank(), "expected {} multiples, got {multiples:?}", x.rank());
    let axes = multiples.iter().zip(x.shape());
    let shape: Option<Shape> = axes.clone().map(|(times, size)| times.checked_mul(*size)).collect();
    let shape = shape.ok_or_else(|| {
        error!(ResourceExhausted, "multiples {multiples:?} give too many elements")
    })?;
    // Each axis becomes two: the repeats, which do not move through the input, and the axis itself.
    let doubled = axes
        .zip(strides_of(x.shape()))
        .flat_map(|((&times, &size), stride)| [(times, 0), (size, stride)]);
    let (sizes, strides): (SmallVec<[usize; 8]>, SmallVec<[isize; 8]>) = doubled.unzip();
    strided(cx, x, 0, &sizes, &strides)?.reshape(shape)
}
