//! What holds for every plugin.

use std::sync::Arc;

use tensorcast::device::DeviceOptions;
use tensorcast::{Batching, Code, DeviceSpec};
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::*;
use crate::functions::{Hold, begin, devices_of, short};
use crate::support::assert_fails;

#[tokio::test]
async fn later_calls_compile_nothing_upload_no_weights_and_leave_no_buffers() {
    let (runtime, plugin) = start(load()).await;
    let first = function(&runtime, weighted).await.unwrap();
    assert_eq!(check_weighted(&first, 1.0).await, "XLA:0");
    let (before, device) = (plugin.stats(), runtime.devices().lookup("XLA:0").unwrap());
    assert_eq!((before.compilations, before.weight_uploads, before.buffers), (1, 1, 1));
    for call in 0..10_000 {
        let y = first.call_positional([filled(call)]).await.unwrap().into_vec().remove(0);
        assert_eq!(y.as_slice::<f32>().unwrap()[2], 3.0 * call as f32);
    }
    let after = plugin.stats();
    assert_eq!((after.compilations, after.weight_uploads, after.buffers), (1, 1, 1));
    assert_eq!(
        (after.executions, after.host_ops, device.memory().used()),
        (10_001, 0, 4 * WIDTH as u64)
    );

    // Another function with the same weights shares them.
    check_weighted(&function(&runtime, weighted).await.unwrap(), 2.0).await;
    assert_eq!(plugin.stats().weight_uploads, 1);
    runtime.shutdown().await;
    assert_eq!((plugin.stats().buffers, device.memory().used()), (0, 0));
}

fn filled(value: usize) -> Tensor {
    vec![value as f32; WIDTH].into()
}

#[tokio::test]
async fn the_cache_keeps_the_shapes_that_were_used_last() {
    let (runtime, plugin) = start(load().cache_size(2)).await;
    let double = function(&runtime, double).await.unwrap();
    for (len, compilations) in [(1, 1), (2, 2), (1, 2), (3, 3), (1, 3), (2, 4)] {
        let calls = (0..4).map(|_| double.call_positional([Tensor::from(vec![1.5f32; len])]));
        for outputs in futures::future::try_join_all(calls).await.unwrap() {
            assert_eq!(outputs["y"], vec![3.0f32; len].into());
        }
        assert_eq!(plugin.stats().compilations, compilations, "at length {len}");
    }
}

#[tokio::test]
async fn batches_have_a_few_sizes_which_are_compiled_ahead() {
    let graph = r#"
        node { name: "x" op: "Placeholder" attr { key: "dtype" value { type: DT_FLOAT } }
               attr { key: "shape" value { shape { dim { size: -1 } dim { size: 2 } } } } }
        node { name: "y" op: "AddV2" input: ["x", "x"] }"#;
    let ((runtime, plugin), folder) = (start(load()).await, tempfile::tempdir().unwrap());
    let path = folder.path().join("double.pbtxt");
    std::fs::write(&path, graph).unwrap();
    let double = runtime.load(path).device("XLA:0").await.unwrap().default_signature().unwrap();
    let batched = double.batched(Batching::up_to(48)).await.unwrap();
    // Those are 1, 2, 4, 8, 16, 32 and 48 rows.
    assert_eq!(plugin.stats().compilations, 7);
    let rows = |count: usize, value| Tensor::from_vec([count, 2], vec![value; 2 * count]).unwrap();
    for most in 1..=48 {
        let calls = (1..=most).map(|count| batched.call_positional([rows(count, count as f32)]));
        for (outputs, count) in futures::future::try_join_all(calls).await.unwrap().iter().zip(1..)
        {
            assert_eq!(outputs["y"], rows(count, 2.0 * count as f32));
        }
    }
    assert_eq!(plugin.stats().compilations, 7);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_device_joins_and_is_drained_under_load_without_a_failed_call() {
    let (runtime, plugin) = (cpus(1).start().await.unwrap(), load().await.unwrap());
    let function = function(&runtime, weighted).device("").await.unwrap();
    let (latest, mut callers) = (Arc::new(watch::Sender::new(Some(String::new()))), JoinSet::new());
    for caller in 0..4 {
        let (function, latest) = (function.clone(), latest.clone());
        callers.spawn(async move {
            for _ in 0..1_000_000 {
                let device = check_weighted(&function, caller as f32).await;
                if !latest
                    .send_if_modified(|latest| latest.as_mut().map(|it| *it = device).is_some())
                {
                    return;
                }
            }
        });
    }
    let mut served_by = async |device: &str| {
        let mut news = latest.subscribe();
        tokio::select! {
            _ = news.wait_for(|latest| latest.as_deref() == Some(device)) => {}
            ended = callers.join_next() => panic!("a caller ended: {ended:?}"),
        }
    };
    served_by("CPU:0").await;
    runtime.devices().register(plugin.clone()).unwrap();
    for _ in 0..3 {
        runtime.devices().create("XLA", DeviceOptions::new().count(1)).await.unwrap();
        served_by("XLA:0").await;
        runtime.devices().remove("XLA:0").await.unwrap();
        assert_eq!(plugin.stats().buffers, 0);
        served_by("CPU:0").await;
    }
    latest.send_replace(None);
    callers.join_all().await;
}

/// Two logical devices, which works on one card too.
async fn two_devices(limit: u64) -> (Runtime, Plugin) {
    let (plugin, options) =
        (load().await.unwrap(), DeviceOptions::new().virtual_devices([limit; 2]));
    let builder = cpus(1).factory(plugin.clone()).device_options("XLA", options);
    (builder.start().await.unwrap(), plugin)
}

#[tokio::test]
async fn a_function_spans_two_devices_and_the_cpu() {
    let (runtime, plugin) = start(load()).await;
    if runtime.devices().lookup("XLA:1").is_err() {
        runtime.devices().add(DeviceSpec::new("XLA:1").memory_limit(1 << 20)).await.unwrap();
    }
    let relay = |f: &mut FunctionBuilder, x| {
        let first = f.on("XLA:0", |f| double(f, x));
        let stops = ["XLA:1", "CPU:0", "XLA:0", "XLA:1", "XLA:0"];
        stops.iter().fold(first, |sum, device| f.on(device, |f| f.add(sum, first)))
    };
    let outputs =
        function(&runtime, relay).await.unwrap().call_positional([row(|at| at)]).await.unwrap();
    assert_eq!(outputs["y"], row(|at| 12.0 * at));
    assert_eq!(devices_of(outputs.placement()), ["CPU:0", "XLA:0", "XLA:1"]);
    assert_eq!((plugin.stats().executions, plugin.stats().buffers), (5, 0));
}

#[tokio::test]
async fn results_stay_on_the_device_and_move_when_it_is_removed() {
    let (runtime, plugin) = two_devices(1 << 18).await;
    let (devices, double) = (runtime.devices(), function(&runtime, double).await.unwrap());
    let mut handle = devices.put("XLA:0", row(|at| at)).await.unwrap();
    for _ in 0..3 {
        handle =
            double.call_positional([handle]).keep_on_device().await.unwrap().into_vec().remove(0);
    }
    assert_eq!((plugin.stats().buffers, handle.device().memory().used()), (1, 4 * WIDTH as u64));
    let on_cpu = function(&runtime, super::double).device("CPU:0").await.unwrap();
    assert_eq!(on_cpu.call_positional([&handle]).await.unwrap()["y"], row(|at| 16.0 * at));

    devices.remove("XLA:0").await.unwrap();
    assert_eq!((short(&handle.device()), plugin.stats().buffers), ("XLA:1".to_owned(), 1));
    assert_eq!(handle.fetch().await.unwrap(), row(|at| 8.0 * at));
    devices.crash("XLA:1", "a drill").unwrap();
    assert_eq!(handle.fetch().await.unwrap(), row(|at| 8.0 * at));
}

#[tokio::test]
async fn the_memory_limit_is_strict() {
    let (runtime, plugin) = two_devices(10_000).await;
    let double = function(&runtime, double).await.unwrap();
    // The argument fits, and its result does not.
    let call = |len: usize| double.call_positional([Tensor::from(vec![1.0f32; len])]);
    assert_fails(call(2000).await, Code::ResourceExhausted, &["XLA:0", "10000 bytes"]);
    assert_eq!((plugin.stats().executions, plugin.stats().buffers), (0, 0));
    assert_eq!(call(1000).await.unwrap()["y"], vec![2.0f32; 1000].into());
    assert_eq!(runtime.devices().lookup("XLA:0").unwrap().memory().peak(), 8000);

    let heavy = function(&runtime, |f, x| {
        let weights = f.constant(vec![1.0f32; 3000].into());
        f.mul(x, weights)
    });
    assert_fails(heavy.await, Code::ResourceExhausted, &["XLA:0"]);
}

#[tokio::test]
async fn wrong_inputs_fail_as_on_the_cpu() {
    let (runtime, _) = start(load()).await;
    let function = function(&runtime, weighted).await.unwrap();
    let outcome = function.call_positional([Tensor::from(vec![1.0f32; 3])]).await;
    assert_fails(
        outcome,
        Code::InvalidArgument,
        &["XLA:0", "(Mul)", "float32 [3], float32 [1000]"],
    );
    check_weighted(&function, 1.0).await;
}

#[tokio::test]
async fn a_users_kernel_for_the_plugins_type_gets_real_tensors() {
    let reverse = |inputs: &[Tensor]| {
        Ok(vec![Vec::from_iter(inputs[0].as_slice::<f32>()?.iter().rev().copied()).into()])
    };
    let builder = cpus(1).factory(load().await.unwrap()).kernel("XLA", "Neg", reverse);
    let runtime = builder.start().await.unwrap();
    let sandwich = |f: &mut FunctionBuilder, x| {
        let doubled = double(f, x);
        let reversed = f.op("Neg", doubled).output();
        double(f, reversed)
    };
    let outputs = function(&runtime, sandwich).await.unwrap().call_positional([row(|at| at)]).await;
    assert_eq!(outputs.unwrap()["y"], row(|at| 4.0 * (999.0 - at)));
}

#[tokio::test]
async fn a_call_elsewhere_can_still_read_a_handle_whose_device_was_removed_meanwhile() {
    let hold = Hold::new();
    let runtime = hold.start(cpus(2).factory(load().await.unwrap())).await;
    let late = function(&runtime, |f, x| {
        let minus_one = f.scalar(-1);
        let held = f.on("CPU:0", |f| crate::functions::hold(f, minus_one));
        let factor = f.cast(held);
        f.mul(x, factor)
    });
    let (late, handle) = (
        late.device("CPU:1").await.unwrap(),
        runtime.devices().put("XLA:0", row(|at| at)).await.unwrap(),
    );
    let call = begin(late.call_positional([&handle]));
    hold.latch.reached().await;
    runtime.devices().remove("XLA:0").await.unwrap();
    hold.latch.open();
    assert_eq!(call.await.unwrap()["y"], row(|at| -at));
}
