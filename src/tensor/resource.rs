//! Handles to users' own resources.

use std::any::{Any, type_name};
use std::sync::Arc;

use super::{DType, Tensor};
use crate::error::{Result, error};

impl Tensor {
    /// A scalar of dtype `resource`, by which one of your kernels hands an object to others.
    pub fn from_resource<T: Any + Send + Sync>(resource: Arc<T>) -> Self {
        Self::from_opaque(DType::Resource, resource)
    }

    /// The object behind a handle that [`from_resource`](Self::from_resource) made.
    pub fn as_resource<T: Any>(&self) -> Result<&T> {
        self.opaque().filter(|_| self.dtype() == DType::Resource).ok_or_else(|| {
            error!(InvalidArgument, "{} is not a handle to a {}", self.summary(), type_name::<T>())
        })
    }
}
