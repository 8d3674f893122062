//! A test's controls for a running simulation.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::FutureExt;
use tokio::sync::oneshot;

use super::faults::{FailingRun, Faults};
use super::flow::{Event, Flow, Pattern, devices_named};
use super::hardware::{SimDevice, SimFactory};
use super::network::{Hold, Point};
use super::world::World;
use crate::device::{Device, DeviceManager, DeviceName};
use crate::error::{Error, Result, bail, ensure};
use crate::plan::{DeviceProperties, Link};
use crate::runtime::{DeviceSpec, Devices};

/// The clock, the faults and the record of a running [`Simulation`](super::Simulation). Clones refer
/// to the same one.
///
/// Each fault takes a device's name, a pattern or a worker's address, and applies to all that match now. It panics if
/// none does. A local name such as `NPU:0` means the one in this process. Faults stay with a name
/// through restarts, except for a freeze and for filled memory.
#[derive(Clone)]
pub struct Sim {
    pub(super) world: Arc<World>,
    pub(super) devices: Devices,
    pub(super) seed: u64,
}

impl Sim {
    /// The seed, for a test to draw its own choices from.
    pub fn seed(&self) -> u64 {
        self.seed
    }

    /// Virtual time since the simulation began.
    pub fn elapsed(&self) -> Duration {
        self.world.clock.elapsed()
    }

    /// The virtual clock, for [`Call::deadline`](crate::Call::deadline).
    pub fn now(&self) -> Instant {
        self.world.clock.now()
    }

    /// Waits in virtual time. So does `tokio::time::sleep`, but in whole milliseconds.
    pub fn sleep(&self, time: Duration) -> impl Future<Output = ()> + Send + use<> {
        self.world.sleep(time)
    }

    /// Starts a task, which goes on if the returned future is dropped. Unlike with `tokio::spawn`,
    /// the seed decides when it runs, and its panic ends the simulation.
    pub fn spawn<F: Future<Output: Send> + Send + 'static>(
        &self,
        task: F,
    ) -> impl Future<Output = F::Output> + Send + use<F> {
        let (sender, outcome) = oneshot::channel();
        self.world.spawn_task(task.map(|output| drop(sender.send(output))));
        outcome.map(|outcome| outcome.expect("a task is dropped only with its simulation"))
    }

    /// The simulation's tasks that have not ended: the test itself, those that it has
    /// [spawned](Self::spawn), messages on their way, and the runtime's own.
    pub fn tasks(&self) -> usize {
        self.world.task_queue.live()
    }

    /// Adds a device.
    pub async fn add(&self, device: impl Into<SimDevice>) -> Result<Device> {
        Ok(self.add_all(vec![device.into()]).await?.remove(0))
    }

    /// Drains a device and [removes](Devices::remove) it.
    pub async fn remove(&self, device: &str) -> Result<()> {
        self.devices.remove(device).await
    }

    pub(super) async fn add_all(&self, devices: Vec<SimDevice>) -> Result<Vec<Device>> {
        let (mut specs, mut speeds) = (Vec::new(), Vec::new());
        for SimDevice { name, speed, memory, ops } in devices {
            let is_positive = speed > 0.0;
            ensure!(is_positive, "the speed of {name} must be more than 0, not {speed}");
            let name = name.parse::<DeviceName>()?.or(&DeviceName::localhost());
            let Some(device_type) = name.device_type().map(str::to_owned) else {
                bail!(InvalidArgument, "{name:?} cannot name a device: it must set the type and id")
            };
            if self.devices.has_type(&device_type) {
                ensure!(
                    ops.is_none(),
                    "the type {device_type} has its kernels already, so {name} cannot choose its ops"
                );
            } else {
                self.devices.register(SimFactory { device_type, ops })?;
            }
            specs.push(memory.into_iter().fold(DeviceSpec::from(name), DeviceSpec::memory_limit));
            speeds.push(speed);
        }
        let added = self.devices.add_all(specs).await?;
        for (device, speed) in added.iter().zip(speeds) {
            self.set_speed(device.name(), speed);
        }
        Ok(added)
    }

    /// Sets a device's speed, both for the simulation and for the cost model.
    pub(super) fn set_speed(&self, device: &DeviceName, speed: f64) {
        self.world.with_device_state(device, |device_state| device_state.speed = speed);
        let device_type = device.device_type().unwrap_or_default();
        self.devices
            .declare_device(device.clone(), DeviceProperties::simulated(device_type, speed));
    }

    /// Joins all devices that match one pattern to all that match the other, now or later, in the
    /// place of any earlier link. Callers are at `CPU:0`.
    #[track_caller]
    pub fn link(&self, one: &str, other: &str, link: Link) {
        let ends = [self.named(one), self.named(other)];
        self.devices.declare_link(&ends[0].to_string(), &ends[1].to_string(), link);
        self.world.network.lock().links.push((ends, link));
    }

    /// A pattern of devices, or the task of the worker at an address.
    #[track_caller]
    fn named(&self, devices: &str) -> DeviceName {
        #[cfg(feature = "remote")]
        if let Some(task) = self.world.task_at(devices) {
            return task;
        }
        devices_named(devices)
    }

    #[track_caller]
    fn each(&self, devices: &str, what: fmt::Arguments, mut act: impl FnMut(&Device)) {
        let (pattern, snapshot) = (self.named(devices), self.devices.snapshot());
        let mut matching = snapshot.list();
        matching.retain(|device| pattern.matches(device.name()));
        assert!(
            !matching.is_empty(),
            "no device matches {devices:?}; the devices are {}",
            snapshot.names()
        );
        for device in &matching {
            self.world.record_fault(device.name(), what);
            act(device);
        }
    }

    #[track_caller]
    fn inject(&self, devices: &str, what: fmt::Arguments, change: impl Fn(&mut Faults, &Device)) {
        self.each(devices, what, |device| {
            self.world.with_device_state(device.name(), |device_state| {
                change(&mut device_state.faults, device)
            })
        });
    }

    /// Ends the devices' incarnations. The supervisor restarts the devices.
    #[track_caller]
    pub fn crash(&self, devices: &str) {
        // A device that is down already stays down.
        self.each(devices, format_args!("crash"), |device| {
            drop(self.devices.crash(device, "the test crashed it"))
        });
    }

    /// Crashes the devices, and fails every restart until they are [healed](Self::heal) or given
    /// up.
    #[track_caller]
    pub fn unplug(&self, devices: &str) {
        self.inject(devices, format_args!("unplug"), |faults, _| faults.is_unplugged = true);
        self.crash(devices);
    }

    /// Stops the devices' actors and their computing, silently. The health checks will notice.
    #[track_caller]
    pub fn freeze(&self, devices: &str) {
        self.each(devices, format_args!("freeze"), |device| {
            self.world.with_device_state(device.name(), |device_state| {
                device_state.faults.frozen.push(device.info().incarnation())
            });
            self.world.task_queue.freeze(device.info().incarnation());
        });
    }

    /// Makes the devices' work take `factor` times as long.
    #[track_caller]
    pub fn slow_down(&self, devices: &str, factor: f64) {
        assert!(factor > 0.0, "the factor must be more than 0, not {factor}");
        self.inject(devices, format_args!("slow down {factor} times"), |faults, _| {
            faults.slowdown = Some(factor)
        });
    }

    /// Takes all of the devices' free memory but `leave` bytes. Each device must have a limit of
    /// its own.
    #[track_caller]
    pub fn fill_memory(&self, devices: &str, leave: u64) {
        self.inject(
            devices,
            format_args!("fill memory, leaving {leave} bytes"),
            |faults, device| {
                let Some(limit) = device.memory().own_limit() else {
                    panic!("{} has no memory limit to fill", device.name())
                };
                faults.filling.extend(
                    device.memory().reserve((limit - device.memory().used()).saturating_sub(leave)),
                );
            },
        );
    }

    /// Fails the `nth` run that each device starts from now on, counted from 1. A
    /// [fatal](Error::fatal) error crashes the device.
    #[track_caller]
    pub fn fail_run(&self, devices: &str, nth: usize, error: Error) {
        assert!(nth > 0, "runs are counted from 1");
        self.inject(devices, format_args!("fail run {nth}"), |faults, _| {
            faults.failing_runs.push(FailingRun { runs_before: nth - 1, error: error.clone() })
        });
    }

    /// Fails every node of an op, such as `MatMul`, as a run reaches it.
    #[track_caller]
    pub fn fail_op(&self, devices: &str, op: &str, error: Error) {
        self.inject(devices, format_args!("fail op {op:?}"), |faults, _| {
            drop(faults.failing_ops.insert(op.to_owned(), error.clone()))
        });
    }

    /// Ends every fault above on the devices that match, also on those that have gone. Work that has
    /// begun keeps its speed, and a device that was given up has to be [added](Self::add) again,
    /// unless it is a connected worker's, which rejoins by itself.
    #[track_caller]
    pub fn heal(&self, devices: &str) {
        let (pattern, mut frozen) = (self.named(devices), Vec::new());
        for (_, device_state) in
            self.world.device_states.lock().iter_mut().filter(|(name, _)| pattern.matches(name))
        {
            frozen.extend(std::mem::take(&mut device_state.faults).frozen);
        }
        self.world.task_queue.thaw(|incarnation| frozen.contains(&incarnation));
        self.world.record_fault(&pattern, format_args!("heal"));
    }

    /// Stops all messages between the devices of two patterns until the link is repaired. A tensor
    /// that has waited 5 s fails its run as a crash would. A device that is cut from `CPU:0` misses
    /// its health checks, and cannot be restarted.
    #[track_caller]
    pub fn cut(&self, one: &str, other: &str) {
        let ends = [self.named(one), self.named(other)];
        self.world.network.lock().cuts.push(ends);
        self.world.record_fault(&self.named(one), format_args!("cut from {other}"));
    }

    /// Ends the cuts that these two patterns cover.
    #[track_caller]
    pub fn repair(&self, one: &str, other: &str) {
        let (a, b) = (self.named(one), self.named(other));
        self.world
            .network
            .lock()
            .cuts
            .retain(|[x, y]| !(a.matches(x) && b.matches(y) || a.matches(y) && b.matches(x)));
        self.world.record_fault(&a, format_args!("repair the link to {other}"));
    }

    /// Stops runs at a point, on all devices that match now or later.
    #[track_caller]
    pub fn hold(&self, point: Point, devices: &str) -> Hold {
        self.world.record_fault(&self.named(devices), format_args!("hold {point:?}"));
        Hold::new(self.world.clone(), point, self.named(devices))
    }

    /// All that has happened so far.
    pub fn flow(&self) -> Flow {
        Flow(self.world.events.as_ref().map(|events| events.lock().clone()).unwrap_or_default())
    }

    /// The first event that matches from now on. The search starts at this call, not at the
    /// future's first poll.
    #[track_caller]
    pub fn next<P: Into<Pattern>>(
        &self,
        pattern: P,
    ) -> impl Future<Output = Event> + Send + use<P> {
        let (world, pattern) = (self.world.clone(), pattern.into());
        let mut seen = world.events.as_ref().expect("the flow is not being recorded").lock().len();
        async move {
            loop {
                for events in world.events.iter().map(|events| events.lock()) {
                    if let Some(event) = events[seen..].iter().find(|event| pattern.matches(event))
                    {
                        return event.clone();
                    }
                    seen = events.len();
                }
                world.recorded.notified().await;
            }
        }
    }
}

impl fmt::Debug for Sim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sim").field("seed", &self.seed).field("elapsed", &self.elapsed()).finish()
    }
}
