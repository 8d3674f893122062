//! Adding one node.

use std::collections::BTreeMap;

use super::value::{Source, Value, Values};
use super::{Attribute, FunctionBuilder};
use crate::proto::{NameAttrList, NodeDef};
use crate::tensor::{DType, Element};

/// How a node is ordered against the nodes that use state.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub(super) enum StateOrder {
    Free,
    Read,
    Write,
}

/// A node that is about to be added.
#[derive(Debug)]
#[must_use = "the node is added by `output` or `finish`"]
pub struct OpBuilder<'a> {
    builder: &'a mut FunctionBuilder,
    op: String,
    inputs: Vec<(Source, DType)>,
    attributes: BTreeMap<String, Attribute>,
    name: Option<String>,
    colocated: Vec<String>,
    /// For a call, the function that is called. The attributes are then that function's.
    callee: Option<String>,
    pub(super) order: StateOrder,
}

/// A node that has been added.
#[derive(Clone, Copy, Debug)]
pub struct Operation(pub(super) Source);

impl Operation {
    /// Returns one of the node's outputs, by its position among all of them. The type `T` is taken
    /// on trust.
    pub fn output<T: Element>(self, index: usize) -> Value<T> {
        Value::new(Source { output: index, ..self.0 })
    }
}

impl FunctionBuilder {
    /// Begins a node of any op, by TensorFlow's name for the op or by the name of [your
    /// own](crate::backend::OpDef).
    pub fn op(&mut self, op: &str, inputs: impl Values) -> OpBuilder<'_> {
        self.node(op, inputs.sources())
    }

    /// Begins a call of a function of the library, which may be added later or be the function that
    /// is being written.
    pub fn call(&mut self, function: &str, arguments: impl Values) -> OpBuilder<'_> {
        let call = self.op("StatefulPartitionedCall", arguments).in_order();
        OpBuilder { callee: Some(function.to_owned()), ..call }
    }

    pub(super) fn node(&mut self, op: &str, inputs: Vec<(Source, DType)>) -> OpBuilder<'_> {
        let takes_variable = inputs.iter().any(|&(_, dtype)| dtype == DType::Resource);
        let order = if takes_variable { StateOrder::Write } else { StateOrder::Free };
        let (attributes, name, colocated, callee) = Default::default();
        OpBuilder {
            builder: self,
            op: op.to_owned(),
            inputs,
            attributes,
            name,
            colocated,
            callee,
            order,
        }
    }
}

impl OpBuilder<'_> {
    /// Sets an attribute of the op, or of the function that is called.
    pub fn attr(mut self, name: &str, value: impl Into<Attribute>) -> Self {
        self.attributes.insert(name.to_owned(), value.into());
        self
    }

    /// Names the node, for errors and placements.
    pub fn name(self, name: &str) -> Self {
        self.builder.check_name(name);
        Self { name: Some(name.to_owned()), ..self }
    }

    /// Keeps the node on the same device as the nodes that make these values, which must be in the
    /// same function, loop or branch.
    pub fn colocate_with(mut self, values: impl Values) -> Self {
        for (source, dtype) in values.sources() {
            match self.builder.input_name(source, dtype).split_once(':') {
                Some((name, _)) => self.colocated.push(format!("loc:@{name}")),
                None => {
                    self.builder.refuse("a node can be colocated only with one in its own body")
                }
            }
        }
        self
    }

    /// Runs the node even if nothing reads it, in program order among the nodes that use state. An
    /// op that takes a variable always runs this way.
    pub fn in_order(self) -> Self {
        Self { order: StateOrder::Write, ..self }
    }

    /// Adds the node, and returns its first output. The type `T` is taken on trust.
    pub fn output<T: Element>(self) -> Value<T> {
        self.finish().output(0)
    }

    /// Adds the node.
    pub fn finish(self) -> Operation {
        let Self { builder, op, inputs, mut attributes, name, colocated, callee, order } = self;
        if let Some(name) = callee {
            let attr = builder.or_default(Attribute::encode(attributes));
            attributes =
                [("f".to_owned(), Attribute::function(NameAttrList { name, attr }))].into();
        }
        if !colocated.is_empty() {
            attributes.insert("_class".to_owned(), colocated.into());
        }
        let attr = builder.or_default(Attribute::encode(attributes));
        let mut input: Vec<_> =
            inputs.into_iter().map(|(source, dtype)| builder.input_name(source, dtype)).collect();
        let name = name.unwrap_or_else(|| format!("{op}.{}", builder.nodes.len()));
        let (device, body) = (builder.device.to_string(), builder.body());
        let earlier = match order {
            StateOrder::Free => Vec::new(),
            StateOrder::Read => {
                body.reads_since.push(name.clone());
                body.last_write.iter().cloned().collect()
            }
            StateOrder::Write => {
                body.reads_since.drain(..).chain(body.last_write.replace(name.clone())).collect()
            }
        };
        input.extend(earlier.iter().map(|node| format!("^{node}")));
        body.def.node_def.push(NodeDef { name: name.clone(), op, input, device, attr });
        Operation(builder.register(name, false))
    }
}
