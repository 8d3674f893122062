//! Keeps one copy of weights that several signatures, models or devices have in common, and
//! charges each device for them once.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::error::Result;
use crate::kernels::Table;
use crate::tensor::{Memory, Reservation, Tensor};

/// Smaller tensors are not worth looking up.
const MIN_BYTES: usize = 16 << 10;

/// A runtime's weights, by a checksum of their first bytes.
#[derive(Default)]
pub struct SharedWeights(Mutex<HashMap<u32, Vec<Weak<Tensor>>>>);

impl SharedWeights {
    /// Returns an identical tensor that is in use already, or else the given tensor.
    fn share(&self, tensor: &Tensor, bytes: &[u8]) -> Arc<Tensor> {
        let identical = |known: &Arc<Tensor>| {
            (known.dtype(), known.shape()) == (tensor.dtype(), tensor.shape())
                && known.raw().is_ok_and(|known| known == bytes)
        };
        let mut table = self.0.lock();
        let candidates = table.entry(crc32c::crc32c(&bytes[..MIN_BYTES])).or_default();
        candidates.iter().filter_map(Weak::upgrade).find(identical).unwrap_or_else(|| {
            let new = Arc::new(tensor.clone());
            candidates.push(Arc::downgrade(&new));
            new
        })
    }

    fn sweep(&self) {
        self.0.lock().retain(|_, candidates| {
            candidates.retain(|candidate| candidate.strong_count() > 0);
            !candidates.is_empty()
        });
    }
}

/// A shared tensor, paid for by one device.
type Charged = (Arc<Tensor>, Reservation);

/// The weights that one device is charged for, by their address.
pub struct DeviceWeights {
    shared: Arc<SharedWeights>,
    memory: Memory,
    charged: Mutex<HashMap<usize, Weak<Charged>>>,
}

impl DeviceWeights {
    pub fn new(shared: Arc<SharedWeights>, memory: Memory) -> Self {
        Self { shared, memory, charged: Mutex::default() }
    }
}

/// One program's claim on its weights.
pub struct Lease {
    device: Arc<DeviceWeights>,
    large: Vec<Arc<Charged>>,
    small: Reservation,
}

impl Lease {
    pub fn new(device: Arc<DeviceWeights>) -> Result<Self> {
        Ok(Self { small: device.memory.reserve_for_weights(0)?, large: Vec::new(), device })
    }

    /// Charges the device for a constant, and returns the shared copy to use.
    pub fn adopt(&mut self, tensor: Tensor) -> Result<Tensor> {
        let size = tensor.opaque().map_or_else(|| tensor.footprint(), Table::footprint) as u64;
        let Some(bytes) = tensor.raw().ok().filter(|bytes| bytes.len() >= MIN_BYTES) else {
            return self.small.grow(size).map(|()| tensor);
        };
        let shared = self.device.shared.share(&tensor, bytes);
        let mut charged = self.device.charged.lock();
        let entry = charged.entry(Arc::as_ptr(&shared).addr()).or_default();
        let claim = match entry.upgrade() {
            Some(claim) => claim,
            None => Arc::new((shared.clone(), self.device.memory.reserve_for_weights(size)?)),
        };
        *entry = Arc::downgrade(&claim);
        self.large.push(claim);
        Ok(Tensor::clone(&shared))
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.large.clear();
        self.device.charged.lock().retain(|_, claim| claim.strong_count() > 0);
        self.device.shared.sweep();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn identical_weights_are_held_once_and_charged_once_to_each_device() {
        let shared = Arc::new(SharedWeights::default());
        let memories = [0, 1].map(|id| Memory::new(id.to_string(), None));
        let devices =
            memories.clone().map(|memory| Arc::new(DeviceWeights::new(shared.clone(), memory)));
        let mut leases = [0, 0, 1].map(|device| Lease::new(devices[device].clone()).unwrap());
        let mut address = |lease: usize, last: f32| {
            let tensor = Tensor::from([vec![1.0; 9999], vec![last]].concat());
            leases[lease].adopt(tensor).unwrap().words::<f32>().as_ptr()
        };
        let first = address(0, 0.0);
        assert_eq!([address(1, 0.0), address(2, 0.0)], [first; 2]);
        assert_ne!(address(1, -0.0), first);
        assert_eq!(memories.each_ref().map(Memory::used), [80_000, 40_000]);
        drop(leases);
        assert_eq!(memories.each_ref().map(Memory::used), [0, 0]);
    }
}
