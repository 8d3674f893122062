//! The variables of one model or library: where each lives, how it moves, and whether it is lost.

mod constraints;
pub mod journal;
mod loss;
mod placed;
mod placing;
mod standby;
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
use crate::actors::simulator::ModelLabel;
use crate::device::Device;
use crate::error::{Error, Result, bail, choices, ensure};
use crate::graph::{Graph, Node};
use crate::optimize::is_generator;
use crate::place::Policy;
use crate::tensor::{Memory, Tensor};
use constraints::VariableConstraints;
use journal::Journal;
use placed::PlacedVariable;

pub use loss::Losses;
pub use placing::VariableLocations;
pub use standby::Standby;
pub use values::{VariableValues, is_same_value};

/// Owns the variables of one model or library. Its methods may block, so they must not run on an
/// actor's thread.
pub struct VariableStore {
    /// Keeps these variables apart from others of the same names on a device.
    pub id: Uuid,
    pub runtime: Arc<RuntimeContext>,
    /// The model whose checkpoint has the initial values.
    pub source: Option<Arc<ModelSource>>,
    pub label: ModelLabel,
    pub barrier: Arc<Barrier>,
    /// This is `None` if recovery is off.
    pub journal: Option<Journal>,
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
    /// The device has crashed, but the value is in the host's memory, where runs may still be writing it.
    Stranded(PlacedVariable),
    /// The value has to come from the journal, because of this.
    Stale(Error),
    Lost(Error),
}

impl VariableState {
    fn placement(&self) -> Option<&PlacedVariable> {
        if let Self::OnDevice(placed) | Self::Stranded(placed) = self { Some(placed) } else { None }
    }
}

impl VariableTable {
    fn placed(&self, name: &str) -> Option<&PlacedVariable> {
        if let Some(VariableState::OnDevice(placed)) = self.states.get(name) {
            Some(placed)
        } else {
            None
        }
    }
}

impl VariableStore {
    pub fn new(
        runtime: Arc<RuntimeContext>,
        source: Option<Arc<ModelSource>>,
        label: ModelLabel,
        recovers: bool,
    ) -> Arc<Self> {
        let ((barrier, table), id) = (Default::default(), Uuid::new_v4());
        let journal = recovers.then(|| Journal::new(runtime.journal_limit));
        Arc::new(Self { id, runtime, source, label, barrier, journal, table })
    }

    pub fn without_recovery(
        runtime: Arc<RuntimeContext>,
        source: Option<Arc<ModelSource>>,
        label: ModelLabel,
    ) -> Arc<Self> {
        Self::new(runtime, source, label, false)
    }

    pub fn of_library(runtime: Arc<RuntimeContext>, recovers: bool) -> Arc<Self> {
        Self::new(runtime, None, ModelLabel { name: "library".into(), version: None }, recovers)
    }

    /// Runs one of the store's methods on a thread that may block.
    pub async fn blocking<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let store = self.clone();
        self.runtime.system.blocking(move || work(&store)).await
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

    /// Adds the variables of a function's random ops. Those that exist already go on as they are.
    pub fn define_generators(&self, generators: Vec<(String, Tensor)>) {
        let mut table = self.table.lock();
        for (name, state) in generators {
            table.initial.entry(name).or_insert(state);
        }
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

    fn known<'a>(&'a self, table: &'a VariableTable) -> BTreeSet<&'a String> {
        let saved = self.source.iter().flat_map(|source| source.saved_names());
        let names = saved.chain(table.initial.keys()).chain(table.constraints.names());
        names.filter(|name| !is_generator(name)).collect()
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

    /// For each of these variables, the one of another store that has its name, or else its key in a
    /// checkpoint. A table's name differs from one export to the next.
    pub fn counterparts(
        &self,
        names: BTreeSet<String>,
        other: &Self,
    ) -> Result<BTreeMap<String, String>> {
        let key =
            |store: &Self, name: &str| Some(store.source.as_ref()?.saved(name)?.key()?.to_vec());
        let (others, mut found) = (other.names(), BTreeMap::new());
        for name in names {
            self.ensure_known(&self.table.lock(), &name)?;
            let has_its_key =
                |it: &&String| key(self, &name).is_some_and(|own| Some(own) == key(other, it));
            let same =
                others.iter().find(|it| **it == name).or_else(|| others.iter().find(has_its_key));
            let Some(same) = same else {
                bail!(
                    NotFound,
                    "it has no variable {name:?}; its variables are {}",
                    choices(&others)
                )
            };
            found.insert(name, same.clone());
        }
        Ok(found)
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
