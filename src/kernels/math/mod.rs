//! Elementwise arithmetic, comparisons, reductions and scans.

mod activation;
mod binary;
mod bits;
mod broadcast;
mod compare;
pub mod complex;
mod float8;
mod gamma;
mod gradient;
mod quantize;
mod quantized;
mod ranges;
mod rank;
mod reduce;
mod round_trip;
mod scalar;
mod scan;
mod special;
mod statistics;
mod unary;

pub use activation::Activation;
pub use binary::{ADD, Binary, DIV, FloatLoop, MUL, SQUARED_DIFFERENCE, SUB};
pub use reduce::Reduction;
pub use scalar::ScalarOp;
pub use special::{Sigmoid, Tanh, VectorFunction, softmax_rows};
pub use statistics::inverse_erf;
pub use unary::map_rows;
#[cfg(feature = "pjrt")]
pub use {
    activation::DEFAULT_LEAK,
    unary::{SELU_ALPHA, SELU_SCALE},
};

use super::base::Registry;

pub fn register(ops: &mut Registry) {
    ops.begin_family("Maths");
    for register in [
        activation::register,
        binary::register,
        bits::register,
        compare::register,
        complex::register,
        gamma::register,
        gradient::register,
        quantize::register,
        quantized::register,
        round_trip::register,
        rank::register,
        reduce::register,
        scan::register,
        statistics::register,
        unary::register,
    ] {
        register(ops);
    }
}
