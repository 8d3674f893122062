//! Real devices: calibration, splitting a model for memory, and traces.

use tensorcast::builder::FunctionBuilder;
use tensorcast::plan::{Cluster, DeviceProperties};
use tensorcast::{Activity, Code, Function, Trace};

use super::{Float, define, dense, ones};
use crate::devices::fake::Fake;
use crate::functions::{cpus, devices_of};
use crate::support::assert_fails;

/// Eight layers of 256 KiB, which together double their input. No two are the same.
fn tower(f: &mut FunctionBuilder, x: Float) -> Float {
    let gains = [2.0, 0.5, 4.0, 0.25, 8.0, 0.125, 32.0, 0.0625].into_iter().enumerate();
    gains.fold(x, |x, (number, gain)| dense(f, &format!("layer{number}"), x, 256, gain))
}

async fn assert_doubles(function: &Function, rows: usize) {
    let outputs = function.call(ones(rows, 256)).await.unwrap();
    assert_eq!(outputs["y"].as_slice::<f32>().unwrap(), vec![2.0; rows * 256]);
}

#[tokio::test]
async fn a_function_that_fits_on_no_device_is_split_and_follows_the_devices() {
    let limited = |count| cpus(count).memory_limit(900 << 10);
    for builder in [limited(4), limited(2).auto_place(true)] {
        let runtime = builder.start().await.unwrap();
        let function = define(&runtime, tower).sample_inputs(ones(8, 256)).await;
        assert_fails(function, Code::ResourceExhausted, &["limit is 921600 bytes"]);
    }
    let runtime = limited(4).auto_place(true).start().await.unwrap();
    let function = define(&runtime, tower).sample_inputs(ones(8, 256)).await.unwrap();
    assert_doubles(&function, 8).await;
    let before = function.placement().await.unwrap();
    assert_eq!(before.devices().len(), 3);

    // A device that joins is no reason to move, but one that leaves is.
    runtime.devices().add("CPU:4").await.unwrap();
    assert_eq!(function.placement().await.unwrap().devices(), before.devices());
    runtime.devices().remove(&before.devices()[1]).await.unwrap();
    assert_doubles(&function, 8).await;
    assert_eq!(function.placement().await.unwrap().devices().len(), 3);
}

#[tokio::test]
async fn the_samples_values_count_towards_memory() {
    let runtime = cpus(8).memory_limit(1200 << 10).auto_place(true).start().await.unwrap();
    // Four layers fit on a device with one row, and two with values of 224 KiB.
    for (rows, devices) in [(1, 2..=3), (224, 3..=8)] {
        let function = define(&runtime, tower).sample_inputs(ones(rows, 256)).await.unwrap();
        assert!(devices.contains(&function.placement().await.unwrap().devices().len()));
        assert_doubles(&function, rows).await;
    }
}

#[tokio::test]
async fn the_predicted_peak_is_what_a_run_needs() {
    let runtime = cpus(1).memory_limit(1 << 30).start().await.unwrap();
    let function = define(&runtime, |f, x| {
        let early = dense(f, "early", x, 256, 3.0);
        let (late, sum) = (tower(f, early), f.add(early, x));
        f.mul(late, sum)
    });
    let function = function.await.unwrap();
    let cluster = Cluster::new().device("CPU:0", DeviceProperties::new("CPU"));
    let plan = function.plan().inputs(ones(12, 256)).cluster(cluster).await.unwrap();
    let memory = runtime.devices().list()[0].memory().clone();
    assert_eq!(plan.devices[0].weights, memory.used());
    function.call(ones(12, 256)).await.unwrap();
    assert_eq!(plan.devices[0].peak_memory, memory.peak());
}

#[tokio::test]
async fn calibration_describes_each_device_that_is_not_described_already() {
    let given = DeviceProperties::new("NPU").with_flops(1e12);
    let builder = cpus(2).memory_limit(9 << 20).factory(Fake::new("NPU"));
    let builder = builder.factory(Fake::new("XPU").only(&["Size"]));
    let builder = builder.cluster(Cluster::new().device("NPU:0", given));
    let runtime = builder.start().await.unwrap();
    let cluster = runtime.devices().calibrate().await;
    let [npu, xpu, first, second] = Vec::from_iter(cluster.devices().map(|(_, it)| it))[..] else {
        panic!("{cluster:?}")
    };
    assert_eq!((npu.flops, first, first.memory), (Some(1e12), second, Some(9 << 20)));
    assert!(first.processor.is_some() && first.op_overhead.is_some());
    assert!(first.flops.is_some_and(|flops| flops.is_finite() && flops > 0.0));
    // This one can be reached, but can run no probe.
    let [(ends, link)] = Vec::from_iter(cluster.links())[..] else { panic!("{cluster:?}") };
    assert!(xpu.flops.is_none() && ends[1].ends_with("XPU:0") && link.bytes_per_second.is_some());
    assert_eq!(runtime.devices().calibrate().await, cluster);
}

#[tokio::test]
async fn a_trace_has_each_op_within_a_turn_and_each_transfer_between_its_ends() {
    let runtime = cpus(2).start().await.unwrap();
    let function = define(&runtime, |f, x| {
        let first = dense(f, "first", x, 256, 4.0);
        f.on("CPU:1", |f| dense(f, "second", first, 256, 0.5))
    });
    let (function, trace) = (function.await.unwrap(), Trace::new());
    assert_eq!(devices_of(&function.placement().await.unwrap()), ["CPU:0", "CPU:1"]);
    // The larger call leaves the actor's thread, and its first try at each op must not show.
    for rows in [1, 64] {
        function.call(ones(rows, 256)).trace(&trace).await.unwrap();
        assert_doubles(&function, 1).await;
        let (turns, mut others): (Vec<_>, Vec<_>) =
            trace.take().into_iter().partition(|event| matches!(event.activity, Activity::Turn));
        others.sort_by_key(|event| event.start);
        let [first, transfer, second] = &others[..] else { panic!("{others:?}") };
        for (event, name) in [(first, "first"), (second, "second")] {
            let Activity::Op { op, node, .. } = &event.activity else { panic!("{event:?}") };
            assert!(op == "MatMul" && node.contains(name));
            assert!(turns.iter().any(|turn| {
                let ends_later = turn.start + turn.duration >= event.start + event.duration;
                turn.device == event.device && turn.start <= event.start && ends_later
            }));
        }
        let Activity::Transfer { from, bytes, .. } = &transfer.activity else { panic!() };
        assert_eq!((from, &transfer.device, *bytes), (&first.device, &second.device, rows * 1024));
        assert!(first.start + first.duration <= transfer.start);
        assert!(transfer.start + transfer.duration <= second.start);
    }
}
