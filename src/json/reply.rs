//! From tensors straight to JSON text.

use std::collections::BTreeMap;
use std::io;

use base64::display::Base64Display;
use base64::engine::general_purpose::STANDARD;
use half::{bf16, f16};
use num_complex::Complex;
use serde::ser::{Serialize, Serializer};

use crate::error::{Result, ensure};
use crate::graph::split_tensor_name;
use crate::tensor::{DType, Element, Tensor, with_types};

/// A tensor without elements takes no memory, however many empty arrays it would be written as.
const MAX_EMPTY_ARRAYS: usize = 1 << 24;

/// Named tensors that JSON can hold, ready to be written as one object.
///
/// ```
/// use tensorcast::{Tensor, json};
///
/// let (ids, mut text) = (Tensor::from(vec![3i64, 1]), Vec::new());
/// json::Reply::new([("ids", &ids)])?.write_to(&mut text)?;
/// assert_eq!(text, br#"{"ids":[3,1]}"#);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Reply<'a>(BTreeMap<&'a str, &'a Tensor>);

impl<'a> Reply<'a> {
    /// Takes named tensors, such as [`Outputs::iter`](crate::Outputs::iter) gives.
    ///
    /// This method fails for a resource or a variant, and for a tensor without elements that would
    /// be more than 2²⁴ arrays.
    pub fn new(outputs: impl IntoIterator<Item = (&'a str, &'a Tensor)>) -> Result<Self> {
        let checked = outputs.into_iter().map(|(name, tensor)| {
            check(tensor).map_err(|error| error.about(format_args!("output {name:?}")))?;
            Ok((name, tensor))
        });
        checked.collect::<Result<_>>().map(Self)
    }

    /// Writes the reply in many small pieces, so a file or a socket needs a buffer.
    pub fn write_to(&self, writer: impl io::Write) -> io::Result<()> {
        write(Columns(self), NonFinite::Quoted, writer)
    }

    pub(super) fn outputs(&self) -> impl Iterator<Item = (&str, Output<'_>)> {
        self.0.iter().map(|(&name, &tensor)| (name, Output { name, tensor, row: None }))
    }
}

pub fn write(value: impl Serialize, spelling: NonFinite, writer: impl io::Write) -> io::Result<()> {
    Ok(value.serialize(&mut serde_json::Serializer::with_formatter(writer, spelling))?)
}

/// An object of all the outputs.
pub struct Columns<'a>(pub &'a Reply<'a>);

impl Serialize for Columns<'_> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_map(self.0.outputs())
    }
}

/// How NaN and the infinities are written. They reach the formatter as arrays of bytes.
#[derive(Clone, Copy)]
pub enum NonFinite {
    Quoted,
    #[cfg(feature = "server")]
    Bare,
}

impl serde_json::ser::Formatter for NonFinite {
    fn write_byte_array<W: io::Write + ?Sized>(
        &mut self,
        out: &mut W,
        word: &[u8],
    ) -> io::Result<()> {
        let quote: &[u8] = if matches!(self, Self::Quoted) { b"\"" } else { b"" };
        [quote, word, quote].iter().try_for_each(|part| out.write_all(part))
    }
}

fn check(tensor: &Tensor) -> Result<()> {
    let (dtype, shape) = (tensor.dtype(), tensor.shape());
    let is_opaque = matches!(dtype, DType::Resource | DType::Variant);
    ensure!(!is_opaque, Unimplemented, "JSON cannot hold a {dtype}");
    let arrays =
        shape.iter().rfold(1, |inner: usize, &len| len.saturating_mul(inner).saturating_add(1));
    ensure!(
        !tensor.is_empty() || arrays <= MAX_EMPTY_ARRAYS,
        ResourceExhausted,
        "shape {shape:?} has no elements, but would be over {MAX_EMPTY_ARRAYS} arrays in JSON"
    );
    Ok(())
}

pub struct Output<'a> {
    pub name: &'a str,
    pub tensor: &'a Tensor,
    /// The one row to write, instead of the whole tensor.
    pub row: Option<usize>,
}

impl Output<'_> {
    fn nest<'t, T: Element, L: Serialize, S: Serializer>(
        &'t self,
        out: S,
        spell: impl Fn(&'t T) -> L + Copy,
    ) -> Result<S::Ok, S::Error> {
        let whole = Nested { shape: self.tensor.shape(), elements: self.tensor.words(), spell };
        match self.row {
            Some(row) => whole.row(row).serialize(out),
            None => whole.serialize(out),
        }
    }
}

impl Serialize for Output<'_> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        match self.tensor.dtype() {
            DType::F16 => self.nest(out, |x: &f16| Float(x.to_f32())),
            DType::BF16 => self.nest(out, |x: &bf16| Float(x.to_f32())),
            DType::F32 => self.nest(out, |x: &f32| Float(*x)),
            DType::F64 => self.nest(out, |x: &f64| Float(*x)),
            DType::Complex64 => self.nest(out, |z: &Complex<f32>| [z.re, z.im].map(Float)),
            DType::Complex128 => self.nest(out, |z: &Complex<f64>| [z.re, z.im].map(Float)),
            DType::String => {
                let is_binary = split_tensor_name(self.name).0.ends_with("_bytes");
                self.nest(out, |bytes: &Vec<u8>| Bytes { bytes, is_binary })
            }
            dtype => with_types!(dtype, T => self.nest(out, |x: &T| *x), _ => {
                unreachable!("a reply has no {dtype}")
            }, [Bool: bool, I8: i8, I16: i16, I32: i32, I64: i64, U8: u8, U16: u16, U32: u32, U64: u64]),
        }
    }
}

struct Nested<'t, T, F> {
    shape: &'t [usize],
    elements: &'t [T],
    spell: F,
}

impl<T, F: Copy> Nested<'_, T, F> {
    fn row(&self, at: usize) -> Self {
        let step = self.elements.len() / self.shape[0];
        Self { shape: &self.shape[1..], elements: &self.elements[at * step..][..step], ..*self }
    }
}

impl<'t, T, L: Serialize, F: Fn(&'t T) -> L + Copy> Serialize for Nested<'t, T, F> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let Self { shape, elements, spell } = *self;
        match shape {
            [] => spell(&elements[0]).serialize(out),
            [_] => out.collect_seq(elements.iter().map(spell)),
            [len, ..] => out.collect_seq((0..*len).map(|at| self.row(at))),
        }
    }
}

/// A float that keeps its width, so that 0.1 is not written as 0.10000000149011612.
pub struct Float<T>(pub T);

impl<T: Copy + Into<f64> + Serialize> Serialize for Float<T> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        match self.0.into() {
            value if value.is_finite() => self.0.serialize(out),
            f64::INFINITY => out.serialize_bytes(b"Infinity"),
            f64::NEG_INFINITY => out.serialize_bytes(b"-Infinity"),
            _ => out.serialize_bytes(b"NaN"),
        }
    }
}

struct Bytes<'t> {
    bytes: &'t [u8],
    /// Whether the string is written as base64 even if it happens to be text.
    is_binary: bool,
}

impl Serialize for Bytes<'_> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        match str::from_utf8(self.bytes) {
            Ok(text) if !self.is_binary => out.serialize_str(text),
            _ => out.collect_map([(
                "b64",
                format_args!("{}", Base64Display::new(self.bytes, &STANDARD)),
            )]),
        }
    }
}
