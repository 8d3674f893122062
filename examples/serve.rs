//! TensorFlow Serving's REST API, mounted beside a service's own routes.
//!
//! ```sh
//! cargo run --release --example serve -- examples/digits/model 127.0.0.1:8080
//! curl --data @examples/digits/samples.json 127.0.0.1:8080/v1/models/digits:predict
//! curl 127.0.0.1:8080/version
//! ```

use axum::Router;
use axum::routing::get;
use tensorcast::repository::{ModelConfig, Repository, Version};
use tensorcast::server::{Api, Listener};
use tensorcast::{Batching, Result, Runtime};

/// Serves a model, or the latest in a folder of numbered versions, until `stop`.
pub async fn serve(listener: Listener, path: &str, stop: impl Future<Output = ()>) -> Result<()> {
    let runtime = Runtime::builder().max_queued(1024).start().await?;
    let digits = ModelConfig::new("digits", path).batching(Batching::up_to(64));
    let repository = Repository::builder().model(digits).start(&runtime).await?;

    let api = Api::new(repository.clone());
    let version = async move || match repository.get("digits", &Version::Latest) {
        Ok(model) => format!("{}\n", model.version()),
        Err(error) => format!("{}\n", error.reason()),
    };
    let routes = Router::new()
        .route("/version", get(version))
        .route_service("/v1/models/{*rest}", api.rest());

    listener.serve(routes, stop).await;
    runtime.shutdown().await;
    Ok(())
}

#[tokio::main]
async fn main() -> Result<()> {
    let argument = |at, default: &str| std::env::args().nth(at).unwrap_or(default.to_owned());
    let (path, address) = (argument(1, "examples/digits/model"), argument(2, "127.0.0.1:8080"));
    let listener = Listener::tcp(&address).await?;
    println!("listening on {address}; Ctrl-C stops");
    let interrupted = async { tokio::signal::ctrl_c().await.expect("cannot listen for Ctrl-C") };
    serve(listener, &path, interrupted).await
}
