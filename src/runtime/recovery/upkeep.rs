//! Keeps a journal short, by fetching the variables or by replaying its entries on the host.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::Fallback;
use crate::actors::simulator::ModelEvent;
use crate::actors::{Claim, Footprint, Use};
use crate::device::Pending;
use crate::error::Result;
use crate::runtime::variable_store::VariableStore;
use crate::runtime::variable_store::journal::{Journal, SavedValue, Upkeep, exclusive};

/// How often a snapshot is begun again because a connection broke under it.
const MAX_INTERRUPTIONS: u32 = 3;

impl VariableStore {
    pub(super) fn own_journal(&self) -> &Journal {
        self.journal.as_ref().expect("only a store with a journal is kept up or recovered")
    }

    /// Starts whatever upkeep is due, in the background.
    pub fn keep_up(self: &Arc<Self>) {
        let Some(upkeep) = self.journal.as_ref().and_then(|it| it.log().begin_upkeep()) else {
            return;
        };
        let store = self.clone();
        self.runtime.system.host.spawn(async move {
            let outcome = match upkeep {
                Upkeep::Snapshot => store.clone().snapshot_for(Arc::default(), true).await,
                Upkeep::Compaction => store.clone().compact().await,
            };
            store.own_journal().log().end_upkeep(upkeep, outcome.is_err());
            if let (Err(error), Ok(())) = (outcome, store.runtime.system.check()) {
                tracing::warn!(model = ?store.label.name, %error, "cannot shorten the journal");
            }
        });
    }

    /// Takes a snapshot, unless the journal can take a call with this footprint by then. With
    /// `must_empty`, the journal must have no entries either.
    pub(super) fn take_snapshot(
        self: &Arc<Self>,
        wanted: Arc<Footprint>,
        must_empty: bool,
    ) -> Pending<()> {
        self.runtime.system.detached(self.clone().snapshot_for(wanted, must_empty))
    }

    async fn snapshot_for(self: Arc<Self>, wanted: Arc<Footprint>, must_empty: bool) -> Result<()> {
        let (journal, mut interruptions) = (self.own_journal(), 0);
        let _only_one = journal.snapshotting.lock().await;
        loop {
            let footprint = {
                let log = journal.log();
                if log.can_take(&wanted) && (log.is_empty() || !must_empty) {
                    return Ok(());
                }
                exclusive(log.footprint().keys().chain(wanted.keys()).cloned())
            };
            let _lock =
                journal.locks.lock(Claim { footprint: footprint.clone(), is_ordered: true }).await;
            let (store, standby) = (self.clone(), journal.standby.clone().lock_owned().await);
            let copy = move || {
                let _standby = standby;
                store.copy_locked(&footprint)
            };
            match self.runtime.system.blocking(copy).await {
                Ok(true) => return Ok(()),
                Ok(false) => {}
                Err(error) if error.needs_recovery() => self.recover(Fallback::Host).await?,
                Err(error) if error.is_interruption() && interruptions < MAX_INTERRUPTIONS => {
                    interruptions += 1
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Returns `false` if a call has used more than the locked variables meanwhile. This blocks.
    fn copy_locked(&self, locked: &Footprint) -> Result<bool> {
        let (journal, host) = (self.own_journal(), &self.runtime.system.host);
        let log = journal.log();
        if !log.footprint().keys().all(|name| locked.contains_key(name)) {
            return Ok(false);
        }
        let is_written =
            |name: &String| log.footprint().get(name).is_some_and(|it| *it != Use::Read);
        let changed = locked.keys().filter(|name| is_written(name) || !log.is_exact_for(name));
        let (changed, count) = (BTreeSet::from_iter(changed.cloned()), log.len());
        drop(log);

        let start = host.now();
        let copies = self.copy_off_devices(&changed)?;
        let has_values = copies.values().any(|it| matches!(it.value, SavedValue::Value(_)));
        let _freed_unlocked =
            journal.log().take_snapshot(copies, (count, locked), host.now() - start);
        if has_values {
            host.record_model(&self.label, ModelEvent::Snapshot);
        }
        Ok(true)
    }

    async fn compact(self: Arc<Self>) -> Result<()> {
        let (store, mut standby) =
            (self.clone(), self.own_journal().standby.clone().lock_owned().await);
        let compact = move || {
            standby.replay(&store, store.own_journal(), true)?;
            store.own_journal().log().note_compaction();
            store.runtime.system.host.record_model(&store.label, ModelEvent::Compacted);
            Ok(())
        };
        self.runtime.system.blocking(compact).await
    }
}
