//! Resource variables. Those that nothing writes are constants by the time a graph runs.

use std::sync::Arc;

use super::access::{Write, read_whole, read_with_patch};
use super::update::{RowPatch, unset, update, variable};
use crate::error::{Result, bail, ensure};
use crate::graph::ResourceUse;
use crate::kernels::array::{check_indices, gather, slice_updater};
use crate::kernels::base::{
    Args, Context, Kernel, Operand, Outputs, Registry, Setup, kernel, kernel_with_outputs,
};
use crate::kernels::math::{ADD, SUB};
use crate::tensor::{Contents, DType, Tensor, Variable};

pub fn register(ops: &mut Registry) {
    ops.add("VarHandleOp", 0, |setup| {
        let handle = Tensor::from_opaque(DType::Resource, cell(setup)?);
        kernel(move |_, _| Ok(handle.clone()))
    })
    .hints(&["shared_name", "debug_name", "shape", "allowed_devices"])
    .uses_resource(ResourceUse::DeclaresVariable);
    ops.add("ReadVariableOp", 1, |setup| {
        let dtype = setup.get("dtype")?;
        kernel(move |args, cx| {
            let variable = variable(&args[0])?;
            typed(variable, &*read_whole(cx, variable)?, dtype).cloned()
        })
    })
    .reads_resource("Identity");
    ops.add("ResourceGather", 2, |setup| {
        let (dtype, batch_dims) = (setup.get("dtype")?, setup.get_or("batch_dims", 0)?);
        ensure!(batch_dims >= 0, "batch_dims must not be negative");
        kernel(move |args, cx| gather_rows(cx, variable(&args[0])?, dtype, &args[1], batch_dims))
    })
    .hints(&["validate_indices"])
    .reads_resource("GatherV2");
    ops.add_plain("VarIsInitializedOp", 1, |args, cx| {
        Ok(Tensor::scalar(read_with_patch(cx, variable(&args[0])?)?.value.is_some()))
    })
    .uses_resource(ResourceUse::Other);
    let build = ops.builder("GatherNd");
    ops.add("ResourceGatherNd", 2, move |setup| {
        let (gather, dtype) = (build(setup)?, setup.get("dtype")?);
        kernel(move |args, cx| {
            let variable = variable(&args[0])?;
            let contents = read_whole(cx, variable)?;
            with_value(&gather, typed(variable, &contents, dtype)?.clone(), args, cx)
        })
    })
    .reads_resource("GatherNd");
    ops.add("ResourceStridedSliceAssign", 5, |setup| {
        let prepare = slice_updater(setup)?;
        kernel_with_outputs(move |args, cx| {
            update(
                cx,
                &[&args[0]],
                |values| prepare(cx, values[0].shape(), args).map(|slice| (slice.len(), slice)),
                |slice, values| slice.apply(cx, values[0]),
            )?;
            Ok(Outputs::new())
        })
    })
    .outputs(&[])
    .writes_variables(1)
    .writes_sparsely(true);
    ops.add("VariableShape", 1, |setup| {
        let dtype = setup.get_or("out_type", DType::I32)?;
        kernel(move |args, cx| {
            let variable = variable(&args[0])?;
            let contents = read_with_patch(cx, variable)?;
            let value = contents.value.as_ref().ok_or_else(|| unset(&variable.name))?;
            cx.cast(
                cx.collect(&[value.rank()], value.shape().iter().map(|&dim| dim as i64))?,
                dtype,
            )
        })
    })
    .reads_resource("Shape")
    .reads_only_shapes();
    ops.add_plain("RngReadAndSkip", 3, skip_random_numbers).writes_variables(1);
    ops.add("AssignVariableOp", 2, assign).outputs(&[]).writes_variables(1);
    for (name, op) in [("AssignAddVariableOp", ADD), ("AssignSubVariableOp", SUB)] {
        ops.add(name, 2, move |_| {
            kernel_with_outputs(move |args, cx| {
                let variable = variable(&args[0])?;
                let write = Write::begin(cx, &[variable])?;
                let contents = write.read();
                let value = contents[0].value.as_ref().ok_or_else(|| unset(&variable.name))?;
                ensure!(
                    value.shape() == args[1].shape(),
                    "variable {:?} has shape {:?}",
                    variable.name,
                    value.shape()
                );
                let updated = op.apply(cx, value, &args[1])?;
                drop(contents);
                write.replace(cx, [updated]).map(|()| Outputs::new())
            })
        })
        .outputs(&[])
        .writes_variables(1)
        .adds_to_variable(true);
    }
}

/// The cell of the variable or table that a node declares.
pub fn cell(setup: &Setup) -> Result<Arc<Variable>> {
    let node = setup.node;

    ensure!(
        node.is_shared() || node.function.is_none(),
        Unimplemented,
        "a variable or table made anew by each call is not supported"
    );
    setup.variable(setup.get_or("container", "")?, &node.variable().unwrap_or_default())
}

fn typed<'a>(variable: &Variable, contents: &'a Contents, dtype: DType) -> Result<&'a Tensor> {
    let name = &variable.name;
    let value = contents.value.as_ref().ok_or_else(|| unset(name))?;
    ensure!(value.dtype() == dtype, "variable {name:?} holds {}, not {dtype}", value.dtype());
    Ok(value)
}

/// Gathers under the lock, since a write would have to copy a value that was held instead.
fn gather_rows(
    cx: &Context,
    variable: &Variable,
    dtype: DType,
    indices: &Tensor,
    batch_dims: i64,
) -> Result<Tensor> {
    let mut contents = read_with_patch(cx, variable)?;
    let (value, patch) = (typed(variable, &contents, dtype)?, contents.patch.as_ref());
    let rows = patch.and_then(|patch| patch.downcast_ref::<RowPatch>());
    if let Some(rows) = rows.filter(|rows| batch_dims == 0 && rows.can_overlay(value)) {
        let mut gathered = gather(cx, value, indices, 0, 0)?;
        rows.overlay(&cx.widen(indices)?.integers()?, &mut gathered)?;
        return Ok(gathered);
    }
    if patch.is_some() {
        drop(contents);
        contents = read_whole(cx, variable)?;
    }
    gather(cx, typed(variable, &contents, dtype)?, indices, batch_dims, batch_dims)
}

/// The row of a variable that each row of `updates` is for.
pub fn rows(cx: &Context, value: &Tensor, indices: &Tensor, updates: &Tensor) -> Result<Vec<i64>> {
    let Some((&count, row)) = value.shape().split_first() else {
        bail!(InvalidArgument, "the variable is a scalar")
    };
    let (shape, indices) = ([indices.shape(), row].concat(), indices.integers()?.into_vec());
    ensure!(updates.shape() == shape, "the updates must have shape {shape:?}");
    check_indices(cx, &indices, count).map(|()| indices)
}

/// Runs a kernel with a value in place of its first input.
fn with_value(kernel: &Kernel, value: Tensor, args: &Args, cx: &Context) -> Result<Tensor> {
    let inputs = [value].into_iter().chain(args.iter().skip(1).cloned());
    let operands = Vec::from_iter(inputs.map(Operand::Constant));
    Ok(kernel(&mut Args::new(&operands, &mut [], true), cx)?.remove(0))
}

/// Gives the state of a `tf.random.Generator`, and moves its 128-bit counter on.
fn skip_random_numbers(args: &mut Args, cx: &Context) -> Result<Tensor> {
    const PHILOX: i64 = 1;
    const ANY_ALGORITHM: i64 = 3;
    ensure!(
        matches!(args[1].integer()?, PHILOX | ANY_ALGORITHM),
        Unimplemented,
        "only the Philox algorithm is supported"
    );
    let &[numbers] = args[2].as_slice::<u64>()? else {
        bail!(InvalidArgument, "the count must be a scalar")
    };
    update(
        cx,
        &[&args[0]],
        |_| Ok((0, ())),
        |(), values| {
            let &[low, high, key, ..] = values[0].as_slice::<i64>()? else {
                bail!(InvalidArgument, "the state must have three elements")
            };
            let before = cx.collect(&[3], [low, high, key])?;
            let counter = u128::from(high as u64) << 64 | u128::from(low as u64);
            let counter = counter.wrapping_add(numbers.wrapping_mul(256).into());
            values[0].words_mut()[..2].copy_from_slice(&[counter as u64, (counter >> 64) as u64]);
            Ok(before)
        },
    )
}

fn assign(setup: &Setup) -> Result<Kernel> {
    let keep_shape = setup.get_or("validate_shape", false)?;
    kernel_with_outputs(move |args, cx| {
        let (new, variable) = (cx.own(&args[1])?, variable(&args[0])?);
        let write = Write::begin(cx, &[variable])?;
        if let Some(old) = &write.read()[0].value {
            let fits = old.dtype() == new.dtype() && (!keep_shape || old.shape() == new.shape());
            ensure!(fits, "variable {:?} holds {}", variable.name, old.summary());
        }
        write.replace(cx, [new])?;
        Ok(Outputs::new())
    })
}
