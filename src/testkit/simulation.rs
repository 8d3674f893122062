//! Setting up a simulation, and running a test in it.

use std::cell::RefCell;
use std::panic::resume_unwind;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use futures::FutureExt;
use tokio::task::coop::unconstrained;

use super::executor::{Executor, TaskQueue};
use super::flow::Flow;
use super::hardware::SimDevice;
use super::network::host;
use super::sim::Sim;
use super::world::World;
use crate::actors::Hosting;
use crate::actors::simulator::CURRENT;
use crate::error::Result;
use crate::plan::{Cluster, Link};
use crate::pool::ComputePool;
use crate::runtime::{Runtime, RuntimeBuilder};

const SEED_VARIABLE: &str = "TENSORCAST_SEED";
/// How long a runtime that the test has dropped gets to shut down.
const WIND_DOWN: Duration = Duration::from_secs(60);

/// A cluster to run a test on. The [module](super) has examples.
#[derive(Clone, Debug)]
#[must_use = "call `run` to run a test in it"]
pub struct Simulation {
    seed: u64,
    runtime: RuntimeBuilder,
    cluster: Cluster,
    devices: Vec<SimDevice>,
    #[cfg(feature = "remote")]
    workers: Vec<(String, Vec<SimDevice>)>,
    links: Vec<(String, String, Link)>,
    compile_time: Duration,
    time_limit: Duration,
    records: bool,
}

impl Default for Simulation {
    fn default() -> Self {
        let (runtime, devices, links, compile_time) = Default::default();
        Self {
            seed: 0,
            runtime,
            cluster: Cluster::new(),
            devices,
            #[cfg(feature = "remote")]
            workers: Vec::new(),
            links,
            compile_time,
            time_limit: Duration::from_hours(24),
            records: true,
        }
    }
}

impl Simulation {
    /// A simulation with `CPU:0` alone, and the seed 0.
    pub fn new() -> Self {
        Self::default()
    }

    /// Fixes the order of tasks, and every id. `TENSORCAST_SEED` in the environment overrides it.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// The runtime's options: its supervision, capacity, kernels and factories. Its threads are
    /// not used.
    pub fn runtime(self, runtime: RuntimeBuilder) -> Self {
        Self { runtime, ..self }
    }

    /// Adds a device to those that the runtime's options make.
    pub fn device(mut self, device: impl Into<SimDevice>) -> Self {
        self.devices.push(device.into());
        self
    }

    /// See [`Sim::start_worker`].
    #[cfg(feature = "remote")]
    pub fn worker<D: Into<SimDevice>>(
        mut self,
        address: &str,
        devices: impl IntoIterator<Item = D>,
    ) -> Self {
        self.workers.push((address.to_owned(), devices.into_iter().map(Into::into).collect()));
        self
    }

    /// Takes devices and links from a description, as [plans](crate::plan) do. A device gets its
    /// memory as a limit, and a [speed](SimDevice::speed) of 1 for each 32 GFLOP/s. If `CPU:0` is
    /// there, it describes the one that every runtime has. Other properties are not simulated.
    pub fn cluster(self, cluster: Cluster) -> Self {
        Self { cluster, ..self }
    }

    /// See [`Sim::link`].
    pub fn link(mut self, one: &str, other: &str, link: Link) -> Self {
        self.links.push((one.to_owned(), other.to_owned(), link));
        self
    }

    /// Has each step of loading, placing, compiling, making a backend or moving state take a random
    /// time up to this, so that faults can fall inside them. By default they take none.
    pub fn compile_time(self, longest: Duration) -> Self {
        Self { compile_time: longest, ..self }
    }

    /// A test that has not ended after this much virtual time has hung. The default is a day.
    pub fn time_limit(self, time_limit: Duration) -> Self {
        Self { time_limit: time_limit.min(Duration::from_secs(1 << 30)), ..self }
    }

    /// Keeps no [flow](Sim::flow), for a long or large simulation.
    pub fn unrecorded(self) -> Self {
        Self { records: false, ..self }
    }

    /// Runs a test to its end, on a thread of its own, and returns what it returns.
    ///
    /// # Panics
    ///
    /// If the test panics or hangs, or the cluster cannot be made. The seed is printed then.
    pub fn run<T: Send>(&self, test: impl AsyncFnOnce(Sim, Runtime) -> T + Send) -> T {
        self.run_with(replayed_seed().unwrap_or(self.seed), test)
    }

    /// Runs a test once for each seed, or only for that of `TENSORCAST_SEED`.
    pub fn run_seeds(
        &self,
        seeds: impl IntoIterator<Item = u64>,
        test: impl AsyncFn(Sim, Runtime) + Sync,
    ) {
        match replayed_seed() {
            Some(seed) => self.run_with(seed, &test),
            None => seeds.into_iter().for_each(|seed| self.run_with(seed, &test)),
        }
    }

    /// A thread of its own lets this be called from inside another tokio runtime.
    fn run_with<T: Send>(&self, seed: u64, test: impl AsyncFnOnce(Sim, Runtime) -> T + Send) -> T {
        let name = std::thread::current().name().unwrap_or("simulation").to_owned();
        let outcome = std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().name(name).stack_size(8 << 20);
            thread
                .spawn_scoped(scope, || self.simulate(seed, test))
                .expect("cannot start a thread")
                .join()
        });
        outcome.unwrap_or_else(|panic| {
            eprintln!("the simulation failed; replay it with {SEED_VARIABLE}={seed}");
            resume_unwind(panic)
        })
    }

    fn simulate<T>(&self, seed: u64, test: impl AsyncFnOnce(Sim, Runtime) -> T) -> T {
        let (task_queue, mut rng) = (Arc::<TaskQueue>::default(), Rng::with_seed(seed));
        let (mut tokio, watcher) =
            (tokio::runtime::Builder::new_current_thread(), task_queue.clone());
        tokio.enable_time().start_paused(true).on_thread_park(move || watcher.on_tokio_idle());
        tokio.build().expect("cannot start tokio").block_on(unconstrained(async {
            let (world, outcome) = (
                World::new(task_queue.clone(), rng.fork(), self.records, self.compile_time),
                RefCell::new(None),
            );
            CURRENT.set(Some(world.clone()));
            let mut executor = Executor::new(task_queue.clone(), world.clock.clone(), rng);
            let main = async {
                let started = self.start(world.clone(), seed).await;
                let (sim, runtime) =
                    started.unwrap_or_else(|error| panic!("cannot make the cluster: {error}"));
                let output = test(sim.clone(), runtime).await;
                sim.heal("");
                sim.repair("", "");
                outcome.replace(Some(output));
            };
            executor.spawn(main.boxed_local());
            if !executor.run(self.time_limit, || outcome.borrow().is_some()).await {
                let flow =
                    Flow(world.events.iter().flat_map(|events| events.lock().clone()).collect());
                let holds = world.network.lock().describe_holds();
                panic!(
                    "the test has hung: it is still waiting after {:?}\n{holds}{}",
                    self.time_limit,
                    flow.excerpt(|_, _| false)
                );
            }
            executor.run(world.clock.elapsed() + WIND_DOWN, || task_queue.live() == 0).await;
            drop((executor, CURRENT.take()));
            outcome.take().expect("the test has ended")
        }))
    }

    async fn start(&self, world: Arc<World>, seed: u64) -> Result<(Sim, Runtime)> {
        let mut described = self.cluster.resolve()?;
        let own = described.shift_remove(&host());
        let builder = self.runtime.clone().compute_pool(ComputePool::without_threads()?);
        let builder =
            own.and_then(|own| own.memory).into_iter().fold(builder, RuntimeBuilder::memory_limit);
        let runtime = builder.start_with(Hosting::Simulated(world.clone())).await?;
        let sim = Sim { world, devices: runtime.devices().clone(), seed };
        #[cfg(feature = "remote")]
        {
            sim.devices
                .simulate_workers(super::workers::Dialler { world: sim.world.clone(), seed });
            self.workers.iter().for_each(|(address, it)| sim.start_worker(address, it.clone()));
        }
        own.inspect(|&own| sim.set_speed(&host(), own.simulated_speed()));
        self.cluster.links().for_each(|([one, other], link)| sim.link(one, other, link));
        self.links.iter().for_each(|(one, other, link)| sim.link(one, other, *link));
        let described = described.into_iter().map(|(name, properties)| SimDevice {
            speed: properties.simulated_speed(),
            // The device must not inherit the limit of the first CPU.
            memory: properties.memory.or(own.and_then(|own| own.memory).map(|_| u64::MAX)),
            ..SimDevice::new(&name.to_string())
        });
        sim.add_all(described.chain(self.devices.clone()).collect()).await?;
        Ok((sim, runtime))
    }
}

fn replayed_seed() -> Option<u64> {
    let text = std::env::var(SEED_VARIABLE).ok().filter(|text| !text.is_empty())?;
    Some(
        text.trim()
            .parse()
            .unwrap_or_else(|_| panic!("{SEED_VARIABLE} must be a number, not {text:?}")),
    )
}
