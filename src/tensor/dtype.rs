//! Element types.

use std::fmt;

/// The type of a tensor's elements. It prints as TensorFlow spells it, such as `float32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// [`f16`](crate::f16)
    F16,
    /// [`bf16`](crate::bf16)
    BF16,
    /// `f32`
    F32,
    /// `f64`
    F64,
    /// `i8`
    I8,
    /// `i16`
    I16,
    /// `i32`
    I32,
    /// `i64`
    I64,
    /// `u8`
    U8,
    /// `u16`
    U16,
    /// `u32`
    U32,
    /// `u64`
    U64,
    /// [`Complex<f32>`](crate::Complex)
    Complex64,
    /// [`Complex<f64>`](crate::Complex)
    Complex128,
    /// `bool`
    Bool,
    /// Byte strings, `Vec<u8>`. They need not be UTF-8.
    String,
    /// A handle to a variable. Only graphs use this dtype.
    Resource,
    /// A tensor list. Only graphs use this dtype.
    Variant,
}

impl DType {
    /// Whether this is one of the four floating-point types.
    pub fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::BF16 | Self::F32 | Self::F64)
    }

    /// Whether this is a signed or unsigned integer type.
    pub fn is_integer(self) -> bool {
        use DType::*;
        matches!(self, I8 | I16 | I32 | I64 | U8 | U16 | U32 | U64)
    }

    /// Whether this is one of the two complex types.
    pub fn is_complex(self) -> bool {
        matches!(self, Self::Complex64 | Self::Complex128)
    }

    /// The type of each part of a complex number. Any other type is returned as it is.
    pub(crate) fn real(self) -> Self {
        match self {
            Self::Complex64 => Self::F32,
            Self::Complex128 => Self::F64,
            other => other,
        }
    }

    /// Bytes that one element takes in a buffer. A string's contents lie elsewhere.
    pub(crate) fn footprint(self) -> usize {
        self.size().unwrap_or(size_of::<Vec<u8>>())
    }

    /// Bytes in one element, for numbers and booleans.
    pub(crate) fn size(self) -> Option<usize> {
        use DType::*;
        match self {
            I8 | U8 | Bool => Some(1),
            F16 | BF16 | I16 | U16 => Some(2),
            F32 | I32 | U32 => Some(4),
            F64 | I64 | U64 | Complex64 => Some(8),
            Complex128 => Some(16),
            String | Resource | Variant => None,
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::F16 => "float16",
            Self::BF16 => "bfloat16",
            Self::F32 => "float32",
            Self::F64 => "float64",
            Self::I8 => "int8",
            Self::I16 => "int16",
            Self::I32 => "int32",
            Self::I64 => "int64",
            Self::U8 => "uint8",
            Self::U16 => "uint16",
            Self::U32 => "uint32",
            Self::U64 => "uint64",
            Self::Complex64 => "complex64",
            Self::Complex128 => "complex128",
            Self::Bool => "bool",
            Self::String => "string",
            Self::Resource => "resource",
            Self::Variant => "variant",
        })
    }
}

/// Evaluates `$body` with `$T` as the Rust type of a real dtype, or else `$other`.
macro_rules! with_number {
    ($dtype:expr, $T:ident => $body:expr, _ => $other:expr) => {
        $crate::tensor::with_types!($dtype, $T => $body, _ => $other, [
            F16: half::f16, BF16: half::bf16, F32: f32, F64: f64,
            I8: i8, I16: i16, I32: i32, I64: i64, U8: u8, U16: u16, U32: u32, U64: u64
        ])
    };
}

/// Evaluates `$body` with `$T` as a type that can move the dtype's elements. Types of one size
/// share an arm, which keeps the code that only moves data small.
macro_rules! with_word {
    ($dtype:expr, $T:ident => $body:expr) => {{
        let dtype = $dtype;
        $crate::tensor::with_types!(dtype, $T => $body, _ => {
            $crate::error::bail!(Unimplemented, "{dtype} tensors are not supported here")
        }, [
            F32 | I32 | U32: u32, F64 | I64 | U64 | Complex64: u64, F16 | BF16 | I16 | U16: u16,
            I8 | U8: u8, Complex128: num_complex::Complex<f64>, Bool: bool, String: Vec<u8>
        ])
    }};
}

/// Evaluates `$body` with `$T` as the type of a complex dtype's parts, or else `$other`.
macro_rules! with_complex {
    ($dtype:expr, $T:ident => $body:expr, _ => $other:expr) => {
        $crate::tensor::with_types!($dtype, $T => $body, _ => $other, [
            Complex64: f32, Complex128: f64
        ])
    };
}

macro_rules! with_types {
    (
        $dtype:expr, $T:ident => $body:expr, _ => $other:expr,
        [$($($variant:ident)|+ : $type:ty),+]
    ) => {
        match $dtype {
            $($($crate::tensor::DType::$variant)|+ => {
                type $T = $type;
                $body
            })+
            _ => $other,
        }
    };
}

pub(crate) use {with_complex, with_number, with_types, with_word};
