//! One context on one worker. Once it is lost, so is everything that was made in it.

use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use futures::FutureExt;
use prost::Message;
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::exchange::Exchange;
use super::stalls::{self, Stalls};
use super::thread::{Tasks, disconnected};
use super::transfer::Routes;
use super::upkeep::{self, Chores};
use super::value::Value;
use super::wire::MAX_CALLS;
use super::{Dialing, Link, Roster};
use crate::device::{CPU, DeviceName, Pending, Uploads};
use crate::error::{Code, Error, Result, ensure, error};
use crate::proto::eager::*;

/// After this long without a word from us, the worker frees all that we have there.
const CONTEXT_LIFETIME: Duration = Duration::from_secs(600);
/// A stock worker sets up all its devices for its first context.
const SETUP_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Session {
    pub(super) task: DeviceName,
    /// Under the names that we have given them.
    pub(super) devices: Vec<DeviceAttributes>,
    /// Where tensors enter and leave the worker.
    pub(super) host_cpu: DeviceAttributes,
    pub(super) is_tensorcast: bool,
    pub(super) roster: Arc<Roster>,
    pub(super) link: Link,
    pub(super) tasks: Tasks,
    pub(super) exchange: Exchange,
    pub(super) chores: Chores,
    pub(super) uploads: Uploads<Value>,
    pub(super) live_values: AtomicUsize,
    pub(super) routes: Routes,
    pub(super) stalls: Stalls,
    /// Half of the connection's streams, so that health checks never wait for one.
    streams: Semaphore,
    departure: OnceLock<Instant>,
    on_loss: Arc<dyn Fn(&Error) + Send + Sync>,
    loss: OnceLock<Error>,
    pub ended: CancellationToken,
    /// The worker is shutting down, and waits for us to go.
    pub leaving: CancellationToken,
}

impl Session {
    pub(super) async fn open(dialing: Dialing, tasks: Tasks) -> Result<Arc<Self>> {
        let Dialing { address, credentials, task, roster, patience, on_loss } = dialing;
        let link = Link::new(address, credentials, patience);
        let status: DeviceList = within(patience, link.call(method::GET_STATUS, Empty {})).await?;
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
        roster.enrol(&task, &link.address, &devices)?;

        // It is above any earlier view, so this replaces a context of ours that the worker still has.
        let (view, (server, cluster)) = (roster.new_id() as u64, roster.describe(&task));
        let request = CreateContextRequest {
            server_def: Some(server),
            keep_alive_secs: CONTEXT_LIFETIME.as_secs() as i64,
            cluster_device_attributes: cluster.clone(),
            context_id: roster.context,
            context_view_id: view,
            is_tensorcast: true,
        };
        let _: Empty = within(SETUP_TIMEOUT, link.call(method::CREATE_CONTEXT, request)).await?;
        let (chores, backlog) = Chores::new();
        let (exchange, uploads, live_values, stalls, departure, loss, ended, leaving) =
            Default::default();
        let session = Arc::new(Self {
            task,
            devices,
            host_cpu,
            is_tensorcast: status.is_tensorcast,
            roster,
            link,
            tasks,
            exchange,
            chores,
            uploads,
            live_values,
            routes: Routes::new(cluster),
            streams: Semaphore::new(MAX_CALLS / 2),
            stalls,
            departure,
            on_loss,
            loss,
            ended,
            leaving,
        });
        session.attend(upkeep::watch_health(session.clone(), patience));
        session.attend(stalls::watch(session.clone()));
        session.attend(upkeep::do_chores(session.clone(), backlog));
        if session.is_tensorcast {
            session.attend(Exchange::serve(session.clone()));
        }
        Ok(session)
    }

    /// Runs a task for as long as the session lasts.
    pub(super) fn attend(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.tasks.spawn(self.ended.clone().run_until_cancelled_owned(task).map(drop));
    }

    pub(super) fn check(&self) -> Result<()> {
        self.loss.get().cloned().map_or(Ok(()), Err)
    }

    /// Gives the worker up. Its devices crash before any call hears of it, so no retry comes back.
    pub(super) fn lose(&self, cause: &str) {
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
    pub(super) async fn close(&self, patience: Duration) {
        if self.loss.set(disconnected()).is_ok() {
            // A view below the worker's would be ignored.
            let (context_id, context_view_id) = (self.roster.context, self.roster.new_id() as u64);
            let request = CloseContextRequest { context_id, context_view_id };
            let request = self.link.call::<_, Empty>(method::CLOSE_CONTEXT, request);
            if let Err(error) = within(patience, request).await {
                tracing::debug!(%error, task = %self.task, "the context is left to expire");
            }
            self.end();
        }
    }

    /// When a worker that is leaving stops waiting for us.
    pub fn departure(&self) -> Option<Instant> {
        self.departure.get().copied()
    }

    /// Gives the id of the worker's view of the cluster.
    pub(super) async fn keep_alive(&self) -> Result<u64> {
        let request = KeepAliveRequest { context_id: self.roster.context };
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
        self.examine().await;
        self.check().err().unwrap_or_else(|| match error.code() {
            Unavailable => Error::interruption(error.message().to_owned()),
            _ => error,
        })
    }

    /// Gives the worker up, unless it still has our context.
    pub(super) async fn examine(&self) {
        let probe = async {
            match self.keep_alive().await {
                // That may have gone over the broken connection.
                Err(cause) if cause.code() == Code::Unavailable => self.link.distrust().await,
                answer => return answer,
            }
            self.keep_alive().await
        };
        match self.ended.run_until_cancelled(probe).await {
            Some(Err(cause)) if cause.code() == Code::Aborted => {
                self.lose("it has restarted, or has let our context expire")
            }
            Some(Err(cause)) => self.lose(cause.message()),
            _ => {}
        }
    }

    /// This must run on a network thread.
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

    /// Like [`call`](Self::call), from any thread.
    pub(super) fn request<Q, A>(self: &Arc<Self>, method: &'static str, request: Q) -> Pending<A>
    where
        Q: Message + 'static,
        A: Message + Default + 'static,
    {
        let session = self.clone();
        self.tasks.run(async move { session.call(method, request).await })
    }

    /// Runs the items in order, and gives the last one's results.
    pub(super) fn enqueue(self: &Arc<Self>, items: Vec<Item>) -> Pending<Results> {
        let queue = items.into_iter().map(|item| QueueItem { item: Some(item) }).collect();
        let reply = self
            .request(method::ENQUEUE, EnqueueRequest { context_id: self.roster.context, queue });
        let last = |mut reply: EnqueueResponse| reply.queue_response.pop().unwrap_or_default();
        reply.map(move |reply| reply.map(last)).boxed()
    }
}

async fn within<T>(limit: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
    timeout(limit, work)
        .await
        .map_err(|_| error!(Unavailable, "no answer came within {limit:?}"))?
}
