//! More load than capacity, in virtual time.

use std::task::{Context, Poll, Waker};
use std::time::Duration;

use futures::future::{join_all, poll_fn};
use tensorcast::testkit::{Point, Sim, Simulation};
use tensorcast::{Batching, Code, Function, LiveModel, Runtime, Tensor};
use tower_service::Service;

use super::batching::{batched, look_up};
use super::{send, values};
use crate::functions::{begin, unary};
use crate::support::*;

const MS: Duration = Duration::from_millis(1);

/// Makes a call of one row take about a millisecond, and returns how long exactly.
async fn slow_down(sim: &Sim, function: &Function) -> Duration {
    sim.slow_down("CPU:0", 500.0);
    let start = sim.elapsed();
    send(function, &[1]).await.unwrap();
    sim.elapsed() - start
}

/// How many calls succeed, are refused, and are late.
async fn offer(sim: &Sim, function: &Function, gap: Duration, timeout: Duration) -> [u32; 3] {
    let mut calls = Vec::new();
    for _ in 0..3000 {
        calls.push(begin(send(function, &[1]).timeout(timeout)));
        sim.sleep(gap).await;
    }
    let outcomes = join_all(calls).await;
    let codes = || outcomes.iter().map(|outcome| outcome.as_ref().err().map(|it| it.code()));
    [None, Some(Code::ResourceExhausted), Some(Code::DeadlineExceeded)]
        .map(|wanted| codes().filter(|code| *code == wanted).count() as u32)
}

#[test]
fn at_three_times_capacity_the_excess_is_refused_and_the_rest_is_on_time() {
    // Deadlines that are shorter than the work in flight, and longer.
    for (calls_in_timeout, batch) in [(10, 1), (30, 1), (150, 1), (10, 4)] {
        Simulation::new().unrecorded().run(async |sim, runtime| {
            let function = match batch {
                1 => unary(&runtime, look_up).await.unwrap(),
                _ => batched(&runtime, Batching::up_to(batch as usize)).await,
            };
            let time = slow_down(&sim, &function).await;
            let timeout = time * calls_in_timeout;
            let [good, refused, late] = offer(&sim, &function, time / batch / 3, timeout).await;
            let about = format!("{calls_in_timeout}, {batch}: {good}, {refused}, {late}");
            assert!(good >= 920 && late <= 150 && good + refused + late == 3000, "{about}");

            sim.sleep(timeout).await;
            let calm = offer(&sim, &function, time * 11 / 10, timeout).await;
            assert_eq!(calm, [3000, 0, 0], "{about}");
        });
    }
}

#[test]
fn one_models_backlog_does_not_keep_another_out() {
    for places in [1, 8] {
        let builder = Runtime::builder().max_in_flight(places).max_queued(500);
        Simulation::new().runtime(builder).unrecorded().run(async |sim, runtime| {
            let greedy = unary(&runtime, look_up).await.unwrap();
            let modest = unary(&runtime, look_up).await.unwrap();
            let time = slow_down(&sim, &greedy).await;
            let _backlog = Vec::from_iter((0..600).map(|_| begin(send(&greedy, &[1]))));
            assert_fails(send(&greedy, &[1]).await, Code::ResourceExhausted, &["max_queued"]);
            for _ in 0..20 {
                let call = send(&modest, &[2]).timeout(time * (places as u32 + 2));
                assert_eq!(values(if places > 1 { call.no_wait() } else { call }.await), [20]);
            }
        });
    }
}

#[test]
fn a_service_is_ready_while_a_call_would_not_queue() {
    // Two places, or else two batches on their way and a full one that waits.
    for (is_batched, room) in [(false, 2), (true, 1 + 4 + 4)] {
        Simulation::new().runtime(Runtime::builder().max_in_flight(2)).run(async |sim, runtime| {
            let mut service = match is_batched {
                true => batched(&runtime, Batching::up_to(4)).await.service(),
                false => unary(&runtime, look_up).await.unwrap().service(),
            };
            let (hold, mut calls) = (sim.hold(Point::Start, "CPU:0"), Vec::new());
            while let Poll::Ready(ready) =
                service.poll_ready(&mut Context::from_waker(Waker::noop()))
            {
                ready.unwrap();
                calls
                    .push(service.call(vec![("x".into(), Tensor::from(vec![calls.len() as i64]))]));
                sim.sleep(MS / 100).await;
            }
            assert_eq!(calls.len(), room);

            let mut other = service.clone();
            let ready = sim.spawn(poll_fn(move |context| other.poll_ready(context)));
            sim.sleep(MS).await;
            hold.release();
            ready.await.unwrap();
            (0..).zip(join_all(calls).await).for_each(|(x, it)| assert_eq!(values(it), [10 * x]));
            assert_fails(service.call(Vec::new()).await, Code::InvalidArgument, &["no value"]);
            runtime.shutdown().await;
            assert_fails(poll_fn(|it| service.poll_ready(it)).await, Code::Unavailable, &[]);
        });
    }
}

#[test]
fn a_service_is_not_ready_while_no_device_can_run_its_function() {
    Simulation::new().device("GPU:0").run(async |sim, runtime| {
        let function = unary(&runtime, look_up).device("/device:GPU").soft_placement(false);
        let mut service = function.await.unwrap().service();
        let mut is_ready = async || {
            let ready = poll_fn(|context| service.poll_ready(context));
            tokio::time::timeout(1000 * MS, ready).await.is_ok_and(|ready| ready.is_ok())
        };
        assert!(is_ready().await);
        sim.remove("GPU:0").await.unwrap();
        assert!(!is_ready().await);

        let mut waiting = service.clone();
        let ready = sim.spawn(poll_fn(move |context| waiting.poll_ready(context)));
        sim.sleep(MS).await;
        sim.add("GPU:1").await.unwrap();
        ready.await.unwrap();
        let call = service.call(vec![("x".into(), Tensor::from(vec![1i64]))]);
        assert_eq!(values(call.await), [10]);

        sim.remove("GPU:1").await.unwrap();
        let ready = sim.spawn(poll_fn(move |context| service.poll_ready(context)));
        sim.sleep(MS).await;
        runtime.shutdown().await;
        assert_fails(ready.await, Code::Unavailable, &[]);
    });
}

#[test]
fn a_service_without_a_device_is_ready_after_a_swap_to_a_version_with_one() {
    Simulation::new().device("GPU:0").run(async |sim, runtime| {
        let load = |device| {
            runtime.load(in_project("examples/digits/model")).device(device).soft_placement(false)
        };
        let live = LiveModel::new(load("GPU:0").await.unwrap());
        let mut service = live.default_signature().unwrap().service();
        sim.remove("GPU:0").await.unwrap();
        let ready = sim.spawn(poll_fn(move |context| service.poll_ready(context)));
        sim.sleep(MS).await;
        live.swap(load("CPU:0").await.unwrap()).await.unwrap();
        ready.await.unwrap();
    });
}
