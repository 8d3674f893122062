//! The points at which a simulation takes part in a call. On a real host each is a direct call or
//! nothing at all, so the actors have one path and pay nothing for the simulator.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use futures::FutureExt;
use uuid::Uuid;

use super::Host;
use crate::actors::events::DeviceChange;
use crate::actors::meters::count_model_event;
use crate::actors::simulator::{
    CallLabel, CallOrigin, FaultPoint, LinkMessage, ModelEvent, ModelLabel, RunEvent, Simulator,
};
use crate::backend::{OpObserver, Turn};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::pool::Pool;

/// How long a run keeps a compute thread while others wait for one. Most runs finish within this time,
/// and so are answered in order. An endless loop delays the others by no more.
const TIME_SLICE: Duration = Duration::from_millis(50);
/// A simulated turn goes on through this many checks and then pauses, so that virtual time can move on.
const CHECKS_PER_SIMULATED_SLICE: usize = 4;

impl Host {
    /// Takes `payload` across a link, and passes it to `deliver` with the link's error if there is one.
    /// A real host delivers at once, and never calls `describe`.
    #[inline]
    pub fn transmit<T: Send + 'static>(
        &self,
        payload: T,
        describe: impl FnOnce(&T) -> LinkMessage,
        deliver: impl FnOnce(T, Result<()>) + Send + 'static,
    ) {
        match self.simulator() {
            None => deliver(payload, Ok(())),
            Some(simulator) => {
                let message = describe(&payload);
                simulator.clone().transmit(message, Box::new(|outcome| deliver(payload, outcome)));
            }
        }
    }

    /// Accounts for `work` that a device has just computed, and returns when the device is free again.
    /// On a real host that is `None`, since computing has taken the time already.
    #[inline]
    pub fn busy_until(&self, device: &Device, work: usize) -> Option<Instant> {
        self.simulator().map(|simulator| simulator.occupy(device, work))
    }

    /// Runs a job as one of this host's tasks, once `moment` has come.
    pub fn run_at(&self, moment: Instant, job: impl FnOnce() + Send + 'static) {
        match self.simulator() {
            Some(simulator) => self.spawn(simulator.sleep_until(moment).map(|()| job())),
            None => self.spawn(async move {
                tokio::time::sleep_until(moment.into()).await;
                job();
            }),
        }
    }

    /// Runs a job that follows `work` on a device. A real host passes the job to `run` at once. A
    /// simulation has no compute threads, and runs the job itself when the device is free again.
    #[inline]
    pub fn after_work<J: FnOnce() + Send + 'static>(
        &self,
        device: &Device,
        work: usize,
        job: J,
        run: impl FnOnce(J),
    ) {
        match self.busy_until(device, work) {
            Some(moment) => self.run_at(moment, job),
            None => run(job),
        }
    }

    /// Attaches the observer to a turn if this host needs to count the work and inject faults.
    #[inline]
    pub fn observe<'a>(&self, turn: Turn<'a>, observer: &'a dyn OpObserver) -> Turn<'a> {
        if self.is_simulated() { turn.observed_by(observer) } else { turn }
    }

    pub fn start_time_slice(&self) -> TimeSlice {
        match self {
            Self::Real(_) => TimeSlice::Real { started: Instant::now() },
            Self::Simulated { .. } => TimeSlice::Simulated { checks: AtomicUsize::new(0) },
        }
    }

    /// Fails if a simulation has set a fault for this device at this point.
    #[inline]
    pub fn check_fault(&self, device: &Device, point: FaultPoint) -> Result<()> {
        self.simulator().map_or(Ok(()), |simulator| simulator.check_fault(device, point))
    }

    pub fn record_change(&self, device: &Device, change: &DeviceChange) {
        self.simulator().inspect(|simulator| simulator.record_change(device, change));
    }

    /// Counts the event in the metrics, and adds it to a simulation's flow.
    pub fn record_model(&self, model: &ModelLabel, event: ModelEvent) {
        count_model_event(model, &event);
        self.simulator().inspect(|simulator| simulator.record_model(model, event));
    }

    /// Returns the handler for a panic of the supervisor, which logs the panic. In a simulation it also
    /// fails the test.
    pub fn supervisor_panic_handler(&self) -> impl Fn(Error) + Send + use<> {
        let is_simulated = self.is_simulated();
        move |error| {
            tracing::error!(%error, "the supervisor failed");
            assert!(!is_simulated, "the supervisor failed: {error}");
        }
    }

    #[inline]
    pub fn begin_call<'a>(
        &self,
        model: impl FnOnce() -> &'a ModelLabel,
        function: &str,
        origin: CallOrigin,
    ) -> CallHost {
        CallHost(self.simulator().map(|simulator| {
            let (id, model, function) = (simulator.new_id(), model().clone(), function.into());
            let label = CallLabel { id, model, function, origin };
            Box::new(SimulatedCall { simulator: simulator.clone(), label })
        }))
    }
}

/// Decides when a turn has had its share of a compute thread.
pub enum TimeSlice {
    Real { started: Instant },
    Simulated { checks: AtomicUsize },
}

impl TimeSlice {
    pub fn is_over(&self, pool: &Pool) -> bool {
        match self {
            Self::Real { started } => pool.has_backlog() && started.elapsed() > TIME_SLICE,
            Self::Simulated { checks } => {
                checks.fetch_add(1, Relaxed) >= CHECKS_PER_SIMULATED_SLICE
            }
        }
    }
}

/// What one call needs from its host: an id, a clock and a record of its events. It is empty on a real
/// host, which saves each call a clone of the [`Host`].
#[derive(Default)]
pub struct CallHost(Option<Box<SimulatedCall>>);

struct SimulatedCall {
    simulator: Arc<dyn Simulator>,
    label: CallLabel,
}

impl CallHost {
    /// The id for the call's span. A real host draws a new one each time.
    pub fn span_id(&self) -> Uuid {
        self.0.as_ref().map_or_else(Uuid::new_v4, |call| call.label.id)
    }

    pub fn simulated_id(&self) -> Option<u128> {
        self.0.as_ref().map(|call| call.label.id.as_u128())
    }

    pub fn now(&self) -> Instant {
        self.0.as_ref().map_or_else(Instant::now, |call| call.simulator.now())
    }

    #[inline]
    pub fn record(&self, event: RunEvent) {
        if let Some(call) = &self.0 {
            call.simulator.record_run(&call.label, event);
        }
    }
}
