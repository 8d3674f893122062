//! Adding a type of device, or a kernel.
//!
//! Implement [`DeviceFactory`] to report the hardware and to make a [`Backend`] for each logical
//! device, then register it with [`RuntimeBuilder::factory`](crate::RuntimeBuilder::factory). The
//! runtime supplies the rest: an actor, admission, deadlines, a memory budget and supervision.
//! The CPU is such a backend too. `examples/custom_device.rs` is a whole one.
//!
//! To add an op or to replace one kernel, a [`Kernel`] is enough.
//!
//! An error fails only its own run. A [fatal](crate::Error::fatal) error, a panic during a run or a
//! failed health check ends the device's incarnation, and the supervisor asks the factory for a new
//! backend.

mod custom;
mod factories;
mod factory;
mod kernel_context;
mod op_def;
mod partition;

use std::cell::Cell;
use std::fmt;
use std::sync::Arc;

pub(crate) use custom::CustomKernels;
pub use custom::{Kernel, KernelCreator, with_context};
pub(crate) use factories::{BackendSpec, Factories, RegisteredFactory};
pub use factory::{DeviceContext, DeviceFactory};
pub use kernel_context::KernelContext;
pub use op_def::OpDef;
pub use partition::{Node, Partition};

use crate::device::Pending;
use crate::error::Result;
pub use crate::graph::Port;
use crate::kernels::IsCancelled;
use crate::tensor::Tensor;

/// Runs graphs for one incarnation of one device. The backend is dropped when the incarnation ends.
pub trait Backend: Send + Sync {
    /// Prepares a graph to be run many times, or refuses it. This may block.
    fn compile(&self, partition: Partition) -> Result<Arc<dyn Program>>;

    /// The runtime calls this at intervals, on the device's own thread. An error, or no answer in
    /// time, is a crash.
    fn check_health(&self) -> Result<()> {
        Ok(())
    }
}

/// A compiled [`Partition`]. It can have any number of runs at once.
pub trait Program: Send + Sync {
    /// Sets up a run, with a value for each of the partition's parameters. This must be quick.
    fn start(self: Arc<Self>, arguments: Vec<Tensor>) -> Result<Box<dyn Execution>>;
}

/// One run of a [`Program`], which can pause and go on from another thread.
///
/// A run that is cancelled or late is dropped at its next pause.
pub trait Execution: Send {
    /// Returns a value for each of the partition's results, or `None` to pause until the next turn.
    fn advance(&mut self, turn: Turn<'_>) -> Result<Option<Vec<Tensor>>>;
}

/// The work that a device's handler may do for one segment, in units of about a nanosecond.
pub(crate) const BRIEF_WORK: usize = 100_000;

pub(crate) type ShouldPause<'a> = dyn Fn() -> bool + Sync + 'a;

/// How long [`Execution::advance`] may keep its thread.
#[derive(Clone, Copy)]
pub struct Turn<'a> {
    /// A brief turn has an allowance instead.
    pub(crate) should_pause: Option<&'a ShouldPause<'a>>,
    /// The work that the host's kernels may do in a brief turn.
    pub(crate) allowance: usize,
    /// Lets the host's kernels stop in the middle, after which the run cannot go on.
    pub(crate) is_cancelled: Option<&'a IsCancelled<'a>>,
    pub(crate) observer: Option<&'a dyn OpObserver>,
    /// Only the first turn has a deferral.
    #[cfg_attr(not(any(feature = "remote", feature = "pjrt")), expect(dead_code))]
    pub(crate) deferral: Option<&'a Deferral>,
}

/// Lets a run that goes on in a worker or a plugin pause until it has ended, without a thread.
#[derive(Default)]
pub(crate) struct Deferral {
    /// Whether the results should be left on the device that makes them.
    #[cfg_attr(not(any(feature = "remote", feature = "pjrt")), expect(dead_code))]
    pub keeps_results: bool,
    pub results: Cell<Option<Pending<Vec<Tensor>>>>,
}

/// Observes the ops that the host backend runs in a turn.
pub(crate) trait OpObserver {
    /// Is called before each op. An error fails the op without running it.
    fn allow_op(&self, op: &str) -> Result<()>;

    /// Is called when the op that was last allowed has run.
    fn end_op(&self, op: &str, node: &str);

    /// Counts work, in units of about a nanosecond.
    fn count_work(&self, work: usize);
}

impl<'a> Turn<'a> {
    pub(crate) fn brief(allowance: usize) -> Self {
        Self { should_pause: None, allowance, is_cancelled: None, observer: None, deferral: None }
    }

    pub(crate) fn first(allowance: usize, deferral: &'a Deferral) -> Self {
        Self { deferral: Some(deferral), ..Self::brief(allowance) }
    }

    pub(crate) fn until(
        should_pause: &'a ShouldPause<'a>,
        is_cancelled: Option<&'a IsCancelled<'a>>,
    ) -> Self {
        Self { should_pause: Some(should_pause), is_cancelled, ..Self::brief(usize::MAX) }
    }

    pub(crate) fn observed_by(self, observer: &'a dyn OpObserver) -> Self {
        Self { observer: Some(observer), ..self }
    }

    /// The first turn is brief: it is on the device actor's thread, and should take 100 µs at most.
    /// A run that needs longer, or that would block, pauses. Its later turns are on compute
    /// threads.
    pub fn is_brief(&self) -> bool {
        self.should_pause.is_none()
    }

    /// Whether the run has been cancelled, or others have waited long for its thread. Ask between
    /// steps of a long turn.
    pub fn should_pause(&self) -> bool {
        self.should_pause.is_some_and(|should_pause| should_pause())
    }
}

impl fmt::Debug for Turn<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Turn").field("is_brief", &self.is_brief()).finish()
    }
}
