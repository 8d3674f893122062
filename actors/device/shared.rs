//! What one incarnation of a device shares with its runs, wherever they are.

use std::sync::Arc;

use super::fair_queue::FairQueue;
use crate::actors::admission::Gate;
use crate::actors::host::{Host, Spawner};
use crate::actors::simulator::FaultPoint;
use crate::device::{Device, DeviceState};
use crate::error::{Error, Result, catch_panic, error};
use crate::pool::Pool;

pub struct DeviceShared {
    pub device: Device,
    pub gate: Arc<Gate>,
    pub pool: Pool,
    pub long_turns: Arc<FairQueue>,
    pub spawner: Spawner,
    /// The supervisor's host, if the backend might block the device's own thread and so its timers.
    pub outside_timers: Option<Host>,
    /// Tells the supervisor that the device has crashed.
    pub report_crash: Box<dyn Fn(Device, Error) + Send + Sync>,
}

impl DeviceShared {
    /// A host whose timers fire whatever the backend does.
    pub fn timers(&self) -> &Host {
        self.outside_timers.as_ref().unwrap_or(&self.spawner.host)
    }

    pub fn host(&self) -> &Host {
        &self.spawner.host
    }

    /// Fails if a simulation has set a fault for this device at this point.
    pub fn check_fault(&self, point: FaultPoint) -> Result<()> {
        self.host().check_fault(&self.device, point)
    }

    /// Calls into the backend. A panic or a fatal error there ends the incarnation.
    pub fn guard<T>(&self, call: impl FnOnce() -> Result<T>) -> Result<T> {
        match catch_panic(call) {
            Ok(Err(error)) if !error.is_fatal() => Err(error),
            outcome => outcome.flatten().inspect_err(|cause| self.crash(cause)),
        }
    }

    /// Ends the incarnation as crashed, unless it has ended already.
    pub fn crash(&self, cause: &Error) {
        let reason = error!(Unavailable, "{} crashed: {}", self.device.name(), cause.message());
        // The gate closes first, so that no retry of a run that has seen the crash can come back
        // in.
        if self.gate.refuse_with(|| self.device.end(DeviceState::Crashed, &reason)) {
            self.gate.end(&reason);
            (self.report_crash)(self.device.clone(), reason);
        }
    }

    /// The order of the steps ensures that a device that says it is serving has an open gate, or
    /// had one a moment ago.
    pub fn set_draining(&self, draining: bool) {
        if draining {
            self.device.set_draining(true);
            self.gate.close();
        } else {
            self.gate.open();
            self.device.set_draining(false);
        }
    }
}
