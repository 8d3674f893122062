//! How calls are gathered.

use std::time::Duration;

use crate::tensor::{Element, Tensor};

/// The options of [`Function::batched`](crate::Function::batched).
///
/// ```
/// use std::time::Duration;
/// use tensorcast::Batching;
///
/// # futures::executor::block_on(async {
/// # let runtime = tensorcast::Runtime::builder().start().await?;
/// let classify = runtime.load("examples/digits/model").await?.default_signature()?;
/// let batched = classify.batched(Batching::up_to(64).max_delay(Duration::from_millis(1))).await?;
/// let inputs = batched.made_up_inputs(1)?;
/// let calls = (0..10).map(|_| batched.call(inputs.clone()));
/// for outputs in futures::future::try_join_all(calls).await? {
///     assert_eq!(outputs["digit"].shape(), [1]);
/// }
/// # Ok::<(), tensorcast::Error>(())
/// # }).unwrap();
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Batching {
    pub(crate) max_rows: usize,
    pub(super) max_delay: Duration,
    pub(crate) assumes_independence: bool,
    /// In ascending order.
    allowed_rows: Vec<usize>,
    pub(crate) pads: Vec<Pad>,
}

/// The scalar that an input is padded with.
#[derive(Clone, Debug)]
pub(crate) struct Pad {
    pub input: String,
    pub value: Tensor,
}

impl PartialEq for Pad {
    fn eq(&self, other: &Self) -> bool {
        self.input == other.input && self.value.is_identical(&other.value)
    }
}

impl Eq for Pad {}

// The value never changes, so a panic cannot leave it half changed.
impl std::panic::UnwindSafe for Pad {}
impl std::panic::RefUnwindSafe for Pad {}

impl Batching {
    /// Batches of at most this many rows, counted along the inputs' first axis. A call with more
    /// runs by itself.
    pub fn up_to(rows: usize) -> Self {
        Self {
            max_rows: rows,
            max_delay: Duration::from_millis(2),
            assumes_independence: false,
            allowed_rows: Vec::new(),
            pads: Vec::new(),
        }
    }

    /// How long a call waits for others to join it while the device is busy. The default is 2 ms.
    /// It never waits for an idle device, or for more than half of the time that it has to spare.
    pub fn max_delay(self, delay: Duration) -> Self {
        Self { max_delay: delay, ..self }
    }

    /// Takes your word that each row of every output depends only on the same row of the inputs,
    /// for a function of which that cannot be proved. If the rows are not independent, callers get
    /// wrong answers, which depend on one another's inputs.
    pub fn assume_independent_rows(self) -> Self {
        Self { assumes_independence: true, ..self }
    }

    /// Lets calls whose lengths differ share a batch, by padding the end of this input's second
    /// axis with `value`. Name every input that has the length, such as token ids and their mask.
    ///
    /// A call is grouped with those of nearly its length, and padded to
    /// the longest of its batch. Each output axis that grows with the length is cut back.
    /// [`Function::batched`](crate::Function::batched) tries the function with and without
    /// padding, and fails if the results differ.
    pub fn pad<T: Element>(mut self, input: impl Into<String>, value: T) -> Self {
        self.pads.push(Pad { input: input.into(), value: Tensor::scalar(value) });
        self
    }

    /// Fills each batch up to the next of these numbers of rows, or else to its maximum, with
    /// copies of a row. A device that compiles a program for each shape then needs few programs.
    ///
    /// By default the sizes are the powers of two on such a device, and any number elsewhere.
    pub fn allowed_sizes(self, rows: impl IntoIterator<Item = usize>) -> Self {
        let mut allowed_rows = Vec::from_iter(rows);
        allowed_rows.sort_unstable();
        Self { allowed_rows, ..self }
    }

    /// The rows of the run for a batch whose calls have `rows` in all.
    pub(crate) fn rows_to_run(&self, rows: usize, compiles_shapes: bool) -> usize {
        let next = match self.allowed_rows[..] {
            [] if compiles_shapes => rows.checked_next_power_of_two(),
            [] => Some(rows),
            _ => self.allowed_rows.iter().copied().find(|&allowed| allowed >= rows),
        };
        next.map_or(self.max_rows, |allowed| allowed.min(self.max_rows))
    }
}
