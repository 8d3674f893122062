//! Tells whoever is waiting, once, that there may be room now.

use std::sync::{Arc, Weak};

use futures::task::AtomicWaker;
use indexmap::IndexMap;

/// A listener's end. It can be left at any number of places, and keeps nothing alive there.
pub type Bell = Arc<AtomicWaker>;

#[derive(Default)]
pub struct Bells(Option<Box<IndexMap<usize, Weak<AtomicWaker>>>>);

impl Bells {
    pub fn add(&mut self, bell: &Bell) {
        let bells = self.0.get_or_insert_default();
        if bells.len() == bells.capacity() {
            bells.retain(|_, bell| bell.strong_count() > 0);
        }
        bells.insert(Arc::as_ptr(bell).addr(), Arc::downgrade(bell));
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    /// No lock may be held.
    pub fn ring(self) {
        if let Some(bells) = self.0 {
            bells.values().filter_map(Weak::upgrade).for_each(|bell| bell.wake());
        }
    }
}
