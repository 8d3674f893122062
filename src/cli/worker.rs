//! `tensorcast worker`.

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;
use clap::Args;
use tensorcast::Result;

use crate::monitoring::MonitoringOptions;
use crate::options::RuntimeOptions;
use crate::signal::StopSignal;

#[derive(Args)]
pub struct Worker {
    /// The address to listen on; port 0 takes any free one
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:2222")]
    listen: String,
    /// Serve TLS with this certificate chain (PEM)
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The certificate's private key (PEM)
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Listen beyond loopback even without TLS and a token, as stock clients need
    #[arg(long)]
    insecure: bool,
    /// An address that the worker may dial for tensors, or "none"; repeatable [default: loopback,
    /// if it listens there]
    #[arg(long, value_name = "HOST[:PORT]")]
    allow_peer: Option<Vec<String>>,
    /// The largest request that the worker takes
    #[arg(long, value_name = "SIZE", default_value = "1GiB")]
    max_message_size: ByteSize,
    /// How many clients the worker serves at once
    #[arg(long, value_name = "N", default_value = "1024")]
    max_contexts: usize,
    /// Free what a client holds once it has been silent this long
    #[arg(long, value_name = "TIME", default_value = "1h", value_parser = humantime::parse_duration)]
    idle_timeout: Duration,
    /// The longest time that the worker waits for its clients after SIGTERM or Ctrl-C
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = humantime::parse_duration)]
    drain_timeout: Duration,
    #[command(flatten)]
    monitoring: MonitoringOptions,
    #[command(flatten)]
    runtime: RuntimeOptions,
}

impl Worker {
    pub async fn execute(self) -> Result<String> {
        let mut credentials = self.runtime.remote.credentials()?;
        if let Some((chain, key)) = self.tls_cert.zip(self.tls_key) {
            credentials = credentials.identity(chain, key)?;
        }
        let mut builder = tensorcast::worker::Worker::builder()
            .listen(self.listen)
            .credentials(credentials)
            .max_message_size(self.max_message_size.as_u64())
            .max_contexts(self.max_contexts)
            .idle_timeout(self.idle_timeout)
            .drain_timeout(self.drain_timeout);
        if self.insecure {
            builder = builder.insecure();
        }
        if let Some(peers) = self.allow_peer {
            builder = builder.allow_peers(peers.into_iter().filter(|peer| peer != "none"));
        }
        let mut stop = StopSignal::listen()?;
        let monitor = self.monitoring.start(false).await?;
        let runtime = self.runtime.start().await?;
        let worker = builder.start(&runtime).await?;
        monitor.set_readiness(|| true);
        // Write errors are ignored, since nobody need be reading stdout.
        let _ = writeln!(io::stdout(), "{}", worker.address());
        monitor.announce();
        tokio::select! {
            () = stop.next() => {}
            () = report(&worker), if monitor.has_metrics() => {}
        }
        monitor.set_readiness(|| false);
        stop.drain(worker.shutdown()).await;
        Ok(String::new())
    }
}

/// Keeps the worker's own metrics up to date.
async fn report(worker: &tensorcast::worker::Worker) {
    loop {
        let status = worker.status();
        metrics::gauge!("tensorcast_worker_contexts").set(status.contexts as f64);
        metrics::gauge!("tensorcast_worker_handles").set(status.handles as f64);
        metrics::gauge!("tensorcast_worker_functions").set(status.functions as f64);
        metrics::gauge!("tensorcast_worker_operations_in_flight").set(status.in_flight as f64);
        metrics::counter!("tensorcast_worker_received_bytes_total").absolute(status.bytes_received);
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}
