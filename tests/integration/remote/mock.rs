//! A worker that answers as no real one does.

use std::convert::Infallible;

use bytes::Bytes;
use http::HeaderMap;
use http_body_util::StreamBody;
use hyper::body::Frame;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tensorcast::Code;
use tokio::net::{TcpListener, TcpStream};

use super::*;
use crate::functions::apply;
use crate::support::*;

/// A refusal whose details are not base64, in the headers or else in the trailers.
fn malformed(is_in_trailers: bool) -> http::Response<tonic::body::Body> {
    let status = [("grpc-status", "7"), ("grpc-message", "no"), ("grpc-status-details-bin", "?!")];
    let status = status.map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()));
    let (mut headers, mut frames) = (HeaderMap::from_iter(status), Vec::new());
    if is_in_trailers {
        frames.push(Ok::<_, Infallible>(Frame::<Bytes>::trailers(std::mem::take(&mut headers))));
    }
    let body = tonic::body::Body::new(StreamBody::new(futures::stream::iter(frames)));
    let mut response = http::Response::new(body);
    *response.headers_mut() = headers;
    response
}

/// Serves one connection. It refuses every way of calling a function, and passes the rest to the worker.
async fn refusing_calls(worker: String, is_in_trailers: bool) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    tokio::spawn(async move {
        let far = TokioIo::new(TcpStream::connect(worker).await.unwrap());
        let (sender, connection) =
            hyper::client::conn::http2::handshake(TokioExecutor::new(), far).await.unwrap();
        tokio::spawn(connection);
        let answer = move |request: http::Request<hyper::body::Incoming>| {
            let (mut sender, path) = (sender.clone(), request.uri().path().to_owned());
            async move {
                if path.ends_with("Exchange") || path.ends_with("RunComponentFunction") {
                    return Ok(malformed(is_in_trailers));
                }
                sender.send_request(request).await.map(|reply| reply.map(tonic::body::Body::new))
            }
        };
        let near = TokioIo::new(listener.accept().await.unwrap().0);
        let server = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
        drop(server.serve_connection(near, service_fn(answer)).await);
    });
    address
}

#[tokio::test]
async fn a_status_with_malformed_details_is_an_ordinary_error() {
    for is_in_trailers in [false, true] {
        let (served, client) = (Served::start().await, runtime().await);
        client.connect(refusing_calls(served.address(), is_in_trailers).await).await.unwrap();
        let handle = client.devices().put(CPUS[0], large(1)).await.unwrap();
        let double = doubler(&client, WORKERS).await;
        for _ in 0..3 {
            assert_fails(apply(&double, 1).await, Code::PermissionDenied, &[CPUS[0], "no"]);
        }
        assert_eq!(handle.fetch().await.unwrap(), large(1));
    }
}
