//! More calls than capacity.

use std::sync::mpsc;
use std::time::Duration;

use futures::future::join_all;
use tensorcast::device::DeviceManager;
use tensorcast::{CancellationToken, Code};

use super::*;
use crate::support::*;

#[tokio::test]
async fn callers_wait_in_order_in_a_bounded_queue() {
    let held = Hold::new();
    let runtime = held.start(cpus(1).max_in_flight(1).max_queued(20)).await;
    let (function, (sender, receiver)) = (unary(&runtime, hold).await.unwrap(), mpsc::channel());
    let first = begin(call(&function, -1));
    assert_fails(
        call(&function, 0).no_wait().await,
        Code::ResourceExhausted,
        &["max_in_flight", "CPU:0"],
    );
    let counter = unary(&runtime, counter).await.unwrap();
    let last = begin(call(&counter, 0));
    for turn in 1..20 {
        let sender = sender.clone();
        call(&counter, 1)
            .on_done(move |result| sender.send((turn, scalar(&result.unwrap()[0]))).unwrap());
    }
    assert_fails(
        call(&counter, 0).await,
        Code::ResourceExhausted,
        &["20 calls are waiting", "max_queued"],
    );
    drop(last);
    let last = begin(call(&counter, 0));
    assert_eq!(runtime.devices().host_cpu().unwrap().status().in_flight, 21);
    held.latch.open();
    first.await.and(last.await).unwrap();
    assert!(receiver.iter().take(19).all(|(turn, count)| turn == count));

    // Room is made before a call is answered, so one caller is never refused.
    for _ in 0..100 {
        call(&function, 1).no_wait().await.unwrap();
    }
}

#[tokio::test]
async fn calls_that_expire_or_are_cancelled_in_a_backlog_never_start() {
    let (held, token) = (Hold::new(), CancellationToken::new());
    let runtime = held.start(cpus(1).max_in_flight(1)).await;
    let function = unary(&runtime, hold).await.unwrap();
    let first = begin(call(&function, -1));
    let cancelled = begin(call(&function, 1).cancel_with(&token));
    drop(begin(call(&function, 1)));
    for late in
        join_all((0..100).map(|_| call(&function, 1).timeout(Duration::from_millis(2)))).await
    {
        assert_fails(late, Code::DeadlineExceeded, &[]);
    }
    token.cancel();
    assert_fails(cancelled.await, Code::Cancelled, &[]);
    let patient = begin(call(&function, 1));
    held.latch.open();
    // A shutdown lets the queue finish too.
    runtime.shutdown().await;
    first.await.and(patient.await).unwrap();
    assert_eq!(held.runs(), 2);
}

#[tokio::test]
async fn a_call_that_the_queue_would_make_late_is_refused_at_once() {
    let runtime = cpus(1).max_in_flight(1).start().await.unwrap();
    let function = unary(&runtime, |f, x| endless(f, x, &[""])).await.unwrap();
    // Each of these keeps the device for at least its timeout, so 5,000 more would take a minute.
    for _ in 0..5 {
        call(&function, -1).timeout(Duration::from_millis(20)).await.unwrap_err();
    }
    let queue: Vec<_> = (0..5000).map(|_| begin(call(&function, -1))).collect();
    let hurried = call(&function, 1).timeout(Duration::from_secs(30)).await;
    assert_fails(hurried, Code::ResourceExhausted, &["would miss its deadline"]);
    let patient = begin(call(&function, 1).timeout(Duration::from_secs(1 << 24)));
    drop(queue);
    patient.await.unwrap();
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn runs_that_need_several_devices_cannot_deadlock() {
    let runtime = cpus(3).max_in_flight(1).start().await.unwrap();
    let mut calls = Vec::new();
    for route in [[0, 1], [1, 0], [1, 2], [2, 1], [2, 0], [0, 2]] {
        let function = unary(&runtime, |f, x| {
            route.repeat(2).iter().fold(x, |x, id| f.on(&format!("CPU:{id}"), |f| f.add(x, x)))
        });
        calls.push(function.await.unwrap());
    }
    let start = |x: usize| tokio::spawn(call(&calls[x % 6], x as i64));
    for (x, outputs) in join_all((0..1200).map(start)).await.into_iter().enumerate() {
        assert_eq!(scalar(&outputs.unwrap().unwrap()[0]), 16 * x as i64);
    }
}

#[tokio::test]
async fn a_queue_follows_its_function_off_a_device_that_goes() {
    for crashes in [false, true] {
        let held = Hold::new();
        let runtime = held.start(cpus(2).max_in_flight(1)).await;
        let function = unary(&runtime, hold).device("CPU:1").await.unwrap();
        let first = begin(call(&function, -1));
        held.latch.reached().await;
        let queue: Vec<_> = (0..50).map(|x| begin(call(&function, x))).collect();
        let leave = async {
            if crashes {
                runtime.devices().crash("CPU:1", "a drill")
            } else {
                runtime.devices().remove("CPU:1").await
            }
        };
        let finish = async {
            // After a crash the first call is retried, and holds up the others again.
            crashes.then(|| held.latch.open());
            let outcomes = join_all(queue).await;
            held.latch.open();
            outcomes
        };
        let (left, outcomes) = tokio::join!(biased; leave, finish);
        left.and(first.await).unwrap();
        assert!(outcomes.into_iter().map(|outputs| scalar(&outputs.unwrap()[0])).eq(0..50));
    }
}
