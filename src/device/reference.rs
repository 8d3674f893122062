//! A reference to a device, which stays safe to hold after the device has gone.

use std::fmt;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use uuid::Uuid;

use super::migration::Migratables;
use super::{DeviceInfo, DeviceName, DeviceStore, Memory, Resources};
use crate::error::{Error, Result};

/// One incarnation of a device. Clones refer to the same one.
///
/// Holding it keeps none of the device's memory alive. Once the device is removed or has crashed,
/// [`check`](Self::check) says so.
#[derive(Clone)]
pub struct Device(Arc<DeviceInner>);

struct DeviceInner {
    info: DeviceInfo,
    memory: Memory,
    resources: Resources,
    restarts: u32,
    in_flight: Arc<AtomicUsize>,
    lifecycle: Mutex<Lifecycle>,
    migratables: Migratables,
    store: OnceLock<Arc<dyn DeviceStore>>,
    is_in_process: AtomicBool,
    crash: OnceLock<Box<Crash>>,
}

type Crash = dyn Fn(&Error) + Send + Sync;

struct Lifecycle {
    state: DeviceState,
    /// Why the incarnation ended, once it has.
    end_reason: Option<Error>,
}

/// Where a device is in its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DeviceState {
    /// The device takes runs.
    Serving,
    /// The device is being removed: it finishes its runs and takes no more.
    Draining,
    /// This incarnation has ended in a crash. The supervisor lists it until a new one replaces it
    /// or it is given up.
    Crashed,
    /// The device has been removed, or its runtime has shut down.
    Removed,
}

/// A device at one moment.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceStatus {
    /// Where the device is in its life.
    pub state: DeviceState,
    /// Runs that are queued or running.
    pub in_flight: usize,
    /// Bytes in use.
    pub memory_used: u64,
    /// The most bytes that have been in use at once.
    pub memory_peak: u64,
    /// How many incarnations the supervisor had to replace before this one.
    pub restarts: u32,
}

impl Device {
    /// A device that belongs to no runtime, for a [`DeviceSet`](super::DeviceSet) or a
    /// [`StaticDeviceManager`](super::StaticDeviceManager). It has resources but runs nothing.
    pub fn new(info: DeviceInfo) -> Self {
        let memory = Memory::new(info.full_name().to_owned(), info.memory_limit());
        Self::after_restarts(info, memory, 0)
    }

    /// A device whose limit is a budget that it shares with others.
    pub(crate) fn sharing(info: DeviceInfo, budget: &Memory) -> Self {
        let memory = Memory::sharing(info.full_name().to_owned(), budget.clone());
        Self::after_restarts(info.with_memory_limit(budget.limit()), memory, 0)
    }

    fn after_restarts(info: DeviceInfo, memory: Memory, restarts: u32) -> Self {
        Self(Arc::new(DeviceInner {
            memory,
            resources: Resources::new(info.name().job().unwrap_or_default()),
            info,
            restarts,
            in_flight: Arc::default(),
            lifecycle: Mutex::new(Lifecycle { state: DeviceState::Serving, end_reason: None }),
            migratables: Migratables::default(),
            store: OnceLock::new(),
            is_in_process: AtomicBool::new(false),
            crash: OnceLock::new(),
        }))
    }

    /// The next incarnation.
    pub(crate) fn successor(&self, id: Uuid) -> Self {
        Self::after_restarts(
            self.info().reincarnated(id),
            self.memory().renewed(),
            self.0.restarts + 1,
        )
    }

    /// The device's fixed attributes.
    pub fn info(&self) -> &DeviceInfo {
        &self.0.info
    }

    /// The device's name.
    pub fn name(&self) -> &DeviceName {
        self.info().name()
    }

    /// The device's memory budget.
    pub fn memory(&self) -> &Memory {
        &self.0.memory
    }

    /// The device's containers. They are emptied when the device goes, and then refuse every use.
    pub fn resources(&self) -> &Resources {
        &self.0.resources
    }

    /// The device's state, queue, memory and restarts.
    pub fn status(&self) -> DeviceStatus {
        DeviceStatus {
            state: self.state(),
            in_flight: self.0.in_flight.load(Ordering::Relaxed),
            memory_used: self.memory().used(),
            memory_peak: self.memory().peak(),
            restarts: self.0.restarts,
        }
    }

    /// Fails with [`Code::Unavailable`](crate::Code::Unavailable) and the reason, if this
    /// incarnation has ended.
    pub fn check(&self) -> Result<()> {
        self.0.lifecycle.lock().end_reason.clone().map_or(Ok(()), Err)
    }

    pub(crate) fn state(&self) -> DeviceState {
        self.0.lifecycle.lock().state
    }

    /// Has no effect on a device that has ended.
    pub(crate) fn set_draining(&self, draining: bool) {
        if let Lifecycle { state, end_reason: None } = &mut *self.0.lifecycle.lock() {
            *state = if draining { DeviceState::Draining } else { DeviceState::Serving };
        }
    }

    /// Ends the incarnation, unless it has ended already. Returns whether this call did.
    pub(crate) fn end(&self, state: DeviceState, reason: &Error) -> bool {
        let mut current = self.0.lifecycle.lock();
        let first = current.end_reason.is_none();
        if first {
            *current = Lifecycle { state, end_reason: Some(reason.clone()) };
        }
        first
    }

    /// Sets what [`crash`](Self::crash) does, once the device has an actor.
    pub(crate) fn on_crash(&self, crash: Box<Crash>) {
        self.0.crash.get_or_init(|| crash);
    }

    /// Ends the incarnation as crashed, for a backend that learns of a loss outside its own runs.
    #[cfg_attr(not(feature = "pjrt"), expect(dead_code))]
    pub(crate) fn crash(&self, cause: &Error) {
        self.0.crash.get().inspect(|crash| crash(cause));
    }

    /// The counter behind [`DeviceStatus::in_flight`], which the device's gate keeps up to date.
    pub(crate) fn in_flight_counter(&self) -> Arc<AtomicUsize> {
        self.0.in_flight.clone()
    }

    pub(super) fn migratable_list(&self) -> &Migratables {
        &self.0.migratables
    }

    /// Where the device keeps its values, unless it keeps them in the host's memory.
    pub(crate) fn store(&self) -> Option<&Arc<dyn DeviceStore>> {
        self.0.store.get()
    }

    #[cfg(any(feature = "remote", feature = "pjrt"))]
    pub(crate) fn set_store(&self, store: Arc<dyn DeviceStore>) {
        self.0.store.get_or_init(|| store);
    }

    /// Whether this is a plugin's device, which needs a program for each set of shapes.
    pub(crate) fn compiles_shapes(&self) -> bool {
        self.info().is_local() && self.store().is_some()
    }

    /// Whether this is a real CPU device of this process, whose memory and threads outlast a crash.
    pub(crate) fn is_in_process(&self) -> bool {
        self.0.is_in_process.load(Ordering::Relaxed)
    }

    /// Whether the device has crashed, and its values are in the host's memory all the same.
    pub(crate) fn has_crashed_in_process(&self) -> bool {
        self.is_in_process() && self.state() == DeviceState::Crashed
    }

    pub(crate) fn set_in_process(&self, is_in_process: bool) {
        self.0.is_in_process.store(is_in_process, Ordering::Relaxed);
    }

    pub(crate) fn is_serving(&self) -> bool {
        self.state() == DeviceState::Serving
    }
}

/// Devices are equal if they are the same incarnation.
impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        self.info().incarnation() == other.info().incarnation()
    }
}

impl Eq for Device {}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({}, {:016x}, {:?})", self.name(), self.info().incarnation(), self.state())
    }
}
