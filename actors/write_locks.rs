//! Orders the calls that write one model's variables, so that a journal of them can be replayed.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::task::{Wake, Waker};

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::oneshot;

use super::admission::{CapacityWaker, CapacityWakers, QueuePolicy};
use super::request::CallRequest;
use super::system_handle::SystemHandle;
use crate::error::error;

/// What is done with one variable.
#[derive(Clone, Copy, PartialEq)]
pub enum Use {
    Read,
    /// Additions whose sum is not looked at, and which can therefore go in any order.
    Add,
    Write,
}

/// The variables that a call uses, by name.
pub type Footprint = BTreeMap<String, Use>;

#[derive(Clone)]
pub struct Claim {
    pub footprint: Arc<Footprint>,
    /// Whether the holder must have its variables to itself. Claims that need no order share theirs
    /// with each other.
    pub is_ordered: bool,
}

impl Claim {
    fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.footprint, &other.footprint) && self.is_ordered == other.is_ordered
    }

    fn conflicts_with(&self, other: &Self) -> bool {
        let conflicts = |(name, own): (&String, &Use)| match (own, other.footprint.get(name)) {
            (_, None) | (Use::Read, Some(Use::Read)) => false,
            (Use::Add, Some(Use::Add)) => self.is_ordered != other.is_ordered,
            _ => true,
        };
        (self.is_ordered || other.is_ordered) && self.footprint.iter().any(conflicts)
    }
}

/// Grants claims that conflict in the order of their arrival, and any others at once.
#[derive(Default)]
pub struct WriteLocks(Mutex<LockTable>);

#[derive(Default)]
struct LockTable {
    /// One group for each claim that is held or wanted, so that no step takes longer with more calls.
    groups: Vec<Group>,
    arrivals: u64,
    /// Whether some thread is granting locks. Allowing only one keeps the order, and the stack flat.
    is_granting: bool,
    wakers: CapacityWakers,
}

struct Group {
    claim: Claim,
    /// Whether the claim is a function's. Snapshots and the like take no room from calls.
    is_of_calls: bool,
    holders: usize,
    /// The waiters, by their arrival.
    waiting: BTreeMap<u64, OnLock>,
}

type OnLock = Box<dyn FnOnce(WriteLock) + Send>;

impl LockTable {
    fn is_free(&self, claim: &Claim, arrival: u64) -> bool {
        let is_ahead = |group: &&Group| {
            group.holders > 0 || group.waiting.keys().next().is_some_and(|&it| it < arrival)
        };
        !self.groups.iter().filter(is_ahead).any(|group| group.claim.conflicts_with(claim))
    }

    fn group(&mut self, claim: &Claim) -> &mut Group {
        match self.groups.iter().position(|group| group.claim.is(claim)) {
            Some(index) => &mut self.groups[index],
            None => self.groups.push_mut(Group {
                claim: claim.clone(),
                is_of_calls: true,
                holders: 0,
                waiting: BTreeMap::new(),
            }),
        }
    }

    /// The calls that a claim would wait for.
    fn calls_ahead(&self, claim: &Claim) -> usize {
        let groups =
            self.groups.iter().filter(|it| it.is_of_calls && it.claim.conflicts_with(claim));
        groups.map(|group| group.holders + group.waiting.len()).sum()
    }

    /// Takes the earliest waiter that nothing stands in the way of, and counts it as a holder.
    fn pop(&mut self) -> Option<(Claim, OnLock)> {
        let firsts = self.groups.iter().enumerate();
        let firsts = firsts.filter_map(|(index, it)| Some((*it.waiting.keys().next()?, index)));
        let (_, index) =
            firsts.filter(|&(arrival, it)| self.is_free(&self.groups[it].claim, arrival)).min()?;
        let group = &mut self.groups[index];
        group.holders += 1;
        Some((group.claim.clone(), group.waiting.pop_first()?.1))
    }
}

/// A claim that has been granted. Dropping the lock releases it.
pub struct WriteLock {
    locks: Arc<WriteLocks>,
    pub claim: Claim,
}

impl Drop for WriteLock {
    fn drop(&mut self) {
        let mut table = self.locks.0.lock();
        table.group(&self.claim).holders -= 1;
        self.locks.grant(table);
    }
}

/// A waiter's place in the queue. As a call's cancellation waker, it leaves the queue when woken.
struct QueueEntry {
    locks: Weak<WriteLocks>,
    arrival: u64,
}

impl Wake for QueueEntry {
    fn wake(self: Arc<Self>) {
        let Some(locks) = self.locks.upgrade() else { return };
        let mut table = locks.0.lock();
        let _dropped_unlocked =
            table.groups.iter_mut().find_map(|group| group.waiting.remove(&self.arrival));
        locks.grant(table);
    }
}

struct WakeOnDrop(Waker);

impl Drop for WakeOnDrop {
    fn drop(&mut self) {
        self.0.wake_by_ref();
    }
}

impl WriteLocks {
    /// Fails with the number of calls that are ahead.
    fn try_lock(self: &Arc<Self>, claim: &Claim) -> Result<WriteLock, usize> {
        let mut table = self.0.lock();
        if !table.is_free(claim, u64::MAX) {
            return Err(table.calls_ahead(claim));
        }
        table.group(claim).holders += 1;
        Ok(WriteLock { locks: self.clone(), claim: claim.clone() })
    }

    /// Numbers a waiter, and returns the waker that takes it out of the queue.
    fn arrive(self: &Arc<Self>) -> (u64, Waker) {
        let mut table = self.0.lock();
        table.arrivals += 1;
        let entry = QueueEntry { locks: Arc::downgrade(self), arrival: table.arrivals };
        (table.arrivals, Arc::new(entry).into())
    }

    fn queue(self: &Arc<Self>, claim: &Claim, arrival: u64, is_call: bool, on_lock: OnLock) {
        let mut table = self.0.lock();
        let group = table.group(claim);
        group.is_of_calls = is_call;
        group.waiting.insert(arrival, on_lock);
        self.grant(table);
    }

    /// Grants all that can be granted, and unlocks the table.
    fn grant<'a>(self: &'a Arc<Self>, mut table: MutexGuard<'a, LockTable>) {
        if !std::mem::replace(&mut table.is_granting, true) {
            while let Some((claim, on_lock)) = table.pop() {
                let lock = WriteLock { locks: self.clone(), claim };
                MutexGuard::unlocked(&mut table, || on_lock(lock));
            }
            table.is_granting = false;
        }
        table.groups.retain(|group| group.holders > 0 || !group.waiting.is_empty());
        let wakers = std::mem::take(&mut table.wakers);
        drop(table);
        wakers.wake_all();
    }

    pub async fn lock(self: &Arc<Self>, claim: Claim) -> WriteLock {
        let ((sender, granted), (arrival, give_up)) = (oneshot::channel(), self.arrive());
        let _give_up = WakeOnDrop(give_up);
        self.queue(&claim, arrival, false, Box::new(|lock| drop(sender.send(lock))));
        granted.await.expect("only this future takes its waiter out of the queue")
    }

    /// How many of the locks that are held cover the variable.
    pub fn holders(&self, variable: &str) -> usize {
        let table = self.0.lock();
        let groups = table.groups.iter().filter(|it| it.claim.footprint.contains_key(variable));
        groups.map(|group| group.holders).sum()
    }
}

impl SystemHandle {
    /// Returns the request if it has got the lock at once. Otherwise the request goes back to its
    /// router when it has the lock. Waiting counts as being in flight, and then as queueing.
    pub fn lock_for(
        &self,
        locks: &Arc<WriteLocks>,
        claim: Claim,
        mut request: CallRequest,
    ) -> Option<CallRequest> {
        request.write_lock = None;
        let ahead = match locks.try_lock(&claim) {
            Ok(lock) => {
                request.write_lock = Some(lock);
                return Some(request);
            }
            Err(ahead) => ahead,
        };
        let limit = match request.queue_policy {
            QueuePolicy::NoWait => self.capacity.in_flight,
            QueuePolicy::Bounded => self.capacity.in_flight.saturating_add(self.capacity.queued),
            QueuePolicy::Unbounded => usize::MAX,
        };
        if ahead >= limit {
            let error = error!(
                ResourceExhausted,
                "{ahead} calls that write the same variables are ahead; retry later, or raise max_in_flight or max_queued"
            );
            request.fail(error.into_overload());
            return None;
        }
        request.set_alarm(&self.host);
        let (call, (arrival, give_up)) = (request.call_handle(), locks.arrive());
        call.on_cancel(&give_up);
        let resume = |lock| {
            request.write_lock = Some(lock);
            request.reroute();
        };
        locks.queue(&claim, arrival, true, Box::new(resume));
        if call.is_cancelled() {
            give_up.wake();
        }
        None
    }

    /// Whether a call with this claim would count as in flight, and not as queueing. If not, `waker`
    /// is woken when that may have changed.
    pub fn has_room_at(&self, locks: &WriteLocks, claim: &Claim, waker: &CapacityWaker) -> bool {
        let mut table = locks.0.lock();
        let has_queue = table.groups.iter().any(|group| !group.waiting.is_empty());
        let is_full = has_queue && table.calls_ahead(claim) >= self.capacity.in_flight;
        if is_full {
            table.wakers.add(waker);
        }
        !is_full
    }
}
