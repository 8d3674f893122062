//! Decodes the attributes of VHLO, and the builtin ones that hold names, numbers and lists.

use std::sync::Arc;

use half::{bf16, f16};

use super::container::Entry;
use super::cursor::{Cursor, damaged, entry};
use super::ir::{Attr, Attrs, Type};
use super::reader::{Nested, Nesting, Reader};
use crate::error::Result;
use crate::tensor::{DType, Memory, Tensor, element_count};

/// Returns the name of the enumeration with this code, and its cases in the order of their numbers.
fn enumeration(code: u64) -> Option<(&'static str, &'static [&'static str])> {
    Some(match code {
        3 => ("comparison direction", &["EQ", "NE", "GE", "GT", "LE", "LT"]),
        4 => ("comparison type", &["NOTYPE", "FLOAT", "TOTALORDER", "SIGNED", "UNSIGNED"]),
        5 => (
            "custom call version",
            &[
                "API_VERSION_UNSPECIFIED",
                "API_VERSION_ORIGINAL",
                "API_VERSION_STATUS_RETURNING",
                "API_VERSION_STATUS_RETURNING_UNIFIED",
                "API_VERSION_TYPED_FFI",
            ],
        ),
        7 => ("Fourier transform", &["FFT", "IFFT", "RFFT", "IRFFT"]),
        11 => ("precision", &["DEFAULT", "HIGH", "HIGHEST"]),
        12 => ("random algorithm", &["DEFAULT", "THREE_FRY", "PHILOX"]),
        13 => ("random distribution", &["INVALID", "UNIFORM", "NORMAL"]),
        16 => ("transposition", &["TRANSPOSE_INVALID", "NO_TRANSPOSE", "TRANSPOSE", "ADJOINT"]),
        19 => ("accuracy mode", &["DEFAULT", "HIGHEST", "TOLERANCE"]),
        _ => return None,
    })
}

impl Reader<'_> {
    /// Returns the attribute at a position in the module's table.
    pub fn attribute(&mut self, index: usize, nesting: &mut Nesting) -> Result<Attr> {
        if let Some(known) = entry(&self.attributes, index)? {
            nesting.include(known.levels)?;
            return self.counted(known.value.clone());
        }
        let mut within = nesting.child()?;
        let value = match self.container.attributes[index] {
            Entry::Vhlo(cursor) => self.vhlo_attribute(cursor, &mut within)?,
            Entry::Builtin(cursor) => self.builtin_attribute(cursor, &mut within)?,
            Entry::Text(_) | Entry::Foreign(_) => Attr::Other,
        };
        let known = Nested { value: self.counted(value.clone())?, levels: within.inner };
        self.attributes[index] = Some(Box::new(known));
        nesting.include(within.inner)?;
        self.counted(value)
    }

    /// Counts the memory of a copy. Copies share all but a tensor's shape, which each has twice.
    pub fn counted(&mut self, attr: Attr) -> Result<Attr> {
        if let Attr::Tensor(shape, _) = &attr {
            self.count::<[usize; 2]>(shape.len())?;
        }
        self.count::<(Arc<str>, Attr)>(1).map(|_| attr)
    }

    fn vhlo_attribute(&mut self, mut cursor: Cursor, nesting: &mut Nesting) -> Result<Attr> {
        match cursor.varint()? {
            1 => self.array(cursor, nesting),
            2 => Ok(Attr::Bool(cursor.varint()? != 0)),
            6 => self.dictionary(cursor, nesting),
            8 | 9 => self.number(cursor),
            14 => self.string(cursor),
            15 => self.tensor(cursor),
            // These are aliases of buffers, types, bounds, accuracies and meshes.
            10 | 17 | 18 | 20..=25 => Ok(Attr::Other),
            code => {
                let Some((name, cases)) = enumeration(code) else {
                    let what = format_args!("the attribute numbered {code}");
                    return Err(self.container.too_new(what));
                };
                let number = cursor.index()?;
                let unknown = || self.container.too_new(format!("the {name} numbered {number}"));
                Ok(Attr::Text(cases.get(number).ok_or_else(unknown)?.as_bytes().into()))
            }
        }
    }

    fn builtin_attribute(&mut self, mut cursor: Cursor, nesting: &mut Nesting) -> Result<Attr> {
        match cursor.varint()? {
            0 => self.array(cursor, nesting),
            1 => self.dictionary(cursor, nesting),
            2 => self.string(cursor),
            // A symbol holds its name.
            4 => self.attribute(cursor.index()?, nesting),
            8 | 9 => self.number(cursor),
            _ => Ok(Attr::Other),
        }
    }

    fn array(&mut self, mut cursor: Cursor, nesting: &mut Nesting) -> Result<Attr> {
        let items = (0..cursor.count()?).map(|_| self.attribute(cursor.index()?, nesting));
        items.collect::<Result<_>>().map(Attr::Array)
    }

    fn dictionary(&mut self, mut cursor: Cursor, nesting: &mut Nesting) -> Result<Attr> {
        let mut items = Vec::new();
        for _ in 0..cursor.count()? {
            let Attr::Text(key) = self.attribute(cursor.index()?, nesting)? else {
                return Err(damaged("a key is not a string"));
            };
            self.count::<u8>(key.len())?;
            let key = String::from_utf8_lossy(&key).into();
            items.push((key, self.attribute(cursor.index()?, nesting)?));
        }
        Ok(Attr::Dictionary(Attrs(items.into())))
    }

    fn string(&mut self, mut cursor: Cursor) -> Result<Attr> {
        let &text = cursor.entry(&self.container.strings)?;
        self.count::<u8>(text.len()).map(|_| Attr::Text(text.into()))
    }

    /// A number is its type and then its bits, which are not sign-extended.
    fn number(&mut self, mut cursor: Cursor) -> Result<Attr> {
        let ty = self.ty(cursor.index()?, &mut Nesting::default())?;
        let Some(dtype) = ty.element else { return Ok(Attr::Other) };
        let bits = if dtype.size() == Some(1) { cursor.byte()?.into() } else { cursor.signed()? };
        Ok(match dtype {
            DType::Bool => Attr::Bool(bits != 0),
            DType::I8 => Attr::Int((bits as i8).into()),
            DType::I16 => Attr::Int((bits as i16).into()),
            DType::I32 => Attr::Int((bits as i32).into()),
            DType::F16 => Attr::Float(f16::from_bits(bits as u16).into()),
            DType::BF16 => Attr::Float(bf16::from_bits(bits as u16).into()),
            DType::F32 => Attr::Float(f32::from_bits(bits as u32).into()),
            DType::F64 => Attr::Float(f64::from_bits(bits as u64)),
            _ if dtype.is_integer() => Attr::Int(bits),
            _ => return Err(damaged("a number is complex")),
        })
    }

    fn tensor(&mut self, mut cursor: Cursor) -> Result<Attr> {
        let ty = self.ty(cursor.index()?, &mut Nesting::default())?.ty;
        let Type::Tensor(dtype, shape) = &*ty else { return Ok(Attr::Other) };
        let shape: Option<Vec<_>> = shape.iter().copied().collect();
        let shape = shape.ok_or_else(|| damaged("a constant has an open size"))?;
        let values = elements(*dtype, &shape, cursor.blob()?.rest(), self.budget)?;
        Ok(Attr::Tensor(shape, values.counted_as_weights(self.budget)?))
    }
}

/// Decodes a constant's elements, or the one value that they all have.
fn elements(dtype: DType, shape: &[usize], data: &[u8], budget: &Memory) -> Result<Tensor> {
    let (count, size) = (element_count(shape)?, dtype.footprint());
    let is_bool = dtype == DType::Bool;
    // Booleans are packed as bits, though some writers gave each a byte. A lone byte with all its
    // bits alike is one value in either case.
    let is_packed = is_bool && data.len() == count.div_ceil(8) && !matches!(data, [0 | 0xff]);
    let stored = match data.len() {
        _ if is_packed => shape,
        len if len == count * size || (len == size && count == 0) => shape,
        len if len == size => &[],
        len => {
            return Err(damaged(format!("a {dtype} constant of shape {shape:?} has {len} bytes")));
        }
    };
    let mut tensor = Tensor::zeroed_weights(dtype, stored, budget)?;
    if is_bool {
        for (at, flag) in tensor.words_mut::<bool>().iter_mut().enumerate() {
            *flag = if is_packed { data[at / 8] >> (at % 8) & 1 } else { data[at] } != 0;
        }
    } else if count > 0 {
        tensor.raw_mut()?.copy_from_slice(data);
    }
    Ok(tensor)
}
