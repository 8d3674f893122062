//! The placer's rules, and what crosses between devices.

use tensorcast::device::{DeviceManager, DeviceOptions};
use tensorcast::{Code, DeviceSpec};

use super::*;
use crate::devices::fake::Fake;
use crate::support::*;

async fn placed(instance: Instantiate, nodes: &[&str]) -> Result<Vec<String>> {
    let placement = instance.await?.placement().await?;
    Ok(nodes.iter().map(|node| device_of(&placement, node)).collect())
}

#[tokio::test]
async fn a_model_runs_where_it_was_pinned_or_else_where_it_can() {
    let [inputs, expected] =
        ["split_inputs", "split"].map(|file| arrays(fixture(&format!("models/{file}.npz"))));
    for (count, last) in [(1, "CPU:0"), (2, "CPU:1"), (3, "CPU:1")] {
        let runtime = cpus(count).start().await.unwrap();
        let model = runtime.load(fixture("models/split")).await.unwrap();
        let outputs = model.default_signature().unwrap().call(inputs.clone()).await.unwrap();
        compare(&outputs["y"], &expected["y"], 1e-6).unwrap();
        assert_eq!(outputs["turns"], expected["turns"]);
        let device =
            |op| short(outputs.placement().nodes().find(|node| node.op == op).unwrap().device);
        assert_eq!(["Tanh", "Softmax", "AssignAddVariableOp"].map(device), ["CPU:0", last, last]);
    }
    let strict = runtime().await.load(fixture("models/split")).soft_placement(false).await;
    assert_fails(strict, Code::InvalidArgument, &["asks for", "CPU:1", "soft placement is off"]);
}

#[tokio::test]
async fn a_model_is_split_with_a_device_that_has_only_some_kernels() {
    let npu = Fake::new("NPU").only(&["Conv2D", "MatMul", "Tanh", "Relu"]);
    let runtime = cpus(1).factory(npu).start().await.unwrap();
    let function =
        runtime.load(fixture("models/layers")).await.unwrap().default_signature().unwrap();
    let case = arrays(fixture("models/layers.npz"));
    let outputs = function.call([("image", case["image"].clone())]).await.unwrap();
    compare(&outputs["scores"], &case["scores"], 1e-6).unwrap();
    for (op, device) in
        [("Conv2D", "NPU:0"), ("MatMul", "NPU:0"), ("Softmax", "CPU:0"), ("Sigmoid", "CPU:0")]
    {
        let nodes: Vec<_> = outputs.placement().nodes().filter(|node| node.op == op).collect();
        assert!(!nodes.is_empty() && nodes.iter().all(|node| short(node.device) == device), "{op}");
    }
}

#[tokio::test]
async fn requests_are_patterns_and_the_target_wins_among_their_matches() {
    let runtime = cpus(3).factory(Fake::new("NPU").boards(2)).start().await.unwrap();
    let requests = ["", "/device:CPU", "CPU:1", "/device:NPU", "GPU:0"];
    let instance = || {
        unary(&runtime, |f, x| {
            requests
                .iter()
                .enumerate()
                .fold(x, |x, (n, device)| f.on(device, |f| negate(f, &n.to_string(), x)))
        })
    };
    let nodes = ["0", "1", "2", "3", "4"];
    assert_eq!(
        placed(instance(), &nodes).await.unwrap(),
        ["NPU:0", "CPU:0", "CPU:1", "NPU:0", "NPU:0"]
    );
    assert_eq!(
        placed(instance().device("CPU:2"), &nodes).await.unwrap(),
        ["CPU:2", "CPU:2", "CPU:1", "NPU:0", "CPU:2"]
    );
    assert_fails(
        instance().soft_placement(false).await,
        Code::InvalidArgument,
        &["node \"4\" (Neg)", "/device:GPU:0"],
    );
}

#[tokio::test]
async fn soft_placement_never_changes_the_job() {
    let runtime = cpus(1).factory(Fake::new("NPU").only(&["Abs"])).start().await.unwrap();
    let elsewhere = unary(&runtime, |f, x| f.on("/job:worker", |f| negate(f, "n", x)));
    assert_fails(elsewhere.await, Code::InvalidArgument, &["no device in \"/job:worker\""]);
    let task = || DeviceOptions::new().prefix("/job:worker/replica:0/task:0".parse().unwrap());
    runtime.devices().create("NPU", task()).await.unwrap();
    let instance = || unary(&runtime, |f, x| negate(f, "n", x)).device("/job:worker/device:NPU");
    assert_fails(instance().await, Code::InvalidArgument, &["no device in \"/job:worker\""]);
    let cpu = runtime.devices().create("CPU", task()).await.unwrap();
    assert_eq!(instance().await.unwrap().placement().await.unwrap().devices(), cpu);
}

#[tokio::test]
async fn colocated_nodes_share_a_device_or_explain_why_they_cannot() {
    let runtime = cpus(3).factory(Fake::new("NPU").only(&["Neg"])).start().await.unwrap();
    let pair = |first: &'static str, second: &'static str| {
        unary(&runtime, move |f, x| {
            let a = f.on(first, |f| negate(f, "a", x));
            f.on(second, |f| f.op("Abs", a).name("b").colocate_with(a).output())
        })
    };
    assert_eq!(placed(pair("", "CPU:2"), &["a", "b"]).await.unwrap(), ["CPU:2", "CPU:2"]);
    assert_eq!(placed(pair("", ""), &["a", "b"]).await.unwrap(), ["CPU:0", "CPU:0"]);
    assert_eq!(placed(pair("CPU:1", "CPU:2"), &["a", "b"]).await.unwrap(), ["CPU:0", "CPU:0"]);
    let conflict = pair("CPU:1", "CPU:2").soft_placement(false).await;
    assert_fails(
        conflict,
        Code::InvalidArgument,
        &["\"a\" (Neg)", "CPU:1", "\"b\" (Abs)", "CPU:2", "different devices"],
    );
    let no_kernel = pair("NPU:0", "").soft_placement(false).await;
    assert_fails(
        no_kernel,
        Code::InvalidArgument,
        &["must share a device", "NPU:0", "\"b\" (Abs)", "only on CPU"],
    );

    let with_constant = unary(&runtime, |f, x| {
        let unread = f.on("CPU:1", |f| f.scalar(0i64));
        f.op("Abs", x).name("b").colocate_with(unread).output()
    });
    assert_eq!(placed(with_constant, &["b"]).await.unwrap(), ["CPU:1"]);
}

#[tokio::test]
async fn ops_go_to_their_variable_and_a_variable_to_where_all_its_ops_can_run() {
    let npu = Fake::new("NPU").only(&["VarHandleOp", "ReadVariableOp", "Neg"]);
    let runtime = cpus(3).factory(npu).start().await.unwrap();
    let instance = unary(&runtime, |f, x| {
        let count = f.on("CPU:1", |f| f.variable::<i64>("count", Tensor::scalar(0i64)));
        f.on("CPU:2", |f| f.op("AssignAddVariableOp", (count, x)).name("add").finish());
        x
    });
    assert_eq!(placed(instance.soft_placement(false), &["add"]).await.unwrap(), ["CPU:1"]);

    let model = runtime.load(fixture("models/toolbox")).await.unwrap();
    let outputs = model.signature("count").unwrap().call::<&str>([]).await.unwrap();
    assert_eq!(devices_of(outputs.placement()), ["CPU:0"]);

    let library = runtime.new_library();
    let either = define(&library, "either", |f, x| {
        let [a, b] =
            ["CPU:1", "CPU:2"].map(|name| f.on(name, |f| f.variable(name, Tensor::scalar(0i64))));
        let always = f.equal(x, x);
        let chosen = f.cond(always, |_| a, |_| b);
        f.read(chosen)
    });
    assert_fails(
        either.soft_placement(false).await,
        Code::InvalidArgument,
        &["CPU:1", "CPU:2", "different devices"],
    );
}

#[tokio::test]
async fn shapes_are_taken_where_their_tensor_is() {
    let runtime = cpus(2).start().await.unwrap();
    let instance = unary(&runtime, |f, x| {
        let far = f.on("CPU:1", |f| negate(f, "far", x));
        let size = f.op("Size", far).name("size").output::<i32>();
        f.op("Cast", size)
            .name("cast")
            .attr("SrcT", tensorcast::DType::I32)
            .attr("DstT", tensorcast::DType::I64)
            .output()
    });
    assert_eq!(placed(instance, &["size", "cast"]).await.unwrap(), ["CPU:1", "CPU:0"]);
}

#[tokio::test]
async fn a_tensor_crosses_devices_without_a_copy() {
    let runtime = cpus(3).start().await.unwrap();
    let relay = unary(&runtime, |f, x| {
        ["CPU:1", "CPU:0", "CPU:1"]
            .iter()
            .fold(x, |x, device| f.on(device, |f| f.op("Identity", x).output()))
    });
    let function = relay.input_devices(["CPU:2"]).output_devices(["CPU:0"]).await.unwrap();
    let x = Tensor::from(vec![7i64; 1000]);
    let outputs = function.call_positional([x.clone()]).await.unwrap();
    assert_eq!(devices_of(outputs.placement()), ["CPU:0", "CPU:1", "CPU:2"]);
    assert!(std::ptr::eq(outputs[0].as_slice::<i64>().unwrap(), x.as_slice().unwrap()));
}

#[tokio::test]
async fn what_a_device_receives_counts_against_its_limit() {
    let runtime = runtime().await;
    let small = runtime.devices().add(DeviceSpec::new("CPU:1").memory_limit(10_000)).await.unwrap();
    let function = unary(&runtime, |f, x| {
        let [zero, one] = [0i64, 1].map(|value| f.scalar(value));
        let range = f.op("Range", (zero, x, one)).output::<i64>();
        f.on("CPU:1", |f| f.op("Sum", (range, zero)).output())
    });
    let function = function.await.unwrap();
    assert_fails(
        apply(&function, 2000).await,
        Code::ResourceExhausted,
        &["CPU:1", "limit is 10000"],
    );
    assert_eq!(apply(&function, 1000).await.unwrap(), 999 * 500);
    assert!((8000..=10_000).contains(&small.memory().peak()) && small.memory().used() < 100);
}

#[tokio::test]
async fn a_fast_device_does_not_flood_a_slow_one_in_a_loop() {
    let runtime = cpus(2).start().await.unwrap();
    let function = unary(&runtime, |f, turns| {
        let ([zero, one], size) =
            ([0, 1].map(|value| f.scalar(value)), f.constant::<i64>(vec![100_000i64].into()));
        let turn = |f: &mut FunctionBuilder, (i, sum)| {
            let large = f.op("Fill", (size, i)).output::<i64>();
            let sum = f.on("CPU:1", |f| {
                let slow = (0..8).fold(large, |x, _| f.op("Abs", x).output());
                let total = f.op("Max", (slow, zero)).output();
                f.add(sum, total)
            });
            (f.add(i, one), sum)
        };
        f.while_loop((zero, zero), |f, (i, _)| f.less(i, turns), turn).1
    });
    assert_eq!(apply(&function.await.unwrap(), 50).await.unwrap(), 49 * 25);
    assert!(runtime.devices().host_cpu().unwrap().memory().peak() < 4 * 800_000);
}

#[tokio::test]
async fn a_call_hands_down_its_device_and_colocation() {
    let runtime = cpus(3).start().await.unwrap();
    let library = runtime.new_library();
    drop(define(&library, "inner", |f, x| negate(f, "inner", x)));
    drop(define(&library, "down", |f, x| {
        let one = f.scalar(1);
        let (goes_on, next) = (f.less(one, x), f.sub(x, one));
        f.cond(goes_on, |f| f.call("down", next).output(), |_| x)
    }));
    drop(define(&library, "countdown", |f, x| {
        for name in ["CPU:0", "CPU:1"] {
            let variable = f.on(name, |f| f.variable(name, Tensor::scalar(0i64)));
            f.assign_add(variable, x);
        }
        let one = f.scalar(1);
        let (goes_on, next) = (f.less(one, x), f.sub(x, one));
        f.cond(goes_on, |f| f.call("countdown", next).output(), |_| x)
    }));
    let function = define(&library, "f", |f, x| {
        let far = f.on("CPU:1", |f| negate(f, "far", x));
        let back = f.call("inner", far).colocate_with(far).output::<i64>();
        f.call("countdown", back).finish();
        f.on("CPU:2", |f| f.call("down", back).output())
    });
    let outputs = call(&function.await.unwrap(), 4).await.unwrap();
    assert_eq!(device_of(outputs.placement(), "inner"), "CPU:1");
    assert_eq!(device_of(outputs.placement(), "down"), "CPU:2");
    assert_eq!(library.variables().get("CPU:1").await.unwrap(), Tensor::scalar(10i64));
}
