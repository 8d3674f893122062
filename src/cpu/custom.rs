//! Users' kernels as steps of the executor.

use std::collections::HashMap;

use super::execute::BRIEF_WORK;
use crate::backend::{self, CustomKernels};
use crate::device::Device;
use crate::error::{Result, ensure};
use crate::graph::{Graph, NodeId};
use crate::kernels::{Denormals, Kernel};

/// Builds the kernels that users have for nodes of this graph. Those nodes' ops become
/// descriptions, which nothing fuses.
pub fn take_custom_kernels(
    custom: &CustomKernels,
    device: &Device,
    graph: &mut Graph,
) -> Result<HashMap<NodeId, Kernel>> {
    let mut kernels = HashMap::new();
    for (id, node) in graph.nodes.iter_mut().enumerate() {
        if let Some(creator) = custom.find(device.info().device_type(), node) {
            let kernel = creator.create(backend::Node::alone(node), device);
            let kernel = kernel.map_err(|error| error.within(node.describe()))?;
            kernels.insert(id, adapt(kernel, node.outputs, device.clone()));
            node.op += ", custom";
        }
    }
    Ok(kernels)
}

fn adapt(kernel: Box<dyn backend::Kernel>, count: usize, device: Device) -> Kernel {
    Box::new(move |args, cx| {
        // Its cost is unknown, so it never runs on an actor's thread.
        cx.spend(BRIEF_WORK)?;
        let _mode = Denormals::KEPT.enter();
        let mut outputs = kernel.compute(&args.iter().cloned().collect::<Vec<_>>())?;
        let made = outputs.len();
        ensure!(made == count, Internal, "the kernel returned {made} outputs, not {count}");
        outputs.iter_mut().try_for_each(|output| output.charge_to(device.memory()))?;
        Ok(outputs.into())
    })
}
