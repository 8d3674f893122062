//! The backend of a plugin's device.

use std::sync::{Arc, Weak};

use futures::FutureExt;
use futures::future::ready;
use tracing::Instrument;

use super::block::Block;
use super::cluster::Cache;
use super::engine::{Datum, Engine};
use super::ffi::element_code;
use super::lane::{Caller, LaneThread};
use super::run::Run;
use super::{jax, lower};
use crate::backend::{Backend, Execution, Partition, Program, Turn};
use crate::device::{DeviceStore, Pending};
use crate::error::{Result, error};
use crate::graph::Node;
use crate::tensor::Tensor;

pub fn supports(node: &Node) -> bool {
    lower::supports(node) || jax::supports(node)
}

pub struct PluginBackend {
    pub engine: Arc<Engine>,
    /// The launcher first, since its runs may be waiting for the compiler.
    pub _threads: [LaneThread; 2],
}

impl Backend for PluginBackend {
    fn compile(&self, partition: Partition) -> Result<Arc<dyn Program>> {
        let (engine, nodes) = (self.engine.clone(), &partition.graph);
        let mut refusal = Ok(());
        nodes.visit(&mut |_, node| {
            refusal = refusal.clone().and(jax::check_platform(&engine, node))
        });
        refusal?;
        let block = Block::new(&engine, partition.graph, &mut 0)?;
        Ok(Arc::new(PluginProgram { engine, block, cache: Arc::default() }))
    }
}

struct PluginProgram {
    engine: Arc<Engine>,
    block: Arc<Block>,
    cache: Arc<Cache>,
}

impl Program for PluginProgram {
    fn start(self: Arc<Self>, arguments: Vec<Tensor>) -> Result<Box<dyn Execution>> {
        Ok(Box::new(Launch(self, arguments)))
    }
}

struct Launch(Arc<PluginProgram>, Vec<Tensor>);

impl Execution for Launch {
    fn advance(&mut self, turn: Turn<'_>) -> Result<Option<Vec<Tensor>>> {
        let deferral =
            turn.deferral.ok_or_else(|| error!(Internal, "a plugin's run has one turn"))?;
        let (PluginProgram { engine, block, cache }, arguments) =
            (&*self.0, std::mem::take(&mut self.1));
        deferral.results.set(Some(Caller::of(|caller| {
            let run = Run { engine: engine.clone(), cache: cache.clone(), caller };
            let run = run.segment(block.clone(), arguments, deferral.keeps_results);
            engine.launcher.run(run.in_current_span())
        })));
        Ok(None)
    }
}

/// A [`Device`](crate::device::Device) outlives its incarnation, and must not keep the client.
pub struct PluginStore(pub Weak<Engine>);

impl DeviceStore for PluginStore {
    fn supports(&self, node: &Node) -> bool {
        supports(node)
    }

    fn put(&self, tensor: Tensor) -> Pending<Tensor> {
        let Some(engine) = self.0.upgrade().filter(|_| element_code(tensor.dtype()).is_some())
        else {
            return ready(Ok(tensor)).boxed();
        };
        let launcher = engine.launcher.clone();
        launcher.run(async move { Ok(Datum::Device(engine.upload(&tensor)?).into_tensor()) })
    }

    fn create(&self, handle: &Node, _: Option<Tensor>) -> Pending<Tensor> {
        let refusal = error!(Unimplemented, "a plugin's device cannot hold {}", handle.describe());
        ready(Err(refusal)).boxed()
    }
}
