//! The small functions that calibration times. One kind of work dominates each, and each is called
//! as any function is, so every type of device is measured in the same way.

use std::sync::Arc;
use std::time::Duration;

use crate::builder::{FunctionBuilder, Value};
use crate::device::{CPU, Device};
use crate::error::Result;
use crate::kernels::Loop;
use crate::plan::{DeviceProperties, Link, Measurement, Rates};
use crate::runtime::Library;
use crate::runtime::context::RuntimeContext;
use crate::runtime::function::Function;
use crate::runtime::variable_store::VariableStore;
use crate::tensor::{DType, Tensor};

/// The probes are timed in rotation, so that a passing disturbance spoils few of the calls of each.
const ROUNDS: usize = 9;
const TIME_PER_ROUND: Duration = Duration::from_millis(6);
const CALL_TIMEOUT: Duration = Duration::from_secs(20);
/// The sizes of cache that one probe fits in and another outgrows. A size outside this range is
/// clamped to it.
const CACHES: [u64; 2] = [4 << 20, 24 << 20];
/// The floats that are sent to find a link's bandwidth.
const TRANSFER_LEN: usize = 1 << 18;

#[derive(Clone)]
pub struct Measured {
    pub properties: DeviceProperties,
    /// The link from the caller, unless the device is a CPU in this process.
    pub link: Option<Link>,
}

type Float = Value<f32>;

struct Probe {
    /// The term of [`Rates`] that the probe measures.
    term: Option<usize>,
    function: Function,
    input: Tensor,
    seconds: Vec<f64>,
}

fn fill(f: &mut FunctionBuilder, shape: &[usize], value: Float) -> Float {
    let sizes = f.constant::<i32>(Tensor::from(Vec::from_iter(shape.iter().map(|&it| it as i32))));
    f.op("Fill", (sizes, value)).attr("T", DType::F32).output()
}

/// A chain of `count` matrix multiplications, which cycles through `matrices` different weights.
fn matmuls(rows: usize, width: usize, matrices: usize, count: usize) -> FunctionBuilder {
    chain(&[rows, width], |f, x| {
        let matrix = |number: usize| {
            let value = f.scalar((1.0 + number as f32 / 64.0) / width as f32);
            fill(f, &[width, width], value)
        };
        let matrices = Vec::from_iter((0..matrices).map(matrix));
        matrices.into_iter().cycle().take(count).fold(x, |x, matrix| f.matmul(x, matrix))
    })
}

fn convolutions(op: &str, side: usize, shape: [usize; 4], count: usize) -> FunctionBuilder {
    chain(&[1, side, side, shape[2]], |f, x| {
        let value = f.scalar(0.1f32);
        let filter = fill(f, &shape, value);
        (0..count).fold(x, |x, _| {
            let node = f.op(op, (x, filter)).attr("T", DType::F32).attr("strides", vec![1; 4]);
            node.attr("padding", "VALID").output()
        })
    })
}

/// A mix of the kinds of op that graphs have most of.
fn small_ops(count: usize) -> FunctionBuilder {
    chain(&[2, 16], |f, x| {
        let (row, axis) = (f.constant::<f32>(vec![0.5f32; 8].into()), f.scalar(1));
        (0..count).fold(x, |x, _| {
            let halves =
                f.op("Split", (axis, x)).attr("T", DType::F32).attr("num_split", 2).finish();
            let curve = f.op("Tanh", halves.output::<f32>(0)).attr("T", DType::F32).output();
            let product = f.mul(halves.output(1), row);
            let sum = f.add(product, curve);
            f.op("ConcatV2", (sum, curve, axis)).attr("T", DType::F32).attr("N", 2).output()
        })
    })
}

fn arithmetic(len: usize, count: usize) -> FunctionBuilder {
    chain(&[len], |f, x| {
        let half = f.scalar(0.5f32);
        (0..count).fold(x, |x, _| {
            let (product, curve) = (f.mul(x, half), f.op("Tanh", x).attr("T", DType::F32).output());
            f.add(product, curve)
        })
    })
}

/// Spreads its scalar input over a shape, applies some layers, and returns the result's sum, so
/// that next to nothing crosses a link.
fn chain(
    shape: &[usize],
    layers: impl FnOnce(&mut FunctionBuilder, Float) -> Float,
) -> FunctionBuilder {
    let mut f = FunctionBuilder::new("probe");
    let seed = f.input("x");
    let x = fill(&mut f, shape, seed);
    let y = layers(&mut f, x);
    let axes = f.constant::<i32>(Tensor::from(Vec::from_iter(0..shape.len() as i32)));
    let y: Float = f.op("Sum", (y, axes)).attr("T", DType::F32).output();
    f.output("y", y);
    f
}

/// `large` is how many matrices of 4 MiB the device has room for.
fn definitions(large: usize) -> Vec<(usize, FunctionBuilder)> {
    vec![
        (Rates::OPS, small_ops(60)),
        (Loop::Gemm as usize, matmuls(240, 384, 1, 4)),
        (Rates::CACHE, matmuls(1, 512, 2, 64)),
        (Rates::MEMORY, matmuls(1, 1024, large, 2 * large)),
        (Loop::NarrowGemm as usize, convolutions("Conv2D", 96, [5, 5, 8, 8], 3)),
        (Loop::Dots as usize, convolutions("Conv2D", 192, [5, 5, 16, 1], 1)),
        (Loop::Window as usize, convolutions("DepthwiseConv2dNative", 48, [3, 3, 96, 1], 8)),
        (Loop::Elements as usize, arithmetic(1 << 16, 8)),
    ]
}

impl Probe {
    async fn new(
        runtime: &Arc<RuntimeContext>,
        device: &Device,
        term: Option<usize>,
        definition: FunctionBuilder,
        input: Tensor,
    ) -> Result<Self> {
        let library =
            Library::new(VariableStore::of_library(runtime.clone(), false), Default::default());
        library.add(definition.finish()?)?;
        let probe = library.instantiate("probe").device(device.info().full_name());
        let function = probe.soft_placement(false).single_device().await?;
        Ok(Self { term, function, input, seconds: Vec::new() })
    }

    /// The first call of a round fills the caches, and is not counted.
    async fn time(&mut self) -> Result<()> {
        let (mut first_end, mut calls) = (None, 0);
        while calls < 2 || first_end.is_some_and(|it| self.function.now() - it < TIME_PER_ROUND) {
            let start = self.function.now();
            self.function.call_positional([self.input.clone()]).timeout(CALL_TIMEOUT).await?;
            let end = self.function.now();
            self.seconds.extend(first_end.map(|_| (end - start).as_secs_f64()));
            (first_end, calls) = (first_end.or(Some(end)), calls + 1);
        }
        Ok(())
    }

    fn median(&mut self) -> Option<f64> {
        self.seconds.sort_by(f64::total_cmp);
        self.seconds.get(self.seconds.len().saturating_sub(1) / 2).copied()
    }
}

/// Times the probes on a device, or returns `None` if the device cannot even be called. A probe
/// that the device cannot run leaves its rate at the default.
pub async fn measure(
    runtime: &Arc<RuntimeContext>,
    device: &Device,
    mut properties: DeviceProperties,
) -> Option<Measured> {
    let one = Tensor::scalar(1f32);
    let size = || {
        let mut f = FunctionBuilder::new("probe");
        let x: Float = f.input("x");
        let y: Value<i32> = f.op("Size", x).attr("T", DType::F32).output();
        f.output("y", y);
        f
    };
    let mut probes = vec![Probe::new(runtime, device, None, size(), one.clone()).await.ok()?];
    let is_near = device.info().is_local() && device.info().device_type() == CPU;
    if !is_near {
        probes.push(
            Probe::new(runtime, device, None, size(), Tensor::from(vec![1f32; TRANSFER_LEN]))
                .await
                .ok()?,
        );
    }
    // Calls that are running must still find room.
    let room = device.memory().limit().map(|limit| limit.saturating_sub(device.memory().used()));
    let large = room.map_or(8, |room| (room / (8 << 20)).min(8) as usize);
    let cache =
        *properties.cache.insert(properties.cache.unwrap_or(8 << 20).clamp(CACHES[0], CACHES[1]));
    let is_informative = |(term, _): &(usize, _)| match *term {
        Rates::MEMORY => (large as u64) << 22 >= cache,
        // A compiler would take seconds to fuse all these ops into one.
        Rates::OPS => !device.compiles_shapes(),
        _ => true,
    };
    for (term, definition) in definitions(large).into_iter().filter(is_informative) {
        probes.extend(Probe::new(runtime, device, Some(term), definition, one.clone()).await);
    }
    let deadline = probes[0].function.now() + CALL_TIMEOUT / 10;
    for _ in 0..ROUNDS {
        for probe in &mut probes {
            drop(probe.time().await);
        }
        if probes[0].function.now() > deadline {
            break;
        }
    }

    let call = probes[0].median()?;
    let mut link = None;
    if is_near {
        properties.launch_overhead = Some(Duration::from_secs_f64(call));
    } else {
        let sending = (probes[1].median()? - call).max(1e-6);
        let latency = Link::with_latency(Duration::from_secs_f64(call / 2.0));
        link = Some(latency.with_bandwidth((4.0 * TRANSFER_LEN as f64 / sending) as u64));
    }
    let mut timed = Vec::new();
    for mut probe in probes {
        if let Some((term, seconds)) = probe.term.zip(probe.median()) {
            let workload = runtime.system.blocking(move || probe.function.workload(probe.input));
            let works = workload.await.ok()?.works();
            timed.push(Measurement { term, works, seconds: (seconds - call).max(seconds / 10.0) });
        }
    }
    if timed.iter().any(|probe| probe.term == Loop::Gemm as usize) {
        Rates::fit(&mut properties, &timed);
    }
    Some(Measured { properties, link })
}
