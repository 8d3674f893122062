//! Gives variables their devices, and moves them off one that is being removed.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::placed::{PlacedVariable, bytes_of, contents_for};
use super::{VariableState, VariableStore, VariableTable};
use crate::device::{Device, DeviceState, Migratable, StaticDeviceManager, VariableLease};
use crate::error::{Error, Result, error};
use crate::graph::Node;
use crate::runtime::device_snapshot::{DeviceSnapshot, VariableDevices};
use crate::runtime::recovery::Fallback;
use crate::tensor::Tensor;

/// Where a function's variables are.
#[derive(Default)]
pub struct VariableLocations {
    pub devices: VariableDevices,
    pub leases: BTreeMap<String, Arc<VariableLease>>,
}

impl VariableStore {
    /// Gives a device to each of the variables that has none. Returns `None` if the caller must ask
    /// again after the next change of devices. An error may ask for a recovery first.
    pub fn place_variables(
        self: &Arc<Self>,
        names: &BTreeSet<String>,
        snapshot: &DeviceSnapshot,
    ) -> Result<Option<VariableLocations>> {
        let mut locations = VariableLocations::default();
        if names.is_empty() {
            return Ok(Some(locations));
        }
        let mut table = self.table.lock();
        self.mark_lost(&mut table);
        let mut unplaced = BTreeSet::new();
        for name in table.constraints.with_colocated(names) {
            match table.states.get(&name) {
                Some(VariableState::Lost(loss)) if names.contains(&name) => {
                    return Err(loss.clone());
                }
                Some(VariableState::Lost(_)) => {}
                Some(VariableState::Stranded(_) | VariableState::Stale(_)) => {
                    return Err(Error::recovery_needed());
                }
                // A variable must be in one place, and a drain may yet fail.
                Some(VariableState::OnDevice(placed))
                    if !snapshot.serving.contains(placed.device()) =>
                {
                    return Ok(None);
                }
                Some(VariableState::OnDevice(_)) => {}
                Some(VariableState::OnHost(_)) | None => drop(unplaced.insert(name)),
            }
        }
        while !unplaced.is_empty() {
            let Some(devices) = self.choose_devices(&table, &unplaced, snapshot)? else {
                return Ok(None);
            };
            match self.move_to(&mut table, &devices) {
                Err((device, _)) if !device.is_serving() => return Ok(None),
                outcome => outcome.map_err(|(_, error)| error)?,
            }
            unplaced.retain(|name| !devices.contains_key(name));
        }
        for (name, placed) in names.iter().filter_map(|name| Some((name, table.placed(name)?))) {
            locations.devices.insert(name.clone(), placed.device().clone());
            locations.leases.insert(name.clone(), placed.lease.clone());
        }
        Ok(Some(locations))
    }

    /// Chooses devices for at least one of the variables.
    fn choose_devices(
        &self,
        table: &VariableTable,
        names: &BTreeSet<String>,
        snapshot: &DeviceSnapshot,
    ) -> Result<Option<VariableDevices>> {
        let fixed_device = |name: &str| {
            table
                .placed(name)
                .filter(|_| !names.contains(name))
                .map(|placed| placed.device().clone())
        };
        table.constraints.place(names, &fixed_device, snapshot)
    }

    /// Moves all of the variables to these devices, or none. An error comes with the device.
    fn move_to(
        self: &Arc<Self>,
        table: &mut VariableTable,
        devices: &VariableDevices,
    ) -> Result<(), (Device, Error)> {
        let (mut prepared, mut copies) = (Vec::new(), BTreeMap::new());
        for (name, device) in devices {
            let (value, is_written) = match table.states.get(name) {
                Some(VariableState::OnDevice(placed)) => {
                    let value = placed.read();
                    // A crash empties the cell, and an empty cell must not pass for the value.
                    (placed.device().check().and(value), placed.lease.is_written())
                }
                Some(VariableState::OnHost(value)) => (Ok(value.clone()), true),
                _ => (self.initial(table, name), false),
            };
            let placed = value.and_then(|value| {
                // From now on the host's memory no longer has the value.
                let is_tracked = self.journal.as_ref().is_none_or(|it| it.log().tracks(name));
                if is_written && !is_tracked && !device.is_in_process() {
                    copies.insert(name.clone(), self.copy_for_journal(value.clone())?);
                }
                self.place_on(device, table.constraints.handle(name), name, value)
            });
            let placed = placed.map_err(|error| {
                (device.clone(), error.within(format_args!("variable {name:?}")))
            })?;
            placed.lease.set_written(is_written);
            prepared.push((name.clone(), VariableState::OnDevice(placed)));
        }
        self.journal.as_ref().inspect(|journal| journal.log().set(copies));
        table.states.extend(prepared);
        Ok(())
    }

    fn place_on(
        self: &Arc<Self>,
        device: &Device,
        handle: &Node,
        name: &str,
        value: Option<Tensor>,
    ) -> Result<PlacedVariable> {
        let registration = device.register(Arc::downgrade(self) as _, false);
        let registration =
            registration.ok_or_else(|| error!(Unavailable, "{} is not serving", device.name()))?;
        let bytes = value.as_ref().map_or(0, bytes_of);
        let contents = contents_for(device, handle, value)?;
        let cell = device.resources().new_variable(handle.container(), name, self.id)?;
        cell.replace(contents);
        Ok(PlacedVariable { registration, cell, lease: Arc::default(), bytes })
    }
}

impl Migratable for VariableStore {
    fn migrate(self: Arc<Self>, from: &Device, _: &StaticDeviceManager) -> Result<()> {
        let (mut table, mut snapshot, mut refusal) =
            (self.table.lock(), DeviceSnapshot::of(&self.runtime), None);
        snapshot.exclude(from);
        loop {
            self.mark_lost(&mut table);
            let is_here =
                |name: &&String| table.placed(name).is_some_and(|placed| placed.device() == from);
            let names: BTreeSet<_> = table.states.keys().filter(is_here).cloned().collect();
            if names.is_empty() {
                return Ok(());
            }
            let devices = self
                .choose_devices(&table, &names, &snapshot)
                .map_err(|error| refusal.take().unwrap_or(error))?;
            if let Err((device, error)) = self.move_to(
                &mut table,
                &devices.expect("a snapshot with a device excluded waits for no restart"),
            ) {
                snapshot.exclude(&device);
                refusal = Some(error);
            }
        }
    }

    fn spill_to_host(&self, from: &Device) -> Result<()> {
        let (mut table, mut outcome) = (self.table.lock(), Ok(()));
        self.mark_lost(&mut table);
        table.states.retain(|name, state| {
            let VariableState::OnDevice(placed) = state else { return true };
            if placed.device() != from {
                return true;
            }
            if !placed.lease.is_written() {
                return false;
            }
            match placed.read().and_then(|value| from.check().map(|()| value)) {
                Ok(mut value) => {
                    // The only copy is kept even if the budget has no room for it.
                    value.iter_mut().for_each(|value| drop(value.charge_to(self.budget())));
                    *state = VariableState::OnHost(value);
                }
                Err(error) => outcome = Err(error.within(format_args!("variable {name:?}"))),
            }
            true
        });
        outcome
    }

    fn release(self: Arc<Self>, from: &Device) {
        let has_changed = self.mark_lost(&mut self.table.lock());
        // The next call need not wait for the whole recovery, if that has begun by itself.
        if has_changed && self.journal.is_some() && from.state() == DeviceState::Crashed {
            drop(self.recover(Fallback::None));
        }
    }
}
