//! Variant tensors that are not scalars, such as the rows of a ragged tensor.

use std::sync::Arc;

use super::{DType, Shape, Tensor, element_count};
use crate::error::{Result, ensure};

/// The elements, each a scalar. A tensor with exactly one element holds that element directly,
/// whatever its shape.
struct Elements(Vec<Tensor>);

impl Tensor {
    pub(crate) fn from_variants(shape: &[usize], mut scalars: Vec<Self>) -> Result<Self> {
        let len = element_count(shape)?;
        ensure!(len == scalars.len(), Internal, "shape {shape:?} has {} variants", scalars.len());
        let whole = match len {
            1 => scalars.remove(0),
            _ => Self::from_opaque(DType::Variant, Arc::new(Elements(scalars))),
        };
        Ok(Self { len, shape: shape.into(), ..whole })
    }

    /// An element of a variant tensor, as a scalar.
    pub(crate) fn variant(&self, index: usize) -> Self {
        match self.opaque() {
            Some(Elements(scalars)) => scalars[index].clone(),
            None => Self { shape: Shape::new(), ..self.clone() },
        }
    }

    /// Moves the elements out, if there are several and nothing shares them.
    pub(crate) fn take_variants(&mut self) -> Vec<Self> {
        self.opaque_mut().map_or_else(Vec::new, |Elements(scalars)| std::mem::take(scalars))
    }
}
