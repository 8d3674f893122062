//! A gRPC connection to one address, which is dialled again if it has closed.

use std::fmt;
use std::io::{self, IoSlice};
use std::net::IpAddr;
use std::pin::Pin;
use std::str::FromStr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll};
use std::time::Duration;

use futures::future::BoxFuture;
use futures::{FutureExt, Stream};
use http::uri::{Authority, PathAndQuery};
use http::{HeaderValue, Uri};
use hyper::body::Incoming;
use hyper::client::conn::http2::{Builder, SendRequest};
use hyper_util::rt::TokioIo;
use prost::Message;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::sync::Mutex;
use tokio_rustls::rustls::pki_types::ServerName;
use tokio_util::sync::CancellationToken;
use tonic::body::Body;
use tonic::client::Grpc;
use tonic::{Request, Streaming};
use tonic_prost::ProstCodec;

use super::Credentials;
use super::wire::{FRAME_BYTES, MAX_MESSAGE_BYTES, WINDOW_BYTES, from_status};
use crate::error::{Error, Result, ensure, error};

/// A host and a port.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Address(Authority);

impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let authority = text.strip_prefix("grpc://").unwrap_or(text).parse::<Authority>().ok();
        let is_plain = |parsed: &Authority| {
            parsed.port_u16().is_some() && !parsed.host().is_empty() && !text.contains('@')
        };
        authority.filter(is_plain).map(Self).ok_or_else(|| {
            error!(InvalidArgument, "{text:?} is not an address of the form HOST:PORT")
        })
    }
}

impl Address {
    pub fn host(&self) -> &str {
        self.0.host().trim_matches(['[', ']'])
    }

    pub fn port(&self) -> u16 {
        self.0.port_u16().unwrap_or_default()
    }

    /// By its spelling alone: no name is looked up.
    pub fn is_loopback(&self) -> bool {
        let host = self.host();
        host.parse().map_or(host.eq_ignore_ascii_case("localhost"), |ip: IpAddr| ip.is_loopback())
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A stream with or without TLS.
pub trait Socket: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Socket for T {}

/// Its methods must run on a network thread. Dropping it closes the connection.
pub struct Link {
    pub address: Address,
    credentials: Credentials,
    dial_timeout: Duration,
    connection: Mutex<Option<SendRequest<Body>>>,
    tasks: UntilClosed,
    has_heard: Arc<AtomicBool>,
}

impl Link {
    pub fn new(address: Address, credentials: Credentials, dial_timeout: Duration) -> Self {
        let (connection, tasks, has_heard) = Default::default();
        Self { address, credentials, dial_timeout, connection, tasks, has_heard }
    }

    pub async fn call<Q, A>(&self, method: &'static str, request: Q) -> Result<A>
    where
        Q: Message + 'static,
        A: Message + Default + 'static,
    {
        let (mut client, path) = (self.client().await?, PathAndQuery::from_static(method));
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
        let (mut client, path) = (self.client().await?, PathAndQuery::from_static(method));
        let replies = client.streaming(Request::new(requests), path, ProstCodec::default()).await;
        replies.map(tonic::Response::into_inner).map_err(|status| from_status(&status))
    }

    /// Whether the other end has shown life since this was last asked.
    pub fn has_heard(&self) -> bool {
        self.has_heard.swap(false, Relaxed)
    }

    /// Has the next call dial again. Those that are under way go on.
    pub async fn distrust(&self) {
        self.connection.lock().await.take();
    }

    /// For good. It can be called from any thread.
    pub fn close(&self) {
        self.tasks.0.cancel();
    }

    async fn client(&self) -> Result<Grpc<Sender>> {
        let mut connection = self.connection.lock().await;
        let requests = match connection.clone().filter(|requests| !requests.is_closed()) {
            Some(requests) => requests,
            None => {
                let dialled = tokio::time::timeout(self.dial_timeout, self.dial()).await;
                let late = |_| error!(Unavailable, "no answer came within {:?}", self.dial_timeout);
                connection.insert(dialled.map_err(late)??).clone()
            }
        };
        let scheme = if self.credentials.connector.is_some() { "https" } else { "http" };
        let origin =
            Uri::builder().scheme(scheme).authority(self.address.0.clone()).path_and_query("/");
        let sender = Sender { requests, token: self.credentials.token.clone() };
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
        let stream = Listening { stream, has_heard: self.has_heard.clone(), was_full: false };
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

struct Sender {
    requests: SendRequest<Body>,
    token: Option<HeaderValue>,
}

impl tower_service::Service<http::Request<Body>> for Sender {
    type Response = http::Response<Incoming>;
    type Error = hyper::Error;
    type Future = BoxFuture<'static, hyper::Result<Self::Response>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<hyper::Result<()>> {
        self.requests.poll_ready(context)
    }

    fn call(&mut self, mut request: http::Request<Body>) -> Self::Future {
        request
            .headers_mut()
            .extend(self.token.clone().map(|token| (http::header::AUTHORIZATION, token)));
        self.requests.send_request(request).boxed()
    }
}

/// Notes each sign that the other end is at work, so that a long transfer is not taken for silence.
struct Listening {
    stream: TcpStream,
    has_heard: Arc<AtomicBool>,
    /// Any write succeeds while there is room, but only a reader can make room.
    was_full: bool,
}

impl Listening {
    fn note_write(&mut self, outcome: Poll<io::Result<usize>>) -> Poll<io::Result<usize>> {
        if std::mem::replace(&mut self.was_full, outcome.is_pending()) && outcome.is_ready() {
            self.has_heard.store(true, Relaxed);
        }
        outcome
    }
}

impl AsyncRead for Listening {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        let outcome = Pin::new(&mut self.stream).poll_read(context, buffer);
        if buffer.filled().len() > before {
            self.has_heard.store(true, Relaxed);
        }
        outcome
    }
}

impl AsyncWrite for Listening {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let outcome = Pin::new(&mut self.stream).poll_write_vectored(context, parts);
        self.note_write(outcome)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
