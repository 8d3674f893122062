//! Wakes the tasks that wait for a device or a batcher to have capacity.

use std::sync::{Arc, Weak};

use futures::task::AtomicWaker;
use indexmap::IndexMap;

/// A waiting task's waker. It can be registered in any number of [`CapacityWakers`], which hold it
/// weakly and wake it once.
pub type CapacityWaker = Arc<AtomicWaker>;

#[derive(Default)]
pub struct CapacityWakers(Option<Box<IndexMap<usize, Weak<AtomicWaker>>>>);

impl CapacityWakers {
    pub fn add(&mut self, waker: &CapacityWaker) {
        let wakers = self.0.get_or_insert_default();
        if wakers.len() == wakers.capacity() {
            wakers.retain(|_, waker| waker.strong_count() > 0);
        }
        wakers.insert(Arc::as_ptr(waker).addr(), Arc::downgrade(waker));
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    /// The caller must hold no lock.
    pub fn wake_all(self) {
        if let Some(wakers) = self.0 {
            wakers.values().filter_map(Weak::upgrade).for_each(|waker| waker.wake());
        }
    }
}
