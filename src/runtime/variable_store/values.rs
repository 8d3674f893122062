//! Reads and sets variables from outside a call, wherever they are.

use std::collections::{BTreeMap, BTreeSet};

use futures::executor::block_on;
use futures::future::join_all;

use super::journal::{Copied, SavedValue};
use super::placed::{PlacedVariable, bytes_of, contents_for};
use super::{VariableState, VariableStore, VariableTable};
use crate::error::{Error, Result, bail, ensure};
use crate::kernels::Table;
use crate::optimize::is_generator;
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
        for name in Vec::from_iter(table.states.keys().filter(|it| !is_generator(it)).cloned()) {
            values.extend(self.placed_value(&mut table, &name)?.map(|value| (name, value)));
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
    pub fn read_initial(&self, name: &str) -> Result<Option<Tensor>> {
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
        self.placed_value(table, name)?.map_or_else(|| self.initial(table, name), Ok)
    }

    /// The outer `None` means that the variable has its initial value.
    fn placed_value(
        &self,
        table: &mut VariableTable,
        name: &str,
    ) -> Result<Option<Option<Tensor>>> {
        // The cell is read first: if the device is still there afterwards, no crash had emptied the
        // cell.
        let held = table.placed(name).map(PlacedVariable::read);
        if table.placed(name).is_some_and(|placed| !placed.is_intact()) {
            self.mark_lost(table);
        }
        let value = |state: &VariableState| match state {
            VariableState::OnDevice(_) => held.unwrap_or(Ok(None)),
            VariableState::OnHost(value) => Ok(value.clone()),
            VariableState::Stranded(_) | VariableState::Stale(_) => Err(Error::recovery_needed()),
            VariableState::Lost(loss) => Err(loss.clone()),
        };
        table.states.get(name).map(value).transpose()
    }

    /// A value in memory of its own, which counts against the budget.
    pub(super) fn copy_for_journal(&self, value: Option<Tensor>) -> Result<Copied> {
        let bytes = value.as_ref().map_or(0, bytes_of);
        let own = |mut value: Tensor| match value.opaque::<Table>().is_none() && value.is_unique() {
            true => value.charge_to(self.budget()).map(|()| value),
            false => Table::copy_value(&value, &mut Arena::for_weights(self.budget().clone())),
        };
        Ok(Copied { value: SavedValue::Value(value.map(own).transpose().map_err(no_room)?), bytes })
    }

    /// Copies these variables off their devices, all at once. It leaves out those that are lost. The
    /// caller must keep them from being written.
    pub fn copy_off_devices(&self, names: &BTreeSet<String>) -> Result<BTreeMap<String, Copied>> {
        let mut table = self.table.lock();
        let placed = names.iter().filter_map(|name| Some((name, table.placed(name)?)));
        let (written, placed): (Vec<_>, Vec<_>) =
            placed.filter(|(_, it)| it.lease.is_written() && it.is_intact()).unzip();
        let room =
            self.budget().reserve(placed.iter().map(|it| it.bytes).sum()).map_err(no_room)?;
        let fetched = block_on(join_all(placed.into_iter().map(PlacedVariable::fetch)));
        let (mut fetched, mut copies) =
            (BTreeMap::from_iter(written.into_iter().zip(fetched)), BTreeMap::new());
        drop(room);
        // A device that is still there now had not emptied any cell.
        self.mark_lost(&mut table);
        for name in names {
            let initial = |bytes| Ok(Copied { value: SavedValue::Initial, bytes });
            let copied = match (table.states.get(name), fetched.remove(name)) {
                (Some(VariableState::OnDevice(_)), Some(value)) => self.copy_for_journal(value?),
                (Some(VariableState::OnDevice(placed)), None) => initial(placed.bytes),
                (Some(VariableState::OnHost(value)), _) => self.copy_for_journal(value.clone()),
                (Some(VariableState::Lost(_)), _) => continue,
                (Some(_), _) => return Err(Error::recovery_needed()),
                (None, _) => initial(0),
            };
            copies.insert(
                name.clone(),
                copied.map_err(|it| it.within(format_args!("variable {name:?}")))?,
            );
        }
        Ok(copies)
    }

    /// Refuses a value that the variable cannot be given.
    fn check_value(&self, name: &str, value: &Tensor) -> Result<()> {
        let table = self.table.lock();
        self.ensure_known(&table, name)?;
        ensure!(
            !self.is_frozen(name),
            FailedPrecondition,
            "no signature writes variable {name:?}, so it counts as a constant and cannot be set; \
             load the model with `constant_variables(false)`"
        );
        table.constraints.check_value(name, self.saved_handle(name), table.initial.get(name), value)
    }

    /// Sets all of the variables, or none. If there is a journal, the caller must hold their lock.
    pub fn set(&self, values: Vec<(String, Tensor)>) -> Result<()> {
        values.iter().try_for_each(|(name, value)| self.check_value(name, value))?;
        self.assign(values.into_iter().map(|(name, value)| (name, Some(value))).collect())
    }

    /// Like [`set`](Self::set), for values that are known to fit.
    pub fn assign(&self, values: VariableValues) -> Result<()> {
        self.write(&mut self.table.lock(), values, false)
    }

    /// Resets all of the variables or none, where possible to values that were read
    /// [ahead](Self::initial_values). The random generators go on as they are.
    pub fn reset(&self, mut initial: VariableValues) -> Result<()> {
        let (mut table, mut values) = (self.table.lock(), VariableValues::new());
        for name in table.states.keys().filter(|name| !is_generator(name)) {
            let value = match table.states[name].placement() {
                Some(_) => initial.remove(name).map_or_else(|| self.initial(&table, name), Ok)?,
                None => None,
            };
            values.insert(name.clone(), value);
        }
        self.write(&mut table, values, true)
    }

    fn write(
        &self,
        table: &mut VariableTable,
        values: VariableValues,
        are_initial: bool,
    ) -> Result<()> {
        // Runs may still be using a stranded variable's cell, so that is written and not given up.
        let holds_value = |placed: &PlacedVariable| placed.is_intact() || self.is_stranded(placed);
        let (mut contents, mut copies) = (Vec::new(), BTreeMap::new());
        for (name, value) in &values {
            let placed = table
                .states
                .get(name)
                .and_then(VariableState::placement)
                .filter(|it| holds_value(it));
            let upload = |placed: &PlacedVariable| {
                contents_for(placed.device(), table.constraints.handle(name), value.clone())
            };
            let uploaded = placed.map(upload).transpose();
            // A device that is lost meanwhile needs no value.
            let is_lost = || placed.is_some_and(|placed| !placed.is_intact());
            contents.push(uploaded.or_else(|error| is_lost().then_some(None).ok_or(error))?);
            let leaves_host = placed.is_some_and(|placed| !placed.device().is_in_process());
            if self.journal.as_ref().is_some_and(|it| leaves_host || it.log().tracks(name)) {
                let bytes = value.as_ref().map_or(0, bytes_of);
                let initial =
                    are_initial.then_some(Ok(Copied { value: SavedValue::Initial, bytes }));
                copies.insert(
                    name.clone(),
                    initial.unwrap_or_else(|| self.copy_for_journal(value.clone()))?,
                );
            }
        }
        if let Some(journal) = &self.journal {
            let mut log = journal.log();
            // A call that cannot be replayed, and is still in flight, may write after this.
            values
                .keys()
                .filter(|name| journal.locks.holders(name) <= 1)
                .for_each(|name| log.close_gap(name));
            log.set(copies);
        }
        self.barrier.note_write();
        for ((name, value), contents) in values.into_iter().zip(contents) {
            if let Some((
                VariableState::OnDevice(placed) | VariableState::Stranded(placed),
                contents,
            )) = table.states.get_mut(&name).zip(contents)
            {
                placed.lease.set_written(true);
                placed.bytes = value.as_ref().map_or(0, bytes_of);
                placed.cell.replace(contents);
                if holds_value(placed) {
                    continue;
                }
            }
            match are_initial {
                true => table.states.remove(&name),
                false => table.states.insert(name, VariableState::OnHost(value)),
            };
        }
        self.barrier.note_write();
        Ok(())
    }
}

fn no_room(error: Error) -> Error {
    let advice = "to run without that protection, turn recovery off for the model";
    let cause = error.message();
    Error::new(
        error.code(),
        format!("no room for the copy that outlives a crash: {cause}; {advice}"),
    )
}
