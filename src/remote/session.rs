//! One context on one worker. When the context is lost, so is everything that was made in it.

use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use futures::FutureExt;
use prost::Message;
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::background::{self, CleanupQueue};
use super::exchange::Exchange;
use super::stalls::{self, StallDetector};
use super::thread::{Tasks, disconnected};
use super::transfer::Routes;
use super::value::RemoteValue;
use super::wire::MAX_CALLS;
use super::{ClusterState, Link, SessionConfig};
use crate::device::{CPU, DeviceName, Pending, Uploads};
use crate::error::{Code, Error, Result, ensure, error};
use crate::proto::eager::*;

/// After this long without a word from us, the worker frees all that we have there.
const CONTEXT_LIFETIME: Duration = Duration::from_secs(600);
/// A stock worker sets up all its devices for its first context.
const SETUP_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Session {
    pub(super) task: DeviceName,
    /// The worker's devices, under the names that we have given them.
    pub(super) devices: Vec<DeviceAttributes>,
    /// The device through which tensors enter and leave the worker.
    pub(super) host_cpu: DeviceAttributes,
    pub(super) is_tensorcast: bool,
    pub(super) cluster: Arc<ClusterState>,
    pub(super) link: Link,
    pub(super) tasks: Tasks,
    pub(super) exchange: Exchange,
    pub(super) cleanup_queue: CleanupQueue,
    pub(super) uploads: Uploads<RemoteValue>,
    pub(super) live_values: AtomicUsize,
    pub(super) routes: Routes,
    pub(super) stalls: StallDetector,
    /// Limits requests to half of the connection's streams, so that health checks never wait for a
    /// stream.
    streams: Semaphore,
    departure: OnceLock<Instant>,
    on_loss: Arc<dyn Fn(&Error) + Send + Sync>,
    loss: OnceLock<Error>,
    pub ended: CancellationToken,
    /// This token is cancelled when the worker is shutting down and waits for us to disconnect.
    pub leaving: CancellationToken,
}

impl Session {
    pub(super) async fn open(config: SessionConfig, tasks: Tasks) -> Result<Arc<Self>> {
        let SessionConfig { address, credentials, task, cluster, silence_timeout, on_loss } =
            config;
        let link = Link::new(address, credentials, silence_timeout);
        let status: DeviceList =
            within(silence_timeout, link.call(method::GET_STATUS, Empty {})).await?;
        let rename = |device: DeviceAttributes| {
            let name = task.or(&DeviceName::parse_full(&device.name)?);
            ensure!(name.is_fully_specified(), "it has a device named {:?}", device.name);
            Ok(DeviceAttributes { name: name.to_string(), ..device })
        };
        let devices =
            status.device_attributes.into_iter().map(rename).collect::<Result<Vec<_>>>()?;
        let host_cpu = devices.iter().find(|device| device.device_type == CPU).cloned();
        let host_cpu =
            host_cpu.ok_or_else(|| error!(FailedPrecondition, "it has no CPU device"))?;
        cluster.register(&task, &link.address, &devices)?;

        // The view id is above any earlier one, so the request replaces a context of ours that the
        // worker still has.
        let (view, (server, cluster_devices)) = (cluster.new_id() as u64, cluster.describe(&task));
        let request = CreateContextRequest {
            server_def: Some(server),
            keep_alive_secs: CONTEXT_LIFETIME.as_secs() as i64,
            cluster_device_attributes: cluster_devices.clone(),
            context_id: cluster.context,
            context_view_id: view,
            is_tensorcast: true,
        };
        let _: Empty = within(SETUP_TIMEOUT, link.call(method::CREATE_CONTEXT, request)).await?;
        let (cleanup_queue, backlog) = CleanupQueue::new();
        let (exchange, uploads, live_values, stalls, departure, loss, ended, leaving) =
            Default::default();
        let session = Arc::new(Self {
            task,
            devices,
            host_cpu,
            is_tensorcast: status.is_tensorcast,
            cluster,
            link,
            tasks,
            exchange,
            cleanup_queue,
            uploads,
            live_values,
            routes: Routes::new(cluster_devices),
            streams: Semaphore::new(MAX_CALLS / 2),
            stalls,
            departure,
            on_loss,
            loss,
            ended,
            leaving,
        });
        session.spawn(background::watch_health(session.clone(), silence_timeout));
        session.spawn(stalls::watch(session.clone()));
        session.spawn(background::run_cleanup(session.clone(), backlog));
        if session.is_tensorcast {
            session.spawn(Exchange::serve(session.clone()));
        }
        Ok(session)
    }

    /// Runs a task for as long as the session lasts.
    pub(super) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.tasks.spawn(self.ended.clone().run_until_cancelled_owned(task).map(drop));
    }

    pub(super) fn check(&self) -> Result<()> {
        self.loss.get().cloned().map_or(Ok(()), Err)
    }

    /// Gives the worker up. The worker's devices crash before any call learns of the loss, so no
    /// retry returns to them.
    pub(super) fn mark_lost(&self, cause: &str) {
        let loss =
            Error::interruption(format!("the worker at {} is lost: {cause}", self.link.address));
        if self.loss.set(loss.clone()).is_ok() {
            (self.on_loss)(&loss);
            self.end();
        }
    }

    fn end(&self) {
        self.ended.cancel();
        self.link.close();
        self.exchange.interrupt(&self.check().err().unwrap_or_else(disconnected));
    }

    /// Frees all that we have on the worker, if it answers in time.
    pub(super) async fn close(&self, silence_timeout: Duration) {
        if self.loss.set(disconnected()).is_ok() {
            // A view below the worker's would be ignored.
            let (context_id, context_view_id) =
                (self.cluster.context, self.cluster.new_id() as u64);
            let request = CloseContextRequest { context_id, context_view_id };
            let request = self.link.call::<_, Empty>(method::CLOSE_CONTEXT, request);
            if let Err(error) = within(silence_timeout, request).await {
                tracing::debug!(%error, task = %self.task, "the context is left to expire");
            }
            self.end();
        }
    }

    /// Returns the time at which a worker that is shutting down stops waiting for us.
    pub fn departure(&self) -> Option<Instant> {
        self.departure.get().copied()
    }

    /// Renews the context, and returns the id of the worker's view of the cluster.
    pub(super) async fn keep_alive(&self) -> Result<u64> {
        let request = KeepAliveRequest { context_id: self.cluster.context };
        let reply: KeepAliveResponse = self.link.call(method::KEEP_ALIVE, request).await?;
        if let Some(left) = reply.millis_left {
            self.departure.get_or_init(|| Instant::now() + Duration::from_millis(left.into()));
            self.leaving.cancel();
        }
        Ok(reply.context_view_id)
    }

    /// Finds out whether a failure means that the worker is gone. A connection that breaks while the
    /// worker lives on costs only the calls that were on it.
    pub(super) async fn diagnose(&self, error: Error) -> Error {
        use Code::*;
        if !matches!(error.code(), Unavailable | Aborted | Cancelled | Unknown | Internal) {
            return error;
        }
        self.probe_context().await;
        self.check().err().unwrap_or_else(|| match error.code() {
            Unavailable => Error::interruption(error.message().to_owned()),
            _ => error,
        })
    }

    /// Gives the worker up, unless it still has our context.
    pub(super) async fn probe_context(&self) {
        let probe = async {
            match self.keep_alive().await {
                // The probe may have gone over the broken connection.
                Err(cause) if cause.code() == Code::Unavailable => {
                    self.link.reset_connection().await
                }
                answer => return answer,
            }
            self.keep_alive().await
        };
        match self.ended.run_until_cancelled(probe).await {
            Some(Err(cause)) if cause.code() == Code::Aborted => {
                self.mark_lost("it has restarted, or has let our context expire")
            }
            Some(Err(cause)) => self.mark_lost(cause.message()),
            _ => {}
        }
    }

    /// Makes a request. The future must run on a network thread.
    async fn call<Q, A>(&self, method: &'static str, request: Q) -> Result<A>
    where
        Q: Message + 'static,
        A: Message + Default + 'static,
    {
        let call = async {
            let _stream = self.streams.acquire().await;
            self.link.call(method, request).await
        };
        match self.ended.run_until_cancelled(call).await {
            Some(Ok(reply)) => Ok(reply),
            Some(Err(error)) => Err(self.diagnose(error).await),
            None => Err(self.check().err().unwrap_or_else(disconnected)),
        }
    }

    /// Like [`call`](Self::call), but works from any thread.
    pub(super) fn request<Q, A>(self: &Arc<Self>, method: &'static str, request: Q) -> Pending<A>
    where
        Q: Message + 'static,
        A: Message + Default + 'static,
    {
        let session = self.clone();
        self.tasks.run(async move { session.call(method, request).await })
    }

    /// Runs the items in order, and returns the last item's results.
    pub(super) fn enqueue(self: &Arc<Self>, items: Vec<Item>) -> Pending<Results> {
        let queue = items.into_iter().map(|item| QueueItem { item: Some(item) }).collect();
        let reply = self
            .request(method::ENQUEUE, EnqueueRequest { context_id: self.cluster.context, queue });
        let last = |mut reply: EnqueueResponse| reply.queue_response.pop().unwrap_or_default();
        reply.map(move |reply| reply.map(last)).boxed()
    }
}

async fn within<T>(limit: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
    timeout(limit, work)
        .await
        .map_err(|_| error!(Unavailable, "no answer came within {limit:?}"))?
}
