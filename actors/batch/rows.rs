//! Concatenates the tensors of a batch's calls, and splits its results between them.

use std::num::NonZero;

use crate::error::{Result, ensure};
use crate::tensor::{Tensor, with_word};

/// Concatenates tensors along the first axis, and repeats rows until there are `rows`. Zeros might
/// be values that the function rejects.
pub fn concat(parts: &[Tensor], rows: usize) -> Result<Tensor> {
    let mut whole = Tensor::zeros(parts[0].dtype(), [&[rows], &parts[0].shape()[1..]].concat())?;
    with_word!(whole.dtype(), T => {
        let mut rest = whole.words_mut::<T>();
        for part in parts.iter().cycle() {
            let Some(len) = NonZero::new(part.len().min(rest.len())) else { break };
            let (room, after) = rest.split_at_mut(len.get());
            room.clone_from_slice(&part.words()[..len.get()]);
            rest = after;
        }
    });
    Ok(whole)
}

/// Splits parts off the start of a tensor that should have `rows`. Each part is a copy, since a view would keep the other
/// callers' results alive.
pub fn split(
    whole: &Tensor,
    rows: usize,
    sizes: impl Iterator<Item = usize>,
) -> Result<Vec<Tensor>> {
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
