//! A device's permits and queues, shared fairly between models.

use std::collections::BTreeMap;

use uuid::Uuid;

/// One model's calls.
struct ModelQueue<W> {
    model: Uuid,
    calls: usize,
    /// The waiters, by order of arrival.
    queue: BTreeMap<u64, W>,
    /// Orders the models by when they last got a permit. A new model comes just before the latest.
    served: u64,
}

/// Only models with a call or a waiter have a queue, so a linear search is enough.
pub struct ModelQueues<W> {
    queues: Vec<ModelQueue<W>>,
    /// While `queues` is empty, all calls belong to this model. That spares the usual call the cost
    /// of passing a queue from core to core.
    sole: Uuid,
    permits: usize,
    /// The most permits that one model gets. The rest stay free for other models.
    share: usize,
    calls: usize,
    waiting: usize,
    given: u64,
}

impl<W> ModelQueues<W> {
    pub fn new(permits: usize, share: usize) -> Self {
        Self {
            queues: Vec::new(),
            sole: Uuid::nil(),
            permits,
            share,
            calls: 0,
            waiting: 0,
            given: 0,
        }
    }

    pub fn waiting(&self) -> usize {
        self.waiting
    }

    fn find(&self, model: Uuid) -> Option<&ModelQueue<W>> {
        self.queues.iter().find(|entry| entry.model == model)
    }

    fn calls_of(&self, model: Uuid) -> usize {
        match self.queues.is_empty() && self.sole == model {
            true => self.calls,
            false => self.find(model).map_or(0, |entry| entry.calls),
        }
    }

    fn change<T>(&mut self, model: Uuid, change: impl FnOnce(&mut ModelQueue<W>) -> T) -> T {
        if self.queues.is_empty() && self.calls > 0 {
            let (calls, served) = (self.calls, self.given + 1);
            self.queues.push(ModelQueue {
                model: self.sole,
                calls,
                queue: BTreeMap::new(),
                served,
            });
        }
        let index =
            self.queues.iter().position(|entry| entry.model == model).unwrap_or_else(|| {
                self.queues.push(ModelQueue {
                    model,
                    calls: 0,
                    queue: BTreeMap::new(),
                    served: self.given,
                });
                self.queues.len() - 1
            });
        let entry = &mut self.queues[index];
        let outcome = change(entry);
        if entry.calls == 0 && entry.queue.is_empty() {
            self.queues.swap_remove(index);
        }
        outcome
    }

    pub fn queued(&self, model: Uuid) -> usize {
        self.find(model).map_or(0, |entry| entry.queue.len())
    }

    /// Whether the model has all the permits that it can get.
    pub fn is_full(&self, model: Uuid) -> bool {
        self.calls >= self.permits || self.calls_of(model) >= self.share
    }

    /// How many waiters would be admitted before a new call, or `None` if there is a permit for it.
    pub fn ahead(&self, model: Uuid) -> Option<usize> {
        let (calls, own) = (self.calls_of(model), self.queued(model));
        // The models are served in rotation, so no other gets more permits first than this model
        // does.
        let before: usize = self.queues.iter().map(|entry| entry.queue.len().min(own)).sum();
        let beyond_share = (calls + own).checked_sub(self.share);
        (self.calls + before).checked_sub(self.permits).max(beyond_share)
    }

    pub fn acquire(&mut self, model: Uuid) {
        if !self.queues.is_empty() || (self.calls > 0 && self.sole != model) {
            let served = self.given + 3;
            self.change(model, |entry| (entry.calls, entry.served) = (entry.calls + 1, served));
            self.given += 2;
        } else if self.sole != model {
            self.sole = model;
        }
        self.calls += 1;
    }

    pub fn release(&mut self, model: Uuid) {
        if !self.queues.is_empty() {
            self.change(model, |entry| entry.calls -= 1);
        }
        self.calls -= 1;
    }

    pub fn push(&mut self, model: Uuid, arrival: u64, waiter: W) {
        self.waiting += 1;
        self.change(model, |entry| entry.queue.insert(arrival, waiter));
    }

    pub fn remove(&mut self, model: Uuid, arrival: u64) -> Option<W> {
        self.change(model, |entry| entry.queue.remove(&arrival)).inspect(|_| self.waiting -= 1)
    }

    /// Removes the waiter to admit now: the first of the model that has the fewest permits.
    pub fn pop(&mut self) -> Option<(Uuid, W)> {
        if self.waiting == 0 || self.calls >= self.permits {
            return None;
        }
        let can_go = |entry: &&ModelQueue<W>| !entry.queue.is_empty() && entry.calls < self.share;
        let entry = self.queues.iter().filter(can_go).min_by_key(|it| (it.calls, it.served))?;
        let (model, arrival) = (entry.model, *entry.queue.keys().next()?);
        self.remove(model, arrival).map(|waiter| (model, waiter))
    }

    /// Removes every waiter, in the order of arrival.
    pub fn drain(&mut self) -> impl Iterator<Item = W> + use<W> {
        let mut all = BTreeMap::new();
        self.queues.iter_mut().for_each(|entry| all.append(&mut entry.queue));
        self.queues.retain(|entry| entry.calls > 0);
        self.waiting = 0;
        all.into_values()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_place_goes_to_the_model_with_the_fewest_and_none_is_left_idle() {
        let (mut queues, mut random) = (ModelQueues::new(4, 3), fastrand::Rng::with_seed(1));
        let (mut running, mut waiting) = (Vec::new(), Vec::new());
        let count = |calls: &[Uuid], model| calls.iter().filter(|&&it| it == model).count();
        for arrival in 0..5000 {
            let model = Uuid::from_u128(random.u128(1..4));
            if random.u8(..20) < 11 && !running.is_empty() {
                queues.release(running.swap_remove(random.usize(..running.len())));
            } else if queues.ahead(model).is_none() {
                queues.acquire(model);
                running.push(model);
            } else {
                queues.push(model, arrival, ());
                waiting.push(model);
            }
            while let Some((next, ())) = queues.pop() {
                assert!(waiting.iter().all(|&it| count(&running, it) >= count(&running, next)));
                waiting.remove(waiting.iter().position(|&it| it == next).unwrap());
                queues.acquire(next);
                running.push(next);
            }
            let is_full = |model| running.len() == 4 || count(&running, model) == 3;
            assert!(running.len() <= 4 && count(&running, model) <= 3);
            assert!(waiting.iter().all(|&model| is_full(model)));
            assert_eq!(queues.is_full(model), is_full(model));
        }
    }
}
