//! How calls are gathered.

use std::time::Duration;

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
    /// for a function of which that cannot be proved. If the rows are not independent, callers get
    /// wrong answers, which depend on one another's inputs.
    pub fn assume_independent_rows(self) -> Self {
        Self { assumes_independence: true, ..self }
    }
}
