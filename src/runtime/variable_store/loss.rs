//! What becomes of variables whose device has ended, and how they get their values back.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::journal::{Gap, Journal, SavedValue, SavedValues};
use super::placed::PlacedVariable;
use super::{VariableState, VariableStore, VariableTable};
use crate::device::DeviceState;
use crate::error::{Error, error};
use crate::optimize::is_generator;

/// What stands between a store's variables and their values.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Losses {
    pub has_stranded: bool,
    pub has_stale: bool,
}

fn data_loss(name: &str, cause: &Error, reason: &str) -> Error {
    let cause = cause.message();
    error!(DataLoss, "variable {name:?} is gone, because {cause}, and {reason}; set or reset it")
}

impl VariableStore {
    /// Updates the variables whose device has ended or whose lease was revoked, and returns whether
    /// there were any.
    pub(super) fn mark_lost(&self, table: &mut VariableTable) -> bool {
        let is_lost = |_: &String, state: &mut VariableState| match state {
            VariableState::OnDevice(placed) => !placed.is_intact(),
            _ => false,
        };
        let lost = Vec::from_iter(table.states.extract_if(.., is_lost));
        let has_changed = !lost.is_empty();
        for (name, state) in lost {
            let VariableState::OnDevice(placed) = state else { continue };
            let state = match self.is_stranded(&placed) {
                true => Some(VariableState::Stranded(placed)),
                false => self.after_loss(&name, placed),
            };
            table.states.extend(state.map(|state| (name, state)));
        }
        has_changed
    }

    /// Whether the variable's device has crashed, and its cell still has the value.
    pub(super) fn is_stranded(&self, placed: &PlacedVariable) -> bool {
        self.journal.is_some() && placed.device().has_crashed_in_process()
    }

    /// Returns `None` for a variable that was never written, which starts from its initial value.
    fn after_loss(&self, name: &str, placed: PlacedVariable) -> Option<VariableState> {
        // The lease ends first, so that no call is committed after the journal has been consulted.
        placed.lease.end();
        if !placed.lease.is_written() {
            return None;
        }
        let (device, undone) = (placed.device(), || error!(Aborted, "a call's writes were undone"));
        let cause = device.check().err().unwrap_or_else(undone);
        let Some(log) = self.journal.as_ref().map(Journal::log) else {
            return Some(VariableState::Lost(match device.state() {
                DeviceState::Crashed => data_loss(name, &cause, "its model has recovery off"),
                _ => cause,
            }));
        };
        Some(match log.gap(name) {
            // No user can set a generator, so its sequence begins again.
            Some(Gap::Unrecoverable(_)) if is_generator(name) => return None,
            Some(Gap::Unrecoverable(reason)) => {
                VariableState::Lost(data_loss(name, &cause, reason))
            }
            _ if log.tracks(name) => VariableState::Stale(cause),
            _ if self.is_stranded(&placed) => {
                let mut value = placed.cell.replace(None);
                // The only copy is kept even if the budget has no room for it.
                value.iter_mut().for_each(|value| drop(value.charge_to(self.budget())));
                VariableState::OnHost(value)
            }
            _ => VariableState::Lost(cause),
        })
    }

    pub fn losses(&self) -> Losses {
        let mut table = self.table.lock();
        self.mark_lost(&mut table);
        let any = |test: fn(&VariableState) -> bool| table.states.values().any(test);
        Losses {
            has_stranded: any(|state| matches!(state, VariableState::Stranded(_))),
            has_stale: any(|state| matches!(state, VariableState::Stale(_))),
        }
    }

    /// Takes the stranded variables off their devices. No run that writes may be in flight.
    pub fn rescue_stranded(&self) {
        let mut table = self.table.lock();
        let is_stranded = |_: &String, it: &mut _| matches!(it, VariableState::Stranded(_));
        for (name, state) in Vec::from_iter(table.states.extract_if(.., is_stranded)) {
            let VariableState::Stranded(placed) = state else { continue };
            table.states.extend(self.after_loss(&name, placed).map(|state| (name, state)));
        }
    }

    /// Gives each stale variable the snapshot's value, unless entries must be replayed first. Returns
    /// whether any are left.
    pub fn restore_from_snapshot(&self, journal: &Journal) -> bool {
        let (mut table, mut has_stale) = (self.table.lock(), false);
        let mut log = journal.log();
        table.states.retain(|name, state| {
            let VariableState::Stale(cause) = state else { return true };
            *state = match (log.gap(name), log.latest_value(name)) {
                (Some(Gap::Unrecoverable(_)), _) if is_generator(name) => return false,
                (Some(Gap::Unrecoverable(reason)), _) => {
                    VariableState::Lost(data_loss(name, cause, reason))
                }
                (_, None) => {
                    has_stale = true;
                    return true;
                }
                (gap, Some(saved)) => {
                    // The writes of a failed call are gone.
                    gap.inspect(|_| self.barrier.note_write());
                    log.close_gap(name);
                    let SavedValue::Value(value) = saved else { return false };
                    VariableState::OnHost(value)
                }
            };
            true
        });
        has_stale
    }

    /// Gives up the present values of these variables, for those that the journal has.
    pub fn roll_back(&self, names: &BTreeSet<String>) {
        let mut table = self.table.lock();
        for name in names {
            match table.states.get_mut(name) {
                Some(VariableState::OnDevice(placed)) => placed.lease.revoke(),
                Some(state @ VariableState::OnHost(_)) => {
                    *state = VariableState::Stale(error!(Aborted, "a call's writes were undone"));
                }
                _ => {}
            }
        }
    }

    /// A store of the same variables with these values, for a replay that nothing else can see.
    pub fn scratch_copy(&self, values: SavedValues) -> Arc<Self> {
        let scratch =
            Self::without_recovery(self.runtime.clone(), self.source.clone(), self.label.clone());
        self.runtime.cpu.share_user_resources(self.id, scratch.id);
        let state = |(name, saved)| match saved {
            SavedValue::Initial => None,
            SavedValue::Value(value) => Some((name, VariableState::OnHost(value))),
        };
        let table = self.table.lock();
        *scratch.table.lock() = VariableTable {
            constraints: table.constraints.clone(),
            initial: table.initial.clone(),
            states: values.into_iter().filter_map(state).collect(),
        };
        scratch
    }
}
