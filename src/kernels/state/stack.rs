//! TF1's stacks, which keep a loop's values for its gradient. Each lives for one run.

use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};

use crate::error::{Result, ensure, error};
use crate::graph::ResourceUse;
use crate::kernels::base::{Args, Outputs, Registry, kernel, kernel_with_outputs};
use crate::tensor::{DType, Reservation, Tensor};

struct Stack {
    dtype: DType,
    max_len: usize,
    items: Vec<(Tensor, Reservation)>,
}

pub fn register(ops: &mut Registry) {
    ops.add("StackV2", 1, |setup| {
        let dtype = setup.get("elem_type")?;
        ensure!(dtype != DType::Resource, Unimplemented, "stacks of resources are not supported");
        kernel(move |args, _| {
            let max_len = usize::try_from(args[0].integer()?).unwrap_or(usize::MAX);
            let stack = Stack { dtype, max_len, items: Vec::new() };
            Ok(Tensor::from_opaque(DType::Resource, Arc::new(Mutex::new(stack))))
        })
    })
    .hints(&["stack_name"])
    .uses_resource(ResourceUse::Other);
    ops.add_plain("StackPushV2", 2, |args, cx| {
        let (mut stack, item) = (stack(args)?, &args[1]);
        ensure!(item.dtype() == stack.dtype, "the stack holds {}", stack.dtype);
        ensure!(stack.items.len() < stack.max_len, "the stack is full at {} items", stack.max_len);
        stack.items.push((item.clone(), cx.reserve(size_of::<(Tensor, Reservation)>())?));
        Ok(item.clone())
    })
    .hints(&["swap_memory"])
    .uses_resource(ResourceUse::Other);
    ops.add_plain("StackPopV2", 1, |args, _| {
        let top = stack(args)?.items.pop().map(|(item, _)| item);
        top.ok_or_else(|| error!(InvalidArgument, "the stack is empty"))
    })
    .output_types(&[(0, "elem_type")])
    .uses_resource(ResourceUse::Other);
    ops.add("StackCloseV2", 1, |_| {
        kernel_with_outputs(|args, _| {
            stack(args).map(|mut stack| stack.items.clear()).map(|()| Outputs::new())
        })
    })
    .outputs(&[])
    .uses_resource(ResourceUse::Other);
}

fn stack<'a>(args: &'a Args) -> Result<MutexGuard<'a, Stack>> {
    let stack = args[0].opaque().map(Mutex::lock);
    stack.ok_or_else(|| error!(InvalidArgument, "expected a stack, got {}", args[0].summary()))
}
