//! Compiled clusters of nodes, and their cache.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::block::{Block, Frame};
use super::engine::{CompiledProgram, Engine};
use super::lower::{self, TraceResult};
use super::thread::CallerWatch;
use crate::error::Result;
use crate::graph::NodeId;

/// As many consecutive nodes of a block as could be lowered for some inputs. Usually a cluster is
/// the whole block.
pub struct CompiledCluster {
    pub trace: TraceResult,
    /// The program, or `None` if the cluster has only shape arithmetic.
    pub program: Option<CompiledProgram>,
}

/// The node at which a cluster begins.
#[derive(PartialEq, Eq, Hash)]
struct ClusterStart {
    block: usize,
    node: NodeId,
}

/// For each node where a cluster begins, the clusters that were compiled for recent inputs, with
/// the most recently used last.
#[derive(Default)]
pub struct ClusterCache(Mutex<HashMap<ClusterStart, Vec<Arc<CompiledCluster>>>>);

impl ClusterCache {
    /// Finds the cluster that begins at a node, or has it compiled.
    pub async fn cluster(
        self: &Arc<Self>,
        engine: &Arc<Engine>,
        caller: &CallerWatch,
        block: &Arc<Block>,
        start: NodeId,
        frame: &Frame,
    ) -> Result<Arc<CompiledCluster>> {
        if let Some(known) = self.find(block, start, frame) {
            return Ok(known);
        }
        let (cache, owner, block, frame) =
            (self.clone(), engine.clone(), block.clone(), frame.clone());
        let caller = caller.clone();
        // One thread compiles, so of several calls with a new shape only the first does.
        let compile = async move {
            caller.check()?;
            cache
                .find(&block, start, &frame)
                .map_or_else(|| cache.add(&owner, &block, start, &frame), Ok)
        };
        engine.compiler.run(compile).await
    }

    fn find(&self, block: &Block, start: NodeId, frame: &Frame) -> Option<Arc<CompiledCluster>> {
        let mut all = self.0.lock();
        let known = all.get_mut(&ClusterStart { block: block.id, node: start })?;
        let index = known.iter().rposition(|cluster| cluster.trace.fits(frame))?;
        known[index..].rotate_left(1);
        known.last().cloned()
    }

    fn add(
        &self,
        engine: &Engine,
        block: &Block,
        start: NodeId,
        frame: &Frame,
    ) -> Result<Arc<CompiledCluster>> {
        let (trace, module) = lower::cluster(&engine.host, block, start, frame)?;
        let compile = |(text, results): (String, _)| {
            tracing::trace!("lowered to\n{text}");
            engine.compile(text.as_bytes(), results)
        };
        let cluster =
            Arc::new(CompiledCluster { trace, program: module.map(compile).transpose()? });
        let mut all = self.0.lock();
        let known = all.entry(ClusterStart { block: block.id, node: start }).or_default();
        known.push(cluster.clone());
        let evicted = (known.len() > engine.cache_size).then(|| known.remove(0));
        drop(all);
        drop(evicted);
        Ok(cluster)
    }
}
