//! How fast each simulated device is, and what is wrong with it.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::actors::simulator::FaultPoint;
use crate::device::{Device, Reservation};
use crate::error::{Error, Result, ensure};

/// The work of starting any segment.
const OVERHEAD: usize = 2000;

/// The speed and faults of a device, which stay with its name through all its incarnations.
pub struct SimDeviceState {
    pub speed: f64,
    /// The incarnation that last had work.
    busy_incarnation: u64,
    /// When that incarnation will have done its work.
    busy_until: Duration,
    pub faults: Faults,
}

#[derive(Default)]
pub struct Faults {
    pub slowdown: Option<f64>,
    pub is_unplugged: bool,
    /// The incarnations that are frozen.
    pub frozen: Vec<u64>,
    pub failing_runs: Vec<FailingRun>,
    pub failing_ops: BTreeMap<String, Error>,
    pub filling: Vec<Reservation>,
}

pub struct FailingRun {
    /// How many runs start before the one that fails.
    pub runs_before: usize,
    pub error: Error,
}

impl Default for SimDeviceState {
    fn default() -> Self {
        Self {
            speed: 1.0,
            busy_incarnation: 0,
            busy_until: Duration::ZERO,
            faults: Faults::default(),
        }
    }
}

impl SimDeviceState {
    /// Gives the device work, and returns when the work will be done.
    pub fn occupy(&mut self, device: &Device, work: usize, now: Duration) -> Duration {
        let nanoseconds =
            (OVERHEAD + work) as f64 * self.faults.slowdown.unwrap_or(1.0) / self.speed;
        let time = Duration::from_nanos(nanoseconds.clamp(1.0, 1e18) as u64);
        if device.check().is_err() {
            return now + time;
        }
        let incarnation = device.info().incarnation();
        let start =
            if self.busy_incarnation == incarnation { self.busy_until.max(now) } else { now };
        (self.busy_incarnation, self.busy_until) = (incarnation, start + time);
        self.busy_until
    }
}

impl Faults {
    pub fn check_fault(&mut self, point: FaultPoint) -> Result<()> {
        let fault = match point {
            FaultPoint::Restart => {
                ensure!(!self.is_unplugged, Unavailable, "it is unplugged");
                None
            }
            FaultPoint::Run => {
                let due = self
                    .failing_runs
                    .iter()
                    .find(|run| run.runs_before == 0)
                    .map(|run| run.error.clone());
                self.failing_runs.retain(|run| run.runs_before > 0);
                self.failing_runs.iter_mut().for_each(|run| run.runs_before -= 1);
                due
            }
            FaultPoint::Op(ops) => {
                ops.split(['+', ',']).find_map(|op| self.failing_ops.get(op).cloned())
            }
        };
        fault.map_or(Ok(()), Err)
    }
}
