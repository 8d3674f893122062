//! The steps from protobufs to a graph that is ready to be placed.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::Devices;
use crate::cpu::Machine;
use crate::device::{Depot, DeviceManager};
use crate::error::{Result, ensure};
use crate::graph::{Graph, Library, Node};
use crate::optimize::{Folder, Frozen, Inliner, Optimizer, unsupported};

#[derive(Clone)]
pub struct Preparer {
    pub machine: Arc<Machine>,
    pub optimizer: Optimizer,
    /// Those of the workers that were connected when this was made. They may have other ops.
    depots: Vec<Arc<dyn Depot>>,
}

impl Preparer {
    pub fn new(devices: &Devices, optimizer: Optimizer) -> Self {
        let depots = devices.list().iter().filter_map(|device| device.depot().cloned()).collect();
        Self { machine: devices.machine.clone(), optimizer, depots }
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
        let Machine { ops, custom, .. } = &*self.machine;
        let graph = import(Inliner::new(ops, library, self.optimizer.inlines))?;
        let mut graph = self.fold(graph, &|_| Ok(None))?;
        let has_other_kernel = |node: &Node| {
            let node = Node { lacks_kernel: true, ..node.clone() };
            custom.has_any(&node) || self.depots.iter().any(|depot| depot.supports(&node))
        };
        let missing = unsupported(ops, &mut graph, &has_other_kernel);
        Ok((graph, missing))
    }

    pub fn fold(&self, graph: Graph, frozen: &Frozen) -> Result<Graph> {
        let Machine { ops, simd, pool, custom, .. } = &*self.machine;
        let has_custom_kernel = |node: &Node| custom.has_any(node);
        Folder::new(ops, *simd, pool, frozen, self.optimizer, &has_custom_kernel).fold(graph)
    }
}

pub fn ensure_supported(missing: &BTreeSet<String>) -> Result<()> {
    let list = missing.iter().map(String::as_str).collect::<Vec<_>>().join(", ");
    ensure!(missing.is_empty(), Unimplemented, "it needs what tensorcast does not support: {list}");
    Ok(())
}
