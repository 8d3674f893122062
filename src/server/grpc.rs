//! gRPC's paths, deadlines and framing. The methods themselves are in `rpcs` and `health`.

use std::convert::Infallible;
use std::future::ready;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes};
use flate2::bufread::{GzDecoder, ZlibDecoder};
use futures::future::BoxFuture;
use futures::{Stream, StreamExt, stream};
use http::{HeaderMap, Request, Response, header};
use tonic::Status;
use tonic::codec::{EncodeBody, EncodeBuf, Encoder};

use super::exchange::{Exchange, Failure, deadline_after};
use super::limits::Reservation;
use super::rpcs::{Method, Rpc};
use super::{Api, Body, health};
use crate::error::{Result, error};

/// A message comes after a flag for compression, and its length.
const PREFIX_BYTES: usize = 5;

/// TensorFlow Serving's gRPC API, as a `tower::Service` that is always ready. It must be served
/// over HTTP/2. Dropping a request's future cancels its call.
#[derive(Clone, Debug)]
pub struct GrpcService(pub(super) Arc<Api>);

impl<B: http_body::Body<Data: Send, Error: Send> + Send + 'static>
    tower_service::Service<Request<B>> for GrpcService
{
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Response<Body>, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let api = self.0.clone();
        Box::pin(async move {
            Ok(route(api, request).await.unwrap_or_else(|Failure { error, .. }| {
                Status::new((error.code() as i32).into(), error.reason()).into_http()
            }))
        })
    }
}

async fn route(
    api: Arc<Api>,
    request: Request<impl http_body::Body>,
) -> Result<Response<Body>, Failure> {
    let (head, body) = request.into_parts();
    let (deadline, message) =
        (deadline_after(timeout(&head.headers)), read_message(&api, &head.headers, body));
    let (name, method) = match head.uri.path() {
        health::CHECK => {
            return Ok(replies(stream::iter([health::check(&api, message.await?.0)?])));
        }
        health::WATCH => return Ok(replies(health::watch(api.clone(), message.await?.0)?)),
        path => Method::at(path).ok_or_else(|| error!(Unimplemented, "{path} is not served"))?,
    };
    let mut exchange = Exchange::begin(&api, "GRPC");
    exchange.method = name;
    let outcome = async {
        let (message, reservation) = message.await?;
        Rpc { exchange: &mut exchange, message, reservation, deadline }.run(method).await
    };
    let outcome = outcome.await;
    exchange.end(&outcome);
    Ok(replies(stream::once(ready(outcome?))))
}

/// The client's `grpc-timeout`: a number, and a letter for its unit.
fn timeout(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get("grpc-timeout")?.to_str().ok()?;
    let (count, unit) = text.split_at(text.len().checked_sub(1)?);
    let unit = match unit {
        "H" => Duration::from_hours(1),
        "M" => Duration::from_mins(1),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    unit.checked_mul(count.parse().ok()?)
}

/// Reads a request's only message.
async fn read_message(
    api: &Api,
    headers: &HeaderMap,
    body: impl http_body::Body,
) -> Result<(Bytes, Reservation), Failure> {
    let announced =
        |start: &[u8]| start.get(1..PREFIX_BYTES).map_or(0, |mut length| length.get_u32() as usize);
    let (mut message, reservation) = api.limits.read(body, announced).await?;
    if message.len() != PREFIX_BYTES + announced(&message) {
        return Err(error!(InvalidArgument, "the request is not one whole message").into());
    }
    let is_compressed = message.split_to(PREFIX_BYTES)[0] != 0;
    match headers.get("grpc-encoding").map(|name| name.as_bytes()) {
        _ if !is_compressed => Ok((message, reservation)),
        Some(b"gzip") => reservation.inflate(GzDecoder::new(message.reader())).await,
        Some(b"deflate") => reservation.inflate(ZlibDecoder::new(message.reader())).await,
        _ => Err(error!(Unimplemented, "only gzip and deflate can be decompressed").into()),
    }
}

fn replies(messages: impl Stream<Item = Vec<u8>> + Send + 'static) -> Response<Body> {
    let framed =
        EncodeBody::new_server(Serialized, messages.map(Ok), None, Default::default(), None);
    let response =
        Response::builder().header(header::CONTENT_TYPE, tonic::metadata::GRPC_CONTENT_TYPE);
    response.body(Body(tonic::body::Body::new(framed))).expect("the header is valid")
}

/// Encodes a message that is serialized already.
struct Serialized;

impl Encoder for Serialized {
    type Item = Vec<u8>;
    type Error = Status;

    fn encode(&mut self, message: Vec<u8>, out: &mut EncodeBuf<'_>) -> Result<(), Status> {
        out.put_slice(&message);
        Ok(())
    }
}
