//! Deadlines, cancellation and errors, in runs that span devices.

use std::time::{Duration, Instant};

use tensorcast::{CancellationToken, Code};

use super::*;
use crate::support::*;

const BOTH: &[&str] = &["CPU:0", "CPU:1"];

#[tokio::test]
async fn a_deadline_a_token_or_a_drop_stops_a_loop_on_every_device() {
    for devices in [&BOTH[..1], &BOTH[1..], BOTH] {
        let runtime = cpus(2).start().await.unwrap();
        let function = unary(&runtime, |f, x| endless(f, x, devices)).await.unwrap();
        let soon = Duration::from_millis(5);
        assert_fails(call(&function, -1).timeout(soon).await, Code::DeadlineExceeded, &[]);
        assert_fails(
            call(&function, -1).deadline(Instant::now() + soon).await,
            Code::DeadlineExceeded,
            &[],
        );
        let token = CancellationToken::new();
        let (cancelled, dropped) =
            (begin(call(&function, -1).cancel_with(&token)), begin(call(&function, -1)));
        assert_eq!(apply(&function, 3).await.unwrap(), 3);
        token.cancel();
        assert_fails(cancelled.await, Code::Cancelled, &[]);
        drop(dropped);
        // This would wait for ever for a part that was still running, or waiting for a tensor.
        runtime.shutdown().await;
    }
}

#[tokio::test]
async fn a_token_answers_amid_a_long_op_and_is_never_cancelled_by_a_failure() {
    let (held, token) = (Hold::new(), CancellationToken::new());
    let runtime = held.start(cpus(1)).await;
    let function = unary(&runtime, hold).await.unwrap();
    let stuck = begin(call(&function, -1).cancel_with(&token));
    held.latch.reached().await;
    let late = call(&function, 1).cancel_with(&token).timeout(Duration::ZERO).await;
    assert_fails(late, Code::DeadlineExceeded, &[]);
    call(&function, 1).cancel_with(&token).await.unwrap();
    assert!(!token.is_cancelled());
    token.cancel();
    assert_fails(stuck.await, Code::Cancelled, &[]);
    assert_fails(call(&function, 1).cancel_with(&token).await, Code::Cancelled, &[]);
    held.latch.open();
    runtime.shutdown().await;
    assert_eq!(held.runs(), 2);
}

#[tokio::test]
async fn the_first_error_is_the_only_one_and_stops_the_other_devices() {
    let runtime = cpus(4).start().await.unwrap();
    let library = runtime.new_library();
    let function = define(&library, "f", |f, x| {
        let spinning = f.on("CPU:2", |f| endless(f, x, &["CPU:2", "CPU:3"]));
        let (zero, count) = (f.scalar(0), f.variable("count", Tensor::scalar(0i64)));
        f.assign_add(count, x);
        f.on("CPU:1", |f| {
            let is_positive = f.less(zero, x);
            f.op("Assert", (is_positive, x)).name("check").in_order().finish()
        });
        // Only a control edge from another device holds this back.
        f.assign(count, zero);
        spinning
    });
    let function = function.await.unwrap();
    let error = apply(&function, -7).await.unwrap_err();
    assert_eq!(
        (error.code(), error.message().matches("CPU:").count()),
        (Code::InvalidArgument, 1),
        "{error}"
    );
    assert!(error.message().contains("CPU:1") && error.message().contains("\"check\" (Assert)"));
    assert!(runtime.devices().list().iter().all(|device| device.status().in_flight == 0));
    assert!([0, -7].contains(&scalar(&library.variables().get("count").await.unwrap())));

    library.variables().set("count", Tensor::scalar(100i64)).await.unwrap();
    apply(&function, 0).await.unwrap_err();
    assert_eq!(scalar(&library.variables().get("count").await.unwrap()), 100);
    assert_eq!(apply(&function, 1).await.unwrap(), 1);
    assert_eq!(scalar(&library.variables().get("count").await.unwrap()), 0);
}
