//! Messages on their way: delayed by links, stopped by cuts, and held by tests.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;

use super::world::World;
use crate::actors::simulator::LinkMessage;
use crate::device::DeviceName;
use crate::error::{Result, error};
use crate::plan::Link;

/// How long a tensor waits for a link to be repaired.
pub const LINK_TIMEOUT: Duration = Duration::from_secs(5);

/// A place in a run at which a test can [hold](super::Sim::hold) messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Point {
    /// A run has been admitted, and the device has not yet heard of it.
    Start,
    /// A tensor has been sent, and the device has not yet received it.
    Transfer,
    /// The device has done its part, writes included, and the caller has not yet heard.
    Finish,
}

/// Any device that matches one pattern, with any that matches the other.
pub type Pair = [DeviceName; 2];

fn joins([a, b]: &Pair, [from, to]: &Pair) -> bool {
    from != to && ((a.matches(from) && b.matches(to)) || (a.matches(to) && b.matches(from)))
}

pub struct MessageRoute {
    /// Where the message can be held. A health check cannot be.
    point: Option<Point>,
    /// The sender and the receiver. Callers and the supervisor are at the host CPU.
    ends: Pair,
}

impl MessageRoute {
    fn is_held_by(&self, HoldState { point, devices, .. }: &HoldState) -> bool {
        self.point == Some(*point)
            && devices.matches(&self.ends[usize::from(*point != Point::Finish)])
    }
}

pub struct HoldState {
    point: Point,
    devices: DeviceName,
    /// How many messages the hold has stopped.
    stopped: usize,
}

#[derive(Default)]
pub struct Network {
    /// The last link that joins two devices applies.
    pub links: Vec<(Pair, Link)>,
    pub cuts: Vec<Pair>,
    pub holds: BTreeMap<u64, HoldState>,
    holds_made: u64,
    /// When each direction of a link will have sent all that it has.
    busy_until: BTreeMap<Pair, Duration>,
    /// The arrival of the last tensor in each direction. Tensors must keep their order.
    last_tensor: BTreeMap<Pair, oneshot::Receiver<()>>,
}

pub fn host() -> DeviceName {
    DeviceName::localhost().host_cpu()
}

impl Network {
    pub fn is_cut(&self, ends: &Pair) -> bool {
        self.cuts.iter().any(|cut| joins(cut, ends))
    }

    /// A line for each hold that is in place, since a test that hangs is often waiting on one.
    pub fn describe_holds(&self) -> String {
        let line = |HoldState { point, devices, stopped }: &HoldState| {
            format!("a hold at {point:?} on {devices} has stopped {stopped} messages\n")
        };
        self.holds.values().map(line).collect()
    }

    fn arrival(&mut self, ends: &Pair, bytes: usize, now: Duration) -> Duration {
        let Some((_, link)) = self.links.iter().rfind(|(pair, _)| joins(pair, ends)) else {
            return now;
        };
        let sent = self.busy_until.entry(ends.clone()).or_default();
        *sent = now.max(*sent) + link.time_to_send(bytes);
        sent.saturating_add(link.latency)
    }
}

pub fn transmit(
    world: Arc<World>,
    message: LinkMessage,
    arrive: Box<dyn FnOnce(Result<()>) + Send>,
) {
    let (point, from, to, bytes) = match message {
        LinkMessage::Start { to, bytes } => (Some(Point::Start), None, Some(to), bytes),
        LinkMessage::Tensor { from, to, bytes } => {
            (Some(Point::Transfer), Some(from), Some(to), bytes)
        }
        LinkMessage::Results { from, bytes } => (Some(Point::Finish), Some(from), None, bytes),
        LinkMessage::HealthCheck { to } => (None, None, Some(to), 0),
    };
    let ends = [from, to].map(|end| end.map_or_else(host, |device| device.name().clone()));
    let (route, (arrived, arrival)) = (MessageRoute { point, ends }, oneshot::channel());
    let mut network = world.network.lock();
    let due = network.arrival(&route.ends, bytes, world.clock.elapsed());
    let is_tensor = point == Some(Point::Transfer);
    let earlier =
        is_tensor.then(|| network.last_tensor.insert(route.ends.clone(), arrival)).flatten();
    drop(network);
    world.clone().spawn_task(async move {
        world.sleep_until_elapsed(due).await;
        let outcome = pass(&world, &route).await;
        futures::future::OptionFuture::from(earlier).await;
        arrive(outcome);
        drop(arrived);
    });
}

/// Waits until nothing is in a message's way.
async fn pass(world: &World, route: &MessageRoute) -> Result<()> {
    let mut is_held = false;
    for hold in world.network.lock().holds.values_mut().filter(|hold| route.is_held_by(hold)) {
        hold.stopped += 1;
        is_held = true;
    }
    if is_held {
        world.changed.notify_waiters();
        world
            .until(|| !world.network.lock().holds.values().any(|hold| route.is_held_by(hold)))
            .await;
    }
    let timeout = if route.point == Some(Point::Transfer) { LINK_TIMEOUT } else { Duration::MAX };
    let repaired =
        world.timeout(timeout, world.until(|| !world.network.lock().is_cut(&route.ends)));
    let [from, to] = &route.ends;
    repaired.await.ok_or_else(|| {
        error!(Unavailable, "the link from {from} to {to} has been cut for {LINK_TIMEOUT:?}")
    })
}

/// Keeps messages at a [`Point`] until it is released or dropped.
#[must_use = "the messages are released when this is dropped"]
pub struct Hold {
    world: Arc<World>,
    number: u64,
}

impl Hold {
    pub(super) fn new(world: Arc<World>, point: Point, devices: DeviceName) -> Self {
        let mut network = world.network.lock();
        network.holds_made += 1;
        let number = network.holds_made;
        network.holds.insert(number, HoldState { point, devices, stopped: 0 });
        drop(network);
        Self { world, number }
    }

    /// How many messages the hold has stopped.
    pub fn count(&self) -> usize {
        self.world.network.lock().holds.get(&self.number).map_or(0, |hold| hold.stopped)
    }

    /// Waits until the hold has stopped a message.
    pub async fn reached(&self) {
        self.reached_by(1).await;
    }

    /// Waits until the hold has stopped that many messages.
    pub async fn reached_by(&self, messages: usize) {
        self.world.until(|| self.count() >= messages).await;
    }

    /// Lets the messages go on.
    pub fn release(self) {}
}

impl Drop for Hold {
    fn drop(&mut self) {
        let hold = self.world.network.lock().holds.remove(&self.number);
        if let Some(HoldState { point, devices, .. }) = hold {
            self.world.record_fault(&devices, format_args!("release {point:?}"));
        }
    }
}

impl fmt::Debug for Hold {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Hold").field("count", &self.count()).finish()
    }
}
