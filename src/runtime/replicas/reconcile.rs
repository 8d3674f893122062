//! Brings a function's replicas up to date, through whatever happens to the devices meanwhile.

use std::sync::Arc;

use super::compile::compile;
use super::diff::{NewReplica, ReplicaDiff};
use super::{PreparedFunction, Replica, Replicas};
use crate::device::{Device, DeviceState};
use crate::error::{Code, Error, Result};
use crate::graph::Graph;
use crate::place::Placer;
use crate::runtime::device_snapshot::DeviceSnapshot;
use crate::runtime::recovery::Fallback;
use crate::runtime::variable_store::VariableLocations;

/// A function is blamed after this many crashes in a row while it was compiled for one target. It is then
/// compiled there only for a call with nowhere else to go, which fails if the device crashes again. A
/// user who allows a call more retries than this allows its compilation as many.
const MAX_CRASHES: u32 = 3;

/// Returns the replicas that replace `old`, and an error if that leaves none.
///
/// One replica is added if none is usable, or if the caller `wants_more`. A restart or a drain is waited
/// for only if no replica is usable. The first compilation passes the `graph` with its weights.
pub async fn reconcile(
    function: &Arc<PreparedFunction>,
    old: &Replicas,
    wants_more: bool,
    graph: Option<Graph>,
) -> (Replicas, Result<()>) {
    let mut new = Replicas { crashes: old.crashes.clone(), ..Replicas::default() };
    if old.epoch == function.system().epoch() && old.usable().next().is_some() {
        new.skipped = old.skipped.clone();
    }
    let outcome = place_and_compile(function, old, &mut new, wants_more, graph).await;
    if new.list.is_empty() {
        new.list = old.usable().cloned().collect();
    }
    // A failure matters only if it leaves the calls nowhere to go.
    let outcome = if new.list.is_empty() { outcome } else { Ok(()) };
    (new, outcome)
}

/// Fills `new`, trying one target after another until a replica has been added or there is none to add.
async fn place_and_compile(
    function: &Arc<PreparedFunction>,
    old: &Replicas,
    new: &mut Replicas,
    wants_more: bool,
    mut graph: Option<Graph>,
) -> Result<()> {
    let (is_first, mut first_error) = (graph.is_some(), None);
    loop {
        let placed =
            place(function, old, new, wants_more).await.map_err(|error| match error.code() {
                // The function could be placed before, so it can be placed again when a device joins.
                Code::InvalidArgument if !is_first => {
                    Error::new(Code::Unavailable, error.message())
                }
                _ => error,
            });
        if placed.as_ref().is_err_and(Error::needs_recovery) {
            function.variable_store.recover(Fallback::Host).await?;
            continue;
        }
        let Some((diff, variables)) = placed? else {
            if old.usable().next().is_some() {
                return Ok(());
            }
            function.system().change_after(new.epoch).await?;
            continue;
        };
        (new.list, new.can_grow, new.skipped) = (diff.keep, diff.can_grow, diff.skipped);
        let Some(NewReplica { target, assignment }) = diff.add else {
            return first_error.map_or(Ok(()), Err);
        };

        let devices = assignment.devices.clone();
        match compile(function, graph.take(), assignment, variables).await {
            Ok(Some(executable)) => {
                new.crashes.remove(target.name());
                new.list.push(Replica { executable: Arc::new(executable), target });
                return Ok(());
            }
            Err(crash) if devices.iter().any(|device| device.state() == DeviceState::Crashed) => {
                let crashes = new.crashes.entry(target.name().clone()).or_default();
                *crashes += 1;
                // A function that has never compiled gets no second chance to take a device down.
                if is_first || *crashes >= max_crashes(function) {
                    return Err(crash);
                }
            }
            Err(error) if devices.iter().all(Device::is_serving) => {
                tracing::warn!(%error, target = %target.name(), "a function cannot be compiled there");
                new.skipped.push(target);
                first_error.get_or_insert(error);
            }
            // A device has stopped serving, so the function is placed again.
            Ok(None) | Err(_) => {}
        }
    }
}

/// Places the function's variables and then its nodes on the current devices, and sets `new.epoch`.
/// Returns `None` if nothing can be placed until the devices have changed.
async fn place(
    function: &Arc<PreparedFunction>,
    old: &Replicas,
    new: &mut Replicas,
    wants_more: bool,
) -> Result<Option<(ReplicaDiff, VariableLocations)>> {
    let runtime = &function.variable_store.runtime;
    let current = Vec::from_iter(old.usable().cloned());
    let snapshot = DeviceSnapshot::of(runtime);
    new.epoch = snapshot.epoch;

    let keeps_crashing = |device: &&Device| {
        !current.is_empty() && new.crashes.get(device.name()) >= Some(&max_crashes(function))
    };
    let crashing = snapshot.serving.iter().filter(keeps_crashing);
    let skipped = Vec::from_iter(new.skipped.iter().chain(crashing).cloned());
    let must_wait = current.is_empty() && function.has_stateful_kernels() && may_resume(old);
    let (mut cluster, mut previous) = (None, None);
    if function.workload.is_some() {
        cluster = Some(runtime.describe(&snapshot.serving, false).await);
        previous = old.list.first().map(|replica| replica.executable.placement.clone());
    }

    let function = function.clone();
    let solve = move || {
        if must_wait {
            return Ok(None);
        }
        let variables =
            match function.variable_store.place_variables(&function.usage.used, &snapshot) {
                // A recovery that waits for the function's devices gives the very bits that they gave.
                Err(error) if error.needs_recovery() => {
                    let graph = &function.stripped_graph;
                    let fits = |placer: Placer| placer.place(graph, placer.targets(graph)?[0]);
                    let placed = snapshot.solve(&function.policy, &Default::default(), fits)?;
                    return if placed.is_some() { Err(error) } else { Ok(None) };
                }
                variables => variables?,
            };
        let Some(variables) = variables else { return Ok(None) };
        let diff = |placer: Placer| match function.workload.as_ref().zip(cluster.as_ref()) {
            // Stateful kernels would lose their state if they moved.
            _ if function.has_stateful_kernels() && !current.is_empty() => {
                Ok(ReplicaDiff::unchanged(&current, skipped.clone()))
            }
            Some((workload, cluster)) => ReplicaDiff::by_cost_model(
                &function,
                placer,
                &current,
                skipped.clone(),
                workload,
                cluster,
                previous.as_ref(),
            ),
            None => ReplicaDiff::by_rules(&function, placer, &current, skipped.clone(), wants_more),
        };
        let diff = snapshot.solve(&function.policy, &variables.devices, diff)?;
        Ok(diff.map(|diff| (diff, variables)))
    };
    runtime.system.blocking(solve).await
}

/// Whether some replica's devices are only draining, and so may serve again with its kernels' state.
fn may_resume(replicas: &Replicas) -> bool {
    let is_alive =
        |replica: &Replica| replica.assignment().devices.iter().all(|it| it.check().is_ok());
    replicas.list.iter().any(|replica| is_alive(replica) && !replica.executable.is_outdated())
}

fn max_crashes(function: &PreparedFunction) -> u32 {
    MAX_CRASHES.max(function.system().retries())
}
