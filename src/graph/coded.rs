//! The dtypes that exist only inside a graph, where integers of the same width carry them.

use super::{Attr, decode_dtype};
use crate::error::Result;
use crate::tensor::DType;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CodedType {
    /// `qint8` and its like, which hold the same numbers as this integer type.
    Quantized(DType),
    /// `float8_e5m2`, whose bits are carried as `uint8`.
    E5M2,
    /// `float8_e4m3fn`, whose bits are carried as `uint8`.
    E4M3,
}

impl CodedType {
    /// The type with this `DataType` number. TensorFlow's CPU has no casts for the other 8-bit floats.
    pub fn of(number: i32) -> Option<Self> {
        Some(match number {
            11 => Self::Quantized(DType::I8),
            12 => Self::Quantized(DType::U8),
            13 => Self::Quantized(DType::I32),
            15 => Self::Quantized(DType::I16),
            16 => Self::Quantized(DType::U16),
            24 => Self::E5M2,
            25 => Self::E4M3,
            _ => return None,
        })
    }

    pub fn of_attr(attr: &Attr) -> Option<Self> {
        if let Attr::Type(number) = attr { Self::of(*number) } else { None }
    }

    pub fn carrier(self) -> DType {
        if let Self::Quantized(integers) = self { integers } else { DType::U8 }
    }

    pub fn is_float(self) -> bool {
        !matches!(self, Self::Quantized(_))
    }
}

/// The dtype of the tensor that holds a model's constant or saved value of this `DataType`.
pub fn decode_carrier(number: i32) -> Result<DType> {
    CodedType::of(number).map_or_else(|| decode_dtype(number), |coded| Ok(coded.carrier()))
}
