//! The cell behind a variable or table that some function writes.
//!
//! Writes take turns, and each holds `writer` throughout. Reads take only the lock of the contents,
//! which no write holds for long: see `kernels/state/access.rs`.

use std::any::Any;
use std::sync::Arc;

use parking_lot::{Mutex, RwLock};

use super::Tensor;

pub struct Variable {
    pub name: String,
    pub writer: Mutex<()>,
    pub contents: RwLock<Contents>,
    /// A write holds this while the contents have its patch.
    pub patching: Mutex<()>,
}

#[derive(Default)]
pub struct Contents {
    /// The value, or `None` until it is first assigned. No write changes a tensor that a reader
    /// holds.
    pub value: Option<Tensor>,
    /// A write that has taken effect, and is still being copied into the value. A reader must lay it
    /// over the value, or wait until it has gone.
    pub patch: Option<Arc<dyn Any + Send + Sync>>,
}

impl Variable {
    pub fn unassigned(name: &str) -> Arc<Self> {
        let (writer, contents, patching) = Default::default();
        Arc::new(Self { name: name.to_owned(), writer, contents, patching })
    }

    pub fn has_value(&self) -> bool {
        self.contents.read().value.is_some()
    }

    /// The whole value. This may wait for a patch.
    pub fn get(&self) -> Option<Tensor> {
        loop {
            if let Contents { value, patch: None } = &*self.contents.read() {
                return value.clone();
            }
            drop(self.patching.lock());
        }
    }

    /// Sets the value after any write in progress, and returns the old one.
    pub fn replace(&self, value: Option<Tensor>) -> Option<Tensor> {
        let _writer = self.writer.lock();
        std::mem::replace(&mut self.contents.write().value, value)
    }
}
