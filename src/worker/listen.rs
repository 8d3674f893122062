//! From sockets to methods: TLS, HTTP/2, the token, and gRPC's framing.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll};
use std::time::Duration;

use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt, TryStreamExt};
use http_body_util::StreamBody;
use hyper::body::{Frame, Incoming};
use hyper::server::conn::http2::Builder;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use prost::encoding::{WireType, encode_key, encode_varint, key_len};
use prost::{Message, length_delimiter_len};
use tokio::net::{TcpListener, TcpStream};
use tokio::select;
use tokio::time::{sleep, timeout};
use tonic::body::Body;
use tonic::codec::Codec;
use tonic::server::Grpc;
use tonic::{Request, Response, Status, Streaming};
use tonic_prost::ProstCodec;

use super::service::Service;
use super::{exchange, queue};
use crate::error::{Result, error};
use crate::proto::eager::{Empty, method};
use crate::remote::wire::{FRAME_BYTES, MAX_MESSAGE_BYTES, WINDOW_BYTES, to_status};
use crate::remote::{Credentials, Socket};

/// A connection is closed unless it makes a request that is let in within this time.
const GREETING: Duration = Duration::from_secs(10);
/// A component can have a `RecvTensor` waiting for each edge that leaves it.
const MAX_STREAMS: u32 = 4096;

pub async fn accept(listener: TcpListener, credentials: Credentials, service: Arc<Service>) {
    let accept_all = async {
        loop {
            let seat = service.connections.clone().acquire_owned().await;
            match listener.accept().await {
                Ok((stream, peer)) => {
                    let served = serve(stream, credentials.clone(), service.clone());
                    tokio::spawn(served.map(move |outcome| {
                        drop(seat);
                        outcome.inspect_err(
                            |error| tracing::debug!(%error, %peer, "a connection has failed"),
                        )
                    }));
                }
                // Most likely there is no descriptor to spare, for now.
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a connection");
                    sleep(Duration::from_millis(100)).await;
                }
            }
        }
    };
    service.stopped.run_until_cancelled(accept_all).await;
}

async fn serve(
    stream: TcpStream,
    credentials: Credentials,
    service: Arc<Service>,
) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
    stream.set_nodelay(true)?;
    let socket: Box<dyn Socket> = match &credentials.acceptor {
        Some(acceptor) => Box::new(timeout(GREETING, acceptor.accept(stream)).await??),
        None => Box::new(stream),
    };
    let (is_known, stopped) = (AtomicBool::new(false), service.stopped.clone());
    let answer = |request: http::Request<Incoming>| {
        let is_admitted = credentials.admits(request.headers().get(http::header::AUTHORIZATION));
        is_known.fetch_or(is_admitted, Relaxed);
        let service = service.clone();
        async move {
            Ok::<_, Infallible>(match is_admitted {
                true => route(service, request).await,
                false => {
                    Status::unauthenticated("the worker's token is missing or wrong").into_http()
                }
            })
        }
    };
    let connection = Builder::new(TokioExecutor::new())
        .timer(TokioTimer::new())
        .initial_stream_window_size(WINDOW_BYTES)
        .initial_connection_window_size(4 * WINDOW_BYTES)
        .max_frame_size(FRAME_BYTES)
        .max_send_buf_size(WINDOW_BYTES as usize)
        .max_concurrent_streams(MAX_STREAMS)
        .max_pending_accept_reset_streams(MAX_STREAMS as usize)
        .auto_date_header(false)
        // For a client whose machine has vanished.
        .keep_alive_interval(Duration::from_secs(300))
        .keep_alive_timeout(Duration::from_secs(600))
        .serve_connection(TokioIo::new(socket), hyper::service::service_fn(answer));
    let mut connection = pin!(connection);
    let stranger = async {
        sleep(GREETING).await;
        if is_known.load(Relaxed) {
            std::future::pending().await
        }
    };
    select! {
        outcome = &mut connection => return Ok(outcome?),
        () = stranger => return Ok(()),
        () = stopped.cancelled() => connection.as_mut().graceful_shutdown(),
    }
    Ok(connection.await?)
}

async fn route(service: Arc<Service>, request: http::Request<Incoming>) -> http::Response<Body> {
    let (uri, service) = (request.uri().clone(), &service);
    let call = Call { request, limit: service.limits.message_bytes };
    match uri.path() {
        method::GET_STATUS => call.unary(async |Empty {}| service.list_devices()).await,
        method::RECV_TENSOR => {
            let reply = recv_tensor(service, call).await;
            reply.unwrap_or_else(Status::into_http)
        }
        method::CREATE_CONTEXT => call.unary(async |request| service.create_context(request)).await,
        method::UPDATE_CONTEXT => call.unary(async |request| service.update_context(request)).await,
        method::KEEP_ALIVE => call.unary(async |request| service.keep_alive(request)).await,
        method::CLOSE_CONTEXT => call.unary(async |request| service.close_context(request)).await,
        method::WAIT_QUEUE_DONE => {
            call.unary(|request| queue::wait_until_done(service, request)).await
        }
        method::ENQUEUE => call.unary(|request| queue::enqueue(service, request)).await,
        method::RUN_COMPONENT => call.unary(|request| queue::run_component(service, request)).await,
        method::STREAMING_ENQUEUE => {
            call.streaming(|requests| queue::stream(service.clone(), requests)).await
        }
        method::EXCHANGE => {
            call.streaming(|requests| exchange::serve(service.clone(), requests)).await
        }
        other => to_status(&error!(
            Unimplemented,
            "{other} is not served: a tensorcast worker serves eager clients only"
        ))
        .into_http(),
    }
}

/// tonic would copy the tensor into a buffer of its own. Here its elements follow the rest of the reply
/// as they are, in a second value of the same field, which protobuf merges with the first.
async fn recv_tensor(service: &Service, call: Call) -> Result<http::Response<Body>, Status> {
    let decoder = ProstCodec::<Empty, _>::default().decoder();
    let mut requests =
        Streaming::new_request(decoder, call.request.into_body(), None, Some(call.limit));
    let request =
        requests.message().await?.ok_or_else(|| Status::internal("the request is missing"))?;
    let mut reply = service.recv_tensor(request).await.map_err(|error| to_status(&error))?;

    let elements = reply.tensor.as_mut().map(|tensor| std::mem::take(&mut tensor.tensor_content));
    let (elements, mut rest) = (elements.unwrap_or_default(), reply.encode_to_vec());
    if !elements.is_empty() {
        let (tensor, content, length) = (1, 4, elements.len());
        for (field, length) in
            [(tensor, key_len(content) + length_delimiter_len(length) + length), (content, length)]
        {
            encode_key(field, WireType::LengthDelimited, &mut rest);
            encode_varint(length as u64, &mut rest);
        }
    }
    let head = [&[0][..], &((rest.len() + elements.len()) as u32).to_be_bytes(), &rest].concat();
    let mut trailers = http::HeaderMap::new();
    Status::ok("").add_header(&mut trailers)?;
    let data =
        [head.into(), elements].into_iter().filter(|bytes| !bytes.is_empty()).map(Frame::data);
    let frames =
        futures::stream::iter(data.chain([Frame::trailers(trailers)]).map(Ok::<_, Status>));
    let response = http::Response::builder().header(http::header::CONTENT_TYPE, "application/grpc");
    Ok(response.body(Body::new(StreamBody::new(frames))).expect("the header is valid"))
}

struct Call {
    request: http::Request<Incoming>,
    limit: usize,
}

fn codec<Q, A>(limit: usize) -> Grpc<ProstCodec<A, Q>>
where
    Q: Message + Default + 'static,
    A: Message + 'static,
{
    Grpc::new(ProstCodec::default())
        .apply_max_message_size_config(Some(limit), Some(MAX_MESSAGE_BYTES))
}

impl Call {
    async fn unary<Q, A, F>(self, handle: impl FnOnce(Q) -> F) -> http::Response<Body>
    where
        Q: Message + Default + 'static,
        A: Message + 'static,
        F: Future<Output = Result<A>>,
    {
        let respond =
            |outcome: Result<A>| outcome.map(Response::new).map_err(|error| to_status(&error));
        let handle = |request: Request<Q>| handle(request.into_inner()).map(respond);
        codec(self.limit).unary(Once(Some(handle)), self.request).await
    }

    async fn streaming<Q, A>(
        self,
        handle: impl FnOnce(Streaming<Q>) -> BoxStream<'static, Result<A>> + Send,
    ) -> http::Response<Body>
    where
        Q: Message + Default + 'static,
        A: Message + 'static,
    {
        let handle = |requests: Request<Streaming<Q>>| {
            let replies = handle(requests.into_inner()).map_err(|error| to_status(&error));
            std::future::ready(Ok::<_, Status>(Response::new(replies.boxed())))
        };
        codec(self.limit).streaming(Once(Some(handle)), self.request).await
    }
}

/// The service of one request.
struct Once<H>(Option<H>);

impl<Q, A, F, H> tower_service::Service<Q> for Once<H>
where
    H: FnOnce(Q) -> F,
    F: Future<Output = Result<A, Status>>,
{
    type Response = A;
    type Error = Status;
    type Future = F;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Status>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Q) -> F {
        self.0.take().expect("tonic calls it once")(request)
    }
}
