//! One attempt to run a call by one plan.
//!
//! `launch` takes a permit on each device and sends it a `part`, which follows that device's script.
//! A segment runs in `turn`s, or is `deferred` to a worker or a plugin. Tensors between parts meet in
//! the `rendezvous`. The last part to end gives the `outcome`.

mod deferred;
mod launch;
mod outcome;
mod part;
mod rendezvous;
mod tracer;
mod turn;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::admission::{Pass, Permit, QueuePlace};
use super::device::Site;
use super::done::Ticket;
use super::plan::Plan;
use super::request::Request;
use crate::device::Argument;
use crate::error::{Result, ensure};
use crate::tensor::Tensor;
use outcome::Failure;
use tracer::Tracer;

pub use part::{Part, Programs};
pub use rendezvous::Receipt;

pub struct Run {
    pub plan: Arc<Plan>,
    pub ticket: Ticket,
    pub keeps_results: bool,
    pub tracer: Option<Tracer>,
    /// Some device has begun to compute.
    has_started: AtomicBool,
    has_failed: AtomicBool,
    progress: Mutex<Progress>,
}

/// Nothing is called or dropped while this is locked.
struct Progress {
    /// Taken by whoever ends the attempt.
    request: Option<Request>,
    is_launched: bool,
    /// From the launch on, if it uses variables.
    pass: Option<Pass>,
    /// One for each of the plan's instances.
    seats: SmallVec<[Seat; 1]>,
    /// The first, and the cause of any others.
    failure: Option<Failure>,
}

/// One device's place in the run.
#[derive(Default)]
struct Seat {
    /// If it has had to queue.
    place: Option<Arc<QueuePlace>>,
    /// Held from admission until the part ends.
    permit: Option<Permit>,
    /// Tensors that came before the part asked for them, by channel.
    inbox: Vec<VecDeque<Tensor>>,
    /// The part, while it waits for that channel. It holds no thread.
    parked: Option<(usize, Box<Part>)>,
    results: Vec<Argument>,
}

impl Run {
    pub fn begin(plan: Arc<Plan>, request: Request) {
        let seats = plan.instances.iter().map(|_| Seat::default()).collect();
        let run = Self {
            plan,
            ticket: request.ticket(),
            keeps_results: request.keeps_results,
            tracer: request.trace.clone().map(Tracer::new),
            has_started: AtomicBool::new(false),
            has_failed: AtomicBool::new(false),
            progress: Mutex::new(Progress {
                request: Some(request),
                is_launched: false,
                pass: None,
                seats,
                failure: None,
            }),
        };
        Arc::new(run).seek_admission(0);
    }

    fn site(&self, seat: usize) -> &Site {
        self.plan.instances[seat].site()
    }

    /// Fails if the run should go no further.
    pub fn check(&self) -> Result<()> {
        ensure!(!self.has_failed.load(SeqCst), Cancelled, "another part of the run has failed");
        self.ticket.check()
    }

    /// Comes before any device computes.
    pub fn start(&self) -> Result<()> {
        self.check()?;
        if !self.has_started.load(SeqCst) {
            self.plan.writes.iter().for_each(|stay| stay.set_written(true));
            self.has_started.store(true, SeqCst);
            // Either this sees a crash, or the crash sees that the run has started.
            ensure!(!self.has_failed.load(SeqCst), Cancelled, "a device of the run has failed");
        }
        Ok(())
    }

    /// The run will not be over in a moment.
    pub fn expect_delay(&self, seat: usize) {
        self.ticket.set_imminent(false);
        if let Some(request) = &mut self.progress.lock().request {
            request.set_alarm(self.site(seat).timers());
        }
    }
}
