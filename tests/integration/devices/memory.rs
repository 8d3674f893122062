//! Memory limits and accounting.

use tensorcast::device::{Device, DeviceManager};
use tensorcast::{Code, DeviceSpec, Model, Runtime, Tensor};

use crate::functions::{call, define};
use crate::support::*;

const LIMIT: u64 = 1 << 20;

async fn limited() -> (Runtime, Model, Device) {
    let runtime = Runtime::builder().memory_limit(LIMIT).start().await.unwrap();
    let model = runtime.load(fixture("models/toolbox")).await.unwrap();
    let device = runtime.devices().host_cpu().unwrap();
    (runtime, model, device)
}

#[tokio::test]
async fn a_run_past_the_limit_is_refused_and_the_next_one_works() {
    let (_runtime, model, device) = limited().await;
    let (weights, function) = (device.memory().used(), model.signature("total").unwrap());
    let total = |elements: i64| function.call([("size", vec![elements].into())]);
    assert_fails(
        total(300_000).await,
        Code::ResourceExhausted,
        &["/device:CPU:0", "limit is 1048576 bytes", "allocate 1200000 bytes"],
    );
    assert_eq!((device.memory().used(), device.memory().peak()), (weights, weights));
    assert_eq!(total(250_000).await.unwrap()["sum"], Tensor::scalar(250_000.0f32));
    assert_eq!(device.memory().used(), weights);
    assert!((1_000_000..=LIMIT).contains(&device.status().memory_peak));
}

#[tokio::test]
async fn the_limit_holds_under_concurrent_runs() {
    let (_runtime, model, device) = limited().await;
    let function = model.signature("total").unwrap();
    let outcomes = futures::future::join_all(
        (0..200).map(|_| function.call([("size", vec![200_000i64].into())])),
    )
    .await;
    assert!(outcomes.iter().any(Result::is_ok));
    assert!(
        outcomes
            .iter()
            .flat_map(|outcome| outcome.as_ref().err())
            .all(|error| error.code() == Code::ResourceExhausted)
    );
    assert!(device.memory().peak() <= LIMIT);
}

#[tokio::test]
async fn inputs_and_delivered_results_are_the_callers() {
    let (_runtime, model, device) = limited().await;
    let (weights, function) = (device.memory().used(), model.default_signature().unwrap());
    let mut kept = Vec::new();
    for _ in 0..10 {
        let x = Tensor::from_vec([40_000, 3], vec![1.0f32; 120_000]).unwrap();
        kept.push(function.call([("x", x), ("shift", Tensor::scalar(0.0f32))]).await.unwrap());
    }
    assert_eq!(device.memory().used(), weights);
}

#[tokio::test]
async fn the_contents_of_strings_count() {
    let (_runtime, model, _) = limited().await;
    let greet =
        |len| model.signature("greet").unwrap().call([("name", vec![vec![b'x'; len]; 4].into())]);
    assert_fails(greet(300_000).await, Code::ResourceExhausted, &["limit is 1048576"]);
    greet(200_000).await.unwrap();
}

#[tokio::test]
async fn weights_count_and_are_given_back() {
    let runtime = runtime().await;
    let specs = [
        DeviceSpec::new("CPU:1").memory_limit(10_000),
        DeviceSpec::new("CPU:2").memory_limit(LIMIT),
    ];
    let devices = runtime.devices().add_all(specs).await.unwrap();
    let load = |device| runtime.load(in_project("examples/digits/model")).device(device);
    assert_fails(load("CPU:1").await, Code::ResourceExhausted, &["CPU:1", "limit is 10000 bytes"]);
    assert_eq!(devices[0].memory().used(), 0);

    let model = load("CPU:2").await.unwrap();
    let weights = 4 * (3 * 3 * 16 + 3 * 3 * 16 * 24 + 216 * 10);
    assert!((weights..2 * weights).contains(&devices[1].memory().used()));
    drop(model);
    // The device handles messages in order, so the model is gone once a later load has finished.
    runtime.load(fixture("models/frozen.pb")).device("CPU:2").await.unwrap();
    assert!(devices[1].memory().used() < 1000);
}

#[tokio::test]
async fn a_result_that_is_returned_twice_is_the_callers_too() {
    let (runtime, _, device) = limited().await;
    let model = runtime.load(fixture("models/frozen.pb")).no_signatures().await.unwrap();
    let function = model.subgraph(["x"], ["y", "y:0"]).await.unwrap();
    let x = Tensor::from_vec([50_000, 2], vec![0.0f32; 100_000]).unwrap();
    let outputs = function.call([("x", x)]).await.unwrap();
    assert!(outputs["y"].len() == 100_000 && device.memory().used() < 10_000);
}

#[tokio::test]
async fn by_default_the_cpus_share_a_budget_below_the_machines_memory() {
    let runtime = Runtime::builder().cpus(2).start().await.unwrap();
    let limits = Vec::from_iter(runtime.devices().list().iter().map(|it| it.memory().limit()));
    assert!(limits[0].is_some_and(|limit| limit < 1 << 46) && limits[0] == limits[1]);
    let model = runtime.load(fixture("models/toolbox")).await.unwrap();
    let size = vec![limits[0].unwrap() as i64 / 4 + 1];
    let total = model.signature("total").unwrap().call([("size", size.into())]);
    assert_fails(total.await, Code::ResourceExhausted, &["memory budget"]);
}

#[tokio::test]
async fn one_cpu_may_use_the_part_of_the_budget_that_another_keeps_as_spare_buffers() {
    let runtime = Runtime::builder().cpus(2).memory_budget(16 << 20).start().await.unwrap();
    let mut functions = Vec::new();
    for device in ["CPU:0", "CPU:1"] {
        let model = runtime.load(fixture("models/toolbox")).device(device).await.unwrap();
        functions.push(model.signature("total").unwrap());
    }
    for function in functions.iter().cycle().take(4) {
        let total = |elements: i64| function.call([("size", vec![elements].into())]);
        assert_eq!(total(5 << 19).await.unwrap()["sum"], Tensor::scalar((5 << 19) as f32));
        assert_fails(total(5 << 20).await, Code::ResourceExhausted, &["budget is 16777216"]);
    }
}

fn constant(name: &str, dtype: &str, dimensions: &[usize], values: &str) -> String {
    let shape = String::from_iter(dimensions.iter().map(|it| format!("dim {{ size: {it} }} ")));
    format!(
        r#"node {{ name: "{name}" op: "Const" attr {{ key: "value" value {{ tensor {{
            dtype: {dtype} tensor_shape {{ {shape} }} {values} }} }} }} }}"#
    )
}

#[tokio::test]
async fn loading_counts_against_the_budget_until_the_model_is_dropped() {
    let runtime = Runtime::builder().memory_budget(10 << 20).start().await.unwrap();
    let folder = tempfile::tempdir().unwrap();
    let with_constants = |count: usize| {
        // A constant that no output needs is never decoded.
        let of_4_mib = |n| {
            constant(&format!("c{n}"), "DT_FLOAT", &[1 << 20], &format!("float_val: {n}"))
                + &format!(r#"node {{ name: "y{n}" op: "Identity" input: "c{n}" }}"#)
        };
        let path = folder.path().join(format!("{count}.pbtxt"));
        std::fs::write(&path, String::from_iter((1..=count).map(of_4_mib))).unwrap();
        runtime.load(path)
    };
    assert_fails(
        with_constants(3).await,
        Code::ResourceExhausted,
        &[r#"node "c3""#, "memory budget"],
    );
    let model = with_constants(2).await.unwrap();
    assert_fails(with_constants(1).await, Code::ResourceExhausted, &["memory budget"]);
    drop(model);
    let device = runtime.devices().host_cpu().unwrap();
    until("the weights are freed", || device.memory().reserve(9 << 20).is_ok()).await;
    with_constants(2).await.unwrap();
}

#[tokio::test]
async fn a_graph_file_counts_for_what_it_takes_once_decoded() {
    let runtime = Runtime::builder().memory_budget(10 << 20).start().await.unwrap();
    let folder = tempfile::tempdir().unwrap();
    // Two bytes make a node with no fields, which takes a hundred in memory.
    for (name, nodes) in [("nodes.pb", 1 << 20), ("long.pb", 6 << 20)] {
        let path = folder.path().join(name);
        std::fs::write(&path, [0x0a, 0].repeat(nodes)).unwrap();
        assert_fails(runtime.load(path).await, Code::ResourceExhausted, &[name, "memory budget"]);
    }
}

#[tokio::test]
async fn a_small_slice_of_a_variable_does_not_keep_its_old_value_alive() {
    let (runtime, rows) = (runtime().await, 1 << 14);
    let library = runtime.new_library();
    let first_row = define(&library, "first_row", |f, x| {
        let table =
            f.variable("table", Tensor::from_vec([rows, 64], vec![1i64; rows * 64]).unwrap());
        let old = f.read(table);
        let new = f.add(old, x);
        f.assign(table, new);
        let [begin, size] = [[0, 0], [1, 64]].map(|it| f.constant::<i32>(it.to_vec().into()));
        f.op("Slice", (new, begin, size)).output()
    });
    let (first_row, mut kept) = (first_row.await.unwrap(), Vec::new());
    for count in 2..12 {
        kept.push(call(&first_row, 1).await.unwrap());
        assert_eq!(kept.last().unwrap()["y"].as_slice::<i64>().unwrap(), [count; 64]);
    }
    let (table, bytes) = (library.variables().get("table").await.unwrap(), 8 * rows as u64 * 64);
    let rows = table.as_slice::<i64>().unwrap().as_ptr_range();
    assert!(!rows.contains(&kept[9]["y"].as_slice::<i64>().unwrap().as_ptr()));
    assert!(runtime.devices().host_cpu().unwrap().memory().peak() < 4 * bytes);
}
