//! A model behind HTTP, with batching, deadlines, metrics, swaps and a graceful shutdown.
//!
//! ```sh
//! cargo run --release --example serve -- examples/digits/model 127.0.0.1:8080
//! curl --data @examples/digits/samples.json 127.0.0.1:8080/predict
//! curl -X POST 127.0.0.1:8080/reload
//! curl 127.0.0.1:8080/metrics
//! ```
//!
//! A request's `signature_name` may choose any of the model's signatures, even one that writes its
//! variables.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::Bytes;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use metrics_exporter_prometheus::PrometheusBuilder;
use tensorcast::{Batching, Error, Function, LiveModel, Runtime, json};
use tokio::net::TcpListener;

type Outcome = Result<(), Box<dyn std::error::Error + Send + Sync>>;

/// For the metrics, which would otherwise go by the folder.
const NAME: &str = "served";

#[derive(Clone)]
struct App {
    runtime: Runtime,
    /// A model, or a folder of numbered versions.
    path: PathBuf,
    model: LiveModel,
    /// The signatures that can be batched, by name.
    batched: Arc<HashMap<String, Function>>,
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
        let status = StatusCode::from_u16(self.0.code().http_status()).expect("it is a status");
        (status, self.0.to_string()).into_response()
    }
}

/// If the client goes away, this future is dropped, and that cancels the call.
async fn predict(State(app): State<App>, body: Bytes) -> Result<impl IntoResponse, Failure> {
    let request = json::Request::parse(&body)?;
    let plain = match request.signature_name() {
        Some(name) => app.model.signature(name)?,
        None => app.model.default_signature()?,
    };
    let function = app.batched.get(plain.info().name()).unwrap_or(&plain);
    let inputs = request.inputs(function.info().inputs())?;
    let outputs = function.call(inputs).timeout(app.timeout).await?;
    Ok(([(header::CONTENT_TYPE, "application/json")], json::write_outputs(outputs.iter())?))
}

/// If either step fails, the old version serves on.
async fn reload(State(app): State<App>) -> Result<String, Failure> {
    app.model.swap(app.runtime.load(&app.path).name(NAME).await?).await?;
    Ok(format!("serving {}\n", app.model.current().info().path().display()))
}

async fn batch_each(model: &LiveModel) -> HashMap<String, Function> {
    let mut functions = HashMap::new();
    for signature in model.current().info().signatures() {
        let name = signature.name();
        let batched = async { model.signature(name)?.batched(Batching::up_to(64)).await };
        match batched.await {
            Ok(function) => _ = functions.insert(name.to_owned(), function),
            Err(why) => eprintln!("{name} is not batched: {why}"),
        }
    }
    functions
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
    let model = LiveModel::new(runtime.load(&path).name(NAME).await?);
    let batched = Arc::new(batch_each(&model).await);
    let app = App { runtime: runtime.clone(), path, model, batched, timeout };
    let routes = Router::new()
        .route("/predict", post(predict))
        .route("/reload", post(reload))
        .route("/metrics", get(async move || metrics.render()))
        .with_state(app);

    // This stops accepting, and answers the requests that it has.
    axum::serve(listener, routes).with_graceful_shutdown(stop).await?;
    runtime.shutdown().await;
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
