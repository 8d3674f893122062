//! Tensors as text, in numpy's layout.

use std::fmt::{self, Write};

use num_complex::Complex;
use num_traits::Float;

use super::{DType, Tensor, with_number};

/// Larger tensors show only the ends of each dimension.
const SHOWN_IN_FULL: usize = 1000;
const EDGE: usize = 3;

impl Tensor {
    /// The dtype and shape, such as `float32[2, 3]`.
    pub(crate) fn summary(&self) -> String {
        format!("{}{:?}", self.dtype, self.shape())
    }

    fn write_element(&self, f: &mut fmt::Formatter<'_>, index: usize) -> fmt::Result {
        with_number!(self.dtype, T => {
            fmt::Debug::fmt(&self.words::<T>()[index], f)
        }, _ => match self.dtype {
            DType::Complex64 => write_complex(f, self.words::<Complex<f32>>()[index]),
            DType::Complex128 => write_complex(f, self.words::<Complex<f64>>()[index]),
            DType::Bool => write!(f, "{}", self.words::<bool>()[index]),
            DType::String => {
                let bytes = &self.words::<Vec<u8>>()[index];
                match str::from_utf8(bytes) {
                    Ok(text) => write!(f, "{text:?}"),
                    Err(_) => write!(f, "b\"{}\"", bytes.escape_ascii()),
                }
            }
            opaque => write!(f, "<{opaque}>"),
        })
    }

    fn write_axis(&self, f: &mut fmt::Formatter<'_>, axis: usize, index: usize) -> fmt::Result {
        let Some(&size) = self.shape.get(axis) else {
            return self.write_element(f, index);
        };
        let elide = self.len > SHOWN_IN_FULL && size > 2 * EDGE && !f.alternate();
        let separate = |f: &mut fmt::Formatter<'_>| match self.rank() - axis - 1 {
            0 => f.write_str(", "),
            inner => write!(f, ",{}{}", "\n".repeat(inner.min(2)), " ".repeat(axis + 1)),
        };
        f.write_char('[')?;
        let mut position = 0;
        while position < size {
            if position > 0 {
                separate(f)?;
            }
            if elide && position == EDGE {
                f.write_str("...")?;
                position = size - EDGE;
            } else {
                self.write_axis(f, axis + 1, index * size + position)?;
                position += 1;
            }
        }
        f.write_char(']')
    }
}

fn write_complex<T: Float + fmt::Debug>(f: &mut fmt::Formatter<'_>, z: Complex<T>) -> fmt::Result {
    z.re.fmt(f)?;
    f.write_char(if z.im.is_sign_negative() && !z.im.is_nan() { '-' } else { '+' })?;
    z.im.abs().fmt(f)?;
    f.write_char('j')
}

/// Prints nested brackets. Above 1,000 elements the middle of each dimension is left out, unless
/// you ask for `{:#}`. A precision or width, as in `{:6.3}`, applies to each number.
impl fmt::Display for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_empty() { f.write_str("[]") } else { self.write_axis(f, 0, 0) }
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}{self}", self.summary(), if self.rank() > 1 { '\n' } else { ' ' })
    }
}
