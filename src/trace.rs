//! A record of what some calls did on each device, and when.

use std::collections::{HashMap, VecDeque};
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::device::Device;

/// Collects the events of the calls that are [given it](crate::Call::trace). Clones share them.
///
/// A trace keeps the first million events, and counts the rest.
#[derive(Clone, Default)]
pub struct Trace(Arc<Mutex<Log>>);

/// An edge between two devices of one run.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct TracedEdge {
    pub run: usize,
    /// The index of the receiving part.
    pub to: usize,
    pub channel: usize,
}

#[derive(Default)]
struct Log {
    events: Vec<TraceEvent>,
    dropped: u64,
    in_transit: HashMap<TracedEdge, VecDeque<(Device, Instant)>>,
}

/// Something that took time.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TraceEvent {
    /// What took the time.
    pub activity: Activity,
    /// The device on which the activity took place. For a transfer this is the receiver.
    pub device: Device,
    /// When the activity began.
    pub start: Instant,
    /// How long the activity took.
    pub duration: Duration,
}

/// The kinds of [`TraceEvent`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Activity {
    /// A backend had a thread for a segment of the function. A long one takes several turns.
    Turn,
    /// One of the host's kernels ran, within a turn.
    #[non_exhaustive]
    Op {
        /// The op, with those that were fused into it, as in `Conv2D+BiasAdd+Relu`.
        op: String,
        /// The node and its function, as errors name them.
        node: String,
    },
    /// A tensor went from being sent to being taken, which includes any wait for a busy receiver.
    #[non_exhaustive]
    Transfer {
        /// The sender.
        from: Device,
        /// The tensor's size. A control edge has none.
        bytes: usize,
    },
}

impl Trace {
    const MAX_EVENTS: usize = 1_000_000;

    /// An empty trace.
    pub fn new() -> Self {
        Self::default()
    }

    /// Removes the events so far, and returns them in the order in which they ended.
    pub fn take(&self) -> Vec<TraceEvent> {
        std::mem::take(&mut self.0.lock().events)
    }

    /// How many events there has been no room for.
    pub fn dropped(&self) -> u64 {
        self.0.lock().dropped
    }

    pub(crate) fn record(&self, activity: Activity, device: &Device, start: Instant, end: Instant) {
        let mut log = self.0.lock();
        if log.events.len() == Self::MAX_EVENTS {
            log.dropped += 1;
            return;
        }
        let (device, duration) = (device.clone(), end.saturating_duration_since(start));
        log.events.push(TraceEvent { activity, device, start, duration });
    }

    pub(crate) fn sent(&self, edge: TracedEdge, from: &Device, now: Instant) {
        self.0.lock().in_transit.entry(edge).or_default().push_back((from.clone(), now));
    }

    pub(crate) fn received(&self, edge: TracedEdge, by: &Device, bytes: usize, now: Instant) {
        let mut log = self.0.lock();
        let Some(mut queue) = log.in_transit.remove(&edge) else { return };
        let sent = queue.pop_front();
        log.in_transit.extend((!queue.is_empty()).then_some((edge, queue)));
        drop(log);
        if let Some((from, start)) = sent {
            self.record(Activity::Transfer { from, bytes }, by, start, now);
        }
    }

    /// Forgets the tensors that a failed run left in transit.
    pub(crate) fn end_run(&self, run: usize) {
        self.0.lock().in_transit.retain(|edge, _| edge.run != run);
    }
}

impl fmt::Debug for Trace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Trace").field("events", &self.0.lock().events.len()).finish()
    }
}
