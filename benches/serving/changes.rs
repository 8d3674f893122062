//! Latency in an open loop while the model, or the devices, change under it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use tensorcast::bench::Benchmark;
use tensorcast::{Batching, LiveModel, Runtime, Supervision};
use tokio::time::{interval, sleep};

use super::{Memory, Result, mlp, show};

const RATE: f64 = 500.0;
const SWAPS: u32 = 100;
const SWAP_INTERVAL: Duration = Duration::from_millis(150);

fn lasting(length: Duration) -> Benchmark {
    Benchmark::lasting(length).warm_up(Duration::ZERO)
}

pub async fn swaps() -> Result {
    let runtime = Runtime::builder().start().await?;
    let live = LiveModel::new(mlp::load(&runtime, 1).await?);
    let function = live.default_signature()?.batched(Batching::up_to(64)).await?;
    let version = Arc::new(AtomicU32::new(1));
    let call = {
        let version = version.clone();
        move || {
            let ((call, mean), version) = (mlp::call(&function), version.clone());
            async move {
                let oldest = version.load(SeqCst);
                mlp::check(&call.await?, mean, [oldest, version.load(SeqCst) + 1])
            }
        }
    };
    let steady = async |name| {
        show(name, &lasting(Duration::from_secs(2)).open_loop(RATE, call.clone()).await?)?;
        sleep(Duration::from_millis(300)).await;
        println!("  {}", Memory::of(&runtime));
        Result::Ok(Memory::of(&runtime))
    };
    let before = steady("before the swaps").await?;

    let swap_all = async {
        let mut ticks = interval(SWAP_INTERVAL);
        for next in 2..=SWAPS + 1 {
            ticks.tick().await;
            live.swap(mlp::load(&runtime, next).await?).await?;
            version.store(next, SeqCst);
        }
        Result::Ok(())
    };
    // On a slow machine the swaps outlast one round.
    let offer = async {
        while version.load(SeqCst) <= SWAPS {
            let report = lasting(SWAP_INTERVAL * SWAPS).open_loop(RATE, call.clone()).await?;
            show(&format!("during {} swaps", version.load(SeqCst) - 1), &report)?;
        }
        Ok(())
    };
    tokio::try_join!(swap_all, offer)?;
    let after = steady("after them").await?;
    // Weights are not on the heap, and one version has 16 MiB of them.
    match after.heap < before.heap + 2.0 && after.resident < before.resident + 16.0 {
        true => Ok(()),
        false => Err("the old versions have not been freed".into()),
    }
}

/// Restarts at once, however often.
pub fn tireless() -> Supervision {
    Supervision::new().restart_budget(1, Duration::ZERO)
}

pub async fn failures() -> Result {
    let runtime = Runtime::builder().cpus(3).supervision(tireless()).start().await?;
    let function = mlp::load(&runtime, 1).await?.default_signature()?;
    let function = function.batched(Batching::up_to(64)).await?;
    let devices = runtime.devices();
    for trouble in ["no failures", "crashes", "removals"] {
        let (function, mut ticks) = (function.clone(), interval(Duration::from_millis(250)));
        let (benchmark, mut hit) = (lasting(Duration::from_secs(5)), 0);
        let watched = function.clone();
        let offer = benchmark.open_loop(RATE, move || mlp::checked_call(&function));
        let disturb = async {
            for _ in 0..20 {
                ticks.tick().await;
                // The device that the function relies on most, unless that one cannot be removed.
                let name = watched.placement().await?.devices()[0].name().to_string();
                match trouble {
                    "crashes" => devices.crash(&*name, "a drill")?,
                    "removals" => {
                        let name = if name.ends_with("CPU:0") { "CPU:1" } else { &name };
                        devices.remove(name).await?;
                        devices.add(name).await?;
                    }
                    _ => continue,
                }
                hit += 1;
            }
            Ok(())
        };
        let (report, ()) = tokio::try_join!(offer, disturb)?;
        show(&if hit == 0 { trouble.to_owned() } else { format!("{hit} {trouble}") }, &report)?;
    }
    Ok(())
}
