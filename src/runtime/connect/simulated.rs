//! A connection to a worker of a simulation, which comes and goes as a real one does.

use std::pin::pin;
use std::sync::Arc;

use futures::StreamExt;
use futures::future::OptionFuture;
use tokio::select;
use tokio::sync::mpsc;

use super::connections::{DisconnectRequest, TaskReservation, listed};
use super::monitor::{FIRST_BACKOFF, LONGEST_BACKOFF};
use crate::actors::DeviceChange;
use crate::device::{Device, DeviceName, Pending};
use crate::remote::Address;
use crate::runtime::Devices;
use crate::runtime::context::RuntimeContext;

pub trait SimulatedWorkers: Send + Sync {
    /// Adds those of the worker's devices that are missing, as devices of `task`. It fails with
    /// `Unavailable` if the worker cannot be reached.
    fn join(&self, devices: Devices, address: &Address, task: &DeviceName) -> Pending<Vec<Device>>;
}

#[cfg(feature = "testkit")]
impl Devices {
    pub(crate) fn simulate_workers(&self, workers: impl SimulatedWorkers + 'static) {
        self.runtime.connections.simulated.get_or_init(|| Box::new(workers));
    }
}

pub struct SimulatedMonitor {
    pub runtime: Arc<RuntimeContext>,
    pub address: Address,
    pub reservation: TaskReservation,
}

impl SimulatedMonitor {
    pub fn dial(&self) -> Pending<Vec<Device>> {
        let workers = self.runtime.connections.simulated.get().expect("a simulation has set them");
        workers.join(
            Devices { runtime: self.runtime.clone() },
            &self.address,
            &self.reservation.task,
        )
    }

    /// Dials the worker whenever one of its devices is missing, until it is disconnected.
    pub async fn run(
        self,
        is_down: bool,
        mut disconnects: mpsc::UnboundedReceiver<DisconnectRequest>,
    ) {
        let (system, task) = (self.runtime.system.clone(), self.reservation.task.clone());
        let (mut events, mut backoff) = (pin!(system.events()), FIRST_BACKOFF);
        let mut next_dial = is_down.then(|| system.host.now() + backoff);
        loop {
            select! {
                biased;
                Some(request) = disconnects.recv() => {
                    let devices = listed(&system, &task).iter().map(|it| it.name().into()).collect();
                    match system.remove(devices).await {
                        Err(error) => drop(request.send(Err(error))),
                        Ok(()) => {
                            drop(self);
                            return drop(request.send(Ok(())));
                        }
                    }
                }
                event = events.next() => {
                    let Some(event) = event else { return };
                    let is_given_up = matches!(event.change, DeviceChange::GivenUp)
                        && task.matches(event.device.name());
                    if next_dial.is_none() && (is_given_up || event.missed > 0) {
                        backoff = FIRST_BACKOFF;
                        next_dial = Some(system.host.now() + backoff);
                    }
                }
                Some(()) = OptionFuture::from(next_dial.map(|it| system.host.sleep_until(it))) => {
                    backoff = LONGEST_BACKOFF.min(2 * backoff);
                    next_dial = self.dial().await.err().map(|_| system.host.now() + backoff);
                }
            }
        }
    }
}
