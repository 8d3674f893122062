//! The values of attributes.

use std::collections::BTreeMap;

use crate::error::Result;
use crate::graph::{encode_dtype, encode_shape, encode_tensor};
use crate::proto::{AttrKind, AttrList, AttrValue, NameAttrList};
use crate::tensor::{DType, PartialShape, Tensor};

/// The value of an op's or a function's attribute. Numbers, strings, dtypes, shapes, tensors and
/// lists of them convert into one.
#[derive(Clone, Debug)]
pub struct Attribute(Result<AttrKind>);

impl Attribute {
    /// Stands for the value that the function's attribute `name` has in each instantiation or call.
    pub fn placeholder(name: impl Into<String>) -> Self {
        Self(Ok(AttrKind::Placeholder(name.into())))
    }

    pub(super) fn function(function: NameAttrList) -> Self {
        Self(Ok(AttrKind::Func(function)))
    }

    pub(super) fn list(list: AttrList) -> Self {
        Self(Ok(AttrKind::List(Box::new(list))))
    }

    pub(crate) fn encode(
        attributes: BTreeMap<String, Self>,
    ) -> Result<BTreeMap<String, AttrValue>> {
        let encode = |(name, Self(value)): (String, Self)| {
            let value = value.map_err(|error| error.within(format_args!("attribute {name:?}")))?;
            Ok((name, AttrValue { value: Some(value) }))
        };
        attributes.into_iter().map(encode).collect()
    }
}

macro_rules! conversions {
    ($($type:ty => $kind:ident, $list:ident, $convert:expr;)+) => {$(
        impl From<$type> for Attribute {
            fn from(value: $type) -> Self {
                Self(Ok(AttrKind::$kind($convert(value))))
            }
        }

        impl From<Vec<$type>> for Attribute {
            fn from(values: Vec<$type>) -> Self {
                let $list = values.into_iter().map($convert).collect();
                Self::list(AttrList { $list, ..AttrList::default() })
            }
        }
    )+};
}

conversions! {
    i32 => Int, i, i64::from;
    i64 => Int, i, i64::from;
    f32 => Float, f, f32::from;
    bool => Bool, b, bool::from;
    &str => Bytes, s, Vec::from;
    String => Bytes, s, Vec::from;
    DType => Type, r#type, encode_dtype;
    PartialShape => Shape, shape, |shape| encode_shape(&shape);
}

impl From<Tensor> for Attribute {
    fn from(tensor: Tensor) -> Self {
        Self(encode_tensor(&tensor).map(|tensor| AttrKind::Tensor(Box::new(tensor))))
    }
}
