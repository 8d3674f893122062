//! The nodes of a function, with names and attributes as TensorFlow spells them.

use std::collections::{BTreeMap, HashSet};

use crate::error::{Error, Result, bail};
use crate::graph::{Attr, Attrs, CodedType, Node, encode_dtype, encode_shape, encode_tensor};
use crate::proto::{AttrKind, AttrList, AttrValue, NameAttrList, NodeDef};
use crate::tensor::PartialShape;

/// A value's name as a function body reads it, and the value's `DataType`.
pub type Output = (String, i32);

/// A function that is being written.
#[derive(Default)]
pub struct FunctionBody {
    pub nodes: Vec<NodeDef>,
    names: HashSet<String>,
    pub captures: BTreeMap<usize, Output>,
}

impl FunctionBody {
    /// Returns an unused name as near to the model's as TensorFlow allows, since the worker's
    /// errors will show the name.
    pub fn new_name(&mut self, wanted: &str) -> String {
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || "_./".contains(c);
        let stem = wanted.replace(|c| !is_allowed(c), "_");
        let mut name = match stem.starts_with(|c: char| c.is_ascii_alphanumeric()) {
            true => stem,
            false => format!("node{stem}"),
        };
        while !self.names.insert(name.clone()) {
            name = format!("{name}_{}", self.names.len());
        }
        name
    }

    /// Adds a node, and returns its name.
    pub fn add(
        &mut self,
        name: &str,
        op: &str,
        input: Vec<String>,
        attrs: &Attrs,
    ) -> Result<String> {
        let encode = |(name, attr): (&str, _)| {
            let value = encode_attr(attr)
                .map_err(|error| error.within(format_args!("attribute {name:?}")))?;
            Ok((name.to_owned(), AttrValue { value: Some(value) }))
        };
        let (name, attr) = (self.new_name(name), attrs.iter().map(encode).collect::<Result<_>>()?);
        self.nodes.push(NodeDef {
            name: name.clone(),
            op: op.to_owned(),
            input,
            attr,
            device: String::new(),
        });
        Ok(name)
    }

    /// Gives a node that converts from a coded type its first input in that type, and not in the
    /// integers that carry it.
    pub fn declare_input(&mut self, node: &Node, inputs: &mut [Output]) -> Result<()> {
        let attr = match node.op.as_str() {
            "Cast" => "SrcT",
            "Dequantize" => "T",
            _ => return Ok(()),
        };
        if let (Some(&Attr::Type(declared)), [input, ..]) = (node.attrs.raw(attr), inputs)
            && CodedType::of(declared).is_some()
        {
            *input = self.bitcast(input, declared)?;
        }
        Ok(())
    }

    /// A value of a coded type as the integers that carry it. Any other value is left as it is.
    pub fn carry(&mut self, value: Output) -> Result<Output> {
        match CodedType::of(value.1) {
            Some(coded) => self.bitcast(&value, encode_dtype(coded.carrier())),
            None => Ok(value),
        }
    }

    fn bitcast(&mut self, (value, from): &Output, to: i32) -> Result<Output> {
        let mut attrs = Attrs::default();
        attrs.set("T", Attr::Type(*from));
        attrs.set("type", Attr::Type(to));
        let name = self.add("reinterpreted", "Bitcast", vec![value.clone()], &attrs)?;
        Ok((format!("{name}:output:0"), to))
    }

    /// Adds a value that is never read, for a branch to return where the other has a real one.
    pub fn fake_param(&mut self, dtype: i32) -> Result<Output> {
        let mut attrs = Attrs::default();
        attrs.set("dtype", Attr::Type(dtype));
        attrs.set("shape", Attr::Shape(PartialShape::from(&[][..])));
        Ok((format!("{}:output:0", self.add("unused", "FakeParam", Vec::new(), &attrs)?), dtype))
    }
}

fn encode_attr(attr: &Attr) -> Result<AttrKind> {
    Ok(match attr {
        Attr::Int(value) => AttrKind::Int(*value),
        Attr::Float(value) => AttrKind::Float(*value),
        Attr::Bool(value) => AttrKind::Bool(*value),
        Attr::Bytes(value) => AttrKind::Bytes(value.clone()),
        Attr::Type(value) => AttrKind::Type(*value),
        Attr::Shape(shape) => AttrKind::Shape(encode_shape(shape)),
        Attr::Tensor(tensor) => AttrKind::Tensor(Box::new(encode_tensor(tensor)?)),
        Attr::Function(function) => {
            AttrKind::Func(NameAttrList { name: function.name.clone(), attr: BTreeMap::new() })
        }
        Attr::Unreadable(code, message) => return Err(Error::new(*code, message)),
        Attr::List(items) => {
            let mut list = AttrList::default();
            for item in items {
                match encode_attr(item)? {
                    AttrKind::Int(value) => list.i.push(value),
                    AttrKind::Float(value) => list.f.push(value),
                    AttrKind::Bool(value) => list.b.push(value),
                    AttrKind::Bytes(value) => list.s.push(value),
                    AttrKind::Type(value) => list.r#type.push(value),
                    AttrKind::Shape(shape) => list.shape.push(shape),
                    AttrKind::Tensor(tensor) => list.tensor.push(*tensor),
                    AttrKind::Func(function) => list.func.push(function),
                    AttrKind::List(_) | AttrKind::Placeholder(_) => {
                        bail!(InvalidArgument, "lists cannot be nested")
                    }
                }
            }
            AttrKind::List(Box::new(list))
        }
    })
}
