//! A variable on its device.

use std::sync::Arc;

use futures::executor::block_on;

use crate::device::{Device, Registration, VariableLease};
use crate::error::Result;
use crate::graph::Node;
use crate::kernels::Table;
use crate::tensor::{Arena, Tensor, Variable};

pub struct PlacedVariable {
    pub registration: Registration,
    pub cell: Arc<Variable>,
    pub lease: Arc<VariableLease>,
}

impl PlacedVariable {
    pub fn device(&self) -> &Device {
        self.registration.device()
    }

    /// Whether the variable's device has neither crashed nor been removed.
    pub fn is_intact(&self) -> bool {
        self.device().check().is_ok()
    }

    pub fn read(&self) -> Result<Option<Tensor>> {
        let contents = self.cell.get();
        match contents.as_ref().and_then(Tensor::device_buffer) {
            Some(variable) => block_on(variable.clone().fetch()),
            None => Ok(contents),
        }
    }
}

impl Drop for PlacedVariable {
    fn drop(&mut self) {
        self.lease.end();
        // Programs that were compiled for this device hold the cell for a while yet, so it is
        // emptied now.
        self.cell.replace(None);
    }
}

/// Makes what a variable's cell on that device must hold for the variable to have this value.
pub fn contents_for(
    device: &Device,
    handle: &Node,
    value: Option<Tensor>,
) -> Result<Option<Tensor>> {
    match device.store() {
        Some(store) => block_on(store.create(handle, value)).map(Some),
        None => {
            let arena = &mut Arena::for_weights(device.memory().clone());
            value.map(|value| Table::copy_value(&value, arena)).transpose()
        }
    }
}
