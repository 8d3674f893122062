//! Calls: concurrency, callbacks, deadlines, cancellation and admission.

use std::sync::mpsc;
use std::time::Duration;

use futures::FutureExt;
use tensorcast::{Call, Code, Error, Function, Model, Outputs, Runtime, Tensor};
use tokio::task::JoinSet;

use crate::support::*;

#[test]
fn handles_and_futures_cross_threads() {
    fn shared<T: Send + Sync + 'static>() {}
    fn sent(_: impl Send) {}
    shared::<(Runtime, Model, Function, Call, Outputs, Tensor, Error)>();
    sent(Runtime::builder().start());
    let _ = |runtime: Runtime, model: Model| {
        sent(runtime.load("").into_future());
        sent(model.subgraph(["x"], ["y"]));
        sent(runtime.shutdown());
    };
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn sixty_four_tasks_share_a_handle_and_each_gets_its_own_result() {
    let (_runtime, model) = toolbox().await;
    let function = model.default_signature().unwrap();
    let task = |id: usize| {
        let function = function.clone();
        async move {
            for round in 0..20 {
                // Some calls end in the device's handler, and some on the compute threads.
                let (rows, value) =
                    (if (id + round).is_multiple_of(4) { 30_000 } else { 1 + id }, id as f32);
                let x = Tensor::from_vec([rows, 3], vec![value; rows * 3]).unwrap();
                let outputs = function
                    .call([("x", x), ("shift", Tensor::scalar(round as f32))])
                    .await
                    .unwrap();
                let expected =
                    [1.0, 2.0, 3.0].map(|scale| value * scale + round as f32).repeat(rows);
                assert!(outputs["y"].as_slice::<f32>().unwrap() == expected);
            }
        }
    };
    (0..64).map(task).collect::<JoinSet<_>>().join_all().await;
}

#[tokio::test(flavor = "current_thread")]
async fn the_callers_timers_fire_during_a_long_run_and_during_many_short_ones() {
    let (_runtime, model) = toolbox().await;
    let function = model.signature("spin").unwrap();
    let ticks = || async {
        let mut timer = tokio::time::interval(Duration::from_millis(1));
        for _ in 0..20 {
            timer.tick().await;
        }
    };
    tokio::select! {
        biased;
        result = spin(&function, -1) => panic!("the endless loop ended: {result:?}"),
        () = ticks() => {}
    }
    let busy = tokio::spawn(async move { while spin(&function, 1).await.is_ok() {} });
    ticks().await;
    assert!(!busy.is_finished());
}

#[test]
fn no_tokio_is_needed() {
    futures::executor::block_on(async {
        let (runtime, model) = toolbox().await;
        let function = model.signature("spin").unwrap();
        assert_eq!(scalar(&spin(&function, 100_000).await.unwrap()["sum"]), 100_000 * 99_999 / 2);
        assert_fails(
            spin(&function, -1).timeout(Duration::from_millis(5)).await,
            Code::DeadlineExceeded,
            &["\"spin\""],
        );
        runtime.shutdown().await;
    });
}

#[tokio::test]
async fn a_callback_is_called_once_and_may_panic() {
    let (runtime, model) = toolbox().await;
    let (function, (sender, receiver)) = (model.signature("spin").unwrap(), mpsc::channel());
    for call in [spin(&function, 4), spin(&function, 4000), function.call::<&str>([])] {
        let sender = sender.clone();
        spin(&function, 4).on_done(|_| panic!("a callback on the device's thread fails"));
        spin(&function, 4000).on_done(|_| panic!("a callback on a compute thread fails"));
        call.on_done(move |result| {
            sender.send(result.map(|outputs| scalar(&outputs["sum"])).ok()).unwrap()
        });
    }
    drop(sender);
    runtime.shutdown().await;
    let mut sums: Vec<_> = receiver.into_iter().collect();
    sums.sort();
    assert_eq!(sums, [None, Some(6), Some(4000 * 3999 / 2)]);
}

#[tokio::test]
async fn a_call_past_its_deadline_never_starts() {
    let (_runtime, model) = toolbox().await;
    let add =
        |amount: i64| model.signature("add").unwrap().call([("amount", Tensor::scalar(amount))]);
    assert_fails(add(1).timeout(Duration::ZERO).await, Code::DeadlineExceeded, &[]);
    assert_eq!(scalar(&add(0).timeout(Duration::MAX).await.unwrap()["before"]), 10);
}

#[tokio::test]
async fn endless_loops_starve_nobody_and_stop_when_dropped() {
    let runtime = Runtime::builder().threads(1).start().await.unwrap();
    let function =
        runtime.load(fixture("models/toolbox")).await.unwrap().signature("spin").unwrap();
    let mut endless = [spin(&function, -1), spin(&function, -1)];
    assert!(endless.iter_mut().all(|call| call.now_or_never().is_none()));
    assert_eq!(scalar(&spin(&function, 5000).await.unwrap()["sum"]), 5000 * 4999 / 2);
    drop(endless);
    // This would wait for ever for a loop that was still running.
    runtime.shutdown().await;
}
