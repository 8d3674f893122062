//! The body of a request to either API, which is answered by the `shop` fixture.
#![no_main]

use std::sync::LazyLock;
use std::time::Duration;

use http_body_util::{BodyExt, Full};
use tensorcast::repository::{ModelConfig, Repository};
use tensorcast::server::Api;
use tensorcast::{Code, Runtime, Tensor};
use tensorcast_fuzz::in_fuzz;
use tower_service::Service;

/// An input's first byte picks one of these.
const PATHS: [&str; 10] = [
    "/v1/models/shop:predict",
    "/v1/models/shop:classify",
    "/v1/models/shop:regress",
    "/tensorflow.serving.PredictionService/Predict",
    "/tensorflow.serving.PredictionService/Classify",
    "/tensorflow.serving.PredictionService/Regress",
    "/tensorflow.serving.PredictionService/MultiInference",
    "/tensorflow.serving.PredictionService/GetModelMetadata",
    "/tensorflow.serving.ModelService/GetModelStatus",
    "/grpc.health.v1.Health/Check",
];

static SERVER: LazyLock<(tokio::runtime::Runtime, Api)> = LazyLock::new(|| {
    let tokio = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let api = tokio.block_on(async {
        let runtime = Runtime::builder().threads(1).memory_limit(16 << 20).start().await.unwrap();
        let shop = ModelConfig::new("shop", in_fuzz("../tests/fixtures/models/shop"));
        let repository =
            Repository::builder().model(shop).settle_time(Duration::ZERO).poll_interval(None);
        Api::new(repository.start(&runtime).await.unwrap()).max_request_size(1 << 16)
    });
    (tokio, api)
});

async fn send(api: &Api, path: &str, body: &[u8]) {
    let post =
        |body: Vec<u8>| http::Request::post(path).body(Full::new(std::io::Cursor::new(body)));
    if path.starts_with("/v1") {
        let Ok(request) = post(body.to_vec()) else { return };
        let Ok(reply) = api.rest().call(request).await;
        assert_ne!(reply.status(), 500);
        let text = reply.into_body().collect().await.unwrap().to_bytes();
        tensorcast::json::Request::parse(&text).unwrap();
    } else {
        let framed = [&[0][..], &(body.len() as u32).to_be_bytes(), body].concat();
        let Ok(reply) = api.grpc().call(post(framed).unwrap()).await;
        let status = reply.headers().get("grpc-status");
        assert!(status.is_none_or(|status| *status != (Code::Internal as u8).to_string()));
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let (Some((&choice, body)), (tokio, api)) = (input.split_first(), &*SERVER) else { return };
    match PATHS.get(usize::from(choice)) {
        Some(path) => tokio.block_on(send(api, path, body)),
        None if choice % 2 == 0 => {
            let path = format!("/v1/models/{}", String::from_utf8_lossy(body));
            tokio.block_on(send(api, &path, b"[\"pear\"]"));
        }
        None => {
            if let Some(tensor) = Tensor::from_proto(body).ok().filter(|it| it.len() < 1 << 16) {
                let bytes = tensor.to_proto().unwrap();
                assert_eq!(Tensor::from_proto(&bytes).unwrap().to_proto().unwrap(), bytes);
            }
        }
    }
});
