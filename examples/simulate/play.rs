//! Acts a scenario out, and writes down what its callers see.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::future::{Either, join_all, select};
use futures::{FutureExt, StreamExt};
use tensorcast::device::{Device, DeviceState};
use tensorcast::plan::Link;
use tensorcast::testkit::{Flow, Sim, SimDevice, Simulation};
use tensorcast::{
    Argument, CancellationToken, Code, Devices, Error, Function, Outputs, Result, Runtime,
    Supervision, Tensor, TensorHandle, Variables,
};

use super::functions::{Shape, TALLY_LEN, tally_name};
use super::scenario::{Call, Ending, Fault, HOST, Scenario};

pub const MEMORY_LIMIT: u64 = 8 << 20;
/// Every fault has been undone long before this.
const TIME_TO_FINISH: Duration = Duration::from_secs(120);

/// A count of the things that callers have seen, which orders those of one moment.
pub type Tick = usize;

#[derive(Clone, Debug)]
pub struct Answer {
    pub y: i64,
    pub tally: Vec<i64>,
}

/// One call, as its caller saw it.
#[derive(Debug)]
pub struct Record {
    /// Its position in the scenario.
    pub call: usize,
    pub began: Tick,
    /// A dropped call has none, and any other must have one.
    pub outcomes: Vec<(Tick, Result<Answer>)>,
    /// A device that held one of its handles has crashed.
    pub lost_a_handle: bool,
}

#[derive(Default)]
pub struct Log {
    clock: Tick,
    /// In the order in which the calls began.
    pub records: Vec<Record>,
    /// When each began and ended.
    pub resets: Vec<(Tick, Tick)>,
    /// Each tally at the end.
    pub tallies: Vec<(usize, Result<Vec<i64>>)>,
    /// What was wrong at the end, or with a handle.
    pub complaints: Vec<String>,
}

impl Log {
    fn tick(&mut self) -> Tick {
        self.clock += 1;
        self.clock
    }
}

pub struct History {
    /// When the set-up was over. The scenario's times count from then.
    pub start: Duration,
    pub log: Log,
    pub flow: Flow,
}

#[derive(Clone)]
struct Stage {
    sim: Sim,
    devices: Devices,
    variables: Variables,
    log: Arc<Mutex<Log>>,
}

fn device(name: &str, speed: f64) -> SimDevice {
    SimDevice::new(name).speed(speed).memory_limit(MEMORY_LIMIT)
}

pub fn play(scenario: &Scenario) -> History {
    let supervision = Supervision::new()
        .retries(scenario.retries)
        .restart_budget(scenario.restarts, Duration::from_secs(60))
        .backoff(scenario.backoff, scenario.backoff * 8)
        .health_checks(scenario.health_timeout * 2, scenario.health_timeout)
        .drain_timeout(scenario.drain_timeout);
    let builder = Runtime::builder().supervision(supervision).memory_limit(MEMORY_LIMIT);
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
    let mut functions = Vec::new();
    for (index, spec) in scenario.functions.iter().enumerate() {
        let name = format!("f{index}");
        library.add(spec.define(&name)?)?;
        functions.push(library.instantiate(&name).soft_placement(spec.is_soft).await?);
    }

    let start = sim.elapsed();
    let (log, variables) = (Arc::<Mutex<Log>>::default(), library.variables());
    let stage = Stage { sim: sim.clone(), devices, variables, log: log.clone() };
    let calls = scenario.calls.iter().enumerate().map(|(index, call)| {
        sim.spawn(stage.clone().call(index, call.clone(), functions[call.function].clone())).boxed()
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
    for spec in &scenario.functions {
        if let Shape::Writer(tally) = spec.shape {
            let counts = stage.variables.get(&tally_name(tally)).await;
            log.lock()
                .unwrap()
                .tallies
                .push((tally, counts.and_then(|counts| Ok(counts.as_slice()?.to_vec()))));
        }
    }
    let devices = stage.devices.clone();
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

fn answer(y: &Tensor, tally: Option<&Tensor>) -> Result<Answer> {
    Ok(Answer { y: y.as_slice()?[0], tally: tally.map_or(Ok(&[][..]), Tensor::as_slice)?.to_vec() })
}

impl Stage {
    fn complain(&self, complaint: String) {
        self.log.lock().unwrap().complaints.push(complaint);
    }

    async fn call(self, index: usize, script: Call, function: Function) {
        self.sim.sleep(script.at).await;
        let (x, mut mark) = (Tensor::scalar(script.x), vec![0i64; TALLY_LEN]);
        mark[index] = 1;
        let input = match script.via_handles {
            Some(device) => self.devices.put(device, x.clone()).await.ok(),
            None => None,
        };
        let arguments =
            [input.as_ref().map_or(x.into(), Argument::from), Tensor::from(mark).into()];
        let mut call = script
            .timeout
            .into_iter()
            .fold(function.call_positional(arguments), tensorcast::Call::timeout);
        if !script.waits {
            call = call.no_wait();
        }
        let record = {
            let mut log = self.log.lock().unwrap();
            let began = log.tick();
            log.records.push(Record {
                call: index,
                began,
                outcomes: Vec::new(),
                lost_a_handle: false,
            });
            log.records.len() - 1
        };
        let (stage, held) = (self.clone(), input.clone());
        let note = move |outcome: Result<Outputs>| {
            stage.note(
                record,
                outcome.and_then(|outputs| answer(&outputs["y"], outputs.get("tally"))),
                held.as_ref(),
            );
        };
        match script.ending {
            Ending::Callback => {
                let (sender, called) = tokio::sync::oneshot::channel::<()>();
                call.on_done(move |outcome| {
                    note(outcome);
                    drop(sender);
                });
                let _ = called.await;
            }
            Ending::Awaited if script.via_handles.is_some() => {
                self.keep(record, call.keep_on_device().await, input).await
            }
            Ending::Awaited => note(call.await),
            Ending::CancelledAfter(time) => {
                let token = CancellationToken::new();
                let cancel = self.sim.sleep(time).map(|()| token.cancel());
                futures::future::join(call.cancel_with(&token).map(note), cancel).await;
            }
            Ending::DroppedAfter(time) => {
                drop(select(call.map(note), self.sim.sleep(time).boxed()).await)
            }
        }
    }

    fn note(&self, record: usize, outcome: Result<Answer>, input: Option<&TensorHandle>) {
        let mut log = self.log.lock().unwrap();
        let ended = log.tick();
        let record = &mut log.records[record];
        record.outcomes.push((ended, outcome));

        record.lost_a_handle |= input.is_some_and(is_lost);
    }

    /// Reads results that stayed on their devices at once, and again after those may have moved.
    async fn keep(
        &self,
        record: usize,
        outcome: Result<Outputs<TensorHandle>>,
        input: Option<TensorHandle>,
    ) {
        let outputs = match outcome {
            Ok(outputs) => outputs,
            Err(error) => return self.note(record, Err(error), input.as_ref()),
        };
        let fetch = async || {
            let tally =
                futures::future::OptionFuture::from(outputs.get("tally").map(TensorHandle::fetch));
            answer(&outputs["y"].fetch().await?, tally.await.transpose()?.as_ref())
        };
        let any_is_lost = || outputs.iter().any(|(_, handle)| is_lost(handle));
        let first = fetch().await;
        self.log.lock().unwrap().records[record].lost_a_handle = any_is_lost();
        self.note(record, first.clone(), input.as_ref());
        self.sim.sleep(Duration::from_millis(50)).await;
        match (first, fetch().await) {
            (Ok(first), Ok(later)) if (first.y, &first.tally) == (later.y, &later.tally) => {}
            (_, Err(error)) if error.code() == Code::DataLoss && any_is_lost() => {}
            changed => self.complain(format!("a handle has changed: {changed:?}")),
        }
    }

    async fn cause(self, at: Duration, fault: Fault) {
        let sim = &self.sim;
        sim.sleep(at).await;
        let injected = || Error::new(Code::Aborted, "injected");
        let is_listed = |name: &str| self.devices.lookup(name).is_ok();
        let for_a_while = async |name: &str, time, verb: &(dyn Fn() + Sync)| {
            if is_listed(name) {
                verb();
                sim.sleep(time).await;
                sim.heal(name);
            }
        };
        // Adding and removing may rightly be refused, and the checks on calls show if not rightly.
        match fault {
            Fault::Join(name) => drop(sim.add(device(name, 0.05)).await),
            Fault::Drain(name) => drop(self.devices.remove(name).await),
            Fault::Crash(name) if is_listed(name) => sim.crash(name),
            Fault::FailRun { device, nth, is_fatal } if is_listed(device) => {
                sim.fail_run(
                    device,
                    nth,
                    if is_fatal { Error::fatal("injected") } else { injected() },
                );
            }
            Fault::Crash(_) | Fault::FailRun { .. } => {}
            Fault::Unplug(name, time) => for_a_while(name, time, &|| sim.unplug(name)).await,
            Fault::Freeze(name, time) => for_a_while(name, time, &|| sim.freeze(name)).await,
            Fault::SlowDown(name, time) => {
                for_a_while(name, time, &|| sim.slow_down(name, 200.0)).await
            }
            Fault::FillMemory(name, time) => {
                for_a_while(name, time, &|| sim.fill_memory(name, 100)).await
            }
            Fault::FailOp(name, time) => {
                for_a_while(name, time, &|| sim.fail_op(name, "Mul", injected())).await
            }
            Fault::Cut(one, other, time) => {
                sim.cut(one, other);
                sim.sleep(time).await;
                sim.repair(one, other);
            }
            Fault::Hold(point, name, time) => {
                let _hold = sim.hold(point, name);
                sim.sleep(time).await;
            }
            Fault::ResetVariables => {
                let began = self.log.lock().unwrap().tick();
                drop(self.variables.reset().await);
                let mut log = self.log.lock().unwrap();
                let ended = log.tick();
                log.resets.push((began, ended));
            }
        }
    }
}

fn is_lost(handle: &TensorHandle) -> bool {
    handle.device().status().state == DeviceState::Crashed
}
