//! What a loaded model's functions are compiled from.

use std::sync::Arc;

use super::analysis::{InitOp, ModelSource};
use super::function::Function;
use super::info::TensorSpec;
use super::interface::Interface;
use super::planning::sample::Examples;
use super::replica_set::ReplicaSet;
use super::replicas::automatic::Automatic;
use super::replicas::{Compiler, GraphLoader};
use super::variable_store::VariableStore;
use crate::device::DeviceName;
use crate::error::Result;
use crate::graph::Graph;
use crate::optimize::Usage;
use crate::place::Policy;

#[derive(Clone)]
pub struct ModelContext {
    /// Its label in the metrics.
    pub name: Arc<str>,
    pub source: Arc<ModelSource>,
    pub variable_store: Arc<VariableStore>,
    pub policy: Policy,
    pub examples: Examples,
}

impl ModelContext {
    pub async fn compile(
        &self,
        interface: Arc<Interface>,
        draft: Graph,
    ) -> Result<Arc<ReplicaSet>> {
        let (source, about) = (self.source.clone(), interface.clone());
        let reload = move || source.freeze(&source.preparer, source.import_again(&interface)?);
        let compiled = self.compile_with(draft, Box::new(reload), Some(about.clone()));
        compiled.await.map_err(|error| about.locate(error))
    }

    /// Without an interface it is placed by the rules alone.
    async fn compile_with(
        &self,
        draft: Graph,
        reload: GraphLoader,
        interface: Option<Arc<Interface>>,
    ) -> Result<Arc<ReplicaSet>> {
        let Self { source, variable_store, policy, examples, .. } = self.clone();
        let prepare = move || {
            let (graph, fuses) =
                (source.freeze(&source.preparer, draft)?, source.preparer.optimizer.fuses);
            let automatic = interface.map_or(Ok(None), |it| {
                Automatic::of(
                    &variable_store,
                    (&graph, fuses),
                    &policy,
                    &it,
                    &it.own_examples(&examples),
                )
            })?;
            Ok((Compiler::new(variable_store, &graph, reload, policy, fuses, automatic), graph))
        };
        let (compiler, graph) = self.variable_store.devices.system.blocking(prepare).await?;
        ReplicaSet::new(compiler, graph).await
    }

    /// Runs the init op. What it writes are the initial values from then on, so it never runs again.
    pub async fn initialize(&self, init: InitOp) -> Result<()> {
        let InitOp { graph: draft, assets, constants } = init;
        let (source, again, written) =
            (self.source.clone(), draft.clone(), Usage::of(&draft).written);
        let reload = Box::new(move || source.freeze(&source.preparer, again.clone()));

        let interface =
            Interface::of_function("init", TensorSpec::anything(assets.len()), Vec::new());
        let scratch = self.scratch();
        Function::new(Arc::new(interface), scratch.compile_with(draft, reload, None).await?)
            .call_positional(assets)
            .await?;
        let Self { source, variable_store, .. } = self.clone();
        let keep = move || {
            let values = scratch.variable_store.copy_values(&written)?.into_iter();
            let (constants, others) = values.partition(|(name, _)| constants.contains(name));
            source.keep_as_constants(constants);
            variable_store.set_initial(others);
            Ok(())
        };
        self.variable_store.devices.system.blocking(keep).await
    }

    /// The same model with variables of its own, all in this process, where its assets are.
    fn scratch(&self) -> Self {
        let devices = &self.variable_store.devices;
        let mut policy = self.policy.clone();
        if devices.list().iter().any(|device| device.store().is_some()) {
            policy = Policy {
                pattern: DeviceName::localhost(),
                is_single_device: true,
                ..Policy::default()
            };
        }
        let variable_store = VariableStore::new(devices.clone(), Some(self.source.clone()));
        Self { variable_store, policy, ..self.clone() }
    }
}
