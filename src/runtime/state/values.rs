//! Reads and sets variables from outside a call, wherever they are.

use std::collections::{BTreeMap, BTreeSet};

use super::home::{Home, contents_for};
use super::{Ledger, Place, State};
use crate::error::{Result, bail, ensure};
use crate::kernels::Table;
use crate::tensor::{Arena, Tensor};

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

    /// The values of all the variables that are not constants, and have one.
    pub fn snapshot(&self) -> Result<Vec<(String, Tensor)>> {
        let (names, mut ledger, mut values) = (self.names(), self.ledger.lock(), Vec::new());
        for name in names.into_iter().filter(|name| !self.is_frozen(name)) {
            values.extend(self.value(&mut ledger, &name)?.map(|value| (name, value)));
        }
        Ok(values)
    }

    /// The present values of those of these variables that have one, in the host's memory.
    pub fn copy_values(&self, names: &BTreeSet<String>) -> Result<BTreeMap<String, Tensor>> {
        let (mut ledger, mut copies) = (self.ledger.lock(), BTreeMap::new());
        for name in names {
            if let Some(value) = self.value(&mut ledger, name)? {
                copies.insert(name.clone(), Table::copy_value(&value, &mut Arena::default())?);
            }
        }
        Ok(copies)
    }

    fn value(&self, ledger: &mut Ledger, name: &str) -> Result<Option<Tensor>> {
        // Read first: if the device is still there afterwards, no crash had emptied the cell.
        let held = ledger.home(name).map(Home::read);
        if ledger.home(name).is_some_and(|home| !home.is_intact()) {
            ledger.notice_crashes();
        }
        match ledger.places.get(name) {
            Some(Place::Home(_)) => held.unwrap_or(Ok(None)),
            Some(Place::Waiting(value)) => Ok(Some(value.clone())),
            Some(Place::Lost(loss)) => Err(loss.clone()),
            None => self.initial(ledger, name),
        }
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
            ledger.places.insert(name, Place::Waiting(value));
        }
        Ok(())
    }

    /// A variable that is reset on its device still counts as written, since a call may be
    /// writing it at this moment.
    pub fn reset(&self) -> Result<()> {
        let mut ledger = self.ledger.lock();
        ledger.places.retain(|_, place| matches!(place, Place::Home(home) if home.is_intact()));
        for (name, home) in ledger.places.keys().filter_map(|name| Some((name, ledger.home(name)?)))
        {
            let value = self.initial(&ledger, name)?;
            *home.cell.value.lock() =
                contents_for(home.device(), ledger.needs.handle(name), value)?;
        }
        Ok(())
    }
}
