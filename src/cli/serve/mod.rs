//! `tensorcast serve`.

mod curl;
mod models;
mod ports;
mod unused;
mod values;

use std::io::{self, Write};
use std::num::NonZero;
use std::time::Duration;

use clap::Args;
use futures::FutureExt;
use futures::future::join_all;
use tensorcast::repository::Repository;
use tensorcast::server::read_monitoring_config;
use tensorcast::{CancellationToken, Result, Runtime};

use crate::monitoring::{METRICS_PATH, MonitoringOptions};
use crate::options::RuntimeOptions;
use crate::signal::StopSignal;
use models::ModelFlags;
use ports::PortFlags;
use unused::UnusedFlags;
use values::given;

const MAX_QUEUED: usize = 1024;

#[derive(Args)]
#[command(args_override_self = true, version, after_help = unused::help())]
pub struct Serve {
    /// How many requests of one model may wait before more are shed [default: 1024, or what fills max_enqueued_batches]
    #[arg(long, value_name = "N")]
    max_queued: Option<usize>,
    /// The longest time that requests get to finish after SIGTERM or Ctrl-C
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = humantime::parse_duration)]
    drain_timeout: Duration,
    #[command(flatten)]
    monitoring: MonitoringOptions,
    /// A MonitoringConfig in text, which puts the metrics on the REST port
    #[arg(long = "monitoring_config_file", value_name = "FILE")]
    monitoring_config_file: Option<String>,
    #[command(flatten)]
    models: ModelFlags,
    #[command(flatten)]
    ports: PortFlags,
    #[command(flatten)]
    threads: ThreadFlags,
    #[command(flatten)]
    runtime: RuntimeOptions,
    #[command(flatten)]
    unused: UnusedFlags,
}

/// In each of these flags, 0 leaves the choice to us.
#[derive(Args)]
#[command(next_help_heading = "Threads", rename_all = "snake_case")]
struct ThreadFlags {
    /// Threads for connections, up to the cores available [default: half of the cores]
    #[arg(long, value_name = "N")]
    rest_api_num_threads: Option<usize>,
    /// The same; the APIs share the larger number
    #[arg(long, value_name = "N")]
    grpc_max_threads: Option<usize>,
    /// Compute threads, up to the cores available, unless --threads is given
    #[arg(long, value_name = "N")]
    tensorflow_session_parallelism: Option<usize>,
    /// Times --tensorflow_inter_op_parallelism, the same
    #[arg(long, value_name = "N")]
    tensorflow_intra_op_parallelism: Option<usize>,
    /// Times --tensorflow_intra_op_parallelism, the same
    #[arg(long, value_name = "N")]
    tensorflow_inter_op_parallelism: Option<usize>,
}

fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, NonZero::get)
}

impl ThreadFlags {
    fn compute_threads(&self) -> Option<usize> {
        let [session, intra, inter] = [
            self.tensorflow_session_parallelism,
            self.tensorflow_intra_op_parallelism,
            self.tensorflow_inter_op_parallelism,
        ]
        .map(|count| count.filter(|&count| count > 0));
        if intra.is_some() != inter.is_some() {
            tracing::info!(
                "--tensorflow_intra_op_parallelism and --tensorflow_inter_op_parallelism have no effect unless both are given: one pool of threads does the work of both"
            );
        }
        let product = intra.zip(inter).map(|(intra, inter)| intra.saturating_mul(inter));
        session.or(product).map(|threads| threads.min(cores()))
    }
}

impl Serve {
    pub fn network_threads(&self) -> usize {
        let given = self.threads.rest_api_num_threads.max(self.threads.grpc_max_threads);
        // These threads wake one another, which a request pays for, and the models need cores too.
        given
            .filter(|&threads| threads > 0)
            .map_or(cores().div_ceil(2), |threads| threads.min(cores()))
    }

    pub async fn execute(self) -> Result<String> {
        let mut stop = StopSignal::listen()?;
        self.unused.check()?;
        let is_quick_start = self.models.is_quick_start();
        let (models, ports) = (self.models.read()?, self.ports.read(is_quick_start)?);
        let metrics_path = match given(&self.monitoring_config_file) {
            Some(file) => read_monitoring_config(file)?,
            None => is_quick_start.then(|| METRICS_PATH.to_owned()),
        };
        let monitor = self.monitoring.start(metrics_path.is_some()).await?;
        let routes = monitor.routes(metrics_path.as_deref())?;
        monitor.announce();

        let max_queued = self.max_queued.or(models.max_queued()).unwrap_or(MAX_QUEUED);
        let builder = Runtime::builder().max_queued(max_queued);
        let builder = self
            .threads
            .compute_threads()
            .into_iter()
            .fold(builder, |it, threads| it.threads(threads));
        let start = async {
            let runtime = self.runtime.start_from(builder, true).await?;
            models.start(&runtime).await.map(|repository| (runtime, repository))
        };
        let (runtime, repository): (_, Repository) = tokio::select! {
            started = start => started?,
            () = stop.next() => return Ok(String::new()),
        };

        // As in TensorFlow Serving, the ports open once the models have loaded, which probes rely on.
        let (api, stopping) = (ports.api(repository.clone()), CancellationToken::new());
        let servers = ports.listen(&api, routes, &stopping).await?;
        monitor.set_readiness({
            let api = api.clone();
            move || api.is_ready()
        });
        let mut greeting = String::from_iter(
            servers.iter().map(|it| format!("{} on {}\n", it.protocol, it.address)),
        );
        let example = match servers.iter().find(|it| is_quick_start && it.protocol == "REST") {
            Some(rest) => Some(curl::example(&repository, &rest.address).await?),
            None => None,
        };
        greeting.extend(example.iter().map(|example| format!("{}\n", example.line)));
        // Nobody need be reading stdout.
        let _ = io::stdout().write_all(greeting.as_bytes());

        let served =
            join_all(servers.into_iter().map(|server| tokio::spawn(server.serving))).map(drop);
        tokio::select! {
            () = stop.next() => {}
            () = models.follow_config_file(&repository) => {}
        }
        api.drain();
        stopping.cancel();
        stop.drain(tokio::time::timeout(self.drain_timeout, served)).await;
        runtime.save_state().await?;
        Ok(String::new())
    }
}
