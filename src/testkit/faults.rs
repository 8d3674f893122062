//! How fast each simulated device is, and what is wrong with it.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::actors::simulator::FaultPoint;
use crate::device::{Device, Reservation};
use crate::error::{Error, Result, ensure};

/// The work of starting any segment.
const OVERHEAD: usize = 2000;

/// Of a device's name, through all its incarnations.
pub struct SimDeviceState {
    pub speed: f64,
    /// The incarnation that last had work, and when it will have done it.
    busy: (u64, Duration),
    pub faults: Faults,
}

#[derive(Default)]
pub struct Faults {
    pub slowdown: Option<f64>,
    pub is_unplugged: bool,
    /// Incarnations.
    pub frozen: Vec<u64>,
    /// Each with the runs still to come before it.
    pub failing_runs: Vec<(usize, Error)>,
    pub failing_ops: BTreeMap<String, Error>,
    pub filling: Vec<Reservation>,
}

impl Default for SimDeviceState {
    fn default() -> Self {
        Self { speed: 1.0, busy: Default::default(), faults: Faults::default() }
    }
}

impl SimDeviceState {
    /// Returns when the work will be done.
    pub fn occupy(&mut self, device: &Device, work: usize, now: Duration) -> Duration {
        let nanoseconds =
            (OVERHEAD + work) as f64 * self.faults.slowdown.unwrap_or(1.0) / self.speed;
        let time = Duration::from_nanos(nanoseconds.clamp(1.0, 1e18) as u64);
        if device.check().is_err() {
            return now + time;
        }
        let incarnation = device.info().incarnation();
        let start = if self.busy.0 == incarnation { self.busy.1.max(now) } else { now };
        self.busy = (incarnation, start + time);
        self.busy.1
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
                let due = self.failing_runs.iter().find(|(before, _)| *before == 0).cloned();
                self.failing_runs.retain_mut(|(before, _)| {
                    before.checked_sub(1).map(|fewer| *before = fewer).is_some()
                });
                due.map(|(_, error)| error)
            }
            FaultPoint::Op(ops) => {
                ops.split(['+', ',']).find_map(|op| self.failing_ops.get(op).cloned())
            }
        };
        fault.map_or(Ok(()), Err)
    }
}
