//! The steps from protobufs to a graph that is ready to be placed.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::Devices;
use crate::actors::SystemHandle;
use crate::cpu::CpuContext;
use crate::device::{Device, DeviceManager};
use crate::error::{Result, ensure};
use crate::graph::{Graph, Library, Node};
use crate::optimize::{Folder, Frozen, Inliner, Optimizer, Stage, rewrite_arithmetic, unsupported};

#[derive(Clone)]
pub struct Preparer {
    pub cpu: Arc<CpuContext>,
    pub optimizer: Optimizer,
    /// Its workers and plugins may have other ops.
    system: SystemHandle,
}

impl Preparer {
    pub fn new(devices: &Devices, optimizer: Optimizer) -> Self {
        Self { cpu: devices.cpu.clone(), optimizer, system: devices.system.clone() }
    }

    pub fn with_optimizer(&self, optimizer: Optimizer) -> Self {
        Self { optimizer, ..self.clone() }
    }

    /// A graph before its weights are read, and all in it that cannot run.
    pub fn draft(
        &self,
        library: &Library,
        import: impl FnOnce(Inliner) -> Result<Graph>,
    ) -> Result<(Graph, BTreeSet<String>)> {
        let CpuContext { ops, custom, budget, .. } = &*self.cpu;
        let graph = import(Inliner::new(ops, library, self.optimizer.inlines, budget)?)?;
        let mut graph = self.fold(graph, &|_| Ok(None))?;
        if self.optimizer.rewrites_arithmetic {
            for stage in [Stage::Constants, Stage::Functions] {
                if rewrite_arithmetic(&mut graph, stage, &|node| custom.has_any(node)) {
                    graph = self.fold(graph, &|_| Ok(None))?;
                }
            }
        }
        let devices = self.system.snapshot().list();
        let has_other_kernel = |node: &Node| {
            custom.has_any(node)
                || devices.iter().filter_map(Device::store).any(|store| store.supports(node))
        };
        let missing = unsupported(ops, &mut graph, &has_other_kernel);
        Ok((graph, missing))
    }

    pub fn fold(&self, graph: Graph, frozen: &Frozen) -> Result<Graph> {
        let CpuContext { ops, simd, pool, custom, budget, .. } = &*self.cpu;
        let has_custom_kernel = |node: &Node| custom.has_any(node);
        Folder::new(ops, *simd, pool, budget, frozen, self.optimizer, &has_custom_kernel)
            .fold(graph)
    }
}

pub fn ensure_supported(missing: &BTreeSet<String>) -> Result<()> {
    let list = missing.iter().map(String::as_str).collect::<Vec<_>>().join(", ");
    ensure!(missing.is_empty(), Unimplemented, "it needs what tensorcast does not support: {list}");
    Ok(())
}
