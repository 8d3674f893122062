//! What the actors ask of a simulation, and what they tell it.

#![cfg_attr(not(feature = "testkit"), expect(dead_code))]

use std::cell::RefCell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::{BoxFuture, LocalBoxFuture};
use uuid::Uuid;

use super::events::DeviceChange;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::tensor::Tensor;

/// Makes a task on the thread that is to run it.
pub type LocalTask = Box<dyn FnOnce() -> LocalBoxFuture<'static, ()> + Send>;

/// The interface of a simulation. Only `host/` calls it: the actors ask their `Host`.
pub trait Simulator: Send + Sync {
    fn now(&self) -> Instant;

    fn new_id(&self) -> Uuid;

    fn sleep_until(&self, moment: Instant) -> BoxFuture<'static, ()>;

    fn spawn(&self, owner: Option<&Device>, task: LocalTask);

    /// How long the next piece of blocking work takes.
    fn blocking_time(&self) -> Duration;

    /// Gives a device work, and returns when it will have done it.
    fn occupy(&self, device: &Device, work: usize) -> Instant;

    /// Calls `arrive` when a message has crossed its link, or with the reason why it has not.
    fn transmit(self: Arc<Self>, message: LinkMessage, arrive: Box<dyn FnOnce(Result<()>) + Send>);

    /// Fails if a fault has been set for the device at this point.
    fn check_fault(&self, device: &Device, point: FaultPoint) -> Result<()>;

    fn record_run(&self, call: &CallLabel, event: RunEvent);

    fn record_model(&self, model: &ModelLabel, event: ModelEvent);

    fn record_change(&self, device: &Device, change: &DeviceChange);
}

thread_local! {
    /// The simulation that this thread is running.
    pub static CURRENT: RefCell<Option<Arc<dyn Simulator>>> = const { RefCell::new(None) };
}

/// How a model is named in the metrics and in a simulation's flow.
#[derive(Clone)]
pub struct ModelLabel {
    pub name: Arc<str>,
    pub version: Option<u64>,
}

/// Who has asked for a call.
#[derive(Clone, Copy, PartialEq)]
pub enum CallOrigin {
    User,
    Batch,
    Replay,
}

pub struct CallLabel {
    pub id: Uuid,
    pub model: ModelLabel,
    pub function: Arc<str>,
    pub origin: CallOrigin,
}

/// Something that has happened to a model or to its state.
pub enum ModelEvent<'a> {
    Swapped,
    Snapshot,
    Compacted,
    Recovering,
    Recovered(Option<&'a Error>),
    Saved(Option<&'a Error>),
}

/// A message between the caller's side and a device, or between two devices.
pub enum LinkMessage {
    Start { to: Device, bytes: usize },
    Tensor { from: Device, to: Device, bytes: usize },
    Results { from: Device, bytes: usize },
    HealthCheck { to: Device },
}

/// A point at which a simulation can make a device fail.
pub enum FaultPoint<'a> {
    Restart,
    Run,
    /// An op is about to run. The names of fused ops are joined by `+`.
    Op(&'a str),
}

/// A step in the life of a call, for its metrics and for a simulation's flow.
pub enum RunEvent<'a> {
    Called,
    /// The call has joined a batch, which in a simulation has this id.
    Batched(Option<u128>),
    Queued(&'a Device),
    Admitted,
    PartitionStarted(&'a Device),
    TensorSent {
        from: &'a Device,
        to: &'a Device,
        tensor: &'a Tensor,
    },
    PartitionEnded {
        device: &'a Device,
        error: Option<&'a Error>,
    },
    Retried(&'a Error),
    Done(Option<&'a Error>),
}
