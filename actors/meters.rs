//! What the runtime reports through the `metrics` facade. Without a recorder nothing is measured.

use std::cell::Cell;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use metrics::{Counter, Gauge, Histogram, IntoF64, Label, Unit, counter, gauge, histogram};
use parking_lot::Mutex;

use super::host::Host;
use super::simulator::{ModelEvent, ModelLabel, RunEvent};
use super::supervisor::MembershipWatch;
use crate::device::{Device, DeviceManager};
use crate::error::{Code, Error};

const CALLS: &str = "tensorcast_calls_total";
const ERRORS: &str = "tensorcast_errors_total";
const RETRIES: &str = "tensorcast_retries_total";
const IN_PROGRESS: &str = "tensorcast_calls_in_progress";
const QUEUE_TIME: &str = "tensorcast_queue_seconds";
const COMPUTE_TIME: &str = "tensorcast_compute_seconds";
const BATCH_ROWS: &str = "tensorcast_batch_rows";
const DEVICES: &str = "tensorcast_devices";
const MEMORY: &str = "tensorcast_device_memory_bytes";
const RESTARTS: &str = "tensorcast_device_restarts_total";
const SNAPSHOTS: &str = "tensorcast_snapshots_total";
const RECOVERIES: &str = "tensorcast_recoveries_total";
const SAVES: &str = "tensorcast_state_saves_total";
const MEMORY_INTERVAL: Duration = Duration::from_secs(1);

fn describe() {
    metrics::describe_counter!(CALLS, "Calls that have ended, in any way");
    metrics::describe_counter!(ERRORS, "Calls that have failed");
    metrics::describe_counter!(RETRIES, "Calls that were run again after a crash");
    metrics::describe_gauge!(IN_PROGRESS, "Calls that are waiting or running");
    metrics::describe_histogram!(
        QUEUE_TIME,
        Unit::Seconds,
        "Time that a successful call spent waiting, in queues or for compute threads"
    );
    metrics::describe_histogram!(
        COMPUTE_TIME,
        Unit::Seconds,
        "Time that a successful call spent running on its devices"
    );
    metrics::describe_histogram!(BATCH_ROWS, "The rows in each batch");
    metrics::describe_gauge!(DEVICES, "Devices in the runtime, in any state");
    metrics::describe_gauge!(MEMORY, Unit::Bytes, "Memory in use on a device");
    metrics::describe_counter!(RESTARTS, "Restarts of a device after a crash");
    metrics::describe_counter!(
        SNAPSHOTS,
        "Copies of a model's state that were taken off its devices"
    );
    metrics::describe_counter!(RECOVERIES, "Attempts to bring a model's state back after a loss");
    metrics::describe_counter!(SAVES, "Attempts to write a model's state to its folder");
}

pub fn count_model_event(model: &ModelLabel, event: &ModelEvent) {
    let with_outcome = |metric, error: &Option<&Error>| {
        let code = error.map_or("OK", |error| error.code().name());
        counter!(metric, "model" => model.name.to_string(), "code" => code).increment(1);
    };
    match event {
        ModelEvent::Snapshot => counter!(SNAPSHOTS, "model" => model.name.to_string()).increment(1),
        ModelEvent::Recovered(error) => with_outcome(RECOVERIES, error),
        ModelEvent::Saved(error) => with_outcome(SAVES, error),
        ModelEvent::Swapped | ModelEvent::Compacted | ModelEvent::Recovering => {}
    }
}

/// The facade cannot be asked whether there is a recorder, but it converts a value only if there is.
fn is_recorded(gauge: &Gauge) -> bool {
    struct Zero<'a>(&'a Cell<bool>);
    impl IntoF64 for Zero<'_> {
        fn into_f64(self) -> f64 {
            self.0.set(true);
            0.0
        }
    }
    let was_read = Cell::new(false);
    gauge.increment(Zero(&was_read));
    was_read.get()
}

/// The metrics of one function.
pub struct Meters {
    labels: [Label; 2],
    /// Only counters have this label, since a series outlives its version.
    version: Option<Label>,
    in_progress: Gauge,
    by_device: Mutex<HashMap<String, Arc<DeviceMeters>>>,
}

struct DeviceMeters {
    labels: Vec<Label>,
    /// The labels, with the version.
    counter_labels: Vec<Label>,
    calls: Counter,
    errors: Mutex<HashMap<Code, Counter>>,
    /// This is `None` for the calls that reach no device.
    times: Option<TimeHistograms>,
}

struct TimeHistograms {
    queue_time: Histogram,
    compute_time: Histogram,
}

impl Meters {
    /// Returns `None` if no recorder is installed.
    pub fn new(model: &str, version: Option<u64>, signature: &str) -> Option<Arc<Self>> {
        let labels = [("model", model), ("signature", signature)]
            .map(|(key, value)| Label::new(key, value.to_owned()));
        let in_progress = gauge!(IN_PROGRESS, labels.iter());
        is_recorded(&in_progress).then(|| {
            describe();
            let version = version.map(|number| Label::new("version", number.to_string()));
            Arc::new(Self { labels, version, in_progress, by_device: Mutex::default() })
        })
    }

    fn on(&self, device: Option<&Device>) -> Arc<DeviceMeters> {
        let name = device.map_or("none", |device| device.info().full_name());
        let mut known = self.by_device.lock();
        known.get(name).cloned().unwrap_or_else(|| {
            let labels = [&self.labels[..], &[Label::new("device", name.to_owned())]].concat();
            let times = device.map(|_| TimeHistograms {
                queue_time: histogram!(QUEUE_TIME, labels.iter()),
                compute_time: histogram!(COMPUTE_TIME, labels.iter()),
            });
            let counter_labels = [&labels[..], self.version.as_slice()].concat();
            let (calls, errors) = (counter!(CALLS, counter_labels.iter()), Mutex::default());
            let new = Arc::new(DeviceMeters { labels, counter_labels, calls, errors, times });
            known.entry(name.to_owned()).or_insert(new).clone()
        })
    }

    /// Counts a call whose inputs were refused.
    pub fn count_refusal(&self, code: Code) {
        self.on(None).count_failure(code);
    }
}

impl DeviceMeters {
    fn count_failure(&self, code: Code) {
        self.calls.increment(1);
        let register = || {
            let labels = [&self.counter_labels[..], &[Label::new("code", code.name())]].concat();
            counter!(ERRORS, labels)
        };
        self.errors.lock().entry(code).or_insert_with(register).increment(1);
    }
}

/// The measurements of one call, or of a batch on behalf of its calls.
pub struct CallMeter {
    meters: Arc<Meters>,
    host: Host,
    /// When the call began. This is `None` for a batch, whose calls are counted separately.
    called: Option<Instant>,
    timing: Mutex<CallTiming>,
}

#[derive(Clone, Default)]
struct CallTiming {
    /// The first device that the latest attempt reached.
    device: Option<Device>,
    started: Option<Instant>,
    /// The time spent waiting for compute threads since `started`.
    waited: Duration,
    batch_rows: Option<usize>,
}

impl CallMeter {
    pub(super) fn of_call(meters: Arc<Meters>, host: &Host) -> Arc<Self> {
        meters.in_progress.increment(1);
        let (called, timing) = (Some(host.now()), Mutex::default());
        Arc::new(Self { meters, host: host.clone(), called, timing })
    }

    /// Makes the meter of a batch that this call is in.
    pub(super) fn of_batch(&self, rows: usize) -> Arc<Self> {
        let timing = Mutex::new(CallTiming { batch_rows: Some(rows), ..CallTiming::default() });
        let (meters, host) = (self.meters.clone(), self.host.clone());
        Arc::new(Self { meters, host, called: None, timing })
    }

    /// Records that the call runs as a batch by itself.
    pub(super) fn count_as_batch(&self, rows: usize) {
        self.timing.lock().batch_rows = Some(rows);
    }

    pub(super) fn copy_timing_from(&self, batch: &Self) {
        let timing = CallTiming { batch_rows: None, ..batch.timing.lock().clone() };
        *self.timing.lock() = timing;
    }

    pub(super) fn add_wait(&self, time: Duration) {
        self.timing.lock().waited += time;
    }

    pub(super) fn record(&self, event: &RunEvent) {
        match event {
            RunEvent::Queued(device) => self.timing.lock().device = Some(Device::clone(device)),
            RunEvent::Admitted => {
                let mut timing = self.timing.lock();
                (timing.started, timing.waited) = (None, Duration::ZERO);
            }
            RunEvent::PartitionStarted(device) => {
                let mut timing = self.timing.lock();
                if timing.started.is_none() {
                    timing.started = Some(self.host.now());
                    timing.device = Some(Device::clone(device));
                }
            }
            RunEvent::Retried(_) => {
                let device = self.timing.lock().device.clone();
                counter!(RETRIES, self.meters.on(device.as_ref()).labels.iter()).increment(1);
            }
            RunEvent::Done(error) => self.finish(error.map(|error| error.code())),
            _ => {}
        }
    }

    fn finish(&self, failure: Option<Code>) {
        let CallTiming { device, started, waited, batch_rows } = self.timing.lock().clone();
        let meters = self.meters.on(device.as_ref());
        if let Some(rows) = batch_rows.filter(|_| device.is_some()) {
            histogram!(BATCH_ROWS, meters.labels.iter()).record(rows as f64);
        }
        let Some(called) = self.called else { return };
        self.meters.in_progress.decrement(1);
        if let Some(code) = failure {
            return meters.count_failure(code);
        }
        meters.calls.increment(1);
        if let Some((TimeHistograms { queue_time, compute_time }, started)) =
            meters.times.as_ref().zip(started)
        {
            let now = self.host.now();
            let computing = (now - started).saturating_sub(waited);
            queue_time.record((now - called).saturating_sub(computing));
            compute_time.record(computing);
        }
    }
}

pub(super) fn count_restart(device: &Device) {
    counter!(RESTARTS, "device" => device.info().full_name().to_owned()).increment(1);
}

/// One runtime's share of a gauge that several runtimes may add to. Dropping the share subtracts
/// it.
struct GaugeShare {
    gauge: Gauge,
    value: f64,
}

impl GaugeShare {
    fn new(gauge: Gauge) -> Self {
        Self { gauge, value: 0.0 }
    }

    fn set(&mut self, value: f64) {
        self.gauge.increment(value - std::mem::replace(&mut self.value, value));
    }
}

impl Drop for GaugeShare {
    fn drop(&mut self) {
        self.set(0.0);
    }
}

/// Keeps the devices' gauges up to date until the runtime ends.
pub(super) fn watch_devices(host: &Host, membership: Arc<MembershipWatch>) {
    let (mut count, timers) = (GaugeShare::new(gauge!(DEVICES)), host.clone());
    if !is_recorded(&count.gauge) {
        return;
    }
    describe();
    host.spawn(async move {
        let mut memories = BTreeMap::<String, GaugeShare>::new();
        loop {
            let (epoch, devices) = (membership.epoch(), membership.latest().devices.list());
            let mut earlier = std::mem::take(&mut memories);
            count.set(devices.len() as f64);
            for device in devices {
                let name = device.info().full_name().to_owned();
                let register = || GaugeShare::new(gauge!(MEMORY, "device" => name.clone()));
                let mut memory = earlier.remove(&name).unwrap_or_else(register);
                memory.set(device.memory().used() as f64);
                memories.insert(name, memory);
            }
            drop(earlier);
            if let Some(Err(_)) =
                timers.timeout(MEMORY_INTERVAL, membership.change_after(epoch)).await
            {
                return;
            }
        }
    });
}
