//! The callers and the faults of a scenario.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use futures::FutureExt;
use futures::future::select;
use tensorcast::builder::FunctionBuilder;
use tensorcast::testkit::{Sim, SimDevice};
use tensorcast::{
    Argument, CancellationToken, Code, Error, Function, LiveModel, Model, Outputs, Result, Runtime,
    Tensor, TensorHandle, Variables,
};

use super::functions::{LIVE_TALLY, TALLY_LEN, digest_name, no_counts, tally_name};
use super::history::{Answer, Log, Reading, Record, Reset, Tick};
use super::scenario::{Call, Ending, Fault, Scenario};

pub const MEMORY_LIMIT: u64 = 8 << 20;

pub fn device(name: &str, speed: f64) -> SimDevice {
    SimDevice::new(name).speed(speed).memory_limit(MEMORY_LIMIT)
}

pub async fn load_version(runtime: &Runtime, version: u64) -> Result<Model> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("examples/simulate/tally");
    runtime.load(folder).version(version).await
}

#[derive(Clone)]
pub struct Stage {
    sim: Sim,
    runtime: Runtime,
    variables: Variables,
    tallies: BTreeSet<usize>,
    /// The lock makes the versions rise from swap to swap.
    live: Option<Arc<tokio::sync::Mutex<LiveModel>>>,
    log: Arc<Mutex<Log>>,
}

fn numbers(tensor: &Tensor) -> Vec<i64> {
    tensor.as_slice().expect("every output has integers").to_vec()
}

fn answer<'a>(
    outputs: impl Iterator<Item = (&'a str, &'a Tensor)> + Clone,
    version: Option<u64>,
) -> Answer {
    let get = |wanted| outputs.clone().find(|(name, _)| *name == wanted).map(|(_, it)| numbers(it));
    let digests = get("before").zip(get("after")).map(|(before, after)| [before[0], after[0]]);
    Answer { y: get("y").map(|y| y[0]), tally: get("tally").unwrap_or_default(), digests, version }
}

async fn read(variables: &Variables, tally: usize, between: [Tick; 2]) -> Reading {
    let counts = variables.get(&tally_name(tally)).await.map(|counts| numbers(&counts));
    let digest = variables.get(&digest_name(tally)).await.ok().map(|digest| numbers(&digest)[0]);
    Reading { tally, between, counts, digest }
}

impl Stage {
    pub fn new(
        scenario: &Scenario,
        sim: &Sim,
        runtime: &Runtime,
        variables: Variables,
        live: Option<LiveModel>,
        log: Arc<Mutex<Log>>,
    ) -> Self {
        let tallies = scenario.functions.iter().filter_map(|spec| spec.tally());
        let (tallies, live) =
            (tallies.filter(|&it| it != LIVE_TALLY).collect(), live.map(|it| Arc::new(it.into())));
        Self { sim: sim.clone(), runtime: runtime.clone(), variables, tallies, live, log }
    }

    fn log(&self) -> MutexGuard<'_, Log> {
        self.log.lock().unwrap()
    }

    pub fn complain(&self, complaint: String) {
        self.log().complaints.push(complaint);
    }

    async fn variables_of(&self, tally: usize) -> Variables {
        match self.live.as_ref().filter(|_| tally == LIVE_TALLY) {
            Some(live) => live.lock().await.current().variables(),
            None => self.variables.clone(),
        }
    }

    pub async fn read_tallies(&self) {
        for tally in self.tallies.iter().copied().chain(self.live.as_ref().map(|_| LIVE_TALLY)) {
            let reading = read(&self.variables_of(tally).await, tally, [Tick::MAX; 2]).await;
            self.log().readings.push(reading);
        }
    }

    pub async fn call(self, index: usize, script: Call, function: Function, has_rows: bool) {
        self.sim.sleep(script.at).await;
        let mut mark = vec![0i64; TALLY_LEN];
        mark[index] = 1;
        let (x, mark) = match has_rows {
            true => (Tensor::from(vec![script.x]), Tensor::from(vec![0i64])),
            false => (Tensor::scalar(script.x), Tensor::from(mark)),
        };
        let input = match script.via_handles {
            Some(device) => self.runtime.devices().put(device, x.clone()).await.ok(),
            None => None,
        };
        let call = function
            .call_with([("x", input.map_or(x.into(), Argument::from)), ("mark", mark.into())]);
        let mut call = script.timeout.into_iter().fold(call, tensorcast::Call::timeout);
        if !script.waits {
            call = call.no_wait();
        }
        let record = {
            let mut log = self.log();
            let (began, (outcomes, handle_errors)) = (log.tick(), Default::default());
            log.records.push(Record { call: index, began, outcomes, handle_errors });
            log.records.len() - 1
        };
        let stage = self.clone();
        let note = move |outcome: Result<Outputs>| {
            let answer = |outputs: Outputs| {
                answer(Vec::from_iter(outputs.iter()).into_iter(), outputs.version())
            };
            stage.note(record, outcome.map(answer));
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
            Ending::Awaited if script.via_handles.is_some() => match call.keep_on_device().await {
                Ok(outputs) => self.keep(record, outputs).await,
                Err(error) => self.note(record, Err(error)),
            },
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

    fn note(&self, record: usize, outcome: Result<Answer>) {
        let mut log = self.log();
        let ended = log.tick();
        log.records[record].outcomes.push((ended, outcome));
    }

    /// Reads results that stayed on their devices at once, and again after those may have moved or crashed.
    async fn keep(&self, record: usize, outputs: Outputs<TensorHandle>) {
        let fetch = async || {
            let mut fetched = Vec::new();
            for (name, handle) in Vec::from_iter(outputs.iter()) {
                match handle.fetch().await {
                    Ok(tensor) => fetched.push((name, tensor)),
                    Err(error) => {
                        self.log().records[record].handle_errors.push(error);
                        return None;
                    }
                }
            }
            Some(answer(fetched.iter().map(|(name, tensor)| (*name, tensor)), outputs.version()))
        };
        let first = fetch().await;
        self.note(
            record,
            Ok(first.clone().unwrap_or(Answer { version: outputs.version(), ..Answer::default() })),
        );
        self.sim.sleep(Duration::from_millis(50)).await;
        if let Some((first, later)) =
            first.zip(fetch().await).filter(|(first, later)| first != later)
        {
            self.complain(format!("a handle has changed from {first:?} to {later:?}"));
        }
    }

    async fn reset(
        &self,
        reset: impl Future<Output = Result<()>>,
        mut restored: Vec<(usize, Vec<i64>)>,
    ) {
        let began = self.log().tick();
        if reset.await.is_err() {
            restored.clear();
        }
        let ended = self.log().tick();
        self.log().resets.push(Reset { between: [began, ended], restored });
    }

    async fn save_and_restore(&self, time: Duration) -> Result<()> {
        let folder = tempfile::tempdir().expect("there is room for a checkpoint");
        let (prefix, began) = (folder.path().join("checkpoint"), self.log().tick());
        self.variables.save(&prefix).await?;
        let (between, mut restored) = ([began, self.log().tick()], Vec::new());
        // Another library with the same tallies shows what the checkpoint holds.
        let (mut f, twin) = (FunctionBuilder::new("twin"), self.runtime.new_library());
        self.tallies
            .iter()
            .for_each(|&tally| _ = f.variable::<i64>(&tally_name(tally), no_counts()));
        twin.add(f.finish()?)?;
        twin.variables().restore(&prefix).await?;
        for &tally in &self.tallies {
            let reading = read(&twin.variables(), tally, between).await;
            restored.push((tally, reading.counts.clone()?));
            self.log().readings.push(reading);
        }
        self.sim.sleep(time).await;
        self.reset(self.variables.restore(&prefix), restored).await;
        Ok(())
    }

    async fn swap(&self, live: &LiveModel) -> Result<()> {
        let version = live.current().info().version().unwrap_or(0) + 1;
        let next = load_version(&self.runtime, version).await?;
        live.swap_carrying(next, [tally_name(LIVE_TALLY)]).await?;
        let ended = self.log().tick();
        self.log().swaps.push((ended, version));
        Ok(())
    }

    pub async fn cause(self, at: Duration, fault: Fault) {
        let sim = &self.sim;
        sim.sleep(at).await;
        let injected = || Error::new(Code::Aborted, "injected");
        let is_listed = |name: &str| self.runtime.devices().lookup(name).is_ok();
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
            Fault::Drain(name) => drop(self.runtime.devices().remove(name).await),
            Fault::Crash(name) if is_listed(name) => sim.crash(name),
            Fault::FailRun { device, nth, is_fatal } if is_listed(device) => {
                sim.fail_run(
                    device,
                    nth,
                    if is_fatal { Error::fatal("injected") } else { injected() },
                );
            }
            Fault::CrashHome(tally, again) => {
                let home = self.variables_of(tally).await.device(&tally_name(tally)).await;
                let Ok(Some(home)) = home.map(|home| Some(home?.name().to_string())) else {
                    return;
                };
                for pause in [Duration::ZERO].into_iter().chain(again) {
                    sim.sleep(pause).await;
                    is_listed(&home).then(|| sim.crash(&home));
                }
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
            Fault::ResetVariables => self.reset(self.variables.reset(), Vec::new()).await,
            Fault::SaveAndRestore(_) if self.tallies.is_empty() => {}
            // A tally that is lost cannot be saved, and the checks on calls show if it is not rightly lost.
            Fault::SaveAndRestore(time) => match self.save_and_restore(time).await {
                Err(error) if error.code() != Code::DataLoss => {
                    self.complain(format!("a save failed: {error}"))
                }
                _ => {}
            },
            // A load may meet any fault, and the old version then serves on.
            Fault::Swap => {
                drop(self.swap(&*self.live.as_ref().expect("it was drawn").lock().await).await)
            }
        }
    }
}
