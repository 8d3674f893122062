//! Tensors that go from one worker straight to another, or else through us.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::backend::StepGuard;
use super::send_recv::{CopyEnd, CopyFunctions, TensorCopy};
use super::thread::disconnected;
use super::value::{PendingOutputs, RemoteValue};
use super::{Session, wire};
use crate::device::Pending;
use crate::error::{Code, Result};
use crate::proto::eager::*;

/// How many copies can be leaving a worker at once.
const MAX_COPIES: usize = 64;
/// After a copy has failed, which can take seconds, copies to the same worker go through us for
/// this long.
const RELAY_PERIOD: Duration = Duration::from_secs(60);

/// A worker's routes to the other workers.
pub struct Routes {
    /// The devices that the worker has been told of.
    known: tokio::sync::Mutex<Vec<DeviceAttributes>>,
    copies: Arc<Semaphore>,
    pub copy_functions: CopyFunctions,
    /// When a copy last failed, by the receiver's incarnation.
    failures: Mutex<HashMap<u64, Instant>>,
}

impl Routes {
    pub fn new(known: Vec<DeviceAttributes>) -> Self {
        let copies = Semaphore::new(MAX_COPIES).into();
        Self {
            known: known.into(),
            copies,
            copy_functions: CopyFunctions::default(),
            failures: Mutex::default(),
        }
    }

    fn reaches(&self, other: &Session) -> bool {
        let mut failures = self.failures.lock();
        failures.retain(|_, failure| failure.elapsed() < RELAY_PERIOD);
        !failures.contains_key(&other.host_cpu.incarnation)
    }
}

impl RemoteValue {
    /// Copies the value to another worker, which fetches it directly if it can.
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

    /// Once a copy has its permit it is never abandoned, or we would not know who has the tensor.
    fn start_copy(self: Arc<Self>, to: Arc<Session>) -> Pending<Self> {
        let (from, tasks) = (self.session.clone(), self.session.tasks.clone());
        self.session.tasks.clone().run(async move {
            let permit = from.routes.copies.clone().acquire_owned().await;
            let copy = async move {
                let _permit = permit;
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
        let (pending, step) = (PendingOutputs::new(to, 1), from.cluster.new_step());
        let (copy, _steps) = (
            TensorCopy { from, to, dtype: self.dtype, step },
            [StepGuard { session: from, id: step }, StepGuard { session: to, id: step }],
        );
        let delivery = async {
            copy.run(CopyEnd::Sender, from.cluster.new_id(), vec![self.input()]).await?;
            copy.run(CopyEnd::Receiver, pending.op, Vec::new()).await
        };
        if let Err(error) = delivery.await {
            // The cleanup frees the tensor, if the tensor still waits for its receiver.
            from.clean_up_if_present(vec![Item::CleanupFunction(CleanupFunctionOp {
                step_id: step,
            })]);
            return Err(error);
        }
        Ok(pending.confirm_one(&to.host_cpu.name.as_str().into(), self.dtype, &self.shape))
    }
}

impl Session {
    /// Tells the worker of another worker, unless it knows already. Updates are sent only on
    /// demand, since few workers need them and a stock worker drops its compiled kernels at each
    /// one.
    fn introduce(self: &Arc<Self>, other: &Self) -> Pending<()> {
        let (session, other) = (self.clone(), other.host_cpu.clone());
        self.tasks.run(async move {
            let mut known = session.routes.known.lock().await;
            if !known.contains(&other) {
                // The worker may have taken an update whose reply never came, so it is asked for
                // its view.
                let view = session.ended.run_until_cancelled(session.keep_alive()).await;
                let view = view.ok_or_else(disconnected)??;
                // Each view uses up an id, to keep later ids above it.
                session.cluster.new_id();
                let (server, devices) = session.cluster.describe(&session.task);
                let request = UpdateContextRequest {
                    server_def: Some(server),
                    cluster_device_attributes: devices.clone(),
                    context_id: session.cluster.context,
                    context_view_id: view.wrapping_add(1),
                };
                let _: Empty = session.request(method::UPDATE_CONTEXT, request).await?;
                *known = devices;
            }
            Ok(())
        })
    }
}
