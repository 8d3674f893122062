//! The variables of one model or library: where each lives, how it moves, and whether it is lost.

mod home;
mod needs;
mod placing;
mod values;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use parking_lot::Mutex;
use uuid::Uuid;

use super::Devices;
use super::analysis::Source;
use crate::actors::Barrier;
use crate::device::{Device, DeviceState};
use crate::error::{Error, Result, choices, ensure, error};
use crate::graph::{Graph, Node};
use crate::place::Policy;
use crate::tensor::{Memory, Tensor};
use home::Home;
use needs::Needs;

pub use placing::Whereabouts;
pub use values::Snapshot;

/// Its methods may block.
pub struct State {
    /// Keeps these variables apart from others of the same names on a device.
    pub id: Uuid,
    pub devices: Devices,
    /// The model whose checkpoint has the initial values.
    pub source: Option<Arc<Source>>,
    pub barrier: Arc<Barrier>,
    ledger: Mutex<Ledger>,
}

#[derive(Default)]
struct Ledger {
    needs: Needs,
    /// Initial values that are not the checkpoint's.
    initial: BTreeMap<String, Tensor>,
    /// A variable that is not here has its initial value, and no device yet.
    places: BTreeMap<String, Place>,
}

enum Place {
    Home(Home),
    /// It has been set, or its device had to go. It gets one when a function next needs it.
    Waiting(Option<Tensor>),
    Lost(Error),
}

impl Ledger {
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
        let (barrier, ledger) = Default::default();
        Arc::new(Self { id: Uuid::new_v4(), devices, source, barrier, ledger })
    }

    /// What values count against while they are on no device.
    pub fn budget(&self) -> &Memory {
        &self.devices.cpu.budget
    }

    pub fn is_frozen(&self, name: &str) -> bool {
        self.source.as_ref().is_some_and(|source| source.is_frozen(name))
    }

    /// Notes what a graph does with variables, so that they go where it can. A graph from before
    /// the weights were read still names the variables that become constants.
    pub fn declare(&self, graph: &Graph, policy: &Policy, is_draft: bool) {
        self.ledger.lock().needs.add(graph, policy, &|name| !(is_draft && self.is_frozen(name)));
    }

    /// Gives variables their initial values, all or none.
    pub fn define(&self, variables: &[(String, Tensor)]) -> Result<()> {
        let mut ledger = self.ledger.lock();
        let mut initial = ledger.initial.clone();
        for (name, value) in variables {
            let is_in_use = ledger.places.contains_key(name) || self.saved_handle(name).is_some();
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
        ledger.initial = initial;
        Ok(())
    }

    fn initial(&self, ledger: &Ledger, name: &str) -> Result<Option<Tensor>> {
        ledger.initial.get(name).map_or_else(|| self.saved_value(name), |it| Ok(Some(it.clone())))
    }

    fn saved_value(&self, name: &str) -> Result<Option<Tensor>> {
        let source = self.source.as_ref().filter(|source| source.handle(name).is_some());
        source.map(|source| source.read(name)).transpose()
    }

    /// Replaces initial values, before any of the variables has a device.
    pub fn set_initial(&self, values: BTreeMap<String, Tensor>) {
        self.ledger.lock().initial.extend(values);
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

    fn known<'a>(&'a self, ledger: &'a Ledger) -> BTreeSet<&'a String> {
        let saved = self.source.iter().flat_map(|source| source.saved_names());
        saved.chain(ledger.initial.keys()).chain(ledger.needs.names()).collect()
    }

    pub fn names(&self) -> Vec<String> {
        self.known(&self.ledger.lock()).into_iter().cloned().collect()
    }

    fn ensure_known(&self, ledger: &Ledger, name: &str) -> Result<()> {
        let is_known = ledger.initial.contains_key(name)
            || ledger.needs.has(name)
            || self.saved_handle(name).is_some();
        ensure!(
            is_known,
            NotFound,
            "there is no variable {name:?}; the variables are {}",
            choices(self.known(ledger))
        );
        Ok(())
    }

    pub fn device_of(&self, name: &str) -> Result<Option<Device>> {
        let ledger = self.ledger.lock();
        self.ensure_known(&ledger, name)?;
        Ok(ledger.home(name).filter(|home| home.is_intact()).map(Home::device).cloned())
    }
}
