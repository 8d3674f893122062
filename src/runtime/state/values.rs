//! Reads and sets variables from outside a call, wherever they are.

use std::collections::{BTreeMap, BTreeSet};

use super::home::{Home, contents_for};
use super::{Ledger, Place, State};
use crate::error::{Result, bail, ensure};
use crate::kernels::Table;
use crate::tensor::{Arena, Tensor};

/// Values by name. `None` is for a variable that has none.
pub type Snapshot = BTreeMap<String, Option<Tensor>>;

impl State {
    pub fn get(&self, name: &str) -> Result<Tensor> {
        let mut ledger = self.ledger.lock();
        self.ensure_known(&ledger, name)?;
        let Some(value) = self.value(&mut ledger, name)? else {
            bail!(FailedPrecondition, "variable {name:?} has no value")
        };
        ensure!(
            value.opaque::<Table>().is_none(),
            "{name:?} is a table, which only a function can read"
        );
        Ok(value)
    }

    /// The values of all the variables that have been given a device or been set. It reads no file.
    pub fn snapshot(&self) -> Result<Snapshot> {
        let (mut ledger, mut values) = (self.ledger.lock(), Snapshot::new());
        for name in Vec::from_iter(ledger.places.keys().cloned()) {
            values.extend(Self::placed_value(&mut ledger, &name)?.map(|value| (name, value)));
        }
        Ok(values)
    }

    /// Completes a snapshot: the values of all the variables that are not constants, and have one.
    pub fn with_initial_values(&self, mut snapshot: Snapshot) -> Result<Vec<(String, Tensor)>> {
        let mut values = Vec::new();
        for name in self.names().into_iter().filter(|name| !self.is_frozen(name)) {
            let value = snapshot.remove(&name).map_or_else(|| self.read_initial(&name), Ok)?;
            values.extend(value.map(|value| (name, value)));
        }
        Ok(values)
    }

    /// The initial values of the variables that are on a device, for a [reset](Self::reset).
    pub fn initial_values(&self) -> Result<Snapshot> {
        let names = Vec::from_iter(self.ledger.lock().places.keys().cloned());
        names.into_iter().map(|name| Ok((name.clone(), self.read_initial(&name)?))).collect()
    }

    /// Like `initial`, but without holding the ledger while a file is read.
    fn read_initial(&self, name: &str) -> Result<Option<Tensor>> {
        let defined = self.ledger.lock().initial.get(name).cloned();
        defined.map_or_else(|| self.saved_value(name), |value| Ok(Some(value)))
    }

    /// The present values of those of these variables that have one, in the host's memory.
    pub fn copy_values(&self, names: &BTreeSet<String>) -> Result<BTreeMap<String, Tensor>> {
        let (mut ledger, mut copies) = (self.ledger.lock(), BTreeMap::new());
        let arena = &mut Arena::for_weights(self.budget().clone());
        for name in names {
            if let Some(value) = self.value(&mut ledger, name)? {
                copies.insert(name.clone(), Table::copy_value(&value, arena)?);
            }
        }
        Ok(copies)
    }

    fn value(&self, ledger: &mut Ledger, name: &str) -> Result<Option<Tensor>> {
        Self::placed_value(ledger, name)?.map_or_else(|| self.initial(ledger, name), Ok)
    }

    /// The outer `None` means that the variable has its initial value.
    fn placed_value(ledger: &mut Ledger, name: &str) -> Result<Option<Option<Tensor>>> {
        // Read first: if the device is still there afterwards, no crash had emptied the cell.
        let held = ledger.home(name).map(Home::read);
        if ledger.home(name).is_some_and(|home| !home.is_intact()) {
            ledger.notice_crashes();
        }
        let value = |place: &Place| match place {
            Place::Home(_) => held.unwrap_or(Ok(None)),
            Place::Waiting(value) => Ok(value.clone()),
            Place::Lost(loss) => Err(loss.clone()),
        };
        ledger.places.get(name).map(value).transpose()
    }

    /// Sets all of them or none.
    pub fn set(&self, values: Vec<(String, Tensor)>) -> Result<()> {
        let (mut ledger, mut copies) = (self.ledger.lock(), Vec::new());
        for (name, value) in &values {
            self.ensure_known(&ledger, name)?;
            ensure!(
                !self.is_frozen(name),
                FailedPrecondition,
                "no signature writes variable {name:?}, so it counts as a constant and cannot be set; \
                 load the model with `constant_variables(false)`"
            );
            let declared = self.saved_handle(name);
            ledger.needs.check_value(name, declared, ledger.initial.get(name), value)?;
            let home = ledger.home(name).filter(|home| home.is_intact());
            let copy = |home: &Home| {
                contents_for(home.device(), ledger.needs.handle(name), Some(value.clone()))
            };
            copies.push(home.map(copy).transpose()?.flatten());
        }
        for ((name, value), copy) in values.into_iter().zip(copies) {
            if let Some(home) = ledger.home(&name) {
                home.stay.set_written(true);
                *home.cell.value.lock() = copy;
                if home.is_intact() {
                    continue;
                }
            }
            ledger.places.insert(name, Place::Waiting(Some(value)));
        }
        Ok(())
    }

    /// Resets all of them or none, to values that were read [ahead](Self::initial_values) where it can.
    /// One that is on a device still counts as written, which is the safe side.
    pub fn reset(&self, mut initial: Snapshot) -> Result<()> {
        let (mut ledger, mut copies) = (self.ledger.lock(), Vec::new());
        for name in ledger.places.keys() {
            let Some(home) = ledger.home(name).filter(|home| home.is_intact()) else { continue };
            let value = initial.remove(name).map_or_else(|| self.initial(&ledger, name), Ok)?;
            let copy = contents_for(home.device(), ledger.needs.handle(name), value)?;
            copies.push((home.cell.clone(), copy));
        }
        copies.into_iter().for_each(|(cell, copy)| *cell.value.lock() = copy);
        ledger.places.retain(|_, place| matches!(place, Place::Home(home) if home.is_intact()));
        Ok(())
    }
}
