//! The steps from protobufs to a graph that is ready to be placed.

use std::collections::BTreeSet;

use super::context::RuntimeContext;
use crate::cpu::CpuContext;
use crate::device::{Device, DeviceManager};
use crate::error::{Result, ensure};
use crate::graph::{Graph, Library, Node};
use crate::optimize::{
    Folder, Frozen, Inliner, Optimizer, RewriteStage, drop_self_assignments, rewrite_arithmetic,
    unsupported,
};

impl RuntimeContext {
    /// Imports a graph and optimizes it, without reading its weights. Also lists all in the graph that
    /// no device can run.
    pub fn import_graph(
        &self,
        library: &Library,
        optimizer: Optimizer,
        import: impl FnOnce(Inliner) -> Result<Graph>,
    ) -> Result<(Graph, BTreeSet<String>)> {
        let CpuContext { ops, custom, budget, .. } = &*self.cpu;
        let graph = import(Inliner::new(ops, library, optimizer.inlines, budget)?)?;
        let mut graph = self.fold(graph, optimizer, &|_| Ok(None))?;
        if optimizer.folds && drop_self_assignments(&mut graph) {
            graph = self.fold(graph, optimizer, &|_| Ok(None))?;
        }
        if optimizer.rewrites_arithmetic {
            for stage in [RewriteStage::Constants, RewriteStage::Functions] {
                if rewrite_arithmetic(ops, &mut graph, stage, &|node| custom.has_any(node)) {
                    graph = self.fold(graph, optimizer, &|_| Ok(None))?;
                }
            }
        }
        // Workers and plugins may have ops that the host lacks.
        let devices = self.system.snapshot().list();
        let has_other_kernel = |node: &Node| {
            custom.has_any(node)
                || devices.iter().filter_map(Device::store).any(|store| store.supports(node))
        };
        let missing = unsupported(ops, &mut graph, &has_other_kernel);
        Ok((graph, missing))
    }

    pub fn fold(&self, graph: Graph, optimizer: Optimizer, frozen: &Frozen) -> Result<Graph> {
        let CpuContext { ops, simd, pool, custom, budget, .. } = &*self.cpu;
        let has_custom_kernel = |node: &Node| custom.has_any(node);
        Folder::new(ops, *simd, pool, budget, frozen, optimizer, &has_custom_kernel).fold(graph)
    }
}

pub fn ensure_supported(missing: &BTreeSet<String>) -> Result<()> {
    let list = missing.iter().map(String::as_str).collect::<Vec<_>>().join(", ");
    ensure!(missing.is_empty(), Unimplemented, "it needs what tensorcast does not support: {list}");
    Ok(())
}
