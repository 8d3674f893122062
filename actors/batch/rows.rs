//! Concatenates the tensors of a batch's calls, and splits its results between them.

use crate::error::{Result, ensure};
use crate::tensor::{Tensor, with_word};

/// Concatenates tensors along the first axis, which then has the size `rows`.
pub fn concat(parts: &[&Tensor], rows: usize) -> Result<Tensor> {
    let mut whole = Tensor::zeros(parts[0].dtype(), [&[rows], &parts[0].shape()[1..]].concat())?;
    with_word!(whole.dtype(), T => {
        let mut rest = whole.words_mut::<T>();
        for part in parts {
            let (room, after) = rest.split_at_mut(part.len());
            room.clone_from_slice(part.words());
            rest = after;
        }
    });
    Ok(whole)
}

/// Splits a tensor along the first axis. Each part is a copy, since a view would keep the other
/// callers' results alive.
pub fn split(whole: &Tensor, sizes: impl Iterator<Item = usize> + Clone) -> Result<Vec<Tensor>> {
    let rows = sizes.clone().sum();
    ensure!(
        whole.shape().first() == Some(&rows),
        FailedPrecondition,
        "an output has shape {:?} for {rows} rows",
        whole.shape()
    );
    let (mut shape, mut start) = (whole.shape().to_vec(), 0);
    let cut = |size| {
        shape[0] = size;
        let mut part = Tensor::zeros(whole.dtype(), &shape)?;
        let end = start + part.len();
        with_word!(whole.dtype(), T => {
            part.words_mut::<T>().clone_from_slice(&whole.words()[start..end])
        });
        start = end;
        Ok(part)
    };
    sizes.map(cut).collect()
}
