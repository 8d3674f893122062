//! Compiles a model's functions, and runs its init op.

use std::sync::Arc;

use super::analysis::{InitOp, ModelSource};
use super::context::RuntimeContext;
use super::function::Function;
use super::function_source::{FunctionOptions, GraphLoader};
use super::interface::Interface;
use super::planning::sample::Examples;
use super::replicas::{PreparedFunction, ReplicaSet};
use super::variable_store::VariableStore;
use crate::device::{DeviceManager, DeviceName};
use crate::error::Result;
use crate::graph::Graph;
use crate::optimize::{NumericCheck, Usage, add_checks};
use crate::place::Policy;

/// What all the functions of one model are compiled from.
#[derive(Clone)]
pub struct ModelContext {
    pub source: Arc<ModelSource>,
    pub variable_store: Arc<VariableStore>,
    pub policy: Policy,
    pub examples: Examples,
    pub numeric_check: Option<NumericCheck>,
}

/// Folds the weights into an imported graph, and makes it the function that the interface describes.
fn final_graph(
    source: &ModelSource,
    imported: Graph,
    interface: &Interface,
    check: Option<NumericCheck>,
) -> Result<Graph> {
    let (mut graph, ops) = (source.freeze(imported, source.optimizer)?, source.ops());
    if let Some(selection) = &interface.selection {
        selection.apply(ops, &mut graph)?;
    }
    if let Some(check) = check {
        let inputs = Vec::from_iter(interface.info.inputs.iter().map(|it| (it.name(), it.dtype())));
        add_checks(ops, &mut graph, &inputs, check);
    }
    Ok(graph)
}

impl ModelContext {
    pub fn runtime(&self) -> &Arc<RuntimeContext> {
        &self.variable_store.runtime
    }

    /// Folds the weights into an imported graph, then places and compiles its first replica.
    pub async fn compile(
        &self,
        interface: Arc<Interface>,
        imported: Graph,
    ) -> Result<Arc<ReplicaSet>> {
        let reload = {
            let (source, interface, check) =
                (self.source.clone(), interface.clone(), self.numeric_check);
            move || final_graph(&source, source.import_again(&interface)?, &interface, check)
        };
        let compiled = self.compile_with(imported, Box::new(reload), Some(interface.clone()));
        compiled.await.map_err(|error| interface.locate(error))
    }

    /// A graph without an `interface` is placed by the rules, never by the cost model.
    async fn compile_with(
        &self,
        imported: Graph,
        reload: GraphLoader,
        interface: Option<Arc<Interface>>,
    ) -> Result<Arc<ReplicaSet>> {
        let Self { source, variable_store, policy, examples, numeric_check } = self.clone();
        let prepare = move || {
            let mut graph = match &interface {
                Some(interface) => final_graph(&source, imported, interface, numeric_check),
                None => source.freeze(imported, source.optimizer),
            }?;
            let name = interface.as_ref().map_or("init", |it| it.info.name()).to_owned();
            let identity = interface.as_ref().map_or(0, |it| it.identity());
            let options = FunctionOptions { name, reload, policy, fuses: source.optimizer.fuses };
            let mut prepared = PreparedFunction::new(variable_store, &mut graph, options, identity);
            if let Some(interface) = interface {
                prepared.plan_for(&graph, &interface, &interface.own_examples(&examples))?;
            }
            Ok((prepared, graph))
        };
        let (prepared, graph) = self.runtime().system.blocking(prepare).await?;
        ReplicaSet::compile(prepared, Some(graph)).await
    }

    /// The values that the init op writes become the variables' initial values, so it never runs again.
    pub async fn run_init_op(&self, InitOp { graph, assets, constants }: InitOp) -> Result<()> {
        let written = Usage::of(&graph).written;
        let reload = {
            let (source, graph) = (self.source.clone(), graph.clone());
            move || source.freeze(graph.clone(), source.optimizer)
        };
        let scratch = self.with_scratch_variables();
        let replica_set = scratch.compile_with(graph, Box::new(reload), None).await?;
        let interface = Interface::positional("init", assets.len(), 0);
        Function::new(Arc::new(interface), replica_set).call_positional(assets).await?;

        let Self { source, variable_store, .. } = self.clone();
        let keep_values = move || {
            let values = scratch.variable_store.copy_values(&written)?.into_iter();
            let (constants, others) = values.partition(|(name, _)| constants.contains(name));
            source.keep_as_constants(constants);
            variable_store.set_initial(others);
            Ok(())
        };
        self.runtime().system.blocking(keep_values).await
    }

    /// The same model with separate variables. They stay in this process, where the assets are.
    fn with_scratch_variables(&self) -> Self {
        let (runtime, mut policy) = (self.runtime(), self.policy.clone());
        if runtime.system.snapshot().list().iter().any(|device| device.store().is_some())
            || runtime.awaits_worker(&policy.pattern)
        {
            let pattern = DeviceName::localhost();
            policy = Policy { pattern, is_single_device: true, ..Policy::default() };
        }
        let (source, label) = (Some(self.source.clone()), self.variable_store.label.clone());
        let variable_store = VariableStore::without_recovery(runtime.clone(), source, label);
        runtime.cpu.share_user_resources(self.variable_store.id, variable_store.id);
        Self { variable_store, policy, ..self.clone() }
    }
}
