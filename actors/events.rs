//! The stream of changes to a runtime's devices.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};

use futures::stream::{self, BoxStream, Stream, StreamExt};
use tokio::sync::broadcast::Receiver;
use tokio::sync::broadcast::error::RecvError;

use crate::device::Device;
use crate::error::Error;

/// How many events a slow reader may fall behind before it misses some.
pub(super) const BACKLOG: usize = 1024;

/// Something that happened to a device.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceEvent {
    /// The [epoch](crate::device::StaticDeviceManager::epoch) of the snapshot that first showed the
    /// change. Devices that change together share an epoch.
    pub epoch: u64,
    /// The incarnation that changed.
    pub device: Device,
    /// What happened.
    pub change: DeviceChange,
    /// How many events just before this one were dropped because the reader was 1,024 behind.
    pub missed: u64,
}

/// The kinds of [`DeviceEvent`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum DeviceChange {
    /// The device was added.
    Joined,
    /// The device's removal has begun.
    Draining,
    /// The device's removal failed, and it goes on serving.
    Resumed,
    /// The device was removed, or the runtime shut down.
    Removed,
    /// The device crashed, or could not be made again after a crash.
    Crashed(Error),
    /// The device is the new incarnation of one that crashed.
    Restarted,
    /// The device used up its restart budget, and is no longer listed.
    GivenUp,
}

/// The device's name and what happened, on one line.
impl fmt::Display for DeviceEvent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ", self.device.name())?;
        f.write_str(match &self.change {
            DeviceChange::Joined => "joined",
            DeviceChange::Draining => "is draining",
            DeviceChange::Resumed => "serves on",
            DeviceChange::Removed => "was removed",
            DeviceChange::Crashed(cause) => {
                let (cause, own) = (cause.message(), format!("{} crashed: ", self.device.name()));
                return write!(f, "crashed: {}", cause.strip_prefix(&own).unwrap_or(cause));
            }
            DeviceChange::Restarted => "restarted",
            DeviceChange::GivenUp => "was given up",
        })
    }
}

/// A `Stream` of the [`DeviceEvent`]s that follow its creation. The stream ends when the runtime
/// does.
pub struct DeviceEvents(BoxStream<'static, DeviceEvent>);

impl DeviceEvents {
    pub(super) fn new(receiver: Option<Receiver<DeviceEvent>>) -> Self {
        let next = |receiver: Option<Receiver<DeviceEvent>>| async move {
            let (mut receiver, mut missed) = (receiver?, 0);
            loop {
                match receiver.recv().await {
                    Ok(event) => return Some((DeviceEvent { missed, ..event }, Some(receiver))),
                    Err(RecvError::Lagged(count)) => missed += count,
                    Err(RecvError::Closed) => return None,
                }
            }
        };
        Self(stream::unfold(receiver, next).fuse().boxed())
    }
}

impl Stream for DeviceEvents {
    type Item = DeviceEvent;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<DeviceEvent>> {
        self.0.poll_next_unpin(context)
    }
}

impl fmt::Debug for DeviceEvents {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeviceEvents").finish_non_exhaustive()
    }
}
