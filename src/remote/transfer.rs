//! Tensors that go from one worker straight to another, or else through us.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::backend::Step;
use super::courier::{Couriers, End, Trip};
use super::thread::disconnected;
use super::value::{Claim, Value};
use super::{Session, wire};
use crate::device::Pending;
use crate::error::{Code, Result};
use crate::proto::eager::*;

/// How many copies can be leaving a worker at once.
const MAX_COPIES: usize = 64;
/// After a copy has failed, which can take seconds, those to the same worker go through us for this long.
const DETOUR: Duration = Duration::from_secs(60);

/// A worker's ways to the others.
pub struct Routes {
    /// The devices that it has been told of.
    known: tokio::sync::Mutex<Vec<DeviceAttributes>>,
    copies: Arc<Semaphore>,
    pub couriers: Couriers,
    /// When a copy last failed, by the receiver's incarnation.
    failures: Mutex<HashMap<u64, Instant>>,
}

impl Routes {
    pub fn new(known: Vec<DeviceAttributes>) -> Self {
        let copies = Semaphore::new(MAX_COPIES).into();
        Self {
            known: known.into(),
            copies,
            couriers: Couriers::default(),
            failures: Mutex::default(),
        }
    }

    fn reaches(&self, other: &Session) -> bool {
        let mut failures = self.failures.lock();
        failures.retain(|_, failure| failure.elapsed() < DETOUR);
        !failures.contains_key(&other.host_cpu.incarnation)
    }
}

impl Value {
    /// A copy on another worker, which fetches it from this one if it can.
    pub async fn copy_to(self: Arc<Self>, to: &Arc<Session>) -> Result<Self> {
        wire::ensure_can_cross(self.dtype)?;
        let from = &self.session;
        if from.routes.reaches(to) {
            let error = match self.clone().start_copy(to.clone()).await {
                Ok(copy) => return Ok(copy),
                Err(error) => error,
            };
            to.check().and(from.check())?;
            tracing::warn!(%error, from = %from.task, to = %to.task, "tensors have to pass through the client");
        }
        Self::put(to.clone(), to.host_cpu.name.as_str().into(), self.read_tensor().await?).await
    }

    /// Once it has its turn it is never abandoned, or we would not know who has the tensor.
    fn start_copy(self: Arc<Self>, to: Arc<Session>) -> Pending<Self> {
        let (from, tasks) = (self.session.clone(), self.session.tasks.clone());
        self.session.tasks.clone().run(async move {
            let turn = from.routes.copies.clone().acquire_owned().await;
            let copy = async move {
                let _turn = turn;
                let outcome = from.ended.run_until_cancelled(self.send_to(&to)).await;
                outcome.unwrap_or_else(|| Err(disconnected())).inspect_err(|error| {
                    // A receiver that is short of memory is no fault of the route's.
                    if error.code() != Code::ResourceExhausted {
                        from.routes.failures.lock().insert(to.host_cpu.incarnation, Instant::now());
                    }
                })
            };
            tasks.run_to_end(copy).await
        })
    }

    async fn send_to(&self, to: &Arc<Session>) -> Result<Self> {
        let from = &self.session;
        from.introduce(to).await?;
        to.introduce(from).await?;
        let (claim, step) = (Claim::new(to, 1), from.roster.new_step());
        let (trip, _steps) =
            (Trip { from, to, dtype: self.dtype, step }, [Step(from, step), Step(to, step)]);
        let delivery = async {
            trip.run(End::Sender, from.roster.new_id(), vec![self.input()]).await?;
            trip.run(End::Receiver, claim.op, Vec::new()).await
        };
        if let Err(error) = delivery.await {
            // That frees the tensor, if it still waits for its receiver.
            from.tidy_if_there(vec![Item::CleanupFunction(CleanupFunctionOp { step_id: step })]);
            return Err(error);
        }
        Ok(claim.confirm_one(&to.host_cpu.name.as_str().into(), self.dtype, &self.shape))
    }
}

impl Session {
    /// Tells the worker of another, unless it knows. Few ever need to, and a stock worker drops its
    /// compiled kernels whenever it is told.
    fn introduce(self: &Arc<Self>, other: &Self) -> Pending<()> {
        let (session, other) = (self.clone(), other.host_cpu.clone());
        self.tasks.run(async move {
            let mut known = session.routes.known.lock().await;
            if !known.contains(&other) {
                // It may have taken an update whose reply never came, so it is asked for its view.
                let view = session.ended.run_until_cancelled(session.keep_alive()).await;
                let view = view.ok_or_else(disconnected)??;
                // Each view uses up an id, to keep later ids above it.
                session.roster.new_id();
                let (server, cluster) = session.roster.describe(&session.task);
                let request = UpdateContextRequest {
                    server_def: Some(server),
                    cluster_device_attributes: cluster.clone(),
                    context_id: session.roster.context,
                    context_view_id: view.wrapping_add(1),
                };
                let _: Empty = session.request(method::UPDATE_CONTEXT, request).await?;
                *known = cluster;
            }
            Ok(())
        })
    }
}
