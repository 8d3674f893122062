//! What calls see when devices join, leave and crash: the promises of `docs/promises.md`.

use std::collections::BTreeSet;

use futures::StreamExt;
use tensorcast::device::{DeviceManager, DeviceState};
use tensorcast::{Code, DeviceSpec, Error};

use super::*;
use crate::devices::fake::{Fake, Point};
use crate::support::*;

/// Calls, several at a time, until they have run on this many devices.
async fn spread_over(function: &Function, count: usize) -> BTreeSet<String> {
    let mut seen = BTreeSet::new();
    while seen.len() < count {
        for outputs in futures::future::join_all((0..16).map(|x| call(function, x))).await {
            seen.extend(devices_of(outputs.unwrap().placement()));
        }
    }
    seen
}

#[tokio::test]
async fn a_device_that_joins_takes_calls_from_one_that_is_busy() {
    let held = Hold::new();
    let runtime = held.start(cpus(1)).await;
    let function = unary(&runtime, hold).await.unwrap();
    let busy = begin(call(&function, -1));
    held.latch.reached().await;
    runtime.devices().add("CPU:1").await.unwrap();
    while devices_of(call(&function, 1).await.unwrap().placement()) != ["CPU:1"] {}
    for _ in 0..20 {
        assert_eq!(devices_of(call(&function, 1).await.unwrap().placement()), ["CPU:1"]);
    }
    held.latch.open();
    busy.await.unwrap();
}

#[tokio::test]
async fn pure_calls_spread_over_the_preferred_type_and_others_stay_with_their_state() {
    let runtime = cpus(3).start().await.unwrap();
    let library = runtime.new_library();
    let pure = define(&library, "pure", |f, x| negate(f, "n", x)).await.unwrap();
    let writer = define(&library, "writer", counter).await.unwrap();
    let reader = define(&library, "reader", |f, _| {
        let count = f.existing_variable("count");
        f.read(count)
    });
    let reader = reader.await.unwrap();
    spread_over(&pure, 3).await;
    runtime.devices().register(Fake::new("NPU")).unwrap();
    runtime.devices().add_all(["NPU:0", "NPU:1"]).await.unwrap();
    pure.placement().await.unwrap();
    assert!(spread_over(&pure, 2).await.into_iter().eq(["NPU:0", "NPU:1"]));
    for function in [&writer, &reader].repeat(5) {
        assert!(spread_over(function, 1).await.into_iter().eq(["CPU:0"]));
    }
}

#[tokio::test]
async fn a_soft_placement_is_redone_when_its_device_comes_and_goes() {
    let runtime = cpus(1).start().await.unwrap();
    let function = unary(&runtime, |f, x| f.on("CPU:1", |f| negate(f, "n", x))).await.unwrap();
    let device = async || devices_of(call(&function, 1).await.unwrap().placement());
    for _ in 0..3 {
        assert_eq!(device().await, ["CPU:0"]);
        runtime.devices().add("CPU:1").await.unwrap();
        while device().await != ["CPU:1"] {}
        runtime.devices().remove("CPU:1").await.unwrap();
    }
}

#[tokio::test]
async fn a_device_that_cannot_take_the_function_does_not_disturb_it() {
    let (npu, runtime) = (Fake::new("NPU"), cpus(1).start().await.unwrap());
    let function = unary(&runtime, |f, x| negate(f, "n", x)).await.unwrap();
    npu.at(Point::Compile, || Err(Error::new(Code::ResourceExhausted, "no room")));
    runtime.devices().register(npu).and(runtime.devices().add("NPU:0").await).unwrap();
    assert_eq!(devices_of(&function.placement().await.unwrap()), ["CPU:0"]);
    assert_eq!(apply(&function, 1).await.unwrap(), -1);
}

#[tokio::test]
async fn variables_move_off_a_device_that_is_removed() {
    let runtime = cpus(2).start().await.unwrap();
    let model = runtime.load(fixture("models/toolbox")).device("CPU:1").await.unwrap();
    let add = async || {
        scalar(
            &model.signature("add").unwrap().call_positional([Tensor::scalar(1i64)]).await.unwrap()
                ["after"],
        )
    };
    let old = runtime.devices().lookup("CPU:1").unwrap();
    assert_eq!(
        (add().await, model.variables().device("count").await.unwrap()),
        (11, Some(old.clone()))
    );
    runtime.devices().remove(&old).await.unwrap();
    assert_eq!((add().await, old.memory().used()), (12, 0));
    assert_eq!(
        runtime.devices().host_cpu().unwrap().resources().names("").unwrap(),
        ["count", "table"]
    );
}

#[tokio::test]
async fn a_removal_fails_if_the_state_may_not_leave() {
    let runtime = cpus(2).start().await.unwrap();
    let devices = runtime.devices();
    let pinned = unary(&runtime, |f, x| f.on("CPU:1", |f| counter(f, x)))
        .soft_placement(false)
        .await
        .unwrap();
    assert_eq!(apply(&pinned, 2).await.unwrap(), 2);
    assert_fails(
        devices.remove("CPU:1").await,
        Code::FailedPrecondition,
        &["nowhere to go", "asks for"],
    );
    assert_eq!(apply(&pinned, 2).await.unwrap(), 4);
}

#[tokio::test]
async fn a_removal_fails_if_the_state_fits_nowhere_else() {
    let runtime = cpus(1).memory_limit(1000).start().await.unwrap();
    let (devices, roomy) = (runtime.devices(), |name| DeviceSpec::new(name).memory_limit(100_000));
    devices.add(roomy("CPU:1")).await.unwrap();
    let large = unary(&runtime, |f, x| {
        let large = f.variable("large", vec![0i64; 1000].into());
        let before = f.read(large);
        let after = f.add(before, x);
        f.assign(large, after);
        after
    });
    let large = large.device("CPU:1").await.unwrap();
    assert_eq!(apply(&large, 3).await.unwrap(), 3);
    assert_fails(
        devices.remove("CPU:1").await,
        Code::FailedPrecondition,
        &["variable \"large\"", "limit is 1000"],
    );
    assert_eq!(
        (devices.lookup("CPU:1").unwrap().status().state, apply(&large, 3).await.unwrap()),
        (DeviceState::Serving, 6)
    );
    devices.add(roomy("CPU:2")).await.unwrap();
    devices.remove("CPU:1").await.unwrap();
    assert_eq!(apply(&large, 3).await.unwrap(), 9);
    assert_fails(devices.remove("CPU:0").await, Code::InvalidArgument, &["host CPU"]);
}

#[tokio::test]
async fn a_run_is_retried_after_a_crash_unless_it_may_have_written_without_recovery() {
    for (writes, recovers) in [(false, false), (true, false), (true, true)] {
        let held = Hold::new();
        let runtime = held.start(cpus(3).recovery(recovers)).await;
        let function = unary(&runtime, |f, x| {
            let x = f.on("CPU:1", |f| hold(f, x));
            f.on("CPU:2", |f| if writes { counter(f, x) } else { f.add(x, x) })
        });
        let running = begin(call(&function.await.unwrap(), -4));
        held.latch.reached().await;
        runtime.devices().crash("CPU:1", "a drill").unwrap();
        held.latch.open();
        if writes && !recovers {
            assert_fails(
                running.await,
                Code::Unavailable,
                &["CPU:1 crashed", "a drill", "may have written", "not retried"],
            );
        } else {
            assert_eq!(scalar(&running.await.unwrap()[0]), if writes { -4 } else { -8 });
        }
        assert_eq!(held.runs(), 2 - usize::from(writes && !recovers));
    }
}

#[tokio::test]
async fn a_call_that_causes_crashes_is_retried_only_so_often() {
    let runs = Arc::new(AtomicUsize::new(0));
    let counted = runs.clone();
    let poison =
        move |_: &[Tensor]| Err(Error::fatal(format!("poison {}", counted.fetch_add(1, SeqCst))));
    let runtime =
        cpus(8).supervision(eager().retries(2)).kernel("CPU", "Neg", poison).start().await.unwrap();
    let function = unary(&runtime, |f, x| negate(f, "n", x)).await.unwrap();
    assert_fails(
        apply(&function, 1).await,
        Code::Unavailable,
        &["no retry is left", "crashed", "poison 2"],
    );
    assert_eq!(runs.load(SeqCst), 3);
}

#[tokio::test]
async fn without_recovery_written_state_that_a_crash_took_is_lost_until_it_is_set_or_reset() {
    let runtime = cpus(3).recovery(false).start().await.unwrap();
    let (library, mut events) = (runtime.new_library(), runtime.devices().events());
    let count = define(&library, "count", counter).device("CPU:1").await.unwrap();
    let other = define(&library, "other", |f, x| {
        let other = f.variable("other", Tensor::scalar(50i64));
        f.assign_add(other, x);
        f.read(other)
    });
    let (other, variables) = (other.device("CPU:2").await.unwrap(), library.variables());
    let mut crash = async || {
        runtime.devices().crash("CPU:1", "a drill").unwrap();
        events.by_ref().take(2).count().await
    };
    crash().await;
    assert_eq!((apply(&count, 1).await.unwrap(), apply(&other, 1).await.unwrap()), (1, 51));
    for _ in 0..2 {
        crash().await;
        assert_fails(
            apply(&count, 1).await,
            Code::DataLoss,
            &["\"count\"", "CPU:1 crashed", "recovery off", "set or reset"],
        );
        assert_fails(variables.get("count").await, Code::DataLoss, &["a drill"]);
    }
    assert_eq!(apply(&other, 1).await.unwrap(), 52);
    variables.set("count", Tensor::scalar(7i64)).await.unwrap();
    assert_eq!(apply(&count, 1).await.unwrap(), 8);
    crash().await;
    variables.reset().await.unwrap();
    assert_eq!((apply(&count, 1).await.unwrap(), apply(&other, 1).await.unwrap()), (1, 51));
}

#[tokio::test]
async fn a_variable_that_moved_is_still_known_to_be_written() {
    let runtime = cpus(2).start().await.unwrap();
    let function = unary(&runtime, counter).device("CPU:1").await.unwrap();
    apply(&function, 1).await.unwrap();
    runtime.devices().remove("CPU:1").await.unwrap();
    runtime.devices().crash("CPU:0", "a drill").unwrap();
    assert_eq!(apply(&function, 1).await.unwrap(), 2);
}

#[tokio::test]
async fn with_no_device_for_it_a_call_fails_at_once_until_one_joins() {
    let echo = |inputs: &[Tensor]| Ok(inputs.to_vec());
    let builder =
        cpus(2).factory(Fake::new("NPU")).op(OpDef::new("Hold")).kernel("NPU", "Hold", echo);
    let runtime = builder.start().await.unwrap();
    let pinned = unary(&runtime, |f, x| f.on("CPU:1", |f| negate(f, "n", x))).soft_placement(false);
    for (instance, device, constraint) in [
        (pinned, "CPU:1", "asks for \"/device:CPU:1\""),
        (unary(&runtime, hold), "NPU:0", "has a kernel"),
    ] {
        let function = instance.await.unwrap();
        runtime.devices().remove(device).await.unwrap();
        assert_fails(
            apply(&function, 0).await,
            Code::Unavailable,
            &["cannot place node", constraint],
        );
        runtime.devices().add(device).await.unwrap();
        assert_eq!(apply(&function, 0).await.unwrap(), 0);
    }
}
