//! Connecting to workers.

mod connections;
mod monitor;
mod simulated;

use std::sync::Arc;
use std::time::Duration;

pub use connections::Connections;
use connections::{TaskReservation, listed};
use futures::future::BoxFuture;
use monitor::WorkerMonitor;
use simulated::SimulatedMonitor;
#[cfg(feature = "testkit")]
pub use simulated::SimulatedWorkers;
use tokio::sync::{mpsc, oneshot};

use super::context::RuntimeContext;
use crate::actors::shut_down;
use crate::device::Device;
use crate::error::{Code, Error, Result, ensure, error};
use crate::remote::{Address, Credentials, Endpoint, SessionConfig};

/// A connection that is about to be made. Set any options, then await it for the worker's devices.
#[derive(Debug)]
#[must_use = "nothing is connected until this is awaited"]
pub struct Connect {
    runtime: Arc<RuntimeContext>,
    address: String,
    task: Option<(String, u32)>,
    credentials: Credentials,
    patience: Duration,
    keeps_dialling: bool,
}

impl Connect {
    pub(super) fn new(runtime: Arc<RuntimeContext>, address: String) -> Self {
        Self {
            runtime,
            address,
            task: None,
            credentials: Credentials::new(),
            patience: Duration::from_secs(4),
            keeps_dialling: false,
        }
    }

    /// Names the worker `/job:JOB/replica:0/task:INDEX`, instead of the first free task of the job
    /// `worker`.
    pub fn task(self, job: &str, index: u32) -> Self {
        Self { task: Some((job.to_owned(), index)), ..self }
    }

    /// The token and trusted certificates, for a tensorcast worker that asks for them.
    pub fn credentials(self, credentials: Credentials) -> Self {
        Self { credentials, ..self }
    }

    /// The longest that the worker may be silent before it is given up. A busy
    /// worker is not silent. The default is 4 s.
    pub fn patience(self, patience: Duration) -> Self {
        Self { patience, ..self }
    }

    /// If the worker is down, gives no devices instead of an error, and dials it in the background
    /// until it comes or is [disconnected](crate::Runtime::disconnect). A model can be loaded for its
    /// task meanwhile, and [`Function::ready`](crate::Function::ready) waits for it.
    pub fn keep_dialling(self) -> Self {
        Self { keeps_dialling: true, ..self }
    }

    async fn run(self) -> Result<Vec<Device>> {
        let Self { runtime, address, task, credentials, patience, keeps_dialling } = self;
        let (system, connections) = (runtime.system.clone(), runtime.connections.clone());
        ensure!(patience >= Duration::from_millis(10), "the patience must be at least 10 ms");
        let (address, (disconnect, disconnects)): (Address, _) =
            (address.parse()?, mpsc::unbounded_channel());
        let reservation = TaskReservation::take(connections, &system, task, &address, disconnect)?;
        let name = address.to_string();
        let unless_down = |error: Error| {
            if !keeps_dialling || error.code() != Code::Unavailable {
                return Err(error);
            }
            tracing::warn!(
                address = name,
                cause = error.message(),
                "a worker is down, and is dialled until it comes"
            );
            Ok(())
        };
        if system.host.is_simulated() {
            let monitor = SimulatedMonitor { runtime, address, reservation };
            let devices =
                monitor.dial().await.or_else(|it| unless_down(it).map(|()| Vec::new()))?;
            system.host.spawn(monitor.run(devices.is_empty(), disconnects));
            return Ok(devices);
        }
        let (task, cluster, crashing) =
            (reservation.task.clone(), reservation.cluster(), system.clone());
        let on_loss = {
            let task = task.clone();
            // An error means that the device has ended already.
            Arc::new(move |loss: &Error| {
                listed(&crashing, &task)
                    .iter()
                    .for_each(|device| drop(crashing.crash(device, loss)))
            })
        };
        let endpoint = Endpoint::new(SessionConfig {
            address,
            credentials,
            task,
            cluster,
            silence_timeout: patience,
            on_loss,
        })?;
        let session =
            endpoint.open().await.map(Some).or_else(|it| unless_down(it).map(|()| None))?;
        // The monitor adds the devices, so that they are monitored even if this future is dropped.
        let (reply, joined) = oneshot::channel();
        system.host.spawn(WorkerMonitor { system: system.clone(), endpoint, reservation }.run(
            session,
            reply,
            disconnects,
        ));
        joined.await.map_err(|_| shut_down())?
    }
}

impl IntoFuture for Connect {
    type Output = Result<Vec<Device>>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        let place = format!("cannot connect to {}", self.address.escape_debug());
        let has_tls = self.credentials.connector.is_some();
        Box::pin(async move {
            self.run().await.map_err(|error| match error.code() {
                Code::Unavailable if !has_tls => {
                    error!(
                        Unavailable,
                        "{place}: {}; check that a worker listens there, and trust its certificate if it uses TLS",
                        error.message()
                    )
                }
                _ => error.within(place),
            })
        })
    }
}
