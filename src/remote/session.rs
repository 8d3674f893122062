//! One context on one worker. Once it is lost, so is everything that was made in it.

use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures::FutureExt;
use prost::Message;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::exchange::Exchange;
use super::thread::{Tasks, disconnected};
use super::upkeep::{self, Chores};
use super::value::Value;
use super::{Dialing, Link, Roster};
use crate::device::Uploads;
use crate::device::{CPU, DeviceName, Pending};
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
    /// Its id, and the devices that the worker has been told of.
    view: tokio::sync::Mutex<(u64, Vec<DeviceAttributes>)>,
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
        let (exchange, uploads, live_values, loss, ended, leaving) = Default::default();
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
            view: (view, cluster).into(),
            on_loss,
            loss,
            ended,
            leaving,
        });
        session.attend(upkeep::watch_health(session.clone(), patience));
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
            let request = async {
                let context_view_id = self.view.lock().await.0;
                let request =
                    CloseContextRequest { context_id: self.roster.context, context_view_id };
                self.link.call::<_, Empty>(method::CLOSE_CONTEXT, request).await
            };
            if let Err(error) = within(patience, request).await {
                tracing::debug!(%error, task = %self.task, "the context is left to expire");
            }
            self.end();
        }
    }

    pub(super) async fn keep_alive(&self) -> Result<()> {
        let request = ContextId { context_id: self.roster.context };
        let reply: Result<KeepAliveResponse> = self.link.call(method::KEEP_ALIVE, request).await;
        if reply?.is_leaving {
            self.leaving.cancel();
        }
        Ok(())
    }

    /// Finds out whether a failure means that the worker is gone. A connection that breaks while the
    /// worker lives on costs only the calls that were on it.
    pub(super) async fn diagnose(&self, error: Error) -> Error {
        use Code::*;
        if !matches!(error.code(), Unavailable | Aborted | Cancelled | Unknown | Internal) {
            return error;
        }
        let probe = async {
            match self.keep_alive().await {
                // That may have gone over the broken connection.
                Err(cause) if cause.code() == Unavailable => self.link.distrust().await,
                answer => return answer,
            }
            self.keep_alive().await
        };
        match self.ended.run_until_cancelled(probe).await {
            Some(Err(cause)) if cause.code() == Aborted => {
                self.lose("it has restarted, or has let our context expire")
            }
            Some(Err(cause)) => self.lose(cause.message()),
            _ => {}
        }
        self.check().err().unwrap_or_else(|| match error.code() {
            Unavailable => Error::interruption(error.message().to_owned()),
            _ => error,
        })
    }

    /// This must run on a network thread.
    async fn call<Q, A>(&self, method: &'static str, request: Q) -> Result<A>
    where
        Q: Message + 'static,
        A: Message + Default + 'static,
    {
        match self.ended.run_until_cancelled(self.link.call(method, request)).await {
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

    /// Tells the worker of another, unless it knows. Few ever need to, and a stock worker drops its
    /// compiled kernels whenever it is told.
    pub(super) fn introduce(self: &Arc<Self>, other: &Self) -> Pending<()> {
        let (session, other) = (self.clone(), other.host_cpu.clone());
        // It is never abandoned, or we would not know which view the worker has.
        self.tasks.run_to_end(async move { session.update_view(&other).await })
    }

    async fn update_view(&self, wanted: &DeviceAttributes) -> Result<()> {
        let mut view = self.view.lock().await;
        if !view.1.contains(wanted) {
            // Each view uses up an id, to keep the next session's above it.
            self.roster.new_id();
            let (server, cluster) = self.roster.describe(&self.task);
            let request = UpdateContextRequest {
                server_def: Some(server),
                cluster_device_attributes: cluster.clone(),
                context_id: self.roster.context,
                context_view_id: view.0 + 1,
            };
            let _: Empty = self.call(method::UPDATE_CONTEXT, request).await?;
            *view = (view.0 + 1, cluster);
        }
        Ok(())
    }
}

async fn within<T>(limit: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
    timeout(limit, work)
        .await
        .map_err(|_| error!(Unavailable, "no answer came within {limit:?}"))?
}
