//! Acts a scenario out, and writes down what its callers see.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::future::{Either, join_all, select};
use futures::{FutureExt, StreamExt};
use tensorcast::backend::OpDef;
use tensorcast::device::Device;
use tensorcast::plan::Link;
use tensorcast::testkit::{Sim, SimDevice, Simulation};
use tensorcast::{Batching, LiveModel, Result, Runtime, Supervision, Tensor};

use super::functions::{LIVE_TALLY, STATEFUL_OP, Shape, no_counts, tally_name};
use super::history::{History, Log};
use super::scenario::{HOST, Scenario};
use super::stage::{MEMORY_LIMIT, Stage, device, load_version};

/// Every fault has been undone long before this.
const TIME_TO_FINISH: Duration = Duration::from_secs(120);

pub fn play(scenario: &Scenario) -> History {
    let supervision = scenario
        .retries
        .into_iter()
        .fold(Supervision::new(), Supervision::retries)
        .restart_budget(scenario.restarts, Duration::from_secs(60))
        .backoff(scenario.backoff, scenario.backoff * 8)
        .health_checks(scenario.health_timeout * 2, scenario.health_timeout)
        .drain_timeout(scenario.drain_timeout);
    let builder = Runtime::builder()
        .supervision(supervision)
        .memory_limit(MEMORY_LIMIT)
        .recovery(scenario.recovers)
        .journal_limit(scenario.journal_limit)
        .op(OpDef::new(STATEFUL_OP).stateful())
        .kernel("CPU", STATEFUL_OP, |inputs: &[Tensor]| Ok(inputs.to_vec()));
    let [near, far] = scenario.latencies.map(Link::with_latency);
    // This one only brings the type, with its kernels.
    let npu = SimDevice::new("NPU:9");
    Simulation::new()
        .seed(scenario.seed)
        .compile_time(scenario.compile_time)
        .runtime(builder.max_in_flight(scenario.max_in_flight).max_queued(scenario.max_queued))
        .device(if scenario.npus_are_limited { npu.only_ops(["Mul", "Less"]) } else { npu })
        .link("", "", near)
        .link("/job:localhost", "/job:worker", far.with_bandwidth(100 << 20))
        .run(async |sim, runtime| perform(scenario, sim, runtime).await.expect("the set-up failed"))
}

async fn perform(scenario: &Scenario, sim: Sim, runtime: Runtime) -> Result<History> {
    let (devices, library) = (runtime.devices().clone(), runtime.new_library());
    let (events, host) = (devices.events(), devices.lookup(HOST)?);
    devices.remove("NPU:9").await?;
    sim.slow_down(HOST, 20.0);
    for &(name, speed) in &scenario.devices {
        sim.add(device(name, speed)).await?;
    }
    let mut live = None;
    if scenario.users(LIVE_TALLY).next().is_some() {
        let model = load_version(&runtime, 1).await?;
        model.variables().set(&tally_name(LIVE_TALLY), no_counts()).await?;
        live = Some(LiveModel::new(model));
    }
    let mut functions = Vec::new();
    for (index, spec) in scenario.functions.iter().enumerate() {
        if let Some(live) = live.as_ref().filter(|_| spec.tally() == Some(LIVE_TALLY)) {
            functions.push(live.default_signature()?);
            continue;
        }
        let name = format!("f{index}");
        library.add(spec.define(&name)?)?;
        let function = library.instantiate(&name).soft_placement(spec.is_soft).await?;
        functions.push(match spec.shape {
            Shape::Batched(rows) => function.batched(Batching::up_to(rows)).await?,
            _ => function,
        });
    }

    let (start, log) = (sim.elapsed(), Arc::<Mutex<Log>>::default());
    let stage = Stage::new(scenario, &sim, &runtime, library.variables(), live, log.clone());
    let calls = scenario.calls.iter().enumerate().map(|(index, call)| {
        let has_rows = matches!(scenario.functions[call.function].shape, Shape::Batched(_));
        sim.spawn(stage.clone().call(
            index,
            call.clone(),
            functions[call.function].clone(),
            has_rows,
        ))
        .boxed()
    });
    let faults = scenario
        .faults
        .iter()
        .map(|(at, fault)| sim.spawn(stage.clone().cause(*at, fault.clone())).boxed());
    let everything = join_all(calls.chain(faults));
    if let Either::Right(_) = select(everything, sim.sleep(TIME_TO_FINISH).boxed()).await {
        stage.complain(format!("calls or removals are still waiting after {TIME_TO_FINISH:?}"));
        return Ok(History {
            start,
            log: std::mem::take(&mut log.lock().unwrap()),
            flow: sim.flow(),
        });
    }

    sim.heal("");
    // A call whose caller has given up may still be writing.
    settle(&sim, || devices.list().iter().all(|device| device.status().in_flight == 0)).await;
    stage.read_tallies().await;
    drop((stage, functions, library));
    settle(&sim, || devices.list().iter().all(|device| leak(device).is_none())).await;
    let mut complaints = Vec::from_iter(devices.list().iter().filter_map(leak));
    runtime.shutdown().await;
    settle(&sim, || sim.tasks() == 1).await;
    let incarnations: Vec<_> = events.map(|event| event.device).collect().await;
    complaints.extend(incarnations.iter().chain([&host]).filter_map(leak));
    complaints.extend(
        (sim.tasks() > 1).then(|| format!("{} tasks outlive the runtime", sim.tasks() - 1)),
    );
    complaints
        .extend((Arc::strong_count(&log) > 1).then(|| "a callback was never dropped".to_owned()));
    let mut log = std::mem::take(&mut *log.lock().unwrap());
    log.complaints.extend(complaints);
    Ok(History { start, log, flow: sim.flow() })
}

/// Waits a while, since a device that was slowed down may still be in the middle of an op.
async fn settle(sim: &Sim, is_settled: impl Fn() -> bool) {
    let limit = sim.elapsed() + TIME_TO_FINISH;
    while !is_settled() && sim.elapsed() < limit {
        sim.sleep(Duration::from_millis(100)).await;
    }
}

fn leak(device: &Device) -> Option<String> {
    let status = device.status();
    let is_clean =
        (status.in_flight, status.memory_used) == (0, 0) && status.memory_peak <= MEMORY_LIMIT;
    (!is_clean).then(|| format!("{device:?} ends as {status:?}"))
}
