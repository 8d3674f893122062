//! Gives variables their devices, and moves them off one that is being removed.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::home::{Home, contents_for};
use super::{Ledger, Place, State};
use crate::device::{Device, StaticDeviceManager, Stay, Tenant};
use crate::error::{Error, Result, error};
use crate::graph::Node;
use crate::runtime::replicas::scene::{Homes, Scene};
use crate::tensor::Tensor;

/// Where a function's variables are.
#[derive(Default)]
pub struct Whereabouts {
    pub homes: Homes,
    pub stays: BTreeMap<String, Arc<Stay>>,
}

impl State {
    /// Finds the variables devices if they have none. `None` means that they must be asked for
    /// again after the next change of devices.
    pub fn settle(
        self: &Arc<Self>,
        names: &BTreeSet<String>,
        scene: &Scene,
    ) -> Result<Option<Whereabouts>> {
        let mut whereabouts = Whereabouts::default();
        if names.is_empty() {
            return Ok(Some(whereabouts));
        }
        let mut ledger = self.ledger.lock();
        ledger.notice_crashes();
        let mut homeless = BTreeSet::new();
        for name in ledger.needs.with_partners(names) {
            match ledger.places.get(&name) {
                Some(Place::Lost(loss)) if names.contains(&name) => return Err(loss.clone()),
                Some(Place::Lost(_)) => {}
                // A variable must be in one place, and a drain may yet fail.
                Some(Place::Home(home)) if !scene.serving.contains(home.device()) => {
                    return Ok(None);
                }
                Some(Place::Home(_)) => {}
                Some(Place::Waiting(_)) | None => drop(homeless.insert(name)),
            }
        }
        while !homeless.is_empty() {
            let Some(homes) = self.choose_devices(&ledger, &homeless, scene)? else {
                return Ok(None);
            };
            match self.move_to(&mut ledger, &homes) {
                Err((device, _)) if !device.is_serving() => return Ok(None),
                outcome => outcome.map_err(|(_, error)| error)?,
            }
            homeless.retain(|name| !homes.contains_key(name));
        }
        for (name, home) in names.iter().filter_map(|name| Some((name, ledger.home(name)?))) {
            whereabouts.homes.insert(name.clone(), home.device().clone());
            whereabouts.stays.insert(name.clone(), home.stay.clone());
        }
        Ok(Some(whereabouts))
    }

    /// Devices for at least one of the variables.
    fn choose_devices(
        &self,
        ledger: &Ledger,
        names: &BTreeSet<String>,
        scene: &Scene,
    ) -> Result<Option<Homes>> {
        let staying = |name: &str| {
            ledger.home(name).filter(|_| !names.contains(name)).map(|home| home.device().clone())
        };
        ledger.needs.place(names, &staying, scene)
    }

    /// Moves all of the variables to these devices, or none. An error comes with the device.
    fn move_to(
        self: &Arc<Self>,
        ledger: &mut Ledger,
        homes: &Homes,
    ) -> Result<(), (Device, Error)> {
        let mut prepared = Vec::new();
        for (name, device) in homes {
            let (value, is_written) = match ledger.places.get(name) {
                Some(Place::Home(home)) => {
                    let value = home.read();
                    // A crash empties the cell, and that must not pass for the value.
                    (home.device().check().and(value), home.stay.is_written())
                }
                Some(Place::Waiting(value)) => (Ok(value.clone()), true),
                _ => (self.initial(ledger, name), false),
            };
            let home = value
                .and_then(|value| self.home_on(device, ledger.needs.handle(name), name, value));
            let home = home.map_err(|error| {
                (device.clone(), error.within(format_args!("variable {name:?}")))
            })?;
            home.stay.set_written(is_written);
            prepared.push((name.clone(), Place::Home(home)));
        }
        ledger.places.extend(prepared);
        Ok(())
    }

    fn home_on(
        self: &Arc<Self>,
        device: &Device,
        handle: &Node,
        name: &str,
        value: Option<Tensor>,
    ) -> Result<Home> {
        let tenancy = device.lodge(Arc::downgrade(self) as _, false);
        let tenancy =
            tenancy.ok_or_else(|| error!(Unavailable, "{} is not serving", device.name()))?;
        let cell = device.resources().variable(handle.container(), name, self.id)?;
        *cell.value.lock() = contents_for(device, handle, value)?;
        Ok(Home { tenancy, cell, stay: Arc::default() })
    }
}

impl Tenant for State {
    fn move_out(self: Arc<Self>, from: &Device, _: &StaticDeviceManager) -> Result<()> {
        let (mut ledger, mut scene, mut refusal) =
            (self.ledger.lock(), Scene::of(&self.devices), None);
        scene.narrow(from);
        loop {
            ledger.notice_crashes();
            let is_here =
                |name: &&String| ledger.home(name).is_some_and(|home| home.device() == from);
            let names: BTreeSet<_> = ledger.places.keys().filter(is_here).cloned().collect();
            if names.is_empty() {
                return Ok(());
            }
            let homes = self
                .choose_devices(&ledger, &names, &scene)
                .map_err(|error| refusal.take().unwrap_or(error))?;
            if let Err((device, error)) =
                self.move_to(&mut ledger, &homes.expect("a narrowed scene waits for nothing"))
            {
                scene.narrow(&device);
                refusal = Some(error);
            }
        }
    }

    fn withdraw(&self, from: &Device) -> Result<()> {
        let (mut ledger, mut outcome) = (self.ledger.lock(), Ok(()));
        ledger.notice_crashes();
        ledger.places.retain(|name, place| {
            let Place::Home(home) = place else { return true };
            if home.device() != from {
                return true;
            }
            if !home.stay.is_written() {
                return false;
            }
            match home.read().and_then(|value| from.check().map(|()| value)) {
                Ok(mut value) => {
                    // The only copy is kept even if the budget has no room for it.
                    value.iter_mut().for_each(|value| drop(value.charge_to(self.budget())));
                    *place = Place::Waiting(value);
                }
                Err(error) => outcome = Err(error.within(format_args!("variable {name:?}"))),
            }
            true
        });
        outcome
    }
}
