//! TensorFlow Serving's REST and gRPC APIs, for the models of a [`Repository`]. The module needs the
//! cargo feature `server`, and its futures need tokio.
//!
//! Each API is a `tower::Service`, to mount beside your own routes or to give to a [`Listener`].
//! `tensorcast serve` is this module on the command line.
//!
//! ```
//! use tensorcast::Runtime;
//! use tensorcast::repository::{ModelConfig, Repository};
//! use tensorcast::server::{Api, Listener};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> tensorcast::Result<()> {
//! let runtime = Runtime::builder().start().await?;
//! let digits = ModelConfig::new("digits", "examples/digits/model");
//! let api = Api::new(Repository::builder().model(digits).start(&runtime).await?);
//! let routes = axum::Router::new()
//!     .route("/hello", axum::routing::get("hello"))
//!     .route_service("/v1/models/{*rest}", api.rest());
//! # let stop = async {};
//! Listener::tcp("127.0.0.1:0").await?.serve(routes, stop).await;
//! # Ok(())
//! # }
//! ```

mod authority;
mod body;
mod connection;
mod exchange;
mod grpc;
mod health;
mod limits;
mod listener;
mod metadata;
mod monitoring;
mod rest;
mod rest_path;
mod rpcs;
mod tls;

use std::sync::Arc;
use std::time::Duration;

use tokio_util::sync::CancellationToken;

pub use body::Body;
pub use grpc::GrpcService;
pub use listener::Listener;
pub use monitoring::read_monitoring_config;
pub use rest::RestService;
pub use tls::Tls;

use crate::repository::Repository;
use limits::Limits;

/// The options of both APIs, from which their services are made. Set the options first. Clones and
/// their services share one limit on the memory of requests, and are [drained](Self::drain) together.
#[derive(Clone, Debug)]
#[must_use]
pub struct Api {
    repository: Repository,
    limits: Limits,
    rest_timeout: Option<Duration>,
    allows_any_origin: bool,
    allows_reload: bool,
    packs_tensors: bool,
    draining: CancellationToken,
}

impl Api {
    /// Serves the repository's models.
    pub fn new(repository: Repository) -> Self {
        Self {
            repository,
            limits: Limits::default(),
            rest_timeout: Some(Duration::from_secs(30)),
            allows_any_origin: false,
            allows_reload: false,
            packs_tensors: false,
            draining: CancellationToken::new(),
        }
    }

    /// The size in bytes of the largest request, by default 256 MiB. The requests in progress may
    /// take four times as much together, or 64 MiB if that is more, and further ones are shed.
    pub fn max_request_size(mut self, bytes: u64) -> Self {
        self.limits.request_bytes = bytes.try_into().unwrap_or(usize::MAX);
        self
    }

    /// How long a client may pause while it sends a request's body, by default 10 s. After that
    /// much time, the body must also have come at 16 KiB a second.
    pub fn read_timeout(mut self, timeout: Duration) -> Self {
        self.limits.read_timeout = timeout;
        self
    }

    /// The deadline of each REST request, from when its body has come. The default is 30 s. A gRPC
    /// request has the deadline that its client gives.
    pub fn rest_timeout(self, timeout: Option<Duration>) -> Self {
        Self { rest_timeout: timeout, ..self }
    }

    /// Whether REST replies have the CORS headers that let any web page read them. They do not by
    /// default.
    pub fn cors(self, on: bool) -> Self {
        Self { allows_any_origin: on, ..self }
    }

    /// Whether `HandleReloadConfigRequest` is served. It is not by default, since it lets any client
    /// have any folder loaded.
    pub fn allow_reload(self, on: bool) -> Self {
        Self { allows_reload: on, ..self }
    }

    /// Whether gRPC replies have their values in `tensor_content`, which is quicker for large
    /// tensors. By default they are in the list for their dtype, such as `float_val`.
    pub fn tensor_content(self, on: bool) -> Self {
        Self { packs_tensors: on, ..self }
    }

    /// The REST API, whose paths start with `/v1/models/`.
    pub fn rest(&self) -> RestService {
        RestService(Arc::new(self.clone()))
    }

    /// The gRPC services `tensorflow.serving.PredictionService`, `tensorflow.serving.ModelService`
    /// and `grpc.health.v1.Health`.
    pub fn grpc(&self) -> GrpcService {
        GrpcService(Arc::new(self.clone()))
    }

    /// Whether the repository [is ready](Repository::is_ready), and draining has not begun.
    pub fn is_ready(&self) -> bool {
        !self.draining.is_cancelled() && self.repository.is_ready()
    }

    /// Makes health checks fail from now on, and ends their streams. Requests are still answered.
    pub fn drain(&self) {
        self.draining.cancel();
    }
}
