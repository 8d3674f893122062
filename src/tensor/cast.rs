//! Conversion between dtypes.

use num_traits::AsPrimitive;

use super::{DType, Element, Tensor, with_number};
use crate::error::{Result, bail};

impl Tensor {
    /// Converts the elements as `tf.cast` does: floats round to the nearest float and truncate to
    /// integers, integers wrap, and anything but zero is `true`. A float outside an integer's
    /// range, which TensorFlow leaves undefined, saturates. Strings do not convert.
    pub fn cast(&self, dtype: DType) -> Result<Self> {
        if self.dtype == dtype {
            return Ok(self.clone());
        }
        let mut converted = Self::zeros(dtype, self.shape())?;
        convert(self, &mut converted)?;
        Ok(converted)
    }
}

/// Fills `to` from `from`, which has another dtype and as many elements.
pub(crate) fn convert(from: &Tensor, to: &mut Tensor) -> Result<()> {
    let (source, target) = (from.dtype, to.dtype);
    let refuse = || bail!(Unimplemented, "cannot cast {source} to {target}");
    match (source, target) {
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
