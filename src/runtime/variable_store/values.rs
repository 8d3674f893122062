//! Reads and sets variables from outside a call, wherever they are.

use std::collections::{BTreeMap, BTreeSet};

use super::placed::{PlacedVariable, contents_for};
use super::{VariableState, VariableStore, VariableTable};
use crate::error::{Result, bail, ensure};
use crate::kernels::Table;
use crate::tensor::{Arena, Tensor};

/// Values by name. `None` is for a variable that has none.
pub type VariableValues = BTreeMap<String, Option<Tensor>>;

/// Whether two values of a variable are identical. Tables are compared by their entries.
pub fn is_same_value(left: &Tensor, right: &Tensor) -> bool {
    match left.opaque::<Table>().zip(right.opaque()) {
        Some((left, right)) => left.has_the_entries_of(right),
        None => left.is_identical(right),
    }
}

impl VariableStore {
    pub fn get(&self, name: &str) -> Result<Tensor> {
        let mut table = self.table.lock();
        self.ensure_known(&table, name)?;
        let Some(value) = self.value(&mut table, name)? else {
            bail!(FailedPrecondition, "variable {name:?} has no value")
        };
        ensure!(
            value.opaque::<Table>().is_none(),
            "{name:?} is a table, which only a function can read"
        );
        Ok(value)
    }

    /// The values of all the variables that have been given a device or been set. It reads no file.
    pub fn snapshot(&self) -> Result<VariableValues> {
        let (mut table, mut values) = (self.table.lock(), VariableValues::new());
        for name in Vec::from_iter(table.states.keys().cloned()) {
            values.extend(Self::placed_value(&mut table, &name)?.map(|value| (name, value)));
        }
        Ok(values)
    }

    /// Completes a snapshot: the values of all the variables that are not constants, and have one.
    pub fn with_initial_values(
        &self,
        mut snapshot: VariableValues,
    ) -> Result<Vec<(String, Tensor)>> {
        let mut values = Vec::new();
        for name in self.names().into_iter().filter(|name| !self.is_frozen(name)) {
            let value = snapshot.remove(&name).map_or_else(|| self.read_initial(&name), Ok)?;
            values.extend(value.map(|value| (name, value)));
        }
        Ok(values)
    }

    /// The initial values of the variables that are on a device, for a [reset](Self::reset).
    pub fn initial_values(&self) -> Result<VariableValues> {
        let names = Vec::from_iter(self.table.lock().states.keys().cloned());
        names.into_iter().map(|name| Ok((name.clone(), self.read_initial(&name)?))).collect()
    }

    /// Like `initial`, but without holding the table's lock while a file is read.
    fn read_initial(&self, name: &str) -> Result<Option<Tensor>> {
        let defined = self.table.lock().initial.get(name).cloned();
        defined.map_or_else(|| self.saved_value(name), |value| Ok(Some(value)))
    }

    /// Copies to the host's memory the present value of each of these variables that has one.
    pub fn copy_values(&self, names: &BTreeSet<String>) -> Result<BTreeMap<String, Tensor>> {
        let (mut table, mut copies) = (self.table.lock(), BTreeMap::new());
        let arena = &mut Arena::for_weights(self.budget().clone());
        for name in names {
            if let Some(value) = self.value(&mut table, name)? {
                copies.insert(name.clone(), Table::copy_value(&value, arena)?);
            }
        }
        Ok(copies)
    }

    fn value(&self, table: &mut VariableTable, name: &str) -> Result<Option<Tensor>> {
        Self::placed_value(table, name)?.map_or_else(|| self.initial(table, name), Ok)
    }

    /// The outer `None` means that the variable has its initial value.
    fn placed_value(table: &mut VariableTable, name: &str) -> Result<Option<Option<Tensor>>> {
        // The cell is read first: if the device is still there afterwards, no crash had emptied the
        // cell.
        let held = table.placed(name).map(PlacedVariable::read);
        if table.placed(name).is_some_and(|placed| !placed.is_intact()) {
            table.mark_lost();
        }
        let value = |state: &VariableState| match state {
            VariableState::OnDevice(_) => held.unwrap_or(Ok(None)),
            VariableState::OnHost(value) => Ok(value.clone()),
            VariableState::Lost(loss) => Err(loss.clone()),
        };
        table.states.get(name).map(value).transpose()
    }

    /// Sets all of the variables, or none.
    pub fn set(&self, values: Vec<(String, Tensor)>) -> Result<()> {
        let (mut table, mut copies) = (self.table.lock(), Vec::new());
        for (name, value) in &values {
            self.ensure_known(&table, name)?;
            ensure!(
                !self.is_frozen(name),
                FailedPrecondition,
                "no signature writes variable {name:?}, so it counts as a constant and cannot be set; \
                 load the model with `constant_variables(false)`"
            );
            let declared = self.saved_handle(name);
            table.constraints.check_value(name, declared, table.initial.get(name), value)?;
            let placed = table.placed(name).filter(|placed| placed.is_intact());
            let copy = |placed: &PlacedVariable| {
                contents_for(placed.device(), table.constraints.handle(name), Some(value.clone()))
            };
            copies.push(placed.map(copy).transpose()?.flatten());
        }
        for ((name, value), copy) in values.into_iter().zip(copies) {
            if let Some(placed) = table.placed(&name) {
                placed.lease.set_written(true);
                placed.cell.replace(copy);
                if placed.is_intact() {
                    continue;
                }
            }
            table.states.insert(name, VariableState::OnHost(Some(value)));
        }
        Ok(())
    }

    /// Resets all of the variables or none, where possible to values that were read
    /// [ahead](Self::initial_values). A variable that is on a device still counts as written, which
    /// is the safe side.
    pub fn reset(&self, mut initial: VariableValues) -> Result<()> {
        let (mut table, mut copies) = (self.table.lock(), Vec::new());
        for name in table.states.keys() {
            let Some(placed) = table.placed(name).filter(|placed| placed.is_intact()) else {
                continue;
            };
            let value = initial.remove(name).map_or_else(|| self.initial(&table, name), Ok)?;
            let copy = contents_for(placed.device(), table.constraints.handle(name), value)?;
            copies.push((placed.cell.clone(), copy));
        }
        copies.into_iter().for_each(|(cell, copy)| drop(cell.replace(copy)));
        table.states.retain(
            |_, state| matches!(state, VariableState::OnDevice(placed) if placed.is_intact()),
        );
        Ok(())
    }
}
