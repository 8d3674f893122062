//! The cell behind a variable that some function writes.

use std::sync::Arc;

use parking_lot::Mutex;

use super::Tensor;

pub struct Variable {
    pub name: String,
    /// The value, or `None` until it is first assigned. No write changes a tensor that a reader
    /// holds.
    pub value: Mutex<Option<Tensor>>,
}

impl Variable {
    pub fn unassigned(name: &str) -> Arc<Self> {
        Arc::new(Self { name: name.to_owned(), value: Mutex::new(None) })
    }
}
