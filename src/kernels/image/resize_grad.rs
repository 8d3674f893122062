//! The gradients of resizing.

use super::resize::ResizeGrid;
use crate::error::{Result, bail, ensure};
use crate::graph::RowRule;
use crate::kernels::base::{Args, Context, Registry, dims, kernel, sizes};
use crate::kernels::nn::Resampling;
use crate::tensor::{DType, Tensor};

pub fn register(ops: &mut Registry) {
    ops.add("ResizeBilinearGrad", 2, |setup| {
        let grid = ResizeGrid::parse(setup)?;
        kernel(move |args, cx| {
            gradient(cx, args, &|_, (from, to)| {
                Resampling::new(cx, (from, to), 2, &|index, terms| {
                    let ([first, second], fraction) = grid.neighbours(from, to, index);
                    terms.extend([(first, (1.0 - fraction).into()), (second, fraction.into())]);
                })
            })
        })
    })
    .keeps_rows_apart(RowRule::batch_of(2))
    .fixed_shape();
    ops.add("ResizeNearestNeighborGrad", 2, |setup| {
        let grid = ResizeGrid::parse(setup)?;
        kernel(move |args, cx| {
            let [height, width] = sizes(&args[1])?[..] else {
                bail!(InvalidArgument, "the size must have two elements");
            };
            carry_back(cx, &args[0], [height, width], args[0].dtype(), &|_, (from, to)| {
                Resampling::new(cx, (from, to), 1, &|index, terms| {
                    terms.push((grid.nearest(from, to, index), 1.0));
                })
            })
        })
    })
    .keeps_rows_apart(RowRule::BATCH)
    .fixed_shape();
}

/// Gives the map along the height (0) or the width (1), from its old and new size.
pub type AxisResampling<'a> = dyn Fn(usize, (usize, usize)) -> Result<Resampling> + 'a;

/// Computes the gradient for an op whose inputs are the result's gradient and the original image.
pub fn gradient(cx: &Context, args: &Args, resampling: &AxisResampling) -> Result<Tensor> {
    let ([batch, height, width, channels], [images, _, _, depth]) =
        (dims(&args[1])?, dims(&args[0])?);
    ensure!((batch, channels) == (images, depth), "the gradient does not fit the image");
    carry_back(cx, &args[0], [height, width], args[1].dtype(), resampling)
}

fn carry_back(
    cx: &Context,
    dy: &Tensor,
    original: [usize; 2],
    dtype: DType,
    resampling: &AxisResampling,
) -> Result<Tensor> {
    let [_, rows, columns, _] = dims(dy)?;
    ensure!(!original.contains(&0), "the original height and width must be positive");
    let mut dx = cx.cast(dy.clone(), if dtype == DType::F32 { dtype } else { DType::F64 })?;
    for axis in if original[0] <= rows { [0, 1] } else { [1, 0] } {
        let forward = resampling(axis, (original[axis], [rows, columns][axis]))?;
        dx = forward.transposed(cx)?.apply(cx, dx, axis + 1)?;
    }
    // Integer sums wrap.
    cx.cast(if dtype.is_integer() { cx.cast(dx, DType::I64)? } else { dx }, dtype)
}
