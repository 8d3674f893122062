//! Shapes, known and partly known.

use std::fmt;

use smallvec::SmallVec;

use crate::error::{Error, Result, ensure, error};

/// The highest rank that TensorFlow allows.
pub(crate) const MAX_RANK: usize = 254;

pub(crate) type Shape = SmallVec<[usize; 4]>;

/// The number of elements in a shape.
///
/// The non-zero dimensions of an empty shape must multiply without overflow too, so that kernels
/// can multiply any part of an accepted shape freely.
#[inline]
pub(crate) fn element_count(shape: &[usize]) -> Result<usize> {
    let (mut product, mut is_empty) = (1usize, false);
    for &dim in shape {
        (product, is_empty) = (product.saturating_mul(dim.max(1)), is_empty || dim == 0);
    }
    if shape.len() > MAX_RANK || product > isize::MAX as usize / 32 {
        return Err(too_large(shape));
    }
    Ok(if is_empty { 0 } else { product })
}

#[cold]
fn too_large(shape: &[usize]) -> Error {
    match shape.len() {
        ..=MAX_RANK => error!(ResourceExhausted, "shape {shape:?} has too many elements"),
        rank => error!(InvalidArgument, "rank {rank} is above the limit of {MAX_RANK}"),
    }
}

/// A declared shape, whose rank or dimensions may be open. It prints as `[?, 28, 28]`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PartialShape(Option<Vec<Option<usize>>>);

impl PartialShape {
    /// Makes a shape from TensorFlow's notation, in which a negative size is unknown.
    pub(crate) fn from_sizes(sizes: impl IntoIterator<Item = i64>) -> Self {
        Self(Some(sizes.into_iter().map(|size| usize::try_from(size).ok()).collect()))
    }

    /// The dimensions, with `None` for a dimension of any size, or `None` if even the rank is open.
    pub fn dims(&self) -> Option<&[Option<usize>]> {
        self.0.as_deref()
    }

    /// Whether a tensor of this shape fits the declaration.
    pub fn accepts(&self, shape: &[usize]) -> bool {
        self.dims().is_none_or(|dims| {
            dims.len() == shape.len()
                && dims.iter().zip(shape).all(|(dim, size)| dim.is_none_or(|dim| dim == *size))
        })
    }

    /// The shape itself, if nothing in it is open.
    pub(crate) fn known(&self) -> Option<Shape> {
        self.dims()?.iter().copied().collect()
    }

    /// Returns all that the two declarations say, or an error if they disagree.
    pub(crate) fn merge(&self, other: &Self) -> Result<Self> {
        let (Some(left), Some(right)) = (self.dims(), other.dims()) else {
            return Ok(Self(self.0.clone().or_else(|| other.0.clone())));
        };
        let pairs = left.iter().zip(right);
        let agree = pairs.clone().all(|(a, b)| a.is_none() || b.is_none() || a == b);
        ensure!(agree && left.len() == right.len(), "shapes {self} and {other} are incompatible");
        Ok(Self(Some(pairs.map(|(a, b)| a.or(*b)).collect())))
    }
}

impl From<&[usize]> for PartialShape {
    fn from(shape: &[usize]) -> Self {
        Self(Some(shape.iter().copied().map(Some).collect()))
    }
}

impl fmt::Display for PartialShape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(dims) = self.dims() else {
            return f.pad("(any shape)");
        };
        let dims: Vec<_> =
            dims.iter().map(|dim| dim.map_or("?".into(), |dim| dim.to_string())).collect();
        f.pad(&format!("[{}]", dims.join(", ")))
    }
}
