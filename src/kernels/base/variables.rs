//! The variables that a model's functions write.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::tensor::Tensor;

pub struct Variable {
    pub name: String,
    /// `None` until it is first assigned. A write replaces the tensor, so a read is a snapshot.
    pub value: Mutex<Option<Tensor>>,
}

/// One model's variables on one device. Kernels look them up when they are built.
#[derive(Default)]
pub struct Variables(Mutex<HashMap<String, Arc<Variable>>>);

impl Variables {
    pub fn get_or_create(&self, name: String) -> Arc<Variable> {
        let create =
            |name: &String| Arc::new(Variable { name: name.clone(), value: Mutex::new(None) });
        self.0.lock().entry(name).or_insert_with_key(create).clone()
    }
}
