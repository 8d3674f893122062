//! Keeping a worker's devices in the runtime as it goes and comes back.

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::StreamExt;
use tokio::select;
use tokio::sync::{mpsc, oneshot};

use super::connections::{DisconnectRequest, TaskReservation, listed};
use crate::actors::{DeviceChange, DeviceEvent, SystemHandle};
use crate::device::{Device, DeviceName};
use crate::error::{Code, Result};
use crate::remote::{Endpoint, Session};

pub const FIRST_BACKOFF: Duration = Duration::from_millis(20);
pub const LONGEST_BACKOFF: Duration = Duration::from_secs(1);

/// Looks after one worker, on the supervisor's thread. The supervisor restarts the worker's devices
/// if the worker is soon back. If the devices have been given up by then, the monitor adds them
/// again.
pub struct WorkerMonitor {
    pub system: SystemHandle,
    pub endpoint: Arc<Endpoint>,
    pub reservation: TaskReservation,
}

impl WorkerMonitor {
    /// Without a `session`, the worker is down to begin with.
    pub async fn run(
        self,
        mut session: Option<Arc<Session>>,
        joined: oneshot::Sender<Result<Vec<Device>>>,
        mut disconnects: mpsc::UnboundedReceiver<DisconnectRequest>,
    ) {
        let devices = match &session {
            Some(session) => self.add_missing(session, None).await,
            None => Ok(Vec::new()),
        };
        if devices.is_err() {
            drop(self);
            return drop(joined.send(devices));
        }
        drop(joined.send(devices));
        loop {
            let request = match session.clone() {
                Some(open) => self.watch_session(&open, &mut disconnects).await,
                None => select! {
                    open = self.redial() => { session = Some(open); continue }
                    Some(request) = disconnects.recv() => Some(request),
                },
            };
            let Some(request) = request else {
                session = None;
                continue;
            };
            match self.leave(None).await {
                Err(error) => drop(request.send(Err(error))),
                Ok(()) => {
                    drop(self);
                    return drop(request.send(Ok(())));
                }
            }
        }
    }

    /// Returns when the session has ended, or with a request to disconnect.
    async fn watch_session(
        &self,
        session: &Session,
        disconnects: &mut mpsc::UnboundedReceiver<DisconnectRequest>,
    ) -> Option<DisconnectRequest> {
        let (mut events, mut has_tried_to_leave) = (pin!(self.system.events()), false);
        let mut joining = self.add_missing(session, None).await;
        loop {
            if let Err(error) = std::mem::replace(&mut joining, Ok(Vec::new())) {
                tracing::warn!(%error, task = %self.reservation.task, "a worker's devices cannot join");
            }
            select! {
                biased;
                () = session.ended.cancelled() => return None,
                Some(request) = disconnects.recv() => return Some(request),
                () = session.leaving.cancelled(), if !has_tried_to_leave => {
                    has_tried_to_leave = true;
                    if let Err(error) = self.leave(session.departure()).await {
                        tracing::warn!(%error, task = %self.reservation.task, "a worker is shutting down with our state");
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
        let (mut backoff, mut has_warned) = (FIRST_BACKOFF, false);
        loop {
            self.system.host.sleep(backoff).await;
            match self.endpoint.open().await {
                Ok(session) => return session,
                Err(error)
                    if error.code() != Code::Unavailable
                        && !std::mem::replace(&mut has_warned, true) =>
                {
                    tracing::warn!(%error, task = %self.reservation.task, "the worker answers, but cannot be used")
                }
                Err(error) => {
                    tracing::debug!(%error, task = %self.reservation.task, "the worker is not back")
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
        let (mut devices, snapshot) = (self.endpoint.devices(session)?, self.system.snapshot());
        devices.retain(|(device, _)| {
            snapshot.named(device.name()).is_none() && only.is_none_or(|only| only == device.name())
        });
        if devices.is_empty() { Ok(Vec::new()) } else { self.system.add(|| Ok(devices)).await }
    }

    /// Drains the devices, moves their state away and closes the session. If the worker has given
    /// the time of its `departure`, the host keeps the state that no device can take.
    async fn leave(&self, departure: Option<Instant>) -> Result<()> {
        loop {
            let (epoch, devices) =
                (self.system.epoch(), listed(&self.system, &self.reservation.task));
            let notice = departure.map(|time| time.saturating_duration_since(Instant::now()));
            let selectors = devices.iter().map(|device| device.name().into()).collect();
            match self.system.remove_with_notice(selectors, notice).await {
                // The user is removing one of the devices, and that removal may yet fail.
                Err(error) if error.code() == Code::FailedPrecondition && notice.is_some() => {
                    self.system.change_after(epoch).await?
                }
                // One of the devices was given up meanwhile.
                Err(error)
                    if error.code() == Code::InvalidArgument && self.system.epoch() > epoch => {}
                outcome => break outcome?,
            }
        }
        self.endpoint.close().await
    }
}
