//! Runs the runtime through random clusters, loads and faults in virtual time, and checks its
//! promises. `docs/testing.md` lists them.
//!
//! `cargo run --release --example simulate -- --from 0 --count 1000`

mod checks;
mod functions;
mod play;
mod scenario;

use std::num::NonZero;
use std::panic::catch_unwind;
use std::process::ExitCode;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;

use clap::Parser;
use scenario::Scenario;

#[derive(Parser)]
struct Options {
    /// The first seed
    #[arg(long, default_value_t = 0)]
    from: u64,
    /// How many seeds to run
    #[arg(long, default_value_t = 1000)]
    count: u64,
    /// Print each seed's scenario and message flow
    #[arg(long)]
    flow: bool,
}

#[derive(Default)]
struct Totals {
    seeds: AtomicU64,
    runs: AtomicU64,
    faults: AtomicU64,
    violations: AtomicU64,
}

fn try_seed(seed: u64, prints_flow: bool, totals: &Totals) {
    let scenario = Scenario::draw(seed);
    // A panic has printed its own message.
    let violation = catch_unwind(|| {
        let history = play::play(&scenario);
        if prints_flow {
            println!("{scenario:#?}\n{}", history.flow);
        }
        checks::check(&scenario, &history).err()
    });
    if let Some(violation) = violation.unwrap_or_else(|_| Some("it panicked".to_owned())) {
        println!("seed {seed}: {violation}\n  see it with --from {seed} --count 1 --flow");
        totals.violations.fetch_add(1, Relaxed);
    }
    totals.seeds.fetch_add(1, Relaxed);
    totals.runs.fetch_add(scenario.calls.len() as u64, Relaxed);
    totals.faults.fetch_add(scenario.faults.len() as u64, Relaxed);
}

fn main() -> ExitCode {
    let Options { mut from, mut count, flow } = Options::parse();
    if let Some(seed) =
        std::env::var("TENSORCAST_SEED").ok().and_then(|seed| seed.trim().parse().ok())
    {
        (from, count) = (seed, 1);
    }
    let (totals, taken) = (Totals::default(), AtomicU64::new(0));
    let work = || {
        while totals.violations.load(Relaxed) == 0
            && let offset = taken.fetch_add(1, Relaxed)
            && offset < count
        {
            try_seed(from.wrapping_add(offset), flow, &totals);
        }
    };
    let threads = if flow { 1 } else { thread::available_parallelism().map_or(1, NonZero::get) };
    thread::scope(|scope| (0..threads).for_each(|_| drop(scope.spawn(work))));

    let Totals { seeds, runs, faults, violations } = totals;
    println!("{seeds:?} seeds, {runs:?} runs, {faults:?} faults, {violations:?} violations");
    if violations.into_inner() == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
