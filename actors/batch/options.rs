//! How calls are gathered.

use std::time::Duration;

/// The options of [`Function::batched`](crate::Function::batched).
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Batching {
    pub(crate) max_rows: usize,
    pub(super) max_delay: Duration,
    pub(crate) assumes_independence: bool,
}

impl Batching {
    /// Batches of at most this many rows, counted along the inputs' first axis. A call with more
    /// runs by itself.
    pub fn up_to(rows: usize) -> Self {
        Self { max_rows: rows, max_delay: Duration::from_millis(2), assumes_independence: false }
    }

    /// How long a call waits for others to join it while the device is busy. The default is 2 ms.
    /// It never waits for an idle device, or for more than half of the time that it has to spare.
    pub fn max_delay(self, delay: Duration) -> Self {
        Self { max_delay: delay, ..self }
    }

    /// Takes your word that each row of every output depends only on the same row of the inputs,
    /// for a function of which that cannot be proved. If it is not so, callers get wrong answers,
    /// which depend on one another's inputs.
    pub fn assume_independent_rows(self) -> Self {
        Self { assumes_independence: true, ..self }
    }
}
