//! Accepts connections until it is told to stop, and then lets their requests finish.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::FutureExt;
use http::{Request, Response};
use hyper::body::Incoming;
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tower_service::Service;

use super::Tls;
use super::connection::{self, ConnectionOptions, Handler, Socket};
use crate::error::{Result, error};

const MAX_CONNECTIONS: usize = 16384;

/// A socket that serves HTTP/1.1 and HTTP/2, and closes the connections of slow clients.
#[derive(Debug)]
#[must_use = "call `serve` to take connections"]
pub struct Listener {
    socket: Bound,
    options: ConnectionOptions,
}

#[derive(Debug)]
enum Bound {
    Tcp(TcpListener),
    #[cfg(unix)]
    Unix(tokio::net::UnixListener),
}

impl Bound {
    async fn accept(&self) -> io::Result<Box<dyn Socket>> {
        Ok(match self {
            Self::Tcp(listener) => {
                let (stream, _) = listener.accept().await?;
                // This fails only for a connection that has ended already.
                let _ = stream.set_nodelay(true);
                Box::new(stream)
            }
            #[cfg(unix)]
            Self::Unix(listener) => Box::new(listener.accept().await?.0),
        })
    }
}

impl Listener {
    /// Listens at `HOST:PORT`. Port 0 takes any free one.
    pub async fn tcp(address: &str) -> Result<Self> {
        Self::new(address, TcpListener::bind(address).await.map(Bound::Tcp))
    }

    /// Listens on a Unix socket, in the place of any socket that is at that path.
    #[cfg(unix)]
    pub async fn unix(path: impl AsRef<std::path::Path>) -> Result<Self> {
        use std::os::unix::fs::FileTypeExt;
        let path = path.as_ref();
        let is_socket = path.symlink_metadata().is_ok_and(|it| it.file_type().is_socket());
        let cleared = if is_socket { std::fs::remove_file(path) } else { Ok(()) };
        Self::new(
            path.display(),
            cleared.and_then(|()| tokio::net::UnixListener::bind(path)).map(Bound::Unix),
        )
    }

    fn new(place: impl std::fmt::Display, socket: io::Result<Bound>) -> Result<Self> {
        let socket = socket
            .map_err(|cause| error!(FailedPrecondition, "cannot listen on {place}: {cause}"))?;
        let is_unix = !matches!(socket, Bound::Tcp(_));
        Ok(Self { socket, options: ConnectionOptions { is_unix, ..ConnectionOptions::default() } })
    }

    /// Serves TLS.
    pub fn tls(mut self, tls: Tls) -> Self {
        self.options.tls = Some(tls);
        self
    }

    /// How long a client may take over a request's headers, or leave a reply unread. The default is
    /// 10 s.
    pub fn client_timeout(mut self, timeout: Duration) -> Self {
        self.options.client_timeout = timeout;
        self
    }

    /// Asks each client to connect again after this time, so that a load balancer can move it.
    pub fn max_connection_age(mut self, age: Duration) -> Self {
        self.options.max_age = age;
        self
    }

    /// The address of a TCP socket, with its actual port.
    pub fn address(&self) -> Option<SocketAddr> {
        match &self.socket {
            Bound::Tcp(listener) => listener.local_addr().ok(),
            #[cfg(unix)]
            Bound::Unix(_) => None,
        }
    }

    /// Serves until `stop` ends, and then until every request that has begun has been answered.
    /// Dropping the future closes all the connections.
    pub async fn serve<S, B>(self, service: S, stop: impl Future<Output = ()>)
    where
        S: Service<Request<Incoming>, Response = Response<B>, Error = Infallible, Future: Send>,
        S: Clone + Send + Sync + 'static,
        B: http_body::Body<Data = Bytes, Error: Into<Box<dyn std::error::Error + Send + Sync>>>
            + Send
            + 'static,
    {
        let handler: Handler = Arc::new(move |request| {
            let mut service = service.clone();
            let reply = async move {
                let Ok(()) = std::future::poll_fn(|context| service.poll_ready(context)).await;
                let Ok(response) = service.call(request).await;
                response
            };
            reply.map(|response| response.map(tonic::body::Body::new)).boxed()
        });
        let (Self { socket, options }, stopping) = (self, CancellationToken::new());
        let (mut connections, mut stop) = (JoinSet::new(), pin!(stop));
        loop {
            tokio::select! {
                () = &mut stop => break,
                Some(_) = connections.join_next() => {}
                accepted = socket.accept(), if connections.len() < MAX_CONNECTIONS => match accepted {
                    Ok(stream) => {
                        let served = connection::serve(stream, options.clone(), handler.clone(), stopping.child_token());
                        connections.spawn(served.boxed());
                    }
                    // Most likely the process has run out of file descriptors for now.
                    Err(error) => {
                        tracing::warn!(%error, "cannot accept a connection");
                        tokio::time::sleep(Duration::from_millis(100)).await;
                    }
                },
            }
        }
        drop(socket);
        stopping.cancel();
        while connections.join_next().await.is_some() {}
    }
}
