//! The gradients of resizing.

use super::resize::Grid;
use crate::error::{Result, bail, ensure};
use crate::kernels::base::{Context, Registry, dims, kernel, sizes};
use crate::kernels::nn::Resampling;
use crate::tensor::{DType, Tensor};

pub fn register(ops: &mut Registry) {
    ops.add("ResizeBilinearGrad", 2, |setup| {
        let grid = Grid::parse(setup)?;
        kernel(move |args, cx| {
            let ([batch, height, width, channels], [images, _, _, depth]) =
                (dims(&args[1])?, dims(&args[0])?);
            ensure!((batch, channels) == (images, depth), "the gradient does not fit the image");
            carry_back(cx, &args[0], [height, width], args[1].dtype(), &|from, to, index, terms| {
                let ([first, second], fraction) = grid.neighbours(from, to, index);
                terms.extend([(first, (1.0 - fraction).into()), (second, fraction.into())]);
            })
        })
    });
    ops.add("ResizeNearestNeighborGrad", 2, |setup| {
        let grid = Grid::parse(setup)?;
        kernel(move |args, cx| {
            let [height, width] = sizes(&args[1])?[..] else {
                bail!(InvalidArgument, "the size must have two elements");
            };
            carry_back(cx, &args[0], [height, width], args[0].dtype(), &|from, to, index, terms| {
                terms.push((grid.nearest(from, to, index), 1.0));
            })
        })
    });
}

/// Lists the one or two pixels that a resized pixel read, given the old and the new size.
type Terms<'a> = dyn Fn(usize, usize, usize, &mut Vec<(usize, f64)>) + 'a;

fn carry_back(
    cx: &Context,
    dy: &Tensor,
    original: [usize; 2],
    dtype: DType,
    terms: &Terms,
) -> Result<Tensor> {
    let [_, rows, columns, _] = dims(dy)?;
    ensure!(!original.contains(&0), "the original height and width must be positive");
    let mut dx = cx.cast(dy.clone(), if dtype == DType::F32 { dtype } else { DType::F64 })?;
    for axis in if original[0] <= rows { [0, 1] } else { [1, 0] } {
        let (from, to) = (original[axis], [rows, columns][axis]);
        let forward =
            Resampling::new(cx, (from, to), 2, &|index, out| terms(from, to, index, out))?;
        dx = forward.transposed().apply(cx, dx, axis + 1)?;
    }
    // Integer sums wrap.
    cx.cast(if dtype.is_integer() { cx.cast(dx, DType::I64)? } else { dx }, dtype)
}
