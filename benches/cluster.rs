//! The real time that a call and a change of membership take, in simulated clusters of growing
//! size, and that of a virtual hour.
//!
//! `cargo bench --bench cluster`

use std::collections::HashSet;
use std::time::{Duration, Instant};

use futures::future::try_join_all;
use tensorcast::builder::FunctionBuilder;
use tensorcast::testkit::{Sim, Simulation};
use tensorcast::{Function, Outputs, Result, Runtime, Tensor};

const CALLS: u32 = 50_000;
const CALLERS: u32 = 50;

const CHANGES: u32 = 100;

async fn doubler(runtime: &Runtime) -> Result<Function> {
    let (mut f, library) = (FunctionBuilder::new("double"), runtime.new_library());
    let x = f.input::<f32>("x");
    let y = f.add(x, x);
    f.output("y", y);
    library.add(f.finish()?)?;
    library.instantiate("double").await
}

async fn call(function: &Function) -> Result<Outputs> {
    function.call_positional([Tensor::scalar(1.0f32)]).await
}

/// The time for a call with the function compiled on every device, and for a change.
async fn measure(sim: Sim, runtime: Runtime, devices: usize) -> Result<[Duration; 2]> {
    let (function, mut used) = (doubler(&runtime).await?, HashSet::new());
    // A function gains a replica whenever all that it has are busy.
    for _ in 0..2 * devices {
        let outputs = try_join_all((0..2 * used.len() + 4).map(|_| call(&function))).await?;
        used.extend(outputs.iter().map(|outputs| outputs.placement().devices()[0].name().clone()));
        if used.len() == devices {
            break;
        }
    }
    assert_eq!(used.len(), devices, "the calls should spread over every device");
    let start = Instant::now();
    let caller = async |_| {
        for _ in 0..CALLS / CALLERS {
            call(&function).await?;
        }
        Result::<()>::Ok(())
    };
    try_join_all((0..CALLERS).map(caller)).await?;
    let per_call = start.elapsed() / CALLS;

    // Each change includes the function's review of its replicas.
    let start = Instant::now();
    for _ in 0..CHANGES / 2 {
        runtime.devices().remove("NPU:0").await?;
        function.placement().await?;
        sim.add("NPU:0").await?;
        function.placement().await?;
    }
    Ok([per_call, start.elapsed() / CHANGES])
}

fn main() -> Result<()> {
    println!("devices      call    change");
    for devices in [10, 100, 1000] {
        let cluster = (0..devices).fold(Simulation::new().unrecorded(), |cluster, id| {
            cluster.device(&format!("NPU:{id}"))
        });
        let [call, change] =
            cluster.run(async |sim, runtime| measure(sim, runtime, devices).await)?;
        println!("{devices:>7} {call:>9.1?} {change:>9.1?}");
    }
    let start = Instant::now();
    Simulation::new().device("NPU:0").device("NPU:1").run(async |sim, runtime| {
        let function = doubler(&runtime).await?;
        while sim.elapsed() < Duration::from_hours(1) {
            call(&function).await?;
            sim.sleep(Duration::from_secs(1)).await;
        }
        Result::<()>::Ok(())
    })?;
    println!("a virtual hour, with a call every second: {:.1?}", start.elapsed());
    Ok(())
}
