//! JPEG (ITU-T T.81), with exactly the pixels and bytes that TensorFlow gives.
//!
//! The standard leaves rounding, upsampling and damaged files to each implementation. On those
//! points this module follows what libjpeg-turbo 2.1 does on x86-64 when TensorFlow drives it.

mod blocks;
mod decode;
mod encode;
mod frame;
mod marker;
mod tables;

pub use decode::{Method, Options, decode, shape};
pub use encode::{Settings, encode};

use crate::kernels::simd::Simd;

/// TensorFlow neither decodes this many samples nor encodes this many pixels.
const MAX_SAMPLES: usize = 1 << 29;

/// Compiles plain loops for the machine's vectors. The closure must be `#[inline(always)]`.
#[inline(always)]
fn vectorized(simd: Simd, body: impl FnOnce()) {
    simd.vectorize::<f32>(body);
}

/// JFIF's Y, with factors in 65536ths.
#[inline(always)]
fn luma(red: u8, green: u8, blue: u8) -> u8 {
    ((19595 * u32::from(red) + 38470 * u32::from(green) + 7471 * u32::from(blue) + 32768) >> 16)
        as u8
}
