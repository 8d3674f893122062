//! What recovery costs while nothing fails, and how long it takes when a worker is killed.
//!
//! `cargo bench --bench recovery [-- FOLDER]`, where the folder has a `model` with the signature
//! `train`, and its `inputs.npz`. Each figure compares two copies of a model, with recovery on and off,
//! which are called in turns.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use tensorcast::builder::FunctionBuilder;
use tensorcast::{Call, DType, Function, Result, Runtime, Tensor, Variables, npy};

const WORKERS: &str = "/job:worker";
/// Short turns, so that both copies see the same changes in the machine's speed.
const TURN: Duration = Duration::from_millis(100);
const TURNS: usize = 100;
const WARM_UP_TURNS: usize = 20;
/// A table of 1 GB, of which each call changes `BATCH` rows.
const TABLE: [usize; 2] = [4_000_000, 64];
const BATCH: usize = 256;

struct Worker(Child, String);

impl Worker {
    fn start(address: &str) -> Self {
        let mut command = Command::new(env!("CARGO_BIN_EXE_tensorcast"));
        command.args(["worker", "--listen", address]).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut child = command.spawn().expect("the command has been built");
        let line = BufReader::new(child.stdout.take().expect("it is piped")).lines().next();
        Self(child, line.expect("a worker prints its address").expect("that is text"))
    }

    /// Kills the process, and starts another in its place.
    fn restart(&mut self) {
        drop((self.0.kill(), self.0.wait()));
        *self = Self::start(&self.1);
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        drop((self.0.kill(), self.0.wait()));
    }
}

enum Work {
    Training { model: PathBuf, inputs: Vec<(String, Tensor)> },
    Table,
}

/// One copy of a model, on a runtime of its own.
struct Subject<'a> {
    work: &'a Work,
    _runtime: Runtime,
    function: Function,
    variables: Variables,
    names: Vec<String>,
}

impl Work {
    fn training(folder: Option<String>) -> Result<Self> {
        let read = |path: PathBuf| npy::read_npz(File::open(path).expect("the inputs are there"));
        let Some(folder) = folder.as_deref().map(Path::new) else {
            let model = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/models/learner");
            let mut inputs = read(model.with_extension("npz"))?;
            inputs.retain(|(name, _)| name == "x" || name == "y");
            inputs.push(("label".to_owned(), Tensor::scalar(b"new".to_vec())));
            return Ok(Self::Training { model, inputs });
        };
        Ok(Self::Training { model: folder.join("model"), inputs: read(folder.join("inputs.npz"))? })
    }

    async fn start(&self, worker: Option<&Worker>, recovers: bool) -> Result<Subject<'_>> {
        let (runtime, target) = (
            Runtime::builder().recovery(recovers).start().await?,
            worker.map_or("CPU:0", |_| WORKERS),
        );
        if let Some(Worker(_, address)) = worker {
            runtime.connect(address).await?;
        }
        let (function, variables, names) = match self {
            Self::Training { model, .. } => {
                let model = runtime.load(model).device(target).await?;
                let names =
                    model.info().variables().iter().filter(|it| it.spec().dtype().is_some());
                (
                    model.signature("train")?,
                    model.variables(),
                    names.map(|it| it.spec().name().to_owned()).collect(),
                )
            }
            Self::Table => {
                let (mut f, library) = (FunctionBuilder::new("update"), runtime.new_library());
                let (rows, updates) = (f.input::<i64>("rows"), f.input::<f32>("updates"));
                let table = f.variable::<f32>("table", Tensor::zeros(DType::F32, TABLE)?);
                f.op("ResourceScatterAdd", (table, rows, updates)).in_order().finish();
                library.add(f.finish()?)?;
                (
                    library.instantiate("update").device(target).await?,
                    library.variables(),
                    Vec::new(),
                )
            }
        };
        Ok(Subject { work: self, _runtime: runtime, function, variables, names })
    }
}

impl Subject<'_> {
    fn call(&self) -> Call {
        let Work::Training { inputs, .. } = self.work else {
            // New tensors for each call, so that the journal keeps memory that would be used again.
            let rows = Vec::from_iter((0..BATCH).map(|_| fastrand::i64(0..TABLE[0] as i64)));
            let updates = Tensor::from_vec([BATCH, TABLE[1]], vec![1f32; BATCH * TABLE[1]]);
            return self.function.call_positional([rows.into(), updates.expect("the shape fits")]);
        };
        self.function.call(inputs.iter().map(|(name, tensor)| (name, tensor.clone())))
    }

    async fn calls_in(&self, time: Duration) -> Result<u64> {
        let (start, mut calls) = (Instant::now(), 0);
        while start.elapsed() < time {
            self.call().await?;
            calls += 1;
        }
        Ok(calls)
    }

    async fn bits(&self) -> Result<Vec<Vec<u8>>> {
        let mut bits = Vec::new();
        for name in &self.names {
            bits.push(self.variables.get(name).await?.to_proto()?);
        }
        Ok(bits)
    }
}

async fn cost(name: &str, work: &Work, mut worker: Option<Worker>) -> Result<()> {
    let start = Instant::now();
    let (on, load_time) = (work.start(worker.as_ref(), true).await?, start.elapsed());
    let off = work.start(worker.as_ref(), false).await?;
    let mut calls = [0, 0];
    for turn in 0..WARM_UP_TURNS + TURNS {
        let made = [on.calls_in(TURN).await?, off.calls_in(TURN).await?];
        if turn >= WARM_UP_TURNS {
            calls = [calls[0] + made[0], calls[1] + made[1]];
        }
    }
    let [with, without] = calls.map(|calls| 1e6 * TURN.as_secs_f64() * TURNS as f64 / calls as f64);
    let (place, status) =
        (if worker.is_some() { "a worker" } else { "CPU:0" }, on.variables.recovery().await?);
    println!(
        "{name} on {place}: {with:.1} µs a call against {without:.1}, {:+.1}%; {status:?}",
        100.0 * (with / without - 1.0)
    );
    if let Some(worker) = &mut worker {
        drop(off);
        let start = Instant::now();
        worker.restart();
        on.call().await?;
        println!(
            "  the next call after a kill and a restart took {:.1?}, and the first load {load_time:.1?}",
            start.elapsed()
        );
    }
    Ok(())
}

/// Kills the worker ten times, each with a call in flight.
async fn ten_kills(work: &Work) -> Result<()> {
    let (mut worker, mut bits) = (Worker::start("127.0.0.1:0"), Vec::new());
    for is_killed in [false, true] {
        let (subject, mut times) = (work.start(Some(&worker), true).await?, Vec::new());
        for step in 0..2000 {
            let (start, (sender, answer)) = (Instant::now(), tokio::sync::oneshot::channel());
            subject.call().on_done(|outputs| drop(sender.send(outputs)));
            let kills = is_killed && step % 200 == 100;
            if kills {
                worker.restart();
            }
            answer.await.expect("every call is answered")?;
            times.extend(kills.then(|| start.elapsed()));
        }
        bits.push(subject.bits().await?);
        if is_killed {
            println!(
                "2,000 steps with ten kills: the same bits is {}; those steps took {times:.0?}",
                bits[0] == bits[1]
            );
        }
    }
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let training = Work::training(std::env::args().skip(1).find(|it| !it.starts_with("--")))?;
    ten_kills(&training).await?;
    for (name, work) in [("a training step", training), ("sparse updates to 1 GB", Work::Table)] {
        cost(name, &work, None).await?;
        cost(name, &work, Some(Worker::start("127.0.0.1:0"))).await?;
    }
    Ok(())
}
