//! What the callers of one scenario have seen.

use std::time::Duration;

use tensorcast::Result;
use tensorcast::testkit::Flow;

/// A count of the things that callers have seen, which orders those of one moment.
pub type Tick = usize;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Answer {
    /// This is `None` if the call succeeded, but its handles could not be read.
    pub y: Option<i64>,
    pub tally: Vec<i64>,
    /// The tally's digest before and after the call.
    pub digests: Option<[i64; 2]>,
    pub version: Option<u64>,
}

/// One call, as its caller saw it.
#[derive(Debug)]
pub struct Record {
    /// Its position in the scenario.
    pub call: usize,
    pub began: Tick,
    /// A dropped call has none, and any other must have one.
    pub outcomes: Vec<(Tick, Result<Answer>)>,
    /// Why its handles could not be read.
    pub handle_errors: Vec<tensorcast::Error>,
}

impl Record {
    pub fn success(&self) -> Option<(Tick, &Answer)> {
        self.outcomes.first().and_then(|(ended, outcome)| Some((*ended, outcome.as_ref().ok()?)))
    }
}

/// A tally as it was read from outside a call, some time between two ticks.
pub struct Reading {
    pub tally: usize,
    pub between: [Tick; 2],
    pub counts: Result<Vec<i64>>,
    pub digest: Option<i64>,
}

/// A reset, or a restore, of the library's tallies.
pub struct Reset {
    pub between: [Tick; 2],
    /// The tallies that it has set, if it was a restore that succeeded.
    pub restored: Vec<(usize, Vec<i64>)>,
}

#[derive(Default)]
pub struct Log {
    clock: Tick,
    /// In the order in which the calls began.
    pub records: Vec<Record>,
    pub resets: Vec<Reset>,
    /// The live model's version, from when each swap had ended.
    pub swaps: Vec<(Tick, u64)>,
    /// Those of checkpoints, and at last those from the end.
    pub readings: Vec<Reading>,
    /// What was wrong at the end, or with a handle.
    pub complaints: Vec<String>,
}

impl Log {
    pub fn tick(&mut self) -> Tick {
        self.clock += 1;
        self.clock
    }
}

pub struct History {
    /// When the set-up was over. The scenario's times count from then.
    pub start: Duration,
    pub log: Log,
    pub flow: Flow,
}
