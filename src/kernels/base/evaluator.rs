//! Runs one node outside a program: to fold it, to learn its shapes, or for a device that lacks it.

use super::{Context, DryRun, IsCancelled, Kernel, Registry, Variables};
use crate::error::{Result, catch_panic};
use crate::graph::Node;
use crate::kernels::simd::Simd;
use crate::pool::Pool;
use crate::tensor::{Arena, Tensor};

/// Builds a node's kernel and calls it. A panic in either becomes an error.
pub struct Evaluator<'a> {
    ops: &'a Registry,
    simd: Simd,
    pool: &'a Pool,
    arena: Arena,
    allowance: usize,
    dry_run: Option<&'a DryRun>,
    is_cancelled: Option<&'a IsCancelled<'a>>,
    variables: Option<&'a Variables<'a>>,
    spent: usize,
}

impl<'a> Evaluator<'a> {
    /// The results, and the kernel's scratch space, come from `arena`.
    pub fn new(ops: &'a Registry, simd: Simd, pool: &'a Pool, arena: Arena) -> Self {
        let (dry_run, is_cancelled, variables, spent) = Default::default();
        let allowance = usize::MAX;
        Self { ops, simd, pool, arena, allowance, dry_run, is_cancelled, variables, spent }
    }

    /// Makes a kernel fail if it needs more than this much work.
    pub fn with_allowance(self, allowance: usize) -> Self {
        Self { allowance, ..self }
    }

    pub fn with_dry_run(self, dry_run: &'a DryRun) -> Self {
        Self { dry_run: Some(dry_run), ..self }
    }

    #[cfg(feature = "pjrt")]
    pub fn cancelled_by(self, is_cancelled: &'a IsCancelled<'a>) -> Self {
        Self { is_cancelled: Some(is_cancelled), ..self }
    }

    #[cfg(feature = "remote")]
    pub fn with_variables(self, variables: &'a Variables<'a>) -> Self {
        Self { variables: Some(variables), ..self }
    }

    pub fn evaluate(&mut self, node: &Node, inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let kernel = catch_panic(|| self.ops.find(&node.op)?.build(node, self.variables))??;
        self.call(&kernel, inputs)
    }

    /// Calls a kernel that has been built already, such as a fused one.
    pub fn call(&mut self, kernel: &Kernel, inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let cx = Context::new(self.simd, self.pool, &mut self.arena);
        let mut cx = cx.with_allowance(self.allowance).cancelled_by(self.is_cancelled);
        cx.dry_run = self.dry_run;
        let outputs = cx.call(kernel, inputs);
        self.spent = cx.spent();
        Ok(outputs?.into_vec())
    }

    /// The work that the last kernel asked for, which exceeds the allowance if the allowance
    /// stopped the kernel.
    pub fn spent(&self) -> usize {
        self.spent
    }
}
