//! One connection, which is closed when its client is slow or silent.

use std::convert::Infallible;
use std::io::{self, IoSlice};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use http::{Request, Response, Version};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use hyper_util::server::conn::auto::Builder;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Instant, MissedTickBehavior, interval_at, timeout};
use tokio_util::sync::CancellationToken;

use super::Tls;
use super::authority::AuthorityMender;

/// This is longer than load balancers keep a connection idle, so that they close it first.
const IDLE_TIMEOUT: Duration = Duration::from_secs(650);
/// How often a connection's time limits are checked.
const TICK: Duration = Duration::from_secs(1);
/// An HTTP/2 window that does not slow a large tensor.
const WINDOW_BYTES: u32 = 4 << 20;
const MAX_STREAMS: u32 = 4096;

type BoxError = Box<dyn std::error::Error + Send + Sync>;
type Reply = Response<tonic::body::Body>;
pub type Handler = Arc<dyn Fn(Request<Incoming>) -> BoxFuture<'static, Reply> + Send + Sync>;

pub trait Socket: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Socket for T {}

#[derive(Clone, Debug)]
pub struct ConnectionOptions {
    pub tls: Option<Tls>,
    pub client_timeout: Duration,
    pub max_age: Duration,
    pub is_unix: bool,
}

impl Default for ConnectionOptions {
    fn default() -> Self {
        Self {
            tls: None,
            client_timeout: Duration::from_secs(10),
            max_age: Duration::MAX,
            is_unix: false,
        }
    }
}

/// What a connection has been doing.
struct Activity {
    /// The protocol, once a request has come.
    version: Option<Version>,
    in_progress: usize,
    last_write: Instant,
    /// When the first byte came of a request that has not yet been seen whole.
    head_since: Option<Instant>,
    /// Since when the client has taken nothing of what is written to it.
    blocked_since: Option<Instant>,
}

impl Activity {
    fn is_too_slow(&self, limit: Duration) -> bool {
        let is_over = |since: Option<Instant>| since.is_some_and(|since| since.elapsed() > limit);
        // HTTP/2 has frames between requests too, such as pings.
        let awaits_head = self.in_progress == 0 && self.version != Some(Version::HTTP_2);
        (awaits_head && is_over(self.head_since)) || is_over(self.blocked_since)
    }

    fn is_idle_for(&self, time: Duration) -> bool {
        self.in_progress == 0 && self.last_write.elapsed() > time
    }
}

/// Counts a request as in progress until it is dropped.
struct InProgress(Arc<Mutex<Activity>>);

impl InProgress {
    fn begin(activity: &Arc<Mutex<Activity>>, version: Version) -> Self {
        let mut state = activity.lock();
        (state.version, state.in_progress) = (Some(version), state.in_progress + 1);
        Self(activity.clone())
    }
}

impl Drop for InProgress {
    fn drop(&mut self) {
        let mut state = self.0.lock();
        (state.head_since, state.last_write) = (None, Instant::now());
        state.in_progress -= 1;
    }
}

pub async fn serve(
    socket: Box<dyn Socket>,
    options: ConnectionOptions,
    handler: Handler,
    stopping: CancellationToken,
) {
    if let Err(error) = run(socket, options, handler, stopping).await {
        tracing::debug!(%error, "a connection has failed");
    }
}

async fn run(
    mut socket: Box<dyn Socket>,
    ConnectionOptions { tls, client_timeout, max_age, is_unix }: ConnectionOptions,
    handler: Handler,
    stopping: CancellationToken,
) -> Result<(), BoxError> {
    if let Some(Tls(acceptor)) = tls {
        socket = Box::new(timeout(client_timeout, acceptor.accept(socket)).await??);
    }
    let opened = Instant::now();
    let activity = Activity {
        version: None,
        in_progress: 0,
        last_write: opened,
        head_since: Some(opened),
        blocked_since: None,
    };
    let activity = Arc::new(Mutex::new(activity));
    let service = hyper::service::service_fn({
        let activity = activity.clone();
        move |request: Request<Incoming>| {
            let in_progress = InProgress::begin(&activity, request.version());
            handler(request).map(move |reply| {
                drop(in_progress);
                Ok::<_, Infallible>(reply)
            })
        }
    });
    let mut builder = Builder::new(EagerExecutor);
    builder
        .http2()
        .initial_stream_window_size(WINDOW_BYTES)
        .initial_connection_window_size(WINDOW_BYTES)
        .max_concurrent_streams(MAX_STREAMS)
        .max_pending_accept_reset_streams(MAX_STREAMS as usize)
        .auto_date_header(false);
    let socket = TokioIo::new(Watched {
        socket,
        activity: activity.clone(),
        mender: is_unix.then(Default::default),
    });
    let mut connection = pin!(builder.serve_connection(socket, service));

    let (mut ticks, mut stopped) =
        (interval_at(opened + TICK, TICK), pin!(stopping.cancelled().fuse()));
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let (mut closing_since, mut was_slow) = (None, false);
    loop {
        tokio::select! {
            biased;
            outcome = &mut connection => return outcome,
            // A connection that has just been made gets until the next tick for its first request.
            () = &mut stopped => if activity.lock().version.is_none() { continue },
            _ = ticks.tick() => {}
        }
        let state = activity.lock();
        let is_slow = state.is_too_slow(client_timeout);
        let overstays =
            |since: Instant| since.elapsed() > client_timeout && state.is_idle_for(client_timeout);
        if (is_slow && was_slow) || closing_since.is_some_and(overstays) {
            return Err("the client is too slow".into());
        }
        was_slow = is_slow;
        let is_due = is_slow
            || stopping.is_cancelled()
            || opened.elapsed() >= max_age
            || state.is_idle_for(IDLE_TIMEOUT);
        drop(state);
        if is_due && closing_since.is_none() {
            closing_since = Some(Instant::now());
            connection.as_mut().graceful_shutdown();
        }
    }
}

/// Starts each HTTP/2 request on its connection's task. A quick one ends there, so its reply goes out
/// without a change of task.
#[derive(Clone)]
struct EagerExecutor;

impl<F: Future<Output = ()> + Send + 'static> hyper::rt::Executor<F> for EagerExecutor {
    fn execute(&self, request: F) {
        let mut request = request.boxed();
        if (&mut request).now_or_never().is_none() {
            tokio::spawn(request);
        }
    }
}

/// A socket that notes its traffic.
struct Watched {
    socket: Box<dyn Socket>,
    activity: Arc<Mutex<Activity>>,
    mender: Option<AuthorityMender>,
}

impl Watched {
    fn note_write(&self, outcome: Poll<io::Result<usize>>) -> Poll<io::Result<usize>> {
        let (mut state, now) = (self.activity.lock(), Instant::now());
        match outcome {
            Poll::Pending => _ = state.blocked_since.get_or_insert(now),
            Poll::Ready(_) => (state.blocked_since, state.last_write) = (None, now),
        }
        outcome
    }
}

impl AsyncRead for Watched {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let start = buffer.filled().len();
        let outcome = ready!(Pin::new(&mut self.socket).poll_read(context, buffer));
        if let Some(mender) = &mut self.mender {
            mender.mend(&mut buffer.filled_mut()[start..]);
        }
        self.activity.lock().head_since.get_or_insert_with(Instant::now);
        Poll::Ready(outcome)
    }
}

impl AsyncWrite for Watched {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let outcome = Pin::new(&mut self.socket).poll_write(context, bytes);
        self.note_write(outcome)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let outcome = Pin::new(&mut self.socket).poll_write_vectored(context, slices);
        self.note_write(outcome)
    }

    fn is_write_vectored(&self) -> bool {
        self.socket.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}
