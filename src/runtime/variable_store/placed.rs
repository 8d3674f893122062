//! A variable on its device.

use std::sync::Arc;

use futures::executor::block_on;

use crate::device::{Device, Pending, Registration, VariableLease};
use crate::error::Result;
use crate::graph::Node;
use crate::kernels::Table;
use crate::tensor::{Arena, Tensor, Variable};

pub struct PlacedVariable {
    pub registration: Registration,
    pub cell: Arc<Variable>,
    pub lease: Arc<VariableLease>,
    /// The size of the value that the variable was last given from the host.
    pub bytes: u64,
}

impl PlacedVariable {
    pub fn device(&self) -> &Device {
        self.registration.device()
    }

    /// Whether the variable's device has neither crashed nor been removed, and its value still counts.
    pub fn is_intact(&self) -> bool {
        self.device().check().is_ok() && !self.lease.is_revoked()
    }

    /// Starts to bring the value to the host.
    pub fn fetch(&self) -> Pending<Option<Tensor>> {
        let contents = self.cell.get();
        match contents.as_ref().and_then(Tensor::device_buffer) {
            Some(variable) => variable.clone().fetch(),
            None => Box::pin(std::future::ready(Ok(contents))),
        }
    }

    pub fn read(&self) -> Result<Option<Tensor>> {
        block_on(self.fetch())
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

/// The memory of a tensor or a table.
pub fn bytes_of(value: &Tensor) -> u64 {
    value.opaque().map_or_else(|| value.footprint(), Table::footprint) as u64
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
