//! A save, a restore and a reset each happen between calls.

use std::time::Duration;

use futures::future::join_all;
use tensorcast::builder::{FunctionBuilder, Value};
use tensorcast::testkit::{Point, Sim, Simulation};
use tensorcast::{Code, Function, Library, Runtime, RuntimeBuilder, Tensor, Variables};

use super::MS;
use crate::functions::*;
use crate::support::*;

/// Adds `x` to `a` on one device, and then to `b` on another.
fn step(f: &mut FunctionBuilder, x: Value<i64>) -> Value<i64> {
    [("NPU:0", "a"), ("NPU:1", "b")].into_iter().fold(x, |x, (device, name)| {
        f.on(device, |f| {
            let variable = f.variable(name, Tensor::scalar(0i64));
            f.assign_add(variable, x);
            // `x` again, but only once the variable has been written.
            let total = f.read(variable);
            let zero = f.sub(total, total);
            f.add(x, zero)
        })
    })
}

/// `b - a`, read one after the other.
fn difference(f: &mut FunctionBuilder, x: Value<i64>) -> Value<i64> {
    let [a, b] = ["a", "b"].map(|name| f.existing_variable(name));
    let a = f.on("NPU:0", |f| {
        let a = f.read(a);
        f.add(a, x)
    });
    f.on("NPU:1", |f| {
        let zero = f.sub(a, a);
        let is_now = f.equal(zero, zero);
        f.cond(
            is_now,
            |f| {
                let b = f.read(b);
                f.sub(b, a)
            },
            |_| zero,
        )
    })
}

fn with_step(test: impl AsyncFn(Sim, Runtime, Library, Function) + Sync) {
    with_step_in(Runtime::builder(), test);
}

fn with_step_in(
    builder: RuntimeBuilder,
    test: impl AsyncFn(Sim, Runtime, Library, Function) + Sync,
) {
    let simulation = Simulation::new().runtime(builder).device("NPU:0").device("NPU:1");
    simulation.run_seeds(0..10, async |sim, runtime| {
        let library = runtime.new_library();
        let step = define(&library, "step", step).await.unwrap();
        test(sim, runtime, library, step).await;
    });
}

async fn values(variables: &Variables) -> [i64; 2] {
    [variables.get("a").await, variables.get("b").await].map(|it| scalar(&it.unwrap()))
}

#[test]
fn a_save_holds_all_of_a_call_or_none_of_it() {
    // The longer pause outlasts the time for which a save holds new calls back.
    for pause in [MS, 2000 * MS] {
        with_step(async |sim, _runtime, library, step| {
            let (folder, variables) = (tempfile::tempdir().unwrap(), library.variables());
            let (prefix, hold) = (folder.path().join("c"), sim.hold(Point::Transfer, "NPU:1"));
            let first = sim.spawn(call(&step, 1));
            hold.reached().await;
            assert_eq!(values(&variables).await, [1, 0]);
            let (saver, path) = (variables.clone(), prefix.clone());
            let saved = sim.spawn(async move { saver.save(path).await });
            sim.sleep(pause).await;
            let later = Vec::from_iter((0..20).map(|_| sim.spawn(call(&step, 1))));
            hold.release();
            saved.await.unwrap();
            assert!(join_all(later.into_iter().chain([first])).await.iter().all(Result::is_ok));
            assert_eq!(values(&variables).await, [21, 21]);
            variables.restore(prefix).await.unwrap();
            let [a, b] = values(&variables).await;
            assert!(a == b && a >= 1, "{a} and {b}");
        });
    }
}

#[test]
fn a_call_sees_all_of_a_restore_or_a_reset_or_none_of_it() {
    for is_reset in [false, true] {
        with_step(async |sim, _runtime, library, step| {
            let (folder, variables) = (tempfile::tempdir().unwrap(), library.variables());
            let prefix = folder.path().join("c");
            let difference = define(&library, "difference", difference).await.unwrap();
            variables.save(&prefix).await.unwrap();
            apply(&step, 5).await.unwrap();

            let hold = sim.hold(Point::Transfer, "NPU:1");
            let reading = sim.spawn(call(&difference, 0));
            hold.reached().await;
            let setter = variables.clone();
            let set = sim.spawn(async move {
                if is_reset { setter.reset().await } else { setter.restore(prefix).await }
            });
            sim.sleep(MS).await;
            hold.release();
            assert_eq!(scalar(&reading.await.unwrap()[0]), 0);
            set.await.unwrap();
            assert_eq!(values(&variables).await, [0, 0]);
        });
    }
}

#[test]
fn a_save_that_waits_for_a_stuck_call_lets_others_go_on() {
    with_step(async |sim, _runtime, library, step| {
        let (folder, variables) = (tempfile::tempdir().unwrap(), library.variables());
        let other = define(&library, "other", counter).device("NPU:0").await.unwrap();
        let hold = sim.hold(Point::Transfer, "NPU:1");
        let stuck = sim.spawn(call(&step, 1));
        hold.reached().await;
        let saved = sim.spawn(async move { variables.save(folder.path().join("c")).await });
        sim.sleep(MS).await;
        for count in 1..4 {
            let counted = call(&other, 1).timeout(Duration::from_millis(200)).await.unwrap();
            assert_eq!(scalar(&counted[0]), count);
        }
        hold.release();
        stuck.await.unwrap();
        saved.await.unwrap();
    });
}

#[test]
fn a_save_that_is_given_up_holds_no_call_back() {
    with_step(async |sim, _runtime, library, step| {
        let (folder, variables) = (tempfile::tempdir().unwrap(), library.variables());
        let other = define(&library, "other", counter).device("NPU:0").await.unwrap();
        let hold = sim.hold(Point::Transfer, "NPU:1");
        let _stuck = sim.spawn(call(&step, 1));
        hold.reached().await;
        tokio::time::timeout(MS, variables.save(folder.path().join("c"))).await.unwrap_err();
        call(&other, 1).timeout(MS).await.unwrap();
    });
}

#[test]
fn a_call_that_is_late_while_a_save_holds_it_back_gives_up_its_place() {
    let builder = Runtime::builder().max_in_flight(2).max_queued(0);
    with_step_in(builder, async |sim, _runtime, library, step| {
        let (folder, variables) = (tempfile::tempdir().unwrap(), library.variables());
        let hold = sim.hold(Point::Transfer, "NPU:1");
        let stuck = sim.spawn(call(&step, 1));
        hold.reached().await;
        let saved = sim.spawn(async move { variables.save(folder.path().join("c")).await });
        sim.sleep(MS).await;
        for _ in 0..3 {
            let late = call(&step, 1).timeout(MS).await;
            assert_eq!(late.unwrap_err().code(), Code::DeadlineExceeded);
        }
        hold.release();
        stuck.await.unwrap();
        saved.await.unwrap();
    });
}
