//! Variables through crashes.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use futures::future::join_all;
use tensorcast::backend::OpDef;
use tensorcast::builder::{FunctionBuilder, Value};
use tensorcast::testkit::{Kind, Point, Sim, Simulation};
use tensorcast::{Code, Error, Runtime, RuntimeBuilder, Tensor};

use super::MS;
use crate::functions::{apply, call, counter, define, endless, negate, unary};
use crate::support::{assert_fails, scalar};

fn npus(builder: RuntimeBuilder) -> Simulation {
    Simulation::new().runtime(builder).device("NPU:0").device("NPU:1")
}

fn simulate(test: impl AsyncFn(Sim, Runtime) + Sync) {
    npus(Runtime::builder()).run_seeds(0..5, test);
}

/// Adds `x` to the row `x % 4` of the variable `rows`.
fn scatter(f: &mut FunctionBuilder, x: Value<i64>) -> Value<i64> {
    let (rows, four) = (f.variable::<i64>("rows", vec![0i64; 4].into()), f.scalar(4i64));
    let row = f.op("FloorMod", (x, four)).output::<i64>();
    f.op("ResourceScatterAdd", (rows, row, x)).in_order().finish();
    x
}

#[test]
fn a_write_in_flight_takes_effect_once_wherever_the_crash_falls() {
    for (point, device) in [Point::Start, Point::Transfer, Point::Finish]
        .map(|it| [(it, "NPU:0"), (it, "NPU:1")])
        .concat()
    {
        simulate(async |sim, runtime| {
            let both = unary(&runtime, |f, x| {
                let first = f.on("NPU:0", |f| counter(f, x));
                let second = f.on("NPU:1", |f| {
                    let sum = f.variable("sum", Tensor::scalar(0i64));
                    f.assign_add(sum, first);
                    f.read(sum)
                });
                f.on("NPU:0", |f| f.add(first, second))
            });
            let both = both.await.unwrap();
            assert_eq!((apply(&both, 1).await.unwrap(), apply(&both, 1).await.unwrap()), (2, 5));
            let (hold, running) = (sim.hold(point, device), sim.spawn(call(&both, 1)));
            hold.reached().await;
            sim.crash(device);
            hold.release();
            assert_eq!(scalar(&running.await.unwrap()[0]), 3 + 6);
            assert_eq!(apply(&both, 1).await.unwrap(), 4 + 10);
            sim.flow().assert_order([Kind::Recovering, Kind::Replayed, Kind::Recovered]);
        });
    }
}

#[test]
fn a_second_crash_during_the_recovery_loses_nothing() {
    simulate(async |sim, runtime| {
        let count = unary(&runtime, counter).await.unwrap();
        join_all((1..=4).map(|x| apply(&count, x))).await;
        let hold = sim.hold(Point::Finish, "/device:NPU");
        sim.crash("NPU:0");
        hold.reached().await;
        sim.crash("/device:NPU");
        hold.release();
        assert_eq!(apply(&count, 5).await.unwrap(), 15);
        assert!(sim.flow().count(Kind::Replayed) > 4);
    });
}

#[test]
fn a_frozen_device_that_wakes_up_is_not_listened_to() {
    simulate(async |sim, runtime| {
        let count = unary(&runtime, counter).await.unwrap();
        apply(&count, 1).await.unwrap();
        sim.freeze("NPU:0");
        assert_eq!(apply(&count, 10).await.unwrap(), 11);
        sim.heal("NPU:0");
        sim.sleep(100 * MS).await;
        assert_eq!(apply(&count, 100).await.unwrap(), 111);
    });
}

#[test]
fn a_write_that_its_caller_gives_up_is_finished_or_undone_whole() {
    simulate(async |sim, runtime| {
        let spin = unary(&runtime, |f, x| {
            let total = counter(f, x);
            endless(f, total, &["NPU:0"])
        });
        let spin = spin.await.unwrap();
        let hold = sim.hold(Point::Finish, "NPU:0");
        assert_fails(call(&spin, 5).timeout(MS).await, Code::DeadlineExceeded, &[]);
        hold.release();
        assert_eq!(apply(&spin, 1).await.unwrap(), 6);
        sim.flow().assert_count(Kind::Recovering, 0);

        sim.slow_down("NPU:0", 1e4);
        assert_fails(call(&spin, -100).timeout(50 * MS).await, Code::DeadlineExceeded, &[]);
        assert_eq!(apply(&spin, 1).await.unwrap(), 7);
        sim.flow().assert_count(Kind::Recovered.succeeding(), 1);
    });
}

#[test]
fn the_writes_of_a_failed_call_stay_once_a_later_call_has_seen_them() {
    simulate(async |sim, runtime| {
        let count = unary(&runtime, |f, x| {
            let total = counter(f, x);
            negate(f, "n", total)
        });
        let count = count.await.unwrap();
        sim.fail_op("NPU:0", "Neg", Error::new(Code::Aborted, "injected"));
        assert_fails(apply(&count, 5).await, Code::Aborted, &[]);
        sim.heal("NPU:0");
        assert_eq!(apply(&count, 1).await.unwrap(), -6);
        sim.crash("NPU:0");
        assert_eq!(apply(&count, 1).await.unwrap(), -7);
    });
}

#[test]
fn a_call_that_crashes_its_device_is_given_up_and_so_is_a_replay_that_does() {
    let (is_poisoned, crashes) = (Arc::new(AtomicBool::new(false)), Arc::new(AtomicUsize::new(0)));
    let (poisoned, counted) = (is_poisoned.clone(), crashes.clone());
    let kernel = move |inputs: &[Tensor]| match poisoned.load(SeqCst) || scalar(&inputs[0]) > 100 {
        true => Err(Error::fatal(format!("poison {}", counted.fetch_add(1, SeqCst)))),
        false => Ok(inputs.to_vec()),
    };
    let supervision = tensorcast::Supervision::new().restart_budget(100, 60_000 * MS);
    let builder = Runtime::builder()
        .supervision(supervision)
        .op(OpDef::new("Taste"))
        .kernel("NPU", "Taste", kernel);
    npus(builder).run(async |sim, runtime| {
        let library = runtime.new_library();
        let count = define(&library, "count", |f, x| {
            let total = counter(f, x);
            f.op("Taste", total).output()
        });
        let count = count.device("/device:NPU").soft_placement(false).await.unwrap();
        apply(&count, 1).await.unwrap();
        assert_fails(
            apply(&count, 1000).await,
            Code::Unavailable,
            &["no retry is left", "poison 3"],
        );
        assert_eq!(apply(&count, 1).await.unwrap(), 2);

        is_poisoned.store(true, SeqCst);
        sim.crash("/device:NPU");
        for _ in 0..2 {
            assert_fails(
                apply(&count, 1).await,
                Code::DataLoss,
                &["\"count\"", "3 times as it was replayed", "poison"],
            );
        }
        assert_eq!(crashes.load(SeqCst), 4 + 3);
        is_poisoned.store(false, SeqCst);
        library.variables().set("count", Tensor::scalar(40i64)).await.unwrap();
        assert_eq!(apply(&count, 1).await.unwrap(), 41);
        sim.crash("/device:NPU");
        assert_eq!(apply(&count, 1).await.unwrap(), 42);
    });
}

#[test]
fn only_what_a_stateful_kernel_wrote_is_lost_and_the_error_says_why() {
    let echo = |inputs: &[Tensor]| Ok(inputs.to_vec());
    npus(Runtime::builder().op(OpDef::new("Tell").stateful()).kernel("NPU", "Tell", echo)).run(
        async |sim, runtime| {
            let library = runtime.new_library();
            let logged = define(&library, "logged", |f, x| {
                let x = f.op("Tell", x).name("log").output();
                counter(f, x)
            });
            let (logged, plain) =
                (logged.await.unwrap(), define(&library, "plain", scatter).await.unwrap());
            for function in [&plain, &logged, &plain] {
                apply(function, 5).await.unwrap();
            }
            sim.crash("NPU:0");
            assert_fails(
                apply(&logged, 1).await,
                Code::DataLoss,
                &["\"count\"", "\"logged\"", "stateful node \"log\""],
            );
            assert_fails(logged.ready().await, Code::DataLoss, &[]);
            assert_eq!(library.variables().get("rows").await.unwrap(), vec![0i64, 10, 0, 0].into());
        },
    );
}

#[test]
fn state_can_be_read_when_no_device_is_left_and_is_used_when_one_joins() {
    simulate(async |sim, runtime| {
        let library = runtime.new_library();
        let count = define(&library, "count", counter)
            .device("/device:NPU")
            .soft_placement(false)
            .await
            .unwrap();
        apply(&count, 2).await.unwrap();
        library.variables().set("count", Tensor::scalar(30i64)).await.unwrap();
        apply(&count, 4).await.unwrap();
        sim.unplug("/device:NPU");
        assert_fails(apply(&count, 1).await, Code::Unavailable, &["NPU"]);
        assert!(!count.is_ready());
        assert_eq!(scalar(&library.variables().get("count").await.unwrap()), 34);
        sim.add("NPU:2").await.unwrap();
        assert_eq!(apply(&count, 1).await.unwrap(), 35);
    });
}

#[test]
fn the_journal_stays_within_its_limit_and_sparse_writes_need_no_snapshot() {
    const LIMIT: u64 = 16 << 10;
    for is_sparse in [false, true] {
        npus(Runtime::builder().journal_limit(LIMIT)).run(async |sim, runtime| {
            let library = runtime.new_library();
            let function =
                define(&library, "f", if is_sparse { scatter } else { counter }).await.unwrap();
            for x in 0..400 {
                apply(&function, x).await.unwrap();
                assert!(library.variables().recovery().await.unwrap().journal_bytes <= LIMIT);
            }
            let flow = sim.flow();
            assert_eq!(
                (flow.count(Kind::Compacted) > 5, flow.count(Kind::Snapshot) > 5),
                (is_sparse, !is_sparse)
            );
            sim.crash("NPU:0");
            let (name, expected) = match is_sparse {
                true => (
                    "rows",
                    Vec::from_iter((0..4).map(|row| (row..400).step_by(4).sum::<i64>())).into(),
                ),
                false => ("count", Tensor::scalar((0..400).sum::<i64>())),
            };
            assert_eq!(library.variables().get(name).await.unwrap(), expected);
        });
    }
}

#[test]
fn writers_take_turns_only_if_their_order_matters() {
    simulate(async |sim, runtime| {
        let library = runtime.new_library();
        let (count, blind) = (
            define(&library, "count", counter).await.unwrap(),
            define(&library, "blind", scatter).await.unwrap(),
        );
        let hold = sim.hold(Point::Finish, "NPU:0");
        let calls = [&count, &count, &blind, &blind].map(|function| sim.spawn(call(function, 1)));
        sim.sleep(10 * MS).await;
        assert_eq!(hold.count(), 3);
        hold.release();
        assert!(join_all(calls).await.iter().all(Result::is_ok));
    });
}

#[test]
fn a_write_that_cannot_be_protected_within_the_budget_is_refused() {
    npus(Runtime::builder().memory_budget(1 << 20)).run(async |_, runtime| {
        let total = unary(&runtime, |f, x| {
            let axis = f.scalar(0i32);
            let sum = f.op("Sum", (x, axis)).output();
            counter(f, sum)
        });
        let total = total.await.unwrap();
        let add = async |len| {
            Ok(scalar(&total.call_positional([Tensor::from(vec![1i64; len])]).await?[0]))
        };
        for calls in 1..=20 {
            assert_eq!(add(50_000).await.unwrap(), calls * 50_000);
        }
        assert_fails(add(200_000).await, Code::ResourceExhausted, &["journaled", "budget"]);
        assert_eq!(add(1).await.unwrap(), 1_000_001);
    });
}
