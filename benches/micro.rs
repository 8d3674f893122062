//! Criterion benchmarks of dispatch, transfers between devices, membership changes and kernels.
//!
//! `cargo bench --bench micro`, or with a filter: `cargo bench --bench micro -- kernels`

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use futures::executor::block_on;
use futures::future::try_join_all;
use tensorcast::builder::{FunctionBuilder, Value};
use tensorcast::{Batching, Function, Runtime, Tensor};

type F = FunctionBuilder;
type X = Value<f32>;

fn start(cpus: usize) -> Runtime {
    block_on(Runtime::builder().cpus(cpus).start()).unwrap()
}

fn compile(runtime: &Runtime, device: &str, write: impl FnOnce(&mut F, X) -> X) -> Function {
    let (mut f, library) = (F::new("f"), runtime.new_library());
    let x = f.input("x");
    let y = write(&mut f, x);
    f.output("y", y);
    library.add(f.finish().unwrap()).unwrap();
    block_on(library.instantiate("f").device(device).into_future()).unwrap()
}

fn random(shape: &[usize]) -> Tensor {
    let mut random = fastrand::Rng::with_seed(0);
    let values = (0..shape.iter().product()).map(|_| random.f32() - 0.5);
    Tensor::from_vec(shape, values.collect()).unwrap()
}

fn call(function: &Function, x: &Tensor) -> tensorcast::Call {
    function.call_positional([x.clone()])
}

fn dispatch(criterion: &mut Criterion) {
    let (runtime, x) = (start(1), random(&[1, 4]));
    let plain = compile(&runtime, "CPU:0", |f, x| f.add(x, x));
    let batched = block_on(plain.batched(Batching::up_to(64))).unwrap();
    let mut group = criterion.benchmark_group("dispatch");
    group.bench_function("with a deadline", |bencher| {
        bencher
            .iter(|| block_on(call(&plain, &x).timeout(std::time::Duration::from_secs(9))).unwrap())
    });
    for (name, function) in [("plain", &plain), ("batched", &batched)] {
        for calls in [1, 64] {
            let all = || try_join_all((0..calls).map(|_| call(function, &x)));
            group.throughput(Throughput::Elements(calls));
            group.bench_function(format!("{name}, {calls} at once"), |bencher| {
                bencher.iter(|| block_on(all()).unwrap())
            });
        }
    }
}

fn transfers(criterion: &mut Criterion) {
    let runtime = start(2);
    let mut group = criterion.benchmark_group("transfers");
    // The difference between the two is the cost of 16 transfers.
    for (name, other) in [("one device", "CPU:0"), ("back and forth", "CPU:1")] {
        let function = compile(&runtime, "CPU:0", |f, x| {
            let devices = ["CPU:0", other].into_iter().cycle().take(17);
            devices.fold(x, |x, device| f.on(device, |f| f.op("Abs", x).output()))
        });
        for floats in [4, 1 << 18] {
            let x = random(&[floats]);
            group.bench_function(format!("{name}, {floats} floats"), |bencher| {
                bencher.iter(|| block_on(call(&function, &x)).unwrap())
            });
        }
    }
}

fn membership(criterion: &mut Criterion) {
    let (runtime, x) = (start(2), random(&[4]));
    let (devices, function) = (runtime.devices(), compile(&runtime, "CPU:1", |f, x| f.add(x, x)));
    let mut group = criterion.benchmark_group("membership");
    for (name, is_followed) in [("leave and join", false), ("and a function follows", true)] {
        let follow = async || {
            if is_followed {
                function.placement().await?;
                call(&function, &x).await?;
            }
            tensorcast::Result::<()>::Ok(())
        };
        let cycle = async || {
            devices.remove("CPU:1").await?;
            follow().await?;
            devices.add("CPU:1").await?;
            follow().await
        };
        group.bench_function(name, |bencher| bencher.iter(|| block_on(cycle()).unwrap()));
    }
}

fn window(f: &mut F, op: &str, x: X, filter: &[usize]) -> X {
    let filter = f.constant::<f32>(random(filter));
    f.op(op, (x, filter)).attr("strides", vec![1i64; 4]).attr("padding", "SAME").output()
}

fn product(f: &mut F, x: X) -> X {
    let weights = f.constant(random(&[1024, 1024]));
    f.matmul(x, weights)
}

fn kernels(criterion: &mut Criterion) {
    let runtime = start(1);
    let mut group = criterion.benchmark_group("kernels");
    let mut measure = |name: &str, shape: &[usize], write: fn(&mut F, X) -> X| {
        let (function, x) = (compile(&runtime, "CPU:0", write), random(shape));
        group.bench_function(format!("{name} of {shape:?}"), |bencher| {
            bencher.iter(|| block_on(call(&function, &x)).unwrap())
        });
    };
    measure("MatMul", &[1, 1024], product);
    measure("MatMul", &[256, 1024], product);
    measure("Conv2D", &[1, 56, 56, 64], |f, x| window(f, "Conv2D", x, &[3, 3, 64, 64]));
    measure("Depthwise", &[1, 56, 56, 144], |f, x| {
        window(f, "DepthwiseConv2dNative", x, &[3, 3, 144, 1])
    });
    measure("Softmax", &[1024, 1024], |f, x| f.op("Softmax", x).output());
    measure("Tanh", &[1024, 1024], |f, x| f.op("Tanh", x).output());
    measure("Transpose", &[1024, 1024], |f, x| {
        let order = f.constant::<i32>(Tensor::from(vec![1, 0]));
        f.op("Transpose", (x, order)).output()
    });
}

criterion_group!(benches, dispatch, transfers, membership, kernels);
criterion_main!(benches);
