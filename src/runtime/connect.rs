//! Connecting to workers, and keeping their devices in the runtime as they go and come back.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio::select;
use tokio::sync::{mpsc, oneshot};

use super::Devices;
use crate::actors::{DeviceChange, DeviceEvent, Fleet, shut_down};
use crate::device::{Device, DeviceManager, DeviceName};
use crate::error::{Code, Error, Result, bail, choices, ensure, error};
use crate::remote::{Address, Credentials, Dialing, Endpoint, Roster, Session, wire};

const FIRST_BACKOFF: Duration = Duration::from_millis(20);
const LONGEST_BACKOFF: Duration = Duration::from_secs(1);

/// A request to disconnect.
type Dismissal = oneshot::Sender<Result<()>>;

/// A runtime's workers, by task.
#[derive(Default)]
pub struct Connections {
    roster: Arc<Roster>,
    tasks: Mutex<BTreeMap<DeviceName, (Address, mpsc::UnboundedSender<Dismissal>)>>,
}

/// A connection that is about to be made. Set any options, then await it for the worker's devices.
#[derive(Debug)]
#[must_use = "nothing is connected until this is awaited"]
pub struct Connect {
    devices: Devices,
    address: String,
    task: Option<(String, u32)>,
    credentials: Credentials,
    patience: Duration,
}

impl Connect {
    pub(super) fn new(devices: Devices, address: String) -> Self {
        Self {
            devices,
            address,
            task: None,
            credentials: Credentials::new(),
            patience: Duration::from_secs(4),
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

    /// The longest that the worker may be silent before it is given up, with all its state. A busy
    /// worker is not silent. The default is 4 s.
    pub fn patience(self, patience: Duration) -> Self {
        Self { patience, ..self }
    }

    async fn run(self) -> Result<Vec<Device>> {
        let Self {
            devices: Devices { fleet, connections, .. },
            address,
            task,
            credentials,
            patience,
        } = self;
        ensure!(
            fleet.host.simulator().is_none(),
            Unimplemented,
            "a simulation has no real network"
        );
        ensure!(patience >= Duration::from_millis(10), "the patience must be at least 10 ms");
        let (address, (dismiss, dismissals)): (Address, _) =
            (address.parse()?, mpsc::unbounded_channel());
        let post = Post::take(connections, &fleet, task, &address, dismiss)?;
        let (task, roster, crashing) =
            (post.task.clone(), post.connections.roster.clone(), fleet.clone());
        let on_loss = {
            let task = task.clone();
            // An error means that the device has ended already.
            Arc::new(move |loss: &Error| {
                listed(&crashing, &task)
                    .iter()
                    .for_each(|device| drop(crashing.crash(device, loss)))
            })
        };
        let endpoint =
            Endpoint::new(Dialing { address, credentials, task, roster, patience, on_loss })?;
        let session = endpoint.open().await?;
        // The keeper adds the devices, so that they have it even if this future is dropped.
        let (reply, joined) = oneshot::channel();
        fleet.host.spawn(
            Keeper { fleet: fleet.clone(), endpoint, post }.keep(session, reply, dismissals),
        );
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
                        "{place}: {}; is a worker listening there, and without TLS?",
                        error.message()
                    )
                }
                _ => error.within(place),
            })
        })
    }
}

impl Connections {
    pub async fn disconnect(&self, address: &str) -> Result<()> {
        let (address, (reply, outcome)): (Address, _) = (address.parse()?, oneshot::channel());
        {
            let tasks = self.tasks.lock();
            let Some((_, dismiss)) = tasks.values().find(|(known, _)| *known == address) else {
                let known = choices(tasks.values().map(|(known, _)| known.to_string()));
                bail!(NotFound, "no worker is connected at {address}; the workers are {known}")
            };
            drop(dismiss.send(reply));
        }
        outcome
            .await
            .map_err(|_| error!(NotFound, "the worker at {address} is no longer connected"))?
    }
}

/// Holds a task's name until it is dropped.
struct Post {
    connections: Arc<Connections>,
    task: DeviceName,
}

impl Post {
    fn take(
        connections: Arc<Connections>,
        fleet: &Fleet,
        wanted: Option<(String, u32)>,
        address: &Address,
        dismiss: mpsc::UnboundedSender<Dismissal>,
    ) -> Result<Self> {
        let mut tasks = connections.tasks.lock();
        if let Some((task, _)) = tasks.iter().find(|(_, (known, _))| known == address) {
            bail!(AlreadyExists, "it is connected already, as {task}");
        }
        let is_free =
            |task: &DeviceName| !tasks.contains_key(task) && listed(fleet, task).is_empty();
        let task = match wanted {
            Some((job, index)) => wire::task_of(&job, index as i32)?,
            None => (0..)
                .flat_map(|index| wire::task_of("worker", index))
                .find(is_free)
                .expect("they never end"),
        };
        ensure!(is_free(&task), AlreadyExists, "the task {task} is taken");
        tasks.insert(task.clone(), (address.clone(), dismiss));
        drop(tasks);
        Ok(Self { connections, task })
    }
}

impl Drop for Post {
    fn drop(&mut self) {
        self.connections.roster.forget(&self.task);
        self.connections.tasks.lock().remove(&self.task);
    }
}

fn listed(fleet: &Fleet, task: &DeviceName) -> Vec<Device> {
    Vec::from_iter(fleet.snapshot().list().into_iter().filter(|device| task.matches(device.name())))
}

/// Looks after one worker, on the supervisor's thread. The supervisor restarts its devices if it is
/// soon back. If they have been given up by then, this adds them again.
struct Keeper {
    fleet: Fleet,
    endpoint: Arc<Endpoint>,
    post: Post,
}

impl Keeper {
    async fn keep(
        self,
        session: Arc<Session>,
        joined: oneshot::Sender<Result<Vec<Device>>>,
        mut dismissals: mpsc::UnboundedReceiver<Dismissal>,
    ) {
        let devices = self.add_missing(&session, None).await;
        if devices.is_err() {
            drop(self);
            return drop(joined.send(devices));
        }
        drop(joined.send(devices));
        let mut session = Some(session);
        loop {
            let dismissal = match session.clone() {
                Some(open) => self.attend(&open, &mut dismissals).await,
                None => select! {
                    open = self.redial() => { session = Some(open); continue }
                    Some(dismissal) = dismissals.recv() => Some(dismissal),
                },
            };
            let Some(dismissal) = dismissal else {
                session = None;
                continue;
            };
            match self.leave().await {
                Err(error) => drop(dismissal.send(Err(error))),
                Ok(()) => {
                    drop(self);
                    return drop(dismissal.send(Ok(())));
                }
            }
        }
    }

    /// Returns when the session has ended, or with a request to disconnect.
    async fn attend(
        &self,
        session: &Session,
        dismissals: &mut mpsc::UnboundedReceiver<Dismissal>,
    ) -> Option<Dismissal> {
        let (mut events, mut has_tried_to_leave) = (pin!(self.fleet.events()), false);
        let mut joining = self.add_missing(session, None).await;
        loop {
            if let Err(error) = std::mem::replace(&mut joining, Ok(Vec::new())) {
                tracing::warn!(%error, task = %self.post.task, "a worker's devices cannot join");
            }
            select! {
                biased;
                () = session.ended.cancelled() => return None,
                Some(dismissal) = dismissals.recv() => return Some(dismissal),
                () = session.leaving.cancelled(), if !has_tried_to_leave => {
                    has_tried_to_leave = true;
                    if let Err(error) = self.leave().await {
                        tracing::warn!(%error, task = %self.post.task, "a worker is shutting down with our state");
                    }
                }
                Some(DeviceEvent { device, change, missed, .. }) = events.next() => {
                    if missed > 0 || matches!(change, DeviceChange::GivenUp) {
                        joining = self.add_missing(session, (missed == 0).then(|| device.name())).await;
                    }
                }
            }
        }
    }

    async fn redial(&self) -> Arc<Session> {
        let mut backoff = FIRST_BACKOFF;
        loop {
            self.fleet.host.sleep(backoff).await;
            match self.endpoint.open().await {
                Ok(session) => return session,
                Err(error) => {
                    tracing::debug!(%error, task = %self.post.task, "the worker is not back")
                }
            }
            backoff = LONGEST_BACKOFF.min(2 * backoff);
        }
    }

    async fn add_missing(
        &self,
        session: &Session,
        only: Option<&DeviceName>,
    ) -> Result<Vec<Device>> {
        let (mut devices, snapshot) = (self.endpoint.devices(session)?, self.fleet.snapshot());
        devices.retain(|(device, _)| {
            snapshot.named(device.name()).is_none() && only.is_none_or(|only| only == device.name())
        });
        if devices.is_empty() { Ok(Vec::new()) } else { self.fleet.add(|| Ok(devices)).await }
    }

    /// Drains the devices, moves their state away and closes the session.
    async fn leave(&self) -> Result<()> {
        loop {
            let (epoch, devices) = (self.fleet.epoch(), listed(&self.fleet, &self.post.task));
            match self
                .fleet
                .remove(devices.iter().map(|device| device.name().into()).collect())
                .await
            {
                // One of them was given up meanwhile.
                Err(error)
                    if error.code() == Code::InvalidArgument && self.fleet.epoch() > epoch => {}
                outcome => break outcome?,
            }
        }
        self.endpoint.close().await
    }
}
