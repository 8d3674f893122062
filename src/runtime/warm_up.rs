//! Makes a new version of a function ready to take the calls of the old one.

use std::time::Duration;

use super::function::Function;
use super::model::Model;
use crate::actors::BatchTarget;
use crate::error::Result;

/// How long a call on made-up inputs may take.
pub const WARM_UP_LIMIT: Duration = Duration::from_secs(2);

impl Function {
    /// The same function without batching, whose calls the metrics leave out.
    pub(crate) fn unmetered(&self) -> Self {
        self.with_route(|route| Self::new(route.interface.clone(), route.replica_set.clone()))
    }

    /// Whether the function cannot be called until a worker that is being dialled has come.
    pub(crate) fn awaits_worker(&self) -> bool {
        self.with_route(|route| route.replica_set.prepared().awaits_worker()) && !self.is_ready()
    }

    /// Compiles the function for as many devices as `old` is on.
    pub(crate) async fn replicate_like(&self, old: &Self) {
        let replicas = old.with_route(|route| route.replica_set.replicas());
        self.with_route(|route| route.replica_set.clone()).grow_to(replicas).await;
    }

    /// Calls a function of `model` once, unless it writes state. The call must succeed if the model
    /// has sample inputs.
    pub(crate) async fn warm_up(&self, model: &Model) -> Result<()> {
        if !self.is_pure() || self.awaits_worker() {
            return Ok(());
        }
        let interface = &self.0.interface;
        let samples = interface.own_examples(&model.context().examples);
        if !samples.is_empty() && interface.bind_some(&samples)?.iter().all(Option::is_some) {
            self.unmetered().call(samples).await?;
        } else if let Ok(inputs) = interface.make_up(1) {
            // Made-up inputs may be invalid, so an error is ignored.
            let _ = self.unmetered().call_positional(inputs).timeout(WARM_UP_LIMIT).await;
        }
        Ok(())
    }
}
