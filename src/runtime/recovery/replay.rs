//! Brings lost variables back: replays the journal on its snapshot, where no call can see it.

use std::sync::Arc;

use tokio::sync::OwnedMutexGuard;

use crate::actors::Access;
use crate::actors::simulator::ModelEvent;
use crate::device::{Argument, Pending};
use crate::error::{Code, Error, Result, ensure, error};
use crate::runtime::replicas::{PreparedFunction, ReplicaSet};
use crate::runtime::variable_store::journal::{Action, Entry, SavedValues, variables_of};
use crate::runtime::variable_store::{Losses, Standby, VariableStore, VariableValues};

/// After this many failed replays on devices the host takes over, if it can. If it cannot, an entry
/// that has failed this often in a row is never tried again.
const MAX_FAILURES: usize = 3;
/// Replays that fail at different entries, as under a series of crashes, are tried this often.
const MAX_ATTEMPTS: usize = 10;

/// What replays the journal if no device can.
#[derive(Clone, Copy, PartialEq)]
pub enum Fallback {
    /// Nothing does, since nobody needs the values yet.
    None,
    Host,
}

struct ReplayFailure {
    error: Error,
    /// The position of the entry whose call failed, if one did.
    entry: Option<usize>,
}

impl From<Error> for ReplayFailure {
    fn from(error: Error) -> Self {
        Self { error, entry: None }
    }
}

impl ReplayFailure {
    fn is_crash(&self) -> bool {
        matches!(self.error.code(), Code::Unavailable | Code::DataLoss)
    }
}

impl VariableStore {
    /// Brings back every variable that can be. After an error, a later recovery may still succeed.
    pub fn recover(self: &Arc<Self>, fallback: Fallback) -> Pending<()> {
        let store = self.clone();
        self.runtime.system.detached(async move {
            let (journal, host) = (store.own_journal(), &store.runtime.system.host);
            let _only_one = journal.recovering.lock().await;
            let losses = store.blocking(|store| Ok(store.losses())).await?;
            if losses == Losses::default() {
                return Ok(());
            }
            host.record_model(&store.label, ModelEvent::Recovering);
            let outcome = store.bring_back(losses, fallback).await;
            journal.log().recoveries += u64::from(outcome.is_ok());
            host.record_model(&store.label, ModelEvent::Recovered(outcome.as_ref().err()));
            match &outcome {
                Ok(()) => tracing::info!(model = ?store.label.name, "recovered the model's state"),
                Err(error) => tracing::warn!(model = ?store.label.name, %error, "cannot recover the model's state"),
            }
            outcome
        })
    }

    async fn bring_back(self: &Arc<Self>, losses: Losses, fallback: Fallback) -> Result<()> {
        if losses.has_stranded {
            let store = self.clone();
            let rescue = move || {
                store.rescue_stranded();
                Ok(())
            };
            self.runtime.system.between_runs(self.barrier.clone(), Access::Read, rescue).await?;
        }
        loop {
            let standby = self.own_journal().standby.clone().lock_owned().await;
            if !self.blocking(|store| Ok(store.restore_from_snapshot(store.own_journal()))).await? {
                return Ok(());
            }
            self.replay(standby, fallback).await?;
        }
    }

    /// Empties the journal into its snapshot. Devices are preferred, since they give the bits that they
    /// gave before, and since the host may be far slower.
    async fn replay(
        self: &Arc<Self>,
        mut standby: OwnedMutexGuard<Standby>,
        fallback: Fallback,
    ) -> Result<()> {
        let (entries, is_host_ahead) = {
            let log = self.own_journal().log();
            (log.entries(), log.is_compacted() && !log.is_standby_slow)
        };
        let host_can = entries.iter().all(|entry| entry.can_replay_on_host());
        let only_sets = entries.iter().all(|entry| matches!(entry.action, Action::Set(_)));
        let mut failures = Vec::<ReplayFailure>::new();
        let attempts = match host_can {
            true if is_host_ahead || only_sets => 0,
            true => MAX_FAILURES,
            false => MAX_ATTEMPTS,
        };
        while failures.len() < attempts {
            let failure = match self.replay_on_devices(&entries).await {
                Ok(values) => {
                    let freed = self.own_journal().log().advance(values, entries.len());
                    self.runtime.system.host.spawn_blocking(|| drop((freed, entries)));
                    return Ok(());
                }
                Err(failure) => failures.push_mut(failure),
            };
            let (entry, code) = (failure.entry, failure.error.code());
            let is_worth_repeating =
                failure.is_crash() || (entry.is_some() && code != Code::ResourceExhausted);
            let repeats = failures.iter().rev().take_while(|it| it.entry == entry).count();
            if !host_can && entry.is_some() && is_worth_repeating && repeats == MAX_FAILURES {
                let cause = failures[failures.len() - 1].error.message();
                let reason = format!(
                    "a call that wrote it failed {repeats} times as it was replayed ({cause})"
                );
                let _freed_unlocked = self.own_journal().log().give_up(reason);
                return Ok(());
            }
            if !is_worth_repeating {
                break;
            }
        }
        match failures.pop() {
            Some(ReplayFailure { error, .. }) if !host_can || fallback == Fallback::None => {
                Err(for_now(&error))
            }
            _ => {
                let replay = move |store: &Self| standby.replay(store, store.own_journal(), false);
                self.blocking(replay).await.map_err(|error| for_now(&error))
            }
        }
    }

    async fn replay_on_devices(
        self: &Arc<Self>,
        entries: &[Arc<Entry>],
    ) -> Result<SavedValues, ReplayFailure> {
        let names = variables_of(entries);
        let values = self.own_journal().log().values(&names);
        let scratch = self.blocking(|store| Ok(store.scratch_copy(values))).await?;
        let mut compiled = Vec::new();
        let outcome = async {
            for (position, entry) in entries.iter().enumerate() {
                scratch.apply(entry, position, &mut compiled).await?;
            }
            let copy = move |scratch: &Self| {
                let copies = scratch.copy_off_devices(&names)?;
                ensure!(
                    copies.len() == names.len(),
                    DataLoss,
                    "a device crashed during the replay"
                );
                Ok(copies.into_iter().map(|(name, copied)| (name, copied.value)).collect())
            };
            Ok(scratch.blocking(copy).await?)
        };
        let outcome = outcome.await;
        let free = move || {
            drop((compiled, scratch));
            Ok(())
        };
        // The devices need the room back before the variables are placed again.
        let _ = self.runtime.system.blocking(free).await;
        outcome
    }

    async fn apply(
        self: &Arc<Self>,
        entry: &Entry,
        position: usize,
        compiled: &mut Vec<Arc<ReplicaSet>>,
    ) -> Result<(), ReplayFailure> {
        let (source, arguments, fails) = match &entry.action {
            Action::Call { function, arguments, fails, .. } => (function, arguments, *fails),
            Action::Set(saved) => {
                let (saved, mut values) = (saved.clone(), VariableValues::new());
                let set = move |store: &Self| {
                    store.assign_saved(&saved, &mut values)?;
                    store.assign(values)
                };
                return Ok(self.blocking(set).await?);
            }
        };
        let function = match compiled.iter().find(|it| Arc::ptr_eq(&it.prepared().source, source)) {
            Some(known) => known.clone(),
            None => {
                let (variable_store, source) = (self.clone(), source.clone());
                let prepared = PreparedFunction { variable_store, source, workload: None };
                compiled.push_mut(ReplicaSet::compile(prepared, None).await?).clone()
            }
        };
        let arguments = arguments.iter().cloned().map(Argument::Tensor).collect();
        match self.runtime.system.replay(&source.name, arguments, false, function).await {
            Err(error) if fails && error.code() == Code::InvalidArgument => Ok(()),
            // The variables were lost between two calls, which is the fault of neither.
            Err(error) if error.code() == Code::DataLoss => Err(error.into()),
            Err(error) => Err(ReplayFailure { error, entry: Some(position) }),
            Ok(_) => Ok(()),
        }
    }
}

/// The error of a recovery that has failed, and has lost nothing.
fn for_now(cause: &Error) -> Error {
    let message =
        format!("the model's state is kept, but cannot be recovered now: {}", cause.message());
    match cause.code() {
        Code::ResourceExhausted => error!(ResourceExhausted, "{message}"),
        _ => error!(Unavailable, "{message}"),
    }
}
