//! Convolutions, pooling, normalisation and resizing.

mod affine;
mod channelwise;
mod conv;
mod normalize;
mod pool;
mod product;
mod resize;
mod transposed;
mod window;

pub use affine::Affine;
pub use product::{Fusion, Product};

use super::base::Registry;

pub fn register(ops: &mut Registry) {
    ops.begin_family("Neural networks");
    for register in [conv::register, normalize::register, pool::register, resize::register] {
        register(ops);
    }
}
