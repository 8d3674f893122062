//! Defines a new type of device outside the crate, splits a model with it, and survives its crash.
//!
//! `cargo run --example custom_device`

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use tensorcast::backend::{
    Backend, DeviceContext, DeviceFactory, Execution, Node, Partition, Program,
};
use tensorcast::device::{MemoryInfo, PhysicalDevice};
use tensorcast::{DType, Error, Result, Runtime, Tensor};

/// The vendor's driver: it finds the boards, and opens one for each logical device.
struct Acme;

impl DeviceFactory for Acme {
    fn device_type(&self) -> &str {
        "NPU"
    }

    fn platform(&self) -> &str {
        "acme"
    }

    /// The rest of a model runs on the CPU.
    fn supports(&self, node: Node<'_>) -> bool {
        node.has_host_kernel() && matches!(node.op(), "Conv2D" | "MatMul" | "BiasAdd" | "Relu")
    }

    fn physical_devices(&self) -> Result<Vec<PhysicalDevice>> {
        Ok(vec![PhysicalDevice::new("Acme One").with_pci_bus_id("0000:01:00.0")])
    }

    fn memory(&self, _: usize) -> Result<MemoryInfo> {
        Ok(MemoryInfo::new(64 << 20, 64 << 20))
    }

    fn create_backend(&self, context: &DeviceContext) -> Result<Arc<dyn Backend>> {
        Ok(Arc::new(Board { kernels: context.host_backend(), runs: Arc::default() }))
    }
}

/// A real backend would translate the partition for its hardware. This one borrows the CPU's
/// kernels, and overheats on its seventh partition.
struct Board {
    kernels: Arc<dyn Backend>,
    runs: Arc<AtomicU32>,
}

impl Backend for Board {
    fn compile(&self, partition: Partition) -> Result<Arc<dyn Program>> {
        Ok(Arc::new(Loaded { program: self.kernels.compile(partition)?, runs: self.runs.clone() }))
    }
}

struct Loaded {
    program: Arc<dyn Program>,
    runs: Arc<AtomicU32>,
}

impl Program for Loaded {
    fn start(self: Arc<Self>, arguments: Vec<Tensor>) -> Result<Box<dyn Execution>> {
        match self.runs.fetch_add(1, Ordering::Relaxed) {
            0..6 => self.program.clone().start(arguments),
            _ => Err(Error::fatal("overheated")),
        }
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    let runtime = Runtime::builder().factory(Acme).start().await?;
    let digits = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/digits/model");
    let classify = runtime.load(digits).device("NPU:0").await?.default_signature()?;

    let upright_stroke = [0, 0, 0, 14, 16, 2, 0, 0].repeat(8);
    let pixels = Tensor::from_vec([1, 8, 8], upright_stroke)?.cast(DType::F32)?;
    for _ in 0..4 {
        // The call that meets the crash is retried.
        let outputs = classify.call([("pixels", pixels.clone())]).await?;
        println!("digit {} from {:?}", outputs["digit"], outputs.placement().devices());
    }
    println!("{:#?}", classify.placement().await?);
    Ok(())
}
