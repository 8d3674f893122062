//! Takes a batch through a sequence of convolutions a few images at a time.
//!
//! Layer by layer, a large batch's activations outgrow the caches, and with depthwise convolutions
//! the batch then costs more than its images would as separate calls. Dense convolutions alone have
//! arithmetic enough to hide the traffic, and do better with the whole batch.

use std::ops::Range;

use crate::error::Result;
use crate::kernels::Context;
use crate::tensor::{DType, Shape, Tensor};

/// Smaller images go together, so that a matrix multiplication has rows enough.
const PART_PIXELS: usize = 4096;

/// A batch on its way through some layers.
pub struct Parts {
    batch: Tensor,
    /// The number of images in a part.
    each: usize,
    done: usize,
    results: Option<Tensor>,
}

impl Parts {
    /// Divides a batch, or returns `None` if the batch is best left whole.
    pub fn of(batch: &Tensor) -> Option<Self> {
        let (DType::F32, &[images @ (2..), height, width, _]) = (batch.dtype(), batch.shape())
        else {
            return None;
        };
        let most = (PART_PIXELS / (height * width).max(1)).max(1);
        let each = images.div_ceil(images.div_ceil(most));
        (each < images && !batch.is_empty()).then(|| Self {
            batch: batch.clone(),
            each,
            done: 0,
            results: None,
        })
    }

    pub fn images(&self) -> usize {
        self.batch.shape()[0]
    }

    pub fn each(&self) -> usize {
        self.each
    }

    /// The next part, or after the last part the joined results.
    pub fn current(&self) -> Result<Tensor> {
        if let Some(results) = self.results.as_ref().filter(|_| self.is_done()) {
            return Ok(results.clone());
        }
        some_rows(&self.batch, self.done..self.images().min(self.done + self.each))
    }

    pub fn is_done(&self) -> bool {
        self.done == self.images()
    }

    /// Takes the current part's result. After a failure the call may be repeated.
    pub fn finish_part(&mut self, cx: &Context, result: &Tensor) -> Result<()> {
        let (shape, part) = (with_rows(result, self.images()), result.as_slice::<f32>()?);
        let results = match &mut self.results {
            Some(results) => results,
            none => none.insert(cx.allocate(DType::F32, &shape)?),
        };
        let start = results.len() / shape[0] * self.done;
        cx.fill(&mut results.words_mut()[start..][..part.len()], 16, 1, &|start, to| {
            to.copy_from_slice(&part[start..][..to.len()])
        })?;
        self.done += result.shape()[0];
        Ok(())
    }
}

fn with_rows(like: &Tensor, rows: usize) -> Shape {
    std::iter::once(rows).chain(like.shape()[1..].iter().copied()).collect()
}

/// A view of some rows of a batch that is not empty.
pub fn some_rows(batch: &Tensor, rows: Range<usize>) -> Result<Tensor> {
    batch.view(batch.len() / batch.shape()[0] * rows.start, &with_rows(batch, rows.len()))
}

/// Joins the results of at least one part.
pub fn join_rows<'a>(
    cx: &Context,
    parts: impl Iterator<Item = &'a Tensor> + Clone,
) -> Result<Tensor> {
    let first = parts.clone().next().expect("there is a part");
    let shape = with_rows(first, parts.clone().map(|part| part.shape()[0]).sum());
    let (mut whole, mut start) = (cx.allocate(DType::F32, &shape)?, 0);
    for part in parts {
        whole.words_mut()[start..][..part.len()].copy_from_slice(part.as_slice::<f32>()?);
        start += part.len();
    }
    Ok(whole)
}
