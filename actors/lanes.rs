//! A device's places and queues, shared fairly between models.

use std::collections::BTreeMap;

use uuid::Uuid;

/// One model's calls.
struct Lane<W> {
    model: Uuid,
    calls: usize,
    /// In the order of arrival.
    queue: BTreeMap<u64, W>,
    /// Orders the lanes by when they last got a place. A new one comes just before the latest.
    served: u64,
}

/// Only models with a call or a waiter have a lane, so there are few.
pub struct Lanes<W> {
    lanes: Vec<Lane<W>>,
    places: usize,
    /// The most that one model gets. The rest are for others to find free.
    share: usize,
    calls: usize,
    waiting: usize,
    given: u64,
}

impl<W> Lanes<W> {
    pub fn new(places: usize, share: usize) -> Self {
        Self { lanes: Vec::new(), places, share, calls: 0, waiting: 0, given: 0 }
    }

    pub fn waiting(&self) -> usize {
        self.waiting
    }

    fn find(&self, model: Uuid) -> Option<&Lane<W>> {
        self.lanes.iter().find(|lane| lane.model == model)
    }

    fn change<T>(&mut self, model: Uuid, change: impl FnOnce(&mut Lane<W>) -> T) -> T {
        let index = self.lanes.iter().position(|lane| lane.model == model).unwrap_or_else(|| {
            self.lanes.push(Lane { model, calls: 0, queue: BTreeMap::new(), served: self.given });
            self.lanes.len() - 1
        });
        let lane = &mut self.lanes[index];
        let outcome = change(lane);
        if lane.calls == 0 && lane.queue.is_empty() {
            self.lanes.swap_remove(index);
        }
        outcome
    }

    pub fn queued(&self, model: Uuid) -> usize {
        self.find(model).map_or(0, |lane| lane.queue.len())
    }

    /// Whether the model has all the places that it can get.
    pub fn is_full(&self, model: Uuid) -> bool {
        self.calls >= self.share
            && (self.calls >= self.places
                || self.find(model).is_some_and(|lane| lane.calls >= self.share))
    }

    /// How many waiters would be admitted before a new one, or `None` if there is a place for it.
    pub fn ahead(&self, model: Uuid) -> Option<usize> {
        let (calls, own) = self.find(model).map_or((0, 0), |lane| (lane.calls, lane.queue.len()));
        // The lanes take turns, so no other gets more places first than this one does.
        let before: usize = self.lanes.iter().map(|lane| lane.queue.len().min(own)).sum();
        let beyond_share = (calls + own).checked_sub(self.share);
        (self.calls + before).checked_sub(self.places).max(beyond_share)
    }

    pub fn take_place(&mut self, model: Uuid) {
        (self.calls, self.given) = (self.calls + 1, self.given + 2);
        let served = self.given + 1;
        self.change(model, |lane| (lane.calls, lane.served) = (lane.calls + 1, served));
    }

    pub fn free_place(&mut self, model: Uuid) {
        self.calls -= 1;
        self.change(model, |lane| lane.calls -= 1);
    }

    pub fn push(&mut self, model: Uuid, arrival: u64, waiter: W) {
        self.waiting += 1;
        self.change(model, |lane| lane.queue.insert(arrival, waiter));
    }

    pub fn remove(&mut self, model: Uuid, arrival: u64) -> Option<W> {
        self.change(model, |lane| lane.queue.remove(&arrival)).inspect(|_| self.waiting -= 1)
    }

    /// The waiter to admit now: the first of the model with the fewest places.
    pub fn pop(&mut self) -> Option<(Uuid, W)> {
        if self.waiting == 0 || self.calls >= self.places {
            return None;
        }
        let can_go = |lane: &&Lane<W>| !lane.queue.is_empty() && lane.calls < self.share;
        let lane = self.lanes.iter().filter(can_go).min_by_key(|it| (it.calls, it.served))?;
        let (model, arrival) = (lane.model, *lane.queue.keys().next()?);
        self.remove(model, arrival).map(|waiter| (model, waiter))
    }

    /// Every waiter, in the order of arrival.
    pub fn drain(&mut self) -> impl Iterator<Item = W> + use<W> {
        let mut all = BTreeMap::new();
        self.lanes.iter_mut().for_each(|lane| all.append(&mut lane.queue));
        self.lanes.retain(|lane| lane.calls > 0);
        self.waiting = 0;
        all.into_values()
    }
}
