//! The CPU backend: fuses a graph, packs its weights, and lays it out as a list of steps.

mod custom;
mod execute;
mod factory;
mod fuse;
mod fused_step;
mod images;
mod in_place;
mod lower;
#[cfg(test)]
mod trials;
mod weights;

use std::sync::Arc;

pub use factory::{CpuFactory, largest_cache};
pub use fuse::{Fused, bypass_identities, fuse};
use weights::{DeviceWeights, SharedWeights};

use crate::backend::{Backend, CustomKernels, Partition, Program};
use crate::device::Device;
use crate::error::Result;
use crate::kernels::{Registry, Simd};
use crate::pool::Pool;
use crate::tensor::Memory;

/// What all the CPU backends of a runtime have in common.
pub struct CpuContext {
    pub ops: Registry,
    pub custom: CustomKernels,
    pub simd: Simd,
    pub pool: Pool,
    /// For loading, and for the CPU devices that have no limit of their own.
    pub budget: Memory,
    weights: Arc<SharedWeights>,
}

impl CpuContext {
    pub fn new(pool: Pool, custom: CustomKernels, budget: Memory) -> Result<Self> {
        let mut ops = Registry::builtin();
        custom.declare_in(&mut ops)?;
        let simd = Simd::from_environment()?;
        Ok(Self { ops, custom, simd, pool, budget, weights: Arc::default() })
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
