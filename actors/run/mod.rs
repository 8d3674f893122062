//! One attempt to run a call on one executable.
//!
//! `launch` takes a permit on each device and sends it a `part`, which follows that device's
//! script. A segment runs in `turn`s, or is `deferred` to a worker or a plugin. Tensors between
//! parts meet in the `rendezvous`. The last part to end gives the `outcome`, once any
//! `writes` have been committed or undone.

mod deferred;
mod launch;
mod outcome;
mod part;
mod rendezvous;
mod tracer;
mod turn;
mod writes;

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::admission::{BarrierPermit, Permit, QueueEntry};
use super::call_counter::CallCounter;
use super::device::DeviceShared;
use super::done::CallHandle;
use super::executable::Executable;
use super::host::TaskGuard;
use super::protection::Protection;
use super::request::CallRequest;
use crate::device::Argument;
use crate::error::{Result, ensure};
use crate::tensor::Tensor;
use outcome::RunFailure;
use tracer::RunTracer;

pub use part::{Part, Programs};
pub use rendezvous::RecvOutcome;

/// The state that the parts of one attempt share.
pub struct Run {
    pub executable: Arc<Executable>,
    pub call: CallHandle,
    pub keeps_results: bool,
    pub tracer: Option<RunTracer>,
    came_under_load: bool,
    is_journaled: bool,
    outlives_crash: bool,
    /// This is set once the run has outlived its device, whose gate can then no longer end it.
    orphaned: OnceLock<Arc<CallCounter>>,
    /// Whether some device has begun to compute.
    has_started: AtomicBool,
    has_failed: AtomicBool,
    watches_for_cancel: AtomicBool,
    state: Mutex<RunState>,
}

/// No callback may be called, and no part or permit dropped, while this state is locked.
struct RunState {
    /// Whoever ends the attempt takes the request.
    request: Option<CallRequest>,
    is_launched: bool,
    /// A run that uses variables holds this from its launch on.
    barrier_permit: Option<BarrierPermit>,
    /// One entry for each of the executable's parts.
    parts: SmallVec<[PartState; 1]>,
    /// The first failure, which is the cause of any others.
    failure: Option<RunFailure>,
    /// Stops a journaled run whose caller has given up.
    grace_timer: Option<TaskGuard>,
}

/// What the run keeps for one of its parts.
#[derive(Default)]
struct PartState {
    /// The part's entry in its gate's queue, if it has had to wait.
    queue_entry: Option<Arc<QueueEntry>>,
    /// The part holds its permit from admission until it ends. A journaled run keeps all its permits
    /// to its own end, so that no variable moves before the run's writes are settled.
    permit: Option<Permit>,
    is_open: bool,
    /// Tensors that came before the part asked for them, by channel.
    inbox: Vec<VecDeque<Tensor>>,
    parked: Option<ParkedPart>,
    results: Vec<Argument>,
}

/// A part that waits for a tensor. It holds no thread.
struct ParkedPart {
    part: Box<Part>,
    channel: usize,
}

impl Run {
    pub fn begin(executable: Arc<Executable>, request: CallRequest) {
        let parts = executable.parts.iter().map(|_| PartState::default()).collect();
        let run = Self {
            executable,
            call: request.call_handle(),
            keeps_results: request.keeps_results,
            tracer: request.trace.clone().map(RunTracer::new),
            came_under_load: request.came_under_load,
            is_journaled: matches!(request.protection, Protection::Journaled(_)),
            outlives_crash: matches!(request.protection, Protection::OutlivesCrash),
            orphaned: OnceLock::new(),
            has_started: AtomicBool::new(false),
            has_failed: AtomicBool::new(false),
            watches_for_cancel: AtomicBool::new(false),
            state: Mutex::new(RunState {
                request: Some(request),
                is_launched: false,
                barrier_permit: None,
                parts,
                failure: None,
                grace_timer: None,
            }),
        };
        Arc::new(run).request_permit(0);
    }

    fn device_shared(&self, part_index: usize) -> &DeviceShared {
        self.executable.parts[part_index].device_shared()
    }

    fn ensure_no_failure(&self) -> Result<()> {
        ensure!(!self.has_failed.load(SeqCst), Cancelled, "another part of the run has failed");
        Ok(())
    }

    /// Fails if the run should go no further.
    pub fn check(&self) -> Result<()> {
        self.ensure_no_failure()?;
        let is_dropped = self.orphaned.get().is_some_and(|calls| calls.is_dropped.load(SeqCst));
        ensure!(!is_dropped, Cancelled, "the runtime was dropped");
        if self.needs_grace() { Ok(()) } else { self.call.check() }
    }

    /// Marks the run as started, and its variables as written. Each part calls this before it
    /// computes.
    pub fn start(&self) -> Result<()> {
        self.check()?;
        if !self.has_started.load(SeqCst) {
            // A protected run must not count as started if it is going to compute nothing.
            let _state = (self.is_journaled || self.outlives_crash).then(|| self.state.lock());
            self.ensure_no_failure()?;
            self.executable.writes.iter().for_each(|lease| lease.set_written(true));
            self.has_started.store(true, SeqCst);
            // Either this sees a crash, or the crash sees that the run has started.
            self.ensure_no_failure()?;
        }
        Ok(())
    }

    /// Notes that the run will take a while: the caller stops spinning, and the deadline gets an
    /// alarm.
    pub fn expect_delay(&self, part_index: usize) {
        self.call.set_imminent(false);
        if let Some(request) = &mut self.state.lock().request {
            request.set_alarm(self.device_shared(part_index).timers());
        }
    }
}
