//! Functions: writing, instantiating, placing and running them while the devices change.

mod admission;
mod builder;
mod chaos;
mod control;
mod cores;
mod following;
mod fusion;
mod handles;
mod images;
mod kernels;
mod library;
mod optimizer;
mod placement;
mod random;
mod updates;
mod user_ops;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use tensorcast::backend::OpDef;
use tensorcast::builder::{FunctionBuilder, Value};
use tensorcast::device::Device;
use tensorcast::{
    Call, Function, Instantiate, Library, Placement, Result, Runtime, RuntimeBuilder, Tensor,
};

use crate::devices::fake::{Latch, eager};

pub fn cpus(count: usize) -> RuntimeBuilder {
    Runtime::builder()
        .threads(2)
        .cpus(count)
        .supervision(eager().restart_budget(1, Default::default()))
}

/// Adds a function from `x` to `y`, both of `i64`.
pub fn define(
    library: &Library,
    name: &str,
    write: impl FnOnce(&mut FunctionBuilder, Value<i64>) -> Value<i64>,
) -> Instantiate {
    let mut f = FunctionBuilder::new(name);
    let x = f.input("x");
    let y = write(&mut f, x);
    f.output("y", y);
    library.add(f.finish().unwrap()).unwrap();
    library.instantiate(name)
}

/// Such a function, in a library of its own.
pub fn unary(
    runtime: &Runtime,
    write: impl FnOnce(&mut FunctionBuilder, Value<i64>) -> Value<i64>,
) -> Instantiate {
    define(&runtime.new_library(), "f", write)
}

pub fn call(function: &Function, x: i64) -> Call {
    function.call_positional([Tensor::scalar(x)])
}

pub async fn apply(function: &Function, x: i64) -> Result<i64> {
    Ok(call(function, x).await?["y"].as_slice()?[0])
}

pub fn short(device: &Device) -> String {
    device.name().local_aliases().unwrap()[1].clone()
}

pub fn devices_of(placement: &Placement) -> Vec<String> {
    placement.devices().iter().map(short).collect()
}

pub fn device_of(placement: &Placement, node: &str) -> String {
    short(placement.nodes().find(|placed| placed.name == node).expect(node).device)
}

pub fn count_of(placement: &Placement, op: &str) -> usize {
    placement.nodes().filter(|node| node.op == op).count()
}

pub fn negate(f: &mut FunctionBuilder, name: &str, x: Value<i64>) -> Value<i64> {
    f.op("Neg", x).name(name).output()
}

/// Adds `x` to the variable `count`, and returns the total.
pub fn counter(f: &mut FunctionBuilder, x: Value<i64>) -> Value<i64> {
    let count = f.variable("count", Tensor::scalar(0i64));
    f.assign_add(count, x);
    f.read(count)
}

/// A loop that turns for as long as `x` is negative, with a step on each of these devices.
pub fn endless(f: &mut FunctionBuilder, x: Value<i64>, devices: &[&str]) -> Value<i64> {
    let zero = f.scalar(0);
    let step = |f: &mut FunctionBuilder, x| {
        devices.iter().fold(x, |x, device| f.on(device, |f| f.add(x, zero)))
    };
    f.while_loop(x, |f, x| f.less(x, zero), step)
}

/// The op `Hold`, which returns its input, and first waits for the latch if that is negative.
#[derive(Clone)]
pub struct Hold {
    pub latch: Latch,
    runs: Arc<AtomicUsize>,
}

impl Hold {
    pub fn new() -> Self {
        Self { latch: Latch::new(), runs: Arc::default() }
    }

    pub async fn start(&self, builder: RuntimeBuilder) -> Runtime {
        let Self { latch, runs } = self.clone();
        let kernel = move |inputs: &[Tensor]| {
            runs.fetch_add(1, SeqCst);
            if inputs[0].as_slice::<i64>()?[0] < 0 {
                latch.hold();
            }
            Ok(inputs.to_vec())
        };
        builder.op(OpDef::new("Hold")).kernel("CPU", "Hold", kernel).start().await.unwrap()
    }

    pub fn runs(&self) -> usize {
        self.runs.load(SeqCst)
    }
}

pub fn hold(f: &mut FunctionBuilder, x: Value<i64>) -> Value<i64> {
    f.op("Hold", x).name("hold").output()
}

/// Starts a call now, and returns the rest of it.
pub fn begin<T: Send + 'static>(
    mut call: Call<T>,
) -> impl Future<Output = Result<tensorcast::Outputs<T>>> + Unpin + use<T> {
    use futures::FutureExt;
    match tokio::task::coop::unconstrained(&mut call).now_or_never() {
        Some(early) => std::future::ready(early).left_future(),
        None => call.right_future(),
    }
}
