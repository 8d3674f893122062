//! Brings a graph's replicas up to date, through whatever happens to the devices meanwhile.

use std::sync::Arc;

use super::automatic::Outlook;
use super::{Compiler, Replica, Replicas, Survey};
use crate::device::{Device, DeviceState};
use crate::error::{Code, Error, Result};
use crate::graph::Graph;
use crate::runtime::device_snapshot::DeviceSnapshot;
use crate::runtime::variable_store::VariableLocations;

/// After this many crashes in a row while it was compiled for one target, a graph is taken for the
/// cause. Only a call with nowhere else to go then has it compiled there, and fails if that does.
/// A user who allows a call more retries than this allows its compilation as many.
const MAX_CRASHES: u32 = 3;

struct Review<'a> {
    compiler: &'a Arc<Compiler>,
    old: &'a Replicas,
    new: Replicas,
    is_busy: bool,
    /// The graph has never been compiled.
    is_first: bool,
}

impl Compiler {
    /// Brings replicas up to date, and adds one if there is none or if they are busy. It waits for
    /// a restart or a drain only if there is none. `graph` is given the first time.
    pub async fn review(
        self: &Arc<Self>,
        old: &Replicas,
        is_busy: bool,
        graph: Option<Graph>,
    ) -> (Replicas, Result<()>) {
        let mut new = Replicas { crashes: old.crashes.clone(), ..Replicas::default() };
        if old.epoch == self.system().epoch() && old.usable().next().is_some() {
            new.skipped = old.skipped.clone();
        }
        let mut review = Review { compiler: self, old, new, is_busy, is_first: graph.is_some() };
        let (outcome, mut new) = (review.run(graph).await, review.new);
        if new.list.is_empty() {
            new.list = old.usable().cloned().collect();
        }
        // A failure matters only if it leaves the calls nowhere to go.
        let outcome = if new.list.is_empty() { outcome } else { Ok(()) };
        (new, outcome)
    }
}

impl Review<'_> {
    /// Surveys and compiles, until a replica has been added or there is none to add.
    async fn run(&mut self, mut graph: Option<Graph>) -> Result<()> {
        let mut refusal = None;
        loop {
            let Some((survey, locations)) = self.survey().await? else {
                if self.old.usable().next().is_some() {
                    return Ok(());
                }
                self.compiler.system().change_after(self.new.epoch).await?;
                continue;
            };
            let Survey { kept, next, can_grow, skipped } = survey;
            (self.new.list, self.new.can_grow, self.new.skipped) = (kept, can_grow, skipped);
            let Some((target, assignment)) = next else { return refusal.map_or(Ok(()), Err) };
            let devices = assignment.devices.clone();
            let has_crashed = |device: &Device| device.state() == DeviceState::Crashed;
            match self.compiler.compile(graph.take(), assignment, locations).await {
                Ok(Some(executable)) => {
                    self.new.crashes.remove(target.name());
                    self.new.list.push(Replica { executable: Arc::new(executable), target });
                    return Ok(());
                }
                Ok(None) => {}
                Err(error) if devices.iter().any(has_crashed) => {
                    self.count_crash(&target, error)?
                }
                Err(_) if !devices.iter().all(Device::is_serving) => {}
                Err(error) => {
                    tracing::warn!(%error, target = %target.name(), "a function cannot be compiled there");
                    self.new.skipped.push(target);
                    refusal.get_or_insert(error);
                }
            }
        }
    }

    /// `None` means that nothing can be placed until the devices have changed.
    async fn survey(&mut self) -> Result<Option<(Survey, VariableLocations)>> {
        let (compiler, is_busy) = (self.compiler.clone(), self.is_busy);
        let current = Vec::from_iter(self.old.usable().cloned());
        let snapshot = DeviceSnapshot::of(&compiler.variable_store.devices);
        self.new.epoch = snapshot.epoch;
        let is_suspect = |device: &&Device| {
            !current.is_empty() && self.new.crashes.get(device.name()) >= Some(&self.max_crashes())
        };
        let suspects = snapshot.serving.iter().filter(is_suspect);
        let skipped = self.new.skipped.iter().chain(suspects).cloned().collect();
        let waits = current.is_empty() && self.may_resume();
        let outlook = self.outlook(&snapshot).await;
        let surveyed = self.compiler.system().blocking(move || match waits {
            true => Ok(None),
            false => compiler.survey(&snapshot, &current, skipped, is_busy, outlook),
        });
        surveyed.await.map_err(|error| match error.code() {
            // It could be placed before, so it can be again when a device joins.
            Code::InvalidArgument if !self.is_first => {
                Error::new(Code::Unavailable, error.message())
            }
            _ => error,
        })
    }

    /// Kernels that remember must not start afresh while their device may yet serve on.
    fn may_resume(&self) -> bool {
        let is_intact = |replica: &Replica| {
            replica.executable.placement.devices().iter().all(|device| device.check().is_ok())
        };
        self.compiler.has_stateful_kernels() && self.old.list.iter().any(is_intact)
    }

    /// Only automatic placement needs one.
    async fn outlook(&self, snapshot: &DeviceSnapshot) -> Option<Outlook> {
        self.compiler.automatic.as_ref()?;
        let cluster = self.compiler.variable_store.devices.describe(&snapshot.serving, false).await;
        let held = self.old.list.first().map(|replica| replica.executable.placement.clone());
        Some(Outlook { cluster, held })
    }

    fn max_crashes(&self) -> u32 {
        MAX_CRASHES.max(self.compiler.system().retries())
    }

    /// Fails if the graph is not to be tried again.
    fn count_crash(&mut self, target: &Device, crash: Error) -> Result<()> {
        let most = self.max_crashes();
        let crashes = self.new.crashes.entry(target.name().clone()).or_default();
        *crashes += 1;
        // A graph that has never compiled gets no second chance to take a device down.
        if self.is_first || *crashes >= most { Err(crash) } else { Ok(()) }
    }
}
