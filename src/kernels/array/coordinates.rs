//! Ops that compute with shapes and indices as values.

use super::gather::wide_indices;
use super::rows::check_indices;
use crate::error::{Result, ensure};
use crate::kernels::base::{
    ANY, Args, Context, Outputs, Registry, broadcast_shape, dims, kernel_with_outputs,
    resolve_axis, sizes, strides_of,
};
use crate::tensor::{Shape, Tensor, element_count};

pub fn register(ops: &mut Registry) {
    ops.add_plain("BroadcastArgs", 2, |args, cx| {
        let shape = broadcast_shape(&shape_in(cx, &args[0])?, &shape_in(cx, &args[1])?)?;
        vector_like(cx, &args[0], &shape)
    });
    ops.add("BroadcastGradientArgs", 2, |_| kernel_with_outputs(summed_axes))
        .outputs(&["r0", "r1"]);
    ops.add("ConcatOffset", 2..=ANY, |setup| {
        let shapes = setup.node.inputs.len() - 1;
        ensure!(setup.get::<usize>("N")? == shapes, "N must be the number of shapes, {shapes}");
        kernel_with_outputs(concat_offsets)
    })
    .outputs_counted_by("N");
    ops.add_plain("UnravelIndex", 2, unravel);
}

fn shape_in(cx: &Context, vector: &Tensor) -> Result<Shape> {
    cx.spend(dims::<1>(vector)?[0])?;
    sizes(vector)
}

fn vector_like(cx: &Context, like: &Tensor, values: &[usize]) -> Result<Tensor> {
    cx.cast(cx.collect(&[values.len()], values.iter().map(|&value| value as i64))?, like.dtype())
}

/// The axes over which the gradient of a broadcasting op is summed, for each operand.
fn summed_axes(args: &mut Args, cx: &Context) -> Result<Outputs> {
    let shapes = [shape_in(cx, &args[0])?, shape_in(cx, &args[1])?];
    let rank = broadcast_shape(&shapes[0], &shapes[1])?.len();
    let axes = |own: &Shape| {
        let repeated =
            |axis: &usize| (axis + own.len()).checked_sub(rank).is_none_or(|at| own[at] == 1);
        let axes: Shape = (0..rank).filter(repeated).collect();
        vector_like(cx, &args[0], if shapes[0] == shapes[1] { &[] } else { &axes })
    };
    shapes.iter().map(axes).collect()
}

fn concat_offsets(args: &mut Args, cx: &Context) -> Result<Outputs> {
    let first = shape_in(cx, &args[1])?;
    let axis = resolve_axis(args[0].integer()?, first.len())?;
    let mut corner = Shape::from_elem(0, first.len());
    let offset = |input: &Tensor| {
        let shape = shape_in(cx, input)?;
        let fits = shape.len() == first.len()
            && (0..first.len()).all(|at| at == axis || shape[at] == first[at]);
        ensure!(fits, "shapes {first:?} and {shape:?} differ off axis {axis}");
        let offset = vector_like(cx, input, &corner);
        corner[axis] = corner[axis].saturating_add(shape[axis]);
        offset
    };
    args.iter().skip(1).map(offset).collect()
}

fn unravel(args: &mut Args, cx: &Context) -> Result<Tensor> {
    let (flat, shape) = (wide_indices(cx, &args[0])?, shape_in(cx, &args[1])?);
    ensure!(flat.rank() <= 1, "the indices must be a scalar or a vector");
    ensure!(!shape.contains(&0), "shape {shape:?} has no elements");
    check_indices(cx, flat.words(), element_count(&shape)?)?;
    let coordinates = shape.iter().zip(strides_of(&shape)).flat_map(|(&size, stride)| {
        flat.words::<i64>().iter().map(move |at| at / stride as i64 % size as i64)
    });
    cx.cast(cx.collect(&[&[shape.len()], flat.shape()].concat(), coordinates)?, args[0].dtype())
}
