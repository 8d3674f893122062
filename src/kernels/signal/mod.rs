//! Fourier transforms.

use super::base::Registry;

pub fn register(ops: &mut Registry) {
    ops.begin_family("Signals");
}
