//! The cost model and the virtual schedule, on clusters whose arithmetic is easy to do by hand.

use std::time::Duration;

use tensorcast::backend::OpDef;
use tensorcast::builder::{FunctionBuilder, Value};
use tensorcast::plan::{Cluster, DeviceProperties, Link, Plan};
use tensorcast::{Code, DType, Optimizer, Runtime, Tensor};

use super::{Float, define, dense, ones, op};
use crate::support::{arrays, assert_fails, fixture, runtime, toolbox};

/// Moving a byte takes it a nanosecond, and all else next to nothing.
fn mover(device_type: &str) -> DeviceProperties {
    let device = DeviceProperties::new(device_type).with_flops(1e30).with_bandwidth(1e9);
    device.with_op_overhead(Duration::ZERO).with_launch_overhead(Duration::ZERO)
}

fn one_cpu() -> Cluster {
    Cluster::new().device("CPU:0", mover("CPU"))
}

async fn plan_of(write: impl FnOnce(&mut FunctionBuilder, Float) -> Float) -> Plan {
    let runtime = runtime().await;
    let function = define(&runtime, write).await.unwrap();
    function.plan().inputs(ones(16, 64)).cluster(one_cpu()).await.unwrap()
}

fn unary(f: &mut FunctionBuilder, op: &str, name: &str, x: Float) -> Float {
    f.op(op, x).attr("T", DType::F32).name(name).output()
}

#[tokio::test]
async fn a_node_costs_what_it_will_after_fusion() {
    let layer = |f: &mut FunctionBuilder, x| {
        let (product, bias) = (dense(f, "layer", x, 64, 1.0), f.constant(vec![1f32; 64].into()));
        let shifted = f.add(product, bias);
        unary(f, "Relu", "relu", shifted)
    };
    let (fused, value, weights) = (plan_of(layer).await, 16 * 64 * 4, 65 * 64 * 4);
    let [only] = &fused.ops[..] else { panic!("{fused:#?}") };
    assert_eq!((&*only.op, &*only.result), ("MatMul+AddV2+Relu", "float32[16, 64]"));
    assert_eq!(only.operations, f64::from(2 * 16 * 64 * 64));
    assert_eq!(only.bytes_moved, (2 * value + weights) as f64);
    assert_eq!(fused.latency, Duration::from_nanos(2 * value + weights));
    assert_eq!(
        (fused.devices[0].weights, fused.devices[0].peak_memory),
        (weights, weights + value)
    );
    assert!(fused.gaps.is_empty() && fused.assumptions.is_empty() && fused.transfers.is_empty());

    let runtime = runtime().await;
    let function = define(&runtime, layer).optimizer(Optimizer::all().fusion(false)).await.unwrap();
    let apart = function.plan().inputs(ones(16, 64)).cluster(one_cpu()).await.unwrap();
    assert!(
        apart.ops.len() == 3 && apart.latency > fused.latency + Duration::from_nanos(4 * value)
    );
}

#[tokio::test]
async fn branches_overlap_and_transfers_take_their_links_time() {
    let runtime = Runtime::builder().cpus(3).start().await.unwrap();
    let function = define(&runtime, |f, x| {
        let short = f.on("CPU:1", |f| unary(f, "Neg", "short", x));
        let long = f.on("CPU:2", |f| {
            let half = unary(f, "Abs", "first", x);
            unary(f, "Square", "second", half)
        });
        f.op("AddV2", (short, long)).name("join").output()
    });
    let function = function.await.unwrap();
    let plan = async |processor: Option<&str>| {
        let device = processor.into_iter().fold(mover("CPU"), DeviceProperties::with_processor);
        let link = Link::with_latency(Duration::from_micros(100)).with_bandwidth(2_000_000_000);
        let cluster = one_cpu().device("CPU:1", device.clone()).device("CPU:2", device);
        let cluster = cluster.link("CPU:0", "/device:CPU:*", link);
        function.plan().inputs(ones(100, 250)).cluster(cluster).await.unwrap()
    };
    // A value is 100,000 bytes, so it takes 100 µs to read or to write, and 150 µs to cross.
    let apart = plan(None).await;
    assert_eq!(apart.latency, Duration::from_micros(150 + 2 * 200 + 150 + 300));
    let path = Vec::from_iter(apart.critical_path().map(|op| &*op.name));
    assert_eq!(path, ["first", "second", "join"]);
    let busy = Vec::from_iter(apart.devices.iter().map(|device| device.busy.as_micros()));
    assert_eq!((busy, apart.calls_per_second.round()), (vec![300, 200, 400], 2500.0));
    let crossings = apart.transfers.iter().map(|it| (it.from, it.to, it.bytes));
    let wanted = [(None, Some(1)), (None, Some(2)), (Some(1), Some(0)), (Some(2), Some(0))];
    assert!(crossings.eq(wanted.map(|(from, to)| (from, to, 100_000))));
    assert_eq!(apart.latency_if_automatic, None);

    assert_eq!(plan(Some("one")).await.latency, apart.latency + Duration::from_micros(200));
}

/// Negates `x` in each of `limit / step` turns.
fn repeat(f: &mut FunctionBuilder, x: Float, limit: i64, step: i64) -> Float {
    let (zero, limit, step) = (f.scalar(0i64), f.scalar(limit), f.scalar(step));
    let turn = |f: &mut FunctionBuilder, (i, x)| (f.add(i, step), unary(f, "Neg", "turn", x));
    f.while_loop((zero, x), |f, (i, _)| f.less(i, limit), turn).1
}

#[tokio::test]
async fn a_loops_turns_are_counted_however_many_they_are() {
    for (limit, step, turns) in [(7, 1, 7u64), (129, 1, 129), (1000, 3, 334), (1 << 33, 1, 1 << 33)]
    {
        let plan = plan_of(|f, x| repeat(f, x, limit, step)).await;
        assert_eq!((op(&plan, "turn").runs, plan.gaps.len()), (turns as f64, 0));
        assert_eq!(op(&plan, "turn").bytes_moved, (turns * 2 * 4096) as f64);
    }
    let nested = plan_of(|f, x| {
        let (zero, limit, one) = (f.scalar(0), f.scalar(5000), f.scalar(1));
        let turn = |f: &mut FunctionBuilder, (i, x)| (f.add(i, one), repeat(f, x, 3000, 1));
        f.while_loop((zero, x), |f, (i, _)| f.less(i, limit), turn).1
    });
    assert_eq!(op(&nested.await, "turn").runs, 15e6);
    assert!(plan_of(|f, x| repeat(f, x, 0, 1)).await.ops.iter().all(|op| op.name != "turn"));
}

#[tokio::test]
async fn what_cannot_be_estimated_is_reported_and_is_not_free() {
    let total = |f: &mut FunctionBuilder, x: Float| -> Float {
        let axes = f.constant::<i32>(vec![0, 1].into());
        f.op("Sum", (x, axes)).output()
    };
    let is_small = |f: &mut FunctionBuilder, x| {
        let (sum, limit) = (total(f, x), f.scalar(1e6));
        f.less(sum, limit)
    };
    let grow = |f: &mut FunctionBuilder, x| unary(f, "Exp", "grow", x);
    let pick = |f: &mut FunctionBuilder, x| {
        let zero = f.scalar(0f32);
        let mask = f.less(zero, x);
        let places: Value<i64> = f.op("Where", mask).output();
        f.cast(places)
    };
    let choose = |f: &mut FunctionBuilder, x| {
        let condition = is_small(f, x);
        f.cond(condition, |f| grow(f, x), |_| x)
    };
    let (settling, branching) =
        (plan_of(|f, x| f.while_loop(x, is_small, grow)).await, plan_of(choose).await);
    assert_eq!([op(&settling, "grow").runs, op(&branching, "grow").runs], [1.0, 0.5]);
    for (plan, op, reason) in [
        (settling, "While", "how many iterations"),
        (plan_of(|f, x| repeat(f, x, 1, 0)).await, "While", "how many iterations"),
        (branching, "If", "which branch"),
        (plan_of(pick).await, "Where", "depends on values"),
    ] {
        let [gap] = &plan.gaps[..] else { panic!("{plan:#?}") };
        assert!(gap.op.ends_with(op) && gap.reason.contains(reason), "{gap:?}");
    }

    let never = |_: &[Tensor]| -> tensorcast::Result<Vec<Tensor>> { std::process::abort() };
    let builder = Runtime::builder().op(OpDef::new("Mystery")).kernel("CPU", "Mystery", never);
    let runtime = builder.start().await.unwrap();
    let function = define(&runtime, |f, x| {
        let y = f.op("Mystery", x).name("mystery").output();
        dense(f, "after", y, 64, 1.0)
    });
    let plan =
        function.await.unwrap().plan().inputs(ones(16, 64)).cluster(one_cpu()).await.unwrap();
    assert_eq!(Vec::from_iter(plan.gaps.iter().map(|gap| &*gap.name)), ["mystery", "after"]);
    assert_eq!(plan.latency, Duration::from_nanos(4096 + 64 * 64 * 4));
}

#[tokio::test]
async fn planning_does_no_arithmetic_and_writes_no_variable() {
    let runtime = runtime().await;
    let library = runtime.new_library();
    let mut f = FunctionBuilder::new("f");
    let (x, calls, one) = (f.input("x"), f.variable("calls", Tensor::scalar(0i64)), f.scalar(1i64));
    f.assign_add(calls, one);
    // A run of this would take hours.
    let sizes = f.constant::<i32>(vec![8192; 2].into());
    let large: Float = f.op("BroadcastTo", (x as Float, sizes)).output();
    let y = (0..1000).fold(large, |y, _| f.matmul(y, y));
    f.output("y", y);
    library.add(f.finish().unwrap()).unwrap();
    let function = library.instantiate("f").await.unwrap();
    let plan = function.plan().inputs(ones(1, 1)).cluster(one_cpu()).await.unwrap();
    let products = plan.ops.iter().filter(|op| op.op == "MatMul");
    assert_eq!(products.map(|op| op.operations).sum::<f64>(), 2000.0 * 8192f64.powi(3));
    assert_eq!((&plan.output_shapes[..], plan.gaps.len()), (&[Some(vec![8192; 2])][..], 0));
    assert_eq!(library.variables().get("calls").await.unwrap(), Tensor::scalar(0i64));
}

#[tokio::test]
async fn shapes_come_from_samples_or_else_from_the_signature() {
    let runtime = runtime().await;
    let model = runtime.load(fixture("models/layers")).no_signatures().await.unwrap();
    let planner = || model.plan("serving_default").cluster(one_cpu());
    let image = arrays(fixture("models/layers.npz"))["image"].clone();
    let (bare, sampled) =
        (planner().await.unwrap(), planner().inputs([("image", image)]).await.unwrap());
    assert_eq!(
        [&bare.output_shapes[..], &sampled.output_shapes],
        [[Some(vec![1, 4])], [Some(vec![3, 4])]]
    );
    assert!(bare.assumptions[0].contains("[1, 8, 8, 3]") && sampled.assumptions.is_empty());
    assert!(bare.gaps.is_empty() && sampled.gaps.is_empty(), "{:?}", sampled.gaps);
    // The recurrent layer takes a turn for each of 16 pixels.
    assert!(sampled.ops.iter().any(|op| op.op.starts_with("MatMul") && op.runs == 16.0));

    assert_fails(planner().inputs(ones(1, 1)).await, Code::InvalidArgument, &["\"x\"", "image"]);
    assert_fails(model.plan("nope").await, Code::NotFound, &["serving_default"]);
    assert_fails(planner().device("GPU:0").await, Code::InvalidArgument, &["GPU:0", "CPU:0"]);
    for (cluster, mention) in [
        (Cluster::new(), "no devices"),
        (one_cpu().device("my card", mover("GPU")), "my card"),
        (one_cpu().device("/cpu:0", mover("CPU")), "twice"),
        (one_cpu().device("GPU:0", mover("GPU").with_flops(f64::NAN)), "flops"),
    ] {
        assert_fails(planner().cluster(cluster).await, Code::InvalidArgument, &[mention]);
    }
}

#[tokio::test]
async fn a_loop_that_spans_devices_pays_for_its_link_in_each_turn() {
    let runtime = runtime().await;
    let model = runtime.load(fixture("models/split")).no_signatures().await.unwrap();
    let inputs = arrays(fixture("models/split_inputs.npz"));
    let planner = |cluster| model.plan("serving_default").inputs(inputs.clone()).cluster(cluster);
    let link = Link::with_latency(Duration::from_secs(1));
    let plan = planner(one_cpu().device("CPU:1", mover("CPU")).link("", "", link)).await.unwrap();
    // Each of five turns goes there and back, and three of them take the branch.
    assert!((10..=30).contains(&plan.latency.as_secs()), "{:?}", plan.latency);
    let softmax = plan.ops.iter().find(|op| op.op == "Softmax").unwrap();
    assert_eq!((softmax.device, softmax.runs, plan.gaps.len()), (1, 3.0, 0));

    let alone = planner(one_cpu()).await.unwrap();
    assert!(
        alone.assumptions.iter().any(|note| note.contains("CPU:1") && note.contains("no device"))
    );
    assert_fails(planner(one_cpu()).soft_placement(false).await, Code::InvalidArgument, &["CPU:1"]);
}

#[tokio::test]
async fn every_signature_of_the_toolbox_has_a_plan_or_says_why_not() {
    let (_runtime, model) = toolbox().await;
    for signature in model.info().signatures() {
        let plan = model.plan(signature.name()).cluster(one_cpu()).await;
        assert_eq!(plan.is_ok(), signature.unsupported().is_empty(), "{}", signature.name());
    }
}
