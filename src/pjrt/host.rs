//! The CPU's kernels, as a plugin's device uses them: for shapes, and for nodes that it cannot run.

use std::sync::Arc;

use tokio::sync::oneshot;

use super::thread::{CallerWatch, received};
use crate::device::Pending;
use crate::error::Result;
use crate::graph::Node;
use crate::kernels::{DryRun, Evaluator, Registry, Simd};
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
        self.pool.spawn(Box::new(move || {
            let is_cancelled = || caller.check().is_err();
            let evaluator = host.evaluator(Arena::new(host.memory.clone()));
            let outputs = evaluator.cancelled_by(&is_cancelled).evaluate(&node, inputs);
            drop(sender.send(outputs));
        }));
        received(outcome)
    }

    /// Runs a node if that takes next to no time.
    pub fn fold(&self, node: &Node, inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
        self.evaluator(Arena::default()).with_allowance(FOLDED_WORK).evaluate(node, inputs)
    }

    /// Checks a node's inputs as a run would, and gives results whose elements mean nothing.
    pub fn dry_run(&self, node: &Node, inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
        self.evaluator(Arena::default()).with_dry_run(&DryRun::new(true)).evaluate(node, inputs)
    }

    fn evaluator(&self, arena: Arena) -> Evaluator<'_> {
        Evaluator::new(&self.ops, self.simd, &self.pool, arena)
    }
}
