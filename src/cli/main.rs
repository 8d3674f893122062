//! The `tensorcast` command. It uses the library's public API and nothing else.

mod bench;
mod choice;
mod device_usage;
mod devices;
mod expect;
mod files;
mod inputs;
mod inspect;
mod monitoring;
mod options;
mod page;
mod plan;
#[cfg(feature = "pjrt")]
mod plugins;
mod precision;
#[cfg(feature = "remote")]
mod remote;
mod report;
mod run;
mod serve;
mod signal;
mod table;
mod trace;
#[cfg(feature = "remote")]
mod worker;

use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Instant;

use clap::{ArgAction, CommandFactory, Parser, Subcommand};
use clap_complete::Shell;
use tensorcast::{Code, Error};
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::FmtSpan;
use tracing_subscriber::prelude::*;

/// Runs TensorFlow SavedModels and frozen graphs, without TensorFlow.
#[derive(Parser)]
#[command(name = "tensorcast", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Log spans and events to stderr; twice for more
    #[arg(short, long, global = true, action = ArgAction::Count)]
    verbose: u8,
}

#[derive(Subcommand)]
enum Command {
    /// Call a model once, and print or save its results
    Run(run::RunCommand),
    /// Show a model's signatures and variables, and every op in it that is not supported
    Inspect(inspect::Inspect),
    /// List the physical and logical devices
    Devices(devices::Devices),
    /// Measure a model's throughput and latency
    Bench(bench::Bench),
    /// Show the error, speed and memory of bf16 and int8 beside f32, on your own inputs
    Precision(precision::PrecisionCommand),
    /// Predict where a model would run, how fast and in how much memory, without running it
    Plan(plan::PlanCommand),
    /// Serve models over TensorFlow Serving's REST and gRPC APIs, with its flags
    Serve(Box<serve::Serve>),
    /// Serve this machine's devices to tensorcast and to TensorFlow, and print the address
    #[cfg(feature = "remote")]
    Worker(worker::Worker),
    /// Print a script that completes these commands in a shell
    Completions {
        /// The shell that will read the script
        shell: Shell,
    },
}

fn main() -> ExitCode {
    let started = Instant::now();
    let Cli { command, verbose } = Cli::parse();
    if verbose > 0 {
        let level = if verbose == 1 { Level::INFO } else { Level::TRACE };
        tracing_subscriber::fmt()
            .with_max_level(level)
            .with_span_events(FmtSpan::CLOSE)
            .with_writer(io::stderr)
            .init();
    } else {
        let filter = match command {
            // A server tells of its versions and its failures, but not of each call.
            Command::Serve(_) => {
                let notices = ["tensorcast::repository", "tensorcast::serve"];
                Targets::new()
                    .with_targets(notices.map(|it| (it, Level::INFO)))
                    .with_default(Level::WARN)
            }
            // Nothing else would show that a plugin has left work to the host.
            _ => Targets::new().with_target("tensorcast::pjrt", Level::WARN),
        };
        tracing_subscriber::fmt()
            .with_target(false)
            .with_writer(io::stderr)
            .finish()
            .with(filter)
            .init();
    }
    let mut tokio = tokio::runtime::Builder::new_multi_thread();
    if let Command::Serve(serve) = &command {
        tokio.worker_threads(serve.network_threads());
    }
    let work = async {
        match command {
            Command::Run(run) => run.execute().await,
            Command::Inspect(inspect) => inspect.execute().await,
            Command::Devices(devices) => devices.execute().await,
            Command::Bench(bench) => bench.execute(started).await,
            Command::Precision(precision) => precision.execute().await,
            Command::Plan(plan) => plan.execute().await,
            Command::Serve(serve) => serve.execute().await,
            #[cfg(feature = "remote")]
            Command::Worker(worker) => worker.execute().await,
            Command::Completions { shell } => Ok(completions(shell)),
        }
    };
    let tokio = tokio.enable_all().build().map_err(|cause| {
        Error::new(Code::ResourceExhausted, format!("cannot start threads: {cause}"))
    });
    let print = |report: String| files::print(|stdout| stdout.write_all(report.as_bytes()));
    match tokio.and_then(|tokio| tokio.block_on(work)).and_then(print) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn completions(shell: Shell) -> String {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "tensorcast", &mut script);
    String::from_utf8_lossy(&script).into_owned()
}
