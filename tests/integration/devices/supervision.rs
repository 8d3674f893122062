//! Crashes, restarts and giving up.

use std::sync::mpsc;
use std::time::Duration;

use futures::{FutureExt, StreamExt};
use tensorcast::device::{DeviceManager, DeviceState};
use tensorcast::{Code, DeviceChange, Error, Model, Result, Tensor};

use super::fake::{Fake, Latch, Point, changes, eager};
use crate::support::*;

async fn sum_below(model: &Model, turns: i64) -> Result<i64> {
    Ok(scalar(&spin(&model.signature("spin")?, turns).await?["sum"]))
}

#[tokio::test]
async fn a_panic_amid_a_hundred_runs_resolves_each_once_and_the_device_comes_back() {
    let (npu, latch) = (Fake::new("NPU"), Latch::new());
    let (runtime, model, mut events) = npu.serve(eager()).await;
    let (before, function) =
        (runtime.devices().lookup("NPU:0").unwrap(), model.signature("spin").unwrap());
    let held = latch.clone();
    npu.once_at(Point::Start, 50, move || {
        held.hold();
        panic!("the firmware fell over")
    });

    // When it panics, some runs are done, some are on compute threads, and the rest are queued.
    let (sender, receiver) = mpsc::channel();
    for run in 0..100 {
        let sender = sender.clone();
        spin(&function, if run < 50 && run % 10 == 5 { -1 } else { 4 })
            .on_done(move |result| sender.send((run, result)).unwrap());
    }
    drop(sender);
    latch.reached().await;
    assert_eq!(before.status().in_flight, 55);
    latch.open();
    let mut outcomes: Vec<_> = receiver.into_iter().collect();
    outcomes.sort_by_key(|(run, _)| *run);
    assert!(outcomes.iter().map(|(run, _)| *run).eq(0..100));
    for (run, result) in outcomes {
        // Those that were queued had not started, so they need no retry.
        if run > 50 || (run < 50 && run % 10 != 5) {
            assert_eq!(scalar(&result.unwrap()["sum"]), 6);
        } else {
            assert_fails(
                result,
                Code::Unavailable,
                &["\"spin\"", "NPU:0 crashed", "the firmware fell over"],
            );
        }
    }

    assert_eq!(sum_below(&model, 5).await.unwrap(), 10);
    assert_eq!(changes(&mut events, 2).await, ["Crashed", "Restarted"]);
    let after = runtime.devices().lookup("NPU:0").unwrap();
    assert_ne!(after.info().incarnation(), before.info().incarnation());
    assert_eq!(
        (before.status().state, after.status().state, after.status().restarts),
        (DeviceState::Crashed, DeviceState::Serving, 1)
    );
    assert!(!runtime.devices().contains(before.info().incarnation()));
    until("the crashed incarnation should be freed", || npu.live_backends() == 1).await;
    // This would wait for ever for an endless loop that the crash had not stopped.
    runtime.shutdown().await;
    assert_eq!((before.memory().used(), npu.live_backends()), (0, 0));
}

#[tokio::test]
async fn every_kind_of_fault_ends_the_incarnation() {
    let faults: [fn() -> Result<()>; 2] = [|| Err(Error::fatal("broken")), || panic!("broken")];
    for (point, fault) in [Point::Start, Point::LongTurn, Point::Health]
        .into_iter()
        .flat_map(|point| faults.map(|fault| (point, fault)))
    {
        let npu = Fake::new("NPU");
        let (_runtime, model, mut events) =
            npu.serve(eager().health_checks(Duration::from_millis(1), Duration::MAX)).await;
        npu.once_at(point, 0, fault);
        if point != Point::Health {
            assert_fails(sum_below(&model, -1).await, Code::Unavailable, &["crashed", "broken"]);
        }
        let DeviceChange::Crashed(reason) = events.next().await.unwrap().change else {
            panic!("{point:?}")
        };
        assert!(reason.message().contains("broken"));
        assert_eq!(sum_below(&model, 3000).await.unwrap(), 3000 * 2999 / 2, "{point:?}");
    }
}

#[tokio::test]
async fn an_ordinary_error_or_a_panic_in_compile_does_not() {
    let npu = Fake::new("NPU");
    let (runtime, model, _) = npu.serve(eager()).await;
    npu.once_at(Point::Start, 0, || Err(Error::new(Code::Aborted, "busy")));
    assert_fails(sum_below(&model, 1).await, Code::Aborted, &["NPU:0", "busy"]);
    npu.at(Point::Compile, || panic!("odd graph"));
    assert_fails(
        runtime.load(fixture("models/frozen.pb")).device("NPU:0").await,
        Code::Internal,
        &["odd graph"],
    );
    assert_eq!(sum_below(&model, 3).await.unwrap(), 3);
    assert_eq!(runtime.devices().lookup("NPU:0").unwrap().status().restarts, 0);
}

#[tokio::test]
async fn a_frozen_device_is_replaced_and_its_queued_runs_are_not_lost() {
    let (npu, latch) = (Fake::new("NPU"), Latch::new());
    let (runtime, model, _) = npu
        .serve(eager().health_checks(Duration::from_millis(1), Duration::from_millis(500)))
        .await;
    let on_cpu = runtime.load(fixture("models/toolbox")).device("CPU:0").await.unwrap();
    npu.once_at(Point::Start, 0, latch.hook());
    let (stuck, queued, elsewhere) =
        tokio::join!(sum_below(&model, 3), sum_below(&model, 3), sum_below(&on_cpu, 3));
    assert_fails(stuck, Code::Unavailable, &["has not responded"]);
    assert_eq!(queued.unwrap(), 3);
    assert_eq!((elsewhere.unwrap(), sum_below(&model, 4).await.unwrap()), (3, 6));
    runtime.shutdown().await;
    latch.open();
}

#[tokio::test]
async fn a_device_that_always_panics_is_given_up_within_its_budget() {
    let npu = Fake::new("NPU");
    let (runtime, model, mut events) = npu.serve(eager().restart_budget(3, Duration::MAX)).await;
    let function = runtime
        .load(fixture("models/frozen.pb"))
        .device("NPU:0")
        .soft_placement(false)
        .await
        .unwrap()
        .default_signature()
        .unwrap();
    let call = || function.call([("x", Tensor::from_vec([1, 2], vec![0.0f32; 2]).unwrap())]);
    npu.at(Point::Start, || panic!("always"));
    for _ in 0..4 {
        assert_fails(call().await, Code::Unavailable, &["always"]);
    }
    assert_fails(call().await, Code::Unavailable, &["no device that matches \"/device:NPU:0\""]);
    let expected = [["Crashed", "Restarted"].repeat(3), vec!["Crashed", "GivenUp"]].concat();
    assert_eq!(changes(&mut events, 8).await, expected);
    assert_eq!(runtime.devices().count_of_type("NPU"), 0);

    npu.at(Point::Start, || Ok(()));
    runtime.devices().add("NPU:0").await.unwrap();
    assert_eq!(sum_below(&model, 4).await.unwrap(), 6);
}

#[tokio::test]
async fn a_factory_that_fails_uses_up_the_budget_too() {
    let npu = Fake::new("NPU");
    let (_runtime, model, mut events) = npu.serve(eager().restart_budget(2, Duration::MAX)).await;
    let fake = npu.clone();
    npu.at(Point::Start, move || {
        fake.at(Point::Create, || panic!("unplugged"));
        Err(Error::fatal("lost"))
    });
    assert_fails(sum_below(&model, 1).await, Code::Unavailable, &["lost"]);
    assert_eq!(changes(&mut events, 4).await, ["Crashed", "Crashed", "Crashed", "GivenUp"]);
}

#[tokio::test]
async fn a_call_waits_for_a_restart_only_until_its_deadline() {
    let npu = Fake::new("NPU");
    let (runtime, model, mut events) =
        npu.serve(eager().backoff(Duration::MAX, Duration::MAX)).await;
    npu.at(Point::Start, || Err(Error::fatal("lost")));
    assert_fails(sum_below(&model, 1).await, Code::Unavailable, &["lost"]);
    let function = model.signature("spin").unwrap();
    assert_fails(
        spin(&function, 1).timeout(Duration::from_millis(5)).await,
        Code::DeadlineExceeded,
        &[],
    );
    assert_fails(runtime.devices().add("NPU:0").await, Code::InvalidArgument, &["already"]);

    // Removing it calls the restart off, and answers whoever waits.
    let (waiting, removed) = tokio::join!(spin(&function, 1), runtime.devices().remove("NPU:0"));
    assert_fails(removed.and(waiting), Code::Unavailable, &["no device that matches"]);
    assert_eq!(changes(&mut events, 3).await, ["Crashed", "Draining", "Removed"]);
}

#[tokio::test]
async fn a_crash_reloads_unwritten_variables_and_never_resets_written_ones() {
    let npu = Fake::new("NPU");
    let (_runtime, model, _) = npu.serve(eager()).await;
    let count = || model.signature("count").unwrap().call::<&str>([]);
    let crash = async || {
        sum_below(&model, 1).await.unwrap();
        npu.once_at(Point::Start, 0, || Err(Error::fatal("power cut")));
        sum_below(&model, 1).await.unwrap_err();
    };
    crash().await;
    assert_eq!(scalar(&count().await.unwrap()["count"]), 10);

    model.signature("add").unwrap().call([("amount", Tensor::scalar(1i64))]).await.unwrap();
    for _ in 0..2 {
        crash().await;
        assert_eq!(scalar(&count().await.unwrap()["count"]), 11);
        assert_eq!(sum_below(&model, 4).await.unwrap(), 6);
    }
}

#[tokio::test]
async fn a_load_that_crashes_a_device_is_not_tried_on_the_others() {
    let npu = Fake::new("NPU").boards(2);
    let (runtime, _, mut events) = npu.serve(eager()).await;
    npu.at(Point::Compile, || Err(Error::fatal("poison")));
    let load = runtime.load(fixture("models/frozen.pb")).device("/device:NPU");
    assert_fails(load.await, Code::Unavailable, &["NPU:0 crashed", "poison"]);
    assert_eq!(changes(&mut events, 2).await, ["Crashed", "Restarted"]);
    let restarts: Vec<_> =
        runtime.devices().list().iter().map(|device| device.status().restarts).collect();
    assert_eq!(restarts, [0, 1, 0]);
}

#[tokio::test]
async fn a_deadline_holds_behind_a_blocked_actor() {
    let (npu, latch) = (Fake::new("NPU"), Latch::new());
    let (_runtime, model, _) =
        npu.serve(eager().health_checks(Duration::from_millis(1), Duration::MAX)).await;
    npu.once_at(Point::Health, 0, latch.hook());
    latch.reached().await;
    let call = spin(&model.signature("spin").unwrap(), 1).timeout(Duration::from_millis(5));
    assert_fails(call.await, Code::DeadlineExceeded, &[]);
    latch.open();
}

#[tokio::test]
async fn calls_that_gave_up_on_a_restart_do_not_hold_up_shutdown() {
    let npu = Fake::new("NPU");
    let (runtime, model, _) = npu.serve(eager().backoff(Duration::MAX, Duration::MAX)).await;
    npu.at(Point::Start, || Err(Error::fatal("lost")));
    let function = model.signature("spin").unwrap();
    assert_fails(spin(&function, 1).await, Code::Unavailable, &["lost"]);
    assert!(spin(&function, 1).now_or_never().is_none());
    assert_fails(
        spin(&function, 1).timeout(Duration::from_millis(1)).await,
        Code::DeadlineExceeded,
        &[],
    );
    runtime.shutdown().await;
}

#[tokio::test]
async fn a_stuck_compile_or_destructor_does_not_stop_the_restart() {
    struct Stubborn(Latch);
    impl Drop for Stubborn {
        fn drop(&mut self) {
            self.0.hold();
        }
    }
    for in_destructor in [false, true] {
        let (npu, latch) = (Fake::new("NPU"), Latch::new());
        let (runtime, model, _) =
            npu.serve(eager().health_checks(Duration::MAX, Duration::ZERO)).await;
        let mut stuck_load =
            runtime.load(fixture("models/frozen.pb")).device("NPU:0").into_future();
        if in_destructor {
            let device = runtime.devices().lookup("NPU:0").unwrap();
            device.resources().create("", "stubborn", Stubborn(latch.clone())).unwrap();
        } else {
            npu.once_at(Point::Compile, 0, latch.hook());
            futures::future::select(&mut stuck_load, Box::pin(latch.reached())).await;
        }
        npu.once_at(Point::Start, 0, || Err(Error::fatal("lost")));
        assert_fails(sum_below(&model, 1).await, Code::Unavailable, &["lost"]);
        assert_eq!(sum_below(&model, 4).await.unwrap(), 6);
        drop(stuck_load);
        runtime.shutdown().await;
        latch.open();
    }
}
