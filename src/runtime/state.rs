//! The variables of one model or library: where each lives, how it moves, and whether it is lost.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures::executor::block_on;
use parking_lot::Mutex;
use uuid::Uuid;

use super::Devices;
use super::analysis::Source;
use super::needs::Needs;
use super::scene::{Homes, Scene};
use crate::device::{Device, DeviceState, StaticDeviceManager, Stay, Tenancy, Tenant};
use crate::error::{Error, Result, bail, choices, ensure, error};
use crate::graph::{Graph, Node};
use crate::kernels::Table;
use crate::place::Policy;
use crate::tensor::{Arena, Tensor, Variable};

/// Its methods may block.
pub struct State {
    /// Keeps these variables apart from others of the same names on a device.
    pub id: Uuid,
    pub devices: Devices,
    /// The model whose checkpoint has the initial values.
    pub source: Option<Arc<Source>>,
    inner: Mutex<Inner>,
}

#[derive(Default)]
struct Inner {
    needs: Needs,
    /// Initial values that are not the checkpoint's.
    initial: BTreeMap<String, Tensor>,
    /// A variable that is not here has its initial value, and no device yet.
    places: BTreeMap<String, Place>,
}

enum Place {
    Home(Home),
    /// It has been set, and gets a device when a function next needs it.
    Waiting(Tensor),
    Lost(Error),
}

struct Home {
    tenancy: Tenancy,
    cell: Arc<Variable>,
    stay: Arc<Stay>,
}

impl Home {
    fn device(&self) -> &Device {
        self.tenancy.device()
    }

    fn read(&self) -> Result<Option<Tensor>> {
        let contents = self.cell.value.lock().clone();
        match contents.as_ref().and_then(Tensor::distant) {
            Some(variable) => block_on(variable.clone().fetch()),
            None => Ok(contents),
        }
    }
}

impl Drop for Home {
    fn drop(&mut self) {
        self.stay.end();
        // Programs that were compiled here hold the cell for a while yet.
        self.cell.value.lock().take();
    }
}

/// Where a function's variables are.
#[derive(Default)]
pub struct Whereabouts {
    pub homes: Homes,
    pub stays: BTreeMap<String, Arc<Stay>>,
}

impl Inner {
    fn home(&self, name: &str) -> Option<&Home> {
        if let Some(Place::Home(home)) = self.places.get(name) { Some(home) } else { None }
    }

    /// What was never written starts again from its initial value. The rest is lost.
    fn notice_crashes(&mut self) {
        self.places.retain(|name, place| {
            let Place::Home(home) = place else { return true };
            let Err(cause) = home.device().check() else { return true };
            let is_written = home.stay.is_written();
            *place = Place::Lost(match home.device().state() {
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

impl State {
    pub fn new(devices: Devices, source: Option<Arc<Source>>) -> Arc<Self> {
        Arc::new(Self { id: Uuid::new_v4(), devices, source, inner: Mutex::default() })
    }

    pub fn is_frozen(&self, name: &str) -> bool {
        self.source.as_ref().is_some_and(|source| source.is_frozen(name))
    }

    /// Notes what a graph does with variables, so that they go where it can. A graph from before
    /// the weights were read still names the variables that become constants.
    pub fn declare(&self, graph: &Graph, policy: &Policy, is_draft: bool) {
        self.inner.lock().needs.add(graph, policy, &|name| !(is_draft && self.is_frozen(name)));
    }

    /// Gives variables their initial values, all or none.
    pub fn define(&self, variables: &[(String, Tensor)]) -> Result<()> {
        let mut inner = self.inner.lock();
        let mut initial = inner.initial.clone();
        for (name, value) in variables {
            let is_in_use = inner.places.contains_key(name)
                || self.source.as_ref().is_some_and(|source| source.handle(name).is_some());
            let agrees = match initial.insert(name.clone(), value.clone()) {
                Some(known) => known.is_identical(value),
                None => !is_in_use,
            };
            ensure!(
                agrees,
                AlreadyExists,
                "variable {name:?} exists already, with another initial value"
            );
        }
        inner.initial = initial;
        Ok(())
    }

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
        let mut inner = self.inner.lock();
        inner.notice_crashes();
        let mut homeless = BTreeSet::new();
        for name in inner.needs.with_partners(names) {
            match inner.places.get(&name) {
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
            let Some(homes) = self.plan(&inner, &homeless, scene)? else { return Ok(None) };
            match self.house(&mut inner, &homes) {
                Err((device, _)) if !device.is_serving() => return Ok(None),
                outcome => outcome.map_err(|(_, error)| error)?,
            }
            homeless.retain(|name| !homes.contains_key(name));
        }
        for (name, home) in names.iter().filter_map(|name| Some((name, inner.home(name)?))) {
            whereabouts.homes.insert(name.clone(), home.device().clone());
            whereabouts.stays.insert(name.clone(), home.stay.clone());
        }
        Ok(Some(whereabouts))
    }

    /// Devices for at least one of the variables.
    fn plan(
        &self,
        inner: &Inner,
        names: &BTreeSet<String>,
        scene: &Scene,
    ) -> Result<Option<Homes>> {
        let staying = |name: &str| {
            inner.home(name).filter(|_| !names.contains(name)).map(|home| home.device().clone())
        };
        inner.needs.place(names, &staying, scene)
    }

    /// Moves all of the variables to these devices, or none. An error comes with the device.
    fn house(self: &Arc<Self>, inner: &mut Inner, homes: &Homes) -> Result<(), (Device, Error)> {
        let mut prepared = Vec::new();
        for (name, device) in homes {
            let (value, is_written) = match inner.places.get(name) {
                Some(Place::Home(home)) => {
                    let value = home.read();
                    // A crash empties the cell, and that must not pass for the value.
                    (home.device().check().and(value), home.stay.is_written())
                }
                Some(Place::Waiting(value)) => (Ok(Some(value.clone())), true),
                _ => (self.initial(inner, name), false),
            };
            let home =
                value.and_then(|value| self.home_on(device, inner.needs.handle(name), name, value));
            let home = home.map_err(|error| {
                (device.clone(), error.within(format_args!("variable {name:?}")))
            })?;
            home.stay.set_written(is_written);
            prepared.push((name.clone(), Place::Home(home)));
        }
        inner.places.extend(prepared);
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

    fn initial(&self, inner: &Inner, name: &str) -> Result<Option<Tensor>> {
        let saved = self.source.as_ref().filter(|source| source.handle(name).is_some());
        inner
            .initial
            .get(name)
            .cloned()
            .map(Ok)
            .or_else(|| saved.map(|source| source.read(name)))
            .transpose()
    }

    /// The present values of those of these variables that have one, in the host's memory.
    pub fn copy_values(&self, names: &BTreeSet<String>) -> Result<BTreeMap<String, Tensor>> {
        let (mut inner, mut copies) = (self.inner.lock(), BTreeMap::new());
        for name in names {
            if let Some(value) = self.value(&mut inner, name)? {
                copies.insert(name.clone(), Table::copy_value(&value, &mut Arena::default())?);
            }
        }
        Ok(copies)
    }

    /// Replaces initial values, before any of the variables has a device.
    pub fn set_initial(&self, values: BTreeMap<String, Tensor>) {
        self.inner.lock().initial.extend(values);
    }

    /// A `VarHandleOp` for a variable: the model's own if it has one.
    pub fn handle(&self, name: &str) -> Node {
        let saved = self.source.as_ref().and_then(|source| source.handle(name));
        saved.map_or_else(
            || Node::handle(name),
            |handle| Node { after: Vec::new(), ..handle.clone() },
        )
    }

    fn known<'a>(&'a self, inner: &'a Inner) -> BTreeSet<&'a String> {
        let saved = self.source.iter().flat_map(|source| source.saved_names());
        saved.chain(inner.initial.keys()).chain(inner.needs.names()).collect()
    }

    pub fn names(&self) -> Vec<String> {
        self.known(&self.inner.lock()).into_iter().cloned().collect()
    }

    fn ensure_known(&self, inner: &Inner, name: &str) -> Result<()> {
        let is_known = inner.initial.contains_key(name)
            || inner.needs.has(name)
            || self.source.as_ref().is_some_and(|source| source.handle(name).is_some());
        ensure!(
            is_known,
            NotFound,
            "there is no variable {name:?}; the variables are {}",
            choices(self.known(inner))
        );
        Ok(())
    }

    /// The values of all the variables that are not constants, and have one.
    pub fn snapshot(&self) -> Result<Vec<(String, Tensor)>> {
        let (names, mut inner, mut values) = (self.names(), self.inner.lock(), Vec::new());
        for name in names.into_iter().filter(|name| !self.is_frozen(name)) {
            values.extend(self.value(&mut inner, &name)?.map(|value| (name, value)));
        }
        Ok(values)
    }

    fn value(&self, inner: &mut Inner, name: &str) -> Result<Option<Tensor>> {
        // Read first: if the device is still there afterwards, no crash had emptied the cell.
        let held = inner.home(name).map(Home::read);
        if inner.home(name).is_some_and(|home| home.device().check().is_err()) {
            inner.notice_crashes();
        }
        match inner.places.get(name) {
            Some(Place::Home(_)) => held.unwrap_or(Ok(None)),
            Some(Place::Waiting(value)) => Ok(Some(value.clone())),
            Some(Place::Lost(loss)) => Err(loss.clone()),
            None => self.initial(inner, name),
        }
    }

    pub fn get(&self, name: &str) -> Result<Tensor> {
        let mut inner = self.inner.lock();
        self.ensure_known(&inner, name)?;
        let Some(value) = self.value(&mut inner, name)? else {
            bail!(FailedPrecondition, "variable {name:?} has no value")
        };
        ensure!(
            value.opaque::<Table>().is_none(),
            "{name:?} is a table, which only a function can read"
        );
        Ok(value)
    }

    /// Sets all of them or none.
    pub fn set(&self, values: Vec<(String, Tensor)>) -> Result<()> {
        let (mut inner, mut copies) = (self.inner.lock(), Vec::new());
        for (name, value) in &values {
            self.ensure_known(&inner, name)?;
            ensure!(
                !self.is_frozen(name),
                FailedPrecondition,
                "no signature writes variable {name:?}, so it counts as a constant and cannot be set; \
             load the model with `constant_variables(false)`"
            );
            let declared = self.source.as_ref().and_then(|source| source.handle(name));
            inner.needs.check_value(name, declared, inner.initial.get(name), value)?;
            let home = inner.home(name).filter(|home| home.device().check().is_ok());
            let copy = |home: &Home| {
                contents_for(home.device(), inner.needs.handle(name), Some(value.clone()))
            };
            copies.push(home.map(copy).transpose()?.flatten());
        }
        for ((name, value), copy) in values.into_iter().zip(copies) {
            if let Some(home) = inner.home(&name) {
                home.stay.set_written(true);
                *home.cell.value.lock() = copy;
                if home.device().check().is_ok() {
                    continue;
                }
            }
            inner.places.insert(name, Place::Waiting(value));
        }
        Ok(())
    }

    /// A variable that is reset on its device still counts as written, since a call may be
    /// writing it at this moment.
    pub fn reset(&self) -> Result<()> {
        let mut inner = self.inner.lock();
        inner
            .places
            .retain(|_, place| matches!(place, Place::Home(home) if home.device().check().is_ok()));
        for (name, home) in inner.places.keys().filter_map(|name| Some((name, inner.home(name)?))) {
            let value = self.initial(&inner, name)?;
            *home.cell.value.lock() = contents_for(home.device(), inner.needs.handle(name), value)?;
        }
        Ok(())
    }

    pub fn device_of(&self, name: &str) -> Result<Option<Device>> {
        let inner = self.inner.lock();
        self.ensure_known(&inner, name)?;
        Ok(inner.home(name).map(Home::device).filter(|device| device.check().is_ok()).cloned())
    }
}

/// What the cell of a variable on that device holds, for the variable to have this value.
fn contents_for(device: &Device, handle: &Node, value: Option<Tensor>) -> Result<Option<Tensor>> {
    match device.depot() {
        Some(depot) => block_on(depot.create(handle, value)).map(Some),
        None => {
            let arena = &mut Arena::new(device.memory().clone());
            value.map(|value| Table::copy_value(&value, arena)).transpose()
        }
    }
}

impl Tenant for State {
    fn move_out(self: Arc<Self>, from: &Device, _: &StaticDeviceManager) -> Result<()> {
        let (mut inner, mut scene, mut refusal) =
            (self.inner.lock(), Scene::of(&self.devices), None);
        scene.narrow(from);
        loop {
            inner.notice_crashes();
            let is_here =
                |name: &&String| inner.home(name).is_some_and(|home| home.device() == from);
            let names: BTreeSet<_> = inner.places.keys().filter(is_here).cloned().collect();
            if names.is_empty() {
                return Ok(());
            }
            let homes = self
                .plan(&inner, &names, &scene)
                .map_err(|error| refusal.take().unwrap_or(error))?;
            if let Err((device, error)) =
                self.house(&mut inner, &homes.expect("a narrowed scene waits for nothing"))
            {
                scene.narrow(&device);
                refusal = Some(error);
            }
        }
    }
}
