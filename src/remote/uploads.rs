//! Weights and tables that never change.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use siphasher::sip128::{Hasher128, SipHasher13};
use uuid::Uuid;

use super::Session;
use super::value::Value;
use crate::error::Result;
use crate::kernels::Table;
use crate::tensor::Tensor;

/// A session's constants by their contents, so that each is sent once however many functions use it.
pub struct Uploads {
    key: [u8; 16],
    known: Mutex<HashMap<u128, Weak<Value>>>,
}

impl Default for Uploads {
    fn default() -> Self {
        Self { key: Uuid::new_v4().into_bytes(), known: Mutex::default() }
    }
}

impl Uploads {
    fn digest(&self, device: &str, is_table: bool, parts: &[Tensor]) -> u128 {
        let mut hasher = SipHasher13::new_with_key(&self.key);
        (device, is_table).hash(&mut hasher);
        for part in parts {
            let strings = part.as_slice::<Vec<u8>>().ok();
            (part.dtype(), part.shape(), part.raw().ok(), strings).hash(&mut hasher);
        }
        hasher.finish128().as_u128()
    }
}

impl Session {
    /// A tensor or a table that never changes.
    pub(super) async fn constant(
        self: &Arc<Self>,
        device: &Arc<str>,
        value: &Tensor,
    ) -> Result<Arc<Value>> {
        let table = value.opaque::<Table>();
        let parts =
            table.map_or_else(|| Ok(vec![value.clone()]), |table| table.export().map(Vec::from))?;
        let digest = self.uploads.digest(device, table.is_some(), &parts);
        let known = self.uploads.known.lock().get(&digest).and_then(Weak::upgrade);
        if let Some(known) = known {
            return Ok(known);
        }
        let new = Arc::new(match table {
            Some(table) => Value::table(self.clone(), table).await?,
            None => Value::put(self.clone(), device.clone(), value.clone()).await?,
        });
        let mut known = self.uploads.known.lock();
        if known.len() == known.capacity() {
            known.retain(|_, value| value.strong_count() > 0);
        }
        known.insert(digest, Arc::downgrade(&new));
        Ok(new)
    }
}
