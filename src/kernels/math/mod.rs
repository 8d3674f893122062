//! Elementwise arithmetic, comparisons, reductions and scans.

mod activation;
mod binary;
mod broadcast;
mod compare;
mod reduce;
mod scan;
mod special;
mod unary;

pub use activation::Activation;
pub use binary::{ADD, DIV, MUL, SQUARED_DIFFERENCE, SUB};
pub use reduce::Reduction;
pub use unary::map_rows;

use super::base::Registry;

pub fn register(ops: &mut Registry) {
    ops.begin_family("Maths");
    for register in [
        activation::register,
        binary::register,
        compare::register,
        reduce::register,
        scan::register,
        unary::register,
    ] {
        register(ops);
    }
}
