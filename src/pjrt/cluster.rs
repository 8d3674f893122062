//! Compiled clusters of nodes, and their cache.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::block::{Block, Frame};
use super::engine::{CompiledProgram, Engine};
use super::lower::{self, TraceResult};
use super::thread::CallerWatch;
use crate::error::{Code, Result};
use crate::graph::NodeId;

/// As many consecutive nodes of a block as could be lowered for some inputs. Usually a cluster is
/// the whole block.
pub struct CompiledCluster {
    pub trace: TraceResult,
    /// The program, or `None` if the cluster has only shape arithmetic.
    pub program: Option<CompiledProgram>,
}

impl CompiledCluster {
    /// Halves a cluster that the plugin refuses, down to one node, which then runs on the host.
    fn new(engine: &Engine, block: &Block, start: NodeId, frame: &Frame) -> Result<Self> {
        let (mut limit, mut refusal) = (block.graph.nodes.len(), None);
        loop {
            let (trace, module) = lower::cluster(&engine.host, block, start..limit, frame)?;
            let compile = |(text, results): (String, _)| {
                tracing::trace!("lowered to\n{text}");
                engine.compile(text.as_bytes(), results)
            };
            let error = match module.map(compile).transpose() {
                Ok(program) => {
                    if let Some(error) = refusal.filter(|_| limit == start) {
                        let node = block.graph.nodes[start].describe();
                        tracing::warn!(%error, "{node} runs on the host");
                    }
                    return Ok(Self { trace, program });
                }
                Err(error) => error,
            };
            let is_passing = matches!(
                error.code(),
                Code::ResourceExhausted | Code::Unavailable | Code::DataLoss
            );
            // A plugin that can compile nothing is set up wrongly, which the user has to hear of.
            let compiles_any = || {
                let (text, results) = lower::least_module();
                engine.compile(text.as_bytes(), results).is_ok()
            };
            if is_passing || trace.end == start || (refusal.is_none() && !compiles_any()) {
                return Err(error);
            }
            (limit, refusal) = (start + (trace.end - start) / 2, Some(error));
        }
    }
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
            if let Some(known) = cache.find(&block, start, &frame) {
                return Ok(known);
            }
            let cluster = Arc::new(CompiledCluster::new(&owner, &block, start, &frame)?);
            cache.add(owner.cache_size, ClusterStart { block: block.id, node: start }, &cluster);
            Ok(cluster)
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

    fn add(&self, capacity: usize, start: ClusterStart, cluster: &Arc<CompiledCluster>) {
        let mut all = self.0.lock();
        let known = all.entry(start).or_default();
        known.push(cluster.clone());
        let evicted = (known.len() > capacity).then(|| known.remove(0));
        drop(all);
        drop(evicted);
    }
}
