//! Mixed models, deadlines, cancellations, swaps and device churn, for a long time.
//!
//! The load pauses ten times. Each time, every callback must have come exactly once, no device may
//! hold a call, and the memory is noted. In the end it must not have grown.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use metrics_exporter_prometheus::PrometheusBuilder;
use tensorcast::builder::{FunctionBuilder, Value};
use tensorcast::{
    Batching, Call, CancellationToken, Code, Function, LiveModel, Outputs, Runtime, Tensor,
};
use tokio::time::{MissedTickBehavior, interval, sleep, timeout};

use super::changes::tireless;
use super::{Memory, Result, mlp};

const ROUNDS: u32 = 10;
const TICK: Duration = Duration::from_millis(10);
const CALLS_PER_TICK: usize = 10;
/// The MiB by which the heap may differ between pauses, since buffers are kept for reuse.
const SLACK: f64 = 1.0;

#[derive(Default)]
struct Ledger {
    started: AtomicU64,
    /// By outcome.
    ended: Mutex<BTreeMap<&'static str, u64>>,
    faults: Mutex<Vec<String>>,
}

impl Ledger {
    /// Starts a call, and gives up on some in each of the ways that there are.
    fn start(self: &Arc<Self>, call: Call, way: u8, check: Check) {
        self.started.fetch_add(1, SeqCst);
        let (ledger, patience) = (self.clone(), Duration::from_micros(fastrand::u64(..4000)));
        let end = move |outcome: tensorcast::Result<Outputs>| {
            let code = outcome.as_ref().err().map(|error| error.code());
            let is_fine = match (&outcome, way) {
                (Ok(outputs), _) => check(outputs),
                (Err(_), 0) => {
                    matches!(code, Some(Code::DeadlineExceeded | Code::ResourceExhausted))
                }
                (Err(_), 1 | 2) => code == Some(Code::Cancelled),
                (Err(_), _) => false,
            };
            if !is_fine {
                ledger.faults.lock().unwrap().push(format!("{outcome:?}"));
            }
            *ledger.ended.lock().unwrap().entry(code.map_or("OK", Code::name)).or_default() += 1;
        };
        match way {
            0 => call.timeout(patience).on_done(end),
            1 => {
                let token = CancellationToken::new();
                call.cancel_with(&token).on_done(end);
                tokio::spawn(async move {
                    sleep(patience).await;
                    token.cancel();
                });
            }
            2 => drop(tokio::spawn(async move {
                let dropped = |_| Err(tensorcast::Error::new(Code::Cancelled, "dropped"));
                end(timeout(patience, call).await.unwrap_or_else(dropped));
            })),
            _ => call.on_done(end),
        }
    }

    fn outstanding(&self) -> i64 {
        self.started.load(SeqCst) as i64 - self.ended.lock().unwrap().values().sum::<u64>() as i64
    }
}

type Check = Box<dyn Fn(&Outputs) -> bool + Send + Sync>;

async fn define(
    runtime: &Runtime,
    write: impl FnOnce(&mut FunctionBuilder, Value<i64>) -> Value<i64>,
) -> Result<Function> {
    let (mut f, library) = (FunctionBuilder::new("f"), runtime.new_library());
    let x = f.input("x");
    let y = write(&mut f, x);
    f.output("y", y);
    library.add(f.finish()?)?;
    Ok(library.instantiate("f").await?)
}

struct Models {
    mlp: [Function; 2],
    digits: Function,
    /// Quadruples, on two devices.
    split: Function,
    /// Never ends.
    endless: Function,
}

impl Models {
    fn start_one(&self, ledger: &Arc<Ledger>) -> Result {
        let (way, x) = (fastrand::u8(..12), fastrand::i64(1..1 << 40));
        match fastrand::usize(..100) {
            0 => {
                let call = self.endless.call_positional([Tensor::scalar(x)]);
                ledger.start(call, way % 3, Box::new(|_| false));
            }
            kind @ 1..10 => {
                let (call, mean) = mlp::call(&self.mlp[usize::from(kind > 2)]);
                ledger.start(call, way, Box::new(move |it| mlp::check(it, mean, [1, 2]).is_ok()));
            }
            10..50 => {
                let rows = fastrand::usize(1..4);
                let ones = [0f32, 0., 0., 14., 16., 2., 0., 0.].repeat(8 * rows);
                let call = self.digits.call([("pixels", Tensor::from_vec([rows, 8, 8], ones)?)]);
                let want = Tensor::from(vec![1i64; rows]);
                ledger.start(call, way, Box::new(move |it| it["digit"] == want));
            }
            _ => {
                let call = self.split.call_positional([Tensor::scalar(x)]);
                ledger.start(call, way, Box::new(move |it| it[0] == Tensor::scalar(4 * x)));
            }
        }
        Ok(())
    }
}

pub async fn run(seconds: u32) -> Result {
    let metrics = PrometheusBuilder::new().set_buckets(&[1e-3, 1.0])?.install_recorder()?;
    let runtime = Runtime::builder().cpus(3).supervision(tireless()).start().await?;
    let (devices, live) = (runtime.devices(), LiveModel::new(mlp::load(&runtime, 1).await?));
    let digits =
        runtime.load(concat!(env!("CARGO_MANIFEST_DIR"), "/examples/digits/model")).await?;
    let plain = live.default_signature()?;
    let quadruple = |f: &mut FunctionBuilder, x| {
        ["CPU:1", "CPU:2"].iter().fold(x, |x, device| f.on(device, |f| f.add(x, x)))
    };
    let endless = |f: &mut FunctionBuilder, x| f.while_loop(x, |f, x| f.equal(x, x), |_, x| x);
    let models = Models {
        mlp: [plain.clone(), plain.batched(Batching::up_to(16)).await?],
        digits: digits.default_signature()?.batched(Batching::up_to(16)).await?,
        split: define(&runtime, quadruple).await?,
        endless: define(&runtime, endless).await?,
    };
    let (ledger, mut pauses, mut changes) = (Arc::new(Ledger::default()), Vec::new(), 0u32);
    for round in 1..=ROUNDS {
        let until = Instant::now() + Duration::from_secs(seconds.into()) / ROUNDS;
        let offer = async {
            let mut ticks = interval(TICK);
            ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
            while ticks.tick().await.into_std() < until {
                (0..CALLS_PER_TICK).try_for_each(|_| models.start_one(&ledger))?;
            }
            Result::Ok(())
        };
        let disturb = async {
            while Instant::now() < until {
                let name = format!("CPU:{}", fastrand::u8(1..3));
                match changes % 5 {
                    0 => live.swap(mlp::load(&runtime, 1 + changes % 2).await?).await?,
                    1 | 3 => devices.crash(&*name, "a drill")?,
                    _ => {
                        devices.remove(&*name).await?;
                        devices.add(&*name).await?;
                    }
                }
                changes += 1;
                metrics.run_upkeep();
                sleep(Duration::from_millis(400)).await;
            }
            Ok(())
        };
        tokio::try_join!(offer, disturb)?;

        let is_quiet = || {
            ledger.outstanding() == 0 && devices.list().iter().all(|it| it.status().in_flight == 0)
        };
        while !is_quiet() && until.elapsed() < Duration::from_secs(30) {
            sleep(TICK).await;
        }
        sleep(Duration::from_millis(300)).await;
        metrics.run_upkeep();
        let (memory, started) = (Memory::of(&runtime), ledger.started.load(SeqCst));
        println!("round {round}: {started} calls, {changes} changes, {memory}");
        if let Some(fault) = ledger.faults.lock().unwrap().first() {
            return Err(format!("a call ended wrongly: {fault:.300}").into());
        }
        if !is_quiet() {
            return Err(format!(
                "{} callbacks are missing, or a place is held",
                ledger.outstanding()
            )
            .into());
        }
        pauses.push(memory.heap);
    }
    println!("every call ended once: {:?}", ledger.ended.lock().unwrap());
    let least = |pauses: &[f64]| pauses.iter().copied().fold(f64::INFINITY, f64::min);
    let growth = least(&pauses[7..]) - least(&pauses[1..4]);
    println!("from rounds 2-4 to rounds 8-10, the heap changed by {growth:+.2} MiB");
    if growth > SLACK { Err("the memory has grown".into()) } else { Ok(()) }
}
