//! Convolutions, pooling, normalisation and losses, with their gradients.

mod affine;
mod beam;
mod channelwise;
mod conv;
mod conv_3d;
mod conv_grad;
mod ctc;
mod floats;
mod local;
mod loss;
mod normalize;
mod normalize_grad;
mod pool;
mod pool_3d;
mod pool_grad;
mod product;
mod resample;
mod transposed;
mod volume;
mod window;

pub use affine::Affine;
pub use floats::{doubles, float_scalar};
#[cfg(feature = "pjrt")]
pub use normalize::DEFAULT_EPSILON;
pub use product::{Fusion, Product};
pub use resample::Resampling;

use super::base::Registry;

pub fn register(ops: &mut Registry) {
    ops.begin_family("Neural networks");
    for register in [
        beam::register,
        conv::register,
        conv_3d::register,
        conv_grad::register,
        ctc::register,
        local::register,
        loss::register,
        normalize::register,
        normalize_grad::register,
        pool::register,
        pool_3d::register,
        pool_grad::register,
    ] {
        register(ops);
    }
}
