//! Tensors as little-endian bytes, which is how every file format here stores numbers.

use std::io::Read;

use num_complex::Complex;

use super::{DType, Tensor};
use crate::error::{Error, Result, bail};

#[cfg(target_endian = "big")]
compile_error!("tensorcast reads tensors in place and so needs a little-endian target");

/// Makes the tensor that a file's elements are read into.
pub type Zeros<'a> = dyn Fn(DType, &[usize]) -> Result<Tensor> + 'a;

impl Tensor {
    /// Reads the elements of a numeric or boolean tensor straight into their final place.
    pub(crate) fn read_raw(dtype: DType, shape: &[usize], reader: &mut dyn Read) -> Result<Self> {
        Self::read_raw_with(dtype, shape, reader, &|dtype, shape| Self::zeros(dtype, shape))
    }

    pub(crate) fn read_raw_with(
        dtype: DType,
        shape: &[usize],
        reader: &mut dyn Read,
        zeros: &Zeros,
    ) -> Result<Self> {
        let mut tensor = zeros(if dtype == DType::Bool { DType::U8 } else { dtype }, shape)?;
        reader.read_exact(tensor.raw_mut()?).map_err(Error::from_io)?;
        tensor.cast(dtype)
    }

    /// Like `==`, but by bits: zero has a sign, and NaN is itself.
    pub(crate) fn is_identical(&self, other: &Self) -> bool {
        match (self.raw(), other.raw()) {
            (Ok(own), Ok(others)) => {
                (self.dtype, self.shape(), own) == (other.dtype, other.shape(), others)
            }
            _ => self == other,
        }
    }

    /// The bytes of a numeric or boolean tensor.
    pub(crate) fn raw(&self) -> Result<&[u8]> {
        Ok(match self.dtype.size() {
            Some(1) if self.dtype == DType::Bool => bytemuck::cast_slice(self.words::<bool>()),
            Some(1) => self.words(),
            Some(2) => bytemuck::cast_slice(self.words::<u16>()),
            Some(4) => bytemuck::cast_slice(self.words::<u32>()),
            Some(8) => bytemuck::cast_slice(self.words::<u64>()),
            Some(_) => bytemuck::cast_slice(self.words::<Complex<f64>>()),
            None => bail!(Unimplemented, "{} elements have no fixed size", self.dtype),
        })
    }

    /// The bytes of a numeric tensor that nothing shares.
    pub(crate) fn raw_mut(&mut self) -> Result<&mut [u8]> {
        Ok(match self.dtype.size() {
            Some(1) => self.words_mut(),
            Some(2) => bytemuck::cast_slice_mut(self.words_mut::<u16>()),
            Some(4) => bytemuck::cast_slice_mut(self.words_mut::<u32>()),
            Some(8) => bytemuck::cast_slice_mut(self.words_mut::<u64>()),
            Some(_) => bytemuck::cast_slice_mut(self.words_mut::<Complex<f64>>()),
            None => bail!(Unimplemented, "{} elements have no fixed size", self.dtype),
        })
    }
}
