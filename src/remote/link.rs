//! A gRPC connection to one address, which is dialled again if it has closed.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use futures::future::BoxFuture;
use futures::{FutureExt, Stream, StreamExt, TryFutureExt};
use http::uri::PathAndQuery;
use http::{HeaderValue, Uri};
use http_body_util::{BodyStream, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::client::conn::http2::{Builder, SendRequest};
use hyper_util::rt::TokioIo;
use prost::Message;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::sync::Mutex;
use tokio::time::{sleep, timeout};
use tokio_rustls::rustls::pki_types::ServerName;
use tokio_util::sync::CancellationToken;
use tonic::body::Body;
use tonic::client::Grpc;
use tonic::{Request, Status, Streaming};
use tonic_prost::ProstCodec;

use super::monitored::MonitoredStream;
use super::wire::{
    FRAME_BYTES, MAX_MESSAGE_BYTES, WINDOW_BYTES, ensure_fits, from_status, to_status,
};
use super::{Address, Credentials};
use crate::error::{Error, Result, ensure, error};
use crate::proto::eager::{Empty, method};
use crate::tensor::Reservation;

/// The number of intervals into which a silence timeout is divided. Silence is counted in intervals
/// rather than by the clock, so that a pause of our own process is not blamed on the peer.
pub const SILENCE_INTERVALS: u32 = 8;

/// A stream with or without TLS.
pub trait Socket: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Socket for T {}

/// A link's methods must run on a network thread. Dropping a link closes the connection.
pub struct Link {
    pub address: Address,
    credentials: Credentials,
    dial_timeout: Duration,
    connection: Mutex<Option<SendRequest<Body>>>,
    tasks: UntilClosed,
    signs_of_life: Arc<AtomicU64>,
}

impl Link {
    pub fn new(address: Address, credentials: Credentials, dial_timeout: Duration) -> Self {
        let (connection, tasks, signs_of_life) = Default::default();
        Self { address, credentials, dial_timeout, connection, tasks, signs_of_life }
    }

    pub async fn call<Q, A>(&self, method: &'static str, request: Q) -> Result<A>
    where
        Q: Message + 'static,
        A: Message + Default + 'static,
    {
        self.call_counted(method, request, Vec::new()).await
    }

    /// Makes a call. Each of the `charges` grows by the length of the reply before the reply is
    /// read.
    pub async fn call_counted<Q, A>(
        &self,
        method: &'static str,
        request: Q,
        charges: Vec<Arc<Reservation>>,
    ) -> Result<A>
    where
        Q: Message + 'static,
        A: Message + Default + 'static,
    {
        ensure_fits("a request", request.encoded_len())?;
        let (mut client, path) = (self.client(charges).await?, PathAndQuery::from_static(method));
        let reply = client.unary(Request::new(request), path, ProstCodec::default()).await;
        reply.map(tonic::Response::into_inner).map_err(|status| from_status(&status))
    }

    pub async fn stream<Q, A>(
        &self,
        method: &'static str,
        requests: impl Stream<Item = Q> + Send + 'static,
    ) -> Result<Streaming<A>>
    where
        Q: Message + 'static,
        A: Message + Default + 'static,
    {
        let (mut client, path) =
            (self.client(Vec::new()).await?, PathAndQuery::from_static(method));
        let replies = client.streaming(Request::new(requests), path, ProstCodec::default()).await;
        replies.map(tonic::Response::into_inner).map_err(|status| from_status(&status))
    }

    /// Returns a count that grows whenever the peer shows life.
    pub fn signs_of_life(&self) -> u64 {
        self.signs_of_life.load(Relaxed)
    }

    /// Asks the peer for a sign of life. The reply is always an error, which is ignored.
    pub async fn ping(&self) {
        drop(self.call::<_, Empty>(method::PING, Empty {}).await);
    }

    /// Returns once the peer has shown no life for `silence_timeout`, although it was pinged.
    pub async fn silence(&self, silence_timeout: Duration) -> Error {
        let (interval, mut signs, mut silent_intervals) =
            (silence_timeout / SILENCE_INTERVALS, self.signs_of_life(), 0);
        while silent_intervals < SILENCE_INTERVALS - 1 {
            let pause = sleep(interval);
            if silent_intervals > 0 {
                drop(timeout(interval, self.ping()).await);
            }
            pause.await;
            let before = std::mem::replace(&mut signs, self.signs_of_life());
            silent_intervals = if signs == before { silent_intervals + 1 } else { 0 };
        }
        error!(Unavailable, "it has not responded for {silence_timeout:?}")
    }

    /// Makes the next call dial again. Calls in progress keep the old connection.
    pub async fn reset_connection(&self) {
        self.connection.lock().await.take();
    }

    /// Closes the link for good. Any thread may call this method.
    pub fn close(&self) {
        self.tasks.0.cancel();
    }

    async fn client(&self, charges: Vec<Arc<Reservation>>) -> Result<Grpc<RequestSender>> {
        let mut connection = self.connection.lock().await;
        let requests = match connection.clone().filter(|requests| !requests.is_closed()) {
            Some(requests) => requests,
            None => {
                let dialled = timeout(self.dial_timeout, self.dial()).await;
                let late = |_| error!(Unavailable, "no answer came within {:?}", self.dial_timeout);
                connection.insert(dialled.map_err(late)??).clone()
            }
        };
        let scheme = if self.credentials.connector.is_some() { "https" } else { "http" };
        let origin =
            Uri::builder().scheme(scheme).authority(self.address.0.clone()).path_and_query("/");
        let sender = RequestSender { requests, token: self.credentials.token.clone(), charges };
        let client = Grpc::with_origin(sender, origin.build().expect("each part is valid"));
        Ok(client.max_decoding_message_size(MAX_MESSAGE_BYTES))
    }

    async fn dial(&self) -> Result<SendRequest<Body>> {
        let Self { address, credentials: Credentials { token, connector, .. }, .. } = self;
        ensure!(!self.tasks.0.is_cancelled(), Unavailable, "the connection has been closed");
        ensure!(
            token.is_none() || connector.is_some() || address.is_loopback(),
            FailedPrecondition,
            "the token would cross the network unencrypted; trust the worker's certificate \
             (--tls-ca), or give no token"
        );
        let failed = |cause: io::Error| error!(Unavailable, "{cause}");
        let stream = TcpStream::connect((address.host(), address.port())).await.map_err(failed)?;
        stream.set_nodelay(true).map_err(failed)?;
        let stream = MonitoredStream::new(stream, self.signs_of_life.clone());
        let socket: Box<dyn Socket> = match connector {
            None => Box::new(stream),
            Some(connector) => {
                let name = ServerName::try_from(address.host().to_owned());
                let name = name.map_err(|cause| error!(InvalidArgument, "{cause}"))?;
                let secured = connector.connect(name, stream).await;
                Box::new(secured.map_err(|cause| error!(Unavailable, "TLS failed: {cause}"))?)
            }
        };
        let handshake = Builder::new(self.tasks.clone())
            .initial_stream_window_size(WINDOW_BYTES)
            .initial_connection_window_size(4 * WINDOW_BYTES)
            .max_frame_size(FRAME_BYTES)
            .max_send_buf_size(WINDOW_BYTES as usize)
            .handshake(TokioIo::new(socket));
        let (requests, connection) =
            handshake.await.map_err(|cause| error!(Unavailable, "{cause}"))?;
        hyper::rt::Executor::execute(&self.tasks, connection);
        Ok(requests)
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.close();
    }
}

/// Runs a connection's tasks. A frozen peer would never let them end by themselves.
#[derive(Clone, Default)]
struct UntilClosed(CancellationToken);

impl<F: Future<Output: Send> + Send + 'static> hyper::rt::Executor<F> for UntilClosed {
    fn execute(&self, task: F) {
        tokio::spawn(self.0.clone().run_until_cancelled_owned(task));
    }
}

struct RequestSender {
    requests: SendRequest<Body>,
    token: Option<HeaderValue>,
    charges: Vec<Arc<Reservation>>,
}

impl tower_service::Service<http::Request<Body>> for RequestSender {
    type Response = http::Response<Body>;
    type Error = hyper::Error;
    type Future = BoxFuture<'static, hyper::Result<Self::Response>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<hyper::Result<()>> {
        self.requests.poll_ready(context)
    }

    fn call(&mut self, mut request: http::Request<Body>) -> Self::Future {
        request
            .headers_mut()
            .extend(self.token.clone().map(|token| (http::header::AUTHORIZATION, token)));
        let charges = std::mem::take(&mut self.charges);
        self.requests.send_request(request).map_ok(|response| metered(response, charges)).boxed()
    }
}

/// Counts a response's first message before tonic buffers it. A status loses its details, which we
/// never read, since tonic panics on any that are not base64.
fn metered(
    mut response: http::Response<Incoming>,
    mut charges: Vec<Arc<Reservation>>,
) -> http::Response<Body> {
    const DETAILS: &str = "grpc-status-details-bin";
    response.headers_mut().remove(DETAILS);
    let mut head = Vec::new();
    let meter = move |frame: hyper::Result<Frame<Bytes>>| {
        let mut frame = frame.map_err(|cause| Status::from_error(cause.into()))?;
        drop(frame.trailers_mut().map(|trailers| trailers.remove(DETAILS)));
        if let Some(data) = frame.data_ref().filter(|_| !charges.is_empty()) {
            head.extend(data.iter().take(5 - head.len()));
            if let [_, a, b, c, d] = head[..] {
                let length = u32::from_be_bytes([a, b, c, d]).into();
                let counted = charges.drain(..).try_for_each(|charge| charge.grow(length));
                counted.map_err(|error| to_status(&error))?;
            }
        }
        Ok::<_, Status>(frame)
    };
    response.map(|body| Body::new(StreamBody::new(BodyStream::new(body).map(meter))))
}
