//! One op or function call of a client: its inputs, what runs it, and what becomes of its results.

use std::sync::Arc;

use super::admission::SMALL_BYTES;
use super::context::{ClientContext, charge};
use super::instances::Instance;
use super::rendezvous::{Edge, FrameAndIter};
use crate::device::Device;
use crate::error::{Result, bail, ensure, error};
use crate::graph::{Attr, Attrs, Node, encode_shape};
use crate::proto::eager::{Input, NO_HANDLES, Operation, Results};
use crate::remote::wire;
use crate::tensor::{Tensor, Variable};

/// Runs an operation. Its outputs are kept under `numbers`, or under 0, 1, 2 and so on if `numbers`
/// is empty.
pub async fn run(
    context: &Arc<ClientContext>,
    mut operation: Operation,
    numbers: &[i32],
) -> Result<Results> {
    let (device, mut reservation) = (context.device(&operation.device)?, Vec::new());
    if let declared @ 1.. = wire::declared_in(&operation.attrs) {
        reservation.push(charge(&device, declared)?);
    }
    let value = |input: &mut Input| match (&input.remote_handle, input.tensor.take()) {
        (Some(handle), _) => context.tensor(handle),
        (None, Some(proto)) => context.decode(&proto, &device).map(|(tensor, charge)| {
            reservation.push(charge);
            tensor
        }),
        (None, None) => bail!(InvalidArgument, "an input is neither a tensor nor a handle"),
    };
    let inputs = operation.op_inputs.iter_mut().map(value).collect::<Result<Vec<_>>>()?;
    let mut outputs = compute(context, &operation, &device, inputs).await?;
    drop(reservation);
    if operation.id == NO_HANDLES {
        // A large result counts until it has been sent.
        for output in outputs.iter_mut().filter(|output| output.footprint() > SMALL_BYTES) {
            let host = if device.store().is_some() { context.device("")? } else { device.clone() };
            output.charge_to(host.memory())?;
        }
        return Ok(Results {
            shape: Vec::new(),
            tensor: outputs.iter().map(wire::encode).collect::<Result<_>>()?,
        });
    }
    let (given, count) = (numbers.len(), outputs.len());
    ensure!(given == 0 || given == count, "{given} output numbers were given for {count} outputs");
    let shape = outputs.iter().map(|output| encode_shape(&output.shape().into())).collect();
    let numbers = numbers.iter().copied().chain(0..);
    context.keep(operation.id, numbers.zip(outputs), &device)?;
    Ok(Results { shape, tensor: Vec::new() })
}

async fn compute(
    context: &Arc<ClientContext>,
    operation: &Operation,
    device: &Device,
    inputs: Vec<Tensor>,
) -> Result<Vec<Tensor>> {
    let node = |op: &str| Node {
        attrs: Attrs::decode(&operation.attrs, &Attrs::default()),
        ..Node::new("", op, &[])
    };
    let (op, step) = (operation.name.as_str(), context.id as i64);
    let ops = context.env.devices.ops();
    match (op, &inputs[..]) {
        _ if operation.is_function => {}
        ("_Send" | "_HostSend", [tensor]) => {
            Edge::of(&operation.attrs)?.send(
                context,
                device,
                step,
                FrameAndIter::default(),
                Some(tensor.clone()),
            )?;
            return Ok(Vec::new());
        }
        ("_Recv" | "_HostRecv", []) => {
            let (edge, _blocked) = (Edge::of(&operation.attrs)?, Blocked::new(context));
            let tensor = edge.receive(context, device, step, FrameAndIter::default()).await?;
            return Ok(vec![
                tensor
                    .ok_or_else(|| error!(InvalidArgument, "the tensor that was sent is dead"))?,
            ]);
        }
        ("DestroyResourceOp", [handle]) => {
            handle.opaque::<Variable>().inspect(|variable| drop(variable.replace(None)));
            return Ok(Vec::new());
        }
        (_, reserved @ ([] | [_, _])) if ops.get(op).is_some_and(|op| op.traits.is_handle()) => {
            let mut declaration = node(ops.current_name(op));
            ops.resolve(&mut declaration);
            for (name, key) in Node::RESERVED_KEYS.into_iter().zip(reserved) {
                declaration.attrs.set(name, Attr::Tensor(key.clone()));
            }
            return Ok(vec![context.resources(device)(&declaration)?]);
        }
        _ => {}
    }
    match &*context.instances.get(context, operation, device, &inputs).await? {
        Instance::Whole(function) => {
            let varying = inputs.into_iter().take(function.info().inputs().len());
            Ok(function.call_positional(varying).await?.into_vec())
        }
        Instance::Dataflow { graph, .. } => {
            Box::pin(graph.run(context, device, operation.func_step_id, inputs)).await
        }
    }
}

/// While this guard lives, components do not wait for the client's stream.
struct Blocked<'a>(&'a ClientContext);

impl<'a> Blocked<'a> {
    fn new(context: &'a ClientContext) -> Self {
        context.backlog.send_modify(|backlog| backlog.blocked += 1);
        Self(context)
    }
}

impl Drop for Blocked<'_> {
    fn drop(&mut self) {
        self.0.backlog.send_modify(|backlog| backlog.blocked -= 1);
    }
}
