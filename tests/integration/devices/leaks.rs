//! Churn leaves threads, descriptors and live bytes where they started.

use std::alloc::System;
use std::time::{Duration, Instant};

use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};
use tensorcast::{Code, Function, Result, Runtime, Tensor};

use super::fake::Fake;
use crate::functions::{begin, endless, unary};
use crate::support::*;

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

/// Hash tables and queues keep some spare room. That is less than one byte for each cycle.
pub const SPARE_BYTES: usize = 16 << 10;

pub fn footprint() -> ([usize; 2], usize) {
    let stats = ALLOCATOR.stats();
    (threads_and_descriptors(), stats.bytes_allocated.saturating_sub(stats.bytes_deallocated))
}

/// Loader threads leave on their own soon after their work, and no event tells of that.
fn wait_until(what: &str, done: impl Fn() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(
            start.elapsed() < Duration::from_secs(60),
            "{what}, but the footprint is {:?}",
            footprint()
        );
        std::thread::yield_now();
    }
}

/// Runs `churn` a little to warm up, and then in earnest.
pub async fn assert_no_leak(cycles: usize, churn: impl AsyncFn(usize)) {
    churn(20).await;
    let names = || {
        std::fs::read_dir("/proc/self/task")
            .unwrap()
            .flat_map(|task| std::fs::read(task?.path().join("comm")))
    };
    wait_until("the loaders should have left", || names().all(|name| name != b"tc-loader\n"));
    let before = footprint();
    churn(cycles).await;
    wait_until(&format!("it was {before:?}"), || {
        let (handles, bytes) = footprint();
        handles == before.0 && bytes <= before.1 + SPARE_BYTES
    });
}

async fn call(function: &Function) -> Result<()> {
    let outputs = function.call([("x", Tensor::from_vec([1, 2], vec![3.0f32, 1.0])?)]).await?;
    assert_eq!(outputs["y"].as_slice::<f32>()?, [15.0, 10.0]);
    Ok(())
}

/// Every change races with a call on the host CPU and with one on the device that comes and goes.
async fn add_and_remove(runtime: &Runtime, name: &str, cycles: usize) {
    let devices = runtime.devices();
    devices.add(name).await.unwrap();
    let load = async |device| {
        runtime
            .load(fixture("models/frozen.pb"))
            .device(device)
            .soft_placement(false)
            .await?
            .default_signature()
    };
    let (steady, moving) = (load("CPU:0").await.unwrap(), load(name).await.unwrap());
    let calls = async || {
        let (steady, moving) = tokio::join!(call(&steady), call(&moving));
        assert!(moving.err().is_none_or(|error| error.code() == Code::Unavailable));
        steady
    };
    for cycle in 0..cycles {
        tokio::try_join!(calls(), devices.remove(name)).unwrap();
        tokio::try_join!(calls(), devices.add(name)).unwrap();
        if cycle % 10 == 0 {
            call(&moving).await.unwrap();
        }
    }
    devices.remove(name).await.unwrap();
}

#[tokio::test]
#[ignore = "measures the whole process, so the next test runs it alone"]
async fn churn() {
    let runtime = runtime().await;
    runtime.devices().register(Fake::new("NPU")).unwrap();
    assert_no_leak(20_000, async |cycles| add_and_remove(&runtime, "CPU:1", cycles).await).await;
    // These have a thread each.
    assert_no_leak(500, async |cycles| add_and_remove(&runtime, "NPU:0", cycles).await).await;
    let load_and_drop = async |cycles| {
        for _ in 0..cycles {
            let model = runtime.load(fixture("models/toolbox")).await.unwrap();
            model.signature("add").unwrap().call([("amount", Tensor::scalar(1i64))]).await.unwrap();
            model
                .signature("total")
                .unwrap()
                .call([("size", vec![100_000i64].into())])
                .await
                .unwrap();
        }
    };
    assert_no_leak(100, load_and_drop).await;

    runtime.devices().add("CPU:1").await.unwrap();
    for route in [&["CPU:0"][..], &["CPU:0", "CPU:1"]] {
        let function = unary(&runtime, |f, x| endless(f, x, route)).device("CPU:0").await.unwrap();
        let start_and_drop = async |count: usize| {
            let call = |_| begin(function.call_positional([Tensor::scalar(-1i64)]));
            // The first round fills the device, so that its tables have grown before they are measured.
            drop((0..count.max(200)).map(call).collect::<Vec<_>>());
            let is_idle =
                || runtime.devices().list().iter().all(|device| device.status().in_flight == 0);
            wait_until("the runs should have stopped", is_idle);
        };
        assert_no_leak(10_000, start_and_drop).await;
    }
}

#[test]
fn devices_models_and_dropped_calls_leave_nothing_behind() {
    run_alone("devices::leaks::churn", ("RUST_TEST_THREADS", "1"));
}
