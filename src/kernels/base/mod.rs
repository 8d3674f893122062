//! What every kernel stands on: its arguments, its context, and the table of ops.

mod args;
mod cancellation;
mod cast;
mod context;
mod dry_run;
mod evaluator;
mod number;
mod parallel;
mod registry;
mod scratch;
mod sort;
mod split;
mod traits;
mod tuner;
mod walk;

pub use args::{Args, Operand};
pub use cancellation::{Cancellation, IsCancelled, Progress};
pub use context::Context;
#[cfg(test)]
pub use context::for_each_context;
pub use dry_run::{DryRun, Loop, Tally};
pub use evaluator::Evaluator;
pub(crate) use number::with_wide;
pub use number::{Number, flushed};
pub use parallel::Shared;
pub use registry::{
    ANY, COMPLEX, Carries, Kernel, Op, Outputs, Registry, Setup, Variables, kernel,
    kernel_with_outputs,
};
pub use sort::sort_by;
pub use split::Order;
pub use tuner::Tuner;
pub use walk::{Walk, broadcast_shape, strides_of};

use crate::error::{Result, ensure, error};
use crate::tensor::{Shape, Tensor};

/// Resolves an axis that may count from the end.
pub fn resolve_axis(axis: i64, rank: usize) -> Result<usize> {
    let resolved = if axis < 0 { axis + rank as i64 } else { axis };
    ensure!((0..rank as i64).contains(&resolved), "axis {axis} is out of range for rank {rank}");
    Ok(resolved as usize)
}

/// The elements before an axis, along it and after it.
pub fn around_axis(shape: &[usize], axis: usize) -> (usize, usize, usize) {
    (shape[..axis].iter().product(), shape[axis], shape[axis + 1..].iter().product())
}

/// Reads an integer tensor whose values are sizes.
pub fn sizes(tensor: &Tensor) -> Result<Shape> {
    tensor.integers()?.into_iter().map(as_size).collect()
}

/// Reads a scalar that is a size.
pub fn size(tensor: &Tensor) -> Result<usize> {
    as_size(tensor.integer()?)
}

fn as_size(value: i64) -> Result<usize> {
    usize::try_from(value).map_err(|_| error!(InvalidArgument, "the size {value} is negative"))
}

/// The shape of a tensor that must have rank `N`.
pub fn dims<const N: usize>(tensor: &Tensor) -> Result<[usize; N]> {
    tensor
        .shape()
        .try_into()
        .map_err(|_| error!(InvalidArgument, "expected rank {N}, got {}", tensor.summary()))
}

pub fn same_dtype(left: &Tensor, right: &Tensor) -> Result<()> {
    ensure!(left.dtype() == right.dtype(), "dtypes {} and {} differ", left.dtype(), right.dtype());
    Ok(())
}
