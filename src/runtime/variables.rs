//! Variables, as users see them.

use std::fmt;
use std::sync::Arc;

use super::state::State;
use crate::device::Device;
use crate::error::Result;
use crate::tensor::Tensor;

/// The variables of a [`Model`](crate::Model) or a [`Library`](crate::Library). They can be read
/// and set while calls are running.
#[derive(Clone)]
pub struct Variables(pub(super) Arc<State>);

impl Variables {
    /// The present value. Later writes do not change it.
    pub async fn get(&self, name: &str) -> Result<Tensor> {
        let name = name.to_owned();
        self.with(move |state| state.get(&name)).await
    }

    /// Replaces a value, also one that a crash took. A model's variable that no signature writes
    /// is a constant, and is refused.
    pub async fn set(&self, name: &str, value: Tensor) -> Result<()> {
        let name = name.to_owned();
        self.with(move |state| state.set(&name, value)).await
    }

    /// Gives every variable its initial value again, those that a crash took included.
    pub async fn reset(&self) -> Result<()> {
        self.with(State::reset).await
    }

    /// Where a variable lives. It has no device if it is a constant or is lost, or until a function
    /// needs it.
    pub async fn device(&self, name: &str) -> Result<Option<Device>> {
        let name = name.to_owned();
        self.with(move |state| state.device_of(&name)).await
    }

    async fn with<T: Send + 'static>(
        &self,
        access: impl FnOnce(&State) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let state = self.0.clone();
        self.0.devices.fleet.blocking(move || access(&state)).await
    }
}

impl fmt::Debug for Variables {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Variables").finish_non_exhaustive()
    }
}
