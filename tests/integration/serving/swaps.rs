//! Replacing a model while it is called.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::SeqCst};

use tensorcast::device::DeviceManager;
use tensorcast::{Batching, Code, LiveModel, Tensor};

use super::{send, values, write_model};
use crate::support::*;

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn swaps_under_load_fail_no_call_and_never_go_back() {
    const LAST: i64 = 20;
    let (runtime, folder) = (runtime().await, tempfile::tempdir().unwrap());
    let version = |factor| {
        runtime.load(write_model(
            &folder.path().join("m.pbtxt"),
            "Mul",
            &format!("int64_val: {factor}"),
        ))
    };
    let (live, newest) = (LiveModel::new(version(1).await.unwrap()), Arc::new(AtomicI64::new(1)));
    let plain = live.default_signature().unwrap();
    let batched = plain.batched(Batching::up_to(4)).await.unwrap();
    let callers = (1..=8).map(|x| {
        let (functions, newest) = ([plain.clone(), batched.clone()], newest.clone());
        tokio::spawn(async move {
            for function in functions.iter().cycle() {
                let at_least = newest.load(SeqCst);
                let y = values(send(function, &[x, -x]).await);
                assert!(y[0] % x == 0 && y[0] / x >= at_least && y[1] == -y[0], "{y:?} for {x}");
                if newest.fetch_max(y[0] / x, SeqCst) == LAST {
                    return;
                }
            }
        })
    });
    let callers = Vec::from_iter(callers);
    for factor in 2..=LAST {
        live.swap(version(factor).await.unwrap()).await.unwrap();
        newest.fetch_max(factor, SeqCst);
    }
    futures::future::try_join_all(callers).await.unwrap();
}

#[tokio::test]
async fn a_version_that_cannot_take_the_calls_leaves_the_old_one_serving() {
    let (runtime, folder) = (runtime().await, tempfile::tempdir().unwrap());
    let version = |name: &str, op, constant| {
        runtime.load(write_model(&folder.path().join(name), op, constant))
    };
    let live = LiveModel::new(version("1.pbtxt", "Mul", "int64_val: 3").await.unwrap());
    let function = live.default_signature().unwrap().batched(Batching::up_to(4)).await.unwrap();

    let other = runtime.load(fixture("models/layers")).await.unwrap();
    assert_fails(live.swap(other).await, Code::FailedPrecondition, &["image", "callers expect"]);
    let mixing = version("2.pbtxt", "Cumsum", "int64_val: 0").await.unwrap();
    assert_fails(live.swap(mixing).await, Code::FailedPrecondition, &["2.pbtxt", "Cumsum"]);
    let broken = version("3.pbtxt", "FloorDiv", "int64_val: 0");
    let broken = broken.sample_inputs([("x", Tensor::from(vec![1i64]))]).await.unwrap();
    assert_fails(live.swap(broken).await, Code::InvalidArgument, &["3.pbtxt", "FloorDiv"]);
    let bare = version("4.pbtxt", "Mul", "int64_val: 5").no_signatures().await.unwrap();
    assert_fails(live.swap(bare).await, Code::FailedPrecondition, &["left out"]);

    assert_eq!(values(send(&function, &[2]).await), [6]);
    assert!(live.current().info().path().ends_with("1.pbtxt"));
    assert_fails(live.signature("other"), Code::NotFound, &["serving_default"]);
}

#[cfg(feature = "testkit")]
#[test]
fn old_calls_finish_on_the_old_version_which_is_then_freed() {
    use std::time::Duration;

    use tensorcast::testkit::{Point, Simulation};

    let folder = tempfile::tempdir().unwrap();
    Simulation::new().run_seeds(0..3, async |sim, runtime| {
        let version = |factor| {
            let weights = format!("tensor_shape {{ dim {{ size: 10000 }} }} int64_val: {factor}");
            runtime.load(write_model(&folder.path().join("m.pbtxt"), "Mul", &weights))
        };
        let versions_held = async || {
            sim.sleep(Duration::from_millis(10)).await;
            runtime.devices().host_cpu().unwrap().memory().used() / 80_000
        };
        let live = LiveModel::new(version(2).await.unwrap());
        let batching = Batching::up_to(4).assume_independent_rows();
        let function = live.default_signature().unwrap().batched(batching).await.unwrap();
        let (hold, next) = (sim.hold(Point::Start, "CPU:0"), version(3).await.unwrap());
        let old = crate::functions::begin(send(&function, &[1]));
        // The hold keeps the warm-up call too, which the swap does not wait for for ever.
        live.swap(next).await.unwrap();
        assert_eq!(versions_held().await, 2);
        hold.release();
        assert_eq!([values(old.await)[0], values(send(&function, &[1]).await)[0]], [2, 3]);
        assert_eq!(versions_held().await, 1);
        drop((live, function));
        assert_eq!(versions_held().await, 0);
    });
}

#[tokio::test]
async fn a_version_may_add_an_output_and_the_others_keep_their_places() {
    let (runtime, folder) = (runtime().await, tempfile::tempdir().unwrap());
    let [first, second] = ["1", "2"].map(|number| {
        std::fs::create_dir(folder.path().join(number)).unwrap();
        write_model(&folder.path().join(number).join("m.pbtxt"), "Mul", "int64_val: 3")
    });
    let graph = std::fs::read_to_string(&second).unwrap();
    let added = r#"node { name: "negated" op: "Neg" input: "x" } node { name: "y""#;
    std::fs::write(&second, graph.replace(r#"node { name: "y""#, added)).unwrap();

    let live = LiveModel::new(runtime.load(&first).await.unwrap());
    let function = live.default_signature().unwrap().batched(Batching::up_to(4)).await.unwrap();
    assert_eq!(send(&function, &[2]).await.unwrap().version(), Some(1));
    live.swap(runtime.load(&second).await.unwrap()).await.unwrap();
    let outputs = send(&function, &[2]).await.unwrap();
    assert_eq!((outputs.version(), &outputs["negated"]), (Some(2), &Tensor::from(vec![-2i64])));
    assert_eq!(values(Ok(outputs)), [6]);

    let fewer = LiveModel::new(live.current()).swap(runtime.load(&first).await.unwrap()).await;
    assert_fails(fewer, Code::FailedPrecondition, &["negated", "callers expect"]);
}
