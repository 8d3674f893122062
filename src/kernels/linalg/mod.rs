//! Matrix products. Convolutions use the same engine, through [`multiply`].

mod contraction;
mod einsum;
mod epilogue;
mod gemm;
mod matmul;
mod pack;
mod tile;

pub use contraction::Contraction;
pub use epilogue::Epilogue;
pub use gemm::{Batch, Rows, multiply};
pub use matmul::MatMul;
pub use pack::{Matrices, Packed};
pub use tile::Run;

use super::base::Registry;

pub fn register(ops: &mut Registry) {
    ops.begin_family("Linear algebra");
    matmul::register(ops);
    einsum::register(ops);
}
