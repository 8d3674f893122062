//! Reading inputs that may be of any float dtype.

use crate::error::{Result, ensure};
use crate::kernels::base::Context;
use crate::tensor::{DType, Tensor};

/// A tensor of floats as `float64`.
pub fn doubles(cx: &Context, x: &Tensor) -> Result<Tensor> {
    ensure!(x.dtype().is_float(), "expected floats, got {}", x.summary());
    cx.cast(x.clone(), DType::F64)
}

pub fn float_scalar(x: &Tensor) -> Result<f32> {
    ensure!(x.dtype().is_float() && x.rank() == 0, "expected one float, got {}", x.summary());
    Ok(x.cast(DType::F32)?.words()[0])
}
