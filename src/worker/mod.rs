//! Serving a runtime's devices to other processes, over TensorFlow's worker protocol.
//!
//! A client is another [`Runtime`] that [connects](Runtime::connect), or stock Python.
//! `tensorcast worker` is this module on the command line.
//!
//! ```
//! use tensorcast::Runtime;
//! use tensorcast::worker::Worker;
//!
//! # futures::executor::block_on(async {
//! let served = Runtime::builder().start().await?;
//! let worker = Worker::builder().listen("127.0.0.1:0").start(&served).await?;
//!
//! let client = Runtime::builder().start().await?;
//! let devices = client.connect(worker.address()).await?;
//! assert_eq!(devices[0].name().to_string(), "/job:worker/replica:0/task:0/device:CPU:0");
//!
//! client.disconnect(worker.address()).await?;
//! worker.shutdown().await;
//! # Ok::<(), tensorcast::Error>(())
//! # }).unwrap();
//! ```

mod admission;
mod buffer_pool;
mod compiler;
mod context;
mod dataflow;
mod exchange;
mod functions;
mod instances;
mod listen;
mod operation;
mod peers;
mod queue;
mod rendezvous;
mod replies;
mod requests;
mod rewrite;
mod service;

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use peers::Peers;
use service::{Limits, Service};

use crate::error::{Result, ensure, error};
use crate::remote::wire::MAX_MESSAGE_BYTES;
use crate::remote::{Address, Credentials, NetworkThread};
use crate::runtime::Runtime;

/// A server on a thread of its own. Keep its [`Runtime`] alive for as long as it serves.
///
/// Dropping a worker cuts its clients off, as a crash would. [`shutdown`](Self::shutdown) lets them
/// finish.
pub struct Worker {
    address: SocketAddr,
    service: Arc<Service>,
    thread: NetworkThread,
}

/// What a [`Worker`] holds for its clients at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct WorkerStatus {
    /// The number of contexts. Each client has one.
    pub contexts: usize,
    /// The number of handles to tensors, variables and tables.
    pub handles: usize,
    /// The number of registered functions.
    pub functions: usize,
    /// The number of operations that are running.
    pub in_flight: usize,
    /// The bytes of all the tensors that clients have sent.
    pub bytes_received: u64,
}

impl Worker {
    /// Begins to configure a worker.
    pub fn builder() -> WorkerBuilder {
        WorkerBuilder::default()
    }

    /// Returns the address that the worker listens on. If port 0 was asked for, the address has the
    /// actual port.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Returns what the worker holds now.
    pub fn status(&self) -> WorkerStatus {
        self.service.status()
    }

    /// Refuses new clients, lets running calls finish, and gives tensorcast clients the time to
    /// move their state away. Shutting down takes no longer than the [drain
    /// timeout](WorkerBuilder::drain_timeout).
    pub async fn shutdown(self) {
        let service = self.service.clone();
        let drained = self.thread.tasks.run(async move {
            service.drain().await;
            Ok(())
        });
        // Draining fails only if the thread has gone.
        let _ = drained.await;
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Worker").field("address", &self.address).finish_non_exhaustive()
    }
}

/// The options of a [`Worker`]. What its clients may hold in all is limited by the runtime's
/// [budget](crate::RuntimeBuilder::memory_budget) and [memory limit](crate::RuntimeBuilder::memory_limit).
#[derive(Clone, Debug)]
#[must_use = "call `start` to get a worker"]
pub struct WorkerBuilder {
    address: String,
    credentials: Credentials,
    is_insecure: bool,
    peers: Option<Vec<String>>,
    limits: Limits,
}

impl Default for WorkerBuilder {
    fn default() -> Self {
        Self {
            address: "127.0.0.1:2222".to_owned(),
            credentials: Credentials::new(),
            is_insecure: false,
            peers: None,
            limits: Limits {
                message_bytes: 1 << 30,
                contexts: 1024,
                idle: Duration::from_secs(3600),
                drain: Duration::from_secs(30),
            },
        }
    }
}

impl WorkerBuilder {
    /// Sets the `HOST:PORT` to listen on, by default `127.0.0.1:2222`. Port 0 takes any free one.
    ///
    /// Beyond loopback the worker needs [credentials](Self::credentials) with a token and an
    /// identity, or else [`insecure`](Self::insecure).
    pub fn listen(self, address: impl fmt::Display) -> Self {
        Self { address: address.to_string(), ..self }
    }

    /// Sets the credentials that the worker asks of clients, and shows to the workers that it
    /// fetches tensors from.
    pub fn credentials(self, credentials: Credentials) -> Self {
        Self { credentials, ..self }
    }

    /// Lets the worker listen beyond loopback without TLS and a token, as stock clients need.
    /// Whoever reaches the port can then use its devices.
    pub fn insecure(self) -> Self {
        Self { is_insecure: true, ..self }
    }

    /// Sets the only addresses that the worker may dial for tensors, each a `HOST` or a `HOST:PORT`
    /// as clients spell it. By default a worker on loopback may dial loopback, and any other worker
    /// may dial nothing.
    pub fn allow_peers<S: Into<String>>(self, peers: impl IntoIterator<Item = S>) -> Self {
        Self { peers: Some(peers.into_iter().map(Into::into).collect()), ..self }
    }

    /// Sets the size in bytes of the largest request that the worker takes. The default is 1 GiB,
    /// and the maximum is 2 GiB.
    pub fn max_message_size(mut self, bytes: u64) -> Self {
        self.limits.message_bytes = bytes.min(MAX_MESSAGE_BYTES as u64) as usize;
        self
    }

    /// Sets how many clients the worker serves at once. The default is 1,024.
    pub fn max_contexts(mut self, contexts: usize) -> Self {
        self.limits.contexts = contexts;
        self
    }

    /// Frees what a client holds once the client has been silent this long, or for the time that
    /// the client asked for if that is shorter. The default is an hour.
    pub fn idle_timeout(mut self, timeout: Duration) -> Self {
        self.limits.idle = timeout;
        self
    }

    /// Sets the longest time that [`Worker::shutdown`] waits. The default is 30 s.
    pub fn drain_timeout(mut self, timeout: Duration) -> Self {
        self.limits.drain = timeout;
        self
    }

    /// Starts to serve the runtime's local devices.
    pub async fn start(self, runtime: &Runtime) -> Result<Worker> {
        let Self { address, credentials, is_insecure, peers, limits } = self;
        let (address, thread): (Address, _) =
            (address.parse()?, NetworkThread::start("tc-worker", async {})?);
        let is_guarded =
            is_insecure || (credentials.token.is_some() && credentials.acceptor.is_some());
        let bind = async move {
            let failed = |cause| error!(FailedPrecondition, "cannot listen on {address}: {cause}");
            let found = Vec::from_iter(
                tokio::net::lookup_host((address.host(), address.port())).await.map_err(failed)?,
            );
            ensure!(
                is_guarded || found.iter().all(|found| found.ip().is_loopback()),
                "anyone who reaches {address} could use this worker; give it a token and a TLS certificate, \
                 or allow that with `insecure`"
            );
            let listener = tokio::net::TcpListener::bind(&found[..]).await.map_err(failed)?;
            Ok((listener.local_addr().map_err(failed)?, listener))
        };
        let (address, listener) = thread.tasks.run(bind).await?;
        let peers = Peers::new(peers, address.ip().is_loopback(), credentials.clone())?;
        let service = Arc::new(Service::new(runtime.devices().clone(), peers, limits));
        thread.tasks.spawn(listen::accept(listener, credentials, service.clone()));
        thread.tasks.spawn(service.clone().expire_contexts());
        Ok(Worker { address, service, thread })
    }
}
