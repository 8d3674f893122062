//! Has a device that compiles each shape meet a batcher's sizes before any call waits for them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::Replica;
use crate::actors::simulator::ModelLabel;
use crate::actors::{
    CallRequest, CapacityWaker, Executable, LatencyEstimator, Router, SystemHandle,
};
use crate::device::Argument;
use crate::error::{Result, error};
use crate::tensor::Tensor;

/// How long one size may take.
const LIMIT: Duration = Duration::from_secs(120);

/// Makes up inputs with so many rows.
pub type MakeUp = dyn Fn(usize) -> Result<Vec<Tensor>> + Send + Sync;

/// The numbers of rows that a function's batchers run.
#[derive(Default)]
pub struct BatchSizes(Mutex<BTreeMap<usize, Arc<MakeUp>>>);

impl BatchSizes {
    pub fn add(&self, sizes: impl Iterator<Item = usize>, inputs: &Arc<MakeUp>) {
        self.0.lock().extend(sizes.map(|rows| (rows, inputs.clone())));
    }

    /// Calls a replica with each size, for as long as the devices stay the same.
    pub(super) async fn compile(
        &self,
        system: &SystemHandle,
        (model, function): (&ModelLabel, &str),
        replica: &Replica,
    ) {
        if !replica.compiles_shapes() {
            return;
        }
        let (executable, sizes) = (replica.executable.clone(), self.0.lock().clone());
        let router =
            Arc::new(OneReplica { executable, model: model.clone(), times: Arc::default() });
        let epoch = system.epoch();
        for (rows, make_up) in sizes {
            let inputs = system.blocking(move || make_up(rows)).await;
            let (Ok(inputs), true) = (inputs, system.epoch() == epoch) else { return };
            let arguments = inputs.into_iter().map(Argument::Tensor).collect();
            // Made-up inputs may be invalid, which a program finds out only once it is compiled.
            let call = system.replay(function, arguments, false, router.clone());
            drop(system.host.timeout(LIMIT, call).await);
        }
    }
}

struct OneReplica {
    executable: Arc<Executable>,
    model: ModelLabel,
    /// The time of a compilation must not count as that of a call.
    times: Arc<LatencyEstimator>,
}

impl Router for OneReplica {
    fn route(self: Arc<Self>, request: CallRequest) {
        match self.executable.load() {
            Some(_) => self.executable.submit(request),
            None => request.fail(error!(Unavailable, "the replica has gone")),
        }
    }

    fn model(&self) -> &ModelLabel {
        &self.model
    }

    fn latency_estimator(&self) -> &Arc<LatencyEstimator> {
        &self.times
    }

    fn has_room(&self, waker: &CapacityWaker) -> bool {
        self.executable.has_room(waker)
    }

    fn avoids_a_replica(&self) -> bool {
        false
    }
}
