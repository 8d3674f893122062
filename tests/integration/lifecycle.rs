//! Shutting down and dropping a runtime.

use std::sync::mpsc;

use futures::FutureExt;
use tensorcast::{Code, Runtime};

use crate::support::*;

#[tokio::test]
async fn shutdown_finishes_the_calls_in_flight_and_refuses_later_ones() {
    let (runtime, model) = toolbox().await;
    let (function, (sender, receiver)) = (model.signature("spin").unwrap(), mpsc::channel());
    for _ in 0..50 {
        let sender = sender.clone();
        spin(&function, 10_000).on_done(move |result| sender.send(result).unwrap());
    }
    runtime.shutdown().await;
    let sums: Vec<_> = receiver.try_iter().map(|result| scalar(&result.unwrap()["sum"])).collect();
    assert_eq!(sums, [10_000 * 9_999 / 2; 50]);
    assert_fails(spin(&function, 1).await, Code::Unavailable, &["shut down"]);
    assert_fails(model.subgraph([""; 0], ["scale"]).await, Code::Unavailable, &["shut down"]);
}

#[tokio::test]
async fn dropping_a_runtime_or_its_shutdown_cancels_what_is_running() {
    for end in [drop, |runtime: Runtime| assert!(runtime.shutdown().now_or_never().is_none())] {
        let (runtime, model) = toolbox().await;
        let mut endless = spin(&model.signature("spin").unwrap(), -1);
        assert!((&mut endless).now_or_never().is_none());
        end(runtime);
        assert_fails(endless.await, Code::Cancelled, &["dropped"]);
    }
}

#[tokio::test]
async fn clones_share_one_runtime_until_any_of_them_shuts_it_down() {
    let (runtime, model) = toolbox().await;
    let (function, [second, third]) =
        (model.signature("spin").unwrap(), [0; 2].map(|_| runtime.clone()));
    drop(runtime);
    assert_eq!(scalar(&spin(&function, 4).await.unwrap()["sum"]), 6);

    let mut endless = spin(&function, -1);
    assert!((&mut endless).now_or_never().is_none());
    let mut patient = Box::pin(second.shutdown());
    assert!((&mut patient).now_or_never().is_none());
    assert_fails(spin(&function, 1).await, Code::Unavailable, &["shut down"]);
    assert!(third.clone().shutdown().now_or_never().is_none());
    assert_fails(endless.await, Code::Cancelled, &["dropped"]);
    patient.await;
    third.shutdown().await;
}

#[tokio::test]
async fn a_runtime_can_be_dropped_from_its_own_threads() {
    for turns in [1, 5000] {
        let ((runtime, model), (sender, receiver)) = (toolbox().await, mpsc::channel());
        spin(&model.signature("spin").unwrap(), turns).on_done(move |_| {
            drop(runtime);
            sender.send(()).unwrap();
        });
        receiver.recv().unwrap();
    }
}

#[tokio::test]
async fn a_function_outlives_its_model_and_runtimes_are_independent() {
    let ((first, _), (_second, model)) = (toolbox().await, toolbox().await);
    let function = model.signature("count").unwrap();
    drop((first, model));
    assert_eq!(scalar(&function.call::<&str>([]).await.unwrap()["count"]), 10);
}

#[cfg(target_os = "linux")]
#[tokio::test]
#[ignore = "counts the process's threads, so the next test runs it alone"]
async fn count_threads_and_descriptors() {
    let count = threads_and_descriptors;
    let before = count();
    for round in 0..10 {
        let (runtime, model) = toolbox().await;
        spin(&model.signature("spin").unwrap(), 5000).await.unwrap();
        assert!(count()[0] >= before[0] + 4);
        if round % 2 == 0 {
            runtime.shutdown().await;
        }
    }
    // The kernel lists a joined thread for a moment longer.
    let settled = (0..1_000_000).any(|_| count() == before);
    assert!(settled, "{:?} threads and descriptors, from {before:?}", count());
}

#[cfg(target_os = "linux")]
#[test]
fn threads_and_descriptors_are_given_back() {
    run_alone("lifecycle::count_threads_and_descriptors", ("RUST_TEST_THREADS", "1"));
}
