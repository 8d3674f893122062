//! A device's constants by their contents, so that each is copied there once however many functions
//! use it.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use siphasher::sip128::{Hasher128, SipHasher13};
use uuid::Uuid;

use crate::tensor::Tensor;

pub(crate) struct Uploads<T> {
    key: [u8; 16],
    known: Mutex<HashMap<u128, Weak<T>>>,
}

impl<T> Default for Uploads<T> {
    fn default() -> Self {
        Self { key: Uuid::new_v4().into_bytes(), known: Mutex::default() }
    }
}

impl<T> Uploads<T> {
    /// Hashes a constant. `kind` is whatever else tells two constants apart.
    pub fn digest(&self, kind: impl Hash, parts: &[Tensor]) -> u128 {
        let mut hasher = SipHasher13::new_with_key(&self.key);
        kind.hash(&mut hasher);
        for part in parts {
            let strings = part.as_slice::<Vec<u8>>().ok();
            (part.dtype(), part.shape(), part.raw().ok(), strings).hash(&mut hasher);
        }
        hasher.finish128().as_u128()
    }

    pub fn get(&self, digest: u128) -> Option<Arc<T>> {
        self.known.lock().get(&digest).and_then(Weak::upgrade)
    }

    pub fn insert(&self, digest: u128, value: &Arc<T>) {
        let mut known = self.known.lock();
        if known.len() == known.capacity() {
            known.retain(|_, value| value.strong_count() > 0);
        }
        known.insert(digest, Arc::downgrade(value));
    }
}
