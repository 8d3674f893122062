//! Replays journal entries in this process, on the snapshot itself. It uses no device, so nothing that
//! happens to the devices can interrupt it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::VariableStore;
use super::journal::{Action, Entry, Journal, SavedValue, SavedValues, variables_of};
use super::values::VariableValues;
use crate::actors::shut_down;
use crate::backend::{Backend, Partition, Program, Turn};
use crate::cpu::CpuBackend;
use crate::device::{Device, DeviceInfo, DeviceName};
use crate::error::{Code, Result, catch_panic, ensure};
use crate::runtime::function_source::FunctionSource;
use crate::tensor::{Tensor, Variable};

/// How far the host may fall behind the devices before it is no longer asked to keep up.
const MAX_LAG: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Standby {
    /// The functions of the last replay, which the next is likely to need.
    functions: Vec<HostFunction>,
    /// How much longer the host has taken than the devices did.
    lag: Duration,
}

struct HostFunction {
    source: Arc<FunctionSource>,
    program: Arc<dyn Program>,
    cells: Vec<Arc<Variable>>,
}

impl HostFunction {
    fn compile(store: &VariableStore, source: Arc<FunctionSource>) -> Result<Self> {
        let device =
            Device::sharing(DeviceInfo::new(DeviceName::localhost().host_cpu())?, store.budget());
        let (graph, mut containers) = (source.graph()?, BTreeMap::new());
        graph.visit(&mut |_, node| {
            containers.extend(node.variable().map(|name| (name, node.container().to_owned())));
        });
        let cell = |(name, container): (&String, &String)| {
            device.resources().variable(container, name, store.id)
        };
        let cells = containers.iter().map(cell).collect::<Result<_>>()?;
        let partition = Partition { graph, model: store.id, fuses: source.fuses, on_host: false };
        let program = CpuBackend::new(store.runtime.cpu.clone(), device).compile(partition)?;
        Ok(Self { source, program, cells })
    }

    fn call(
        &self,
        store: &VariableStore,
        arguments: &[Tensor],
        values: &mut VariableValues,
    ) -> Result<()> {
        for cell in &self.cells {
            cell.replace(values.get_mut(&cell.name).and_then(Option::take));
        }
        let is_dropped = || store.runtime.system.is_dropped();
        let outcome = catch_panic(|| {
            let mut execution = self.program.clone().start(arguments.to_vec())?;
            let results = execution.advance(Turn::until(&is_dropped, Some(&is_dropped)))?;
            results.map(drop).ok_or_else(shut_down)
        });
        for cell in &self.cells {
            values.get_mut(&cell.name).into_iter().for_each(|value| *value = cell.replace(None));
        }
        outcome.flatten()
    }
}

impl Standby {
    /// Moves the snapshot past all the entries. With `in_place`, no value is copied, but a failure
    /// leaves the variables without protection until the next snapshot. This blocks.
    pub fn replay(
        &mut self,
        store: &VariableStore,
        journal: &Journal,
        in_place: bool,
    ) -> Result<()> {
        let entries = journal.log().entries();
        ensure!(
            entries.iter().all(|entry| entry.can_replay_on_host()),
            Unimplemented,
            "the journal has a call that needs more than the built-in kernels"
        );
        self.compile(store, &entries)?;
        let (names, mut values) = (variables_of(&entries), VariableValues::new());
        let saved = journal.log().values(&names);
        store.assign_saved(&saved, &mut values)?;
        drop(saved);
        if in_place {
            ensure!(
                store.budget().is_roomy(),
                ResourceExhausted,
                "the memory budget is nearly used up"
            );
            let emptied = names.into_iter().map(|name| (name, SavedValue::Value(None)));
            let _freed_unlocked = journal.log().advance(emptied.collect(), 0);
        }
        let (host, mut device_time) = (&store.runtime.system.host, Duration::ZERO);
        let start = host.now();
        let outcome = entries.iter().try_for_each(|entry| {
            // A call's thread may be waiting for this core, and upkeep that is well ahead can wait.
            if in_place && host.now() - start < device_time / 2 {
                std::thread::yield_now();
            }
            device_time += entry.took;
            self.apply(store, entry, &mut values)
        });
        if let Err(error) = outcome {
            let reason = format!("its journal failed to replay ({})", error.message());
            let _freed_unlocked = in_place.then(|| journal.log().give_up(reason));
            return Err(error);
        }
        self.lag = (self.lag + (host.now() - start)).saturating_sub(device_time);
        let values = values.into_iter().map(|(name, value)| (name, SavedValue::Value(value)));
        let mut log = journal.log();
        log.is_standby_slow |= self.lag > MAX_LAG;
        let freed = log.advance(values.collect(), entries.len());
        drop((log, freed));
        Ok(())
    }

    fn compile(&mut self, store: &VariableStore, entries: &[Arc<Entry>]) -> Result<()> {
        let mut earlier = std::mem::take(&mut self.functions);
        for entry in entries {
            let Action::Call { function, .. } = &entry.action else { continue };
            let is_it = |known: &HostFunction| Arc::ptr_eq(&known.source, function);
            if !self.functions.iter().any(is_it) {
                self.functions.push(match earlier.iter().position(is_it) {
                    Some(index) => earlier.swap_remove(index),
                    None => HostFunction::compile(store, function.clone())?,
                });
            }
        }
        Ok(())
    }

    fn apply(
        &self,
        store: &VariableStore,
        entry: &Entry,
        values: &mut VariableValues,
    ) -> Result<()> {
        let (function, arguments, fails) = match &entry.action {
            Action::Set(saved) => return store.assign_saved(saved, values),
            Action::Call { function, arguments, fails, .. } => (function, arguments, *fails),
        };
        let compiled = self.functions.iter().find(|known| Arc::ptr_eq(&known.source, function));
        match compiled.expect("it has been compiled").call(store, arguments, values) {
            Err(error) if fails && error.code() == Code::InvalidArgument => Ok(()),
            outcome => outcome,
        }
    }
}

impl VariableStore {
    /// Copies saved values into a map, and reads those that are initial.
    pub fn assign_saved(&self, saved: &SavedValues, values: &mut VariableValues) -> Result<()> {
        for (name, saved) in saved {
            let value = match saved {
                SavedValue::Initial => self.read_initial(name)?,
                SavedValue::Value(value) => value.clone(),
            };
            values.insert(name.clone(), value);
        }
        Ok(())
    }
}
