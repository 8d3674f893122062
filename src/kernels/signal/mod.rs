//! Fourier transforms.

mod fourier;

use super::base::Registry;

pub fn register(ops: &mut Registry) {
    ops.begin_family("Signals");
    fourier::register(ops);
}
