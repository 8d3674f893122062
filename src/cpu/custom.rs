//! Users' kernels as steps of the executor.

use std::collections::HashMap;

use uuid::Uuid;

use super::CpuContext;
use crate::backend::{self, BRIEF_WORK, KernelContext};
use crate::device::Device;
use crate::error::{Result, ensure};
use crate::graph::{Graph, Node, NodeId};
use crate::kernels::{Denormals, Kernel};

/// The work that a kernel counts as if it says that it is brief.
const BRIEF_KERNEL_WORK: usize = 5_000;

/// Builds the kernels that users have for nodes of this graph, and marks those nodes.
pub fn take_custom_kernels(
    cpu: &CpuContext,
    device: &Device,
    model: Uuid,
    graph: &mut Graph,
) -> Result<HashMap<NodeId, Kernel>> {
    let mut kernels = HashMap::new();
    for (id, node) in graph.nodes.iter_mut().enumerate() {
        if let Some(kernel) = user_kernel(cpu, device, model, node) {
            kernels.insert(id, kernel?);
            mark_custom(node);
        }
    }
    Ok(kernels)
}

/// Labels a node that runs a user's kernel, so that nothing fuses it.
pub fn mark_custom(node: &mut Node) {
    node.set_label(format!("{}, custom", node.op));
}

/// Builds the kernel that a user has for this node on this device, if there is one.
pub fn user_kernel(
    cpu: &CpuContext,
    device: &Device,
    model: Uuid,
    node: &Node,
) -> Option<Result<Kernel>> {
    let creator = cpu.custom.find(device.info().device_type(), node)?;
    let kernel = match creator.create(backend::Node::alone(node), device) {
        Ok(kernel) => kernel,
        Err(error) => return Some(Err(error.within(node.describe()))),
    };
    let (count, device, resources) = (node.outputs, device.clone(), cpu.user_resources(model));
    let is_brief = kernel.is_brief();
    Some(Ok(Box::new(move |args, cx| {
        if is_brief {
            cx.spend(BRIEF_KERNEL_WORK)?;
        } else {
            cx.may_block()?;
            cx.spend(BRIEF_WORK)?;
        }
        let _mode = Denormals::KEPT.enter();
        let context = KernelContext { inner: cx, device: &device, resources: &resources };
        let mut outputs = kernel.compute_in(&context, &Vec::from_iter(args.iter().cloned()))?;
        let made = outputs.len();
        ensure!(made == count, Internal, "the kernel returned {made} outputs, not {count}");
        outputs.iter_mut().try_for_each(|output| output.charge_to(device.memory()))?;
        Ok(outputs.into())
    })))
}
