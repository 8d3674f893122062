//! Devices as values: their names, attributes, memory and resources, and collections of them.
//!
//! A runtime's own devices are reached through [`Runtime::devices`](crate::Runtime::devices). To
//! add a new type of device, see [`backend`](crate::backend).

pub(crate) mod handle;
mod info;
mod manager;
mod migration;
mod name;
mod options;
mod physical;
mod reference;
mod resources;
mod set;
mod store;
#[cfg(any(feature = "remote", feature = "pjrt"))]
mod uploads;

pub(crate) use handle::{Argument, Lineage, TensorHandle, WeakHandle};
pub use info::{DeviceInfo, Locality};
pub use manager::{DeviceManager, DeviceSelector, StaticDeviceManager};
pub(crate) use migration::{Migratable, Registration, VariableLease};
pub use name::{DeviceName, Merge};
pub use options::DeviceOptions;
pub(crate) use options::LogicalDevice;
pub use physical::{MemoryInfo, PhysicalDevice};
pub use reference::{Device, DeviceState, DeviceStatus};
pub use resources::Resources;
pub use set::DeviceSet;
pub(crate) use store::{DeviceBuffer, DeviceStore, Pending};
#[cfg(any(feature = "remote", feature = "pjrt"))]
pub(crate) use uploads::Uploads;

pub use crate::tensor::{Memory, Reservation};

/// The type of the host's devices.
pub(crate) const CPU: &str = "CPU";
