//! Matrix multiplication, solvers and decompositions. Convolutions multiply their matrices here
//! too, through [`multiply`].

mod attention;
mod banded;
mod batched;
mod blocks;
mod channel_terms;
mod contraction;
mod dots;
mod einsum;
mod encode;
mod epilogue;
mod gemm;
#[cfg(test)]
mod gemm_tests;
mod lanes;
mod matmul;
mod matrix;
mod narrow;
mod orthogonal;
mod pack;
mod quantize;
mod reflect;
mod rotate;
mod rows;
mod small;
mod solve;
mod spectral;
mod tile;
mod tridiagonal;

pub use attention::{Attention, ScoreStep};
pub use channel_terms::ChannelTerms;
pub use contraction::Contraction;
pub use epilogue::Epilogue;
pub use gemm::multiply;
pub use matmul::MatMul;
pub use pack::{Matrices, Packed};
pub use quantize::{Quantized, quantize};
pub use rows::{Batch, Rows};
pub use small::{Axes, BatchedProduct};
pub use tile::{ElementRun, ROWS as TILE_ROWS, Strip, within};

use super::base::Registry;

pub fn register(ops: &mut Registry) {
    ops.begin_family("Linear algebra");
    matmul::register(ops);
    einsum::register(ops);
    solve::register(ops);
    tridiagonal::register(ops);
    orthogonal::register(ops);
}
