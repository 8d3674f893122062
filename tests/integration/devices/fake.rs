//! A device type whose faults the test controls.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::StreamExt;
use tensorcast::backend::{
    Backend, DeviceContext, DeviceFactory, Execution, Node, Partition, Program, Turn,
};
use tensorcast::device::{MemoryInfo, PhysicalDevice};
use tensorcast::{DeviceEvents, Model, Result, Runtime, Supervision, Tensor};

use crate::support::fixture;

/// Where a hook is called.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Point {
    Create,
    Compile,
    Start,
    LongTurn,
    Health,
}

type Hook = Arc<dyn Fn(Point) -> Result<()> + Send + Sync>;

#[derive(Clone)]
pub struct Fake {
    device_type: &'static str,
    priority: i32,
    boards: usize,
    /// The only ops that it takes, if it is choosy.
    ops: Option<&'static [&'static str]>,
    hook: Arc<Mutex<Hook>>,
    /// Backends that have not been dropped.
    live: Arc<AtomicUsize>,
}

impl Fake {
    pub fn new(device_type: &'static str) -> Self {
        Self {
            device_type,
            priority: 220,
            boards: 1,
            ops: None,
            hook: Arc::new(Mutex::new(Arc::new(|_| Ok(())))),
            live: Arc::default(),
        }
    }

    pub fn boards(self, boards: usize) -> Self {
        Self { boards, ..self }
    }

    pub fn only(self, ops: &'static [&'static str]) -> Self {
        Self { ops: Some(ops), ..self }
    }

    pub fn with_priority(self, priority: i32) -> Self {
        Self { priority, ..self }
    }

    /// Replaces the hook.
    pub fn at(&self, point: Point, act: impl Fn() -> Result<()> + Send + Sync + 'static) {
        *self.hook.lock().unwrap() =
            Arc::new(move |reached| if reached == point { act() } else { Ok(()) });
    }

    /// Acts only the `nth` time, counted from 0, that the point is reached from now on.
    pub fn once_at(
        &self,
        point: Point,
        nth: usize,
        act: impl Fn() -> Result<()> + Send + Sync + 'static,
    ) {
        let count = AtomicUsize::new(0);
        self.at(point, move || if count.fetch_add(1, SeqCst) == nth { act() } else { Ok(()) });
    }

    pub fn live_backends(&self) -> usize {
        self.live.load(SeqCst)
    }

    fn assert_takes(&self, partition: &Partition) {
        for node in partition.nodes() {
            assert!(
                self.supports(node) || ["_Arg", "Const", "Identity", "NoOp"].contains(&node.op()),
                "it was given {node:?}"
            );
            node.bodies().iter().for_each(|body| self.assert_takes(body));
        }
    }

    fn reach(&self, point: Point) -> Result<()> {
        let hook = self.hook.lock().unwrap().clone();
        hook(point)
    }

    /// A runtime with this factory, and the toolbox model on its devices alone. No call is retried,
    /// so that each fault shows.
    pub async fn serve(&self, supervision: Supervision) -> (Runtime, Model, DeviceEvents) {
        let runtime = Runtime::builder()
            .threads(2)
            .factory(self.clone())
            .supervision(supervision.retries(0))
            .max_in_flight(100)
            .start()
            .await
            .unwrap();
        let model = runtime
            .load(fixture("models/toolbox"))
            .device(&format!("/device:{}", self.device_type))
            .soft_placement(false)
            .await
            .unwrap();
        let events = runtime.devices().events();
        (runtime, model, events)
    }
}

/// Restarts at once.
pub fn eager() -> Supervision {
    Supervision::new().backoff(Duration::ZERO, Duration::ZERO)
}

/// The kinds of the next `count` events.
pub async fn changes(events: &mut DeviceEvents, count: usize) -> Vec<String> {
    events
        .take(count)
        .map(|event| format!("{:?}", event.change).split('(').next().unwrap().to_owned())
        .collect()
        .await
}

impl DeviceFactory for Fake {
    fn device_type(&self) -> &str {
        self.device_type
    }

    fn platform(&self) -> &str {
        "fake"
    }

    fn priority(&self) -> i32 {
        self.priority
    }

    fn supports(&self, node: Node<'_>) -> bool {
        node.has_host_kernel() && self.ops.is_none_or(|ops| ops.contains(&node.op()))
    }

    fn physical_devices(&self) -> Result<Vec<PhysicalDevice>> {
        Ok(vec![PhysicalDevice::new(format!("fake {}", self.priority)); self.boards])
    }

    fn memory(&self, _: usize) -> Result<MemoryInfo> {
        Ok(MemoryInfo::new(100 << 20, 100 << 20))
    }

    fn create_backend(&self, context: &DeviceContext) -> Result<Arc<dyn Backend>> {
        self.reach(Point::Create)?;
        self.live.fetch_add(1, SeqCst);
        Ok(Arc::new(FakeBackend(self.clone(), context.host_backend())))
    }
}

struct FakeBackend(Fake, Arc<dyn Backend>);

impl Backend for FakeBackend {
    fn compile(&self, partition: Partition) -> Result<Arc<dyn Program>> {
        self.0.reach(Point::Compile)?;
        self.0.assert_takes(&partition);
        Ok(Arc::new(Hooked(self.0.clone(), self.1.compile(partition)?)))
    }

    fn check_health(&self) -> Result<()> {
        self.0.reach(Point::Health)
    }
}

impl Drop for FakeBackend {
    fn drop(&mut self) {
        self.0.live.fetch_sub(1, SeqCst);
    }
}

struct Hooked<T>(Fake, T);

impl Program for Hooked<Arc<dyn Program>> {
    fn start(self: Arc<Self>, arguments: Vec<Tensor>) -> Result<Box<dyn Execution>> {
        self.0.reach(Point::Start)?;
        Ok(Box::new(Hooked(self.0.clone(), self.1.clone().start(arguments)?)))
    }
}

impl Execution for Hooked<Box<dyn Execution>> {
    fn advance(&mut self, turn: Turn<'_>) -> Result<Option<Vec<Tensor>>> {
        if !turn.is_brief() {
            self.0.reach(Point::LongTurn)?;
        }
        self.1.advance(turn)
    }
}

/// Holds a hook until the test lets it go.
#[derive(Clone)]
pub struct Latch {
    reached: Arc<tokio::sync::Semaphore>,
    opened: Arc<tokio::sync::Semaphore>,
}

impl Latch {
    pub fn new() -> Self {
        Self {
            reached: Arc::new(tokio::sync::Semaphore::new(0)),
            opened: Arc::new(tokio::sync::Semaphore::new(0)),
        }
    }

    pub fn hold(&self) {
        self.reached.close();
        futures::executor::block_on(tokio::task::coop::unconstrained(self.opened.acquire()))
            .unwrap_err();
    }

    pub fn hook(&self) -> impl Fn() -> Result<()> + use<> {
        let latch = self.clone();
        move || {
            latch.hold();
            Ok(())
        }
    }

    pub async fn reached(&self) {
        self.reached.acquire().await.unwrap_err();
    }

    pub fn open(&self) {
        self.opened.close();
    }
}
