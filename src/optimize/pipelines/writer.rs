//! The nodes, loops and branches that pipelines are written with.

use super::copy::Cursor;
use crate::error::Result;
use crate::graph::{Attr, Node, encode_dtype};
pub use crate::optimize::writer::Value;
use crate::tensor::{DType, Element, Tensor};

pub type Writer<'a> = crate::optimize::writer::Writer<'a, Pipelines<'a>>;
/// Writes one iteration, and returns whether another follows along with the new values.
pub type Iteration<'b, 'a, T> = dyn FnMut(&mut Writer<'a>, T) -> Result<(Value, T)> + 'b;

#[derive(Default)]
pub struct Pipelines<'a> {
    pub iterators: Vec<Cursor<'a>>,
    /// How many stages are being written inside one another.
    pub stages: usize,
}

impl<'a> Writer<'a> {
    pub fn op(&mut self, op: &str, inputs: &[Value]) -> Value {
        self.add(self.node(op), inputs).1[0]
    }

    /// Adds an op that has one attribute, a dtype.
    pub fn typed(&mut self, op: &str, (name, dtype): (&str, DType), inputs: &[Value]) -> Value {
        let mut node = self.node(op);
        node.attrs.set(name, Attr::Type(encode_dtype(dtype)));
        self.add(node, inputs).1[0]
    }

    pub fn list_op(&mut self, op: &str, dtype: DType, inputs: &[Value]) -> Value {
        self.typed(op, ("element_dtype", dtype), inputs)
    }

    /// Adds an op that has no outputs.
    pub fn effect(&mut self, op: &str, inputs: &[Value]) {
        self.add(Node { outputs: 0, ..self.node(op) }, inputs);
    }

    pub fn constant(&mut self, value: Tensor) -> Value {
        let mut node = self.node("Const");
        node.attrs.set("value", Attr::Tensor(value));
        self.add(node, &[]).1[0]
    }

    pub fn scalar<T: Element>(&mut self, value: T) -> Value {
        self.constant(Tensor::scalar(value))
    }

    /// Applies an op to a value and an `int64` constant.
    pub fn with(&mut self, op: &str, left: Value, right: i64) -> Value {
        let right = self.scalar(right);
        self.op(op, &[left, right])
    }

    pub fn cast(&mut self, value: Value, from: DType, to: DType) -> Value {
        let mut node = self.node("Cast");
        node.attrs.set("SrcT", Attr::Type(encode_dtype(from)));
        node.attrs.set("DstT", Attr::Type(encode_dtype(to)));
        self.add(node, &[value]).1[0]
    }

    /// The same value, once every check so far has passed.
    pub fn after_effects(&mut self, value: Value) -> Value {
        let after = Vec::from_iter(self.last_effect());
        self.add(Node { after, ..self.node("Identity") }, &[value]).1[0]
    }

    pub fn and(&mut self, left: Value, right: Value) -> Value {
        self.op("LogicalAnd", &[left, right])
    }

    pub fn or(&mut self, left: Value, right: Value) -> Value {
        self.op("LogicalOr", &[left, right])
    }

    pub fn not(&mut self, value: Value) -> Value {
        self.op("LogicalNot", &[value])
    }

    pub fn select(&mut self, condition: Value, then: Value, otherwise: Value) -> Value {
        self.op("SelectV2", &[condition, then, otherwise])
    }

    /// Fails the run unless the condition holds.
    pub fn require(&mut self, condition: Value, message: &str) {
        let message = self.scalar(message.as_bytes().to_vec());
        self.effect("Assert", &[condition, message]);
    }

    /// Gives what `then` computes if the condition holds, and `otherwise` if not.
    pub fn branch(
        &mut self,
        condition: Value,
        otherwise: &[Value],
        then: &mut dyn FnMut(&mut Self) -> Result<Vec<Value>>,
    ) -> Result<Vec<Value>> {
        self.flow(self.node("If"), &[condition], 2, &mut |writer, index, _| match index {
            0 => then(writer),
            _ => Ok(otherwise.to_vec()),
        })
    }

    /// Loops if `starts` holds, and then for as long as the iteration says.
    pub fn repeat(
        &mut self,
        starts: Value,
        initial: &[Value],
        iteration: &mut Iteration<'_, 'a, Vec<Value>>,
    ) -> Result<Vec<Value>> {
        let inputs = [&[starts], initial].concat();
        let outputs =
            self.flow(self.node("While"), &inputs, 2, &mut |writer, index, parameters| {
                if index == 0 {
                    return Ok(vec![parameters[0]]);
                }
                let (again, values) = iteration(writer, parameters[1..].to_vec())?;
                Ok([vec![again], values].concat())
            })?;
        Ok(outputs[1..].to_vec())
    }
}
