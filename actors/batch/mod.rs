//! Batching: an actor gathers the calls of one function, and runs them as one.
//!
//! It stands in front of the function's router and is one itself, so each call is an ordinary
//! request, with its own deadline and its one answer.

mod actor;
mod class;
mod joined;
mod options;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use actix::Addr;
use parking_lot::Mutex;

use super::admission::{Bell, Bells, Patience};
use super::fleet::Fleet;
use super::forecast::Forecast;
use super::request::{Request, Router};
use crate::device::Argument;
use crate::error::{Result, error};
use crate::rows::Layout;
use crate::tensor::Tensor;
use actor::{BatchActor, Join};
use class::Class;

pub use options::Batching;

/// Shows that calls with such arguments can be joined. Each comes with whether it has rows. It may
/// block.
pub type Prover = dyn Fn(&[(Tensor, bool)]) -> Result<Layout> + Send + Sync;

/// How it is known that calls can be joined.
pub enum Evidence {
    Assumed(Arc<Layout>),
    Proof(Arc<Prover>),
}

/// Where batches go.
pub trait Destination: Router {
    /// Whether some replica has nothing to do. If none, the bell rings when that may have changed.
    fn is_idle(&self, bell: &Bell) -> bool;

    fn replicas(&self) -> usize;
}

/// What a batcher is told of its function.
pub struct Subject {
    pub name: String,
    pub destination: Arc<dyn Destination>,
    /// For each input, whether its first axis may have any size.
    pub open_inputs: Vec<bool>,
    pub evidence: Evidence,
    /// Arguments that have been proved already.
    pub proved: Option<(Vec<Tensor>, Layout)>,
}

/// What the actor shares with its callers and its batches.
struct Desk {
    name: String,
    destination: Arc<dyn Destination>,
    fleet: Fleet,
    options: Batching,
    forecast: Arc<Forecast>,
    /// The calls that are waiting for a batch to leave, and their rows.
    calls: AtomicUsize,
    rows: AtomicUsize,
    /// Those of them that the actor has yet to hear of.
    in_mail: AtomicUsize,
    bells: Mutex<Bells>,
}

/// A call's part of those counts.
struct Waiting {
    desk: Arc<Desk>,
    rows: usize,
}

impl Drop for Waiting {
    fn drop(&mut self) {
        let Desk { calls, rows, options, bells, .. } = &*self.desk;
        calls.fetch_sub(1, SeqCst);
        let before = rows.fetch_sub(self.rows, SeqCst);
        if before >= options.max_rows && before - self.rows < options.max_rows {
            let bells = std::mem::take(&mut *bells.lock());
            bells.ring();
        }
    }
}

pub struct Batcher {
    desk: Arc<Desk>,
    open_inputs: Vec<bool>,
    actor: Addr<BatchActor>,
}

impl Batcher {
    /// The actor stops when this has been dropped and its calls have ended.
    pub fn start(fleet: &Fleet, options: Batching, subject: Subject) -> Arc<Self> {
        let Subject { name, destination, open_inputs, evidence, proved } = subject;
        let (forecast, calls, rows, in_mail, bells) = Default::default();
        let desk = Desk {
            name,
            destination,
            fleet: fleet.clone(),
            options,
            forecast,
            calls,
            rows,
            in_mail,
            bells,
        };
        let desk = Arc::new(desk);
        let proved = proved.and_then(|(tensors, layout)| {
            let arguments = Vec::from_iter(tensors.into_iter().map(Argument::Tensor));
            Some((Class::of(&arguments, &open_inputs)?.0, layout))
        });
        let actor = fleet.spawner.start(BatchActor::new(desk.clone(), evidence, proved), |error| {
            tracing::error!(%error, "a batcher failed");
        });
        Arc::new(Self { desk, open_inputs, actor })
    }

    /// Whether a whole batch is waiting already.
    fn is_full(&self) -> bool {
        self.desk.rows.load(SeqCst) >= self.desk.options.max_rows
    }
}

impl Router for Batcher {
    fn route(self: Arc<Self>, mut request: Request) {
        let desk = &self.desk;
        // From here on, a retry is of this call alone.
        request.router = desk.destination.clone();
        let class = Class::of(&request.arguments, &self.open_inputs);
        let Some((class, rows)) = class.filter(|(_, rows)| {
            *rows <= desk.options.max_rows && !request.keeps_results && request.trace.is_none()
        }) else {
            return request.reroute();
        };
        if request.patience == Patience::None && self.is_full() {
            return request.fail(error!(
                ResourceExhausted,
                "a full batch is waiting already, and this call may not wait"
            ));
        }
        // Those in the next batch are not queueing.
        let limit = desk.fleet.capacity.queued;
        if self.is_full() && desk.calls.load(SeqCst) >= limit {
            return request.fail(error!(
                ResourceExhausted,
                "{limit} calls are waiting already; retry later, or raise max_queued"
            ));
        }
        desk.calls.fetch_add(1, SeqCst);
        desk.rows.fetch_add(rows, SeqCst);
        desk.in_mail.fetch_add(1, SeqCst);
        let waiting = Waiting { desk: desk.clone(), rows };
        self.actor.do_send(Join { request, class, waiting, _batcher: self.clone() });
    }

    fn forecast(&self) -> &Arc<Forecast> {
        &self.desk.forecast
    }

    fn has_room(&self, bell: &Bell) -> bool {
        if self.is_full() {
            self.desk.bells.lock().add(bell);
        }
        !self.is_full()
    }

    fn avoids_a_plan(&self) -> bool {
        self.desk.destination.avoids_a_plan()
    }
}
