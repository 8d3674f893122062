//! TensorFlow Serving's APIs over loopback. `tests/serving/client.py` has the real gRPC client.

#[path = "../../../benches/server/client.rs"]
mod client;
#[cfg(unix)]
mod command;
mod limits;
mod rest;

use std::future::pending;
use std::time::Duration;

use serde_json::Value;
use tensorcast::Runtime;
use tensorcast::repository::{ModelConfig, Repository};
use tensorcast::server::{Api, Listener};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::support::*;
use client::{Grpc, Rest};

/// Serves the fixtures `shop` and `toolbox` until the test ends.
async fn serve(runtime: &Runtime, adjust: impl FnOnce(Api) -> Api) -> (Rest, Grpc) {
    let model = |name| ModelConfig::new(name, fixture("models").join(name)).label("a/b", 1);
    let repository =
        Repository::builder().models(["shop", "toolbox"].map(model)).settle_time(Duration::ZERO);
    let api = adjust(Api::new(repository.start(runtime).await.unwrap()));
    let (rest, grpc) = (listener().await, listener().await);
    let addresses = (rest.1, grpc.1);
    tokio::spawn(rest.0.serve(api.rest(), pending()));
    tokio::spawn(grpc.0.serve(api.grpc(), pending()));
    (Rest::new(&addresses.0), Grpc::connect(&addresses.1).await.unwrap())
}

async fn listener() -> (Listener, String) {
    let listener = Listener::tcp("127.0.0.1:0").await.unwrap();
    let address = listener.address().unwrap().to_string();
    (listener, address)
}

/// Returns the status and the body, of a path after `/v1/models/`.
async fn ask(rest: &Rest, path: &str, body: &str) -> (u16, String) {
    let reply = rest.send(&format!("/v1/models/{path}"), body.to_owned()).await.unwrap();
    (reply.status().as_u16(), reply.into_body())
}

fn parsed(text: &str) -> Value {
    serde_json::from_str(text).unwrap()
}

/// Sends the head of a request whose body has this length.
async fn open(address: &str, path: &str, length: usize, more: &str) -> TcpStream {
    let mut stream = TcpStream::connect(address).await.unwrap();
    let head = format!(
        "POST /v1/models/{path} HTTP/1.1\r\nConnection: close\r\n{more}Content-Length: {length}\r\n\r\n"
    );
    stream.write_all(head.as_bytes()).await.unwrap();
    stream
}

/// Sends the body, and returns the whole reply.
async fn finish(mut stream: TcpStream, body: impl AsRef<[u8]>) -> String {
    stream.write_all(body.as_ref()).await.unwrap();
    let mut reply = String::new();
    stream.read_to_string(&mut reply).await.unwrap();
    reply
}
