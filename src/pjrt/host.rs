//! The CPU's kernels, as a plugin's device uses them: for shapes, and for nodes that it cannot run.

use std::sync::Arc;

use tokio::sync::oneshot;

use super::thread::{CallerWatch, received};
use crate::device::Pending;
use crate::error::{Result, error};
use crate::graph::Node;
use crate::kernels::{Context, DryRun, Registry, Simd};
use crate::pool::Pool;
use crate::tensor::{Arena, Memory, Tensor};

/// The work on known values that is done while lowering. Anything larger is left to the device.
const FOLDED_WORK: usize = 1 << 14;

pub struct Host {
    pub ops: Arc<Registry>,
    pub simd: Simd,
    pub pool: Pool,
    /// The device's.
    pub memory: Memory,
}

impl Host {
    /// Runs a node on a compute thread, for as long as the caller wants it.
    pub fn run(
        self: &Arc<Self>,
        node: Node,
        inputs: Vec<Tensor>,
        caller: CallerWatch,
    ) -> Pending<Vec<Tensor>> {
        let (host, (sender, outcome)) = (self.clone(), oneshot::channel());
        self.pool.spawn(move || {
            let outputs = {
                let arena = &mut Arena::new(host.memory.clone());
                let is_cancelled = || caller.check().is_err();
                let cx = Context::new(host.simd, &host.pool, arena);
                host.call(&node, inputs, &cx.cancelled_by(Some(&is_cancelled)))
            };
            drop(sender.send(outputs));
        });
        received(outcome)
    }

    /// Runs a node if that takes next to no time.
    pub fn fold(&self, node: &Node, inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let arena = &mut Arena::default();
        self.call(
            node,
            inputs,
            &Context::new(self.simd, &self.pool, arena).with_allowance(FOLDED_WORK),
        )
    }

    /// Checks a node's inputs as a run would, and gives results whose elements mean nothing.
    pub fn dry_run(&self, node: &Node, inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let (arena, dry_run) = (&mut Arena::default(), DryRun::new(true));
        self.call(node, inputs, &Context::new(self.simd, &self.pool, arena).with_dry_run(&dry_run))
    }

    fn call(&self, node: &Node, inputs: Vec<Tensor>, cx: &Context) -> Result<Vec<Tensor>> {
        let op = self.ops.get(&node.op).ok_or_else(|| error!(Unimplemented, "it has no kernel"))?;
        Ok(cx.call(&op.build(node, None)?, inputs)?.into_vec())
    }
}
