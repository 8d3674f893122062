//! Resource variables. Those that nothing writes are constants by the time a graph runs.

use std::sync::Arc;

use crate::error::{Error, Result, bail, ensure, error};
use crate::graph::ResourceUse;
use crate::kernels::array::{check_indices, gather, slice_updater};
use crate::kernels::base::{
    Args, Context, Kernel, Operand, Outputs, Registry, Setup, kernel, kernel_with_outputs,
};
use crate::kernels::math::{ADD, SUB};
use crate::tensor::{DType, Tensor, Variable};

pub fn register(ops: &mut Registry) {
    ops.add("VarHandleOp", 0, |setup| {
        let handle = Tensor::from_opaque(DType::Resource, cell(setup)?);
        kernel(move |_, _| Ok(handle.clone()))
    })
    .hints(&["shared_name", "debug_name", "shape", "allowed_devices"])
    .uses_resource(ResourceUse::DeclaresVariable);
    ops.add("ReadVariableOp", 1, |setup| {
        let dtype = setup.get("dtype")?;
        kernel(move |args, _| read(&args[0], dtype))
    })
    .reads_resource("Identity");
    ops.add("ResourceGather", 2, |setup| {
        let (dtype, batch_dims) = (setup.get("dtype")?, setup.get_or("batch_dims", 0)?);
        ensure!(batch_dims >= 0, "batch_dims must not be negative");
        kernel(move |args, cx| {
            gather(cx, &read(&args[0], dtype)?, &args[1], batch_dims, batch_dims)
        })
    })
    .hints(&["validate_indices"])
    .reads_resource("GatherV2");
    ops.add_plain("VarIsInitializedOp", 1, |args, _| {
        Ok(Tensor::scalar(variable(&args[0])?.value.lock().is_some()))
    })
    .uses_resource(ResourceUse::Other);
    let build = ops.builder("GatherNd");
    ops.add("ResourceGatherNd", 2, move |setup| {
        let (gather, dtype) = (build(setup)?, setup.get("dtype")?);
        kernel(move |args, cx| with_value(&gather, read(&args[0], dtype)?, args, cx))
    })
    .reads_resource("GatherNd");
    ops.add("ResourceStridedSliceAssign", 5, |setup| {
        let prepare = slice_updater(setup)?;
        kernel_with_outputs(move |args, cx| {
            update_in_place(cx, &[&args[0]], |values| {
                prepare(cx, values[0].shape(), args)?.apply(cx, values[0])
            })?;
            Ok(Outputs::new())
        })
    })
    .outputs(&[])
    .writes_variables(1);
    ops.add("VariableShape", 1, |setup| {
        let dtype = setup.get_or("out_type", DType::I32)?;
        kernel(move |args, cx| {
            let value = snapshot(&args[0])?;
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
                let mut value = variable.value.lock();
                let value = value.as_mut().ok_or_else(|| unset(&variable.name))?;
                ensure!(
                    value.shape() == args[1].shape(),
                    "variable {:?} has shape {:?}",
                    variable.name,
                    value.shape()
                );
                let updated = op.apply(cx, value, &args[1])?;
                cx.release(std::mem::replace(value, updated));
                Ok(Outputs::new())
            })
        })
        .outputs(&[])
        .writes_variables(1);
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

fn variable(handle: &Tensor) -> Result<&Variable> {
    handle
        .opaque()
        .ok_or_else(|| error!(InvalidArgument, "expected a variable, got {}", handle.summary()))
}

fn snapshot(handle: &Tensor) -> Result<Tensor> {
    let Variable { name, value } = variable(handle)?;
    value.lock().clone().ok_or_else(|| unset(name))
}

/// TensorFlow gives this code for a read, and for the other ops one of three.
fn unset(name: &str) -> Error {
    error!(FailedPrecondition, "variable {name:?} has no value")
}

fn read(handle: &Tensor, dtype: DType) -> Result<Tensor> {
    let (name, value) = (&variable(handle)?.name, snapshot(handle)?);
    ensure!(value.dtype() == dtype, "variable {name:?} holds {}, not {dtype}", value.dtype());
    Ok(value)
}

/// Lends `update` the values of some variables, each copied first if a reader still holds it.
/// `update` must not fail once it has changed anything, so it must neither spend nor poll then.
pub fn update_in_place<T>(
    cx: &Context,
    handles: &[&Tensor],
    update: impl FnOnce(&mut [&mut Tensor]) -> Result<T>,
) -> Result<T> {
    let variables = handles.iter().map(|handle| variable(handle)).collect::<Result<Vec<_>>>()?;
    // The variables are locked in the order of their addresses, so that two steps cannot wait for
    // each other.
    let mut order = Vec::from_iter(variables.into_iter().enumerate());
    order.sort_by_key(|(_, variable)| std::ptr::from_ref(*variable));
    ensure!(
        order.windows(2).all(|pair| !std::ptr::eq(pair[0].1, pair[1].1)),
        "it takes one variable twice"
    );
    let mut locked = Vec::from_iter(
        order.into_iter().map(|(at, variable)| (at, &variable.name, variable.value.lock())),
    );
    locked.sort_by_key(|(at, ..)| *at);
    let mut values = Vec::new();
    for (_, name, value) in &mut locked {
        let value = value.as_mut().ok_or_else(|| unset(name))?;
        ensure!(
            !matches!(value.dtype(), DType::Resource | DType::Variant),
            "variable {name:?} holds {}",
            value.dtype()
        );
        if !value.is_unique() {
            *value = cx.copy(value)?;
        }
        values.push(value);
    }
    update(&mut values)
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
    update_in_place(cx, &[&args[0]], |values| {
        let &[low, high, key, ..] = values[0].as_slice::<i64>()? else {
            bail!(InvalidArgument, "the state must have three elements")
        };
        let before = cx.collect(&[3], [low, high, key])?;
        let counter = u128::from(high as u64) << 64 | u128::from(low as u64);
        let counter = counter.wrapping_add(numbers.wrapping_mul(256).into());
        values[0].words_mut()[..2].copy_from_slice(&[counter as u64, (counter >> 64) as u64]);
        Ok(before)
    })
}

fn assign(setup: &Setup) -> Result<Kernel> {
    let keep_shape = setup.get_or("validate_shape", false)?;
    kernel_with_outputs(move |args, cx| {
        let (new, Variable { name, value }) = (cx.own(&args[1])?, variable(&args[0])?);
        let mut value = value.lock();
        if let Some(old) = &*value {
            let fits = old.dtype() == new.dtype() && (!keep_shape || old.shape() == new.shape());
            ensure!(fits, "variable {name:?} holds {}", old.summary());
        }
        *value = Some(new);
        Ok(Outputs::new())
    })
}
