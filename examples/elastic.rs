//! Calls flow while devices join, drain and crash, and none of them fails.
//!
//! `cargo run --release --example elastic [SECONDS]`

use std::io::{IsTerminal, Write, stderr};
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use tensorcast::device::DeviceState;
use tensorcast::{DType, Devices, Function, Result, Runtime, Supervision, Tensor};
use tokio::task::JoinSet;

const CALLERS: usize = 32;
const TICK: Duration = Duration::from_millis(250);

#[derive(Default)]
struct Counts {
    calls: AtomicU64,
    errors: AtomicU64,
}

async fn call_until(end: Instant, classify: Function, pixels: Tensor, counts: Arc<Counts>) {
    while Instant::now() < end {
        let outputs = classify.call([("pixels", pixels.clone())]).await;
        let is_right = outputs.is_ok_and(|outputs| outputs["digit"] == vec![1i64].into());
        if is_right { &counts.calls } else { &counts.errors }.fetch_add(1, Relaxed);
    }
}

/// Makes one change, and says which.
async fn change(devices: &Devices, step: usize) -> Result<String> {
    let (verb, name) = [
        ("joins", "CPU:1"),
        ("joins", "CPU:2"),
        ("crashes", "CPU:1"),
        ("drains", "CPU:2"),
        ("crashes", "CPU:0"),
        ("drains", "CPU:1"),
    ][step % 6];
    match verb {
        "joins" => drop(devices.add(name).await?),
        "drains" => devices.remove(name).await?,
        _ => devices.crash(name, "the example pulled its plug")?,
    }
    Ok(format!("{name} {verb}"))
}

/// Each device with the calls that it has.
fn loads(devices: &Devices) -> String {
    let load = |device: &tensorcast::device::Device| {
        let (id, status) = (device.name().id().unwrap_or_default(), device.status());
        match status.state {
            DeviceState::Serving => format!("CPU:{id}={}", status.in_flight),
            state => format!("CPU:{id}={state:?}"),
        }
    };
    devices.list().iter().map(load).collect::<Vec<_>>().join(" ")
}

#[tokio::main]
async fn main() -> Result<ExitCode> {
    let seconds = std::env::args().nth(1).and_then(|text| text.parse().ok()).unwrap_or(10);
    // The default budget would soon give up on devices that crash this often.
    let forgiving = Supervision::new().restart_budget(5, Duration::from_secs(1));
    let runtime = Runtime::builder().supervision(forgiving).start().await?;
    let digits = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/digits/model");
    let classify = runtime.load(digits).await?.default_signature()?;
    let upright_stroke = [0, 0, 0, 14, 16, 2, 0, 0].repeat(8);
    let pixels = Tensor::from_vec([1, 8, 8], upright_stroke)?.cast(DType::F32)?;

    let (end, counts) =
        (Instant::now() + Duration::from_secs(seconds), Arc::new(Counts::default()));
    let caller = |_| call_until(end, classify.clone(), pixels.clone(), counts.clone());
    let callers: JoinSet<_> = (0..CALLERS).map(caller).collect();
    let line_end = if stderr().is_terminal() { "\x1b[K\r" } else { "\n" };
    for step in (0..).take_while(|_| Instant::now() + TICK < end) {
        let (began, before) = (Instant::now(), counts.calls.load(Relaxed));
        let event = change(runtime.devices(), step).await?;
        tokio::time::sleep(TICK).await;
        let rate = (counts.calls.load(Relaxed) - before) as f64 / began.elapsed().as_secs_f64();
        let (errors, loads) = (counts.errors.load(Relaxed), loads(runtime.devices()));
        let _ =
            write!(stderr(), "{rate:>7.0} calls/s  {errors} errors  {event:<14} {loads}{line_end}");
    }
    callers.join_all().await;
    runtime.shutdown().await;

    let (calls, errors) = (counts.calls.load(Relaxed), counts.errors.load(Relaxed));
    println!("\n{calls} calls, {errors} errors");
    Ok(if errors == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
