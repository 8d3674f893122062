//! Pads the inputs of calls to one length, and cuts their results back.

use crate::device::Argument;
use crate::error::{Result, ensure};
use crate::tensor::{Tensor, with_word};

/// How a function's calls are padded. The default pads nothing.
#[derive(Default)]
pub struct Padding {
    pub inputs: Vec<PaddedInput>,
    /// For each output, the axes that grow with the length.
    pub growing_axes: Vec<Vec<usize>>,
}

/// An input whose second axis has the length.
pub struct PaddedInput {
    pub index: usize,
    pub rank: usize,
    /// A scalar of the input's dtype.
    pub value: Tensor,
}

impl Padding {
    pub fn value_of(&self, input: usize) -> Option<&Tensor> {
        self.inputs.iter().find(|padded| padded.index == input).map(|padded| &padded.value)
    }

    /// The length that all of a call's padded inputs have, or `None` if the call cannot be padded.
    pub fn length_of(&self, arguments: &[Argument]) -> Option<usize> {
        let mut lengths = self.inputs.iter().map(|input| {
            let shape = arguments[input.index].tensor()?.shape();
            (shape.len() == input.rank).then(|| shape[1])
        });
        let first = lengths.next()?.filter(|&length| length > 0)?;
        lengths.all(|length| length == Some(first)).then_some(first)
    }

    /// Returns an input's tensor with the length, if it is an input that is padded.
    pub fn pad(&self, input: usize, tensor: &Tensor, length: usize) -> Result<Tensor> {
        let Some(value) = self.value_of(input).filter(|_| tensor.shape()[1] != length) else {
            return Ok(tensor.clone());
        };
        resize(tensor, 1, length, Some(value))
    }

    /// Takes what `excess` places of padding have added from the end of an output's axes.
    pub fn cut(&self, output: usize, mut tensor: Tensor, excess: usize) -> Result<Tensor> {
        for &axis in self.growing_axes.get(output).filter(|_| excess > 0).into_iter().flatten() {
            ensure!(
                tensor.shape().get(axis).is_some_and(|&size| size > excess),
                FailedPrecondition,
                "an output of shape {:?} has no {excess} places of padding along axis {axis}",
                tensor.shape()
            );
            tensor = resize(&tensor, axis, tensor.shape()[axis] - excess, None)?;
        }
        Ok(tensor)
    }
}

/// Cuts the end of an axis off, or extends it with `value`.
fn resize(tensor: &Tensor, axis: usize, size: usize, value: Option<&Tensor>) -> Result<Tensor> {
    let mut shape = tensor.shape().to_vec();
    let (inner, old_size) = (shape[axis + 1..].iter().product::<usize>(), shape[axis]);
    shape[axis] = size;
    let mut resized = Tensor::zeros(tensor.dtype(), shape)?;
    if resized.is_empty() || tensor.is_empty() {
        return Ok(resized);
    }
    let kept = inner * size.min(old_size);
    with_word!(tensor.dtype(), T => {
        let old_runs = tensor.words::<T>().chunks(inner * old_size);
        for (new, old) in resized.words_mut::<T>().chunks_mut(inner * size).zip(old_runs) {
            let (start, end) = new.split_at_mut(kept);
            start.clone_from_slice(&old[..kept]);
            if let Some(value) = value {
                end.iter_mut().for_each(|element| element.clone_from(&value.words::<T>()[0]));
            }
        }
    });
    Ok(resized)
}
