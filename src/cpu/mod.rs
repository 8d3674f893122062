//! The CPU backend: fuses a graph, packs its weights, and lays it out as a list of steps.

mod attention;
mod branches;
mod custom;
mod execute;
mod factory;
mod fork;
mod fuse;
mod fused_step;
mod halves;
mod images;
mod in_place;
mod layers;
mod lower;
mod regions;
mod rewrite;
mod sizes;
#[cfg(test)]
mod trials;
mod weights;

use std::collections::HashMap;
use std::sync::Arc;

pub use custom::{mark_custom, user_kernel};
pub use factory::{CpuFactory, largest_cache};
pub use fuse::fuse;
pub use halves::widen_halves;
use parking_lot::Mutex;
pub use rewrite::{Fused, bypass_identities};
use uuid::Uuid;
use weights::{DeviceWeights, SharedWeights};

use crate::backend::{Backend, CustomKernels, Partition, Program};
use crate::device::{Device, Resources};
use crate::error::Result;
use crate::kernels::{Evaluator, Registry, Simd};
use crate::pool::Pool;
use crate::tensor::{Arena, Memory};

/// What all the CPU backends of a runtime have in common.
pub struct CpuContext {
    pub ops: Registry,
    pub custom: CustomKernels,
    pub simd: Simd,
    pub pool: Pool,
    /// The memory for loading, and for the CPU devices that have no limit of their own.
    pub budget: Memory,
    weights: Arc<SharedWeights>,
    /// What users' kernels keep for each model.
    user_resources: Mutex<HashMap<Uuid, Arc<Resources>>>,
}

impl CpuContext {
    pub fn new(pool: Pool, custom: CustomKernels, budget: Memory) -> Result<Self> {
        let mut ops = Registry::builtin();
        custom.declare_in(&mut ops)?;
        let simd = Simd::from_environment()?;
        let (weights, user_resources) = Default::default();
        Ok(Self { ops, custom, simd, pool, budget, weights, user_resources })
    }

    fn user_resources(&self, model: Uuid) -> Arc<Resources> {
        let new = || Arc::new(Resources::new("localhost"));
        self.user_resources.lock().entry(model).or_insert_with(new).clone()
    }

    /// Has users' kernels find a model's resources under a second id too.
    pub fn share_user_resources(&self, model: Uuid, alias: Uuid) {
        let resources = self.user_resources(model);
        self.user_resources.lock().insert(alias, resources);
    }

    /// Drops what users' kernels have kept for a model.
    pub fn forget_model(&self, model: Uuid) {
        let resources = self.user_resources.lock().remove(&model);
        // Users' destructors run with no lock held.
        drop(resources);
    }

    pub fn evaluator(&self, arena: Arena) -> Evaluator<'_> {
        Evaluator::new(&self.ops, self.simd, &self.pool, arena)
    }
}

pub struct CpuBackend {
    cpu: Arc<CpuContext>,
    device: Device,
    weights: Arc<DeviceWeights>,
}

impl CpuBackend {
    pub fn new(cpu: Arc<CpuContext>, device: Device) -> Self {
        Self {
            weights: Arc::new(DeviceWeights::new(cpu.weights.clone(), device.memory().clone())),
            cpu,
            device,
        }
    }
}

impl Backend for CpuBackend {
    fn compile(&self, partition: Partition) -> Result<Arc<dyn Program>> {
        self.device.resources().sweep();
        Ok(Arc::new(lower::lower(self, partition)?))
    }
}
