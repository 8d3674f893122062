//! Node attributes.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::decode::{decode_dtype, decode_shape, decode_tensor};
use crate::error::{Code, Error, Result, bail, error};
use crate::proto::{AttrKind, AttrList, AttrValue, NameAttrList, TensorProto};
use crate::tensor::{DType, PartialShape, Tensor};

#[derive(Clone, Debug, PartialEq)]
pub enum Attr {
    Int(i64),
    Float(f32),
    Bool(bool),
    Bytes(Vec<u8>),
    /// TensorFlow's `DataType` number, which may be one that we do not support.
    Type(i32),
    Shape(PartialShape),
    Tensor(Tensor),
    /// The function is shared, since placeholders can copy one into itself at each level of calls.
    Function(Arc<FunctionRef>),
    List(Vec<Attr>),
    /// A value that could not be decoded. It is an error only once something needs it.
    Unreadable(Code, String),
}

/// A library function, with values for the attributes that it is a template over.
#[derive(Clone, Debug, PartialEq)]
pub struct FunctionRef {
    pub name: String,
    pub attrs: Attrs,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Attrs(Vec<(String, Attr)>);

type DecodeTensor<'a> = dyn Fn(&TensorProto) -> Result<Tensor> + 'a;

impl Attrs {
    /// Decodes all but the hints, whose names start with `_`. Placeholders are filled from
    /// `caller`.
    pub fn decode(attrs: &BTreeMap<String, AttrValue>, caller: &Attrs) -> Self {
        Self::decode_with(attrs, caller, &decode_tensor)
    }

    /// Like [`Self::decode`], without the cost of any constant.
    pub fn types_of(attrs: &BTreeMap<String, AttrValue>) -> Self {
        Self::decode_with(attrs, &Self::default(), &|_| Ok(Tensor::default()))
    }

    pub fn decode_with(
        attrs: &BTreeMap<String, AttrValue>,
        caller: &Attrs,
        tensors: &DecodeTensor,
    ) -> Self {
        let attrs = attrs.iter().filter(|(name, _)| !name.starts_with('_'));
        let decode = |value| Attr::decode(value, caller, tensors);
        Self(attrs.map(|(name, value)| (name.clone(), decode(value))).collect())
    }

    /// The bytes that a clone takes. A clone shares tensors and functions with the original.
    pub fn footprint(&self) -> usize {
        self.iter().map(|(name, attr)| size_of::<String>() + name.len() + attr.footprint()).sum()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &Attr)> {
        self.0.iter().map(|(name, attr)| (name.as_str(), attr))
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut Attr> {
        self.0.iter_mut().map(|(_, attr)| attr)
    }

    pub fn raw(&self, name: &str) -> Option<&Attr> {
        self.iter().find(|(key, _)| *key == name).map(|(_, attr)| attr)
    }

    pub fn remove(&mut self, name: &str) -> Option<Attr> {
        let index = self.0.iter().position(|(key, _)| key == name)?;
        Some(self.0.remove(index).1)
    }

    pub fn set(&mut self, name: &str, attr: Attr) {
        self.remove(name);
        self.0.push((name.to_owned(), attr));
    }

    pub fn get<'a, T: FromAttr<'a>>(&'a self, name: &str) -> Result<T> {
        self.optional(name)?.ok_or_else(|| error!(InvalidArgument, "attribute {name:?} is missing"))
    }

    /// TensorFlow leaves out attributes that have their default value.
    pub fn optional<'a, T: FromAttr<'a>>(&'a self, name: &str) -> Result<Option<T>> {
        let value = self.raw(name).map(T::from_attr).transpose();
        value.map_err(|error| error.within(format_args!("attribute {name:?}")))
    }
}

impl Attr {
    fn footprint(&self) -> usize {
        size_of::<Self>()
            + match self {
                Self::Bytes(bytes) => bytes.len(),
                Self::List(items) => items.iter().map(Self::footprint).sum(),
                _ => 0,
            }
    }

    fn decode(value: &AttrValue, caller: &Attrs, decode_tensor: &DecodeTensor) -> Self {
        let tensor = |proto: &TensorProto| {
            decode_tensor(proto).map_or_else(
                |error| Self::Unreadable(error.code(), error.message().to_owned()),
                Self::Tensor,
            )
        };
        let function = |proto: &NameAttrList| {
            Self::Function(Arc::new(FunctionRef {
                name: proto.name.clone(),
                attrs: Attrs::decode_with(&proto.attr, caller, decode_tensor),
            }))
        };
        match &value.value {
            None => Self::List(Vec::new()),
            Some(AttrKind::Int(value)) => Self::Int(*value),
            Some(AttrKind::Float(value)) => Self::Float(*value),
            Some(AttrKind::Bool(value)) => Self::Bool(*value),
            Some(AttrKind::Bytes(value)) => Self::Bytes(value.clone()),
            Some(AttrKind::Type(value)) => Self::Type(*value),
            Some(AttrKind::Shape(value)) => Self::Shape(decode_shape(Some(value))),
            Some(AttrKind::Tensor(value)) => tensor(value),
            Some(AttrKind::Func(value)) => function(value),
            Some(AttrKind::Placeholder(name)) => caller.raw(name).cloned().unwrap_or_else(|| {
                Self::Unreadable(Code::NotFound, format!("the caller gives no value for {name:?}"))
            }),
            Some(AttrKind::List(list)) => {
                let AttrList { s, i, f, b, r#type, shape, tensor: tensors, func } = &**list;
                let items = (s.iter().cloned().map(Self::Bytes))
                    .chain(i.iter().copied().map(Self::Int))
                    .chain(f.iter().copied().map(Self::Float))
                    .chain(b.iter().copied().map(Self::Bool))
                    .chain(r#type.iter().copied().map(Self::Type))
                    .chain(shape.iter().map(|shape| Self::Shape(decode_shape(Some(shape)))))
                    .chain(tensors.iter().map(tensor))
                    .chain(func.iter().map(function));
                Self::List(items.collect())
            }
        }
    }

    fn mismatch<T>(&self, expected: &str) -> Result<T> {
        match self {
            Self::Unreadable(code, message) => Err(Error::new(*code, message)),
            _ => bail!(InvalidArgument, "expected {expected}"),
        }
    }
}

/// A Rust type that an attribute can be read as.
pub trait FromAttr<'a>: Sized {
    fn from_attr(attr: &'a Attr) -> Result<Self>;
}

macro_rules! from_attr {
    ($($type:ty, $expected:literal, $pattern:pat => $value:expr;)+) => {$(
        impl<'a> FromAttr<'a> for $type {
            fn from_attr(attr: &'a Attr) -> Result<Self> {
                match attr {
                    $pattern => $value,
                    _ => attr.mismatch($expected),
                }
            }
        }
    )+};
}

from_attr! {
    i64, "an integer", Attr::Int(value) => Ok(*value);
    usize, "an integer that is not negative", Attr::Int(value @ 0..) => Ok(*value as usize);
    f32, "a float", Attr::Float(value) => Ok(*value);
    bool, "a boolean", Attr::Bool(value) => Ok(*value);
    &'a str, "a string", Attr::Bytes(bytes) => {
        str::from_utf8(bytes).map_err(|_| error!(InvalidArgument, "expected UTF-8"))
    };
    &'a [u8], "a string", Attr::Bytes(bytes) => Ok(bytes);
    DType, "a type", Attr::Type(number) => decode_dtype(*number);
    &'a PartialShape, "a shape", Attr::Shape(shape) => Ok(shape);
    &'a Tensor, "a tensor", Attr::Tensor(tensor) => Ok(tensor);
    &'a FunctionRef, "a function", Attr::Function(function) => Ok(function);
    &'a [Attr], "a list", Attr::List(items) => Ok(items);
}

impl<'a, T: FromAttr<'a>> FromAttr<'a> for Vec<T> {
    fn from_attr(attr: &'a Attr) -> Result<Self> {
        <&[Attr]>::from_attr(attr)?.iter().map(T::from_attr).collect()
    }
}
