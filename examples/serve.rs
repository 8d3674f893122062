//! The digits model behind HTTP, with batching, deadlines, metrics, swaps and a graceful shutdown.
//!
//! ```sh
//! cargo run --release --example serve -- examples/digits/model 127.0.0.1:8080
//! curl --json '[0,0,0,14,16,2,0,0, ...64 in all]' 127.0.0.1:8080/classify
//! curl -X POST 127.0.0.1:8080/reload
//! curl 127.0.0.1:8080/metrics
//! ```

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use metrics_exporter_prometheus::PrometheusBuilder;
use serde_json::{Value, json};
use tensorcast::{Batching, Code, Error, Function, LiveModel, Runtime, Tensor};
use tokio::net::TcpListener;

type Outcome = Result<(), Box<dyn std::error::Error + Send + Sync>>;

struct App {
    runtime: Runtime,
    /// A model, or a folder of numbered versions.
    path: PathBuf,
    model: LiveModel,
    classify: Function,
    timeout: Duration,
}

struct Failure(Error);

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let status = match self.0.code() {
            Code::InvalidArgument => StatusCode::BAD_REQUEST,
            Code::DeadlineExceeded => StatusCode::GATEWAY_TIMEOUT,
            Code::ResourceExhausted | Code::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        (status, self.0.to_string()).into_response()
    }
}

/// If the client goes away, this future is dropped, and that cancels the call.
async fn classify(
    State(app): State<Arc<App>>,
    Json(pixels): Json<Vec<f32>>,
) -> Result<Json<Value>, Failure> {
    let pixels = Tensor::from_vec([1, 8, 8], pixels)?;
    let outputs = app.classify.call([("pixels", pixels)]).timeout(app.timeout).await?;
    Ok(Json(json!({
        "digit": outputs["digit"].as_slice::<i64>()?[0],
        "confidence": outputs["confidence"].as_slice::<f32>()?[0],
    })))
}

/// If either step fails, the old version serves on.
async fn reload(State(app): State<Arc<App>>) -> Result<String, Failure> {
    app.model.swap(app.runtime.load(&app.path).name("digits").await?).await?;
    Ok(format!("serving {}\n", app.model.current().info().path().display()))
}

/// Serves until `stop`, and gives each call `timeout`.
pub async fn serve(
    listener: TcpListener,
    path: PathBuf,
    timeout: Duration,
    stop: impl Future<Output = ()> + Send + 'static,
) -> Outcome {
    // The recorder comes first: a runtime that starts without one measures nothing.
    let metrics = PrometheusBuilder::new().install_recorder()?;
    let upkeep = metrics.clone();
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(Duration::from_secs(5)).await;
            upkeep.run_upkeep();
        }
    });

    let runtime = Runtime::builder().start().await?;
    let model = LiveModel::new(runtime.load(&path).name("digits").await?);
    let batched = model.default_signature()?.batched(Batching::up_to(64)).await?;
    let app = Arc::new(App { runtime, path, model, classify: batched, timeout });
    let routes = Router::new()
        .route("/classify", post(classify))
        .route("/reload", post(reload))
        .route("/metrics", get(async move || metrics.render()))
        .with_state(app.clone());

    // This stops accepting, and answers the requests that it has.
    axum::serve(listener, routes).with_graceful_shutdown(stop).await?;
    if let Some(app) = Arc::into_inner(app) {
        app.runtime.shutdown().await;
    }
    Ok(())
}

#[tokio::main]
async fn main() -> Outcome {
    let argument = |at, default: &str| std::env::args().nth(at).unwrap_or(default.to_owned());
    let listener = TcpListener::bind(argument(2, "127.0.0.1:8080")).await?;
    println!("listening on {}; Ctrl-C stops", listener.local_addr()?);
    let interrupted = async { tokio::signal::ctrl_c().await.expect("cannot listen for Ctrl-C") };
    let path = argument(1, "examples/digits/model").into();
    serve(listener, path, Duration::from_millis(100), interrupted).await
}
