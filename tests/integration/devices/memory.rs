//! Memory limits and accounting.

use tensorcast::device::{Device, DeviceManager};
use tensorcast::{Code, DeviceSpec, Model, Runtime, Tensor};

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
