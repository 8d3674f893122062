//! The CPU kernels, by family. They know nothing of actors or futures.
//!
//! `base` and `simd` serve all the families. Each family registers its own ops.

mod array;
mod base;
mod linalg;
mod math;
mod nn;
mod simd;
mod state;

pub use base::{Args, Context, Kernel, Operand, Registry, Setup, Variables};
pub use math::Activation;
pub use nn::{Affine, Fusion, Product};
pub use simd::Simd;

impl Registry {
    /// Every built-in op.
    pub fn builtin() -> Self {
        let mut ops = Self::default();
        for register in
            [array::register, math::register, linalg::register, nn::register, state::register]
        {
            register(&mut ops);
        }
        ops
    }
}
