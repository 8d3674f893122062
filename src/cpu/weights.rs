//! Keeps one copy of weights that several signatures, models or devices have in common.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::tensor::Tensor;

/// Smaller tensors are not worth looking up.
const MIN_BYTES: usize = 16 << 10;

/// The weights in use, by a checksum of their first bytes.
#[derive(Default)]
pub struct SharedWeights(Mutex<HashMap<u32, Vec<Weak<Tensor>>>>);

/// Keeps one program's weights findable for as long as it lives.
#[derive(Default)]
pub struct Lease(Vec<Arc<Tensor>>);

impl SharedWeights {
    /// Returns an identical tensor that is already in use, or else this one.
    pub fn share(&self, tensor: Tensor, lease: &mut Lease) -> Tensor {
        let Some(bytes) = tensor.raw().ok().filter(|bytes| bytes.len() >= MIN_BYTES) else {
            return tensor;
        };
        let key = crc32c::crc32c(&bytes[..MIN_BYTES]);
        let identical = |known: &Arc<Tensor>| {
            (known.dtype(), known.shape()) == (tensor.dtype(), tensor.shape())
                && known.raw().is_ok_and(|known| known == bytes)
        };
        let mut table = self.0.lock();
        let candidates = table.entry(key).or_default();
        let shared =
            candidates.iter().filter_map(Weak::upgrade).find(identical).unwrap_or_else(|| {
                let new = Arc::new(tensor.clone());
                candidates.push(Arc::downgrade(&new));
                new
            });
        lease.0.push(shared.clone());
        Tensor::clone(&shared)
    }

    /// Forgets the weights of programs that are gone.
    pub fn sweep(&self) {
        self.0.lock().retain(|_, candidates| {
            candidates.retain(|candidate| candidate.strong_count() > 0);
            !candidates.is_empty()
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_identical_weights_are_shared() {
        let (weights, mut lease) = (SharedWeights::default(), Lease::default());
        let mut address = |last: f32| {
            let tensor = Tensor::from([vec![1.0; MIN_BYTES], vec![last]].concat());
            weights.share(tensor, &mut lease).words::<f32>().as_ptr()
        };
        let first = address(0.0);
        assert_eq!(address(0.0), first);
        assert_ne!(address(-0.0), first);
    }
}
