//! Ops that pass a tensor through, report its shape or give it another.

use crate::error::{Result, bail, ensure};
use crate::graph::{BufferUse, RowRule, SizeInputs};
use crate::kernels::base::{
    ANY, Args, Context, Kernel, Outputs, Registry, Setup, kernel, kernel_with_outputs, resolve_axis,
};
use crate::tensor::{DType, PartialShape, Shape, Tensor, element_count};

pub fn register(ops: &mut Registry) {
    for name in [
        "Identity",
        "StopGradient",
        "PreventGradient",
        "Snapshot",
        "DeepCopy",
        "GuaranteeConst",
        "PlaceholderWithDefault",
    ] {
        ops.add_plain(name, 1, |args, _| Ok(args.take(0)))
            .hints(&["message", "shape"])
            .forwards_inputs();
    }
    ops.add("IdentityN", 0..=ANY, |_| {
        kernel_with_outputs(|args, _| Ok((0..args.len()).map(|index| args.take(index)).collect()))
    })
    .output_per_input()
    .forwards_inputs();
    ops.add("NoOp", 0, |_| kernel_with_outputs(|_, _| Ok(Outputs::new())))
        .outputs(&[])
        .forwards_inputs();
    ops.add("EnsureShape", 1, |setup| {
        let shape = setup.get::<&PartialShape>("shape")?.clone();
        kernel(move |args, _| {
            ensure!(shape.accepts(args[0].shape()), "expected shape {shape}");
            Ok(args.take(0))
        })
    })
    .keeps_rows_apart(RowRule::EnsureShape);
    ops.add("Shape", 1, shapes).reads_only_shapes().keeps_rows_apart(RowRule::Shape);
    ops.add("ShapeN", 1..=ANY, shapes)
        .output_per_input()
        .reads_only_shapes()
        .keeps_rows_apart(RowRule::Shape);
    ops.add("Size", 1, |setup| {
        let dtype = setup.get_or("out_type", DType::I32)?;
        kernel(move |args, cx| size_tensor(cx, dtype, &[], &[args[0].len()]))
    })
    .reads_only_shapes()
    .keeps_rows_apart(RowRule::Size);
    ops.add_plain("Rank", 1, |args, _| Ok(Tensor::scalar(args[0].rank() as i32)))
        .reads_only_shapes()
        .keeps_rows_apart(RowRule::Rank);
    ops.add_plain("Reshape", 2, |args, _| reshape(args, &args[1].integers()?))
        .keeps_rows_apart(RowRule::Reshape)
        .takes_sizes(SizeInputs::At(1))
        .uses_buffer(BufferUse::Reshapes);
    ops.add_plain("ExpandDims", 2, |args, _| {
        let mut shape = Shape::from_slice(args[0].shape());
        shape.insert(resolve_axis(args[1].integer()?, shape.len() + 1)?, 1);
        args.take(0).reshape(shape)
    })
    .keeps_rows_apart(RowRule::ExpandDims)
    .takes_sizes(SizeInputs::At(1))
    .uses_buffer(BufferUse::Reshapes);
    ops.add("Squeeze", 1, squeeze)
        .keeps_rows_apart(RowRule::Squeeze)
        .uses_buffer(BufferUse::Reshapes);
    ops.add("Bitcast", 1, bitcast).keeps_rows_apart(RowRule::InnerAxes { inputs: 1, axes: 0 });
}

fn size_tensor(cx: &Context, dtype: DType, shape: &[usize], sizes: &[usize]) -> Result<Tensor> {
    if dtype == DType::I64 {
        return cx.collect(shape, sizes.iter().map(|&size| size as i64));
    }
    ensure!(
        sizes.iter().all(|&size| i32::try_from(size).is_ok()),
        "{sizes:?} does not fit in int32"
    );
    cx.collect(shape, sizes.iter().map(|&size| size as i32))
}

fn shapes(setup: &Setup) -> Result<Kernel> {
    let dtype = setup.get_or("out_type", DType::I32)?;
    kernel_with_outputs(move |args, cx| {
        args.iter().map(|x| size_tensor(cx, dtype, &[x.rank()], x.shape())).collect()
    })
}

/// Gives the first input another shape, in which one size may be -1.
pub fn reshape(args: &mut Args, wanted: &[i64]) -> Result<Tensor> {
    let mut open = None;
    let mut shape = Shape::new();
    for (axis, &size) in wanted.iter().enumerate() {
        match size {
            0.. => {}
            -1 if open.is_none() => open = Some(axis),
            _ => bail!(InvalidArgument, "{wanted:?} is not a shape: one size at most may be -1"),
        }
        shape.push(size.unsigned_abs() as usize);
    }
    if let Some(axis) = open {
        // When both shapes are empty, TensorFlow sizes the open axis from the non-zero dimensions.
        let without_zeros = |shape: &[usize]| {
            element_count(&shape.iter().map(|&size| size.max(1)).collect::<Shape>())
        };
        let len = if shape.contains(&0) { without_zeros(args[0].shape())? } else { args[0].len() };
        let known = without_zeros(&shape)?;
        ensure!(
            len.is_multiple_of(known),
            "{} elements cannot take shape {wanted:?}",
            args[0].len()
        );
        shape[axis] = len / known;
    }
    ensure!(
        element_count(&shape)? == args[0].len(),
        "{} elements cannot take shape {wanted:?}",
        args[0].len()
    );
    args.take(0).reshape(shape)
}

fn squeeze(setup: &Setup) -> Result<Kernel> {
    let axes: Vec<i64> = setup.get_or("squeeze_dims", Vec::new())?;
    kernel(move |args, _| {
        let from = args[0].shape();
        let axes =
            axes.iter().map(|&axis| resolve_axis(axis, from.len())).collect::<Result<Shape>>()?;
        ensure!(axes.iter().all(|&axis| from[axis] == 1), "axes {axes:?} must have size 1");
        let kept = (0..from.len())
            .filter(|axis| if axes.is_empty() { from[*axis] != 1 } else { !axes.contains(axis) });
        let shape: Shape = kept.map(|axis| from[axis]).collect();
        args.take(0).reshape(shape)
    })
}

/// A narrower dtype adds a last axis, and a wider one consumes it.
fn bitcast(setup: &Setup) -> Result<Kernel> {
    let dtype: DType = setup.get("type")?;
    kernel(move |args, cx| {
        let (x, mut shape) = (&args[0], Shape::from_slice(args[0].shape()));
        let (Some(from), Some(to)) = (x.dtype().size(), dtype.size()) else {
            bail!(InvalidArgument, "cannot read {} as {dtype}", x.dtype())
        };
        if from > to {
            shape.push(from / to);
        } else if from < to {
            ensure!(shape.pop() == Some(to / from), "the last axis must have size {}", to / from);
        }
        cx.spend(x.footprint() / 4)?;
        let _copy = cx.reserve(x.footprint())?;
        cx.own(&Tensor::read_raw(dtype, &shape, &mut x.raw()?)?)
    })
}
