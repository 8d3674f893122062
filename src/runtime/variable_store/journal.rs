//! A snapshot of a model's variables off their devices, and the writes since, in their order.
//!
//! Replaying the entries on the snapshot gives the value of every variable that the snapshot has, but
//! for those with a [`Gap`]. A variable that the snapshot lacks is unwritten, or is in the host's memory.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};

use super::standby::Standby;
use crate::actors::{Footprint, Use, WriteLocks};
use crate::runtime::function_source::FunctionSource;
use crate::tensor::{Reservation, Tensor};

/// A snapshot is due when the calls since the last have taken this many times as long as it will.
const CALLS_PER_SNAPSHOT: u32 = 50;
/// The same ratio while the host keeps the snapshot up to date, which only rounding can make drift.
const CALLS_PER_RESYNC: u32 = 200;
/// A shorter journal is too quick to replay to be worth a snapshot.
const SHORT_TIME: Duration = Duration::from_millis(200);
const SHORT_BYTES: u64 = 4 << 20;
/// What it is taken to cost to fetch a byte, until a snapshot has been timed.
const NANOS_PER_BYTE: u64 = 2;
/// The bytes that take as long to fetch as any variable does.
const BYTES_PER_FETCH: u64 = 4096;

/// A variable's value at one moment.
#[derive(Clone)]
pub enum SavedValue {
    /// The value can be read again, and takes no memory here.
    Initial,
    Value(Option<Tensor>),
}

impl SavedValue {
    fn footprint(&self) -> u64 {
        let Self::Value(Some(value)) = self else { return 0 };
        super::placed::bytes_of(value)
    }
}

pub type SavedValues = BTreeMap<String, SavedValue>;

/// A value, and the bytes that it takes on its device.
pub struct Copied {
    pub value: SavedValue,
    pub bytes: u64,
}

struct Tracked {
    value: SavedValue,
    fetch_time: Duration,
}

/// Why a variable has writes that are in no entry.
#[derive(Clone)]
pub enum Gap {
    /// A call failed part-way. Nothing was promised of its writes, so a recovery may leave them out.
    FailedCall,
    /// The variable cannot be recovered, for this reason.
    Unrecoverable(Arc<str>),
}

pub struct Entry {
    pub action: Action,
    pub footprint: Arc<Footprint>,
    /// How long the call took, and so will take again.
    pub took: Duration,
    bytes: u64,
}

pub enum Action {
    Call {
        function: Arc<FunctionSource>,
        arguments: Vec<Tensor>,
        /// Whether the call ended at an op that refused its input, as it will again.
        fails: bool,
        _charge: Reservation,
    },
    Set(SavedValues),
}

impl Entry {
    /// What an entry with these arguments takes.
    pub fn bytes_for(arguments: &[Tensor]) -> u64 {
        let own = size_of::<Self>() + size_of_val(arguments);
        (own + arguments.iter().map(Tensor::footprint).sum::<usize>()) as u64
    }

    pub fn call(
        function: Arc<FunctionSource>,
        (arguments, charge): (Vec<Tensor>, Reservation),
        fails: bool,
        took: Duration,
    ) -> Self {
        let (footprint, bytes) = (function.footprint.clone(), charge.bytes());
        let action = Action::Call { function, arguments, fails, _charge: charge };
        Self { action, footprint, took, bytes }
    }

    fn writes(&self, variable: &str) -> bool {
        self.footprint.get(variable).is_some_and(|it| *it != Use::Read)
    }

    pub fn can_replay_on_host(&self) -> bool {
        !matches!(&self.action, Action::Call { function, .. } if !function.is_builtin)
    }
}

/// The variables that some entries use.
pub fn variables_of(entries: &[Arc<Entry>]) -> BTreeSet<String> {
    let runs = entries.chunk_by(|one, other| Arc::ptr_eq(&one.footprint, &other.footprint));
    runs.flat_map(|run| run[0].footprint.keys().cloned()).collect()
}

/// The footprint of something that must have these variables to itself.
pub fn exclusive(names: impl IntoIterator<Item = String>) -> Arc<Footprint> {
    Arc::new(names.into_iter().map(|name| (name, Use::Write)).collect())
}

/// A way to shorten the journal.
#[derive(Clone, Copy, PartialEq)]
pub enum Upkeep {
    /// Fetch the variables that have been written.
    Snapshot,
    /// Replay the entries on the host, which for a few rows of a large table costs far less.
    Compaction,
}

/// What protects a model's variables at one moment. See [`Variables::recovery`](crate::Variables::recovery).
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct RecoveryStatus {
    /// The writes that a recovery would replay.
    pub journal_entries: usize,
    /// The memory of those writes, which is chiefly their inputs.
    pub journal_bytes: u64,
    /// The memory of the values that are kept off their devices.
    pub snapshot_bytes: u64,
    /// How many times values have been copied off their devices.
    pub snapshots: u64,
    /// How many times variables have been brought back.
    pub recoveries: u64,
}

/// Locks are taken in the order of the fields, and the variables' table just before the log.
pub struct Journal {
    /// Is held through a snapshot.
    pub snapshotting: tokio::sync::Mutex<()>,
    pub locks: Arc<WriteLocks>,
    /// Is held through a recovery.
    pub recovering: tokio::sync::Mutex<()>,
    /// Whoever takes entries out of the log holds this from the moment that it has counted them.
    pub standby: Arc<tokio::sync::Mutex<Standby>>,
    log: Mutex<Log>,
}

impl Journal {
    pub fn new(limit: u64) -> Self {
        let (snapshotting, locks, recovering, standby) = Default::default();
        Self {
            snapshotting,
            locks,
            recovering,
            standby,
            log: Log { limit, ..Log::default() }.into(),
        }
    }

    /// No one holds this lock for long, so calls take it.
    pub fn log(&self) -> MutexGuard<'_, Log> {
        self.log.lock()
    }
}

#[derive(Default)]
pub struct Log {
    limit: u64,
    snapshot: BTreeMap<String, Tracked>,
    gaps: BTreeMap<String, Gap>,
    entries: VecDeque<Arc<Entry>>,
    bytes: u64,
    replay_time: Duration,
    since_snapshot: SinceSnapshot,
    is_in_upkeep: bool,
    /// Whether the host has been seen to replay more slowly than the devices write.
    pub is_standby_slow: bool,
    snapshots: u64,
    pub recoveries: u64,
}

/// The sum of the entries since the last snapshot, whether or not they have been replayed.
#[derive(Default)]
struct SinceSnapshot {
    footprint: Footprint,
    /// The last footprint that was added, which the next is likely to repeat.
    last: Arc<Footprint>,
    fetch_time: Duration,
    call_time: Duration,
    /// After a snapshot has failed, the next is not due before `call_time` has reached this.
    postponed_to: Duration,
    has_sparse_writes: bool,
    needs_devices: bool,
    is_compacted: bool,
}

impl Log {
    pub fn tracks(&self, variable: &str) -> bool {
        self.snapshot.contains_key(variable)
    }

    pub fn gap(&self, variable: &str) -> Option<&Gap> {
        self.gaps.get(variable)
    }

    /// Whether the snapshot and the entries give the variable's present value.
    pub fn is_exact_for(&self, variable: &str) -> bool {
        self.tracks(variable) && !self.gaps.contains_key(variable)
    }

    /// Whether a call that uses these variables can be journaled without a snapshot first.
    pub fn can_take(&self, footprint: &Footprint) -> bool {
        (self.bytes < self.limit || self.entries.is_empty())
            && footprint.keys().all(|name| self.is_exact_for(name))
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn entries(&self) -> Vec<Arc<Entry>> {
        self.entries.iter().cloned().collect()
    }

    /// All that the entries since the last snapshot have done.
    pub fn footprint(&self) -> &Footprint {
        &self.since_snapshot.footprint
    }

    pub fn is_compacted(&self) -> bool {
        self.since_snapshot.is_compacted
    }

    /// How long it takes to fetch the variables that are written.
    pub fn fetch_time(&self, footprint: &Footprint) -> Duration {
        let written = footprint.iter().filter(|(_, it)| **it != Use::Read);
        written.filter_map(|(name, _)| self.snapshot.get(name)).map(|it| it.fetch_time).sum()
    }

    pub fn add_gap<'a>(&mut self, variables: impl IntoIterator<Item = &'a String>, gap: &Gap) {
        for name in variables {
            if !matches!(self.gaps.get(name), Some(Gap::Unrecoverable(_))) {
                self.gaps.insert(name.clone(), gap.clone());
            }
        }
    }

    pub fn close_gap(&mut self, variable: &str) {
        self.gaps.remove(variable);
    }

    pub fn push(&mut self, entry: Entry) {
        if !Arc::ptr_eq(&self.since_snapshot.last, &entry.footprint) {
            for (name, used) in &*entry.footprint {
                let known = self.since_snapshot.footprint.entry(name.clone()).or_insert(*used);
                *known = if known == used { *used } else { Use::Write };
            }
            self.since_snapshot.fetch_time = self.fetch_time(&self.since_snapshot.footprint);
            let since = &mut self.since_snapshot;
            since.last = entry.footprint.clone();
            since.needs_devices |= !entry.can_replay_on_host();
            since.has_sparse_writes |=
                matches!(&entry.action, Action::Call { function, .. } if function.writes_sparsely);
        }
        self.since_snapshot.call_time += entry.took;
        (self.bytes, self.replay_time) = (self.bytes + entry.bytes, self.replay_time + entry.took);
        self.entries.push_back(Arc::new(entry));
    }

    /// Records values that variables are given from outside a call.
    pub fn set(&mut self, values: BTreeMap<String, Copied>) {
        let mut entry = SavedValues::new();
        for (name, copied) in values {
            // Earlier entries must be replayed on the value that they ran on.
            if self.footprint().contains_key(&name) {
                entry.insert(name, copied.value);
            } else {
                self.track(name, copied);
            }
        }
        if !entry.is_empty() {
            let bytes =
                size_of::<Entry>() as u64 + entry.values().map(SavedValue::footprint).sum::<u64>();
            let (footprint, took) = (exclusive(entry.keys().cloned()), Duration::ZERO);
            self.push(Entry { action: Action::Set(entry), footprint, took, bytes });
        }
    }

    fn track(&mut self, name: String, Copied { value, bytes }: Copied) {
        let fetch_time = Duration::from_nanos((bytes + BYTES_PER_FETCH) * NANOS_PER_BYTE);
        self.snapshot.insert(name, Tracked { value, fetch_time });
    }

    /// The snapshot's values of these variables.
    pub fn values(&self, variables: &BTreeSet<String>) -> SavedValues {
        let value = |name: &String| Some((name.clone(), self.snapshot.get(name)?.value.clone()));
        variables.iter().filter_map(value).collect()
    }

    /// A variable's latest value, unless entries must be replayed to have it.
    pub fn latest_value(&self, variable: &str) -> Option<SavedValue> {
        let is_replayed = !self.entries.iter().any(|entry| entry.writes(variable));
        self.snapshot.get(variable).filter(|_| is_replayed).map(|it| it.value.clone())
    }

    /// Replaces values of the snapshot with those after its first `count` entries. Returns what the
    /// caller is to free once the log is unlocked.
    #[must_use]
    pub fn advance(&mut self, mut values: SavedValues, count: usize) -> impl Send + use<> {
        for (name, value) in &mut values {
            self.snapshot
                .get_mut(name)
                .into_iter()
                .for_each(|it| std::mem::swap(&mut it.value, value));
        }
        let entries = Vec::from_iter(self.entries.drain(..count));
        self.bytes -= entries.iter().map(|entry| entry.bytes).sum::<u64>();
        self.replay_time -= entries.iter().map(|entry| entry.took).sum();
        (values, entries)
    }

    pub fn note_compaction(&mut self) {
        self.since_snapshot.is_compacted = true;
    }

    /// Takes in values that were copied after the first `count` entries, and while the `locked`
    /// variables could not be written. Returns what the caller is to free once the log is unlocked.
    #[must_use]
    pub fn take_snapshot(
        &mut self,
        copies: BTreeMap<String, Copied>,
        (count, locked): (usize, &Footprint),
        took: Duration,
    ) -> impl Send + use<> {
        let is_fetched = |copied: &&Copied| matches!(copied.value, SavedValue::Value(_));
        let cost = |copied: &Copied| (copied.bytes + BYTES_PER_FETCH) as f64;
        let total: f64 = copies.values().filter(is_fetched).map(cost).sum();
        self.snapshots += u64::from(total > 0.0);
        let mut old = Vec::new();
        for (name, copied) in copies {
            let share = is_fetched(&&copied).then(|| took.mul_f64(cost(&copied) / total));
            self.gaps.remove(&name);
            old.extend(self.snapshot.remove(&name));
            self.track(name.clone(), copied);
            let tracked = self.snapshot.get_mut(&name).expect("it was just added");
            tracked.fetch_time = share.unwrap_or(tracked.fetch_time);
        }
        let replayed = self.advance(SavedValues::new(), count);
        let mut earlier = std::mem::take(&mut self.since_snapshot);
        earlier.footprint.retain(|name, _| !locked.contains_key(name));
        self.since_snapshot.footprint = earlier.footprint;
        self.since_snapshot.needs_devices = self.entries.iter().any(|it| !it.can_replay_on_host());
        (old, replayed)
    }

    /// Drops the entries, which cannot be replayed. No variable is safe again before the next snapshot.
    #[must_use]
    pub fn give_up(&mut self, reason: String) -> impl Send + use<> {
        let names = Vec::from_iter(self.footprint().keys().cloned());
        self.add_gap(&names, &Gap::Unrecoverable(reason.into()));
        self.advance(SavedValues::new(), self.entries.len())
    }

    /// Returns the upkeep that is due, if any. The caller must [end](Self::end_upkeep) it.
    pub fn begin_upkeep(&mut self) -> Option<Upkeep> {
        let since = &self.since_snapshot;
        let is_long = self.bytes >= SHORT_BYTES.min(self.limit / 4);
        let pays = |time: Duration, ratio| {
            (is_long || time >= SHORT_TIME) && time >= since.fetch_time.saturating_mul(ratio)
        };
        let is_due = self.bytes >= self.limit / 2
            || pays(self.replay_time, CALLS_PER_SNAPSHOT)
            || pays(since.call_time, CALLS_PER_RESYNC);
        let can_compact = since.has_sparse_writes && !since.needs_devices && !self.is_standby_slow;
        let upkeep = match self.is_in_upkeep {
            false if is_due && since.call_time >= since.postponed_to => Upkeep::Snapshot,
            false if is_long && can_compact => Upkeep::Compaction,
            _ => return None,
        };
        self.is_in_upkeep = true;
        Some(upkeep)
    }

    pub fn end_upkeep(&mut self, upkeep: Upkeep, has_failed: bool) {
        let since = &mut self.since_snapshot;
        match upkeep {
            Upkeep::Snapshot if has_failed => since.postponed_to = 2 * since.call_time + SHORT_TIME,
            Upkeep::Compaction if has_failed => since.needs_devices = true,
            _ => {}
        }
        self.is_in_upkeep = false;
    }

    fn status(&self) -> (RecoveryStatus, Vec<SavedValue>) {
        let status = RecoveryStatus {
            journal_entries: self.entries.len(),
            journal_bytes: self.bytes,
            snapshot_bytes: 0,
            snapshots: self.snapshots,
            recoveries: self.recoveries,
        };
        (status, self.snapshot.values().map(|it| it.value.clone()).collect())
    }
}

impl Journal {
    /// This may block, since a table is measured entry by entry.
    pub fn status(&self) -> RecoveryStatus {
        let (status, values) = self.log().status();
        RecoveryStatus { snapshot_bytes: values.iter().map(SavedValue::footprint).sum(), ..status }
    }
}
