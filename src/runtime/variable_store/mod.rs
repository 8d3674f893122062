//! The variables of one model or library: where each lives, how it moves, and whether it is lost.

mod constraints;
mod placed;
mod placing;
#[cfg(test)]
mod tests;
mod values;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use parking_lot::Mutex;
use uuid::Uuid;

use super::analysis::ModelSource;
use super::context::RuntimeContext;
use crate::actors::Barrier;
use crate::device::{Device, DeviceState};
use crate::error::{Error, Result, choices, ensure, error};
use crate::graph::{Graph, Node};
use crate::place::Policy;
use crate::tensor::{Memory, Tensor};
use constraints::VariableConstraints;
use placed::PlacedVariable;

pub use placing::VariableLocations;
pub use values::{VariableValues, is_same_value};

/// Owns the variables of one model or library. Its methods may block, so they must not run on an
/// actor's thread.
pub struct VariableStore {
    /// Keeps these variables apart from others of the same names on a device.
    pub id: Uuid,
    pub runtime: Arc<RuntimeContext>,
    /// The model whose checkpoint has the initial values.
    pub source: Option<Arc<ModelSource>>,
    pub barrier: Arc<Barrier>,
    table: Mutex<VariableTable>,
}

#[derive(Default)]
struct VariableTable {
    constraints: VariableConstraints,
    /// Initial values that are not the checkpoint's.
    initial: BTreeMap<String, Tensor>,
    /// A variable that is not here has its initial value, and no device yet.
    states: BTreeMap<String, VariableState>,
}

enum VariableState {
    OnDevice(PlacedVariable),
    /// The variable has been set, or its device had to go. It gets a device when a function next
    /// needs it.
    OnHost(Option<Tensor>),
    Lost(Error),
}

impl VariableTable {
    fn placed(&self, name: &str) -> Option<&PlacedVariable> {
        if let Some(VariableState::OnDevice(placed)) = self.states.get(name) {
            Some(placed)
        } else {
            None
        }
    }

    /// Updates the variables whose device has ended. Those that were never written start again from
    /// their initial values, and the rest are lost.
    fn mark_lost(&mut self) {
        self.states.retain(|name, state| {
            let VariableState::OnDevice(placed) = state else { return true };
            let Err(cause) = placed.device().check() else { return true };
            let is_written = placed.lease.is_written();
            *state = VariableState::Lost(match placed.device().state() {
                DeviceState::Crashed => error!(
                    DataLoss,
                    "variable {name:?} is gone, because {}; set or reset it",
                    cause.message()
                ),
                _ => cause,
            });
            is_written
        });
    }
}

impl VariableStore {
    pub fn new(runtime: Arc<RuntimeContext>, source: Option<Arc<ModelSource>>) -> Arc<Self> {
        let (barrier, table) = Default::default();
        Arc::new(Self { id: Uuid::new_v4(), runtime, source, barrier, table })
    }

    /// The budget that values count against while they are on no device.
    pub fn budget(&self) -> &Memory {
        &self.runtime.cpu.budget
    }

    pub fn is_frozen(&self, name: &str) -> bool {
        self.source.as_ref().is_some_and(|source| source.is_frozen(name))
    }

    /// Records what a graph does with variables, so that they are placed where the graph can use
    /// them. A graph from before the weights were read still names the variables that become
    /// constants.
    pub fn declare(&self, graph: &Graph, policy: &Policy, has_unfrozen_constants: bool) {
        self.table
            .lock()
            .constraints
            .add(graph, policy, &|name| !(has_unfrozen_constants && self.is_frozen(name)));
    }

    /// Gives variables their initial values, all or none.
    pub fn define(&self, variables: &[(String, Tensor)]) -> Result<()> {
        let mut table = self.table.lock();
        let mut initial = table.initial.clone();
        for (name, value) in variables {
            let is_in_use = table.states.contains_key(name) || self.saved_handle(name).is_some();
            let agrees = match initial.insert(name.clone(), value.clone()) {
                Some(known) => is_same_value(&known, value),
                None => !is_in_use,
            };
            ensure!(
                agrees,
                AlreadyExists,
                "variable {name:?} exists already, with another initial value"
            );
        }
        table.initial = initial;
        Ok(())
    }

    fn initial(&self, table: &VariableTable, name: &str) -> Result<Option<Tensor>> {
        table.initial.get(name).map_or_else(|| self.saved_value(name), |it| Ok(Some(it.clone())))
    }

    fn saved_value(&self, name: &str) -> Result<Option<Tensor>> {
        let source = self.source.as_ref().filter(|source| source.handle(name).is_some());
        source.map(|source| source.read(name)).transpose()
    }

    /// Replaces initial values, before any of the variables has a device.
    pub fn set_initial(&self, values: BTreeMap<String, Tensor>) {
        self.table.lock().initial.extend(values);
    }

    /// The `VarHandleOp` of a variable that the model's checkpoint has.
    fn saved_handle(&self, name: &str) -> Option<&Node> {
        self.source.as_ref()?.handle(name)
    }

    /// A `VarHandleOp` for a variable: the model's own if it has one.
    pub fn handle(&self, name: &str) -> Node {
        self.saved_handle(name).map_or_else(
            || Node::handle(name),
            |handle| Node { after: Vec::new(), ..handle.clone() },
        )
    }

    fn known<'a>(&'a self, table: &'a VariableTable) -> BTreeSet<&'a String> {
        let saved = self.source.iter().flat_map(|source| source.saved_names());
        saved.chain(table.initial.keys()).chain(table.constraints.names()).collect()
    }

    pub fn names(&self) -> Vec<String> {
        self.known(&self.table.lock()).into_iter().cloned().collect()
    }

    fn ensure_known(&self, table: &VariableTable, name: &str) -> Result<()> {
        let is_known = table.initial.contains_key(name)
            || table.constraints.has(name)
            || self.saved_handle(name).is_some();
        ensure!(
            is_known,
            NotFound,
            "there is no variable {name:?}; the variables are {}",
            choices(self.known(table))
        );
        Ok(())
    }

    pub fn device_of(&self, name: &str) -> Result<Option<Device>> {
        let table = self.table.lock();
        self.ensure_known(&table, name)?;
        Ok(table
            .placed(name)
            .filter(|placed| placed.is_intact())
            .map(PlacedVariable::device)
            .cloned())
    }
}

impl Drop for VariableStore {
    fn drop(&mut self) {
        self.runtime.cpu.forget_model(self.id);
    }
}
