//! Accepts connections and routes their requests: TLS, HTTP/2 and the token.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use futures::FutureExt;
use hyper::body::Incoming;
use hyper::server::conn::http2::Builder;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::net::{TcpListener, TcpStream};
use tokio::select;
use tokio::time::{sleep, timeout};

use super::admission::SMALL_BYTES;
use super::replies::{Response, replies, reply};
use super::requests::Requests;
use super::service::Service;
use super::{exchange, queue};
use crate::error::{Result, bail, error};
use crate::proto::eager::{Empty, method};
use crate::remote::wire::{FRAME_BYTES, MAX_CALLS, WINDOW_BYTES, to_status};
use crate::remote::{Credentials, Socket};

/// A connection is closed unless it makes an authorized request within this time.
const AUTH_TIMEOUT: Duration = Duration::from_secs(10);

pub async fn accept(listener: TcpListener, credentials: Credentials, service: Arc<Service>) {
    let accept_all = async {
        loop {
            let permit = service.connections.clone().acquire_owned().await;
            match listener.accept().await {
                Ok((stream, peer)) => {
                    let served = serve(stream, credentials.clone(), service.clone());
                    tokio::spawn(served.map(move |outcome| {
                        drop(permit);
                        outcome.inspect_err(
                            |error| tracing::debug!(%error, %peer, "a connection has failed"),
                        )
                    }));
                }
                // Most likely the process has run out of file descriptors for now.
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
        Some(acceptor) => Box::new(timeout(AUTH_TIMEOUT, acceptor.accept(stream)).await??),
        None => Box::new(stream),
    };
    let (is_authorized, stopped) = (AtomicBool::new(false), service.stopped.clone());
    let answer = |request: http::Request<Incoming>| {
        let is_admitted = credentials.admits(request.headers().get(http::header::AUTHORIZATION));
        is_authorized.fetch_or(is_admitted, Relaxed);
        let service = service.clone();
        async move {
            let response = match is_admitted {
                true => route(service, request).await,
                false => Err(error!(Unauthenticated, "the worker's token is missing or wrong")),
            };
            Ok::<_, Infallible>(response.unwrap_or_else(|error| to_status(&error).into_http()))
        }
    };
    let connection = Builder::new(TokioExecutor::new())
        .timer(TokioTimer::new())
        .initial_stream_window_size(WINDOW_BYTES)
        .initial_connection_window_size(service.env.admission.connection_window())
        .max_frame_size(FRAME_BYTES)
        .max_send_buf_size(WINDOW_BYTES as usize)
        .max_concurrent_streams(MAX_CALLS as u32)
        .max_pending_accept_reset_streams(MAX_CALLS)
        .auto_date_header(false)
        // Keep-alives detect a client whose machine has vanished.
        .keep_alive_interval(Duration::from_secs(300))
        .keep_alive_timeout(Duration::from_secs(600))
        .serve_connection(TokioIo::new(socket), hyper::service::service_fn(answer));
    let mut connection = pin!(connection);
    let unauthorized = async {
        sleep(AUTH_TIMEOUT).await;
        if is_authorized.load(Relaxed) {
            std::future::pending().await
        }
    };
    select! {
        outcome = &mut connection => return Ok(outcome?),
        () = unauthorized => return Ok(()),
        () = stopped.cancelled() => connection.as_mut().graceful_shutdown(),
    }
    Ok(connection.await?)
}

async fn route(service: Arc<Service>, request: http::Request<Incoming>) -> Result<Response> {
    let uri = request.uri().clone();
    let mut requests = Requests::new(service.clone(), request)?;
    Ok(match uri.path() {
        method::GET_STATUS => {
            let Empty {} = requests.only().await?;
            reply(service.list_devices()?)
        }
        method::RECV_TENSOR => reply(service.recv_tensor(requests.only().await?).await?),
        method::CREATE_CONTEXT => reply(service.create_context(requests.only().await?)?),
        method::UPDATE_CONTEXT => reply(service.update_context(requests.only().await?)?),
        method::KEEP_ALIVE => reply(service.keep_alive(requests.only().await?)?),
        method::CLOSE_CONTEXT => reply(service.close_context(requests.only().await?)),
        method::WAIT_QUEUE_DONE => {
            reply(queue::wait_until_done(&service, requests.only().await?).await?)
        }
        method::ENQUEUE => reply(queue::enqueue(&service, requests.only().await?).await?),
        method::RUN_COMPONENT => {
            reply(queue::run_component(&service, requests.only().await?).await?)
        }
        method::STREAMING_ENQUEUE => replies(queue::stream(service, requests.stream())),
        method::EXCHANGE => {
            // The exchange checks each call against the limit itself, so that one oversized call
            // does not end the stream for all.
            requests.limit = SMALL_BYTES;
            replies(exchange::serve(service, requests.stream()))
        }
        other => bail!(
            Unimplemented,
            "{other} is not served: a tensorcast worker serves eager clients only"
        ),
    })
}
