//! Runs the runtime through random clusters, loads and faults in virtual time, and checks its
//! promises. `docs/testing.md` lists them.
//!
//! `cargo run --release --example simulate -- --from 0 --count 1000`

mod checks;
mod functions;
mod history;
mod play;
mod scenario;
mod stage;
mod tallies;

use std::num::NonZero;
use std::panic::catch_unwind;
use std::process::ExitCode;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;

use clap::Parser;
use scenario::Scenario;
use tensorcast::Code;
use tensorcast::testkit::Kind;

/// What the summary shows, as evidence that the seeds reach it.
const COUNTED: [Kind; 6] = [
    Kind::BatchStarted,
    Kind::Swapped,
    Kind::Snapshot,
    Kind::Compacted,
    Kind::Recovered,
    Kind::Replayed,
];

#[derive(Parser)]
struct Options {
    /// The first seed
    #[arg(long, default_value_t = 0)]
    from: u64,
    /// How many seeds to run
    #[arg(long, default_value_t = 1000)]
    count: u64,
    /// How often a call is retried after a crash [default: the runtime's]
    #[arg(long)]
    retries: Option<u32>,
    /// Go on after a violation
    #[arg(long)]
    keep_going: bool,
    /// Print each seed's scenario and message flow
    #[arg(long)]
    flow: bool,
}

#[derive(Default)]
struct Totals {
    seeds: AtomicU64,
    runs: AtomicU64,
    faults: AtomicU64,
    /// How often each of [`COUNTED`] has happened.
    events: [AtomicU64; COUNTED.len()],
    shed: AtomicU64,
    violations: AtomicU64,
}

fn try_seed(scenario: Scenario, prints_flow: bool, totals: &Totals) {
    let seed = scenario.seed;
    // A panic has printed its own message.
    let violation = catch_unwind(|| {
        let history = play::play(&scenario);
        if prints_flow {
            println!("{scenario:#?}\n{}", history.flow);
        }
        for (kind, total) in COUNTED.iter().zip(&totals.events) {
            total.fetch_add(history.flow.count(*kind) as u64, Relaxed);
        }
        totals.shed.fetch_add(
            history.flow.count(Kind::Done.failing(Code::ResourceExhausted)) as u64,
            Relaxed,
        );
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
    let Options { mut from, mut count, retries, keep_going, flow } = Options::parse();
    if let Some(seed) =
        std::env::var("TENSORCAST_SEED").ok().and_then(|seed| seed.trim().parse().ok())
    {
        (from, count) = (seed, 1);
    }
    let (totals, taken) = (Totals::default(), AtomicU64::new(0));
    let work = || {
        while (keep_going || totals.violations.load(Relaxed) == 0)
            && let offset = taken.fetch_add(1, Relaxed)
            && offset < count
        {
            try_seed(
                Scenario { retries, ..Scenario::draw(from.wrapping_add(offset)) },
                flow,
                &totals,
            );
        }
    };
    let threads = if flow { 1 } else { thread::available_parallelism().map_or(1, NonZero::get) };
    thread::scope(|scope| (0..threads).for_each(|_| drop(scope.spawn(work))));

    let Totals { seeds, runs, faults, events, shed, violations } = totals;
    COUNTED.iter().zip(events).for_each(|(kind, total)| print!("{total:?} {kind:?}, "));
    println!("{shed:?} refused");
    println!("{seeds:?} seeds, {runs:?} runs, {faults:?} faults, {violations:?} violations");
    if violations.into_inner() == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
