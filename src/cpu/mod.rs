//! The CPU backend: fuses a graph, packs its weights, and lays it out as a list of steps.

mod execute;
mod fuse;
mod lower;
mod weights;

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use uuid::Uuid;
pub use weights::SharedWeights;

use crate::backend::{Backend, Program};
use crate::error::Result;
use crate::graph::Graph;
use crate::kernels::{Registry, Simd, Variables};
use crate::pool::Pool;

/// What all the CPU devices of a runtime have in common.
pub struct Machine {
    pub ops: Registry,
    pub simd: Simd,
    pub pool: Pool,
    pub weights: SharedWeights,
}

impl Machine {
    pub fn new(pool: Pool) -> Result<Self> {
        Ok(Self {
            ops: Registry::builtin(),
            simd: Simd::from_environment()?,
            pool,
            weights: SharedWeights::default(),
        })
    }

    pub fn describe(&self) -> String {
        format!(
            "{}, {}, {} compute threads",
            std::env::consts::ARCH,
            self.simd.name(),
            self.pool.threads()
        )
    }
}

pub struct CpuBackend {
    machine: Arc<Machine>,
    variables: Mutex<HashMap<Uuid, Weak<Variables>>>,
}

impl CpuBackend {
    pub fn new(machine: Arc<Machine>) -> Self {
        Self { machine, variables: Mutex::default() }
    }

    fn variables_of(&self, model: Uuid) -> Arc<Variables> {
        let mut by_model = self.variables.lock();
        by_model.retain(|_, variables| variables.strong_count() > 0);
        let variables = by_model.get(&model).and_then(Weak::upgrade).unwrap_or_default();
        by_model.insert(model, Arc::downgrade(&variables));
        variables
    }
}

impl Backend for CpuBackend {
    fn compile(&self, graph: Graph, model: Uuid) -> Result<Arc<dyn Program>> {
        Ok(Arc::new(lower::lower(&self.machine, graph, self.variables_of(model))?))
    }
}
