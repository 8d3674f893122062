//! Decodes the types of VHLO, and the builtin ones that other dialects use beside it.

use std::sync::Arc;

use super::container::{Entry, excerpt};
use super::cursor::{Cursor, damaged, entry};
use super::ir::Type;
use super::limits::MAX_TUPLE_SIZE;
use super::reader::{Nested, Nesting, Reader};
use crate::error::{Result, ensure};
use crate::tensor::{DType, element_count};

#[derive(Clone)]
pub struct DecodedType {
    pub ty: Arc<Type>,
    /// The dtype of a tensor whose elements have this type.
    pub element: Option<DType>,
    /// The number of types that this one is made of, itself included.
    size: usize,
}

impl DecodedType {
    fn new(ty: Type) -> Self {
        Self { ty: Arc::new(ty), element: None, size: 1 }
    }

    fn other(description: impl Into<String>) -> Self {
        Self::new(Type::Other(description.into()))
    }

    fn element(dtype: DType) -> Self {
        Self { element: Some(dtype), ..Self::other(dtype.to_string()) }
    }

    fn description(&self) -> &str {
        match &*self.ty {
            Type::Other(description) => description,
            _ => "a type that is no element",
        }
    }
}

fn vhlo_dtype(code: u64) -> Option<DType> {
    Some(match code {
        0 => DType::Bool,
        2 => DType::BF16,
        3 => DType::F16,
        4 => DType::F32,
        5 => DType::F64,
        11 => DType::I8,
        12 => DType::I16,
        13 => DType::I32,
        // The first is `index`.
        9 | 14 => DType::I64,
        16 => DType::U8,
        17 => DType::U16,
        18 => DType::U32,
        19 => DType::U64,
        _ => return None,
    })
}

/// Describes one of the types that no value of ours can have.
fn vhlo_description(code: u64) -> Option<&'static str> {
    Some(match code {
        6 => "f8E4M3FN",
        7 => "f8E5M2",
        8 => "a function",
        10 => "i4",
        15 => "ui4",
        24 | 30 => "quantized numbers",
        25 => "a tensor of unknown rank",
        26 => "a witness",
        27 => "f8E4M3FNUZ",
        28 => "f8E5M2FNUZ",
        29 => "f8E4M3B11FNUZ",
        31 => "i2",
        32 => "ui2",
        33 => "none",
        34 => "tf32",
        35 => "f8E4M3",
        36 => "f8E3M4",
        37 => "f4E2M1FN",
        38 => "f6E2M3FN",
        39 => "f6E3M2FN",
        40 => "f8E8M0FNU",
        41 => "a buffer",
        42 => "a future",
        43 => "f8E5M3FNU",
        _ => return None,
    })
}

fn builtin_integer(width_and_sign: u64) -> DecodedType {
    const UNSIGNED: u64 = 2;
    DecodedType::element(match (width_and_sign >> 2, width_and_sign & 3 == UNSIGNED) {
        (1, false) => DType::Bool,
        (8, false) => DType::I8,
        (16, false) => DType::I16,
        (32, false) => DType::I32,
        (64, false) => DType::I64,
        (8, true) => DType::U8,
        (16, true) => DType::U16,
        (32, true) => DType::U32,
        (64, true) => DType::U64,
        (width, false) => return DecodedType::other(format!("i{width}")),
        (width, true) => return DecodedType::other(format!("ui{width}")),
    })
}

impl Reader<'_> {
    /// Returns the type at a position in the module's table.
    pub fn ty(&mut self, index: usize, nesting: &mut Nesting) -> Result<DecodedType> {
        if let Some(known) = entry(&self.types, index)? {
            return nesting.include(known.levels).map(|()| known.value.clone());
        }
        let mut within = nesting.child()?;
        let value = match self.container.types[index] {
            Entry::Vhlo(cursor) => self.vhlo_type(cursor, &mut within)?,
            Entry::Builtin(cursor) => self.builtin_type(cursor, &mut within)?,
            Entry::Text(b"!stablehlo.token") => DecodedType::new(Type::Token),
            Entry::Text(text) => DecodedType::other(excerpt(text)),
            Entry::Foreign(dialect) => {
                DecodedType::other(format!("a type of the dialect {}", excerpt(dialect)))
            }
        };
        self.count::<(Nested<DecodedType>, Type)>(1)?;
        self.count::<u8>(value.description().len())?;
        self.types[index] = Some(Box::new(Nested { value: value.clone(), levels: within.inner }));
        nesting.include(within.inner).map(|()| value)
    }

    fn vhlo_type(&mut self, mut cursor: Cursor, nesting: &mut Nesting) -> Result<DecodedType> {
        match cursor.varint()? {
            1 => self.complex(cursor, nesting),
            20 => self.tensor_type(cursor, nesting),
            // The attribute that comes first gives bounds of open sizes, which change no result.
            21 => cursor.index().and_then(|_| self.tensor_type(cursor, nesting)),
            22 => Ok(DecodedType::new(Type::Token)),
            23 => self.tuple(cursor, nesting),
            code => (vhlo_dtype(code).map(DecodedType::element))
                .or_else(|| vhlo_description(code).map(DecodedType::other))
                .ok_or_else(|| self.container.too_new(format_args!("the type numbered {code}"))),
        }
    }

    fn builtin_type(&mut self, mut cursor: Cursor, nesting: &mut Nesting) -> Result<DecodedType> {
        match cursor.varint()? {
            0 => cursor.varint().map(builtin_integer),
            1 => Ok(DecodedType::element(DType::I64)),
            3 => Ok(DecodedType::element(DType::BF16)),
            4 => Ok(DecodedType::element(DType::F16)),
            5 => Ok(DecodedType::element(DType::F32)),
            6 => Ok(DecodedType::element(DType::F64)),
            9 => self.complex(cursor, nesting),
            13 => self.tensor_type(cursor, nesting),
            14 => cursor.index().and_then(|_| self.tensor_type(cursor, nesting)),
            15 => self.tuple(cursor, nesting),
            code => Ok(DecodedType::other(format!("MLIR's builtin type numbered {code}"))),
        }
    }

    fn complex(&mut self, mut cursor: Cursor, nesting: &mut Nesting) -> Result<DecodedType> {
        let part = self.ty(cursor.index()?, nesting)?;
        Ok(match part.element {
            Some(DType::F32) => DecodedType::element(DType::Complex64),
            Some(DType::F64) => DecodedType::element(DType::Complex128),
            _ => DecodedType::other(format!("complex {}", part.description())),
        })
    }

    fn tensor_type(&mut self, mut cursor: Cursor, nesting: &mut Nesting) -> Result<DecodedType> {
        let rank = self.count::<Option<usize>>(cursor.count()?)?;
        let size = |_| match cursor.signed()? {
            // MLIR has marked an open size in both ways.
            i64::MIN | -1 => Ok(None),
            size => usize::try_from(size).map(Some).map_err(|_| damaged("a size is negative")),
        };
        let shape: Vec<_> = (0..rank).map(size).collect::<Result<_>>()?;
        element_count(&shape.iter().map(|size| size.unwrap_or(1)).collect::<Vec<_>>())?;
        let element = self.ty(cursor.index()?, nesting)?;
        Ok(match element.element {
            Some(dtype) => DecodedType::new(Type::Tensor(dtype, shape)),
            None => DecodedType::other(format!("a tensor of {}", element.description())),
        })
    }

    fn tuple(&mut self, mut cursor: Cursor, nesting: &mut Nesting) -> Result<DecodedType> {
        let (mut members, mut size) = (Vec::new(), 1);
        for _ in 0..self.count::<Arc<Type>>(cursor.count()?)? {
            let member = self.ty(cursor.index()?, nesting)?;
            size += member.size;
            ensure!(
                size <= MAX_TUPLE_SIZE,
                ResourceExhausted,
                "a tuple of the StableHLO module has more than the limit of {MAX_TUPLE_SIZE} parts"
            );
            members.push(member.ty);
        }
        Ok(DecodedType { size, ..DecodedType::new(Type::Tuple(members)) })
    }
}
