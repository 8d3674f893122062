//! Draining, and the events that report it.

use std::time::Duration;

use futures::{FutureExt, StreamExt};
use tensorcast::device::{DeviceManager, DeviceState};
use tensorcast::{Code, Error};

use super::fake::{Fake, Latch, Point, changes, eager};
use crate::support::*;

#[tokio::test]
async fn a_removed_device_finishes_its_runs_while_new_ones_go_to_another() {
    let (npu, latch) = (Fake::new("NPU").boards(2), Latch::new());
    let (runtime, _, mut events) = npu.serve(eager()).await;
    let model = runtime.load(fixture("models/layers")).device("/device:NPU").await.unwrap();
    let (case, function) =
        (arrays(fixture("models/layers.npz")), model.default_signature().unwrap());
    let call = || function.call([("image", case["image"].clone())]);
    let [first, second] = ["NPU:0", "NPU:1"].map(|name| runtime.devices().lookup(name).unwrap());

    npu.once_at(Point::Start, 0, latch.hook());
    let meanwhile = async {
        assert_eq!(changes(&mut events, 1).await, ["Draining"]);
        assert_eq!((first.status().state, first.status().in_flight), (DeviceState::Draining, 1));
        assert_fails(
            runtime.devices().remove("NPU:0").await,
            Code::FailedPrecondition,
            &["already"],
        );
        let outputs = call().await;
        latch.open();
        outputs
    };
    let remove = latch.reached().then(|()| runtime.devices().remove(&first));
    let (early, removed, late) = tokio::join!(call(), remove, meanwhile);
    removed.unwrap();
    for outputs in [early, late] {
        compare(&outputs.unwrap()["scores"], &case["scores"], 1e-6).unwrap();
    }

    assert_eq!(changes(&mut events, 1).await, ["Removed"]);
    assert_fails(first.check(), Code::Unavailable, &["NPU:0 has been removed"]);
    assert_eq!(
        (first.status().state, first.memory().used(), npu.live_backends()),
        (DeviceState::Removed, 0, 1)
    );
    assert!(first.memory().peak() > 0 && second.memory().used() > 0);
}

#[tokio::test]
async fn a_drain_that_outlasts_its_limit_fails_the_whole_batch() {
    let npu = Fake::new("NPU").boards(2);
    let (runtime, model, mut events) =
        npu.serve(eager().drain_timeout(Duration::from_millis(5))).await;
    let function = model.signature("spin").unwrap();
    let mut endless = spin(&function, -1);
    assert!((&mut endless).now_or_never().is_none());
    assert_fails(
        runtime.devices().remove_all(["NPU:1", "NPU:0"]).await,
        Code::DeadlineExceeded,
        &["NPU:0 still has 1 runs"],
    );
    assert_eq!(changes(&mut events, 4).await, ["Draining", "Draining", "Resumed", "Resumed"]);
    assert!(
        runtime.devices().list().iter().all(|device| device.status().state == DeviceState::Serving)
    );
    assert_eq!(scalar(&spin(&function, 4).await.unwrap()["sum"]), 6);
    assert!((&mut endless).now_or_never().is_none());
}

#[tokio::test]
async fn a_crash_during_a_drain_completes_the_removal() {
    let (npu, latch) = (Fake::new("NPU"), Latch::new());
    let (runtime, model, mut events) = npu.serve(eager()).await;
    let held = latch.clone();
    npu.at(Point::LongTurn, move || {
        held.hold();
        Err(Error::fatal("pulled out"))
    });
    let remove = latch.reached().then(|()| runtime.devices().remove("NPU:0"));
    let (run, removed, ()) = tokio::join!(
        spin(&model.signature("spin").unwrap(), -1),
        remove,
        events.next().map(|_| latch.open())
    );
    assert_fails(removed.and(run), Code::Unavailable, &["pulled out"]);
    assert_eq!(runtime.devices().count_of_type("NPU"), 0);
    runtime.shutdown().await;
    assert_eq!(npu.live_backends(), 0);
}

#[tokio::test]
async fn events_carry_epochs_count_what_a_slow_reader_missed_and_end_with_the_runtime() {
    let runtime = runtime().await;
    let (devices, mut events) = (runtime.devices().clone(), runtime.devices().events());
    let added = devices.add_all(["CPU:1", "CPU:2"]).await.unwrap();
    for device in added {
        let event = events.next().await.unwrap();
        assert_eq!(
            (event.device, event.epoch, event.missed),
            (device, devices.snapshot().epoch(), 0)
        );
    }
    devices.add_all(&(3..1033).map(|id| format!("CPU:{id}")).collect::<Vec<_>>()).await.unwrap();
    assert_eq!(events.next().await.unwrap().missed, 6);
    runtime.shutdown().await;
    assert_eq!(events.count().await, 1024);
    assert_fails(devices.add("CPU:1").await, Code::Unavailable, &["shut down"]);
    assert_fails(devices.remove("CPU:1").await, Code::Unavailable, &["shut down"]);
    assert_eq!((devices.count(), devices.events().count().await), (0, 0));
}
