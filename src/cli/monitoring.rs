//! Liveness, readiness and Prometheus metrics over HTTP.

use std::io::{self, Write};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::http::{StatusCode, header};
use axum::routing::get;
use clap::Args;
use metrics_exporter_prometheus::{BuildError, Matcher, PrometheusBuilder, PrometheusHandle};
use parking_lot::Mutex;
use tensorcast::server::Listener;
use tensorcast::{Code, Error, Result};

const LIVENESS_PATH: &str = "/healthz";
const READINESS_PATH: &str = "/readyz";
pub const METRICS_PATH: &str = "/metrics";

#[derive(Args)]
pub struct MonitoringOptions {
    /// Serve /healthz, /readyz and /metrics at this address, from the start until the end of a drain
    #[arg(long, value_name = "HOST:PORT")]
    monitor: Option<String>,
}

type Readiness = Box<dyn Fn() -> bool + Send>;

pub struct Monitor {
    metrics: Option<PrometheusHandle>,
    readiness: Arc<Mutex<Readiness>>,
    address: Option<SocketAddr>,
}

impl MonitoringOptions {
    /// This must come before the runtime starts, or the runtime measures nothing.
    pub async fn start(&self, needs_metrics: bool) -> Result<Monitor> {
        let metrics = (needs_metrics || self.monitor.is_some()).then(install_recorder).transpose();
        let metrics = metrics.map_err(|cause| {
            Error::new(Code::Internal, format!("cannot record metrics: {cause}"))
        })?;
        let mut monitor =
            Monitor { metrics, readiness: Arc::new(Mutex::new(Box::new(|| false))), address: None };
        if let Some(address) = &self.monitor {
            let listener = Listener::tcp(address).await?;
            monitor.address = listener.address();
            tokio::spawn(
                listener.serve(monitor.routes(Some(METRICS_PATH))?, std::future::pending()),
            );
        }
        Ok(monitor)
    }
}

fn install_recorder() -> Result<PrometheusHandle, BuildError> {
    let series = |first: f64, factor: f64, count| {
        Vec::from_iter((0..count).map(|at| first * factor.powi(at)))
    };
    let recorder = PrometheusBuilder::new()
        .set_buckets_for_metric(Matcher::Suffix("_seconds".into()), &series(1e-5, 2.0, 24))?
        .set_buckets_for_metric(Matcher::Suffix("_rows".into()), &series(1.0, 2.0, 13))?
        // These are TensorFlow Serving's buckets, in microseconds.
        .set_buckets_for_metric(Matcher::Suffix(":request_latency".into()), &series(10.0, 1.8, 33))?
        .install_recorder()?;
    let upkeep = recorder.clone();
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(Duration::from_secs(1)).await;
            upkeep.run_upkeep();
        }
    });
    Ok(recorder)
}

impl Monitor {
    #[cfg(feature = "remote")]
    pub fn has_metrics(&self) -> bool {
        self.metrics.is_some()
    }

    pub fn set_readiness(&self, is_ready: impl Fn() -> bool + Send + 'static) {
        *self.readiness.lock() = Box::new(is_ready);
    }

    pub fn announce(&self) {
        if let Some(address) = self.address {
            // Nobody need be reading stdout.
            let _ = writeln!(io::stdout(), "monitoring on http://{address}");
        }
    }

    /// The two checks, and the metrics if they have a path.
    pub fn routes(&self, metrics_path: Option<&str>) -> Result<Router> {
        let readiness = self.readiness.clone();
        let ready = async move || match readiness.lock()() {
            true => (StatusCode::OK, "ready\n"),
            false => (StatusCode::SERVICE_UNAVAILABLE, "not ready\n"),
        };
        let routes =
            Router::new().route(LIVENESS_PATH, get("alive\n")).route(READINESS_PATH, get(ready));
        let Some((path, metrics)) = metrics_path.zip(self.metrics.clone()) else {
            return Ok(routes);
        };
        if [LIVENESS_PATH, READINESS_PATH].contains(&path) {
            return Err(Error::new(
                Code::InvalidArgument,
                format!("the metrics cannot be at {path}, which is a health check"),
            ));
        }
        let page =
            async move || ([(header::CONTENT_TYPE, "text/plain; version=0.0.4")], metrics.render());
        let literal = path.replace('{', "{{").replace('}', "}}");
        Ok(routes.without_v07_checks().route(&literal, get(page)))
    }
}
