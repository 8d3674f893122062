//! Resource variables. Those that nothing writes are constants by the time a graph runs.

use crate::error::{Result, ensure, error};
use crate::kernels::array::gather;
use crate::kernels::base::{Kernel, Outputs, Registry, Setup, kernel, kernel_with_outputs};
use crate::kernels::math::{ADD, SUB};
use crate::tensor::{DType, Tensor, Variable};

pub fn register(ops: &mut Registry) {
    ops.add("VarHandleOp", 0, |setup| {
        let is_per_call = setup.node.function.is_some() && setup.node.shared_name().is_none();
        ensure!(!is_per_call, Unimplemented, "a variable made anew by each call is not supported");
        let variable = setup
            .variable(setup.get_or("container", "")?, &setup.node.variable().unwrap_or_default())?;
        let handle = Tensor::from_opaque(DType::Resource, variable);
        kernel(move |_, _| Ok(handle.clone()))
    })
    .hints(&["shared_name", "debug_name", "shape", "allowed_devices"])
    .reads_state();
    ops.add("ReadVariableOp", 1, |setup| {
        let dtype = setup.get("dtype")?;
        kernel(move |args, _| read(&args[0], dtype))
    })
    .reads_state();
    ops.add("ResourceGather", 2, |setup| {
        let (dtype, batch_dims) = (setup.get("dtype")?, setup.get_or("batch_dims", 0)?);
        ensure!(batch_dims >= 0, "batch_dims must not be negative");
        kernel(move |args, cx| {
            gather(cx, &read(&args[0], dtype)?, &args[1], batch_dims, batch_dims)
        })
    })
    .hints(&["validate_indices"])
    .reads_state();
    ops.add_plain("VarIsInitializedOp", 1, |args, _| {
        Ok(Tensor::scalar(variable(&args[0])?.value.lock().is_some()))
    })
    .reads_state();
    ops.add("AssignVariableOp", 2, assign).outputs(&[]).with_effects();
    for (name, op) in [("AssignAddVariableOp", ADD), ("AssignSubVariableOp", SUB)] {
        ops.add(name, 2, move |_| {
            kernel_with_outputs(move |args, cx| {
                let variable = variable(&args[0])?;
                let mut value = variable.value.lock();
                let value = value
                    .as_mut()
                    .ok_or_else(|| error!(NotFound, "variable {:?} has no value", variable.name))?;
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
        .with_effects();
    }
}

fn variable(handle: &Tensor) -> Result<&Variable> {
    handle
        .opaque()
        .ok_or_else(|| error!(InvalidArgument, "expected a variable, got {}", handle.summary()))
}

fn read(handle: &Tensor, dtype: DType) -> Result<Tensor> {
    let Variable { name, value } = variable(handle)?;
    let value = value
        .lock()
        .clone()
        .ok_or_else(|| error!(FailedPrecondition, "variable {name:?} has no value"))?;
    ensure!(value.dtype() == dtype, "variable {name:?} holds {}, not {dtype}", value.dtype());
    Ok(value)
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
