//! The backend of a plugin's device.

use std::sync::{Arc, Weak};

use futures::FutureExt;
use futures::executor::block_on;
use futures::future::ready;
use tracing::Instrument;

use super::block::Block;
use super::cluster::ClusterCache;
use super::engine::{Engine, RunValue};
use super::ffi::element_code;
use super::lower;
use super::run::SegmentRun;
use super::thread::{CallerWatch, ExecutorThread};
use crate::backend::{Backend, Execution, Partition, Program, Turn};
use crate::device::{DeviceStore, Pending};
use crate::error::{Result, error};
use crate::graph::Node;
use crate::tensor::Tensor;

pub struct PluginBackend {
    pub engine: Arc<Engine>,
    /// The launcher thread is first, so that it is joined first: its runs may be waiting for the
    /// compiler thread.
    pub _threads: [ExecutorThread; 2],
}

impl Backend for PluginBackend {
    fn compile(&self, partition: Partition) -> Result<Arc<dyn Program>> {
        let engine = self.engine.clone();
        let block = block_on(engine.health.explain(Block::new(&engine, partition.graph, &mut 0)))?;
        Ok(Arc::new(PluginProgram { engine, block, cache: Arc::default() }))
    }

    fn check_health(&self) -> Result<()> {
        self.engine.health.clone().check_in_background(&self.engine.launcher);
        Ok(())
    }
}

struct PluginProgram {
    engine: Arc<Engine>,
    block: Arc<Block>,
    cache: Arc<ClusterCache>,
}

impl Program for PluginProgram {
    fn start(self: Arc<Self>, arguments: Vec<Tensor>) -> Result<Box<dyn Execution>> {
        Ok(Box::new(PluginExecution { program: self, arguments }))
    }
}

struct PluginExecution {
    program: Arc<PluginProgram>,
    arguments: Vec<Tensor>,
}

impl Execution for PluginExecution {
    fn advance(&mut self, turn: Turn<'_>) -> Result<Option<Vec<Tensor>>> {
        let deferral =
            turn.deferral.ok_or_else(|| error!(Internal, "a plugin's run has one turn"))?;
        let (PluginProgram { engine, block, cache }, arguments) =
            (&*self.program, std::mem::take(&mut self.arguments));
        deferral.results.set(Some(CallerWatch::of(|caller| {
            let run = SegmentRun { engine: engine.clone(), cache: cache.clone(), caller };
            let run = run.segment(block.clone(), arguments, deferral.keeps_results);
            let health = engine.health.clone();
            engine.launcher.run(async move { health.explain(run.await).await }.in_current_span())
        })));
        Ok(None)
    }
}

/// The engine is held weakly, since a [`Device`](crate::device::Device) outlives its incarnation
/// and must not keep the client alive.
pub struct PluginStore(pub Weak<Engine>);

impl DeviceStore for PluginStore {
    fn supports(&self, node: &Node) -> bool {
        lower::supports(node)
    }

    fn put(&self, tensor: Tensor) -> Pending<Tensor> {
        let Some(engine) = self.0.upgrade().filter(|_| element_code(tensor.dtype()).is_some())
        else {
            return ready(Ok(tensor)).boxed();
        };
        let launcher = engine.launcher.clone();
        launcher.run(async move {
            let array = engine.health.explain(engine.upload(&tensor)).await?;
            Ok(RunValue::Device(array).into_tensor())
        })
    }

    fn create(&self, handle: &Node, _: Option<Tensor>) -> Pending<Tensor> {
        let refusal = error!(Unimplemented, "a plugin's device cannot hold {}", handle.describe());
        ready(Err(refusal)).boxed()
    }
}
