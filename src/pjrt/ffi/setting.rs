//! The values of options and attributes.

use std::fmt;

use super::abi::{Array, NamedValue, Scalar};

/// The value of one of a plugin's [options](crate::pjrt::LoadPlugin::option). A plugin may insist
/// on the type that it expects.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Setting {
    /// A string.
    Text(String),
    /// An integer.
    Int(i64),
    /// A list of integers.
    Ints(Vec<i64>),
    /// A float.
    Float(f32),
    /// A boolean.
    Bool(bool),
}

impl Setting {
    /// The result points into `self` and `name`.
    pub(super) fn lend(&self, name: &str) -> NamedValue {
        let (kind, value, len) = match self {
            Self::Text(text) => (0, Scalar { text: text.as_ptr() }, text.len()),
            Self::Int(int) => (1, Scalar { int: *int }, 1),
            Self::Ints(ints) => (2, Scalar { ints: ints.as_ptr() }, ints.len()),
            Self::Float(float) => (3, Scalar { float: *float }, 1),
            Self::Bool(flag) => (4, Scalar { flag: (*flag).into() }, 1),
        };
        let (size, extensions) = (size_of::<NamedValue>(), std::ptr::null_mut());
        NamedValue { size, extensions, name: name.as_bytes().into(), kind, value, len }
    }

    /// Reads a list of named values, leaving out those whose kinds came after our version.
    ///
    /// # Safety
    /// The array and all that it points to must be valid.
    pub(super) unsafe fn read_all(values: &Array<NamedValue>) -> Vec<(String, Self)> {
        let read = |&NamedValue { ref name, kind, ref value, len, .. }: &NamedValue| {
            // SAFETY: the kind says which field is set, and the caller vouches for the pointers.
            unsafe {
                let setting = match kind {
                    0 => Self::Text(Array { start: value.text, len }.text()),
                    1 => Self::Int(value.int),
                    2 => Self::Ints(Array { start: value.ints, len }.read().to_vec()),
                    3 => Self::Float(value.float),
                    4 => Self::Bool(value.flag != 0),
                    _ => return None,
                };
                Some((name.text(), setting))
            }
        };
        // SAFETY: the caller vouches for the array.
        unsafe { values.read() }.iter().filter_map(read).collect()
    }
}

impl fmt::Display for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Text(text) => text.fmt(f),
            Self::Int(int) => int.fmt(f),
            Self::Ints(ints) => write!(f, "{ints:?}"),
            Self::Float(float) => float.fmt(f),
            Self::Bool(flag) => flag.fmt(f),
        }
    }
}

macro_rules! from {
    ($($type:ty => $variant:ident),+) => {$(
        impl From<$type> for Setting {
            fn from(value: $type) -> Self {
                Self::$variant(value.into())
            }
        }
    )+};
}

from!(
    &str => Text, String => Text, i32 => Int, i64 => Int, Vec<i64> => Ints, f32 => Float,
    bool => Bool
);
