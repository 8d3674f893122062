//! What holds for any worker: ours, or the two at the addresses in `STOCK_WORKERS`.

use std::collections::BTreeSet;

use tensorcast::builder::FunctionBuilder;
use tensorcast::{Code, DType, Model, Optimizer, Outputs};

use super::relay::{Newcomers, Relay};
use super::*;
use crate::functions::{apply, begin, call, counter, endless};
use crate::support::*;

/// A runtime that is connected to two workers, each through a relay.
struct Cluster {
    client: Runtime,
    relays: Vec<Relay>,
    ours: Vec<Served>,
}

async fn cluster() -> Cluster {
    patient_cluster(Duration::from_secs(4)).await
}

async fn patient_cluster(patience: Duration) -> Cluster {
    let mut cluster = Cluster { client: runtime().await, relays: Vec::new(), ours: Vec::new() };
    for task in 0..2 {
        let address = match std::env::var("STOCK_WORKERS") {
            Ok(addresses) => addresses.split(',').nth(task).unwrap().to_owned(),
            Err(_) => cluster.ours.push_mut(Served::start().await).address(),
        };
        let relay = cluster.relays.push_mut(Relay::to(address).await);
        cluster.client.connect(&relay.address).patience(patience).await.unwrap();
    }
    cluster
}

impl Cluster {
    async fn load(&self, model: &str) -> Model {
        self.client.load(fixture(model)).device(TASKS[0]).await.unwrap()
    }
}

#[track_caller]
fn assert_ran_on<T>(outputs: &Outputs<T>, devices: &[&str]) {
    assert_eq!(
        Vec::from_iter(
            outputs.placement().devices().iter().map(|device| device.name().to_string())
        ),
        devices
    );
}

#[cfg(feature = "testkit")]
#[tokio::test]
async fn a_workers_device_conforms() {
    use tensorcast::testkit::conformance::{self, Verdict};
    let cluster = cluster().await;
    let report = conformance::run(&cluster.client, CPUS[0]).await.unwrap();
    assert!(report.verdicts().all(|(_, verdict)| *verdict == Verdict::Passed), "{report}");
}

#[tokio::test]
#[ignore = "slow, so it is left to tests/stock/run"]
async fn every_op_gives_tensorflows_answers_on_a_worker() {
    let cluster = cluster().await;
    let failures = crate::ops::replay_on(&cluster.client, TASKS[0]).await;
    assert!(failures.is_empty(), "{} failures:\n{}", failures.len(), failures.join("\n"));
}

#[cfg(feature = "stablehlo")]
#[tokio::test]
async fn jax_exports_give_tensorflows_answers_on_a_worker() {
    let cluster = cluster().await;
    let failures = crate::jax::replay_on(&cluster.client, TASKS[0], Optimizer::all()).await;
    assert!(failures.is_empty(), "{} failures:\n{}", failures.len(), failures.join("\n"));
}

#[tokio::test]
async fn models_give_tensorflows_answers_there() {
    let (cluster, case) = (cluster().await, arrays(fixture("models/layers.npz")));
    for optimizer in [Optimizer::all(), Optimizer::none()] {
        let load =
            cluster.client.load(fixture("models/layers")).device(TASKS[1]).optimizer(optimizer);
        let function = load.await.unwrap().default_signature().unwrap();
        let outputs = function.call([("image", case["image"].clone())]).await.unwrap();
        compare(&outputs["scores"], &case["scores"], 1e-6).unwrap();
        assert_ran_on(&outputs, &CPUS[1..]);
    }

    // Its tables come from files that only the client reads.
    let function = cluster.load("models/classic").await.default_signature().unwrap();
    let words = Tensor::from_strings([3], ["three", "what", "two words"]).unwrap();
    let found = function.call([("words", words)]).await.unwrap();
    assert_eq!(
        (&found["ids"], &found["prices"]),
        (&vec![4i64, 0, 3].into(), &vec![-20f32, -1.0, -1.0].into())
    );
    assert_ran_on(&found, &CPUS[..1]);
}

#[tokio::test]
async fn an_op_that_cannot_be_sent_stays_on_the_client_if_placement_is_soft() {
    let cluster = cluster().await;
    let function = cluster.load("models/leftovers").await.default_signature().unwrap();
    let outputs = function.call([("x", Tensor::from_vec([1, 2], vec![1f32, 2.0]).unwrap())]).await;
    let outputs = outputs.unwrap();
    assert_eq!(outputs["y"].as_slice::<f32>().unwrap(), [6.5, 9.5, 12.5]);
    let is_remote = |op: &str| {
        let node = outputs.placement().nodes().find(|node| node.op == op).unwrap();
        node.device.name().to_string() == CPUS[0]
    };
    assert_eq!(["MatMul", "PrintV2"].map(is_remote), [true, false]);

    let load = cluster
        .client
        .load(fixture("models/leftovers"))
        .signatures(["serving_default"])
        .device(TASKS[0]);
    assert_fails(
        load.soft_placement(false).await,
        Code::InvalidArgument,
        &["cannot place", "Print"],
    );
}

#[tokio::test]
async fn training_goes_on_as_its_variables_and_tables_move_between_processes() {
    use crate::state::{seen, train};
    let (cluster, wanted) = (cluster().await, arrays(fixture("models/learner.npz")));
    let (client, folder) = (&cluster.client, tempfile::tempdir().unwrap());
    let model = client.load(fixture("models/learner")).device(WORKERS).await.unwrap();
    let (step, home) =
        (model.signature("train").unwrap(), async || model.variables().device("weights").await);
    let first = train(&step, 5).await;
    assert_eq!(home().await.unwrap().unwrap().name().to_string(), CPUS[0]);
    client.disconnect(&cluster.relays[0].address).await.unwrap();
    let second = train(&step, 7).await;
    assert_eq!(
        (home().await.unwrap().unwrap().name().to_string(), seen(&model).await),
        (CPUS[1].to_owned(), vec![7, 12])
    );
    // It may not leave the job that was named.
    assert_fails(
        client.disconnect(&cluster.relays[1].address).await,
        Code::FailedPrecondition,
        &["nowhere to go"],
    );

    let prefix = folder.path().join("checkpoint");
    model.variables().save(&prefix).await.unwrap();
    model.variables().reset().await.unwrap();
    assert_eq!(seen(&model).await, [7, 0]);
    model.variables().restore(&prefix).await.unwrap();
    let losses = [first, second, train(&step, 8).await]
        .map(|losses| losses.as_slice::<f32>().unwrap().to_vec());
    compare(&losses.concat().into(), &wanted["losses"], 1e-5).unwrap();
    compare(&model.variables().get("weights").await.unwrap(), &wanted["weights"], 1e-5).unwrap();
}

#[tokio::test]
async fn weights_are_sent_once_for_all_the_functions_that_use_them() {
    let cluster = cluster().await;
    let mut functions = Vec::new();
    for op in ["AddV2", "Mul", "Sub"] {
        let function = unary(&cluster.client, |f, x| {
            let (weights, axis) = (f.constant::<i64>(large(3)), f.scalar(0i32));
            let all = f.op(op, (x, weights)).output::<i64>();
            f.op("Max", (all, axis)).output()
        });
        functions.push(function.device(TASKS[0]).await.unwrap());
    }
    for (function, expected) in functions.iter().zip([8, 15, 2]).cycle().take(9) {
        assert_eq!(apply(function, 5).await.unwrap(), expected);
    }
    assert_eq!(cluster.relays[0].bytes() >> 20, 1);
}

#[tokio::test]
async fn a_loop_spans_the_client_and_both_workers() {
    let cluster = cluster().await;
    let function = unary(&cluster.client, |f, x| {
        let (one, limit) = (f.scalar(1), f.scalar(100));
        let turn = |f: &mut FunctionBuilder, x| {
            let doubled = f.on(CPUS[0], |f| f.add(x, x));
            let more = f.on(CPUS[1], |f| f.add(doubled, one));
            let total = f.on(CPUS[0], |f| counter(f, more));
            f.on("/job:localhost", |f| f.add(total, one))
        };
        f.while_loop(x, |f, x| f.on(CPUS[1], |f| f.less(x, limit)), turn)
    });
    let outputs = call(&function.await.unwrap(), 1).await.unwrap();
    // The totals are 3, 12, 39 and 120.
    assert_eq!(scalar(&outputs["y"]), 121);
    assert_ran_on(&outputs, &["/job:localhost/replica:0/task:0/device:CPU:0", CPUS[0], CPUS[1]]);
}

#[tokio::test]
async fn a_tensor_list_passes_between_all_three() {
    let (cluster, folder) = (cluster().await, tempfile::tempdir().unwrap());
    let constant = |name: &str, value: i32| {
        format!(
            r#"node {{ name: "{name}" op: "Const" attr {{ key: "value" value {{ tensor {{ dtype: DT_INT32 int_val: {value} }} }} }} }}"#
        )
    };
    let op = |name: &str, op: &str, inputs: &str, device: &str| {
        let inputs =
            String::from_iter(inputs.split(' ').map(|input| format!(r#"input: "{input}" "#)));
        format!(
            r#"node {{ name: "{name}" op: "{op}" {inputs} device: "{device}" attr {{ key: "element_dtype" value {{ type: DT_INT32 }} }} }}"#
        )
    };
    let nodes = [
        [constant("any", -1), constant("zero", 0), constant("two", 2), constant("four", 4)]
            .concat(),
        op("empty", "TensorListReserve", "any four", "/job:localhost"),
        op("first", "TensorListSetItem", "empty zero four", CPUS[0]),
        op("second", "TensorListSetItem", "first two any", CPUS[1]),
        op("all", "TensorListStack", "second any", "/job:localhost"),
    ];
    let path = folder.path().join("lists.pbtxt");
    std::fs::write(&path, nodes.concat()).unwrap();
    let function = cluster.client.load(path).await.unwrap().default_signature().unwrap();
    let outputs = function.call::<&str>([]).await.unwrap();
    assert_eq!(
        (&outputs["all"], outputs.placement().devices().len()),
        (&vec![4, 0, -1, 0].into(), 3)
    );
}

#[tokio::test]
async fn handles_mix_and_pass_between_workers_without_coming_through_the_client() {
    let Cluster { client, relays, ours: _ours } = &cluster().await;
    let mut f = FunctionBuilder::new("sum");
    let (a, b, c) = (f.input::<i64>("a"), f.input("b"), f.input("c"));
    let (axis, some) = (f.scalar(0i32), f.add(a, b));
    let sum = f.add(some, c);
    let most = f.op("Max", (sum, axis)).output::<i64>();
    f.output("sum", sum);
    f.output("most", most);
    let library = client.new_library();
    library.add(f.finish().unwrap()).unwrap();

    let far = client.devices().put(CPUS[0], large(1)).await.unwrap();
    let far =
        doubler(client, TASKS[0]).await.call_positional([far]).keep_on_device().await.unwrap()[0]
            .clone();
    let (near, local) = (
        client.devices().put(CPUS[1], Tensor::scalar(10i64)).await.unwrap(),
        client.devices().put("CPU:0", Tensor::scalar(100i64)).await.unwrap(),
    );
    let sum = library.instantiate("sum").device(TASKS[1]).await.unwrap();
    let kept = sum.call_positional([&far, &near, &local]).keep_on_device().await.unwrap();
    assert_eq!(
        (kept["sum"].dtype(), kept["sum"].shape(), kept["sum"].device().name().to_string()),
        (DType::I64, &[1 << 17][..], CPUS[1].to_owned())
    );
    assert_eq!(scalar(&kept["most"].fetch().await.unwrap()), 112);
    // The second worker fetched it through the first one's relay.
    assert_eq!([0, 1].map(|task| relays[task].bytes() >> 20), [2, 0]);

    let at_home = doubler(client, "/job:localhost").await;
    assert_eq!(at_home.call_positional([&kept["sum"]]).await.unwrap()[0], large(224));
    client.disconnect(&relays[1].address).await.unwrap();
    assert!(kept["sum"].device().info().is_local());
    assert_eq!(kept["sum"].fetch().await.unwrap(), large(112));
}

#[tokio::test]
async fn a_tensor_comes_through_the_client_if_the_workers_cannot_reach_each_other() {
    let Cluster { client, relays, ours } = &cluster().await;
    let (handle, double) =
        (client.devices().put(CPUS[0], large(1)).await.unwrap(), doubler(client, TASKS[1]).await);
    relays[0].set_newcomers(Newcomers::Closed);
    assert_eq!(double.call_positional([handle]).await.unwrap()[0], large(2));
    assert_eq!(relays[0].bytes() >> 20, 2);
    until("both should be freed", || ours.iter().all(|served| served.bytes_held() < 1 << 19)).await;
}

#[tokio::test]
async fn tensors_cross_both_ways_at_once_for_64_callers() {
    let Cluster { client, relays, ours: _ours } = &cluster().await;
    let function = unary(client, |f, x| {
        let devices = CPUS.iter().cycle().take(4);
        devices.fold(x, |x, device| f.on(device, |f| f.add(x, x)))
    });
    let function = &function.await.unwrap();
    let caller = async |number: i64| {
        for x in 10 * number..10 * (number + 1) {
            let call = function.call_positional([Tensor::from(vec![x; 1 << 12])]);
            assert_eq!(call.timeout(FOREVER).await.unwrap()[0], vec![16 * x; 1 << 12].into());
        }
    };
    futures::future::join_all((0..64).map(caller)).await;
    // Of each call's five tensors, the three between the workers passed only their sender's relay.
    let tensors = relays.iter().map(|relay| relay.bytes() / (640 << 15));
    assert_eq!(Vec::from_iter(tensors), [3, 2]);
}

#[tokio::test]
async fn a_frozen_worker_gets_no_more_calls_until_it_thaws() {
    let Cluster { client, relays, ours: _ours } = &patient_cluster(2 * FOREVER).await;
    let (double, other) = (doubler(client, WORKERS).await, doubler(client, WORKERS).await);
    let task_of = |outputs: Outputs| outputs.placement().devices()[0].name().task().unwrap();
    let burst = async |function: &Function| {
        let calls = (0..32).map(|x| call(function, x).timeout(FOREVER));
        let outputs = futures::future::try_join_all(calls).await.unwrap();
        BTreeSet::from_iter(outputs.into_iter().map(task_of))
    };
    let reaches_both = async || while burst(&double).await.len() < 2 {};
    tokio::time::timeout(FOREVER, reaches_both()).await.unwrap();
    let pinned = doubler(client, TASKS[0]).await;
    apply(&pinned, 1).await.unwrap();

    relays[0].set_open(false);
    let late = call(&pinned, 1).timeout(Duration::from_millis(200));
    assert_fails(late.await, Code::DeadlineExceeded, &[]);
    // One has a copy on each worker, one only on the frozen one, and one has none yet.
    for function in [&double, &other, &doubler(client, WORKERS).await] {
        assert_eq!(burst(function).await, [1].into());
    }
    relays[0].set_open(true);
    tokio::time::timeout(FOREVER, reaches_both()).await.unwrap();
}

#[tokio::test]
async fn abandoned_copies_leave_nothing_behind() {
    let Cluster { client, relays: _relays, ours } = &cluster().await;
    let (handle, double) =
        (client.devices().put(CPUS[0], large(1)).await.unwrap(), doubler(client, TASKS[1]).await);
    for micros in (0..20).map(|turn| 200 * turn) {
        drop(double.call_positional([&handle]).timeout(Duration::from_micros(micros)).await);
    }
    assert_eq!(double.call_positional([handle]).await.unwrap()[0], large(2));
    until("all should be freed", || ours.iter().all(|served| served.bytes_held() < 1 << 19)).await;
}

#[tokio::test]
async fn an_error_too_long_for_a_header_keeps_its_code_and_cause() {
    let (cluster, name) = (cluster().await, "ratio".repeat(20_000));
    let quotient = unary(&cluster.client, |f, x| f.op("FloorDiv", (x, x)).name(&name).output());
    let call = quotient.device(TASKS[0]).await.unwrap().call_positional([large(0)]);
    assert_fails(call.await, Code::InvalidArgument, &["ratio", "zero"]);
}

#[tokio::test]
async fn arguments_too_large_together_are_refused_before_they_are_sent() {
    let (cluster, mut f) = (cluster().await, FunctionBuilder::new("sum"));
    let (a, b) = (f.input::<i64>("a"), f.input("b"));
    let sum = f.add(a, b);
    f.output("sum", sum);
    let library = cluster.client.new_library();
    library.add(f.finish().unwrap()).unwrap();
    let sum = library.instantiate("sum").device(TASKS[0]).await.unwrap();
    // Its pages are never touched.
    let half = Tensor::from(vec![0i64; 1 << 27]);
    let call = sum.call_positional([half.clone(), half]);
    assert_fails(call.await, Code::ResourceExhausted, &[CPUS[0], "2 GiB"]);
    assert_eq!(cluster.relays[0].bytes() >> 20, 0);
}

#[tokio::test]
async fn errors_and_deadlines_end_only_their_own_calls() {
    let cluster = cluster().await;
    let forever =
        unary(&cluster.client, |f, x| endless(f, x, &[CPUS[0]])).device(TASKS[0]).await.unwrap();
    let quotient = unary(&cluster.client, |f, x| f.op("FloorDiv", (x, x)).name("ratio").output());
    let (quotient, running) = (quotient.device(TASKS[0]).await.unwrap(), begin(call(&forever, -1)));
    assert_fails(call(&quotient, 0).await, Code::InvalidArgument, &[CPUS[0], "ratio", "zero"]);
    assert_fails(
        call(&forever, -1).timeout(Duration::from_millis(20)).await,
        Code::DeadlineExceeded,
        &[],
    );
    assert_eq!(apply(&quotient, 7).await.unwrap(), 1);
    drop(running);
    until("the loops should stop", || {
        cluster.ours.iter().all(|served| served.worker.status().in_flight == 0)
    })
    .await;
}

#[tokio::test]
async fn a_broken_connection_costs_no_pure_call_and_no_state() {
    let Cluster { client, relays, ours: _ours } = &cluster().await;
    let (count, double) =
        (unary(client, counter).device(TASKS[0]).await.unwrap(), doubler(client, TASKS[0]).await);
    assert_eq!((apply(&count, 5).await.unwrap(), apply(&double, 1).await.unwrap()), (5, 2));
    let (device, forever) = (
        client.devices().lookup(CPUS[0]).unwrap(),
        unary(client, |f, x| {
            let total = counter(f, x);
            endless(f, total, &[CPUS[0]])
        }),
    );
    let forever = forever.device(TASKS[0]).await.unwrap();
    apply(&forever, 0).await.unwrap();

    let before = relays[0].bytes();
    let writing = begin(call(&forever, -1));
    until("the call should be sent", || relays[0].bytes() > before + 50).await;
    relays[0].set_open(false);
    let pure = begin(call(&double, 4));
    relays[0].cut();
    relays[0].set_open(true);
    assert_eq!(scalar(&pure.await.unwrap()[0]), 8);
    // The worker may have the cut call's write, and has the retry's when that is given up.
    drop(writing);
    assert_eq!(apply(&forever, 3).await.unwrap(), 3);
    assert_eq!((apply(&count, 1).await.unwrap(), device.check().is_ok()), (6, true));
}

#[tokio::test]
async fn ops_that_only_a_stock_worker_has_run_there_but_never_those_that_read_files() {
    let cluster = cluster().await;
    let mut f = FunctionBuilder::new("f");
    let x = f.input::<f32>("x");
    let doubled = f.add(x, x);
    let bessel = f.op("BesselJ0", doubled).output::<f32>();
    f.output("y", bessel);
    let library = cluster.client.new_library();
    library.add(f.finish().unwrap()).unwrap();
    let function = library.instantiate("f").await;
    if cluster.ours.is_empty() {
        let outputs = function.unwrap().call_positional([Tensor::scalar(0.5f32)]).await.unwrap();
        compare(&outputs[0], &Tensor::scalar(0.765_197_7f32), 1e-6).unwrap();
        assert_ran_on(&outputs, &["/job:localhost/replica:0/task:0/device:CPU:0", CPUS[0]]);
    } else {
        assert_fails(function, Code::Unimplemented, &["BesselJ0"]);
    }
    let reader = unary(&cluster.client, |f, x| f.op("ReadFile", x).output());
    assert_fails(reader.await, Code::Unimplemented, &["ReadFile"]);
}

#[tokio::test]
async fn a_table_that_python_tied_to_its_own_task_goes_to_the_job_that_is_named() {
    let cluster = cluster().await;
    let load = cluster.client.load(fixture("models/learner"));
    let model = load.device(WORKERS).soft_placement(false).await.unwrap();
    let step = model.signature("train").unwrap();
    crate::state::train(&step, 2).await;
    assert_eq!(crate::state::seen(&model).await, [7, 2]);
    let placement = step.placement().await.unwrap();
    assert!(placement.nodes().any(|node| node.op == "LookupTableInsertV2"));
    assert!(placement.devices().iter().all(|device| device.name().job() == Some("worker")));
}
