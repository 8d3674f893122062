//! Convolutions, pooling, normalisation and losses, with their gradients.

mod affine;
mod bands;
mod beam;
mod channelwise;
mod conv;
mod conv_3d;
mod conv_grad;
#[cfg(test)]
mod conv_tests;
mod ctc;
mod dense;
mod depthwise;
mod error_check;
mod floats;
mod fused;
mod local;
mod loss;
mod mirrored;
mod normalize;
mod normalize_grad;
mod pixel_packed;
mod points;
mod pool;
mod pool_3d;
mod pool_grad;
mod recurrent;
mod resample;
mod transposed;
mod volume;
mod window;
mod winograd;

pub use floats::{doubles, float_scalar};
pub use fused::{FusedContraction, Fusion, Weights};
pub use normalize::{DEFAULT_EPSILON, channel_axis};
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
        mirrored::register,
        normalize::register,
        normalize_grad::register,
        pool::register,
        pool_3d::register,
        pool_grad::register,
        recurrent::register,
    ] {
        register(ops);
    }
}
