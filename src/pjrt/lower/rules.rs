//! The table of rules, and what a rule is given.

use super::array::Array;
use super::module::element_name;
use super::tracer::Tracer;
use super::value::Value;
use super::{contractions, elementwise, indexing, layout, lists, reduce, windows};
use crate::error::{Result, ensure};
use crate::graph::{Attr, Flow, FromAttr, Node};
use crate::kernels::{resolve_axis, sizes};
use crate::pjrt::ffi::Type;
use crate::tensor::{DType, Shape, Tensor};

/// Each result is then given its dtype and shape, so it need only have the right elements in order.
pub type Rule = for<'m> fn(&Op<'_, 'm>) -> Result<Vec<Array<'m>>>;

/// Each rule with its ops.
pub type Rules = &'static [(&'static [&'static str], Rule)];

const FAMILIES: [Rules; 6] = [
    elementwise::RULES,
    layout::RULES,
    indexing::RULES,
    reduce::RULES,
    contractions::RULES,
    windows::RULES,
];

pub fn find(op: &str) -> Option<Rule> {
    let listed = FAMILIES.into_iter().flatten().find(|(ops, _)| ops.contains(&op));
    listed.map(|&(_, rule)| rule).or_else(|| elementwise::find(op))
}

/// Whether a node is lowered, given inputs that are not unusual.
pub fn supports(node: &Node) -> bool {
    fn is_numeric(attr: &Attr) -> bool {
        match attr {
            Attr::Type(_) => {
                DType::from_attr(attr).is_ok_and(|dtype| element_name(dtype).is_some())
            }
            Attr::List(items) => items.iter().all(is_numeric),
            _ => true,
        }
    }
    if node.callee().is_some() || node.lacks_kernel {
        return false;
    }
    let op = &node.op[..];
    let is_listed = node.traits.forwards_inputs || lists::OPS.contains(&op) || find(op).is_some();
    Flow::of(op).is_some()
        || op == "Assert"
        || (is_listed && node.attrs.iter().all(|(_, attr)| is_numeric(attr)))
}

/// A node whose inputs its CPU kernel has accepted. Some result of it has elements.
pub struct Op<'a, 'm> {
    pub tracer: &'a Tracer<'m>,
    pub node: &'a Node,
    pub inputs: &'a [Value<'m>],
    pub outputs: &'a [Type],
}

impl<'a, 'm> Op<'a, 'm> {
    /// TensorFlow's name for the op.
    pub fn kind(&self) -> &'a str {
        &self.node.op
    }

    /// One without elements is left to the CPU's kernel, which knows what to make of it.
    pub fn input(&self, index: usize) -> Result<Array<'m>> {
        let array = self.tracer.array(&self.inputs[index])?;
        ensure!(array.count() > 0, Unimplemented, "an input is empty");
        Ok(array)
    }

    /// In the dtype that its arithmetic is done in.
    pub fn wide(&self, index: usize) -> Result<Array<'m>> {
        self.input(index).map(Array::widen)
    }

    pub fn known(&self, index: usize) -> Result<Tensor> {
        self.tracer.known(&self.inputs[index])
    }

    pub fn is_known(&self, index: usize) -> bool {
        matches!(self.inputs[index], Value::Known(_))
    }

    pub fn integers(&self, index: usize) -> Result<Vec<i64>> {
        Ok(self.known(index)?.cast(DType::I64)?.integers()?.to_vec())
    }

    pub fn sizes(&self, index: usize) -> Result<Shape> {
        sizes(&self.known(index)?)
    }

    /// The axes of `x` that an input names.
    pub fn axes(&self, index: usize, x: Array) -> Result<Vec<usize>> {
        self.integers(index)?.into_iter().map(|axis| resolve_axis(axis, x.rank())).collect()
    }

    pub fn attr<T: FromAttr<'a>>(&self, name: &str, default: T) -> Result<T> {
        Ok(self.node.attrs.optional(name)?.unwrap_or(default))
    }

    pub fn is_channels_first(&self) -> Result<bool> {
        Ok(self.attr("data_format", "NHWC")?.starts_with("NC"))
    }

    /// That of the first result.
    pub fn shape(&self) -> &'a [usize] {
        &self.outputs[0].shape
    }

    /// Fails the run unless every element is true.
    pub fn check(&self, holds: Array<'m>, message: &str) {
        self.tracer.check(self.node, holds, message);
    }
}

/// Fails the run unless every index is below `len`, and not negative.
pub fn check_indices<'m>(tracer: &Tracer<'m>, node: &Node, indices: Array<'m>, len: usize) {
    let wide = indices.convert(DType::I64);
    let holds = wide.compare("GE", 0.0) & wide.compare("LT", len as f64);
    tracer.check(node, holds, &format!("an index is not in [0, {len})"));
}
