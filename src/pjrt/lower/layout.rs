//! Rules for ops that make arrays, or move their elements by a fixed pattern.

use super::array::Array;
use super::rules::{Op, Rules};
use crate::error::Result;
use crate::kernels::resolve_axis;
use crate::tensor::{DType, Shape};

pub const RULES: Rules = &[
    // The dry run computes the results of these ops.
    (&["Shape", "ShapeN", "Size", "Rank"], |_| Ok(Vec::new())),
    (&["Reshape", "ExpandDims", "Squeeze", "EnsureShape"], |op| Ok(vec![op.input(0)?])),
    (&["BroadcastTo"], |op| Ok(vec![op.input(0)?.broadcast(op.shape())])),
    (&["Fill"], |op| Ok(vec![op.input(1)?.reshape(&[]).broadcast(op.shape())])),
    (&["ZerosLike", "OnesLike"], |op| {
        let value =
            op.tracer.module.scalar(op.outputs[0].dtype, f64::from(op.kind() == "OnesLike"));
        Ok(vec![value.broadcast(op.shape())])
    }),
    (&["Range"], |op| {
        let (start, delta) = (op.wide(0)?, op.wide(2)?);
        Ok(vec![start + op.tracer.module.iota(start.dtype(), op.shape(), 0) * delta])
    }),
    (&["Transpose"], |op| Ok(vec![op.input(0)?.transpose(&op.axes(1, op.input(0)?)?)])),
    (&["ReverseV2"], |op| Ok(vec![op.input(0)?.reverse(&op.axes(1, op.input(0)?)?)])),
    (&["Tile"], tile),
    (&["Pack", "ConcatV2", "Concat"], join),
    (&["Unpack", "Split", "SplitV"], split),
    (&["Pad", "PadV2"], |op| {
        let x = op.input(0)?;
        let value = if op.kind() == "Pad" { x.like(0.0) } else { op.input(2)?.reshape(&[]) };
        Ok(vec![x.pad(op.sizes(1)?.as_chunks().0, value)])
    }),
    (&["MirrorPad"], mirror),
    (&["SpaceToBatchND"], space_to_batch),
    (&["BatchToSpaceND"], batch_to_space),
    (&["SpaceToDepth", "DepthToSpace"], depth_blocks),
    (&["MatrixBandPart"], band),
];

fn tile<'m>(op: &Op<'_, 'm>) -> Result<Vec<Array<'m>>> {
    let x = op.input(0)?;
    let doubled: Shape = op.sizes(1)?.into_iter().zip(x.shape()).flat_map(<[_; 2]>::from).collect();
    Ok(vec![x.spread(&doubled, (0..x.rank()).map(|axis| 2 * axis + 1))])
}

fn join<'m>(op: &Op<'_, 'm>) -> Result<Vec<Array<'m>>> {
    let count = op.inputs.len();
    let (parts, axis) = match op.kind() {
        "Pack" => (0..count, op.attr("axis", 0)?),
        "Concat" => (1..count, op.known(0)?.integer()?),
        _ => (0..count - 1, op.known(count - 1)?.integer()?),
    };
    let (axis, mut layer) = (resolve_axis(axis, op.shape().len())?, Shape::from_slice(op.shape()));
    layer[axis] = 1;
    let mut arrays = Vec::new();
    for input in &op.inputs[parts] {
        if !op.tracer.type_of(input)?.shape.contains(&0) {
            let part = op.tracer.array(input)?;
            arrays.push(if op.kind() == "Pack" { part.reshape(&layer) } else { part });
        }
    }
    Ok(vec![Array::concat(&arrays, axis)])
}

fn split<'m>(op: &Op<'_, 'm>) -> Result<Vec<Array<'m>>> {
    let (x, axis) = match op.kind() {
        "Unpack" => (op.input(0)?, op.attr("axis", 0)?),
        "Split" => (op.input(1)?, op.known(0)?.integer()?),
        _ => (op.input(0)?, op.known(2)?.integer()?),
    };
    let (axis, mut end) = (resolve_axis(axis, x.rank())?, 0);
    let parts = op.outputs.iter().map(|part| {
        let len = if op.kind() == "Unpack" { 1 } else { part.shape[axis] };
        end += len;
        x.slice(axis, end - len, len)
    });
    Ok(parts.collect())
}

fn mirror<'m>(op: &Op<'_, 'm>) -> Result<Vec<Array<'m>>> {
    let (mut x, skip) = (op.input(0)?, usize::from(op.attr("mode", "REFLECT")? == "REFLECT"));
    for (axis, &[before, after]) in op.sizes(1)?.as_chunks().0.iter().enumerate() {
        let edge = |first: usize, len: usize| x.slice(axis, first, len).reverse(&[axis]);
        let before = (before > 0).then(|| edge(skip, before));
        let after = (after > 0).then(|| edge(x.shape()[axis] - skip - after, after));
        x = Array::concat(&Vec::from_iter(before.into_iter().chain([x]).chain(after)), axis);
    }
    Ok(vec![x])
}

fn space_to_batch<'m>(op: &Op<'_, 'm>) -> Result<Vec<Array<'m>>> {
    let (x, block, shape) = (op.input(0)?, op.sizes(1)?, op.shape());
    let mut margins = vec![[0, 0]; x.rank()];
    margins[1..=block.len()].copy_from_slice(op.sizes(2)?.as_chunks().0);
    let cells = shape[1..].iter().zip(&block).flat_map(|(&cells, &side)| [cells, side]);
    let rest = shape[block.len() + 1..].iter().product();
    let divided = Vec::from_iter([x.shape()[0]].into_iter().chain(cells).chain([rest]));
    let sides = (1..=block.len()).map(|axis| 2 * axis);
    let order =
        sides.clone().chain([0]).chain(sides.map(|axis| axis - 1)).chain([divided.len() - 1]);
    Ok(vec![x.pad(&margins, x.like(0.0)).reshape(&divided).transpose(&Vec::from_iter(order))])
}

fn batch_to_space<'m>(op: &Op<'_, 'm>) -> Result<Vec<Array<'m>>> {
    let (x, block) = (op.input(0)?, op.sizes(1)?);
    let (mut shape, spatial) = (x.shape(), block.len());
    shape[0] = op.shape()[0];
    let divided =
        [&block[..], &shape[..=spatial], &[shape[spatial + 1..].iter().product()]].concat();
    let pairs = (0..spatial).flat_map(|axis| [spatial + 1 + axis, axis]);
    let order = Vec::from_iter([spatial].into_iter().chain(pairs).chain([2 * spatial + 1]));
    shape[1..].iter_mut().zip(&block).for_each(|(size, side)| *size *= side);
    let (whole, crops) = (x.reshape(&divided).transpose(&order).reshape(&shape), op.sizes(2)?);
    Ok(vec![
        (1..=spatial).fold(whole, |x, axis| x.slice(axis, crops[2 * axis - 2], op.shape()[axis])),
    ])
}

fn depth_blocks<'m>(op: &Op<'_, 'm>) -> Result<Vec<Array<'m>>> {
    let (x, side) = (op.input(0)?, op.attr("block_size", 0usize)?);
    let (from, to) = (x.shape(), op.shape());
    let divided = match op.kind() {
        "SpaceToDepth" => [to[0], to[1], side, to[2], side, from[3]],
        _ => [to[0], from[1], from[2], side, side, to[3]],
    };
    Ok(vec![x.reshape(&divided).transpose(&[0, 1, 3, 2, 4, 5])])
}

fn band<'m>(op: &Op<'_, 'm>) -> Result<Vec<Array<'m>>> {
    let (x, matrix) = (op.input(0)?, &op.shape()[op.shape().len() - 2..]);
    let [row, column] = [0, 1].map(|axis| x.module.iota(DType::I64, matrix, axis));
    let within = |distance: Array<'m>, index: usize| {
        let width = op.known(index)?.integer()?;
        Ok(distance.compare("LE", if width < 0 { f64::INFINITY } else { width as f64 }))
    };
    let (below, above): (Result<_>, Result<_>) = (within(row - column, 1), within(column - row, 2));
    Ok(vec![(below? & above?).select(x, 0.0)])
}
