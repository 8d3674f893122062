//! A StableHLO module once it has been read, with no trace of the version that wrote it.

use std::collections::HashMap;
use std::sync::Arc;

use crate::error::{Result, error};
use crate::tensor::{DType, Tensor};

/// A value's position in [`Module::types`].
pub type ValueId = usize;

#[derive(Debug, Default)]
pub struct Module {
    pub functions: HashMap<String, Function>,
    /// The type of each value. A value is defined once, and before every use of it.
    pub types: Vec<Arc<Type>>,
}

#[derive(Debug)]
pub struct Function {
    pub body: Region,
    /// The attributes of each argument, such as `jax.token`. The list may be empty.
    pub argument_attrs: Vec<Attrs>,
}

/// One block of ops. It may use the values of the regions around it.
#[derive(Debug, Default)]
pub struct Region {
    pub arguments: Vec<ValueId>,
    /// The ops before the `return`.
    pub ops: Vec<Op>,
    pub results: Vec<ValueId>,
}

#[derive(Debug)]
pub struct Op {
    /// As in `dot_general`. Only an op of another dialect has a prefix, as in `sdy.reshard`.
    pub name: Arc<str>,
    pub operands: Vec<ValueId>,
    pub results: Vec<ValueId>,
    pub attrs: Attrs,
    pub regions: Vec<Region>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Type {
    /// A tensor of a dtype that we have. An open size is `None`.
    Tensor(DType, Vec<Option<usize>>),
    Token,
    Tuple(Vec<Arc<Type>>),
    /// Any other type, described for a message, as in `a tensor of f8E4M3FN`.
    Other(String),
}

#[derive(Clone, Debug)]
pub enum Attr {
    Bool(bool),
    Int(i64),
    Float(f64),
    /// A string, a symbol, or a case of an enumeration in StableHLO's spelling, such as `GE`.
    Text(Arc<[u8]>),
    /// A tensor of this shape. If all its elements are one value, that may be given as a scalar.
    Tensor(Vec<usize>, Tensor),
    Array(Arc<[Attr]>),
    Dictionary(Attrs),
    /// An attribute that changes no result, or a tensor of a dtype that we lack.
    Other,
}

#[derive(Clone, Debug, Default)]
pub struct Attrs(pub Arc<[(Arc<str>, Attr)]>);

impl Attrs {
    pub fn get(&self, name: &str) -> Option<&Attr> {
        self.0.iter().find_map(|(key, value)| (**key == *name).then_some(value))
    }

    fn typed<'a, T>(&'a self, name: &str, read: impl Fn(&'a Attr) -> Option<T>) -> Result<T> {
        let fault = || error!(InvalidArgument, "its attribute {name} is missing or malformed");
        self.get(name).and_then(read).ok_or_else(fault)
    }

    pub fn flag(&self, name: &str) -> Result<bool> {
        self.typed(name, |attr| if let Attr::Bool(flag) = attr { Some(*flag) } else { None })
    }

    pub fn int(&self, name: &str) -> Result<i64> {
        self.typed(name, |attr| if let Attr::Int(number) = attr { Some(*number) } else { None })
    }

    pub fn float(&self, name: &str) -> Result<f64> {
        self.typed(name, |attr| if let Attr::Float(number) = attr { Some(*number) } else { None })
    }

    pub fn text(&self, name: &str) -> Result<&str> {
        self.typed(name, |attr| match attr {
            Attr::Text(text) => str::from_utf8(text).ok(),
            _ => None,
        })
    }

    /// The elements of a short tensor of integers or booleans, in row-major order.
    pub fn ints(&self, name: &str) -> Result<Vec<i64>> {
        const LONGEST: usize = 1 << 12;
        self.typed(name, |attr| {
            let Attr::Tensor(shape, values) = attr else { return None };
            let count = shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size));
            let count = count.filter(|&count| count <= LONGEST)?;
            let values = values.cast(DType::I64).ok()?;
            Some(values.as_slice::<i64>().ok()?.iter().copied().cycle().take(count).collect())
        })
    }
}
