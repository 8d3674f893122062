//! What identifies and describes a device.

use uuid::Uuid;

/// A device, as it was when it joined the runtime.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceInfo {
    name: String,
    device_type: String,
    incarnation: u64,
    description: String,
}

impl DeviceInfo {
    /// A device of this process.
    pub(crate) fn local(device_type: &str, id: usize, description: String) -> Self {
        Self {
            name: format!("/job:localhost/replica:0/task:0/device:{device_type}:{id}"),
            device_type: device_type.to_owned(),
            // The variant bits are in the low half, so this is never zero.
            incarnation: Uuid::new_v4().as_u64_pair().1,
            description,
        }
    }

    /// The full name, such as `/job:localhost/replica:0/task:0/device:CPU:0`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The type, such as `CPU`.
    pub fn device_type(&self) -> &str {
        &self.device_type
    }

    /// A random number that tells this device from any other that has had its name.
    pub fn incarnation(&self) -> u64 {
        self.incarnation
    }

    /// Free text about the hardware.
    pub fn description(&self) -> &str {
        &self.description
    }
}
