//! Matrix multiplication, solvers and decompositions. Convolutions multiply their matrices here
//! too, through [`multiply`].

mod batched;
mod channel_terms;
mod contraction;
mod einsum;
mod epilogue;
mod gemm;
mod matmul;
mod matrix;
mod orthogonal;
mod pack;
mod solve;
mod tile;
mod tridiagonal;

pub use channel_terms::ChannelTerms;
pub use contraction::Contraction;
pub use epilogue::Epilogue;
pub use gemm::{Batch, Rows, multiply};
pub use matmul::MatMul;
pub use pack::{Matrices, Packed};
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
