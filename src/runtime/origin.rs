//! What a loaded model's functions are compiled from.

use std::sync::Arc;

use super::analysis::{Init, Source};
use super::function::Function;
use super::info::TensorSpec;
use super::interface::Interface;
use super::planning::sample::Examples;
use super::replicas::automatic::Automatic;
use super::replicas::{Compiler, Recipe};
use super::routine::Routine;
use super::state::State;
use crate::device::DeviceName;
use crate::error::Result;
use crate::graph::Graph;
use crate::optimize::Usage;
use crate::place::Policy;

#[derive(Clone)]
pub struct Origin {
    /// Its label in the metrics.
    pub name: Arc<str>,
    pub source: Arc<Source>,
    pub state: Arc<State>,
    pub policy: Policy,
    pub examples: Examples,
}

impl Origin {
    pub async fn compile(&self, interface: Arc<Interface>, draft: Graph) -> Result<Arc<Routine>> {
        let (source, about) = (self.source.clone(), interface.clone());
        let recipe = move || source.freeze(&source.preparer, source.draft_again(&interface)?);
        let compiled = self.compile_with(draft, Box::new(recipe), Some(about.clone()));
        compiled.await.map_err(|error| about.locate(error))
    }

    /// Without an interface it is placed by the rules alone.
    async fn compile_with(
        &self,
        draft: Graph,
        recipe: Recipe,
        interface: Option<Arc<Interface>>,
    ) -> Result<Arc<Routine>> {
        let Self { source, state, policy, examples, .. } = self.clone();
        let prepare = move || {
            let (graph, fuses) =
                (source.freeze(&source.preparer, draft)?, source.preparer.optimizer.fuses);
            let automatic = interface.map_or(Ok(None), |it| {
                Automatic::of(&state, (&graph, fuses), &policy, &it, &it.own_examples(&examples))
            })?;
            Ok((Compiler::new(state, &graph, recipe, policy, fuses, automatic), graph))
        };
        let (compiler, graph) = self.state.devices.fleet.blocking(prepare).await?;
        Routine::new(compiler, graph).await
    }

    /// Runs the init op. What it writes are the initial values from then on, so it never runs again.
    pub async fn initialize(&self, init: Init) -> Result<()> {
        let Init { graph: draft, assets, constants } = init;
        let (source, again, written) =
            (self.source.clone(), draft.clone(), Usage::of(&draft).written);
        let recipe = Box::new(move || source.freeze(&source.preparer, again.clone()));

        let interface =
            Interface::of_function("init", TensorSpec::anything(assets.len()), Vec::new());
        let scratch = self.scratch();
        Function::new(Arc::new(interface), scratch.compile_with(draft, recipe, None).await?)
            .call_positional(assets)
            .await?;
        let Self { source, state, .. } = self.clone();
        let keep = move || {
            let values = scratch.state.copy_values(&written)?.into_iter();
            let (constants, others) = values.partition(|(name, _)| constants.contains(name));
            source.keep_as_constants(constants);
            state.set_initial(others);
            Ok(())
        };
        self.state.devices.fleet.blocking(keep).await
    }

    /// The same model with variables of its own, all in this process, where its assets are.
    fn scratch(&self) -> Self {
        let devices = &self.state.devices;
        let mut policy = self.policy.clone();
        if devices.list().iter().any(|device| device.store().is_some()) {
            policy = Policy {
                pattern: DeviceName::localhost(),
                is_single_device: true,
                ..Policy::default()
            };
        }
        let state = State::new(devices.clone(), Some(self.source.clone()));
        Self { state, policy, ..self.clone() }
    }
}
