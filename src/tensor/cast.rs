//! Conversion between dtypes.

use num_complex::Complex;
use num_traits::AsPrimitive;

use super::{DType, Element, Tensor, with_complex, with_number};
use crate::error::{Result, bail};

impl Tensor {
    /// Converts the elements as `tf.cast` does: floats round to the nearest float and truncate to
    /// integers, integers wrap, and anything but zero is `true`. A float outside an integer's
    /// range, which TensorFlow leaves undefined, saturates. A complex number gives a real dtype its
    /// real part. Strings do not convert.
    pub fn cast(&self, dtype: DType) -> Result<Self> {
        if self.dtype == dtype {
            return Ok(self.clone());
        }
        if self.dtype.is_complex() && !dtype.is_complex() {
            let mut real = Self::zeros(self.dtype.real(), self.shape())?;
            with_complex!(self.dtype, T => map(self, &mut real, |z: Complex<T>| z.re)?, _ => ());
            return real.cast(dtype);
        }
        let mut converted = Self::zeros(dtype, self.shape())?;
        convert(self, &mut converted)?;
        Ok(converted)
    }
}

/// Fills `to` from `from`, which has another dtype and as many elements. The conversion refuses to
/// drop imaginary parts, so that a kernel for real numbers cannot do that unawares.
pub(crate) fn convert(from: &Tensor, to: &mut Tensor) -> Result<()> {
    let (source, target) = (from.dtype, to.dtype);
    let refuse = || bail!(Unimplemented, "cannot cast {source} to {target}");
    match (source, target) {
        (DType::Complex64, DType::Complex128) => {
            map(from, to, |z: Complex<f32>| Complex::<f64>::new(z.re.into(), z.im.into()))
        }
        (DType::Complex128, DType::Complex64) => {
            map(from, to, |z: Complex<f64>| Complex::new(z.re as f32, z.im as f32))
        }
        (DType::Complex64 | DType::Complex128, _) => {
            bail!(Unimplemented, "dtype {source} is not supported by this op")
        }
        (_, DType::Complex64 | DType::Complex128) => with_complex!(target, T => match source {
            DType::Bool => map(from, to, |x: bool| Complex::<T>::new(x.into(), 0.0)),
            _ => with_number!(source, S => {
                map(from, to, |x: S| Complex::<T>::new(x.as_(), 0.0))
            }, _ => refuse()),
        }, _ => refuse()),
        (DType::Bool, _) => {
            with_number!(target, T => {
                map(from, to, |x: bool| -> T { u8::from(x).as_() })
            }, _ => refuse())
        }
        (_, DType::Bool) => {
            with_number!(source, S => map(from, to, |x: S| x != S::default()), _ => refuse())
        }
        _ => with_number!(source, S => {
            with_number!(target, T => map(from, to, <S as AsPrimitive<T>>::as_), _ => refuse())
        }, _ => refuse()),
    }
}

fn map<S: Element + Copy, T: Element>(
    from: &Tensor,
    to: &mut Tensor,
    f: impl Fn(S) -> T,
) -> Result<()> {
    for (to, &from) in to.words_mut().iter_mut().zip(from.words()) {
        *to = f(from);
    }
    Ok(())
}
